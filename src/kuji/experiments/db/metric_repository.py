"""`MetricRepository`: a view of an experiment in which one metric takes the place of the reward."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from kuji.experiments.db import queries
from kuji.experiments.db.database import Connection
from kuji.experiments.db.records import ExperimentRecord, Outcome, StoredDecision
from kuji.experiments.db.repository import ExperimentRepository


class MetricRepository(ExperimentRepository):
    """The commands for rewards work on it unchanged, so every metric has the objective's rules."""

    def __init__(self, connection: Connection, record: ExperimentRecord, metric: str) -> None:
        super().__init__(connection, record)
        self.metric = metric

    def update_outcomes(self, outcomes_by_key: Mapping[int, Outcome]) -> None:
        """A decision's status is not stored here, since only the objective's view changes it."""
        outcomes = sorted(outcomes_by_key.items())
        queries.DELETE_METRIC_VALUES.execute_rows(
            self._connection, [(self._id, key, self.metric) for key, _ in outcomes]
        )
        rows = [
            (self._id, key, self.metric, outcome.reward, outcome.late_reward)
            for key, outcome in outcomes
            if outcome.reward is not None
        ]
        queries.INSERT_METRIC_VALUES.execute_rows(self._connection, rows)

    def _build_decisions(self, rows: Iterable[tuple[object, ...]]) -> list[StoredDecision]:
        decisions = super()._build_decisions(rows)
        values = self.find_metric_values(decision.key for decision in decisions).get(self.metric, {})
        results = []
        for decision in decisions:
            value, late_value = values.get(decision.key, (None, None))
            results.append(replace(decision, reward=value, late_reward=late_value))
        return results
