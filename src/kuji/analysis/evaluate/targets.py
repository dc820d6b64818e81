"""Static targets: policies that do not learn, and so have a known distribution in every logged row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.wide_shares import unpivot_shares
from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.analysis.propensities import MAX_PROBABILITY
from kuji.arrays import Floats
from kuji.errors import KujiError
from kuji.tables import Table
from kuji.tables.limits import check_shape
from kuji.tables.names import match_names
from kuji.tables.table import get_category_names

_SHARE_SUM_TOLERANCE = 0.011  # thirds may be written as 0.33
_SPLIT_STATISTIC_COLUMNS = ("count", "reward", "rate", "traffic")  # in the result of `split`; not join keys

# For a chunk of rows: probabilities by row and the log's arms, or one row that applies to all.
# If the log's support has `lists`, they are by entry of those rows' lists instead.
type DistributionFunction = Callable[[slice], Floats]


@dataclass(frozen=True)
class StaticTarget:
    """Has either `compute_distributions` or `logged_arm_probabilities`.

    A distribution sums to less than 1 where the target may choose arms that the log lacks.
    """

    compute_distributions: DistributionFunction | None = None
    logged_arm_probabilities: Floats | None = None
    unlogged_arms: tuple[str, ...] = ()  # those that it may choose and the log does not name
    note: str | None = None


def build_uniform_target(log: Log) -> StaticTarget:
    arm_count = len(log.arm_names)
    distribution = np.full((1, arm_count), 1 / arm_count)
    note = f"An even split over {arm_count:,} arms."
    has_candidates = log.table.has_candidates and log.support.is_eligible is not None
    if has_candidates or log.slots is not None or log.support.lists is not None:
        note = "An even split over each row's candidates."
    return StaticTarget(_restrict_to_eligible(log, distribution, None), note=note)


def build_fixed_target(log: Log, shares: Mapping[Any, Any]) -> StaticTarget:
    for name, share in shares.items():
        if not isinstance(share, Real) or not 0 <= float(share) <= 1:
            raise KujiError(f"the target's share for {name!r} must be from 0 to 1, not {share!r}")
    if abs((total := sum(shares.values())) - 1) > _SHARE_SUM_TOLERANCE:
        raise KujiError(f"the target's shares must add up to 1, not {total:g}")
    return _build_matrix_target(
        log, list(map(str, shares)), np.array([list(shares.values())], np.float64), None
    )


def build_table_target(log: Log, table: Table) -> StaticTarget:
    """`table` has a column for each arm and a row for each logged row; or shares by audience."""
    if "share" in table.columns:
        return _build_audience_target(log, table)
    if len(table) not in (log.source_row_count, len(log)) and (long_table := unpivot_shares(log, table)):
        return _build_audience_target(log, long_table)
    if len(table) not in (log.source_row_count, len(log)):
        raise KujiError(
            f"the target has {len(table):,} rows of shares and the log {log.source_row_count:,}: give a row "
            "for each and a column an arm, or the columns 'arm' and 'share', or a row an arm and a column "
            "for each value of one of the log's columns"
        )
    if len(table) != len(log):
        table = table.select_rows(log.table.locate_rows(pl.int_range(len(log), eager=True)))
    matrix = np.column_stack([_read_shares(table, name) for name in table.columns])
    has_wrong_sum = abs(matrix.sum(axis=1) - 1) > _SHARE_SUM_TOLERANCE
    table.reject(has_wrong_sum, table.columns[0], "and its row do not add up to 1")
    return _build_matrix_target(log, table.columns, matrix, np.arange(len(log)))


def build_column_target(log: Log, column: str) -> StaticTarget:
    return StaticTarget(logged_arm_probabilities=_read_shares(log.table, column))


def reorder_to_log_arms(log: Log, arm_names: list[str], matrix: Floats) -> Floats:
    """Given a column for each of `arm_names`, return one for each of the log's arms, 0 where absent."""
    columns = {name: index for index, name in enumerate(match_names(arm_names, log.arm_names))}
    padded = np.pad(matrix, ((0, 0), (0, 1)))
    return np.ascontiguousarray(padded[:, [columns.get(name, -1) for name in log.arm_names]])


def _build_audience_target(log: Log, table: Table) -> StaticTarget:
    arm_column = table.require("arm")
    key_columns = [
        name for name in table.columns if name not in (arm_column, "share", *_SPLIT_STATISTIC_COLUMNS)
    ]
    arms, shares = table.read_categories(arm_column), _read_shares(table, "share")
    table.reject(arms.is_null(), arm_column, "needs an arm's name")
    target_keys, log_keys = _read_join_keys(table, key_columns), _read_join_keys(log.table, key_columns)
    table.reject(
        ~target_keys.with_columns(arms).to_struct().is_first_distinct(), arm_column, "is listed twice"
    )

    index_column = " "  # unlike any key's name
    audiences = target_keys.unique(maintain_order=True).with_row_index(index_column)
    target_audiences, log_audiences = (
        keys.join(audiences, on=keys.columns, how="left", nulls_equal=True, maintain_order="left")[
            index_column
        ]
        for keys in (target_keys, log_keys)
    )
    if key_columns:
        log.table.reject(log_audiences.is_null(), key_columns[0], "has no shares in the target")
    arm_names = get_category_names(arms)
    matrix = np.zeros((len(audiences), len(arm_names)))
    matrix[target_audiences.to_numpy(), arms.to_physical().to_numpy()] = shares
    has_wrong_sum = abs(matrix.sum(axis=1) - 1) > _SHARE_SUM_TOLERANCE
    table.reject(
        has_wrong_sum[target_audiences.to_numpy()], "share", "and the other arms' do not add up to 1"
    )
    return _build_matrix_target(log, arm_names, matrix, log_audiences.to_numpy() if key_columns else None)


def _read_join_keys(table: Table, key_columns: list[str]) -> pl.DataFrame:
    """Return the keys as text, with a constant column that makes a join without keys possible."""
    return pl.DataFrame(
        {"": np.zeros(len(table), np.bool_), **{name: table.text(name) for name in key_columns}}
    )


def _read_shares(table: Table, column: str) -> Floats:
    shares = table.numbers(column)
    table.reject((shares < 0) | (shares > MAX_PROBABILITY), column, "is not a probability from 0 to 1")
    return shares.to_numpy()


def _build_matrix_target(
    log: Log, arm_names: list[str], matrix: Floats, row_indices: IndexArray | None
) -> StaticTarget:
    """`row_indices` maps each logged row to a row of `matrix`. With None, `matrix` has one row for all."""
    if log.support.lists is not None:
        check_shape(len(matrix), len(log.arm_names), "the target, with a column for each of the log's arms,")
    distributions = reorder_to_log_arms(log, arm_names, matrix / matrix.sum(axis=1, keepdims=True))
    arm_names, logged_names = match_names(arm_names, log.arm_names), set(log.arm_names)
    unlogged_arms = tuple(
        name
        for name, shares in zip(arm_names, matrix.T, strict=True)
        if name not in logged_names and shares.any()
    )

    return StaticTarget(_restrict_to_eligible(log, distributions, row_indices), unlogged_arms=unlogged_arms)


def _restrict_to_eligible(log: Log, matrix: Floats, row_indices: IndexArray | None) -> DistributionFunction:
    """Redistribute the probability of ineligible arms to the others, in proportion."""
    is_eligible, all_lists = log.support.is_eligible, log.support.lists

    def compute_distributions(rows: slice) -> Floats:
        return matrix if row_indices is None else matrix[row_indices[rows]]

    def compute_entries(rows: slice) -> Floats:
        assert all_lists is not None
        lists = all_lists.slice_rows(rows)
        shares = matrix[0 if row_indices is None else lists.repeat_for_entries(row_indices[rows]), lists.arms]
        return divide_or_zero(shares, lists.repeat_for_entries(lists.sum_by_row(shares)))

    if all_lists is not None:
        return compute_entries
    if is_eligible is None:
        return compute_distributions

    def compute_restricted(rows: slice) -> Floats:
        unrestricted = compute_distributions(rows)
        restricted = unrestricted * is_eligible[rows]
        remaining_mass: Floats = 1 - (unrestricted - restricted).sum(axis=1, keepdims=True)
        return restricted / np.maximum(remaining_mass, 1e-9)

    return compute_restricted
