"""`ScanRepository`: reads ranges of one experiment's log, as rows for exports and as sums for projections."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

import sqlalchemy as sa

from kuji.experiments.db import arm_sums, queries
from kuji.experiments.db.base_repository import Repository, select_rows
from kuji.experiments.db.records import (
    ERASED,
    ArmSums,
    DecisionPage,
    GroupedSums,
    ModelReaderOptions,
    Partition,
    Position,
)
from kuji.experiments.db.schema import decisions, metric_values
from kuji.experiments.db.statements import CompiledQuery


class ScanRepository(Repository):
    def read_decision_page(self, after_key: int, last_key: int, limit: int) -> DecisionPage:
        """Return the first `limit` decisions in this range of keys that are not erased."""
        decision = decisions.c
        columns = {
            "keys": decision.key,
            "times": sa.func.coalesce(decision.time, decision.key),
            "units": decision.unit,
            "contexts": decision.context,
            "arms": decision.arm,
            "probabilities": decision.probability,
            "eligible_masks": decision.eligible,
            "distributions": decision.probabilities,
            "statuses": decision.status,
            "rewards": decision.reward,
            "late_rewards": decision.late_reward,
            "holdout_flags": decision.holdout,
            "ranking_keys": decision.ranking,
            "slots": decision.slot,
        }
        predicates = decision.key > after_key, decision.key <= last_key, decision.status < ERASED
        query = select_rows(decision.distribution, *columns.values()).where(*predicates)
        if not (rows := self._execute(query.order_by(decision.key).limit(limit)).all()):
            return DecisionPage()
        references, *values = zip(*rows, strict=True)
        page = DecisionPage(**dict(zip(columns, values, strict=True)))
        return page._replace(distributions=self._resolve_distributions(page.distributions, references))

    def read_model_sums(
        self, start: Position, end: Position, partition: Partition, options: ModelReaderOptions
    ) -> Iterator[GroupedSums]:
        """Yield the model's increments between two positions: see `log_reader.create_model_reader`."""
        reader = queries.get_model_reader(options)
        return reader.read_sums(self._connection, self._id, start, end, partition)

    def read_report_sums(
        self, start: Position, end: Position, period_length: int, metric: str | None, *, with_holdout: bool
    ) -> Iterator[GroupedSums]:
        """Yield the report's increments between two positions: see `log_reader.create_report_reader`."""
        partition = Partition(period_length, 0, period_length, 0, period_length)
        reader = queries.get_report_reader(reads_metric=metric is not None, with_holdout=with_holdout)
        for sums in reader.read_sums(self._connection, self._id, start, end, partition, metric):
            distributions = self._resolve_distributions(sums.keys.distributions, sums.keys.distribution_keys)
            yield sums._replace(keys=sums.keys._replace(distributions=distributions))

    def read_arm_sums(
        self, start: Position, end: Position, after_key: int, *, by_candidate: bool = False
    ) -> Iterator[ArmSums]:
        """Yield the increments between two positions, for the closed decisions after `after_key`."""

        def read_rows(query: CompiledQuery, first_key: int, last_key: int, **extra: int) -> Iterable[ArmSums]:
            parameters = {"experiment_id": self._id, "after_key": first_key, "last_key": last_key} | extra
            return starmap(ArmSums, query.fetch_rows(self._connection, parameters))

        statements = arm_sums.get_queries(by_candidate=by_candidate)
        if start.last_change_number < end.last_change_number and after_key < start.last_closed_key:
            sequences = {"after_sequence": start.last_change_number, "last_sequence": end.last_change_number}
            yield from read_rows(statements.corrections, after_key, start.last_closed_key, **sequences)
        if (first_key := max(after_key, start.last_closed_key)) < end.last_closed_key:
            for query in (statements.counts, statements.values):
                yield from read_rows(query, first_key, end.last_closed_key)

    def find_last_reported_key(self, metric: str) -> int:
        """Return the key of the newest decision that has a value of `metric`, or 0 if none has."""
        row = metric_values.c
        query = select_rows(row.decision).where(row.metric == metric).order_by(row.decision.desc())
        return self._read_first(query) or 0

    def _resolve_distributions(
        self, packed: Sequence[bytes | None], references: Sequence[int | None]
    ) -> Sequence[bytes | None]:
        """Fill in the distributions that are stored with the decisions whose keys are `references`."""
        if not (by_key := dict(self._fetch_matching(queries.SELECT_DISTRIBUTIONS, filter(None, references)))):
            return packed
        return list(map(by_key.get, references, packed, strict=True))
