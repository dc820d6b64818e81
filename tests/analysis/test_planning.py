import json
import math

import numpy as np
import pytest
from scipy.stats import binom, nct, norm, t

import kuji


def test_a_final_plan_for_rates_matches_the_textbook_formula():
    low, high = 0.19, 0.19 * 1.05
    pooled = (low + high) / 2
    null_term = norm.ppf(0.995) * math.sqrt(2 * pooled * (1 - pooled))
    alternative_term = norm.ppf(0.9) * math.sqrt(low * (1 - low) + high * (1 - high))
    expected_count = 2 * ((null_term + alternative_term) / (high - low)) ** 2
    plan = kuji.plan_traffic(0.19, 0.05, power=0.9, alpha=0.01, daily_traffic=5_000, final=True)
    assert plan.decision_count == pytest.approx(expected_count, rel=0.002)
    assert plan.day_count == math.ceil(plan.decision_count / 5_000)


def test_a_final_plan_for_amounts_matches_the_noncentral_t_distribution():
    plan = kuji.plan_traffic(50, 0.1, standard_deviation=20, decision_count=400, final=True)
    assert plan.power == pytest.approx(nct.sf(t.ppf(0.975, 398), 398, 5 / 20 * math.sqrt(100)), abs=0.003)


def test_the_variance_of_revenue_grows_with_its_mean():
    expected_count = 2 * (norm.ppf(0.975) + norm.ppf(0.8)) ** 2 * (400 + 400 * 1.2) / (5 * 0.2) ** 2
    plan = kuji.plan_traffic(5, 0.2, standard_deviation=20, final=True)
    assert plan.decision_count == pytest.approx(expected_count, rel=0.002)


@pytest.mark.parametrize("settings", [{}, {"minimize": True}, {"final": True, "alpha": 0.01}])
def test_the_power_is_that_of_the_report(settings):
    """The report's boundary lies between the outcomes that 77% and 83% of tests exceed."""
    plan = kuji.plan_traffic(0.05, 0.2, **settings)
    arm_size = plan.decision_count // 2
    means = np.array([plan.best_mean, plan.baseline])
    deviations = binom.std(arm_size, means)

    def find_winner(power):
        """Move both counts toward each other, to the point that the given fraction of tests exceeds."""
        shifts = norm.ppf(power) * deviations**2 / np.hypot(*deviations) * np.sign(means - means[::-1])
        totals = {"arm": ["a", "b"], "count": [arm_size] * 2, "reward": (arm_size * means - shifts).round()}
        return kuji.report(totals, **settings).winner

    assert find_winner(0.77) == "a"
    assert find_winner(0.83) is None


@pytest.mark.parametrize("settings", [{"arm_count": 5}, {"standard_deviation": 2.0, "minimize": True}])
def test_traffic_lift_and_power_are_inverses(settings):
    decision_count = kuji.plan_traffic(0.3, 0.1, power=0.9, **settings).decision_count
    detectable = kuji.plan_traffic(0.3, decision_count=decision_count, power=0.9, **settings)
    assert detectable.lift == pytest.approx(0.1, rel=0.002)
    powered = kuji.plan_traffic(0.3, 0.1, day_count=2, daily_traffic=decision_count / 2, **settings)
    assert powered.power == pytest.approx(0.9, abs=0.002)


@pytest.mark.slow
def test_the_bandits_verdict_does_not_depend_on_the_available_traffic():
    expected_count = kuji.plan_traffic(0.1, 0.5).bandit.decision_count
    plan = kuji.plan_traffic(0.1, 0.5, decision_count=10**8)
    assert plan.bandit.decision_count == pytest.approx(expected_count, rel=0.1)


@pytest.mark.slow
def test_a_bandit_earns_more_and_answers_later():
    plan = kuji.plan_traffic(0.05, 0.3, daily_traffic=1_000)
    max_gain = plan.decision_count * (plan.best_mean - plan.baseline) * (0.95 - 0.5)  # the floor keeps 5%
    assert 0.7 * max_gain < plan.bandit.gain < max_gain
    # A split of 95 to 5 has 0.19 times the information of an even one.
    assert 2 < plan.bandit.decision_count / plan.decision_count < 1 / 0.19
    document = json.loads(json.dumps(plan.to_dict(), allow_nan=False))
    counts = {row["design"]: row["decision_count"] for row in document["designs"]}
    assert counts["final"] < counts["sequential"] == plan.decision_count
    assert document["bandit"]["day_count"] == math.ceil(counts["bandit"] / 1_000)
    assert "data:image/png" in plan._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"baseline": 19, "lift": 0.05}, "not a rate between 0 and 1"),
        ({"baseline": float("nan"), "lift": 0.05}, "baseline is nan"),
        ({"baseline": 0, "lift": 0.05, "standard_deviation": 1}, "must not be 0"),
        ({"baseline": 0.3, "lift": 5}, "takes the rate from 0.3 to 1.8"),
        ({"baseline": 0.3, "lift": -0.1}, "add minimize"),
        ({"baseline": 0.3, "lift": 1e-9}, "too small"),
        ({"baseline": 0.3}, "give lift"),
        ({"baseline": 0.3, "lift": 0.1, "power": 80}, "power is 80"),
        ({"baseline": 0.3, "lift": 0.1, "alpha": 5}, "alpha must be"),
        ({"baseline": 0.3, "lift": 0.1, "arm_count": 1}, "arm_count is 1"),
        ({"baseline": 0.3, "day_count": 7}, "needs daily_traffic"),
        ({"baseline": 0.3, "decision_count": 60}, "at least 100 decisions"),
        ({"baseline": 0.01, "decision_count": 100, "minimize": True}, "detect no lift"),
        ({"baseline": 0.3, "lift": 0.1, "decision_count": 900, "power": 0.8}, "omit one of the three"),
    ],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(kuji.KujiError, match=message):
        kuji.plan_traffic(**arguments)
