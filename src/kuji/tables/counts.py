"""`read_counts`: each arm's number of outcomes and total reward."""

from collections.abc import Callable
from typing import Unpack

import polars as pl

from kuji.tables.options import ReadOptions
from kuji.tables.outcomes import ColumnChoice, OutcomeOptions, read_outcomes
from kuji.tables.read import TableLike, read_table


def read_counts(
    source: TableLike,
    *,
    arm: str | None = None,
    reward: str | None = None,
    count: ColumnChoice = None,
    unit: ColumnChoice = None,
    cumulative: bool | None = None,
    binary: bool = True,
    on_read: Callable[[str], None] | None = None,
    **read_options: Unpack[ReadOptions],
) -> pl.DataFrame:
    """Sum a table's outcomes by arm.

    Args:
        source: A table of outcomes, events or totals.
        arm: The column of arm names. By default, each column is found by its usual names.
        reward: The column of rewards or rates or, if the rows are events, the rewarded event.
        count: The column with each row's number of outcomes, or False if each row is one.
        unit: The column of people's ids, each of which counts once, or False to count every row.
        cumulative: Whether the rows are running totals. By default, rows that look so are an error.
        binary: Whether each outcome is 0 or 1, so that a reward must lie between 0 and its count.
        on_read: Called with one line on how the table was read.
        read_options: `where`, `encoding`, `timezone`, `hidden_rows` and `percent`, as for `read_table`.

    Returns:
        A row for each arm, in first-seen order: `arm`, `count`, and `reward`, the sum of its outcomes.

    Raises:
        KujiError: The table is unreadable, a column is missing or ambiguous, or a row is invalid.
    """
    options = OutcomeOptions(
        arm=arm, reward=reward, count=count, unit=unit, is_binary=binary, is_cumulative=cumulative
    )
    outcomes = read_outcomes(read_table(source, **read_options), options)
    if on_read:
        on_read(outcomes.format_reading())
    rows = pl.DataFrame({"arm": outcomes.arms, "reward": outcomes.rewards}).select(
        pl.col("arm").cast(pl.String),
        count=1.0 if outcomes.counts is None else outcomes.counts,
        reward="reward",
    )
    return rows.group_by("arm", maintain_order=True).sum()
