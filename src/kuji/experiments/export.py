"""The log as a table, which `kuji report` and `kuji evaluate` read without options."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import polars as pl

from kuji.experiments.candidate_columns import ArmColumns, read_candidate_columns
from kuji.experiments.contexts import deserialize_contexts
from kuji.experiments.db.probabilities import MAX_DISTRIBUTION_SIZE, unpack_distribution, unpack_eligible
from kuji.experiments.db.records import CANCELLED, DecisionPage
from kuji.experiments.ids import encode_ids
from kuji.experiments.metrics import list_metric_columns
from kuji.experiments.settings import ExperimentState, Settings
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction
from kuji.features.attributes import ArmName
from kuji.features.context import CATEGORY
from kuji.forks import check_polars_usable
from kuji.tables.write import iter_csv_chunks

_MAX_PAGE_ROWS = 20_000
_MAX_PAGE_VALUES = 500_000  # probabilities and context values
_BEFORE_FIRST_KEY = -1
_encode_json = msgspec.json.Encoder().encode

type _MetricValues = Mapping[str | None, Mapping[int, tuple[float, float]]]


def iter_log_pages(
    store: ExperimentStore, *, after_key: int = _BEFORE_FIRST_KEY, last_key: int | None = None
) -> Iterator[pl.DataFrame]:
    """Yield the decisions that exist when iteration starts, oldest first, in at least one frame.

    No transaction stays open between pages, so they may be consumed slowly, and by different threads.
    """
    check_polars_usable("reading the log")
    store.record_stops()
    with store.begin_read() as transaction:
        last_key = transaction.head.last_key if last_key is None else last_key
        state, last_closed_key = transaction.experiment_state, transaction.last_closed_key
        values_per_row = count_row_values(transaction, last_key)
    live_arms_column = _build_live_arms_column(state, store.settings)
    page_size = max(min(_MAX_PAGE_ROWS, _MAX_PAGE_VALUES // values_per_row), 1)
    is_first_page = True
    while True:
        with store.begin_read() as transaction:
            page = transaction.repository.scans.read_decision_page(after_key, last_key, page_size)
            metric_values = transaction.repository.find_metric_values(page.keys if state.metrics else ())
            arm_columns = (
                read_candidate_columns(transaction, page)
                if state.has_candidates
                else _build_arm_columns(page, state)
            )
        if page.keys or is_first_page:
            frame = _build_frame(page, metric_values, arm_columns, store, state, last_closed_key)
            yield frame.with_columns(live_arms_column)
        if len(page.keys) < page_size:
            return
        after_key, is_first_page = page.keys[-1], False


def count_row_values(transaction: Transaction, last_key: int) -> int:
    """Return about how many values a row of the log has, near `last_key`."""
    state, settings = transaction.experiment_state, transaction.settings
    arm_count = len(state.arms)
    if state.has_candidates:
        arm_count = transaction.repository.items.measure_candidate_count(last_key)
    return max(arm_count + len(settings.fields) + len(state.metrics), 1)


def iter_log_csv(store: ExperimentStore, *, raw: bool = False) -> Iterator[bytes]:
    """Yield the log as UTF-8 CSV. Unless `raw`, text that looks like a formula gets a leading apostrophe."""
    return iter_csv_chunks(iter_log_pages(store), raw=raw)


def _build_frame(
    page: DecisionPage,
    metric_values: _MetricValues,
    arm_columns: ArmColumns,
    store: ExperimentStore,
    state: ExperimentState,
    last_closed_key: int,
) -> pl.DataFrame:
    keys = pl.Series(page.keys, dtype=pl.Int64)
    is_active = pl.Series(page.statuses, dtype=pl.Int64) != CANCELLED
    is_closed = keys <= last_closed_key
    has_outcome = is_active & is_closed
    rewards = pl.Series(page.rewards, dtype=pl.Float64).fill_null(0)
    late_rewards = pl.Series(page.late_rewards, dtype=pl.Float64).fill_null(0)
    decision_status = (
        pl.when(~is_active)
        .then(pl.lit("cancelled"))
        .when(pl.Series(arm_columns.is_after_finish, dtype=pl.Boolean))
        .then(pl.lit("finished"))
        .when(is_closed)
        .then(pl.lit("closed"))
        .otherwise(pl.lit("pending"))
    )
    late_reward = pl.when(has_outcome).then(late_rewards).alias("late_reward")
    optional_columns = []
    for name in state.metrics:
        pairs = [metric_values.get(name, {}).get(key, (0.0, 0.0)) for key in page.keys]
        values, late_values = (
            pl.Series([pair[index] for pair in pairs], dtype=pl.Float64) for index in (0, 1)
        )
        value_column, late_column, so_far_column = list_metric_columns(name)
        optional_columns += [
            pl.when(has_outcome).then(values).alias(value_column),
            pl.when(has_outcome).then(late_values).alias(late_column),
            pl.when(is_active).then(values).alias(so_far_column),
        ]
    if state.has_rankings:
        ranking_keys = pl.Series(page.ranking_keys, dtype=pl.Int64).fill_null(keys).to_numpy()
        optional_columns += [
            pl.lit(pl.Series("slot", page.slots, pl.Int64).fill_null(0) + 1),
            pl.lit(pl.Series("ranking", encode_ids(ranking_keys, store.record.salt), pl.String)),
        ]
    optional_columns += map(pl.lit, arm_columns.attributes)
    if state.holdout:
        optional_columns.append(pl.lit(pl.Series("holdout", page.holdout_flags, pl.Boolean)))
    if store.settings.spec.minimize:
        optional_columns.append(pl.repeat(True, len(keys)).alias("minimize"))
    return pl.select(
        pl.Series("id", encode_ids(keys.to_numpy(), store.record.salt), pl.String),
        pl.Series(page.times, dtype=pl.Int64).cast(pl.Datetime("us", "UTC")).alias("time"),
        pl.Series("unit", page.units, pl.String),
        *_build_context_columns(page.contexts, store.settings),
        arm_columns.arms,
        pl.Series("probability", page.probabilities, pl.Float64),
        pl.when(has_outcome).then(rewards).alias("reward"),
        pl.Series("eligible", arm_columns.eligible, pl.String),
        pl.Series("probabilities", arm_columns.distributions, pl.String),
        (late_rewards != 0).alias("late"),
        *([] if store.settings.is_binary else [late_reward]),
        pl.when(is_active).then(rewards).alias("reward_so_far"),
        *optional_columns,
        decision_status.alias("decision_status"),
    )


def _build_arm_columns(page: DecisionPage, state: ExperimentState) -> ArmColumns:
    """Most rows repeat these values, so each distinct one is formatted once."""
    arm_names = state.arm_names
    eligible_arms = {
        mask: [arm_names[arm] for arm in unpack_eligible(mask)] for mask in set(page.eligible_masks)
    }
    eligible_json = {mask: _encode_json(names).decode() for mask, names in eligible_arms.items()}
    distributions = list(zip(page.eligible_masks, page.distributions, strict=True))
    distribution_json = {
        (mask, packed): _format_distribution(eligible_arms[mask], packed)
        for mask, packed in set(distributions)
    }
    return ArmColumns(
        arms=pl.Series("arm", arm_names).gather(pl.Series(page.arms, dtype=pl.Int64)),
        eligible=list(map(eligible_json.__getitem__, page.eligible_masks)),
        distributions=list(map(distribution_json.__getitem__, distributions)),
        is_after_finish=[packed is None and len(eligible_arms[mask]) == 1 for mask, packed in distributions],
        attributes=[],
    )


def _build_live_arms_column(state: ExperimentState, settings: Settings) -> list[pl.Expr]:
    """A verdict on the log needs the live arms, unless they are those that the experiment started with."""
    live_names = [arm.name for arm in state.arms if arm.is_live and not arm.stop]
    is_unchanged = len(live_names) == len(state.arms) and not any(
        arm.is_added_after_start for arm in state.arms
    )
    if is_unchanged or state.has_candidates or "live_arms" in settings.fields:
        return []
    return [pl.lit(_encode_json(live_names).decode()).alias("live_arms")]


def _format_distribution(eligible_arms: list[ArmName], packed: bytes | None) -> str | None:
    """No distribution is stored for too many arms, nor after `finish`, when one arm has probability 1."""
    if len(eligible_arms) > MAX_DISTRIBUTION_SIZE:
        return None
    probabilities = [1] if packed is None else unpack_distribution(packed).tolist()
    return _encode_json(dict(zip(eligible_arms, probabilities, strict=True))).decode()


def _build_context_columns(contexts: Sequence[Any], settings: Settings) -> list[pl.Series]:
    fields = settings.fields
    columns = zip(*deserialize_contexts(contexts), strict=True) if fields and contexts else [()] * len(fields)
    return [
        pl.Series(name, values, pl.String if kind == CATEGORY else pl.Float64)
        for (name, kind), values in zip(fields.items(), columns, strict=True)
    ]
