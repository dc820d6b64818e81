"""Infers the columns that say what a row is about: its arm, its unit and its period."""

import re

import polars as pl

from kuji.tables.names import read_names
from kuji.tables.outcomes.candidates import list_metric_columns, match_columns
from kuji.tables.outcomes.roles import ColumnRoles
from kuji.tables.outcomes.units import has_repeated_keys, read_unit_keys
from kuji.tables.outcomes.vocabulary import (
    ARM_VALUE,
    BARE_ID_NAME,
    COVARIATE_FAMILIES,
    FALLBACK_ARM_NAME,
    UNIT_NAMES,
    get_family,
    has_own_name,
    is_tally_name,
    matches_name,
    parse_metric,
)
from kuji.tables.periods import find_time_column
from kuji.tables.roles import infer_role, normalize_column_name
from kuji.tables.timestamps import contains_dates

_MAX_ARM_VALUES = 20
_MAX_CATEGORY_VALUES = 8  # a column called `user` with so few values may hold "new" and "returning"
_MAX_MEAN_COUNT_PER_UNIT = 50  # with more, an id is that of an advertiser's account, not of a person
_MAX_MEAN_TALLY_PER_UNIT = 10
_MIN_ARMS_PER_ACCOUNT = 1.5  # on average
_MAX_ROWS_PER_EVIDENT_UNIT, _MAX_ROWS_PER_POSSIBLE_UNIT = 10, 100  # on average
_MAX_MIXED_FRACTION = 1 / 3  # of the repeated ids. Under an even split of rows, at least half span arms
_VARIANT_NAME = re.compile(r"arms?|varia(?:nts?|tion).*|treatment")
_ID_SUFFIX = re.compile(r".*(?:id|番号)")


def infer_arm_column(roles: ColumnRoles) -> str | None:
    """Prefer a usual name, then values such as control and treatment, then a name such as `group`."""
    usual_columns = roles.list_usual_columns("arm")
    if len(usual_columns) == 1 and _is_one_of_arm_columns(roles, usual_columns[0]):
        return None
    if len(usual_columns) == 1 and (roles.options.is_history or has_own_name(usual_columns[0], "arm")):
        return usual_columns[0]
    if candidates := _select_varying(roles, usual_columns):
        return _choose_among_aliases(roles, candidates)
    if any(matches_name(_VARIANT_NAME, name) and roles.sample.text(name).count() for name in usual_columns):
        return usual_columns[0]  # the table has one arm
    columns = [name for name in roles.list_unknown_columns() if infer_role(name) in (None, "test", "label")]
    fallback_columns = [name for name in columns if matches_name(FALLBACK_ARM_NAME, name)]
    candidates = [name for name in columns if _holds_arm_names(roles, name)]
    candidates = (
        candidates or _select_varying(roles, fallback_columns) or [*usual_columns, *fallback_columns][:1]
    )
    return _choose_among_aliases(roles, candidates) if candidates else None


def check_single_test(roles: ColumnRoles) -> None:
    for column in roles.list_free_columns():
        if infer_role(column) == "test" and roles.table.text(column).drop_nulls().n_unique() > 1:
            raise roles.build_error(
                f"column {column!r} names several tests: keep the rows of one with --where '{column}=VALUE'"
            )


def infer_unit_column(roles: ColumnRoles, *, has_events: bool) -> str | None:
    """Return the column that is named like a person's id and holds ids, unless the rows sum many people."""
    free_columns = roles.list_unknown_columns()
    candidates = (name for pattern in UNIT_NAMES for name in free_columns if matches_name(pattern, name))
    column = next((name for name in candidates if _holds_ids(roles, name)), None)
    if column is None and has_events:  # a mailer's recipients, under any name
        address_columns = [
            name for name in free_columns if _holds_addresses(roles, name) and _holds_ids(roles, name)
        ]
        column = max(address_columns, key=roles.count_sample_values, default=None)
    column = column or _find_repeated_id_column(roles)
    if column is None or any(_is_count_of_many(roles, name) for name in free_columns):
        return None
    if not has_events and _is_group_of_totals(roles, column):
        return None
    if repeats := roles.table.list_repeated_columns(column):
        raise roles.build_ambiguity_error("unit", repeats)
    return column


def infer_period_columns(roles: ColumnRoles, *, is_summed: bool) -> list[str]:
    """Return the finest period. There are several if none determines the others, as with a day and an hour.

    For totals, a column of times is the period too, unless each arm has one, as with an ad's creation time.
    """
    if column := roles.get_column("period"):
        return [column]
    columns = roles.list_usual_columns("period")
    if len(columns) > 1:
        columns = [name for name in columns if roles.sample.text(name).count()]
    if len(columns) > 1:
        columns.sort(key=lambda name: (-roles.count_sample_values(name), not has_own_name(name, "date")))
        is_finest = roles.count_sample_values(columns[0]) == roles.count_sample_values(*columns)
        return columns[:1] if is_finest else columns
    if columns or not is_summed:
        return columns
    arm = roles.get_column("arm")
    assert arm is not None
    arm_count = roles.count_sample_values(arm)
    varying = [
        name for name in roles.list_unknown_columns() if roles.count_sample_values(arm, name) > arm_count
    ]
    if column := find_time_column(roles.table, varying):
        return [column]
    dated_columns = [
        name
        for name in varying
        if not roles.sample.text(name).has_nulls() and contains_dates(roles.sample, name)
    ]
    return dated_columns[:1]


def _is_one_of_arm_columns(roles: ColumnRoles, column: str) -> bool:
    """Whether a column such as `treatment` holds one arm's outcomes, beside another such as `control`."""
    columns = roles.table.columns
    has_reward = roles.options.reward is not None or any(map(parse_metric, columns))
    arm_columns = [name for name in columns if matches_name(ARM_VALUE, name)]
    return not has_reward and column in arm_columns and len(arm_columns) > 1


def _select_varying(roles: ColumnRoles, columns: list[str]) -> list[str]:
    return [name for name in columns if roles.sample.text(name).drop_nulls().n_unique() > 1]


def _choose_among_aliases(roles: ColumnRoles, candidates: list[str]) -> str:
    """Columns that group the rows alike, such as an id and a name, give the same answer."""
    if len(candidates) > 1:
        names = pl.DataFrame([read_names(roles.sample, name) for name in candidates])
        if any(cells.n_unique() != names.n_unique() for cells in names):
            raise roles.build_ambiguity_error("arm", candidates)
    return min(candidates, key=lambda name: matches_name(_ID_SUFFIX, name))


def _holds_arm_names(roles: ColumnRoles, column: str) -> bool:
    values = roles.sample.text(column).drop_nulls().unique()
    return 1 < len(values) <= _MAX_ARM_VALUES and all(
        ARM_VALUE.fullmatch(normalize_column_name(value)) for value in values
    )


def _holds_addresses(roles: ColumnRoles, column: str) -> bool:
    return roles.sample.text(column).str.contains(r"^\S+@\S+$").any()


def _holds_ids(roles: ColumnRoles, column: str) -> bool:
    cells = roles.sample.text(column).drop_nulls()
    value_count = cells.n_unique()
    if value_count < 2 or (2 * len(cells) < len(roles.sample) and value_count <= _MAX_CATEGORY_VALUES):
        return False
    if matches_name(_ID_SUFFIX, column) or _holds_addresses(roles, column):
        return True
    if has_own_name(column, "to"):  # the end of a range of dates
        return False
    return value_count > min(_MAX_CATEGORY_VALUES, max(len(cells) / 4, 2))


def _find_repeated_id_column(roles: ColumnRoles) -> str | None:
    """Return a column called `id` if its values repeat as people's do: a few times each, within one arm.

    The ids of rows do not repeat, those of requests and items span arms, and those of ads have many rows.

    Raises:
        KujiError: The ids have too many rows for people, and too few for ads.
    """
    column = next(iter(match_columns(roles, BARE_ID_NAME)), None)
    if column is None or _has_counts_above_one(roles):
        return None
    tally_columns = filter(is_tally_name, roles.list_usual_columns("reward"))
    if any((roles.read_sample_numbers(name) > 1).any() for name in tally_columns):  # the rows are totals
        return None
    keys = read_unit_keys(roles, roles.table, column)
    if not has_repeated_keys(keys):
        return None
    arms = read_names(roles.table, str(roles.get_column("arm")))
    ids = (
        pl.DataFrame({"id": keys, "arm": arms.to_physical()})
        .group_by("id")
        .agg(pl.len(), is_mixed=pl.min("arm") != pl.max("arm"))
    )
    if (
        len(ids) <= arms.n_unique()
        or len(keys) > _MAX_ROWS_PER_POSSIBLE_UNIT * len(ids)
        or ids["is_mixed"].sum() > _MAX_MIXED_FRACTION * float((ids["len"] > 1).sum())
    ):
        return None
    if len(keys) > _MAX_ROWS_PER_EVIDENT_UNIT * len(ids):
        raise roles.build_error(
            f"the values of {column!r} repeat: name it with {roles.format_option('unit')} if each is one "
            f"person, or give {roles.format_option('unit', is_negated=True)} if each row is one outcome"
        )
    return column


def _has_counts_above_one(roles: ColumnRoles) -> bool:
    """Count columns that may describe a person, such as visits, are ignored."""
    return any(
        (roles.read_sample_numbers(name) > 1).any()
        for name in list_metric_columns(roles, "count")
        if get_family(name) not in COVARIATE_FAMILIES
    )


def _is_group_of_totals(roles: ColumnRoles, column: str) -> bool:
    """Whether, beside counts above 1, the ids are few or in several arms, as advertisers' accounts are."""
    if not _has_counts_above_one(roles):
        return False
    id_count = roles.count_sample_values(column)
    is_few = id_count <= min(_MAX_CATEGORY_VALUES, len(roles.sample) / 2)
    pair_count = roles.count_sample_values(column, str(roles.get_column("arm")))
    return is_few or pair_count >= _MIN_ARMS_PER_ACCOUNT * id_count


def _is_count_of_many(roles: ColumnRoles, column: str) -> bool:
    if has_own_name(column, "count") or has_own_name(column, "rewardsquares"):
        return True
    metric = parse_metric(column)
    if metric is None or not (metric.role == "count" or is_tally_name(column)):
        return False
    counts = roles.read_sample_numbers(column)
    max_mean = _MAX_MEAN_COUNT_PER_UNIT if metric.role == "count" else _MAX_MEAN_TALLY_PER_UNIT
    return bool(counts.sum() > max_mean * counts.count())
