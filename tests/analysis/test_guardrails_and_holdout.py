import numpy as np
import pytest
from scipy import stats

from kuji.analysis.guardrails import MetricSums, find_violations
from kuji.analysis.holdout import GroupSums, estimate_holdout_lift


@pytest.mark.parametrize(("is_binary", "is_upper_bound"), [(True, True), (True, False), (False, False)])
def test_arms_at_the_bound_are_rarely_stopped_under_repeated_looks(is_binary, is_upper_bound):
    rng, shape = np.random.default_rng(1), (60, 1000, 2)
    values = (rng.random(shape) < 0.1) * (1.0 if is_binary else rng.lognormal(-0.5, 1, shape))
    sums = np.stack([np.ones(shape), values, values**2, values != 0], axis=2).cumsum(axis=1)[:, ::25]

    def count_stopped_runs(bound):
        options = {"is_upper_bound": is_upper_bound, "is_binary": is_binary}
        return sum(any(find_violations(MetricSums(*look), bound, **options) for look in run) for run in sums)

    assert count_stopped_runs(0.1) <= 6
    assert count_stopped_runs(0.025 if is_upper_bound else 0.4) >= 57


def test_the_gain_of_independent_units_has_newcombes_interval():
    groups = [
        GroupSums(np.ones(count), np.arange(count) < clicks) for clicks, count in [(900, 9000), (70, 1000)]
    ]
    lift = estimate_holdout_lift(*groups, 1000, is_binary=True)
    treated, baseline = (
        stats.binomtest(*each).proportion_ci(method="wilson") for each in [(900, 9000), (70, 1000)]
    )
    expected_low = 0.03 - np.hypot(0.1 - treated.low, baseline.high - 0.07)
    assert (lift.lift, lift.gain) == pytest.approx((3 / 7, 270))
    assert lift.gain_low == pytest.approx(9000 * expected_low, rel=0.01)
    katz_margin = 1.96 * np.sqrt(1 / 900 - 1 / 9000 + 1 / 70 - 1 / 1000)
    assert [1 + lift.low, 1 + lift.high] == pytest.approx(np.exp([-katz_margin, katz_margin]) / 0.7, rel=0.01)


def test_a_units_repeated_outcomes_do_not_narrow_the_interval():
    groups = [GroupSums(np.ones(200), 1.0 * (np.arange(200) < clicks)) for clicks in (60, 40)]
    repeated_groups = [GroupSums(10 * group.weights, 10 * group.weighted_rewards) for group in groups]
    single, repeated = (
        estimate_holdout_lift(*each, 200, is_binary=True) for each in (groups, repeated_groups)
    )
    assert (repeated.low, repeated.high) == pytest.approx((single.low, single.high))


def test_a_holdout_without_clicks_gives_a_gain_but_no_lift():
    ones = np.ones(100)
    lift = estimate_holdout_lift(
        GroupSums(ones, 1.0 * (np.arange(100) < 30)), GroupSums(ones, 0 * ones), 100, is_binary=True
    )
    assert lift.lift is None
    assert 0 < lift.gain_low < 30 < lift.gain_high
