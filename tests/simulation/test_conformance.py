"""What every policy must do in the simulator."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kuji
from kuji.policies import parse_policy

RATES = [0.1, 0.5, 0.2]


def get_pulls(result):
    return result.arms["pulls"].to_list()


def test_its_text_reads_back(policy, add_settings):
    parsed = parse_policy(add_settings(policy, "floor=0.25"))
    assert parse_policy(str(parsed)) == parsed
    assert parsed.floor == 0.25


def test_a_seed_gives_the_same_numbers_whatever_the_workers_and_other_policies(policy, scale_size):
    sizes = {"runs": scale_size(20, 3), "horizon": scale_size(700, 50)}
    alone = kuji.simulate(RATES, policy, seed=3, workers=1, **sizes)
    together = kuji.simulate(RATES, ["ucb:floor=0.5", policy], seed=3, workers=3, **sizes)
    for table in ("runs", "curves", "arms", "predictions"):
        assert_frame_equal(
            getattr(alone, table), getattr(together, table).filter(policy=policy), check_exact=True
        )
    assert not alone.runs.equals(kuji.simulate(RATES, policy, seed=4, **sizes).runs)


def test_equal_arms_get_equal_traffic(policy, scale_size):
    result = kuji.simulate([0.3] * 3, policy, runs=scale_size(2_000, 40), horizon=30, seed=1)
    assert get_pulls(result) == pytest.approx([10] * 3, rel=scale_size(0.1, 0.5))
    assert result.summary["regret"][0] == 0


@pytest.mark.parametrize("feedback", [{}, {"delay": 100}, {"batch": 200}])
def test_it_finds_a_clearly_best_arm(exploiting_policy, feedback, scale_size):
    result = kuji.simulate(
        RATES, exploiting_policy, runs=scale_size(20, 1), horizon=3_000, seed=1, **feedback
    )
    assert result.summary["best_arm_rate"][0] > 0.8
    assert result.predictions.filter(arm="1")["predicted"].item() == pytest.approx(0.5, abs=0.03)


def test_it_prefers_revenue_to_clicks_in_any_currency(amount_policy, scale_size):
    shares, run_count = [], scale_size(30, 1)
    for unit in (0.01, 2_000):
        arms = {"cheap": {"rate": 0.4, "amount": unit}, "expensive": {"rate": 0.2, "amount": 6 * unit}}
        scenario = kuji.Scenario(arms=arms, amount_spread=0.5)
        shares.append(
            kuji.simulate(scenario, amount_policy, runs=run_count, horizon=3_000, seed=1).arms["share"][1]
        )
    assert min(shares) > 0.8
    assert shares[0] == pytest.approx(shares[1], abs=0.03)


def test_caps_starts_and_ends_hold_under_delay(policy, scale_size):
    arms = {
        "capped": {"rate": 0.9, "cap": 50},
        "late": {"rate": 0.8, "start": 990},
        "early": {"rate": 0.7, "end": 5},
    }
    scenario = kuji.Scenario(arms=arms | {"always": 0.0}, delay=30)
    capped, late, early, _ = get_pulls(
        kuji.simulate(scenario, policy, runs=scale_size(10, 1), horizon=1_000, seed=1)
    )
    assert capped == 50
    assert late <= 10
    assert early <= 5


def test_the_floor_reaches_every_arm(policy, add_settings, scale_size):
    result = kuji.simulate(
        [0.0, 1.0], add_settings(policy, "floor=0.4"), runs=scale_size(5, 1), horizon=5_000, seed=1
    )
    assert result.arms["share"][0] > 0.185


def test_with_a_half_life_it_follows_a_new_best_arm(adaptive_policy, add_settings, scale_size):
    scenario = kuji.Scenario([0.6, 0.2], changes=[{"round": 5_000, "rates": [0.2, 0.6]}])
    result = kuji.simulate(
        scenario,
        add_settings(adaptive_policy, "half_life=300"),
        runs=scale_size(20, 1),
        horizon=7_500,
        seed=1,
    )
    assert result.summary["best_arm_rate"][0] > 0.8


def test_each_audience_gets_its_own_arm(contextual_policy, scale_size):
    scenario = kuji.Scenario(
        context={"device": {"phone": 3, "desktop": 1}},
        arms={"a": {"rate": {"phone": 0.5, "desktop": 0.1}}, "b": {"rate": {"phone": 0.1, "desktop": 0.5}}},
    )
    result = kuji.simulate(scenario, contextual_policy, runs=scale_size(10, 1), horizon=3_000, seed=1)
    assert result.curves.filter(pl.col("round") > 2_000)["best_arm_rate"].mean() > 0.9
    assert result.arms["share"][0] == pytest.approx(0.75, abs=0.06)
