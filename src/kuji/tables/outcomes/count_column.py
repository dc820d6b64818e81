"""Infers the count column, and with it whether a row is one outcome or a total."""

import math
from typing import NamedTuple

import polars as pl

from kuji.tables.outcomes.candidates import (
    drop_redundant_columns,
    list_integer_columns,
    list_metric_columns,
    list_numeric_columns,
    match_columns,
)
from kuji.tables.outcomes.key_columns import infer_period_columns
from kuji.tables.outcomes.roles import ColumnRoles, format_names, is_zero_or_one
from kuji.tables.outcomes.vocabulary import (
    COMPLEMENT_NAME,
    COVARIATE_FAMILIES,
    FALLBACK_COUNT_NAME,
    RATE_NAME,
    get_family,
    has_own_name,
    is_flag_name,
    is_tally_name,
)
from kuji.tables.roles import infer_role, normalize_column_name

_MIN_GRID_FRACTION = 0.8  # of the combinations of arm, period and segment, that a table of totals has
_MAX_TOTALS_PER_ARM = 10
_LARGE_COUNT_RANGE = (100, 10**9)  # Unix times are larger
_RATE_TOLERANCE = 0.02  # relative, for a rate that was rounded
_RATE_ROUNDING = 5e-5


class RateBasis(NamedTuple):
    count_column: str
    scale: int  # 100 for percentages without a percent sign


def infer_count_column(roles: ColumnRoles, reward: str, *, is_rate: bool) -> str | None:
    """Return None if each row is one outcome. Raises `KujiError` for totals without a known count."""
    candidates = list_count_columns(roles)
    if is_rate and (basis := find_rate_basis(roles, reward)):
        return basis.count_column
    if roles.get_column("unit"):  # only a flag such as `delivered` says whether a unit's row counts
        flag_columns = [name for name in candidates if get_family(name) not in COVARIATE_FAMILIES]
        return next((name for name in flag_columns if is_zero_or_one(roles.read_sample_numbers(name))), None)
    if candidates and infer_role(candidates[0]) == "count":
        count = _choose_count_column(roles, candidates, reward)
        return None if not is_rate and _is_covariate(roles, count, reward) else count
    if is_rate or has_summed_rewards(roles, reward):
        if candidates := candidates or list_integer_columns(roles, match_columns(roles, FALLBACK_COUNT_NAME)):
            return _choose_count_column(roles, candidates, reward)
    elif not _has_large_counts(roles, reward):
        return None
    if is_rate:
        raise roles.build_missing_error("count")
    integer_columns = list_integer_columns(roles, roles.list_unknown_columns())
    is_binary = roles.options.is_binary or (
        roles.options.is_binary is None and infer_role(reward) and is_tally_name(reward)
    )
    if is_binary and not (integer_columns and _is_grid(roles)):
        return None  # a reward above 1 is rejected by its row
    if complements := [name for name in match_columns(roles, COMPLEMENT_NAME) if name in integer_columns]:
        raise roles.build_error(
            f"the rows look like totals, and there is no count column: add one called 'count', with the sum "
            f"of {reward!r} and {complements[0]!r}"
        )
    examples = f", such as {format_names(integer_columns[:1])}," if integer_columns else ""
    raise roles.build_error(
        f"the rows look like totals of {reward!r}, and there is no count column: name one{examples} with "
        f"{roles.format_option('count')}, or give {roles.format_option('count', is_negated=True)} if each "
        "row is one outcome"
    )


def find_rate_basis(roles: ColumnRoles, rate_column: str) -> RateBasis | None:
    """Find two columns whose ratio is the rate: a conversion rate may be per click, not per impression."""
    rates = roles.read_sample_numbers(rate_column, expect_integers=False)
    tally_columns = list_metric_columns(roles, "reward")
    count = roles.get_column("count")
    denominators = [*list_count_columns(roles), *list_metric_columns(roles, "count"), *tally_columns]
    for denominator in [count] if count else dict.fromkeys(denominators):
        for numerator in tally_columns:
            if numerator != denominator and (scale := _find_rate_scale(roles, rates, numerator, denominator)):
                return RateBasis(denominator, scale)
    return None


def _find_rate_scale(roles: ColumnRoles, rates: pl.Series, numerator: str, denominator: str) -> int | None:
    ratios = roles.read_sample_numbers(numerator) / roles.read_sample_numbers(denominator)
    is_comparable = (ratios.is_finite() & (ratios > 0) & rates.is_not_null()).fill_null(False)
    ratios, rates = ratios.filter(is_comparable), rates.filter(is_comparable)
    for scale in (1, 100) if len(ratios) else ():
        if ((rates / scale - ratios).abs() <= _RATE_TOLERANCE * ratios + _RATE_ROUNDING).all():
            return scale
    return None


def list_count_columns(roles: ColumnRoles) -> list[str]:
    """Return the columns with a usual name, or else those with a qualified one. Deliveries outrank sends."""
    if roles.options.count is False:
        return []
    usual_columns = roles.list_usual_columns("count")
    if len(usual_columns) == 1 and has_own_name(usual_columns[0], "count"):
        return usual_columns
    columns = list_numeric_columns(roles, list_metric_columns(roles, "count"))
    if any(get_family(name) == "delivered" for name in columns):
        columns = [name for name in columns if get_family(name) != "sent"]
    return [name for name in columns if name in usual_columns] or columns


def _choose_count_column(roles: ColumnRoles, candidates: list[str], reward: str) -> str:
    """Among several, choose the one by which the table's own rate divides the reward."""
    if len(candidates) > 1:
        candidates = drop_redundant_columns(roles, candidates)
    if len(candidates) > 1:
        rate_columns = [roles.read_sample_numbers(name) for name in match_columns(roles, RATE_NAME)]
        denominators = [
            name
            for name in candidates
            if any(_find_rate_scale(roles, rates, reward, name) for rates in rate_columns)
        ]
        if len(denominators) != 1:
            raise roles.build_ambiguity_error("count", candidates)
        return denominators[0]
    return candidates[0]


def _is_covariate(roles: ColumnRoles, count: str, reward: str) -> bool:
    """Whether a column such as `visits` describes the person in a log of single outcomes."""
    if has_own_name(count, "count") or (is_tally_name(reward) and normalize_column_name(reward)[-1] in "s数"):
        return False
    rewards, counts = roles.read_sample_numbers(reward), roles.read_sample_numbers(count)
    if not is_zero_or_one(rewards) or is_zero_or_one(counts):
        return False
    is_batch = roles.options.is_history and has_own_name(reward, "reward")  # may have one row for each arm
    if not is_batch and (_is_grid(roles) or is_frequency_table(roles, reward)):
        return False
    if is_flag_name(reward) or roles.table.frame[reward].dtype == pl.Boolean:
        return True
    if get_family(count) not in COVARIATE_FAMILIES:
        return False
    raise roles.build_error(
        f"{reward!r} is always 0 or 1, so {count!r} may not count each row's outcomes: name it with "
        f"{roles.format_option('count')} if it does, "
        f"or else give {roles.format_option('count', is_negated=True)}"
    )


def is_frequency_table(roles: ColumnRoles, reward: str) -> bool:
    """Whether each arm has one row that counts its zeros and one that counts its ones."""
    is_flag = is_flag_name(reward) or normalize_column_name(reward) in ("click", "conversion", "success")
    return is_flag and is_zero_or_one(roles.read_sample_numbers(reward)) and _is_grid(roles, reward)


def has_summed_rewards(roles: ColumnRoles, reward: str) -> bool:
    """Whether the rewards look like totals, although no column has a count's usual name."""
    if roles.options.is_history and has_own_name(reward, "reward"):
        return False
    rewards = roles.read_sample_numbers(reward)
    if is_zero_or_one(rewards):
        has_counts = not has_own_name(reward, "reward") and not is_flag_name(reward)
        return (
            has_counts and _is_grid(roles) and bool(list_integer_columns(roles, roles.list_unknown_columns()))
        )
    if is_tally_name(reward) and roles.options.is_binary is not False:
        return bool((rewards > 1).any())
    if roles.list_usual_columns("rate") and not roles.has_probabilities:
        return True
    is_batch = roles.options.is_history or roles.has_probabilities
    return _is_grid(roles) and (not is_batch or bool(list_count_columns(roles)))


def _has_large_counts(roles: ColumnRoles, reward: str) -> bool:
    """Whether a short table of amounts has a column of large integers, and so may hold totals."""
    if roles.options.is_history or roles.has_probabilities:
        return False
    if len(roles.table) > _MAX_TOTALS_PER_ARM * roles.count_sample_values(str(roles.get_column("arm"))):
        return False
    return not is_zero_or_one(roles.read_sample_numbers(reward)) and any(
        roles.read_sample_numbers(name).is_between(*_LARGE_COUNT_RANGE).all()
        for name in list_integer_columns(roles, roles.list_unknown_columns())
    )


def _is_grid(roles: ColumnRoles, *other_keys: str) -> bool:
    """Whether there is one row for nearly each combination of arm, period and segment, as a log never has."""
    sample, arm = roles.sample, roles.get_column("arm")
    assert arm is not None
    row_count, keys = len(sample), [arm, *other_keys]
    if (group_count := roles.count_sample_values(*keys)) < 2:
        return False
    value_counts = [roles.count_sample_values(name) for name in keys]
    if other_keys and group_count == value_counts[0]:
        return False
    if group_count < row_count:
        text_columns = [name for name in roles.list_unknown_columns() if not sample.is_numeric(name)]
        fields = [name for name in roles.fields if not sample.frame[name].dtype.is_nested()]
        for name in [*infer_period_columns(roles, is_summed=True), *fields, *text_columns]:
            value_count = roles.count_sample_values(name)
            is_shared = 2 * _MIN_GRID_FRACTION * value_count <= row_count  # two arms, with some rows missing
            if is_shared and roles.count_sample_values(*keys, name) > group_count:
                keys.append(name)
                value_counts.append(value_count)
                group_count = roles.count_sample_values(*keys)
    return group_count == row_count >= _MIN_GRID_FRACTION * math.prod(value_counts)
