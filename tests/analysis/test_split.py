import numpy as np
import polars as pl
import pytest
from scipy import stats

import kuji
from kuji import KujiError, split

COUNTS = {"variant": list("ABC"), "impressions": [10_000] * 3, "clicks": [200, 230, 215]}
DRIFTING_COUNTS = {
    "week": [1, 1, 2, 2],
    "arm": list("ABAB"),
    "count": [1000, 1000, 200, 1800],
    "clicks": [100, 100, 40, 360],
}


def compute_shares(table, policy="thompson", **options):
    return split(table, policy, **options)["share"].to_list()


def test_thompson_gives_each_arm_its_probability_of_being_best():
    grid = np.linspace(0.01, 0.035, 5001)
    posteriors = [stats.beta(1 + clicks, 10_001 - clicks) for clicks in COUNTS["clicks"]]
    max_cdf = np.prod([posterior.cdf(grid) for posterior in posteriors], axis=0)
    expected = [
        np.trapezoid(posterior.pdf(grid) / posterior.cdf(grid) * max_cdf, grid) for posterior in posteriors
    ]
    assert compute_shares(COUNTS) == pytest.approx(expected, abs=1e-4)
    assert [f"{share:.1%}" for share in compute_shares(COUNTS)] == ["4.3%", "73.5%", "22.2%"]


def test_rates_and_single_outcomes_give_the_same_split():
    rates = {"variant": list("ABC"), "impressions": [10_000] * 3, "CTR": ["2%", "2.3%", "2.15%"]}
    rows = {
        "arm": np.repeat(list("ABC"), 10_000),
        "clicked": np.concatenate([np.arange(10_000) < clicks for clicks in COUNTS["clicks"]]),
    }
    assert compute_shares(rates) == compute_shares(rows) == compute_shares(COUNTS)


def test_the_default_is_a_default_bandits_split():
    bandit = kuji.Bandit(list("ABC"), policy="auto", seed=0)
    bandit.learn_many(COUNTS)
    assert split(COUNTS, traffic=1)["share"].to_list() == pytest.approx(list(bandit.shares().values()))
    assert split(COUNTS)["share"].equals(split(COUNTS, traffic=30_000)["share"])


def test_every_policy_allocates_exactly_the_traffic(policy):
    result = split(COUNTS, policy, traffic=1_001)
    assert result["traffic"].sum() == 1_001
    assert result["traffic"].to_numpy() == pytest.approx(1_001 * result["share"].to_numpy(), abs=1)


def test_ucb_responds_to_pending_decisions_as_a_bandit_does():
    bandit = kuji.Bandit(list("ABC"), policy="ucb", seed=0)
    bandit.learn_many(COUNTS)
    chosen = bandit.choose_many(20_000)["arm"]
    assert compute_shares(COUNTS, "ucb", traffic=1) == [0, 1, 0]
    assert compute_shares(COUNTS, "ucb", traffic=20_000) == pytest.approx(
        [(chosen == arm).mean() for arm in "ABC"], abs=0.01
    )


def test_a_period_effect_does_not_favour_the_arm_with_more_traffic():
    assert compute_shares(DRIFTING_COUNTS) == pytest.approx([0.5, 0.5], abs=0.03)
    assert compute_shares(pl.DataFrame(DRIFTING_COUNTS).drop("week"))[1] > 0.99
    assert split(DRIFTING_COUNTS, "thompson")["count"].to_list() == [1200, 2800]


def test_half_life_follows_the_periods_not_the_rows():
    days = ["2030-01-02"] * 2 + ["2030-01-01"] * 2
    table = {"date": days, "arm": list("abab"), "count": [1000] * 4, "clicks": [50, 100, 110, 50]}
    assert compute_shares(table)[0] > 0.6
    assert compute_shares(table, "thompson:half_life=500")[1] > 0.95
    with pytest.raises(KujiError, match=r"row 1, column 'date'.*cannot be put in order"):
        split(table | {"date": ["2/1/2030"] * 2 + ["1/1/2030"] * 2}, "thompson:half_life=500")


def test_each_audience_gets_its_split_and_its_part_of_the_traffic():
    table = {
        "device": ["phone"] * 2 + ["pc"] * 2,
        "arm": list("abab"),
        "views": [300, 300, 100, 100],
        "clicks": [90, 9, 2, 40],
    }
    result = split(table, "thompson", context="Device", traffic=1_000)
    assert result.select("device", "arm", "traffic").rows() == [
        ("phone", "a", 750),
        ("phone", "b", 0),
        ("pc", "a", 0),
        ("pc", "b", 250),
    ]


def test_amounts_as_rows_or_as_sums_with_squares():
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"arm": ["a", "b"] * 2000, "revenue": rng.normal([20, 20.2] * 2000, 5)})
    sums = rows.group_by("arm", maintain_order=True).agg(
        pl.sum("revenue"), visitors=pl.len(), reward_squares=(pl.col("revenue") ** 2).sum()
    )
    difference = np.diff(sums["revenue"]).item() / 2000
    assert compute_shares(rows) == pytest.approx(compute_shares(sums))
    assert compute_shares(rows)[1] == pytest.approx(stats.norm.cdf(difference / (5 / 1000**0.5)), abs=0.02)
    with pytest.raises(KujiError, match="reward_squares"):
        split(sums.drop("reward_squares"), "thompson")


def test_a_kuji_log_excludes_pending_rows():
    log = {"visits": ["few"] * 3, "arm": list("aab"), "probability": [0.5] * 3, "reward": [1, None, 0]}
    result = split(log | {"probabilities": ['{"a":0.5,"b":0.5}'] * 3}, "thompson")
    assert result.select("visits", "arm", "count").rows() == [("few", "a", 1), ("few", "b", 1)]


@pytest.mark.parametrize(
    ("table", "options", "problem"),
    [
        (COUNTS | {"impressions": [10_000, 2, 10_000]}, {}, "row 2, column 'clicks': 230 is more than"),
        ({"variant": list("AB"), "clicks": [200, 230]}, {}, "there is no count column"),
        (COUNTS, {"traffic": 0}, "traffic is 0"),
        (COUNTS, {"context": "device"}, "unknown column 'device'"),
    ],
)
def test_invalid_input_is_rejected(table, options, problem):
    with pytest.raises(KujiError, match=problem):
        split(table, "thompson", **options)


def test_minimizing_gives_the_shares_of_the_complementary_outcome():
    totals = {"arm": ["a", "b"], "count": [100, 100]}
    minimized = kuji.split(totals | {"reward": [30, 20]}, "thompson", minimize=True)
    maximized = kuji.split(totals | {"reward": [70, 80]}, "thompson")
    assert minimized["share"].to_list() == pytest.approx(maximized["share"].to_list())
    assert minimized["rate"].to_list() == [0.3, 0.2]


def test_periods_are_allowed_for_among_negative_amounts():
    counts, means = np.array([1_000, 1_000, 200, 1_800]), np.array([-1.0, -1.0, 2.0, 2.0])
    table = {"week": [1, 1, 2, 2], "arm": list("abab"), "count": counts, "reward": counts * means}
    result = kuji.split(table | {"reward_squares": counts * (means**2 + 25)}, "thompson")
    totals = {"arm": ["a", "b"], "count": [1_200, 2_800], "reward": [600, 1_400]}
    expected = kuji.split(totals | {"reward_squares": [1_200 * 25.25, 2_800 * 25.25]}, "thompson")
    assert result["share"][0] == pytest.approx(expected["share"][0], abs=0.01)
