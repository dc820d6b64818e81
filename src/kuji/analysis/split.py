"""`split`: how a policy would allocate future traffic, given the outcomes so far."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Unpack

import numpy as np
import polars as pl
from msgspec import Meta

from kuji.analysis.direction import resolve_minimize
from kuji.analysis.period_effects import remove_period_effects
from kuji.arrays import Floats, Ints
from kuji.bandit.batches import encode_arms
from kuji.bandit.runtime import BanditRuntime
from kuji.errors import KujiError
from kuji.policies import Policy, parse_policy
from kuji.spec import Spec
from kuji.tables import ReadOptions, TableLike, read_table
from kuji.tables.logs import reject_later_slots
from kuji.tables.names import read_names
from kuji.tables.outcomes import ColumnChoice, OutcomeOptions, Outcomes, read_outcomes
from kuji.tables.periods import rank_periods, read_period_ranks, read_periods
from kuji.tables.table import Table, get_category_names
from kuji.validation import convert_value, to_list

MAX_AUDIENCES = 1_000
_RESULT_COLUMNS = ("arm", "count", "reward", "rate", "share", "traffic")
_MAX_ALLOCATION_STEPS = 500
_MIN_DEFAULT_TRAFFIC = 1_000
_MAX_TIME = 2**44


def split(
    table: TableLike,
    policy: str | Policy = "auto",
    *,
    traffic: int | None = None,
    arm: str | None = None,
    reward: str | None = None,
    count: ColumnChoice = None,
    unit: ColumnChoice = None,
    period: str | None = None,
    context: str | Iterable[str] | None = None,
    amounts: bool | None = None,
    cumulative: bool | None = None,
    minimize: bool | None = None,
    on_read: Callable[[str], None] | None = None,
    **read_options: Unpack[ReadOptions],
) -> pl.DataFrame:
    """Compute the share of future traffic that a policy would give each arm.

    An arm's rows are added up, and a new arm is a row with a count of 0. The same table always gives the same
    shares. They are no verdict: for that, use `report`.

    >>> counts = {"arm": ["a", "b"], "impressions": [100, 100], "clicks": [30, 20]}
    >>> split(counts, "thompson", traffic=1_000)["traffic"].to_list()
    [948, 52]

    Args:
        table: The results so far: outcomes, events or totals, in any form that `read_table` takes.
        policy: A `Policy`, or its text form, such as "thompson:floor=0.05".
        traffic: The number of decisions to allocate. The shares are the mean over them. By default, as many
            as the table or an average period has, and at least 1,000.
        arm: The column of arm names. By default, each column is found by its usual names.
        reward: The column of rewards or rates or, if the rows are events, the rewarded event.
        count: The column with each row's number of outcomes, or False if each row is one.
        unit: The column of people's ids, each of which counts once, or False to count every row.
        period: The column of days or weeks. Changes that affect all arms between periods are removed.
        context: Columns of categories. Each audience gets its own rows, and traffic in proportion to its
            outcomes so far. By default, the non-numeric fields of a kuji log.
        amounts: Whether the rewards are amounts, not 0 or 1. By default it is inferred.
        cumulative: Whether the rows are running totals. By default, rows that look so are an error.
        minimize: Whether a lower reward is better, as for bounces or costs.
            By default, only for the log of an experiment that minimizes.
        on_read: Called with one line on how the table was read.
        read_options: `where`, `encoding`, `timezone`, `hidden_rows` and `percent`, as for `read_table`.

    Returns:
        A row for each audience and arm: the context columns, `arm`, `count`, `reward`, `rate` and `share`,
        and with `traffic`, a column of that name with integers that sum to it. Retired arms get none.

    Raises:
        KujiError: The table or an argument is invalid, or the context makes more than 1,000 audiences.
    """
    policy = parse_policy(policy)
    traffic = convert_value(traffic, Annotated[int, Meta(ge=1, le=10**12)] | None, "traffic")
    options = OutcomeOptions(
        arm=arm,
        reward=reward,
        count=count,
        unit=unit,
        period=period,
        context=None if context is None else to_list(context),
        is_binary=None if amounts is None else not amounts,
        is_cumulative=cumulative,
    )
    outcomes = read_outcomes(read_table(table, **read_options), options)
    reject_later_slots(outcomes.table, "a split")
    table, fields = outcomes.table, _select_context_fields(outcomes)
    # Period effects can be estimated only if some arm has several rows.
    has_repeated_arms = len(outcomes.arms) > len(get_category_names(outcomes.arms))
    period = outcomes.assign_period_column() if period or has_repeated_arms else None
    if on_read:
        on_read(outcomes.format_reading(fields))

    # Internal names for the fields, which cannot collide with a column that the runtime reads.
    context_keys = [f"field {index}" for index in range(len(fields))]
    rows = _build_outcome_rows(outcomes).with_columns(
        read_names(table, name).cast(pl.String).alias(key)
        for name, key in zip(fields, context_keys, strict=True)
    )
    audiences = rows.group_by(context_keys or pl.lit(0), maintain_order=True).agg(pl.sum("count"))
    if len(audiences) > MAX_AUDIENCES:
        raise KujiError(
            f"{table.source}: the context makes {len(audiences):,} audiences, and the limit is "
            f"{MAX_AUDIENCES:,}: name fewer columns, or put numbers into bands"
        )
    spec = Spec.create(
        list(dict.fromkeys([*get_category_names(outcomes.arms), *(outcomes.live_arms or ())])),
        context=dict.fromkeys(context_keys, str),
        reward="binary" if outcomes.is_binary else "amount",
        policy=policy,
        minimize=resolve_minimize(outcomes, minimize),
    )
    runtime = BanditRuntime(spec, is_long_lived=False)
    runtime.set_seed(0)
    runtime.set_eligible(outcomes.live_arms)
    cell_keys = [*context_keys, "arm"]
    has_decay = getattr(policy, "half_life", None) is not None
    is_timed = bool(
        period and runtime.is_time_aware and not has_decay and rank_periods(table, period) is not None
    )
    if period:
        rows = rows.with_columns(period=_read_period_keys(table, period, is_ordered=has_decay or is_timed))
    if runtime.limits_amounts and outcomes.counts is None:
        rows, history_keys = rows.with_columns(amount="reward"), [*cell_keys, "amount"]
    else:
        history_keys = cell_keys
    if is_timed:
        batches = [_build_timed_history(rows, history_keys)]
    else:
        batches = _build_history_batches(
            rows, cell_keys, history_keys, has_decay, is_summed=outcomes.counts is not None
        )
    for batch in batches:
        _learn_batch(runtime, batch)

    # The probabilities for a single decision can be extreme, so the default is one more period's traffic.
    period_traffic = rows["count"].sum() / (rows["period"].n_unique() if period else 1)
    total_traffic = traffic or max(round(period_traffic), _MIN_DEFAULT_TRAFFIC)
    audience_traffic = _apportion_total(total_traffic, audiences["count"].to_numpy() + 1e-9)
    contexts = audiences.select(context_keys).to_dicts() if context_keys else [{}]
    shares = [
        _compute_mean_shares(runtime, audience_context, int(decision_count))
        for audience_context, decision_count in zip(contexts, audience_traffic, strict=True)
    ]
    cells = [audience_context | {"arm": name} for audience_context in contexts for name in runtime.arm_names]
    result = _summarize_cells(rows, pl.DataFrame(cells, dict.fromkeys(cell_keys, pl.String)))
    result = result.with_columns(share=np.concatenate(shares))
    if traffic:
        arm_traffic = list(map(_apportion_total, audience_traffic, shares, strict=True))
        result = result.with_columns(traffic=np.concatenate(arm_traffic))
    return result.rename(dict(zip(context_keys, fields, strict=True)))


def _select_context_fields(outcomes: Outcomes) -> list[str]:
    table, is_named = outcomes.table, outcomes.roles.options.context is not None
    fields = [name for name in outcomes.fields if is_named or not table.is_numeric(name)]
    for name in fields:
        if name in _RESULT_COLUMNS:
            raise KujiError(f"{table.source}: a context column cannot be called {name!r}")
    return fields


def _read_period_keys(table: Table, column: str, *, is_ordered: bool) -> pl.Series:
    """Return each row's period. With `is_ordered`, the keys sort chronologically."""
    periods = read_periods(table, column)
    table.reject(periods.is_null(), column, "needs a period")
    if not is_ordered:
        return periods.cast(pl.String)
    rows = pl.DataFrame({"period": periods, "rank": read_period_ranks(table, column)})
    return rows.select(pl.col("rank").min().over("period")).to_series()


def _learn_batch(runtime: BanditRuntime, batch: pl.DataFrame) -> None:
    table = Table(batch.filter(pl.col("count") > 0))
    counts, totals, squares = (table.frame[name].to_numpy() for name in ("count", "reward", "reward_squares"))
    arms = encode_arms(table, table.read_categories("arm"), runtime.arm_names)
    times = table.frame["time"].to_numpy() if "time" in table.columns else None
    runtime.learn_history(runtime.contexts.encode_table(table), arms, counts, totals, squares, times)


def _build_outcome_rows(outcomes: Outcomes) -> pl.DataFrame:
    return pl.DataFrame({"arm": outcomes.arms.cast(pl.String), "reward": outcomes.rewards}).with_columns(
        count=1.0 if outcomes.counts is None else outcomes.counts,
        reward_squares=outcomes.compute_reward_squares(),
    )


def _build_timed_history(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Sum the rows by period, and give each period the number of its last decision as its `time`."""
    history = _sum_outcomes(rows, [*keys, "period"]).sort("period", maintain_order=True)
    last_numbers = pl.col("count").cum_sum().cast(pl.Int64) - 1
    return history.with_columns(time=last_numbers).with_columns(
        pl.max("time").over("period").clip(0, _MAX_TIME)
    )


def _build_history_batches(
    rows: pl.DataFrame, cell_keys: list[str], history_keys: list[str], has_decay: bool, *, is_summed: bool
) -> list[pl.DataFrame]:
    """Return the tables to learn, oldest first. Rows are summed wherever their order does not matter."""
    if "period" not in rows.columns:
        return [rows if has_decay and not is_summed else _sum_outcomes(rows, history_keys)]
    history = remove_period_effects(_sum_outcomes(rows, [*cell_keys, "period"]), cell_keys)
    history = history.sort("period", maintain_order=True)
    return (
        history.partition_by("period", include_key=False)
        if has_decay
        else [_sum_outcomes(history, cell_keys)]
    )


def _sum_outcomes(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    return rows.group_by(keys, maintain_order=True).agg(pl.sum("count", "reward", "reward_squares"))


def _summarize_cells(rows: pl.DataFrame, cells: pl.DataFrame) -> pl.DataFrame:
    """Add `count`, `reward` and `rate` to each audience and arm in `cells`."""
    keys = cells.columns
    return (
        cells.join(_sum_outcomes(rows, keys), on=keys, how="left", nulls_equal=True, maintain_order="left")
        .select(*keys, pl.col("count").fill_null(0).cast(pl.Int64), pl.col("reward").fill_null(0))
        .with_columns(rate=(pl.col("reward") / pl.col("count")).fill_nan(None))
    )


def _compute_mean_shares(runtime: BanditRuntime, context: dict[str, Any], decision_count: int) -> Floats:
    """Average the probabilities over `decision_count` decisions, which change them while pending."""
    step_count = min(decision_count, _MAX_ALLOCATION_STEPS)
    runtime.contexts.set_context(context, remember=False)
    probabilities: Floats = np.array(list(runtime.compute_probabilities().values()))
    if step_count < 2:
        return probabilities
    probability_sums, pending_counts = probabilities, np.zeros(len(probabilities))
    for _ in range(1, step_count):
        step_counts = probabilities * decision_count / step_count
        runtime.add_pending_counts(step_counts)
        pending_counts += step_counts
        probabilities = np.array(list(runtime.compute_probabilities().values()))
        probability_sums = probability_sums + probabilities
    runtime.add_pending_counts(-pending_counts)  # the next audience starts from the same state
    return probability_sums / step_count


def _apportion_total(total: int, weights: Floats) -> Ints:
    """Split `total` into integers in proportion to `weights`, by the largest remainder method."""
    quotas = total * weights / weights.sum()
    counts: Ints = np.floor(quotas).astype(np.int64)
    by_descending_remainder = np.argsort(counts - quotas, kind="stable")
    counts[by_descending_remainder[: total - counts.sum()]] += 1
    return counts
