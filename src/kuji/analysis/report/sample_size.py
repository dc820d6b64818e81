"""Projects how much more traffic a verdict needs."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.comparison import Comparison
from kuji.analysis.report.estimates import RateEstimates
from kuji.analysis.report.result import Report
from kuji.arrays import Flags, Floats

_MIN_Z_SCORE = 0.5  # a smaller lead gives no useful projection
_STARVATION_THRESHOLD = 0.25  # relative to an even share among the undecided arms
_MIN_PROJECTION, _MAX_PROJECTION = 10, 1e12


def add_traffic_projection(
    report: Report,
    comparison: Comparison,
    rates: RateEstimates,
    *,
    log_e_threshold: float,
    is_live: Flags,
    shares_by_arm: Mapping[str, float] | None,
) -> Report:
    """Set `traffic_needed`, `traffic_needed_even` and `starved`. The default shares are the last period's."""
    arm_names = report.arms["arm"].to_list()
    leader = arm_names.index(report.leader)
    shares_by_arm = shares_by_arm or _get_last_period_counts(report.periods)
    shares = np.array([shares_by_arm.get(name, 0.0) for name in arm_names], dtype=float)
    is_undecided = (comparison.log_evidence[leader] < log_e_threshold) & is_live
    is_undecided[leader] = True
    min_share = _STARVATION_THRESHOLD * shares.sum() / is_undecided.sum()
    is_starved = shares[is_undecided].min() < min_share and shares.argmax() == leader
    efficiency = 1.0
    if comparison.method == "weighted":  # unequal weights make the effective sample size less than the count
        shares = rates.effective_size
        efficiency = rates.effective_size.sum() / int(report.arms["count"].sum())
    at_current_shares, at_even_shares = (
        _project_outcome_count(comparison, rates, leader, log_e_threshold, is_undecided, allocation)
        for allocation in (shares, is_undecided.astype(float))
    )
    return replace(
        report,
        traffic_needed=_round_projection(at_current_shares / efficiency),
        traffic_needed_even=_round_projection(at_even_shares),
        starved=bool(is_starved) and comparison.method != "fixed",
    )


def _get_last_period_counts(periods: pl.DataFrame) -> dict[str, float]:
    last_period = periods.filter(pl.col("period") == pl.col("period").last())
    return dict(last_period.select("arm", "count").iter_rows())


def _project_outcome_count(
    comparison: Comparison,
    rates: RateEstimates,
    leader: int,
    log_e_threshold: float,
    is_undecided: Flags,
    shares: Floats,
) -> float:
    """Return the outcomes until `leader` beats every rival, at the current effect sizes and `shares`.

    The result is NaN if some effect is too uncertain, and infinite if some rival has no traffic.
    """
    is_rival = is_undecided & (np.arange(len(shares)) != leader)
    standard_deviations = np.sqrt((rates.variance[leader] + rates.variance) / 2)
    leads = rates.criterion.sign * (rates.mean[leader] - rates.mean)
    effect_sizes = divide_or_zero(leads, standard_deviations)[is_rival]
    z_scores = effect_sizes * np.sqrt(comparison.means.compute_information()[leader, is_rival])
    if (z_scores < _MIN_Z_SCORE).any():
        return math.nan
    information_per_outcome = divide_or_zero(
        shares[leader] * shares, (shares[leader] + shares) * shares.sum()
    )
    log_e_growth_rates = effect_sizes**2 / 2 * information_per_outcome[is_rival]
    if not log_e_growth_rates.all():
        return math.inf
    log_e_shortfalls = log_e_threshold - comparison.log_evidence[leader, is_rival]
    return float((log_e_shortfalls / log_e_growth_rates).max(initial=0))


def _round_projection(outcome_count: float) -> int | None:
    """Round to two significant digits."""
    if not (math.isfinite(outcome_count) and outcome_count < _MAX_PROJECTION):
        return None
    return int(float(f"{max(outcome_count, _MIN_PROJECTION):.2g}"))
