"""`Analysis`: the tests and estimates on which a report rests."""

from dataclasses import dataclass, replace

import numpy as np

from kuji.analysis.report.candidates import CandidateArms
from kuji.analysis.report.comparison import (
    Comparison,
    apply_weighted_veto,
    compare_arms,
    compare_totals_once,
)
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.estimates import RateEstimates
from kuji.analysis.report.options import ReportOptions
from kuji.analysis.report.overlap import flag_unsupported_arms
from kuji.analysis.report.shrinkage import ShrinkageEstimate
from kuji.analysis.report.strata import Strata
from kuji.analysis.report.sums import OutcomeSums
from kuji.arrays import Flags, Floats


@dataclass(frozen=True)
class Analysis:
    """The tests and estimates for one audience, or for all of them together. Arrays are by arm."""

    strata: Strata
    totals: OutcomeSums
    late_rewards: Floats
    candidates: CandidateArms
    criterion: Criterion
    comparison: Comparison
    observed: RateEstimates
    adjusted: RateEstimates
    shrinkage: ShrinkageEstimate | None
    is_unsupported: Flags

    @property
    def has_outcomes(self) -> Flags:
        return self.totals.counts > 0

    @property
    def is_ranked(self) -> Flags:
        return self.has_outcomes & self.candidates.is_contender & ~self.is_unsupported

    @property
    def lacks_reward_squares(self) -> bool:
        return bool(np.isnan(self.observed.variance).any())

    @property
    def reported_means(self) -> Floats:
        """The adjusted rates, shrunk no further than the ends of their intervals."""
        if self.shrinkage is None:
            return self.adjusted.mean
        interval = self.adjusted.interval
        return np.fmax(np.fmin(self.shrinkage.unpooled_mean, interval.high), interval.low)


def analyze_strata(strata: Strata, criterion: Criterion, options: ReportOptions) -> Analysis:
    totals = strata.outcomes.sum_over_axis(0)
    candidates = CandidateArms.from_flags(
        options.flag_live_arms(strata.arm_names), has_outcomes=totals.counts > 0
    )
    if criterion.is_final:
        comparison = compare_totals_once(totals, amounts=options.amounts)
    else:
        comparison = compare_arms(
            strata,
            amounts=options.amounts,
            fixed_split=options.fixed_split,
            hidden_context=options.hidden_context,
        )
    comparison = replace(comparison.orient_evidence(criterion), has_split_changed=options.moved_split)
    comparison = apply_weighted_veto(strata, comparison, criterion, candidates)
    observed = RateEstimates.from_sums(totals, options.amounts, criterion)
    adjusted = observed.standardize_population(comparison)
    is_unsupported = flag_unsupported_arms(comparison, totals.counts)
    if comparison.find_winner(criterion.compute_winner_threshold(len(totals.counts)), candidates) is not None:
        is_unsupported &= ~candidates.is_contender  # the test had enough overlap with each of them
    return Analysis(
        strata=strata,
        totals=totals,
        late_rewards=strata.late_rewards.sum(axis=0),
        candidates=candidates,
        criterion=criterion,
        comparison=comparison,
        observed=observed,
        adjusted=adjusted,
        shrinkage=ShrinkageEstimate.from_rates(adjusted, observed, comparison.method),
        is_unsupported=is_unsupported,
    )
