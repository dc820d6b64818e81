"""Reads the log between two positions as sums that the database groups, for the projections."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any, Literal, NamedTuple

import numpy as np
import sqlalchemy as sa

from kuji.arrays import Floats
from kuji.experiments.db.records import (
    ACTIVE,
    ERASED,
    GroupedSums,
    GroupKeys,
    ModelReaderOptions,
    Partition,
    Position,
)
from kuji.experiments.db.schema import changes, decisions, metric_values
from kuji.experiments.db.statements import CompiledQuery, is_in_experiment

_PAGE_ROWS = 100_000

type Expression = sa.ColumnElement[Any]
type MeasureBuilder = Callable[[Expression, Expression], Sequence[Expression]]


def create_model_reader(options: ModelReaderOptions) -> IncrementalLogReader:
    """Group by interval of decision numbers, context and arm. The measures are the reward and its square."""
    decision = decisions.c
    group_columns: dict[str, Expression] = {"contexts": decision.context, "arms": decision.arm}
    if options.with_propensities:
        group_columns |= {"probabilities": decision.probability, "eligible_masks": decision.eligible}
    if options.with_slot_weights:
        group_columns["slot_weights"] = sa.func.coalesce(decision.slot_weight, to_literal(1))
    return IncrementalLogReader(
        decision.number,
        group_columns,
        lambda reward, _late_reward: [reward, reward * reward],
        with_provisional_rewards=options.with_provisional_rewards,
        groups_by_reward=options.groups_by_reward,
    )


def create_report_reader(*, reads_metric: bool, with_holdout: bool) -> IncrementalLogReader:
    """Group by period, context, arm, eligible arms, distribution and order of draw; optionally by enrollment.

    The measures are the reward or the metric within the window, its square, and its late part.
    """

    def build_measures(reward: Expression, late_reward: Expression) -> list[Expression]:
        timely_reward = reward - late_reward
        return [timely_reward, timely_reward * timely_reward, late_reward]

    decision = decisions.c
    group_columns = {
        "contexts": decision.context,
        "arms": decision.arm,
        "eligible_masks": decision.eligible,
        "distributions": decision.probabilities,
        "distribution_keys": decision.distribution,
        "later_draw_flags": to_indicator(decision.ranking < decision.key),
    }
    if with_holdout:
        group_columns |= {
            "holdout_flags": decision.holdout,
            "holdout_shares": decision.holdout_share,
            "holdout_buckets": decision.holdout_bucket,
        }
    time = sa.func.coalesce(decision.time, decision.key)
    return IncrementalLogReader(time, group_columns, build_measures, reads_metric=reads_metric)


class _Page(NamedTuple):
    """The result of one query, with an item or column for each group."""

    keys: GroupKeys
    is_closed: Floats  # 0 or 1; only pages of changes use it
    replaced_squares: Floats  # likewise
    decision_counts: Floats
    outcome_sums: Floats
    row_count: int


class IncrementalLogReader:
    def __init__(
        self,
        bucket_column: Expression,
        group_columns: Mapping[str, Expression],
        build_measures: MeasureBuilder,
        *,
        with_provisional_rewards: bool = False,
        groups_by_reward: bool = False,
        reads_metric: bool = False,
    ) -> None:
        """Build the queries.

        Args:
            bucket_column: The column of a decision whose range a `Partition` divides.
            group_columns: The other columns to group by, each under its field of `GroupKeys`.
            build_measures: Returns the terms to sum, given a reward and its late part.
            with_provisional_rewards: Whether to yield the measures of pending decisions too.
            groups_by_reward: Whether all outcomes of a group must have the same reward.
            reads_metric: Whether to read a metric in place of the reward. Only the decisions that have a
                value are then read, and all counts are 0.
        """
        self._group_fields = list(group_columns)
        self._with_provisional_rewards = with_provisional_rewards
        group_keys = [_build_bucket_start(bucket_column), *group_columns.values()]
        self._decisions_query = (
            _build_metric_query(group_keys, build_measures)
            if reads_metric
            else _build_decisions_query(group_keys, build_measures, groups_by_reward)
        )
        is_selected = (
            changes.c.metric == sa.bindparam("metric") if reads_metric else changes.c.metric.is_(None)
        )
        # To group by reward, a change is the addition of its new outcome, then the removal of its old one.
        parts = [["new"], ["old"]] if groups_by_reward else [["new", "old"]]
        self._changes_queries = [
            _build_changes_query(group_keys, build_measures, each, with_provisional_rewards, is_selected)
            for each in parts
        ]

    def read_sums(
        self,
        connection: sa.Connection,
        experiment_id: int,
        start: Position,
        end: Position,
        partition: Partition,
        metric: str | None = None,
    ) -> Iterator[GroupedSums]:
        """Yield the increments that advance a projection from `start` to `end`."""
        parameters = partition._asdict() | {
            "experiment_id": experiment_id,
            "metric": metric,
            "last_closed_key": start.last_closed_key,
            "last_decision_key": start.last_decision_key,
        }

        def read_pages(query: CompiledQuery, after: int, last: int) -> Iterator[_Page]:
            return self._read_pages(connection, query, parameters, after, last)

        # Changes to decisions that the projection has already applied.
        for query in self._changes_queries if start.last_decision_key else ():
            for page in read_pages(query, start.last_change_number, end.last_change_number):
                sums = self._build_sums(
                    "correction", page, closed_sign=page.is_closed, pending_sign=1 - page.is_closed
                )
                yield sums._replace(replaced_squares=float(page.replaced_squares @ page.is_closed))

        # Decisions that were pending, and have closed.
        last_key = min(start.last_decision_key, end.last_closed_key)
        for page in read_pages(self._decisions_query, start.last_closed_key, last_key):
            sums = self._build_sums("closed", page, closed_sign=1, pending_sign=-1)
            yield sums._replace(decision_counts=np.zeros_like(page.decision_counts))

        # New decisions that have closed.
        for page in read_pages(self._decisions_query, start.last_decision_key, end.last_closed_key):
            yield self._build_sums("closed", page, closed_sign=1, pending_sign=0)

        # New decisions that are pending.
        after_key = max(start.last_decision_key, end.last_closed_key)
        for page in read_pages(self._decisions_query, after_key, end.last_decision_key):
            yield self._build_sums("pending", page, closed_sign=0, pending_sign=1)

    def _build_sums(
        self,
        kind: Literal["correction", "closed", "pending"],
        page: _Page,
        *,
        closed_sign: Any,
        pending_sign: Any,
    ) -> GroupedSums:
        pending_sums = page.outcome_sums * pending_sign
        return GroupedSums(
            kind=kind,
            keys=page.keys,
            decision_counts=page.decision_counts,
            pending_counts=pending_sums[0],
            outcome_sums=page.outcome_sums * closed_sign,
            provisional_sums=pending_sums[1:] * self._with_provisional_rewards,
            row_count=page.row_count,
        )

    def _read_pages(
        self,
        connection: sa.Connection,
        query: CompiledQuery,
        parameters: dict[str, Any],
        after: int,
        last: int,
    ) -> Iterator[_Page]:
        """Yield the rows whose cursor column is above `after` and at most `last`."""
        field_count = len(self._group_fields)
        while after < last:
            groups = query.fetch_rows(connection, parameters | {"after": after, "last": last})
            if not groups:
                return
            buckets, *columns, row_counts, last_cursors = zip(*groups, strict=True)
            group_values = dict(zip(self._group_fields, columns[:field_count], strict=True))
            numbers = np.array(
                columns[field_count + 1 :], np.float64
            )  # after the reward that they may be grouped by
            page = _Page(
                keys=GroupKeys(np.array(buckets, np.int64), **group_values),
                is_closed=numbers[0],
                replaced_squares=numbers[1],
                decision_counts=numbers[2],
                outcome_sums=numbers[3:],
                row_count=sum(row_counts),
            )
            yield page
            after = last_cursors[-1] if page.row_count == _PAGE_ROWS else last


def _build_bucket_start(column: Expression) -> Expression:
    partition = {name: sa.bindparam(name, type_=sa.BigInteger) for name in Partition._fields}
    width = sa.case(
        (column < partition["medium_start"], partition["coarse_width"]),
        (column < partition["fine_start"], partition["medium_width"]),
        else_=partition["fine_width"],
    )
    return column - column % width


def _build_decisions_query(
    group_keys: list[Expression], build_measures: MeasureBuilder, groups_by_reward: bool
) -> CompiledQuery:
    decision, zero = decisions.c, to_literal(0)
    counts_toward_cap = decision.status.in_([to_literal(ACTIVE), to_literal(ERASED)])
    reward, late_reward = (
        sa.func.coalesce(decision.reward, zero),
        sa.func.coalesce(decision.late_reward, zero),
    )
    terms = [
        zero,
        to_indicator(counts_toward_cap),
        to_indicator(decision.status == to_literal(ACTIVE)),
        *build_measures(reward, late_reward),
    ]
    group_keys = [*group_keys, reward if groups_by_reward else zero, to_literal(1)]
    return _build_page_query(decisions, decision.key, is_in_experiment(decisions), group_keys, terms)


def _build_metric_query(group_keys: list[Expression], build_measures: MeasureBuilder) -> CompiledQuery:
    row, zero = metric_values.c, to_literal(0)
    source = metric_values.outerjoin(
        decisions, is_in_experiment(decisions) & (decisions.c.key == row.decision)
    )
    predicate = is_in_experiment(metric_values) & (row.metric == sa.bindparam("metric"))
    terms = [zero, zero, zero, *build_measures(row.value, row.late_value)]
    return _build_page_query(source, row.decision, predicate, [*group_keys, zero, to_literal(1)], terms)


def _build_changes_query(
    group_keys: list[Expression],
    build_measures: MeasureBuilder,
    parts: list[str],
    with_provisional_rewards: bool,
    is_selected: Expression,
) -> CompiledQuery:
    """`parts` selects the addition of the "new" outcomes, the removal of the "old" ones, or both."""
    change, zero = changes.c, to_literal(0)
    terms_by_part = {
        "new": [
            zero,
            to_indicator(change.outcomes > zero),
            to_indicator(change.outcomes >= zero),
            *build_measures(change.new_reward, change.new_late_reward),
        ],
        "old": [
            change.old_reward * change.old_reward,
            -to_indicator(
                (change.outcomes < zero) & (change.kind != "erase")
            ),  # which still counts toward a cap
            -to_indicator(change.outcomes <= zero),
            *(-measure for measure in build_measures(change.old_reward, change.old_late_reward)),
        ],
    }
    terms = [reduce(add, each) for each in zip(*map(terms_by_part.__getitem__, parts), strict=True)]
    is_closed = change.decision <= sa.bindparam("last_closed_key")
    is_applied = change.decision <= sa.bindparam("last_decision_key")
    changes_reward = (change.new_reward != change.old_reward) | (
        change.new_late_reward != change.old_late_reward
    )
    # A change that is skipped takes effect when its decision's window closes, and the final reward is read.
    has_effect = (is_applied if with_provisional_rewards else is_closed) & changes_reward
    predicate = (
        is_in_experiment(changes) & is_selected & (has_effect | (is_applied & (change.outcomes != zero)))
    )
    # An outer join makes the planner scan the changes first.
    source = changes.outerjoin(decisions, is_in_experiment(decisions) & (decisions.c.key == change.decision))
    reward = change[f"{parts[0]}_reward"] if len(parts) == 1 else zero
    return _build_page_query(
        source, change.sequence, predicate, [*group_keys, reward, to_indicator(is_closed)], terms
    )


def _build_page_query(
    source: sa.FromClause,
    cursor_column: Expression,
    predicate: Expression,
    group_keys: list[Expression],
    terms: list[Expression],
) -> CompiledQuery:
    """Select `group_keys`, the sums of `terms`, the row count and the last cursor value, for one page."""
    expressions = [*group_keys, *terms, cursor_column]
    page = (
        sa.select(*(expression.label(f"c{index}") for index, expression in enumerate(expressions)))
        .select_from(source)
        .where(cursor_column > sa.bindparam("after"), cursor_column <= sa.bindparam("last"), predicate)
        .order_by(cursor_column)
        .limit(to_literal(_PAGE_ROWS))
        .subquery()
    )
    *columns, cursor = page.c
    keys, sums = columns[: len(group_keys)], map(sa.func.sum, columns[len(group_keys) :])
    last_cursor = sa.func.max(cursor)
    query = sa.select(*keys, *sums, sa.func.count(), last_cursor).group_by(*keys).order_by(last_cursor)
    return CompiledQuery(query)


def to_indicator(predicate: Expression) -> Expression:
    return sa.case((predicate, to_literal(1)), else_=to_literal(0))


def to_literal(number: int) -> Expression:
    """Return an integer that is part of the SQL text, not a bound parameter."""
    return sa.literal_column(str(number), sa.Integer)
