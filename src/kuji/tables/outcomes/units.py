"""Merges the rows of each unit, such as a user or a recipient, into one outcome."""

from dataclasses import replace

import numpy as np
import polars as pl

from kuji.tables.outcomes.result import Outcomes
from kuji.tables.outcomes.roles import ColumnRoles, format_count
from kuji.tables.periods import find_time_column, rank_periods
from kuji.tables.table import Table, evaluate_in_parallel

_MAX_EXCLUDED_FRACTION = 0.2  # of the units. If more are in several arms, arms were not assigned by unit
_SAMPLE_ROWS = 20_000
_MISSING_UNITS = ("", "(not set)", "anonymous", "unknown", "guest", "null", "NULL", "None", "NA", "N/A")


def read_unit_keys(roles: ColumnRoles, table: Table, column: str) -> pl.Series:
    """Return a 64-bit hash of each row's unit. A row without one is a unit of its own.

    Ids lose their padding, and addresses their letter case.
    """
    cells, key = table.frame[column], pl.first()
    if not cells.dtype.is_integer():
        cells, key = cells if cells.dtype == pl.String else table.text(column), key.str.strip_chars()
        if roles.sample.text(column).str.contains("@", literal=True).any():
            key = key.str.to_lowercase()
    keys = evaluate_in_parallel(cells, key.hash())
    is_missing = cells.is_null()
    if cells.dtype == pl.String:
        is_missing |= keys.is_in(pl.Series(_MISSING_UNITS).hash().implode())
    if not is_missing.any():
        return keys
    return pl.int_range(len(keys), dtype=pl.UInt64, eager=True).zip_with(is_missing, keys)


def has_repeated_keys(keys: pl.Series) -> bool:
    """Sorting in NumPy is several times as fast as `Series.n_unique`."""
    return any(not np.diff(np.sort(part.to_numpy())).all() for part in (keys.head(_SAMPLE_ROWS), keys))


def merge_unit_rows(outcomes: Outcomes, is_exposure: pl.Series | None = None) -> Outcomes:
    """Return a row for each unit: 1 if any of its rows is, or the sum of its amounts.

    A unit's period and context are those of its first row. The rows in `is_exposure` come first.
    """
    roles, column = outcomes.roles, outcomes.roles.get_column("unit")
    assert column is not None
    if outcomes.counts is not None:
        is_unexposed = (outcomes.counts == 0) & (outcomes.rewards == 0)
        if is_unexposed.any():
            note = f"skipped {format_count(int(is_unexposed.sum()), 'row')} with a count of 0"
            outcomes = outcomes.drop_rows(is_unexposed).with_note(note)
        outcomes = replace(outcomes, counts=None, reward_squares=None, row_kind="outcomes")
    keys = read_unit_keys(roles, outcomes.table, column)
    if not has_repeated_keys(keys):
        return outcomes

    rows = pl.DataFrame({"unit": keys, "arm": outcomes.arms.to_physical(), "reward": outcomes.rewards})
    rows = _sort_chronologically(outcomes, rows.with_row_index("row"), is_exposure)
    units = _group_by_unit_and_arm(rows, pl.max("reward") if outcomes.is_binary else pl.sum("reward"))
    mixed_count = units["unit"].filter(units["is_mixed"]).n_unique()
    unit_count = mixed_count + int((~units["is_mixed"]).sum())
    is_mixing_common = mixed_count > _MAX_EXCLUDED_FRACTION * unit_count
    mixed_note = f"{format_count(mixed_count, 'unit')} in several arms"

    may_be_decisions = roles.has_probabilities or is_mixing_common
    is_inferred = is_exposure is None and not roles.options.unit
    if (
        is_inferred
        and mixed_count
        and (
            roles.table.has_candidates
            or (may_be_decisions and (_has_adaptive_probabilities(roles) or _is_randomized_by_row(units)))
        )
    ):
        del roles.roles_by_column[column]
        return outcomes.with_note(f"{column!r} has {mixed_note}, so each row is a decision of its own")
    if mixed_count and not is_mixing_common:
        units = units.filter(~pl.col("is_mixed"))
    units = units.select("row", "reward").sort("row")
    outcomes = replace(outcomes.select_rows(units["row"]), rewards=units["reward"])
    outcomes = outcomes.with_note(f"merged into {format_count(len(units), 'outcome')}, one for each unit")
    if mixed_count:
        action = "counted once in each" if is_mixing_common else "left out"
        outcomes = outcomes.with_note(f"{mixed_note} {action}")
    return outcomes


def _group_by_unit_and_arm(rows: pl.DataFrame, reward: pl.Expr) -> pl.DataFrame:
    """Return each group's first `row`, `reward` and `len`, and whether its unit `is_mixed` among arms."""
    aggregates = pl.first("row"), reward, pl.len()
    # One key is much faster than two, and suffices for most units.
    groups = rows.lazy().group_by("unit").agg(pl.max("arm"), *aggregates, min_arm=pl.min("arm"))
    units = groups.collect(engine="streaming")
    units = units.with_columns(is_mixed=pl.col("arm") != pl.col("min_arm")).drop("min_arm")
    if not units["is_mixed"].any():
        return units
    mixed_rows = rows.join(units.filter("is_mixed"), on="unit", how="semi", maintain_order="left")
    mixed_units = mixed_rows.group_by("unit", "arm").agg(*aggregates).with_columns(is_mixed=True)
    return pl.concat([units.filter(~pl.col("is_mixed")), mixed_units])


def _has_adaptive_probabilities(roles: ColumnRoles) -> bool:
    """Whether an arm's probability varies, as under a policy that decides each row anew."""
    arm, column = roles.get_column("arm"), roles.get_column("probability")
    columns = [column] if column else roles.list_usual_columns("probability")
    return arm is not None and roles.count_sample_values(arm, *columns) > roles.count_sample_values(arm)


def _sort_chronologically(
    outcomes: Outcomes, rows: pl.DataFrame, is_exposure: pl.Series | None
) -> pl.DataFrame:
    table, sort_keys = outcomes.table, []
    if is_exposure is not None:
        sort_keys.append(~is_exposure)
    time_column = find_time_column(table, outcomes.roles.list_free_columns())
    for column in [time_column] if time_column else outcomes.period_columns[:1]:
        if (ranks := rank_periods(table, column)) is not None and not ranks.is_sorted():
            sort_keys.append(ranks)
    return rows.sort(sort_keys, maintain_order=True, nulls_last=True) if sort_keys else rows


def _is_randomized_by_row(units: pl.DataFrame) -> bool:
    """Whether two rows of one unit share an arm about as rarely as any two rows."""
    row_count = pl.col("len").cast(pl.Float64)
    arm_counts = units.group_by("arm").agg(row_count.sum())["len"].to_numpy()
    chance_agreement = float((arm_counts**2).sum() / arm_counts.sum() ** 2)
    repeats = (
        units.filter(pl.col("is_mixed") | (row_count > 1))
        .group_by("unit")
        .agg(agreeing=(row_count * (row_count - 1)).sum() / row_count.sum(), total=row_count.sum() - 1)
    )
    return float(repeats["agreeing"].sum()) / float(repeats["total"].sum()) < (1 + chance_agreement) / 2
