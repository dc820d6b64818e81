"""`RankingSampler`: decides the rows that have slots or candidates. A plain choice is a ranking of one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kuji.bandit.runtime import RankedDecision
from kuji.errors import ConflictError, KujiError
from kuji.experiments.commands.decision_log import find_unexpired_decisions, get_seed
from kuji.experiments.commands.holdout_sampler import RankingHoldout
from kuji.experiments.commands.messages import DecisionCommand, Eligible
from kuji.experiments.commands.ranking_writer import RankingWriter
from kuji.experiments.db.records import ACTIVE, StoredDecision
from kuji.experiments.projections.replica import Replica
from kuji.experiments.transaction import Transaction
from kuji.features.candidates import Candidates


class _Row(NamedTuple):
    unit: str | None
    context: str | None
    eligible: Eligible
    candidates: Candidates | None
    slot_count: int | None  # None for a plain choice


class _Slot(NamedTuple):
    key: int
    name: str  # of the arm or the candidate
    probability: float


class _Ranking(NamedTuple):
    slot_count: int | None
    slots: list[_Slot]  # first slot first


class RankingSampler:
    """After `decide_rows`, the arrays are those of a `BatchSampler`, with an item for each row and slot.

    With candidates, an arm is an index into its row's candidates.
    """

    def __init__(self, transaction: Transaction, replica: Replica, commands: list[DecisionCommand]) -> None:
        self._transaction, self._replica = transaction, replica
        self._rows = [row for command in commands for row in _iter_rows(command)]
        self._writer, self._seed = RankingWriter(transaction, replica), get_seed(transaction)
        self._holdout = RankingHoldout(transaction, self._seed, [row.unit for row in self._rows])
        self._rankings_by_unit: dict[str | None, _Ranking] = {}
        self._listed_counts: Counter[int] = Counter()  # the new decisions, by index in the state's arms

    def decide_rows(self) -> None:
        """Give every row its decisions, or raise `KujiError` and leave the log and the model unchanged."""
        transaction, replica = self._transaction, self._replica
        if transaction.settings.sticky:
            self._load_sticky_rankings()
        if any(row.slot_count for row in self._rows):
            replica.runtime.slots.refit()
        try:
            results = [result for row in self._rows for result in self._decide_row(row)]
        except KujiError:
            self._writer.revert_decisions()
            raise
        self._writer.write_rows()
        replica.position = replace(replica.position, last_decision_key=transaction.head.last_key)
        columns = np.array(results, "i8,i8,f8,?")
        self.keys, self.arms, self.probabilities, self.is_new = (columns[f"f{index}"] for index in range(4))

    def _load_sticky_rankings(self) -> None:
        """Find each unit's latest ranking, unless one of its decisions is cancelled."""
        transaction = self._transaction
        latest_decisions = find_unexpired_decisions(transaction, [row.unit for row in self._rows])
        earlier_keys = (key for latest in latest_decisions for key in latest.ranking_keys[:-1])
        by_key = {
            each.key: each
            for each in (*latest_decisions, *transaction.repository.find_decisions(earlier_keys))
        }
        names = transaction.find_arm_names(by_key.values())

        def build_slot(decision: StoredDecision) -> _Slot:
            return _Slot(decision.key, names[decision.key], decision.probability)

        for latest in latest_decisions:
            decisions = sorted(map(by_key.__getitem__, latest.ranking_keys), key=lambda each: each.slot or 0)
            if all(decision.status == ACTIVE for decision in decisions):
                self._rankings_by_unit[latest.unit] = _Ranking(
                    latest.slot_count, list(map(build_slot, decisions))
                )

    def _decide_row(self, row: _Row) -> list[tuple[int, int, float, bool]]:
        """Return each slot's key, arm and probability, and whether it is new."""
        replica, state = self._replica, self._transaction.experiment_state
        if (row.slot_count or 1) > 1 and state.phase == "finished":
            raise ConflictError(
                f"the experiment is finished on {state.final_arm_name!r}, which cannot fill {row.slot_count} "
                "slots: resume it to get rankings"
            )
        replica.set_arms(row.eligible, row.candidates, self._listed_counts)
        if (sticky := self._rankings_by_unit.get(row.unit)) and sticky.slot_count == row.slot_count:
            arms = [replica.find_allowed_arm(slot.name) for slot in sticky.slots]
            if None not in arms:
                return [
                    (slot.key, arm or 0, slot.probability, False)
                    for slot, arm in zip(sticky.slots, arms, strict=True)
                ]
        draws, keys = self._draw_and_store(row)
        results = sorted(zip(keys, draws, strict=True), key=lambda result: result[1].placement.slot)
        if row.unit is not None and self._transaction.settings.sticky:
            names = replica.runtime.arm_names
            slots = [_Slot(key, str(names[draw.arm]), draw.probability) for key, draw in results]
            self._rankings_by_unit[row.unit] = _Ranking(row.slot_count, slots)
        return [(key, draw.arm, draw.probability, True) for key, draw in results]

    def _draw_and_store(self, row: _Row) -> tuple[list[RankedDecision], range]:
        replica, slot_count = self._replica, row.slot_count or 1
        replica.check_capacity(0)
        replica.runtime.check_slot_count(slot_count)
        number = self._writer.decision_count
        enrollment, draws = self._holdout.draw_ranking(replica, row.unit, slot_count)
        if draws:
            replica.add_ranking(row.context, draws, number, sign=1)
        else:
            replica.set_seed(self._seed, number)
            draws = replica.sample_ranking(row.context, slot_count, number)
        keys, listed_arms = self._writer.add_ranking(
            row.unit, row.context, row.candidates, draws, enrollment, is_ranking=row.slot_count is not None
        )
        self._listed_counts.update(listed_arms)
        return draws, keys


def _iter_rows(command: DecisionCommand) -> Iterator[_Row]:
    no_candidates: Sequence[Candidates | None] = [None] * len(command.units)
    candidates = command.candidates or no_candidates
    for columns in zip(command.units, command.contexts, command.eligible, candidates, strict=True):
        yield _Row(*columns, command.slot_count)
