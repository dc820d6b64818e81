"""Converts a table with a column for each arm to one with a column of arms."""

import re
from collections import defaultdict

import polars as pl

from kuji.tables.outcomes.measures import read_figures
from kuji.tables.outcomes.roles import ColumnRoles, has_text_form, is_zero_or_one
from kuji.tables.outcomes.vocabulary import (
    ARM_VALUE,
    IDENTIFIER_NAME,
    UNIT_NAMES,
    is_flag_name,
    matches_name,
    parse_metric,
)
from kuji.tables.roles import infer_role, select_time_columns
from kuji.tables.table import Table

_WORD_BOUNDARY = re.compile(r"[\s_:/-]+")
_SERIAL_NAME = re.compile(r"(?:.*[\s_.-])?[a-z]|.*\d+", re.IGNORECASE)  # as in B, variant_b and Ad 2


def unpivot_arms(roles: ColumnRoles) -> Table | None:
    """Return the table with a column `arm`, or None if its columns are not arms."""
    columns = [
        name
        for name, dtype in roles.table.frame.schema.items()
        if has_text_form(dtype)
        and name not in roles.fields
        and roles.roles_by_column.get(name) in (None, "event")
        and not (infer_role(name) == "period" or select_time_columns([name]))
        and not any(matches_name(pattern, name) for pattern in UNIT_NAMES)
    ]
    if len(columns) < 2:
        return None
    return (
        _transpose_metrics(roles, columns)
        or _stack_metrics(roles, columns)
        or _stack_outcomes(roles, columns)
    )


def _transpose_metrics(roles: ColumnRoles, columns: list[str]) -> Table | None:
    """Convert a row for each metric, which the first column names, as in Visitors and Conversions."""
    table, (label_column, *arm_columns) = roles.table, columns
    labels = roles.sample.text(label_column)
    metric_roles = {metric.role for label in labels.drop_nulls() if (metric := parse_metric(label))}
    if "count" not in metric_roles or labels.has_nulls() or labels.n_unique() < len(table) or "arm" in labels:
        return None
    cells = pl.DataFrame([table.text(name) for name in arm_columns]).transpose(column_names=labels.to_list())
    first_rows = pl.repeat(0, len(arm_columns), eager=True)
    return table.select_rows(first_rows).with_frame(cells.insert_column(0, pl.Series("arm", arm_columns)))


def _stack_metrics(roles: ColumnRoles, columns: list[str]) -> Table | None:
    """Convert columns such as "A visitors", "A conversions", "B visitors" and "B conversions"."""
    columns_by_arm: dict[str, dict[str, str]] = defaultdict(dict)
    for name in columns:
        if not parse_metric(name) and (parts := _split_arm_and_metric(name)):
            columns_by_arm[parts[0]][parts[1]] = name
    metric_sets = {frozenset(metrics) for metrics in columns_by_arm.values()}
    if len(columns_by_arm) < 2 or len(metric_sets) > 1:
        return None
    table = roles.table
    cells_by_arm = {
        arm: [table.text(name).alias(metric) for metric, name in sorted(metrics.items())]
        for arm, metrics in columns_by_arm.items()
    }
    stacked_columns = [name for metrics in columns_by_arm.values() for name in metrics.values()]
    return _stack_columns(table, cells_by_arm, stacked_columns)


def _split_arm_and_metric(column: str) -> tuple[str, str] | None:
    for boundary in _WORD_BOUNDARY.finditer(column):
        head, tail = column[: boundary.start()], column[boundary.end() :]
        for arm, metric in (head, tail), (tail, head):
            if parse_metric(metric) and not parse_metric(arm):
                return arm.strip("()"), metric
    return None


def _stack_outcomes(roles: ColumnRoles, columns: list[str]) -> Table | None:
    """Convert columns of outcomes. They may differ in length."""
    table = roles.table
    figures = {name: roles.read_sample_numbers(name) for name in columns}
    columns = [
        name for name in columns if is_zero_or_one(figures[name]) or not matches_name(IDENTIFIER_NAME, name)
    ]
    is_binary = all(is_zero_or_one(figures[name]) for name in columns)
    has_arm_names = all(_SERIAL_NAME.fullmatch(name) or matches_name(ARM_VALUE, name) for name in columns)
    if len(columns) < 2 or any(parse_metric(name) or not figures[name].count() for name in columns):
        return None
    if not has_arm_names and (
        not is_binary or any(infer_role(name) or (is_flag_name(name) and len(name) > 4) for name in columns)
    ):
        return None
    if not is_binary and roles.options.is_binary is not False:
        raise roles.build_error(
            "each arm has a column of numbers other than 0 and 1: give --amounts if each is one outcome, or "
            "else add a count for each arm, as in 'A visitors' and 'A conversions'"
        )
    cells_by_arm = {
        name: [read_figures(table, name, expect_integers=False).alias("reward")] for name in columns
    }
    for name, (cells,) in cells_by_arm.items():
        if not (cells == 0).any() and is_binary:
            table.reject(cells.is_null(), name, "could be 0 or not shown: write 0 for no reward")
    unit_columns = [name for name in table.columns if any(matches_name(each, name) for each in UNIT_NAMES)]
    stacked = _stack_columns(table, cells_by_arm, [*columns, *unit_columns])
    return stacked.drop_rows(stacked.frame["reward"].is_null())


def _stack_columns(
    table: Table, cells_by_arm: dict[str, list[pl.Series]], dropped_columns: list[str]
) -> Table:
    """Repeat the rows once for each arm, with that arm's cells."""
    row_count, arm_dtype = len(table), pl.Enum(list(cells_by_arm))
    stacked = pl.concat(
        pl.DataFrame(cells).with_columns(arm=pl.lit(arm, arm_dtype)) for arm, cells in cells_by_arm.items()
    )
    shared_columns = table.with_frame(
        table.frame.drop(dropped_columns).with_columns(arm=pl.int_range(row_count))
    )
    return shared_columns.select_rows(pl.int_range(len(stacked), eager=True) % row_count).with_columns(
        *stacked
    )
