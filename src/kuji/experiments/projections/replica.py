"""`Replica`: the model in one process's memory, as a projection of the log."""

import abc
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from kuji.arrays import Flags, Floats, Ints
from kuji.bandit.row_sampler import SampledRow
from kuji.bandit.runtime import BanditRuntime, RankedDecision, SampledDecisions
from kuji.bandit.slots import Placement
from kuji.errors import ConflictError
from kuji.experiments.contexts import encode_for_model
from kuji.experiments.db.probabilities import MAX_DISTRIBUTION_SIZE, DistributionPacker
from kuji.experiments.db.records import START_POSITION, DecisionChange, GroupKeys, PlacedDecision, Position
from kuji.experiments.items import unpack_placement
from kuji.experiments.projections.sequence import SequenceState
from kuji.experiments.settings import ExperimentState
from kuji.experiments.transaction import Transaction
from kuji.features.attributes import ArmName
from kuji.features.candidates import Candidates
from kuji.spec import Arm
lazy from kuji.bandit.serialization import serialize_runtime

# A process whose outcome count passes a multiple of this also updates the report aggregates.
_AGGREGATION_INTERVAL_OUTCOMES = 20_000


class ReplicaSnapshot(msgspec.Struct, omit_defaults=True):
    """The stored form of every kind of replica."""

    position: Position = msgspec.field(name="position")
    epoch: int = msgspec.field(name="epoch")
    drift: float = msgspec.field(name="corrected")
    archive: bytes = msgspec.field(name="core")
    sequence: SequenceState | None = msgspec.field(name="sequence", default=None)
    candidate_counts: dict[int, int] = msgspec.field(name="candidate_counts", default_factory=dict)


class Replica(abc.ABC):
    """It samples decisions among declared arms. A subclass defines how the model learns from the log."""

    def __init__(self, runtime: BanditRuntime) -> None:
        self.runtime, self.position, self.unsaved_row_count = runtime, START_POSITION, 0
        self.is_aggregation_due, self.distribution_packer = False, DistributionPacker()
        self._row_sampler = runtime.create_row_sampler(MAX_DISTRIBUTION_SIZE)
        self._is_fitted_exactly = False
        self.experiment_state = ExperimentState(arms=(), phase="running", final_arm_index=None)
        # What this process stored last, so that it need not look it up or store it again.
        self.item_ids: dict[str, int] = {}  # by digest
        self.last_candidate_list: tuple[int, list[ArmName]] = 0, []  # its key, and its names

    # Following the log

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self._build_snapshot())

    def restore_snapshot(self, snapshot: ReplicaSnapshot) -> None:
        """Resume at `snapshot`, whose archive must be the source of `runtime`."""
        self.position = snapshot.position

    def apply_log(self, transaction: Transaction) -> None:
        self.apply_experiment_state(transaction.experiment_state)
        end = transaction.get_end_position(self.position)
        self.runtime.set_decision_number(transaction.head.decision_count)
        self._learn_until(transaction, end)
        self.position = end

    def apply_experiment_state(self, state: ExperimentState) -> None:
        """Add the new arms, and set which are live and their caps. Raises `KujiError` past a size limit."""
        if state is self.experiment_state:
            return
        if new_arms := state.arms[len(self.runtime.arm_names) :]:
            self.runtime.add_arms(
                [Arm(arm.name, arm.attributes, None) for arm in new_arms],
                [arm.is_added_after_start for arm in state.arms],
            )
        self.runtime.update_arms(
            slice(None),
            is_live=[arm.is_live and not arm.stop for arm in state.arms],
            caps=[math.inf if arm.cap is None else arm.cap for arm in state.arms],
        )
        self.experiment_state = state

    def has_long_backlog(self, transaction: Transaction) -> bool:
        """Return whether `apply_log` would train on too many single decisions for a shared transaction."""
        return False

    def has_drifted(self) -> bool:
        """Return whether corrections have made the model so inexact that it must be rebuilt from the log."""
        return False

    def refit_exactly(self) -> None:
        if not self._is_fitted_exactly:
            self.runtime.refit_exactly()
            self._is_fitted_exactly = True
        self.runtime.prepare_query()

    # Eligibility

    def set_eligible(self, eligible: Sequence[str] | None) -> None:
        """Restrict later decisions to these arm names, and in a finished experiment, to its final arm."""
        state = self.experiment_state
        names = (
            None if eligible is None else [state.arm_names[state.get_arm_index(name)] for name in eligible]
        )
        if (final_name := state.final_arm_name) is not None:
            if names is not None and final_name not in names:
                raise ConflictError(f"the experiment is finished on {final_name!r}, which is not in eligible")
            names = [final_name]
        self.runtime.set_eligible(names)

    def set_arms(
        self, eligible: Sequence[str] | None, candidates: Candidates | None, new_counts: Mapping[int, int]
    ) -> None:
        """Set one request's arms. `new_counts` has the decisions that `record_decision` has yet to get."""
        self.set_eligible(eligible)

    def count_capped_decisions(self) -> dict[str, int]:
        """Return the number of decisions that count toward each cap, by the name of its arm or candidate."""
        capacities = self.runtime.remaining_capacities
        return {
            str(arm.name): round(arm.cap - capacities[index])
            for index, arm in enumerate(self.experiment_state.arms)
            if arm.cap is not None
        }

    def get_eligible_flags(self) -> Flags:
        """Return for each arm of `set_arms` whether it can be drawn."""
        runtime = self.runtime
        return (runtime.is_allowed & (runtime.remaining_capacities >= 1))[: len(runtime.arm_names)]

    def find_allowed_arm(self, name: str) -> int | None:
        """Return an arm's index among those of `set_arms`, unless it is excluded by other than its cap."""
        index = self.experiment_state.arm_indices.get(name)
        return index if index is not None and self.runtime.is_allowed[index] else None

    def check_capacity(self, decision_count: int) -> None:
        """Do what `BanditRuntime.check_capacity` does, and name a stopped arm in the error."""
        try:
            self.runtime.check_capacity(decision_count)
        except ConflictError as error:
            eligible_names = self.runtime.eligible_names
            for name, reason in self.experiment_state.stop_reasons.items():
                if eligible_names is None or name in map(str, eligible_names):
                    raise ConflictError(
                        f"{error}; {name!r} is stopped until it is resumed: {reason}"
                    ) from None
            raise

    # Sampling

    def set_seed(self, seed: int, decision_count: int) -> None:
        """Start the random stream for this position in the log, so that no two processes share one."""
        digest = hashlib.blake2b(f"{seed} {decision_count}".encode(), digest_size=8).digest()
        self.runtime.set_random_state(int.from_bytes(digest, signed=True))

    def sample_decisions(self, contexts: Sequence[Any]) -> list[SampledDecisions]:
        """Make a decision for each stored context, and count it as pending."""
        self.unsaved_row_count += len(contexts)
        return self.runtime.sample_decisions(encode_for_model(self.runtime, contexts), MAX_DISTRIBUTION_SIZE)

    def sample_ranking(self, context: str | None, slot_count: int, first_number: int) -> list[RankedDecision]:
        """Draw among the arms of `set_arms`, and count the decisions as pending."""
        runtime = self.runtime
        runtime.contexts.row[:] = encode_for_model(runtime, [context])[0]
        runtime.set_decision_number(first_number)
        return runtime.sample_ranking(slot_count)

    def add_ranking(
        self, context: str | None, draws: Sequence[RankedDecision], first_number: int, *, sign: int
    ) -> None:
        """Count draws as `sample_ranking` does, or with a `sign` of -1, undo that."""
        numbers, weights = first_number + np.arange(len(draws)), [each.placement.weight for each in draws]
        keys = GroupKeys(numbers, [context] * len(draws), [each.arm for each in draws], slot_weights=weights)
        self._add_pending_decisions(keys, np.full(len(draws), float(sign)))
        self.runtime.set_decision_number(first_number + len(draws) * (sign > 0))

    def record_decision(self, arm: int, placement: Placement | None) -> None:
        """Complete `sample_ranking` or `add_ranking` for a decision that was stored with this `arm`."""
        self.unsaved_row_count += 1
        if placement:
            self.runtime.slots.add_outcomes(placement, 1, 0, 0)

    def sample_decision(self, context: str | None, key: int) -> SampledRow:
        """Make the decision with this key, the log's next. Raises `ConflictError` if no arm is eligible."""
        rows = None if context is None else encode_for_model(self.runtime, [context])
        if (sampled := self._row_sampler.sample_row(rows)) is None:
            self.check_capacity(1)
        assert sampled
        self.unsaved_row_count += 1
        self.position = Position(self.position.last_change_number, key, self.position.last_closed_key)
        return sampled

    def revert_decisions(self, contexts: Sequence[Any], arms: Sequence[int], first_number: int) -> None:
        """Undo the last sampled decisions, which will not be stored."""
        self.distribution_packer = DistributionPacker()
        self.replace_decisions(contexts, np.array(arms), np.zeros(0, np.int64), first_number)

    def replace_decisions(
        self, contexts: Sequence[Any], old_arms: Ints, new_arms: Ints, first_number: int
    ) -> None:
        """Give the last sampled decisions `new_arms`, and undo those beyond its length."""
        added_rows = np.flatnonzero(old_arms[: len(new_arms)] != new_arms)
        removed_rows = np.append(added_rows, np.arange(len(new_arms), len(old_arms)))
        if not len(removed_rows):
            return
        rows, arms = (
            np.append(removed_rows, added_rows),
            np.append(old_arms[removed_rows], new_arms[added_rows]),
        )
        increments = np.repeat([-1.0, 1.0], [len(removed_rows), len(added_rows)])
        keys = GroupKeys(first_number + rows, [contexts[row] for row in rows.tolist()], arms.tolist())
        self._add_pending_decisions(keys, increments)
        self.runtime.set_decision_number(first_number + len(new_arms))

    # For subclasses

    @abc.abstractmethod
    def _learn_until(self, transaction: Transaction, end: Position) -> None:
        """Apply the log between `position` and `end` to the model."""

    @abc.abstractmethod
    def _add_pending_decisions(self, keys: GroupKeys, increments: Floats) -> None:
        """Count decisions that the runtime did not sample, or with negative `increments`, remove some."""

    def _build_snapshot(self) -> ReplicaSnapshot:
        return ReplicaSnapshot(self.position, epoch=0, drift=0.0, archive=serialize_runtime(self.runtime))

    def _learn_slot_decision(self, decision: PlacedDecision) -> None:
        if decision.slot is not None:
            self.runtime.slots.add_outcomes(unpack_placement(*decision[-3:]), 1, 0, 0)

    def _learn_slot_change(self, change: DecisionChange) -> None:
        if change.slot is not None:
            old, new = change.old_reward, change.new_reward
            increments = change.count_delta, abs(new) - abs(old), new**2 - old**2
            self.runtime.slots.add_outcomes(unpack_placement(*change[-3:]), *increments)

    def _check_aggregation_due(self, old_outcome_count: float) -> None:
        old_interval = old_outcome_count // _AGGREGATION_INTERVAL_OUTCOMES
        self.is_aggregation_due |= self.runtime.outcome_count // _AGGREGATION_INTERVAL_OUTCOMES > old_interval
