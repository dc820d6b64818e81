"""Infers the column of rewards or rates."""

from kuji.tables.outcomes.candidates import (
    drop_redundant_columns,
    list_metric_columns,
    list_numeric_columns,
    match_columns,
)
from kuji.tables.outcomes.count_column import has_summed_rewards, list_count_columns
from kuji.tables.outcomes.roles import ColumnRoles, is_zero_or_one
from kuji.tables.outcomes.vocabulary import (
    AMOUNT_NAME,
    FALLBACK_REWARD_NAME,
    IDENTIFIER_NAME,
    RATE_NAME,
    get_family,
    has_own_name,
    is_amount_name,
    is_tally_name,
    matches_name,
    parse_metric,
)
from kuji.tables.roles import infer_role, normalize_column_name

_TYPE_SUFFIXES = ("type", "indicator", "タイプ", "のタイプ")


def infer_reward_column(roles: ColumnRoles) -> str | None:
    """Raises `KujiError` if several columns measure different things."""
    usual_columns = roles.list_usual_columns("reward")
    if len(usual_columns) == 1 and has_own_name(usual_columns[0], "reward"):
        return usual_columns[0]
    candidates = list_metric_columns(roles, "reward")
    if roles.options.is_binary is False:
        candidates = _select_amount_columns(roles, candidates)
    elif roles.options.is_binary:
        candidates = [name for name in candidates if not is_amount_name(name)] or candidates
    candidates = (
        candidates
        or roles.list_usual_columns("rate")
        or list_numeric_columns(roles, match_columns(roles, FALLBACK_REWARD_NAME, AMOUNT_NAME))
    )
    if len(candidates) > 1:
        candidates = _narrow_reward_columns(roles, candidates)
    if len(candidates) > 1:
        counts = [roles.get_column("count")] if roles.options.count else list_count_columns(roles)
        suffix = (
            f" (and the count with {roles.format_option('count')}, unless it is {counts[0]!r})"
            if len(counts) == 1
            else ""
        )
        raise roles.build_ambiguity_error("reward", candidates, suffix)
    return candidates[0] if candidates else None


def has_reward_column(roles: ColumnRoles) -> bool:
    """Whether some column of numbers is named like a reward or a rate."""
    columns = [*list_metric_columns(roles, "reward"), *roles.list_usual_columns("rate")]
    return any(has_own_name(name, "reward") for name in columns) or bool(list_numeric_columns(roles, columns))


def check_single_metric(roles: ColumnRoles, reward: str) -> None:
    """Raise `KujiError` if a column such as "Result type" says that "Results" counts different actions."""
    if not matches_name(FALLBACK_REWARD_NAME, reward):
        return
    stem = normalize_column_name(reward).removesuffix("s")
    for column in roles.list_unknown_columns():
        is_type_column = normalize_column_name(column) in (stem + suffix for suffix in _TYPE_SUFFIXES)
        if is_type_column and roles.table.clear_placeholders(column).text(column).drop_nulls().n_unique() > 1:
            raise roles.build_error(
                f"column {column!r} says that {reward!r} counts different things: keep the rows of one with "
                f"--where '{column}=VALUE', and add --where '{column}=' for those where it is empty"
            )


def is_rate_column(roles: ColumnRoles, column: str) -> bool:
    """A name such as "hourly rate" is that of a rate only beside a count."""
    if infer_role(column) == "rate":
        return True
    return matches_name(RATE_NAME, column) and bool(roles.options.count or list_count_columns(roles))


def _select_amount_columns(roles: ColumnRoles, candidates: list[str]) -> list[str]:
    """Where rewards are amounts, a column of conversions is the reward only if no other could be."""
    if amount_columns := [name for name in candidates if not is_tally_name(name)]:
        return amount_columns
    other_columns = [
        name
        for name in roles.list_unknown_columns()
        if not (parse_metric(name) or infer_role(name) or matches_name(IDENTIFIER_NAME, name))
        and not has_own_name(name, "rewardsquares")
    ]
    rivals = [name for name in other_columns if _could_be_amount(roles, name, candidates)]
    is_outcome_log = all(is_zero_or_one(roles.read_sample_numbers(name)) for name in candidates)
    if len(rivals) == 1 and is_amount_name(rivals[0]) and is_outcome_log:  # in totals, spend is a cost
        return rivals
    if rivals and candidates:
        raise roles.build_ambiguity_error("reward", [*candidates, *rivals])
    return candidates


def _could_be_amount(roles: ColumnRoles, column: str, tally_columns: list[str]) -> bool:
    """Whether it is named like an amount, or is nonzero only in rows that have a conversion."""
    is_nonzero = roles.read_sample_numbers(column).fill_null(0) != 0
    if is_amount_name(column):
        return bool(is_nonzero.any()) or roles.sample.is_numeric(column)
    return is_nonzero.any() and any(
        (tallies.filter(is_nonzero) != 0).all() and (not is_nonzero.all() or is_zero_or_one(tallies))
        for tallies in (roles.read_sample_numbers(name).fill_null(0) for name in tally_columns)
    )


def _narrow_reward_columns(roles: ColumnRoles, candidates: list[str]) -> list[str]:
    usual_columns = [name for name in candidates if infer_role(name) == "reward"]
    has_count = roles.options.count or roles.list_usual_columns("count")
    if usual_columns and (
        roles.get_column("unit") or not (has_count or has_summed_rewards(roles, usual_columns[0]))
    ):
        candidates = usual_columns  # in a log, a column such as total_purchases describes the person
    candidates = drop_redundant_columns(roles, candidates)
    narrowed = []
    for family in dict.fromkeys(map(get_family, candidates)):
        columns = [name for name in candidates if get_family(name) == family]
        bare_columns = [name for name in columns if name in usual_columns and "(" not in name]
        unique_columns = [
            name for name in columns if normalize_column_name(name).startswith(("unique", "ユニーク"))
        ]
        narrowed += bare_columns or unique_columns or columns
    return narrowed
