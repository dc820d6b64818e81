"""`auto` limits the influence of one amount, and `split` follows change."""

import numpy as np
import polars as pl
import pytest

import kuji


def generate_orders(extra_amounts):
    """Both arms sell at about 50, a at 5% and b at 3%. `extra_amounts` go to b."""
    rng = np.random.default_rng(0)
    amounts = [rng.uniform(40, 60, 3_000) * (np.arange(3_000) < count) for count in (150, 90)]
    rewards = np.concatenate([*amounts, extra_amounts])
    return pl.DataFrame({"arm": ["a"] * 3_000 + ["b"] * (len(rewards) - 3_000), "reward": rewards})


def train_bandit(rows):
    bandit = kuji.Bandit(["a", "b"], reward="amount", seed=1)
    bandit.learn_many(rows)
    return bandit


@pytest.mark.parametrize(("extra_amounts", "expected_arm"), [([5e3], "a"), ([5e9], "a"), ([2e3] * 6, "b")])
def test_an_amount_counts_in_full_only_if_its_size_recurs(extra_amounts, expected_arm):
    rows = generate_orders(extra_amounts)
    assert train_bandit(rows).shares()[expected_arm] > 0.8
    assert dict(kuji.split(rows, amounts=True)["arm", "share"].rows())[expected_arm] > 0.7


def test_the_limits_do_not_depend_on_the_order_and_survive_saving(tmp_path):
    rows = generate_orders([5e3, 9e4])
    expected = train_bandit(rows).estimates()["mean"].to_list()
    largest_usual_amount = rows.filter(pl.col("arm") == "b", pl.col("reward") < 100)["reward"].max()
    assert expected[1] == pytest.approx((90 * 50 + 2 * 12 * largest_usual_amount) / 3_002, rel=0.1)
    train_bandit(rows.reverse()[:1]).save(tmp_path / "bandit.npz")
    bandit = kuji.Bandit.load(tmp_path / "bandit.npz")
    bandit.learn_many(rows.reverse()[1:])
    assert bandit.estimates()["mean"].to_list() == pytest.approx(expected, rel=1e-3)


def test_the_limits_apply_to_a_batch_that_is_compressed():
    rows = pl.concat([generate_orders([])] * 20 + [pl.DataFrame({"arm": ["b"], "reward": [5e9]})])
    bandit = kuji.Bandit(["a", "b"], reward="amount", context={"age": float}, seed=1)
    bandit.learn_many(rows.with_columns(age=np.random.default_rng(1).uniform(18, 75, len(rows))))
    assert bandit.estimates({"age": 40})["mean"].to_list() == pytest.approx([2.5, 1.5], rel=0.2)


def test_split_leaves_a_leader_that_broke_but_not_one_that_fell_with_the_others():
    def get_leader_share(last_rates):
        rates = [(0.05, 0.04)] * 20 + [last_rates]
        rows = [
            {"day": day, "arm": arm, "impressions": count, "clicks": round(count * rate)}
            for day, day_rates in enumerate(rates)
            for arm, count, rate in zip("ab", (18_000, 2_000), day_rates, strict=True)
        ]
        return kuji.split(rows, period="day")["share"][0]

    assert get_leader_share((0.01, 0.04)) < 0.05
    assert get_leader_share((0.025, 0.02)) > 0.6
