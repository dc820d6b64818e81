"""`Aggregates`: the sums that a report needs, as a projection of the log, so that no report scans it."""

import io
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl

from kuji.analysis.report import HoldoutLift, Report, Summary, judge, summarize_shares
from kuji.analysis.report.audiences import (
    describe_omitted_fields,
    format_audience_name,
    select_audience_fields,
)
from kuji.experiments import times
from kuji.experiments.contexts import deserialize_contexts, serialize_contexts
from kuji.experiments.db.probabilities import MAX_DISTRIBUTION_SIZE, unpack_distributions
from kuji.experiments.db.records import START_POSITION, GroupedSums, Position
from kuji.experiments.projections.holdout_sums import HoldoutSums
from kuji.experiments.projections.snapshots import has_lost_precision
from kuji.experiments.settings import ExperimentState
from kuji.experiments.times import DAY, HOUR, MINUTE, SECOND
from kuji.experiments.transaction import Transaction
from kuji.features.context import CATEGORY
from kuji.policies import parse_policy

# Each is a multiple of the one before, so that periods can merge as an experiment gets longer.
_PERIOD_LENGTHS = [
    *(SECOND, 5 * SECOND, 15 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE),
    *(HOUR, 6 * HOUR, DAY, 7 * DAY, 28 * DAY, 364 * DAY),
]
_MAX_PERIOD_COUNT = 60
_MAX_OMITTED_SHARE = 1 / 3  # of the outcomes; rankings of two slots have half of theirs in later draws
_MEASURES = ("count", "reward", "reward_squares", "late_reward")  # the rows of `GroupedSums.outcome_sums`


class _Snapshot(msgspec.Struct, omit_defaults=True):
    position: Position = msgspec.field(name="position")
    audience_fields: list[str] = msgspec.field(name="fields")
    period_length: int = msgspec.field(name="period")
    cells_ipc: bytes = msgspec.field(name="cells")
    pairs_ipc: bytes = msgspec.field(name="pairs")
    later_draw_count: int = msgspec.field(name="later_draws")
    metric_frames: list[tuple[bytes, bytes]] = msgspec.field(name="metrics", default_factory=list)
    metric_position: Position = msgspec.field(name="metric_position", default=START_POSITION)
    holdout_sums: bytes | None = msgspec.field(name="holdout", default=None)


class Aggregates:
    """In a summary, a period is its start timestamp as text, and an audience is a JSON array of values.

    The first summary is the objective's. Each metric has one with only its values, which are sparse, and
    shares the objective's counts. Deciding does not wait for those, so they have a position of their own.

    The summaries hold the plain choices and each ranking's first draw. `later_draw_count` is the number of
    outcomes of the other draws, which had fewer arms and other slots.
    """

    snapshot_kind = "report"

    def __init__(self, audience_fields: list[str], summaries: list[Summary]) -> None:
        self._summaries, self.position, self.unsaved_row_count = summaries, START_POSITION, 0
        self._metric_position, self.later_draw_count = START_POSITION, 0
        self._holdout_sums: HoldoutSums | None = None
        self._audience_fields, self._period_length = audience_fields, SECOND
        self._has_lost_precision = False

    @classmethod
    def create(cls, transaction: Transaction) -> Self:
        settings = transaction.settings
        summary_count = 1 + len(settings.metrics)
        return cls(
            [name for name, kind in settings.fields.items() if kind == CATEGORY], [Summary()] * summary_count
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        snapshot = msgspec.msgpack.decode(data, type=_Snapshot)
        frames = (snapshot.cells_ipc, snapshot.pairs_ipc), *snapshot.metric_frames
        summaries = [Summary(pl.read_ipc(cells), pl.read_ipc(pairs)) for cells, pairs in frames]
        aggregates = cls(snapshot.audience_fields, summaries)
        aggregates._metric_position = snapshot.metric_position
        aggregates.later_draw_count = snapshot.later_draw_count
        if snapshot.holdout_sums:
            aggregates._holdout_sums = HoldoutSums.from_bytes(snapshot.holdout_sums)
        aggregates.position, aggregates._period_length = snapshot.position, snapshot.period_length
        return aggregates

    def to_bytes(self) -> bytes:
        frames = [(_serialize_frame(each.cells), _serialize_frame(each.pairs)) for each in self._summaries]
        (cells_ipc, pairs_ipc), *metric_frames = frames
        snapshot = _Snapshot(
            position=self.position,
            audience_fields=self._audience_fields,
            period_length=self._period_length,
            cells_ipc=cells_ipc,
            pairs_ipc=pairs_ipc,
            later_draw_count=self.later_draw_count,
            metric_frames=metric_frames,
            metric_position=self._metric_position,
            holdout_sums=self._holdout_sums.to_bytes() if self._holdout_sums else None,
        )
        return msgspec.msgpack.encode(snapshot)

    def has_drifted(self) -> bool:
        return self._has_lost_precision

    def apply_log(self, transaction: Transaction) -> None:
        state = transaction.experiment_state
        if not state.holdout if state.has_candidates else len(state.arms) > MAX_DISTRIBUTION_SIZE:
            # No report can use them, and they would retain erased data.
            self._summaries, self._holdout_sums = [Summary()] * len(self._summaries), None
            return
        repository, end = transaction.repository, transaction.get_end_position(self.position)
        end = msgspec.structs.replace(end, last_decision_key=end.last_closed_key)  # skips pending decisions
        first_key = repository.read_first_key() or end.last_closed_key
        self._merge_periods(min(end.last_closed_key, transaction.now) - first_key)
        if transaction.experiment_state.holdout and not self._holdout_sums:
            self._holdout_sums = HoldoutSums.create(len(transaction.settings.metrics))
        metrics = [] if transaction.is_deciding else list(transaction.settings.metrics)
        for index, metric in enumerate([None, *metrics]):
            start = self._metric_position if metric else self.position
            for sums in repository.scans.read_report_sums(
                start, end, self._period_length, metric, with_holdout=self._holdout_sums is not None
            ):
                self._apply_sums(sums, transaction, index)
                self.unsaved_row_count += sums.row_count
                if sums.replaced_squares:
                    total = pl.sum("reward_squares") + pl.sum("late_reward") ** 2
                    squares = self._summaries[index].cells.select(total).item()
                    self._has_lost_precision |= has_lost_precision(sums.replaced_squares, squares)
        self.position = end
        if metrics:
            self._metric_position = end

    def can_build_report(self, state: ExperimentState) -> bool:
        """Return whether the summaries have every arm, and leave out less than a third of the outcomes."""
        if state.has_candidates or len(state.arms) > MAX_DISTRIBUTION_SIZE:
            return False
        outcome_count = float(self._summaries[0].cells["count"].sum()) + self.later_draw_count
        return not self.later_draw_count or self.later_draw_count < _MAX_OMITTED_SHARE * outcome_count

    def build_report(
        self,
        transaction: Transaction,
        control: str | None,
        tallies: dict[str, int],
        *,
        alpha: float = 0.05,
        final: bool = False,
    ) -> Report:
        """It runs no query. `can_build_report` must be true."""
        settings, state = transaction.settings, transaction.experiment_state
        arms, cells = state.arms, self._summaries[0].cells
        period_start = pl.col("period").cast(pl.Int64)
        latest_cells = cells.filter(
            period_start == period_start.filter(period_start <= transaction.now).max()
        )
        traffic_by_arm = dict(latest_cells.group_by("arm").agg(pl.sum("expected")).iter_rows())
        has_other_fields = len(self._audience_fields) < len(settings.fields)
        may_have_used_context = state.policy is not None or parse_policy(settings.spec.policy).uses_context
        labels = self._format_period_names(), self._format_audience_names()

        def judge_outcome(
            index: int, is_binary: bool, minimize: bool, beyond_guardrail: Collection[str] = ()
        ) -> Report:
            summary = (
                _clear_rewards(self._summaries[0]) + self._summaries[index] if index else self._summaries[0]
            )
            report = judge(
                summary.relabel(*labels),
                amounts=not is_binary,
                control=control,
                hidden_context=has_other_fields and may_have_used_context,
                shares={str(arm.name): traffic_by_arm.get(str(arm.name), 0.0) for arm in arms},
                retired=[str(arm.name) for arm in arms if not arm.is_live],
                stopped=state.stop_reasons,
                beyond_guardrail=beyond_guardrail,
                minimize=minimize,
                alpha=alpha,
                final=final,
            )
            lift = self.estimate_holdout_lift(index, is_binary=is_binary, alpha=report.alpha)
            return replace(report, holdout=lift)

        metric_reports = {
            name: judge_outcome(index, metric.is_binary, metric.minimize)
            for index, (name, metric) in enumerate(settings.metrics.items(), start=1)
        }
        beyond_guardrail = find_arms_beyond_guardrails(state, metric_reports)
        report = judge_outcome(0, settings.is_binary, settings.spec.minimize, beyond_guardrail)
        categories = [name for name, kind in settings.fields.items() if kind == CATEGORY]
        notes = [describe_omitted_fields([name for name in categories if name not in self._audience_fields])]
        if self.later_draw_count:
            notes.append(
                "Each ranking counts with its first draw only, which leaves out "
                f"{self.later_draw_count:,} of the closed decisions."
            )
        reading = " ".join(filter(None, notes)) or None
        return replace(report, tallies=tallies, metrics=metric_reports, reading=reading)

    def estimate_holdout_lift(
        self, summary_index: int, *, is_binary: bool, alpha: float
    ) -> HoldoutLift | None:
        sums = self._holdout_sums
        return sums.estimate_lift(summary_index, is_binary=is_binary, alpha=alpha) if sums else None

    def _apply_sums(self, sums: GroupedSums, transaction: Transaction, summary_index: int) -> None:
        if self._holdout_sums:
            self._holdout_sums.add_sums(sums, summary_index)
        keys = sums.keys
        # Decisions made after `finish` have no distribution, and are excluded from reports.
        has_distribution = np.array([distribution is not None for distribution in keys.distributions])
        is_later_draw = np.array(keys.later_draw_flags, bool)
        self.later_draw_count += round(sums.outcome_sums[0, is_later_draw].sum())
        is_used = sums.outcome_sums.any(axis=0) & has_distribution & ~is_later_draw
        if not is_used.any():
            return

        def select_used[T](column: Sequence[T]) -> list[T]:
            return list(compress(column, is_used))

        arm_names = list(map(str, transaction.experiment_state.arm_names))
        columns = {
            "period": pl.Series(keys.buckets[is_used]).cast(pl.String),
            "audience": self._assign_audiences(select_used(keys.contexts), list(transaction.settings.fields)),
            "arm": pl.Series(arm_names).gather(select_used(keys.arms)),
            **dict(zip(_MEASURES, sums.outcome_sums[:, is_used], strict=True)),
        }
        distributions = unpack_distributions(
            select_used(keys.eligible_masks), select_used(keys.distributions), len(arm_names)
        )
        self._summaries[summary_index] += summarize_shares(pl.DataFrame(columns), arm_names, distributions)

    def _relabel_summaries(self, **labels: dict[str, str]) -> None:
        self._summaries = [summary.relabel(**labels) for summary in self._summaries]

    def _list_labels(self, column: str) -> list[str]:
        return pl.concat(summary.cells[column] for summary in self._summaries).unique().to_list()

    def _assign_audiences(self, contexts: Sequence[Any], context_fields: list[str]) -> list[str]:
        """Return each context's audience.

        A field that now has too many values is dropped permanently, and the audiences that it split merge.
        """
        old_fields = self._audience_fields
        if not old_fields:
            return ["[]"] * len(contexts)
        distinct_contexts, old_audiences = list(dict.fromkeys(contexts)), self._list_labels("audience")
        indices = [context_fields.index(name) for name in old_fields]
        new_records = [
            [record[index] for index in indices] for record in deserialize_contexts(distinct_contexts)
        ]
        old_records = deserialize_contexts(old_audiences)

        columns = zip(*new_records, *old_records, strict=True)
        value_counts = {name: len(set(column)) for name, column in zip(old_fields, columns, strict=True)}
        self._audience_fields = select_audience_fields(value_counts)
        is_selected = [name in self._audience_fields for name in old_fields]

        def map_to_audiences(keys: list[str], records: list[list[Any]]) -> dict[str, str]:
            audiences = serialize_contexts(list(compress(record, is_selected)) for record in records)
            return dict(zip(keys, audiences, strict=True))

        if self._audience_fields != old_fields:
            self._relabel_summaries(audience=map_to_audiences(old_audiences, old_records))
        audience_by_context = map_to_audiences(distinct_contexts, new_records)
        return [audience_by_context[context] for context in contexts]

    def _format_audience_names(self) -> dict[str, str]:
        """Map each audience to its display name, which omits the fields that have only one value."""
        audiences = self._list_labels("audience")
        records = deserialize_contexts(audiences)
        is_varying = [len(set(column)) > 1 for column in zip(*records, strict=True)]
        fields = list(compress(self._audience_fields, is_varying))
        return {
            audience: format_audience_name(fields, compress(record, is_varying))
            for audience, record in zip(audiences, records, strict=True)
        }

    def _merge_periods(self, duration: int) -> None:
        """Lengthen the periods until `duration` spans fewer than `_MAX_PERIOD_COUNT`."""
        sufficient_lengths = (length for length in _PERIOD_LENGTHS if duration < length * _MAX_PERIOD_COUNT)
        length = next(sufficient_lengths, _PERIOD_LENGTHS[-1])
        if length > self._period_length:
            starts = self._list_labels("period")
            self._relabel_summaries(period={start: str(int(start) // length * length) for start in starts})
            self._period_length = length

    def _format_period_names(self) -> dict[str, str]:
        """Map each period to its start in UTC, at the precision that its length needs."""
        time_format = "%Y-%m-%d"
        if self._period_length < DAY:
            time_format += " %H:%M"
        if self._period_length < MINUTE:
            time_format += ":%S"
        starts = self._list_labels("period")
        return {start: times.to_datetime(int(start)).strftime(time_format) for start in starts}


def _clear_rewards(summary: Summary) -> Summary:
    """Return the summary that the same decisions would have if every reward were 0."""
    zeros = pl.col("^.*(reward|squares)$") * 0.0
    return Summary(summary.cells.with_columns(zeros), summary.pairs.with_columns(zeros))


def find_arms_beyond_guardrails(state: ExperimentState, metric_reports: dict[str, Report]) -> set[str]:
    """Return the arms whose observed means are beyond a bound, except those whose stop a person lifted."""
    arm_names: set[str] = set()
    for name, bound in state.guardrails.items():
        excess = pl.col("reward") - bound * pl.col("count")
        is_beyond = excess > 0 if state.metrics[name].minimize else excess < 0
        arm_names.update(metric_reports[name].arms.filter(is_beyond)["arm"])
    return arm_names - {str(arm.name) for arm in state.arms if arm.resumed_key}


def _serialize_frame(frame: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    frame.write_ipc(buffer)
    return buffer.getvalue()
