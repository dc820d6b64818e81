"""`CandidateMonitor`: the `GuardrailMonitor` of an experiment with candidates, in bounded memory."""

import math
from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from kuji.arrays import Floats
from kuji.experiments.db.records import ArmSums
from kuji.experiments.projections.guardrails import GuardrailMonitor
from kuji.experiments.settings import ExperimentState
from kuji.experiments.transaction import Transaction

MAX_TRACKED_CANDIDATES = 20_000  # beyond it, the half that was seen least recently starts again from zero
_COMPARISON_COUNT = 100_000  # the candidates among which the probability of a false stop is divided
_PAGE_DECISIONS = MAX_TRACKED_CANDIDATES // 2  # so that an eviction keeps the last page's candidates


class CandidateMonitor(GuardrailMonitor):
    """A row of its sums belongs to a candidate's id, whatever its attributes were."""

    _is_by_candidate = True

    def __init__(self, metric_names: list[str], start_keys: list[int], sums: Floats) -> None:
        super().__init__(metric_names, start_keys, sums)
        self._rows_by_name: dict[str, int] = {}  # the one that was seen last comes last

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        rows_by_name, sums = msgspec.msgpack.decode(data, type=tuple[dict[str, int], bytes])
        monitor = super().from_bytes(sums)
        monitor._rows_by_name = rows_by_name
        return monitor

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode((self._rows_by_name, super().to_bytes()))

    def apply_log(self, transaction: Transaction) -> None:
        state, repository = transaction.experiment_state, transaction.repository
        end = transaction.get_end_position(self.position)
        if state is self._checked_state and end == replace(
            self.position, last_decision_key=end.last_decision_key
        ):
            return
        start_keys = {str(arm.name): arm.resumed_key for arm in state.arms if arm.resumed_key}
        for name, start_key in start_keys.items():
            if (row := self._rows_by_name.get(name)) is not None and self._start_keys[row] != start_key:
                self._sums[row], self._start_keys[row] = 0, start_key
        for key in repository.items.iter_page_ends(
            self.position.last_closed_key, end.last_closed_key, _PAGE_DECISIONS
        ):
            page_end = replace(end, last_closed_key=key)
            for start_key in {0, *start_keys.values()}:
                rows = repository.scans.read_arm_sums(self.position, page_end, start_key, by_candidate=True)
                self._add_rows([row for row in rows if start_keys.get(row.arm, 0) == start_key], start_key)
            self.position = page_end
            if len(self._rows_by_name) > MAX_TRACKED_CANDIDATES:
                self._evict_candidates(state.stop_reasons)

    def update_stops(self, transaction: Transaction, state: ExperimentState) -> ExperimentState:
        if state is self._checked_state:
            return state
        new_stops = self._find_stops(
            transaction, state, math.ceil(_COMPARISON_COUNT / max(len(self._sums), 1))
        )
        arms = tuple(
            arm
            if (row := self._rows_by_name.get(str(arm.name))) is None
            else self._update_stop(row, arm, new_stops.get(row))
            for arm in state.arms
        )
        checked_state = state if arms == state.arms else replace(state, arms=arms)
        for name, row in self._rows_by_name.items() if new_stops else ():
            if row in new_stops and name not in state.arm_indices:
                checked_state = checked_state.with_updated_arm(name, stop=new_stops[row])
        self._checked_state = checked_state
        return checked_state

    def _list_row_arms(self) -> list[str]:
        return sorted(self._rows_by_name, key=self._rows_by_name.__getitem__)

    def _add_rows(self, rows: list[ArmSums], start_key: int) -> None:
        """A correction for a candidate that was evicted is skipped."""
        rows_by_name = self._rows_by_name
        for name in (row.arm for row in rows if row.outcome_count > 0):
            rows_by_name[name] = rows_by_name.pop(name, len(rows_by_name))
        if new_count := len(rows_by_name) - len(self._sums):
            self._sums = np.pad(self._sums, [(0, new_count), (0, 0), (0, 0)])
            self._start_keys += [start_key] * new_count
        for row in rows:
            if row.arm in rows_by_name:
                self._add_sums(rows_by_name[row.arm], row)

    def _evict_candidates(self, stopped_names: Iterable[str]) -> None:
        recent_names = list(self._rows_by_name)[-MAX_TRACKED_CANDIDATES // 2 :]
        names = dict.fromkeys([*filter(self._rows_by_name.__contains__, stopped_names), *recent_names])
        rows = list(map(self._rows_by_name.__getitem__, names))
        self._sums, self._start_keys = self._sums[rows], list(map(self._start_keys.__getitem__, rows))
        self._rows_by_name = {name: row for row, name in enumerate(names)}
