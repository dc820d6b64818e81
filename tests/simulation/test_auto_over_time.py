"""`auto` on long runs, under change, and with rewards that arrive within a window."""

from itertools import pairwise

import numpy as np
import pytest

import kuji
from kuji.engine.models.timeline import list_interval_starts
from kuji.errors import KujiError

RATES = {"a": 0.10, "b": 0.08, "c": 0.06, "d": 0.07}
BREAK = {"round": 50_000, "rates": {"a": 0}}


def compute_regret_ratio(scenario, run_count=20, horizon=100_000):
    """Return the mean regret of `auto` over that of Thompson sampling."""
    result = kuji.simulate(scenario, ["auto", "thompson"], runs=run_count, horizon=horizon, seed=3)
    auto_regret, thompson_regret = result.summary["regret"]
    return auto_regret / thompson_regret


@pytest.mark.parametrize(
    ("settings", "max_ratio"),
    [
        ({"changes": [BREAK]}, 0.3),
        ({"changes": [BREAK | {"round": 20_000}, {"round": 30_000, "rates": {"a": 0.1}}]}, 0.6),
        ({"changes": [{"round": 25_000, "over": 25_000, "rates": {"a": 0.05}}]}, 0.5),
        ({"changes": [BREAK], "swing": {"amplitude": 0.5, "period": 15_000}}, 0.5),
        ({"window": 30_000, "reward_delay": 1_000}, 0.5),
    ],
    ids=["broken", "repaired", "fatigue", "broken-in-a-swing", "window"],
)
def test_auto_loses_far_less_than_thompson(settings, max_ratio):
    assert compute_regret_ratio(kuji.Scenario(arms=RATES, **settings)) < max_ratio


def test_auto_follows_a_break_in_amounts_and_with_a_context():
    amounts = {name: {"rate": rate, "amount": 40} for name, rate in RATES.items()}
    assert compute_regret_ratio(kuji.Scenario(arms=amounts, amount_spread=0.5, changes=[BREAK])) < 0.4
    by_device = {name: {"rate": {"phone": rate, "tv": 2 * rate}} for name, rate in RATES.items()}
    scenario = kuji.Scenario(arms=by_device, context={"device": ["phone", "tv"]}, changes=[BREAK])
    assert compute_regret_ratio(scenario) < 0.4


def test_auto_seldom_locks_on_the_second_best_arm():
    runs = kuji.simulate("ten-arms", "auto", runs=100, horizon=100_000, seed=3).runs
    assert (runs["regret"] > 600).sum() <= 6


def test_a_window_delays_zeros_and_loses_later_rewards():
    scenario = kuji.Scenario(
        arms={"a": 0.5, "b": {"rate": 0.5, "reward_delay": 0}}, window=100, reward_delay=100
    )
    result = kuji.simulate(scenario, "random", runs=20, horizon=10_000, seed=1)
    lost_rate = 0.5 * np.exp(-1)
    assert result.summary["reward"][0] == pytest.approx(10_000 * (0.5 - lost_rate / 2), rel=0.02)
    assert result.summary["regret"][0] == pytest.approx(10_000 * lost_rate / 2, rel=0.02)
    with_window, with_delay = (
        kuji.simulate(kuji.Scenario(arms=RATES, **{key: 500}), "thompson", runs=3, horizon=3_000, seed=1).runs
        for key in ("window", "delay")
    )
    assert with_window.equals(with_delay)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"reward_delay": 5}, "needs a window"), ({"window": 5, "delay": 5}, "not both")],
)
def test_inconsistent_delays_are_refused(settings, message):
    with pytest.raises(KujiError, match=message):
        kuji.simulate(kuji.Scenario(arms=RATES, **settings), "thompson")


def test_each_partition_of_time_coarsens_the_earlier_ones():
    clocks = sorted(
        {*range(0, 40_000, 61), *(2**power + offset for power in range(12, 45) for offset in (-1, 0))}
    )
    for earlier, later in pairwise(clocks):
        starts = list_interval_starts(later)
        assert len(starts) <= 96
        assert set(starts[starts <= earlier]) <= set(list_interval_starts(earlier))
