"""Detects running totals, and converts them to each period's own figures.

A series is the rows of one arm and segment, in chronological order. Running totals never decrease, but nor do
the figures of a test whose traffic ramps up. They differ in their noise: a running total inherits the chance
variation of the row before it, and a period's own figure does not.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from kuji.arrays import Floats, Ints
from kuji.tables.outcomes.context import find_segment_columns
from kuji.tables.outcomes.result import Outcomes
from kuji.tables.outcomes.vocabulary import CUMULATIVE_NAME
from kuji.tables.periods import rank_periods
from kuji.tables.roles import normalize_column_name

_MAX_CORRECTED_FRACTION = 0.1  # of the steps, in which a running total of rewards may fall
_MIN_LOG_RATIO = 1.5  # of the likelihoods, for running totals to be suspected
_MIN_LOG_RATIO_IF_GROWING = -3.0  # where the growth alone suggests them, the noise must rule them out
_MIN_GROWTH = 1.2  # the ratio of the last counts to the first
_MIN_OVERCOUNT = 1.2  # the ratio of all counts to the last, for the growth to suggest running totals
_MIN_FIRST_STEP = 0.5  # relative to the first count, in running totals that start with the test
_ROUNDING_VARIANCE = 1 / 12


def resolve_running_totals(outcomes: Outcomes) -> Outcomes:
    """Return the totals of each period. Raises `KujiError` if they may be running totals and nobody said."""
    roles, is_cumulative = outcomes.roles, outcomes.roles.options.is_cumulative
    count, reward = roles.get_column("count"), roles.get_column("reward")
    if outcomes.counts is None or count is None or reward is None:
        if is_cumulative:
            raise roles.build_error(
                f"running totals need a count column and a reward column: name them with "
                f"{roles.format_option('count')} and {roles.format_option('reward')}"
            )
        return outcomes
    cumulative_columns = [
        name for name in (count, reward) if CUMULATIVE_NAME.search(normalize_column_name(name))
    ]
    if is_cumulative is None and len(cumulative_columns) == 2:
        is_cumulative = True
    if is_cumulative is None and not _may_have_series(outcomes):
        return outcomes
    if is_cumulative is False:
        return outcomes
    rows = _build_series(outcomes)
    if is_cumulative:
        return _subtract_previous_rows(outcomes, rows, count)
    flag, negated_flag = (roles.format_option("cumulative", is_negated=each) for each in (False, True))
    if cumulative_columns and rows["series"].is_duplicated().any():
        raise roles.build_error(
            f"only {cumulative_columns[0]!r} is named like a running total: give {flag} if {count!r} and "
            f"{reward!r} both are, or {negated_flag} if neither is"
        )
    if _resembles_running_totals(rows, outcomes.is_binary, min_row_count=2 if outcomes.period_columns else 3):
        raise roles.build_error(
            f"{count!r} and {reward!r} grow from row to row like running totals: give "
            f"{flag} if they are, or {negated_flag} if each row has only its own period"
        )
    return outcomes


def _may_have_series(outcomes: Outcomes) -> bool:
    if outcomes.roles.options.is_history and not outcomes.period_columns:
        return False
    has_totals = outcomes.counts is not None and (outcomes.counts > 1).any()
    return has_totals and outcomes.arms.n_unique() < len(outcomes.arms)


def _build_series(outcomes: Outcomes) -> pl.DataFrame:
    """Return `row`, `series`, `count` and `reward`, in chronological order within each series."""
    table = outcomes.table
    fields = [name for name in outcomes.fields if name not in outcomes.period_columns]
    labels = [*fields, *find_segment_columns(outcomes, fields)]
    keys = pl.DataFrame(
        [outcomes.arms.alias("arm"), *(table.frame[name].alias(f"label {name}") for name in labels)]
    )
    rows = pl.DataFrame({"series": keys.hash_rows(), "count": outcomes.counts, "reward": outcomes.rewards})
    rows = rows.with_row_index("row")
    ranks = [rank_periods(table, name) for name in outcomes.period_columns]
    if ranks and all(each is not None for each in ranks):
        return rows.sort(ranks, maintain_order=True)
    is_newest_first = rows.select(pl.col("count").diff().over("series").sum() < 0).item()
    return rows.reverse() if is_newest_first else rows


def _subtract_previous_rows(outcomes: Outcomes, rows: pl.DataFrame, count_column: str) -> Outcomes:
    count, reward = pl.col("count"), pl.col("reward")
    if outcomes.is_binary:
        # Rewards that were retracted, or arrived after their period, move to a period that has room for them.
        failures = count - reward.cum_min(reverse=True)
        reward = count - failures.cum_min(reverse=True)
    sums = {"count": count, "reward": reward}
    if outcomes.reward_squares is not None:
        rows = rows.with_columns(squares=outcomes.reward_squares[rows["row"]])
        sums["squares"] = pl.col("squares")
    steps = rows.with_columns(
        **{name: (total - total.shift(fill_value=0)).over("series") for name, total in sums.items()}
    ).sort("row")
    outcomes.table.reject(steps["count"] < 0, count_column, "is less than before, so it is no running total")
    return replace(
        outcomes,
        counts=steps["count"],
        rewards=steps["reward"],
        reward_squares=steps["squares"] if "squares" in sums else None,
        row_kind="running totals",
    )


def _resembles_running_totals(rows: pl.DataFrame, is_binary: bool, *, min_row_count: int) -> bool:
    """Series with fewer than `min_row_count` rows are ignored."""
    count, reward = pl.col("count"), pl.col("reward")
    rows = rows.filter(pl.len().over("series") >= min_row_count).with_columns(
        count_step=(count - count.shift(fill_value=0)).over("series"),
        reward_step=(reward - reward.shift(fill_value=0)).over("series"),
    )
    if rows.is_empty() or (rows["count_step"] < 0).any():
        return False
    correction_count = (rows["reward_step"] < 0).sum()
    if correction_count > _MAX_CORRECTED_FRACTION * len(rows):
        return False
    series = rows.group_by("series").agg(first=count.first(), second=count.get(1), last=count.last())
    first_count, second_count, last_count = series.drop("series").sum().row(0)
    if rows["count"].sum() < _MIN_OVERCOUNT * last_count:  # as in a small pilot and then the full test
        return _compute_log_likelihood_ratio(rows, is_binary) > _MIN_LOG_RATIO
    if second_count > (1 + _MIN_FIRST_STEP) * first_count:
        return _compute_log_likelihood_ratio(rows, is_binary) > _MIN_LOG_RATIO_IF_GROWING
    # Rewards that are a rounded multiple of the counts, as in an example, have no noise to examine.
    residuals = rows.select((reward - count * reward.sum() / count.sum()).over("series")).to_series()
    if 2 * (series["last"] > series["first"]).sum() < len(series) or not (residuals.abs() > 1).any():
        return False
    is_growing = not correction_count and last_count > _MIN_GROWTH * first_count
    min_log_ratio = _MIN_LOG_RATIO_IF_GROWING if is_growing else _MIN_LOG_RATIO
    return _compute_log_likelihood_ratio(rows, is_binary) > min_log_ratio


def _compute_log_likelihood_ratio(rows: pl.DataFrame, is_binary: bool) -> float:
    """Compare independent steps between the rows with independent rows.

    Rates that all move from day to day would hide running totals, so a second fit allows for that.
    """
    series = rows["series"].rank("dense").to_numpy().astype(np.intp) - 1
    periods = rows.select(pl.int_range(pl.len()).reverse().over("series")).to_series().to_numpy()
    steps, totals = (
        (rows[count].to_numpy(), rows[reward].to_numpy())
        for count, reward in (("count_step", "reward_step"), ("count", "reward"))
    )
    return max(
        _compute_log_likelihood(series, levels, *steps, is_binary)
        - _compute_log_likelihood(series, levels, *totals, is_binary)
        for levels in [np.zeros_like(periods), *([periods] if series.any() else [])]
    )


def _compute_log_likelihood(
    series: Ints, levels: Ints, counts: Floats, rewards: Floats, is_binary: bool
) -> float:
    """Fit each series' rate times each level's factor, with normal errors that may be overdispersed."""
    rates = (np.bincount(series, rewards) / np.bincount(series, counts).clip(1))[series]
    variances = counts * np.abs(rates * (1 - rates) if is_binary else rates) + _ROUNDING_VARIANCE
    factors = np.bincount(levels, rewards) / np.bincount(levels, counts * rates).clip(1e-9)
    chi_squared = float(((rewards - counts * rates * factors[levels]) ** 2 / variances).sum())
    degrees_of_freedom = max(len(counts) - int(levels.max()), 1)
    dispersion = max(chi_squared / degrees_of_freedom, 1.0 if is_binary else 1e-9)
    return -(degrees_of_freedom * float(np.log(variances * dispersion).mean()) + chi_squared / dispersion) / 2
