"""Converts a target's shares by audience from a cross table to a row for each audience and arm."""

import re

import polars as pl

from kuji.analysis.evaluate.log import Log
from kuji.tables import Table
from kuji.tables.names import match_names

_SEPARATOR = r"[\s_=:.-]*"
_SAMPLE_ROWS = 100_000


def unpivot_shares(log: Log, table: Table) -> Table | None:
    """Return a table of `arm`, `share` and columns of the log, or None if `table` is no cross table.

    Its rows are arms and its columns the values of one column of the log, as in `position_1` or `phone`; or
    its columns are arms and its rows are identified by columns of the log.
    """
    matched_names = match_names(table.columns, log.arm_names)
    other_columns = [
        column for column, name in zip(table.columns, matched_names, strict=True) if name not in log.arm_names
    ]
    has_arm_column = table.has_column(log.arm_column)
    arm_column = table.resolve_column(log.arm_column) if has_arm_column else table.find("arm")
    if arm_column in other_columns and len(table.columns) > 1:
        return _unpivot_audience_columns(log, table, arm_column)
    key_columns = [column for column in other_columns if log.table.has_column(column)]
    if not key_columns or len(other_columns) == len(table.columns):
        return None
    keys = pl.DataFrame([table.text(column) for column in key_columns])
    frames = [
        keys.with_columns(arm=pl.lit(column), share=table.numbers(column))
        for column in table.columns
        if column not in key_columns
    ]
    return _stack_frames(table, frames)


def _unpivot_audience_columns(log: Log, table: Table, arm_column: str) -> Table | None:
    share_columns = [column for column in table.columns if column != arm_column]
    arms = table.text(arm_column).alias("arm").to_frame()
    for key in log.table.columns:
        if log.table.frame[key].dtype.is_nested():
            continue
        prefix = re.compile(f"^{re.escape(key)}{_SEPARATOR}", re.IGNORECASE)
        values = [prefix.sub("", column) for column in share_columns]
        has_prefixes = all(map(prefix.match, share_columns))
        if has_prefixes or set(log.table.head(_SAMPLE_ROWS).text(key).unique()) <= set(values):
            frames = [
                arms.with_columns(pl.lit(value).alias(key), share=table.numbers(column))
                for column, value in zip(share_columns, values, strict=True)
            ]
            return _stack_frames(table, frames)
    if len(share_columns) == 1:
        return _stack_frames(table, [arms.with_columns(share=table.numbers(share_columns[0]))])
    return None


def _stack_frames(table: Table, frames: list[pl.DataFrame]) -> Table:
    """Each frame has a row for each row of `table`, whose locations are kept for error messages."""
    return Table(pl.concat(frames), table.source, lambda index: table.row_location(index % len(table)))
