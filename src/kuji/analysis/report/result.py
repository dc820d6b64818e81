"""`Report`: a verdict and the estimates that support it."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
lazy from matplotlib.figure import Figure

from kuji.analysis.report import output, wording
from kuji.analysis.report.changes import ArmChange
from kuji.analysis.report.e_values import ALPHA
from kuji.analysis.report.holdout import HoldoutLift
from kuji.analysis.report.outliers import Outlier
lazy from kuji.files import write_text_file


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `kuji.report`, `judge` or `Experiment.report`.

    Attributes:
        winner: The arm that is best if shown to everyone, or None.
        leader: The winner, or else the live arm that is estimated to be best. None if the data support none.
        arms: A row for each `arm`. A figure that the data cannot support is null.

            - `count`, `reward`, `rate`: its outcomes, their sum and their mean.
            - `low`, `high`: the rate's confidence interval, which holds at all looks unless `final`.
            - `probability_best`: the posterior probability of being best. It is no stopping rule.
            - `adjusted`, `adjusted_low`, `adjusted_high`: the rate if all arms had had the same traffic.
            - `lift`, `lift_low`, `lift_high`: the adjusted rate over that of `control`, less 1.
            - `late_share`: the fraction of its reward that came after the window closed.
            - `ruled_out`: whether some live arm beats it.
            - `status`: "winner", "running", "ruled out", "retired" or "stopped".
        periods: `count` and `reward` for each `period` and `arm`.
        method: The test that was used: "probabilities", "periods", "fixed" or "weighted".
        amounts: Whether the rewards are amounts, not 0 or 1.
        control: The arm against which lifts are computed, or None for an even split.
        obstacle: The key of the reason why these data allow no verdict, or None. `verdict` explains it.
            It is "empty", "mismatch", "retired", "one-arm", "squares", "rounding", "uneven", "moved",
            "unrandomised", "late" or "guardrail".
        mismatches: For each arm that triggered the alarm, the ratio of its traffic to the expected traffic.
        uncovered: The arms that had probability 0, or nearly so, for much of the traffic.
        expected_loss: The reward that each decision for the leader is expected to lose to the best arm.
        traffic_lift: The relative lift of the traffic so far over an even split.
        traffic_lift_low: The lower bound of `traffic_lift`.
        traffic_lift_high: Its upper bound.
        traffic_needed: The approximate number of further outcomes that a verdict needs at the latest shares.
        traffic_needed_even: The same under an even split among the arms that are not ruled out.
        starved: Whether the leader's rivals get so little traffic that there may never be a verdict.
        changes: The arms whose rates changed, apart from a level that all arms share, oldest first.
            Each has `arm`, `period`, and the rates `before` and `after`.
        audiences: A report for each audience, by name.
        tallies: For an experiment, the numbers of decisions that are `pending` or `cancelled`, and of
            rewards that were `late`, `duplicate` or `unknown`.
        reading: For a table, one line on how it was read: its kind of row, and its columns' roles. For an
            experiment, which categories have too many values to make audiences.
        minimize: Whether the best arm is the one with the lowest rate.
        alpha: The bound on the probability of a false winner. Intervals have the confidence 1 - `alpha`.
        final: Whether the verdict is that of one look at a finished test.
        p_value: With `final`, the largest two-sided p-value of the leader against a rival.
        stopped: For each arm that a guardrail stopped, the reason. These arms cannot win or lead.
        metrics: For an experiment, a report for each further metric, by name.
        holdout: For an experiment with a holdout, the policy's lift over it.
        unsupported: The arms whose weighted rates rest on too few outcomes to stand for everyone.
            Their adjusted rates, chances and lifts are withheld.
        outliers: The amounts that are so extreme that one of them could decide the leader. Each has
            `arm`, `value` and `cap`.
        item_count: For a log with slots, changing candidates or more than 300 arms, the number of items.
            Above 300, `arms` has only the leaders.
        slots: For a log with slots, a row for each `slot`: `count`, `reward`, `rate`, and its `visibility`
            relative to the first, from `visibility_low` to `visibility_high`.
        attributes: For a log with `attribute.NAME` columns and an `item_count`, a row for each `attribute`
            and `value`: `count`, `reward`, `rate`, and its `lift` from `lift_low` to `lift_high`.
    """

    winner: str | None
    leader: str | None
    arms: pl.DataFrame
    periods: pl.DataFrame
    method: str
    amounts: bool
    control: str | None = None
    obstacle: str | None = None
    mismatches: Mapping[str, float] = field(default_factory=dict)
    uncovered: tuple[str, ...] = ()
    expected_loss: float | None = None
    traffic_lift: float | None = None
    traffic_needed: int | None = None
    traffic_needed_even: int | None = None
    starved: bool = False
    changes: tuple[ArmChange, ...] = ()
    audiences: Mapping[str, Report] = field(default_factory=dict)
    tallies: Mapping[str, int] = field(default_factory=dict)
    reading: str | None = None
    minimize: bool = False
    alpha: float = ALPHA
    final: bool = False
    p_value: float | None = None
    stopped: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, Report] = field(default_factory=dict)
    holdout: HoldoutLift | None = None
    traffic_lift_low: float | None = None
    traffic_lift_high: float | None = None
    unsupported: tuple[str, ...] = ()
    outliers: tuple[Outlier, ...] = ()
    item_count: int | None = None
    slots: pl.DataFrame | None = None
    attributes: pl.DataFrame | None = None

    @property
    def verdict(self) -> str:
        """The verdict and its explanation, as text."""
        return " ".join([wording.format_headline(self), *wording.format_explanation(self)])

    @property
    def alarm(self) -> str | None:
        """A warning if the traffic does not match the logged probabilities, or None."""
        return wording.format_alarm(self)

    @property
    def ruled_out(self) -> list[str]:
        """The live arms that some other live arm beats."""
        return self.arms.filter("ruled_out")["arm"].to_list()

    @property
    def retired(self) -> list[str]:
        """The retired arms, which cannot win or lead."""
        return self.arms.filter(status="retired")["arm"].to_list()

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes and explanatory `notes` as JSON-serializable data, with `tallies` inlined."""
        attributes = {attribute.name: getattr(self, attribute.name) for attribute in dataclasses.fields(self)}
        tallies = attributes.pop("tallies")
        return {
            "winner": self.winner,
            "verdict": self.verdict,
            "alarm": self.alarm,
            "notes": wording.format_notes(self),
            "ruled_out": self.ruled_out,
            "retired": self.retired,
            **tallies,
            **attributes,
            "arms": self.arms.to_dicts(),
            "periods": self.periods.to_dicts(),
            "slots": None if self.slots is None else self.slots.to_dicts(),
            "attributes": None if self.attributes is None else self.attributes.to_dicts(),
            "changes": [change._asdict() for change in self.changes],
            "outliers": [outlier._asdict() for outlier in self.outliers],
            "audiences": {name: report.to_dict() for name, report in self.audiences.items()},
            "metrics": {name: report.to_dict() for name, report in self.metrics.items()},
            "holdout": self.holdout and dataclasses.asdict(self.holdout),
        }

    def plot(self, name: str = "rates") -> Figure:
        """Draw a Matplotlib figure.

        Args:
            name: "rates", or for a report with several periods, "traffic".

        Returns:
            The figure.

        Raises:
            KujiError: The report has no figure called `name`.
        """
        return output.draw_figure(self, name)

    def html(self, title: str = "Report") -> str:
        """Return a self-contained HTML page with the heading `title`, the tables and the figures."""
        return output.render_report_page(self, title)

    def save(self, path: str | os.PathLike[str], title: str = "Report") -> None:
        """Write the page of `html` to a file, atomically.

        Args:
            path: The file. Missing parent directories are created.
            title: The page's heading.

        Raises:
            KujiError: The file cannot be written.
        """
        write_text_file(Path(path), self.html(title))

    def _repr_html_(self) -> str:
        return output.render_notebook_output(self)

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}>"
