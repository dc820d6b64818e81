"""`GuardrailMonitor`: each arm's sums of each metric, as a projection of the log, and the stops they imply.

It runs while deciding, so it uses neither Polars nor the engine.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from kuji.analysis.guardrails import MetricSums, find_violations
from kuji.arrays import Floats
from kuji.experiments.db.records import START_POSITION, ArmSums, Position
from kuji.experiments.projections.snapshots import has_lost_precision
from kuji.experiments.settings import ArmState, ExperimentState, Stop
from kuji.experiments.transaction import Transaction

_FLOAT_TYPE = np.dtype("<f8")
_MEASURE_COUNT = len(MetricSums._fields)
_SQUARES = MetricSums._fields.index("squares")


class _Snapshot(msgspec.Struct):
    position: Position = msgspec.field(name="position")
    metric_names: list[str] = msgspec.field(name="metrics")
    start_keys: list[int] = msgspec.field(name="starts")
    sums: bytes = msgspec.field(name="sums")


class _UnreportedDecisions(msgspec.Struct):
    """The closed decisions after the last one that has a value of some metric."""

    after_key: int
    position: Position
    counts: Counter[Any]  # by `ArmSums.arm`


class GuardrailMonitor:
    """An arm's sums cover its closed decisions after its `ArmState.resumed_key`, without late values."""

    snapshot_kind = "guardrails"
    _is_by_candidate = False

    def __init__(self, metric_names: list[str], start_keys: list[int], sums: Floats) -> None:
        self.position, self.unsaved_row_count = START_POSITION, 0
        self._metric_names, self._start_keys = metric_names, start_keys
        self._sums = sums.reshape(len(start_keys), len(metric_names), _MEASURE_COUNT)
        self._checked_state: ExperimentState | None = None  # its stops agree with the present sums
        self._has_lost_precision = False
        self._unreported_by_metric: dict[str, _UnreportedDecisions] = {}

    @classmethod
    def create(cls, transaction: Transaction) -> Self:
        return cls(list(transaction.settings.metrics), [], np.zeros(0))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        snapshot = msgspec.msgpack.decode(data, type=_Snapshot)
        sums = np.frombuffer(snapshot.sums, _FLOAT_TYPE).copy()
        monitor = cls(snapshot.metric_names, snapshot.start_keys, sums)
        monitor.position = snapshot.position
        return monitor

    def to_bytes(self) -> bytes:
        sums = self._sums.astype(_FLOAT_TYPE).tobytes()
        return msgspec.msgpack.encode(_Snapshot(self.position, self._metric_names, self._start_keys, sums))

    def has_drifted(self) -> bool:
        return self._has_lost_precision

    def apply_log(self, transaction: Transaction) -> None:
        if transaction.experiment_state is not self._checked_state:
            self._apply_start_keys([arm.resumed_key for arm in transaction.experiment_state.arms])
        start, end = self.position, transaction.get_end_position(self.position)
        has_new_outcomes = end != replace(start, last_decision_key=end.last_decision_key)
        for start_key in set(self._start_keys) if has_new_outcomes else ():
            for row in transaction.repository.scans.read_arm_sums(start, end, start_key):
                if self._start_keys[row.arm] == start_key:
                    self._add_sums(row.arm, row)
        self.position = end

    def update_stops(self, transaction: Transaction, state: ExperimentState) -> ExperimentState:
        """Return `state` itself if its stops agree with the sums, or else a corrected copy.

        A stop outlasts the evidence that caused it, unless the arm's mean comes back within the bound.
        """
        if state is self._checked_state:
            return state
        new_stops = self._find_stops(transaction, state)
        arms = tuple(
            self._update_stop(index, arm, new_stops.get(index)) for index, arm in enumerate(state.arms)
        )
        self._checked_state = state if arms == state.arms else replace(state, arms=arms)
        return self._checked_state

    def _add_sums(self, index: int, row: ArmSums) -> None:
        self._checked_state = None
        self.unsaved_row_count += row.row_count
        if row.metric is None:
            self._sums[index, :, 0] += row.outcome_count
            return
        sums = self._sums[index, self._metric_names.index(row.metric)]
        sums += 0, row.total, row.squares, row.nonzero_count
        self._has_lost_precision |= has_lost_precision(row.replaced_squares, sums[_SQUARES])

    def _update_stop(self, index: int, arm: ArmState, new_stop: Stop | None) -> ArmState:
        if stop := arm.stop:
            count, total, *_ = self._sums[index, self._metric_names.index(stop.metric)]
            is_beyond_bound = count > 0 and (total - stop.bound * count) * (stop.mean - stop.bound) > 0
            # A process whose clock is behind has not yet seen all of the evidence.
            if is_beyond_bound or self.position.last_closed_key < stop.last_closed_key:
                return arm
        return replace(arm, stop=new_stop) if stop or new_stop else arm

    def _find_stops(
        self, transaction: Transaction, state: ExperimentState, comparison_factor: int = 1
    ) -> dict[int, Stop]:
        """`comparison_factor` multiplies the number of tests for which the threshold is corrected."""
        stops: dict[int, Stop] = {}
        for name, bound in state.guardrails.items():
            metric, sums = state.metrics[name], MetricSums(*self._sums[:, self._metric_names.index(name)].T)
            find_violating_arms = partial(
                find_violations,
                bound=bound,
                is_upper_bound=metric.minimize,
                is_binary=metric.is_binary,
                guardrail_count=len(state.guardrails) * comparison_factor,
            )
            arms = find_violating_arms(sums)
            is_zero_beyond_bound = bound < 0 if metric.minimize else bound > 0
            if is_zero_beyond_bound and len(arms):
                # The test holds for every prefix of the log, so it can omit unreported decisions.
                counts = sums.counts - self._count_unreported_decisions(transaction, name)
                arms = find_violating_arms(sums := sums._replace(counts=counts.clip(0)))
            for arm in arms:
                mean, count = float(sums.totals[arm] / sums.counts[arm]), round(sums.counts[arm])
                stops.setdefault(
                    arm, Stop(name, metric.is_binary, bound, mean, count, self.position.last_closed_key)
                )
        return stops

    def _count_unreported_decisions(self, transaction: Transaction, metric: str) -> Floats:
        """Count each row's closed decisions after the last one that has a value of `metric`."""
        scans, end = transaction.repository.scans, self.position
        unreported = self._unreported_by_metric.get(metric)
        after_key = scans.find_last_reported_key(metric)
        if unreported is None or unreported.after_key != after_key:
            unreported = _UnreportedDecisions(after_key, replace(end, last_closed_key=0), Counter())
        for row in scans.read_arm_sums(
            unreported.position, end, after_key, by_candidate=self._is_by_candidate
        ):
            unreported.counts[row.arm] += row.outcome_count if row.metric is None else 0
        counts = Counter({arm: unreported.counts[arm] for arm in self._list_row_arms()})
        self._unreported_by_metric[metric] = _UnreportedDecisions(after_key, end, counts)
        return np.array(list(counts.values()), np.float64)

    def _list_row_arms(self) -> Sequence[int | str]:
        """Return the `ArmSums.arm` of each row of the sums."""
        return range(len(self._sums))

    def _apply_start_keys(self, start_keys: list[int]) -> None:
        """Start from zero for each new or resumed arm. No decision after its key has been applied yet."""
        sums = np.zeros((len(start_keys), *self._sums.shape[1:]))
        for arm, (old_key, new_key) in enumerate(zip(self._start_keys, start_keys, strict=False)):
            if old_key == new_key:
                sums[arm] = self._sums[arm]
        self._sums, self._start_keys = sums, start_keys
