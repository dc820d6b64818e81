"""Reads and validates the cells of the arm, count and reward columns."""

import re
import unicodedata

import polars as pl

from kuji.errors import KujiError
from kuji.tables.logs import is_kuji_log
from kuji.tables.names import read_names
from kuji.tables.outcomes.count_column import is_frequency_table
from kuji.tables.outcomes.rates import convert_rates
from kuji.tables.outcomes.result import Outcomes
from kuji.tables.outcomes.roles import ColumnRoles, format_count, is_zero_or_one
from kuji.tables.outcomes.vocabulary import (
    NOTE_LABEL,
    get_family,
    has_own_name,
    is_amount_name,
    is_tally_name,
    matches_name,
)
from kuji.tables.roles import infer_role, is_money_column, normalize_column_name
from kuji.tables.table import Table, get_category_names
from kuji.tables.timestamps import contains_dates

_MAX_AMOUNT = 1e50
_MAX_COUNT = 2**53
_MAX_MISSPELLED_ROWS = 2
_MAX_CAPPED_FRACTION = 0.05  # of all outcomes, and of all rewards
_MAX_EXCESS_PER_ROW = 3  # which is tolerated even if there are few rewards
_MAX_EXPECTED_IF_BLANK = 20  # rewards, at the lowest rate of any row
_DASHES = r"^\s*[-–—]+\s*$"  # how exports write an empty cell
_UNDEFINED_RATE = "#DIV/0!"  # a spreadsheet's rate for a count of 0
_UNASSIGNED_ARMS = ("(not set)", "(other)")  # analytics tools' names for traffic outside the test
_ATTRIBUTED_NAME = re.compile(r"conv(?:ersions|$)|keyevents|コンバージョン")  # credit may be fractional


def read_measures(roles: ColumnRoles, *, is_rate: bool) -> Outcomes:
    """Return an outcome or a total for each row that has figures."""
    table, arm, reward, count = roles.table, *map(roles.get_column, ("arm", "reward", "count"))
    assert arm is not None
    assert reward is not None
    is_binary = _infer_is_binary(roles, reward, count)
    arms = read_arms(table, arm)
    counts = read_figures(table, count, expect_integers=True) if count else None
    if is_rate and table.frame[reward].dtype == pl.String:
        table = table.with_columns(table.frame[reward].replace(_UNDEFINED_RATE, None))
    rewards = _read_rewards(roles, table, reward, expect_integers=bool(is_binary) and not is_rate)
    outcomes = Outcomes(table, roles, arms, counts, rewards, None, bool(is_binary), "totals")
    outcomes = _drop_empty_rows(outcomes)
    table, counts, rewards = outcomes.table, outcomes.counts, outcomes.rewards
    if not len(table):
        raise roles.build_error(f"no row has a figure in {reward!r}")
    table.reject(outcomes.arms.is_null(), arm, "needs an arm's name")
    if table.is_hand_edited and not (is_kuji_log(table) or roles.options.is_history):
        _check_misspellings(table, outcomes.arms)

    if count and counts is not None:
        table.reject(counts.is_null(), count, "needs a number")
        table.reject(counts < 0, count, "is negative")
        table.reject((counts != counts.floor()) | (counts > _MAX_COUNT), count, "is not a whole number")
        if is_rate:
            rates = convert_rates(roles, table, rewards, counts, bool(is_binary))
            rewards = (counts * rates).round(9)  # 2.3% of 10,000 is exactly 230
        elif is_frequency_table(roles, reward):
            table, rewards = table.with_note(f"{count!r} is the frequency of each outcome"), counts * rewards
    if rewards.has_nulls():
        if counts is not None:
            _check_blank_totals(outcomes, is_binary=bool(is_binary))
        table, rewards = _fill_blank_rewards(roles, table, rewards, is_binary)
    if roles.get_column("unit") and counts is not None:  # the count only says whether the row was exposed
        counts = counts.clip(upper_bound=1)
    if is_binary is None:
        is_binary = is_zero_or_one(rewards)

    squares = None
    if is_binary:
        table, rewards = _check_binary_rewards(roles, table, rewards, counts, is_rate)
    else:
        table.reject(rewards.abs() >= _MAX_AMOUNT, reward, f"is too large: the limit is {_MAX_AMOUNT:g}")
        if counts is not None:
            table.reject((counts == 0) & (rewards != 0), reward, "comes from no outcomes")
            squares = _read_reward_squares(table, counts, rewards)
    row_kind = "outcomes" if counts is None else "totals"
    return Outcomes(table, roles, outcomes.arms, counts, rewards, squares, is_binary, row_kind)


def read_arms(table: Table, column: str) -> pl.Series:
    """Return an Enum, with null for an empty cell. The names in a kuji log are exact."""
    return table.read_categories(column) if is_kuji_log(table) else read_names(table, column)


def read_figures(table: Table, column: str, *, expect_integers: bool) -> pl.Series:
    """Return the numbers, with null for an empty cell or a dash."""
    try:
        return table.numbers(column, missing=True, expect_integers=expect_integers)
    except KujiError:
        cells = table.text(column)
        if not (is_dash := cells.str.contains(_DASHES)).any():
            raise
    cleared_table = table.with_columns(cells.set(is_dash, None))
    return cleared_table.numbers(column, missing=True, expect_integers=expect_integers)


def _read_rewards(roles: ColumnRoles, table: Table, column: str, *, expect_integers: bool) -> pl.Series:
    """A column such as clicked_at is 1 where it has a time."""
    try:
        return read_figures(table, column, expect_integers=expect_integers)
    except KujiError:
        if roles.get_column("count") or not contains_dates(table, column):
            raise
    return table.clear_placeholders(column).text(column).is_not_null().cast(pl.Float64)


def _infer_is_binary(roles: ColumnRoles, reward: str, count: str | None) -> bool | None:
    """Infer it from the options and the column names. Return None if the values must decide."""
    is_binary = roles.options.is_binary
    is_money = is_money_column(reward) or (is_amount_name(reward) and not has_own_name(reward, "sales"))
    if is_binary and is_money and get_family(reward):
        raise roles.build_error(f"{reward!r} holds amounts, and a count of clicks or conversions is needed")
    if is_binary is not None:
        return is_binary
    if _find_squares_column(roles.table) or (is_money and (count or get_family(reward))):
        return False
    is_tally = is_tally_name(reward) and (infer_role(reward) or roles.get_column("unit"))
    return True if count or is_tally else None


def _drop_empty_rows(outcomes: Outcomes) -> Outcomes:
    """Drop the rows without figures, and those that an analytics tool assigned to no arm."""
    arms, counts, rewards = outcomes.arms, outcomes.counts, outcomes.rewards
    if counts is None:
        is_empty = rewards.is_null() & arms.is_null()
    else:
        has_no_reward = rewards.fill_null(0) == 0
        is_empty = has_no_reward & (counts.is_null() | (arms.is_null() & (counts == 0)))
    if is_empty.any():
        note = f"skipped {format_count(int(is_empty.sum()), 'row')} without figures"
        outcomes = outcomes.drop_rows(is_empty).with_note(note)
    for name in set(_UNASSIGNED_ARMS).intersection(get_category_names(outcomes.arms)):
        is_unassigned = outcomes.arms.eq_missing(name)
        note = f"skipped {format_count(int(is_unassigned.sum()), 'row')} of the arm {name!r}"
        outcomes = outcomes.drop_rows(is_unassigned).with_note(note)
    return outcomes


def _check_blank_totals(outcomes: Outcomes, *, is_binary: bool) -> None:
    """Reject a row such as "Budget,5000,", and a blank total that the other rows' rates rule out as 0."""
    table, arms, counts, rewards = outcomes.table, outcomes.arms, outcomes.counts, outcomes.rewards
    assert counts is not None
    is_blank = rewards.is_null()
    arms_with_rewards = set(arms.filter(~is_blank).unique())
    note_labels = [
        name
        for name in get_category_names(arms)
        if name not in arms_with_rewards and matches_name(NOTE_LABEL, name)
    ]
    problem = f"has no {rewards.name!r}, and may be a note: remove the row, or write 0 if it is an arm"
    table.reject(arms.is_in(note_labels) & (counts > 0), arms.name, problem)
    if is_binary and (min_rate := (rewards / counts).filter(rewards > 0).min()) is not None:
        is_implausible = is_blank & (counts * min_rate > _MAX_EXPECTED_IF_BLANK)
        problem = f"could be 0 or unknown beside so large a {counts.name!r}: write 0, or remove the row"
        table.reject(is_implausible, rewards.name, problem)


def _fill_blank_rewards(
    roles: ColumnRoles, table: Table, rewards: pl.Series, is_binary: bool | None
) -> tuple[Table, pl.Series]:
    """Exports leave zeros blank. But in a log that has zeros too, a blank outcome may be unknown."""
    column = rewards.name
    is_blank = rewards.is_null()
    if not (roles.get_column("count") or (is_amount_name(column) and not is_binary)):
        is_log = roles.options.is_history or is_kuji_log(table)
        if has_own_name(column, "reward") if is_log else roles.has_probabilities:  # it may be pending
            table.reject(is_blank, column, "needs a number")
        if is_blank.all() or (rewards == 0).any():
            table.reject(is_blank, column, "could be 0 or unknown: write 0, or remove the row")
    return table.with_note(
        f"{format_count(int(is_blank.sum()), 'blank reward')} read as 0"
    ), rewards.fill_null(0)


def _check_binary_rewards(
    roles: ColumnRoles, table: Table, rewards: pl.Series, counts: pl.Series | None, is_rate: bool
) -> tuple[Table, pl.Series]:
    """Cap a unit's repeat clicks, and those in a few small totals."""
    if counts is None and is_zero_or_one(rewards):
        return table, rewards
    column, count = str(roles.get_column("reward")), roles.get_column("count")
    table.reject(rewards < 0, column, "is negative")
    is_attributed = _ATTRIBUTED_NAME.search(normalize_column_name(column)) and (rewards > 1).any()
    is_weighted_history = roles.options.is_history and has_own_name(column, "reward")
    if counts is None or not (is_rate or is_attributed or is_weighted_history):
        table.reject(rewards != rewards.floor(), column, "is not a whole number, so it cannot count clicks")
    if roles.get_column("unit") and (is_tally_name(column) or counts is not None):
        return table, rewards.clip(upper_bound=1)
    if counts is None:
        advice = f"name one with {roles.format_option('count')}"
        table.reject(rewards > 1, column, f"is more than 1, and there is no count column: {advice}")
        return table, rewards
    if not (is_over := rewards > counts).any():
        return table, rewards
    row_count, excess = int(is_over.sum()), (rewards - counts).filter(is_over).sum()
    max_excess = max(_MAX_CAPPED_FRACTION * float(rewards.sum()), _MAX_EXCESS_PER_ROW * row_count)
    is_small = (
        counts.filter(is_over).sum() < _MAX_CAPPED_FRACTION * float(counts.sum()) and excess <= max_excess
    )
    if not is_small or has_own_name(column, "reward"):
        table.reject(is_over, column, f"is more than the row's {count!r}")
    note = f"capped {column!r} at {count!r} in {format_count(row_count, 'row')}"
    return table.with_note(note), counts.zip_with(is_over, rewards)


def _check_misspellings(table: Table, arms: pl.Series) -> None:
    """Reject a rare "Blue" among many "blue". Two frequent spellings may be the variants under test.

    In a short sheet, a spelling is also suspect if the two together have just as many rows as another arm.
    """
    names_by_key: dict[str, list[str]] = {}
    for name in get_category_names(arms):
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        names_by_key.setdefault(key, []).append(name)
    for names in names_by_key.values():
        if len(names) == 1:
            continue
        row_counts = {name: (arms == name).sum() for name in names}
        rare, *_, common = sorted(names, key=row_counts.__getitem__)
        if row_counts[rare] > _MAX_MISSPELLED_ROWS:
            continue
        other_row_counts = arms.filter(~arms.is_in(names)).unique_counts()
        completes_an_arm = other_row_counts.max() == sum(row_counts.values())
        if row_counts[common] > 2 * row_counts[rare] or completes_an_arm:
            table.reject(arms == rare, arms.name, f"looks like {common!r}: spell them alike, or rename one")


def _find_squares_column(table: Table) -> str | None:
    return next((name for name in table.columns if has_own_name(name, "rewardsquares")), None)


def _read_reward_squares(table: Table, counts: pl.Series, rewards: pl.Series) -> pl.Series | None:
    if (column := _find_squares_column(table)) is None:
        return None
    squares = table.numbers(column, missing=True).fill_null(0)
    has_negative_variance = (squares < 0) | (squares * counts < rewards**2 * (1 - 1e-6))
    is_impossible = has_negative_variance | (squares > _MAX_AMOUNT**2)
    table.reject(is_impossible, column, "cannot be the sum of the squares of those rewards")
    return squares
