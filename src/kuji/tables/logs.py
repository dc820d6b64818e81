"""The columns of kuji's own logs."""

import msgspec
import polars as pl

from kuji.arrays import Floats
from kuji.errors import KujiError
from kuji.tables.table import Table, get_category_names

RESERVED_COLUMNS = (
    *("id", "time", "unit", "arm", "probability", "reward", "eligible", "probabilities", "late"),
    *("late_reward", "reward_so_far", "decision_status", "count", "reward_squares", "period", "live_arms"),
)
"""The names that a context field may not have, because they mean something else in a log."""
ATTRIBUTE_PREFIX = "attribute."
REQUIRED_LOG_COLUMNS = {"arm", "probability", "reward", "probabilities"}
_EXPORTED_ORDER = ("time", "arm", "probability", "reward", "decision_status")
_DECISION_STATUSES = ("pending", "closed", "cancelled", "finished")


def is_kuji_log(table: Table) -> bool:
    return set(table.columns) >= REQUIRED_LOG_COLUMNS


def has_rankings(table: Table) -> bool:
    """Whether each row is one slot of a ranking, with probabilities conditional on its earlier rows."""
    return {"slot", "ranking"} <= set(table.columns)


def reject_later_slots(table: Table, purpose: str) -> None:
    """Raise `KujiError` if a row is in a later slot of a ranking, for a `purpose` that ignores slots."""
    if has_rankings(table):
        problem = f"is a later slot, and {purpose} takes only the first: add where='slot=1' (--where slot=1)"
        table.reject(table.numbers("slot", missing=True) > 1, "slot", problem)


def has_drop_probabilities(table: Table) -> bool:
    """Whether the log is a sample of the events, and `pdrop` has each row's probability of being left out."""
    return is_kuji_log(table) and "pdrop" in table.columns and "pdrop" not in list_declared_fields(table)


def read_sampling_weights(table: Table) -> Floats | None:
    """Return each row's inverse probability of being logged, scaled to mean 1, or None without `pdrop`."""
    if not has_drop_probabilities(table):
        return None
    drop_probabilities = table.numbers("pdrop", missing=True).fill_null(0)
    table.reject(~drop_probabilities.is_between(0, 1, "left"), "pdrop", "is not at least 0 and below 1")
    weights: Floats = 1 / (1 - drop_probabilities.to_numpy())
    return weights / float(weights.mean())


def list_attribute_columns(table: Table) -> list[str]:
    """Return the columns that describe each row's item."""
    return [name for name in table.columns if name.startswith(ATTRIBUTE_PREFIX)]


def list_context_columns(table: Table) -> list[str]:
    """Return the context fields of a kuji log. Other tables have none unless the user names them."""
    if not is_kuji_log(table):
        return []
    reserved_names = {*RESERVED_COLUMNS, *list_outcome_columns(table), *list_attribute_columns(table)}
    if has_rankings(table):
        reserved_names |= {"slot", "ranking"}
    if has_drop_probabilities(table):
        reserved_names.add("pdrop")
    if "live_arms" in list_declared_fields(table):  # of an experiment that is older than that column
        reserved_names.remove("live_arms")
    return [name for name in table.columns if name not in reserved_names]


def list_declared_fields(table: Table) -> list[str]:
    """Return the columns that stand where an export has its experiment's context: before the arm."""
    columns = table.columns
    if not _has_exported_order(table):
        return []
    return [name for name in columns[columns.index("time") + 1 : columns.index("arm")] if name != "unit"]


def list_outcome_columns(table: Table) -> list[str]:
    """Return an export's columns from the arm to the status. They include its metrics and `holdout`."""
    columns = table.columns
    if not _has_exported_order(table):
        return []
    return columns[columns.index("arm") : columns.index("decision_status")]


def find_late_metric_column(table: Table, column: str | None) -> str | None:
    """Return the column with the late part of `column`, if that is a metric in an export."""
    late_column = f"{column}_late"
    return late_column if late_column in list_outcome_columns(table) else None


def list_joined_columns(table: Table) -> list[str]:
    """Return the columns that were appended to an export, and so were unknown to the policy."""
    return table.columns[table.columns.index("decision_status") + 1 :] if _has_exported_order(table) else []


def read_live_arms(table: Table) -> list[str] | None:
    """Return the arms that were not retired when a kuji log was exported, or None if it does not say."""
    if (
        not is_kuji_log(table)
        or "live_arms" not in table.columns
        or "live_arms" in list_declared_fields(table)
    ):
        return None
    cells = table.frame["live_arms"].drop_nulls()
    if cells.is_empty():
        return None
    try:
        return list(map(str, msgspec.json.decode(str(cells[-1]), type=list[str | int])))
    except msgspec.DecodeError:
        is_same_cell = table.frame["live_arms"].is_not_null() & table.frame["live_arms"].is_last_distinct()
        table.reject(is_same_cell, "live_arms", 'is not a list of arms, such as ["a", "b"]')
        raise


def flag_unclosed_rows(table: Table) -> pl.Series:
    """Flag the rows of a kuji log that have no outcome."""
    if not is_kuji_log(table):
        return pl.repeat(False, len(table), eager=True)
    if "decision_status" in table.columns:
        is_unclosed = _flag_unclosed_statuses(table)
    else:
        is_unclosed = _flag_missing_rewards(table)
    if len(table) and is_unclosed.all():
        raise KujiError(f"{table.source}: every decision is still pending or was cancelled")
    return is_unclosed


def _has_exported_order(table: Table) -> bool:
    return (
        is_kuji_log(table)
        and tuple(name for name in table.columns if name in _EXPORTED_ORDER) == _EXPORTED_ORDER
    )


def _flag_unclosed_statuses(table: Table) -> pl.Series:
    statuses = table.read_categories("decision_status")
    for status in get_category_names(statuses):
        if status not in _DECISION_STATUSES:
            problem = "is not pending, closed, cancelled or finished"
            table.reject(statuses == status, "decision_status", problem)
    is_unclosed = statuses.is_in([status for status in get_category_names(statuses) if status != "closed"])
    return is_unclosed.fill_null(_flag_missing_rewards(table)) if statuses.has_nulls() else is_unclosed


def _flag_missing_rewards(table: Table) -> pl.Series:
    return table.numbers("reward", missing=True).is_null()
