"""`TrackingRuntime`: a runtime that issues decision ids, and stores each decision until it is settled."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from kuji.arrays import Floats, Ints
from kuji.bandit.base_runtime import Dispatch
from kuji.bandit.runtime import BanditRuntime
from kuji.bandit.shown import NO_PLACEMENT, ShownDecision, ShownDecisions
from kuji.bandit.slots import Placement, weigh_sums
from kuji.engine import dense
from kuji.engine import dispatcher as opcodes
from kuji.errors import KujiError
from kuji.features.attributes import ArmName
from kuji.features.candidates import Candidates
from kuji.spec import Spec

MIN_DECISION_ID = 2**32
MAX_PENDING = 20_000_000
MAX_PENDING_ELEMENTS = 2**28  # decisions × context columns


class CandidateLimit(msgspec.Struct):
    """A candidate that has a cap or is retired. Only such candidates' decisions are counted."""

    cap: int | None = msgspec.field(name="cap", default=None)
    decision_count: int = msgspec.field(name="decisions", default=0)
    is_retired: bool = msgspec.field(name="retired", default=False)
    first_id: int = msgspec.field(name="first_id", default=0)  # earlier decisions were not counted

    def get_capacity(self) -> float:
        """Return the number of further decisions that are allowed."""
        capacity = math.inf if self.cap is None else max(self.cap - self.decision_count, 0)
        return 0 if self.is_retired else capacity


class TrackingRuntime(BanditRuntime):
    """The state of a `Bandit`. An entry is a pending decision's index in the engine's arrays."""

    _releases_gil = False  # beside a busy thread, regaining the GIL takes 5 ms a call

    def __init__(self, spec: Spec, *, computes_probabilities: bool = True) -> None:
        super().__init__(spec, computes_probabilities=computes_probabilities)
        self.shown = ShownDecisions()
        self.candidate_limits = {name: CandidateLimit(cap) for name, cap in spec.candidate_caps.items()}

    @property
    def dispatch(self) -> Dispatch:
        """The compiled entry point. `Bandit.choose` and `learn` call it directly, to save a Python call."""
        return self._dispatch

    @property
    def pending_count(self) -> int:
        return self._dispatcher.pending.pending_count

    def set_seed(self, seed: int | None) -> None:
        """Start a new stream of random numbers, and of ids."""
        super().set_seed(seed)
        self.skip_ids(int(np.random.SeedSequence(seed).generate_state(2, np.uint64)[1]))

    def skip_ids(self, random_bits: int) -> None:
        """Skip the ids that another copy may use. Ids only increase, and stay exact as JSON numbers."""
        self._dispatcher.pending.next_id += MIN_DECISION_ID + random_bits % 2**37

    def reserve_decisions(self, count: int) -> None:
        """Allocate for `count` decisions.

        Raises:
            KujiError: The eligible arms' caps or the limit on pending decisions allow fewer.
        """
        self.check_capacity(count)
        limit = min(MAX_PENDING, MAX_PENDING_ELEMENTS // max(len(self.contexts.row), 1))
        if self.pending_count + count > limit:
            raise KujiError(f"at most {limit:,} decisions can be pending: learn, cancel or expire some")
        self._dispatcher.pending.ensure_capacity(count, limit)

    def ensure_candidate_limit(self, name: ArmName) -> CandidateLimit:
        """Return a candidate's limit. A new one counts from the next decision."""
        new_limit = CandidateLimit(first_id=self._dispatcher.pending.next_id)
        return self.candidate_limits.setdefault(str(name), new_limit)

    def set_capped_candidates(self, candidates: Candidates, eligible: Iterable[Any] | None) -> None:
        """Do what `set_candidates` does, within the `candidate_limits`."""
        capacities = {}
        if limits := self.candidate_limits:
            limits_by_index = enumerate(map(limits.get, map(str, candidates.names)))
            capacities = {index: limit.get_capacity() for index, limit in limits_by_index if limit}
        self.set_candidates(candidates, eligible, capacities)

    def choose_candidate(self, candidates: Candidates) -> tuple[int, ArmName, float]:
        """Return the id, name and probability of a decision among the current `candidates`."""
        arm, decision_id, probability = self._dispatch(opcodes.CHOOSE, 0, 0.0)
        if arm == opcodes.REFUSED:
            self.reserve_decisions(1)
            arm, decision_id, probability = self._dispatch(opcodes.CHOOSE, 0, 0.0)
        self._record_decision(decision_id, arm, NO_PLACEMENT, candidates)
        return decision_id, self.arm_names[arm], probability

    def choose_ranking(
        self, slot_count: int, candidates: Candidates | None
    ) -> list[tuple[int, ArmName, float]]:
        """Return the id, name and probability of a reserved decision for each slot, first slot first."""
        first_id, by_slot = self._dispatcher.pending.next_id, {}
        draws = self._fill_slots(slot_count, is_tracked=True)
        for decision_id, (arm, probability, _, placement) in enumerate(draws, first_id):
            self._record_decision(decision_id, arm, placement, candidates)
            by_slot[placement.slot] = decision_id, self.arm_names[arm], probability
        return list(map(by_slot.__getitem__, range(slot_count)))

    def record_batch(self, ids: Ints, arms: Ints, candidates: Candidates) -> None:
        for decision_id, arm in zip(ids.tolist(), arms.tolist(), strict=True):
            self._record_decision(decision_id, arm, NO_PLACEMENT, candidates)

    def _record_decision(
        self, decision_id: int, arm: int, placement: Placement, candidates: Candidates | None
    ) -> None:
        item = None
        if candidates is not None:
            name = candidates.names[arm]
            item = self.shown.share_item(
                name, candidates.keys[arm : arm + 1], candidates.values[arm : arm + 1]
            )
            if self.candidate_limits and (limit := self.candidate_limits.get(str(name))):
                limit.decision_count += 1
        self.shown[decision_id] = ShownDecision(placement, item)

    def settle_shown(self, decision_id: int, reward: float | None) -> None:
        """Learn the reward of a decision in `shown`, or with None, cancel it."""
        placement, item = self.shown.pop(decision_id)
        if item and reward is None:
            if (limit := self.candidate_limits.get(str(item.name))) and decision_id >= limit.first_id:
                limit.decision_count -= 1
        elif item:
            self._write_items(self._dispatch(opcodes.FIND_ARM, decision_id, 0.0)[0], item.keys, item.values)
        count, mean = 1.0, reward or 0.0
        if reward is not None and placement != NO_PLACEMENT:
            self.slots.add_outcomes(placement, 1.0, abs(reward), reward**2)
            count, total, _ = weigh_sums(placement.weight, 1.0, reward, reward**2, self.spec.is_binary)
            mean = total / count
        weights = self._dispatcher.weights
        weights[0], weights[1] = placement.weight, count
        try:
            opcode = opcodes.CANCEL if reward is None else opcodes.LEARN
            status = self._dispatch(opcode, decision_id, self._orient_rewards(mean))[0]
        finally:
            weights[0] = weights[1] = 1.0
        if status == opcodes.HISTORY_FULL:
            self.ensure_history_capacity(1)

    def choose_batch(self, rows: Floats) -> tuple[Ints, Ints, Floats]:
        """Return the ids, arms and probabilities of a reserved decision for each row."""
        pending = self._dispatcher.pending
        first_id = pending.next_id
        arms, probabilities = np.empty(len(rows), np.int64), np.empty(len(rows))
        try:
            with self._attach_batch(contexts=rows, arms=arms, probabilities=probabilities):
                for tile in dense.predict_in_tiles(self._learner.model, rows):
                    self._dispatch(opcodes.CHOOSE_BATCH, tile.start, len(tile))
        except BaseException:  # such as KeyboardInterrupt: the caller will never receive these decisions
            self._learner.resize(precomputed_rows=0)
            for decision_id in range(first_id, pending.next_id):
                self._dispatch(opcodes.CANCEL, decision_id, 0.0)
            raise
        return np.arange(first_id, first_id + len(rows)), arms, probabilities

    def list_pending_entries(self) -> Ints:
        return self._dispatcher.pending.list_pending_entries()

    def find_entries(self, ids: Ints) -> Ints:
        """Return the entry of each id, or a negative number if it is not pending."""
        entries = ids.astype(np.int64)
        with self._attach_batch(indices=entries):
            self._dispatch(opcodes.FIND_BATCH, 0, 0.0)
        return entries

    def get_entry_names(self, entries: Ints) -> list[ArmName]:
        """Return the name of the candidate that each pending entry showed."""
        items = (self.shown[each].item for each in self._dispatcher.pending.ids[entries].tolist())
        return [item.name for item in items if item]

    def get_entry_arms(self, entries: Ints) -> Ints:
        return self._dispatcher.pending.arms[entries]

    def settle_entries(self, entries: Ints, rewards: Floats) -> None:
        order = self._choose_training_order(len(entries))
        entries, rewards = entries[order], rewards[order]
        if self.shown:
            ids = self._dispatcher.pending.ids[entries]
            is_shown = np.fromiter(map(self.shown.__contains__, ids.tolist()), bool, len(ids))
            for decision_id, reward in zip(ids[is_shown].tolist(), rewards[is_shown].tolist(), strict=True):
                self.settle_shown(decision_id, reward)
            entries, rewards = entries[~is_shown], rewards[~is_shown]
        self._train_on_batch(
            opcodes.SETTLE_BATCH, 0, 0.0, indices=entries, totals=self._orient_rewards(rewards)
        )
