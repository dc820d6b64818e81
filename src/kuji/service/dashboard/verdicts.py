"""Reports as the dashboard shows them. This runs in the render worker, and only reads the database.

The server imports this module only to name its functions, so the heavy imports are lazy.
"""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kuji.errors import DamagedRecordError
from kuji.experiments.db import catalog
from kuji.experiments.db.database import Database
from kuji.experiments.db.records import ExperimentRecord
from kuji.experiments.experiment import Experiment
from kuji.experiments.projections.replica_factory import ReplicaFactory
from kuji.experiments.projections.snapshots import ProjectionCache
from kuji.experiments.status import read_status
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction
lazy from kuji.analysis.report import Report, output, wording
lazy from kuji.analysis.report.items.wording import has_many_items
lazy from kuji.experiments.projections.aggregates import Aggregates
lazy from kuji.plots.page import Section, render_png, render_sections
lazy from kuji.plots.report import RATES_HEADING, TRAFFIC_HEADING

_MAX_PLOTTED_ARMS = 12  # the table lists all of them
_MAX_LOG_READING_SHARE = 0.25  # of the worker's time, for one experiment
_COLLECTION_BUDGET_SECONDS = 1.0  # for each call, so that many experiments do not delay other calls


@dataclass(frozen=True)
class Verdict:
    headline: str
    explanation: str = ""
    has_winner: bool = False
    alarms: tuple[str, ...] = ()
    arm_changes: str = ""
    holdout_lift: str = ""
    reading: str = ""
    decision_counts: Mapping[str, int] = field(default_factory=dict)  # of the capped arms
    html: str = ""


class _ReportVersion(NamedTuple):
    """A report's statistics change only if one of these does."""

    revision: int
    generation: int
    change_count: int
    closed_decision_count: int


def collect_verdicts(db: str | None) -> dict[str, Verdict]:
    """Return the known verdicts by experiment name, without HTML. The stalest are refreshed first."""
    entries = _get_cache_entries(db)
    deadline = time.monotonic() + _COLLECTION_BUDGET_SECONDS
    for entry in sorted(entries.values(), key=lambda entry: entry.refresh_time):
        with contextlib.suppress(Exception):  # the experiment's own view reports the failure
            entry.refresh_report()
        if time.monotonic() > deadline:
            break
    return {name: entry.verdict for name, entry in entries.items() if entry.verdict}


def render_verdict(db: str | None, name: str, _creation_time: object, narrow: bool | None) -> Verdict | None:
    """Return an experiment's verdict, with HTML unless `narrow` is None.

    `_creation_time` is only part of the worker's cache key, which must change when a name is reused.
    """
    entry = _get_cache_entries(db).get(name)
    if entry is None:
        return None
    entry.refresh_report()
    if narrow is None:
        return entry.verdict
    return entry.verdict and replace(entry.verdict, html=entry.render_html(narrow))


class _ReadOnlyStore(ExperimentStore):
    """It saves no snapshot and no stop, because a low-priority process must not hold the write lock."""

    def __init__(self, database: Database, record: ExperimentRecord) -> None:
        super().__init__(database, record)
        self._unsaved_aggregates = ProjectionCache(Aggregates)

    def record_stops(self) -> None:
        pass

    @contextlib.contextmanager
    def lock_aggregates(self, *, is_deciding: bool = False) -> Iterator[tuple[Transaction, Aggregates]]:
        with self.begin_read() as transaction:
            transaction.experiment_state = self.compute_guarded_state(transaction)
            yield transaction, self._unsaved_aggregates.get_current(transaction)


class ReportCacheEntry:
    """One experiment's report and figures, each cached until its data changes."""

    def __init__(self, store: _ReadOnlyStore) -> None:
        self.verdict: Verdict | None = None
        self.refresh_time = 0.0
        self._store = store
        self._model = ProjectionCache(ReplicaFactory())  # loaded only for an experiment with caps
        self._report: Report | None = None
        self._version: _ReportVersion | None = None
        self._next_report_time = 0.0
        self._images: dict[tuple[str, bool], bytes] = {}  # by figure name and `narrow`

    def refresh_report(self) -> None:
        self.refresh_time = time.monotonic()
        with self._store.begin_read() as transaction:
            transaction.experiment_state = self._store.compute_guarded_state(transaction)
            head, status = transaction.head, read_status(self._store.record, transaction)
            has_caps = any(arm.cap is not None for arm in status.arms)
            decision_counts = (
                self._model.get_current(transaction).count_capped_decisions() if has_caps else {}
            )
        closed_count = status.decisions - status.pending
        version = _ReportVersion(head.revision, head.generation, head.change_count, closed_count)
        if version != self._version and self.refresh_time >= self._next_report_time:
            self._compute_report()
            self._version = version
            if self._report and self._report.item_count is not None:  # such a report reads the log's rows
                duration = time.monotonic() - self.refresh_time
                self._next_report_time = self.refresh_time + duration / _MAX_LOG_READING_SHARE
        if self._report:
            self._report = replace(self._report, tallies=status.get_tallies())
            self.verdict = _build_verdict(self._report)
        self.verdict = self.verdict and replace(self.verdict, decision_counts=decision_counts)

    def _compute_report(self) -> None:
        report = Experiment(self._store, owns_database=False).report()
        if not (self._report and _has_same_figures(report, self._report)):
            self._images.clear()
        self._report = report

    def render_html(self, narrow: bool) -> str:
        report = self._report
        if report is None or report.obstacle == "empty":
            return ""
        rates_section = Section(RATES_HEADING, alt="Each arm's rate, as in the table below")
        sections = [self._add_figure(rates_section, report, "rates", narrow)]
        if "traffic" in output.list_figure_names(report):
            caption = "Each arm's share of the decisions that count so far. Times are in UTC."
            sections.append(self._add_figure(Section(TRAFFIC_HEADING, caption), report, "traffic", narrow))
        if report.audiences:
            sections.append(output.build_audiences_section(report))
        if len(report.arms):
            ranked_arms = report.arms.sort(
                ["probability_best", "adjusted"],
                descending=[True, not report.minimize],
                nulls_last=True,
                maintain_order=True,
            )
            heading = "Leaders" if has_many_items(report) else "All arms"
            arms_table = output.build_arms_table(replace(report, arms=ranked_arms))
            sections.append(Section(heading, "The likeliest to be best come first.", arms_table))
        sections += output.build_item_sections(report)
        if report.metrics:
            sections.append(output.build_metrics_section(report))
        sections += [
            Section(
                f"Metric {name}, by arm", metric.verdict, output.build_arms_table(metric), is_collapsed=True
            )
            for name, metric in report.metrics.items()
        ]
        sections.append(output.build_notes_section(replace(report, reading=None)))
        return render_sections(sections)

    def _add_figure(self, section: Section, report: Report, name: str, narrow: bool) -> Section:
        if (name, narrow) not in self._images:
            figure = output.draw_figure(report, name, titled=False, narrow=narrow, max_arms=_MAX_PLOTTED_ARMS)
            self._images[name, narrow] = render_png(figure)
        image = self._images[name, narrow]
        return replace(section, image=image, narrow_image=image if narrow else None)


_get_database = functools.cache(Database)
_entries_by_id: dict[int, ReportCacheEntry] = {}


def _get_cache_entries(db: str | None) -> dict[str, ReportCacheEntry]:
    """Synchronize the cache with the catalog, and return its entries by name, newest first."""
    database = _get_database(db)
    with database.begin_read() as connection:
        catalog_entries = {entry.id: entry for entry in reversed(catalog.read_entries(connection))}
    for deleted_id in _entries_by_id.keys() - catalog_entries.keys():
        del _entries_by_id[deleted_id]
    for new_id in catalog_entries.keys() - _entries_by_id.keys():
        with contextlib.suppress(DamagedRecordError):
            store = _ReadOnlyStore(database, catalog_entries[new_id].decode_record())
            _entries_by_id[new_id] = ReportCacheEntry(store)
    return {
        each.name: _entries_by_id[each.id] for each in catalog_entries.values() if each.id in _entries_by_id
    }


def _has_same_figures(report: Report, other: Report) -> bool:
    return report.arms.equals(other.arms) and report.periods.equals(other.periods)


def _build_verdict(report: Report) -> Verdict:
    """The sentences on changed arms and on the holdout are shown apart from the rest of the explanation."""
    base_report = replace(report, changes=(), holdout=None)
    base_lines = wording.format_explanation(base_report)

    def format_added_lines(extended_report: Report) -> str:
        return " ".join(
            line for line in wording.format_explanation(extended_report) if line not in base_lines
        )

    return Verdict(
        headline=wording.format_headline(report),
        explanation=" ".join(base_lines),
        arm_changes=format_added_lines(replace(base_report, changes=report.changes)),
        holdout_lift=format_added_lines(replace(base_report, holdout=report.holdout)),
        reading=report.reading or "",
        has_winner=report.winner is not None,
        alarms=(report.alarm,) if report.alarm else tuple(output.list_audience_alarms(report)),
    )
