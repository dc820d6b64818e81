"""The queries that sum every metric by arm, for guardrails. A row has the fields of `ArmSums`."""

import functools
from typing import Any, NamedTuple

import sqlalchemy as sa

from kuji.experiments.db.log_reader import Expression, to_indicator, to_literal
from kuji.experiments.db.records import ACTIVE
from kuji.experiments.db.schema import candidates, changes, decisions, metric_values
from kuji.experiments.db.statements import CompiledQuery, is_in_experiment

_ZERO = to_literal(0)


def _build_measures(value: Expression, late_value: Expression) -> list[Expression]:
    timely_value = value - late_value
    return [timely_value, timely_value * timely_value, to_indicator(timely_value != _ZERO)]


def _build_query(
    arm: sa.Column[Any],
    key: sa.Column[Any],
    metric: sa.Column[Any] | None,
    terms: list[Expression],
    *predicates: Expression,
) -> CompiledQuery:
    """Sum `terms` over the rows of the table of `key`, whose decisions are in a range of keys."""
    table = source = key.table
    if table is not decisions:  # an outer join makes the planner scan `table` first
        source = table.outerjoin(decisions, is_in_experiment(decisions) & (decisions.c.key == key))  # type: ignore[assignment]
    if arm.table is candidates:
        source = source.outerjoin(
            candidates, is_in_experiment(candidates) & (candidates.c.id == decisions.c.item)
        )  # type: ignore[assignment]
    # Adding 0 keeps the planner from using the changes' index on decisions, whose range is the whole log.
    key_value = key + _ZERO if table is changes else key
    is_in_range = key_value > sa.bindparam("after_key"), key_value <= sa.bindparam("last_key")
    group_keys = [arm] if metric is None else [arm, metric]
    columns = arm, sa.null() if metric is None else metric, *map(sa.func.sum, terms)
    query = sa.select(*columns, sa.func.count()).select_from(source)
    return CompiledQuery(
        query.where(is_in_experiment(table), *is_in_range, *predicates).group_by(*group_keys)
    )


def _build_corrections_query(arm: sa.Column[Any]) -> CompiledQuery:
    change = changes.c
    new_measures = _build_measures(change.new_reward, change.new_late_reward)
    old_measures = _build_measures(change.old_reward, change.old_late_reward)
    differences = [new - old for new, old in zip(new_measures, old_measures, strict=True)]
    return _build_query(
        arm,
        change.decision,
        change.metric,
        [change.outcomes, *differences, old_measures[1]],
        change.sequence > sa.bindparam("after_sequence"),
        change.sequence <= sa.bindparam("last_sequence"),
        change.metric.is_not(None) | (change.outcomes != _ZERO),
    )


class ArmQueries(NamedTuple):
    corrections: CompiledQuery
    counts: CompiledQuery
    values: CompiledQuery


@functools.cache
def get_queries(*, by_candidate: bool) -> ArmQueries:
    """Return the queries that group by the arm's index, or by the candidate's id."""
    arm, row = candidates.c.name if by_candidate else decisions.c.arm, metric_values.c
    count_terms = [to_indicator(decisions.c.status == to_literal(ACTIVE)), *[_ZERO] * 4]
    value_terms = [_ZERO, *_build_measures(row.value, row.late_value), _ZERO]
    return ArmQueries(
        corrections=_build_corrections_query(arm),
        counts=_build_query(arm, decisions.c.key, None, count_terms),
        values=_build_query(arm, row.decision, row.metric, value_terms),
    )
