"""`HoldoutSampler`: divides new decisions between the policy and the holdout, with their true probabilities.

A unit's first decision draws its group, so its probabilities are a mixture of the policy's and the holdout's.
Its later decisions have those of its own group alone, as do all decisions with slots or candidates.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kuji.arrays import Flags, Floats, Ints
from kuji.bandit.runtime import RankedDecision, SampledDecisions
from kuji.bandit.slots import build_placement
from kuji.errors import ConflictError
from kuji.experiments.db.records import Enrollment
from kuji.experiments.holdout import BUCKET_COUNT, Holdout
from kuji.experiments.projections.replica import Replica
from kuji.experiments.transaction import Transaction

_RANDOM_STREAM = 1  # distinguishes this generator from the one that draws a wave


def compute_shares(replica: Replica) -> dict[Any, float]:
    """Return each live arm's probability for a new unit, in the runtime's present context."""
    runtime, state = replica.runtime, replica.experiment_state
    policy_shares = runtime.compute_probabilities()
    shares = np.array([policy_shares.get(name, 0.0) for name in runtime.arm_names])
    baseline = _compute_holdout_distribution(replica, replica.get_eligible_flags())
    if state.holdout and baseline is not None:
        shares += state.holdout.share * (baseline - shares)
    retired_names = {str(arm.name) for arm in state.arms if not arm.is_live}
    pairs = zip(runtime.arm_names, shares.tolist(), strict=True)
    return {name: share for name, share in pairs if str(name) not in retired_names}


def _compute_holdout_distribution(replica: Replica, is_eligible: Flags) -> Floats | None:
    """Return the holdout's probability of each arm, or None if it is inactive or its arm is not eligible."""
    if (holdout := replica.experiment_state.active_holdout) is None:
        return None
    is_included = is_eligible
    if holdout.arm is not None:
        is_included = is_eligible & (
            np.arange(len(is_eligible)) == replica.find_allowed_arm(str(holdout.arm))
        )
    return is_included / is_included.sum() if is_included.any() else None


class HoldoutSampler:
    def __init__(self, transaction: Transaction, replica: Replica, holdout: Holdout, seed: int) -> None:
        self._transaction, self._replica, self._share = transaction, replica, holdout.share
        self._rng = np.random.default_rng([seed, transaction.head.decision_count, _RANDOM_STREAM])

    def sample_decisions(
        self, units: Sequence[str | None], contexts: Sequence[Any]
    ) -> Iterator[tuple[SampledDecisions, list[Enrollment] | None]]:
        """Yield consecutive runs of decisions. The caller must store each before it takes the next."""
        runtime, start = self._replica.runtime, 0
        while start < len(units):
            capacities, first_number = runtime.remaining_capacities, self._transaction.head.decision_count
            runs = self._replica.sample_decisions(contexts[start:])
            baseline = _compute_holdout_distribution(self._replica, runs[0].is_eligible)
            if baseline is None:  # neither group takes part, so the comparison stays unbiased
                yield from ((run, None) for run in runs)
                return
            enrollments, holdout_probabilities = self._enroll_units(units[start : start + len(runs[0].arms)])
            run = self._mix_with_holdout(runs[0], baseline, enrollments, holdout_probabilities, capacities)
            policy_arms = np.concatenate([each.arms for each in runs])
            self._replica.replace_decisions(contexts[start:], policy_arms, run.arms, first_number)
            yield run, enrollments[: len(run.arms)]
            start += len(run.arms)

    def _enroll_units(self, units: Sequence[str | None]) -> tuple[list[Enrollment], Floats]:
        """Return each row's enrollment, and its probability of being held out given the rows before it."""
        by_unit = self._transaction.repository.find_enrollments(filter(None, units))
        flags = (self._rng.random(len(units)) < self._share).tolist()
        buckets = self._rng.integers(BUCKET_COUNT, size=len(units)).tolist()
        enrollments, probabilities = [], []
        for unit, is_held_out, bucket in zip(units, flags, buckets, strict=True):
            if unit and (enrollment := by_unit.get(unit)):
                probabilities.append(float(enrollment.is_held_out))
            else:
                enrollment = Enrollment(is_held_out, self._share, bucket)
                probabilities.append(self._share)
                if unit:
                    by_unit[unit] = enrollment
            enrollments.append(enrollment)
        return enrollments, np.array(probabilities)

    def _mix_with_holdout(
        self,
        run: SampledDecisions,
        baseline: Floats,
        enrollments: list[Enrollment],
        holdout_probabilities: Floats,
        capacities: Floats,
    ) -> SampledDecisions:
        """Redraw the held-out rows. The result ends early if that fills a cap, which changes eligibility."""
        assert run.distributions is not None  # `ExperimentState.check_consistency` limits the number of arms
        arms, is_held_out = run.arms.copy(), np.array([each.is_held_out for each in enrollments])
        arms[is_held_out] = self._rng.choice(np.flatnonzero(baseline), is_held_out.sum())
        count = _count_rows_within_caps(arms, capacities)
        arms, weights = arms[:count], holdout_probabilities[:count, None]
        distributions = (1 - weights) * run.distributions[:count] + weights * baseline[run.is_eligible]
        eligible_indices = np.cumsum(run.is_eligible)[arms] - 1
        probabilities = distributions[np.arange(count), eligible_indices]
        return SampledDecisions(arms, probabilities, run.is_eligible, distributions)


class RankingHoldout:
    """The holdout of a `RankingSampler`, whose rows have these `units`. It may be inactive."""

    def __init__(self, transaction: Transaction, seed: int, units: Sequence[str | None]) -> None:
        self._holdout = transaction.experiment_state.active_holdout
        if self._holdout:
            self._rng = np.random.default_rng([seed, transaction.head.decision_count, _RANDOM_STREAM])
            self._enrollments_by_unit = transaction.repository.find_enrollments(filter(None, units))

    def draw_ranking(
        self, replica: Replica, unit: str | None, slot_count: int
    ) -> tuple[Enrollment | None, list[RankedDecision]]:
        """Return the unit's enrollment, and if it is held out, its draws among the present arms."""
        if not (holdout := self._holdout):
            return None, []
        if holdout.arm is not None and slot_count > 1:
            raise ConflictError(
                f"the holdout's arm {holdout.arm!r} cannot fill {slot_count} slots: rankings need a holdout "
                "without an arm"
            )
        is_eligible = replica.get_eligible_flags()
        if (baseline := _compute_holdout_distribution(replica, is_eligible)) is None:
            return None, []
        if not (enrollment := self._enrollments_by_unit.get(unit or "")):
            is_held_out, bucket = self._rng.random() < holdout.share, int(self._rng.integers(BUCKET_COUNT))
            enrollment = Enrollment(is_held_out, holdout.share, bucket)
            if unit:
                self._enrollments_by_unit[unit] = enrollment
        if not enrollment.is_held_out:
            return enrollment, []
        draws: list[RankedDecision] = []
        plan = replica.runtime.slots.plan_slots(slot_count)
        arms = self._rng.choice(np.flatnonzero(baseline), slot_count, replace=False).tolist()
        for index, arm in enumerate(arms):
            distribution = baseline / baseline.sum()
            probability = float(distribution[arm])
            placement = build_placement(plan, index, probability, draws[-1].probability if draws else 0.0)
            draws.append(RankedDecision(arm, probability, distribution, is_eligible.copy(), placement))
            baseline[arm] = is_eligible[arm] = False
        return enrollment, draws


def _count_rows_within_caps(arms: Ints, capacities: Floats) -> int:
    """Return the number of rows up to and including the first that fills its arm's cap."""
    counts = np.bincount(arms, minlength=len(capacities))
    full_arms = np.flatnonzero((counts >= capacities) & (counts > 0))
    last_rows = (int(np.flatnonzero(arms == arm)[int(capacities[arm]) - 1]) for arm in full_arms)
    return min(last_rows, default=len(arms) - 1) + 1
