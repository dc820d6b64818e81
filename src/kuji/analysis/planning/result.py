"""`TrafficPlan`: the traffic, lift and power of a test."""

import dataclasses
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl
lazy from matplotlib.figure import Figure

from kuji.analysis.planning import output
from kuji.analysis.planning.bandit import (
    BanditCurve,
    BanditForecast,
    count_days,
    simulate_bandit,
    summarize_curve,
)
from kuji.analysis.planning.power import MIN_DECISIONS_PER_ARM, Design
lazy from kuji.plots.page import render_notebook_html, render_page

type Unknown = Literal["decision_count", "lift", "power"]

_CURVE_POINT_COUNT = 32
_CURVE_MARGIN = 1.25  # beyond the largest number of decisions that is compared
_MIN_COMPARED_POWER, _MAX_COMPARED_POWER = 0.5, 0.99
_USUAL_POWER = 0.8
_EXPORTED_ATTRIBUTES = (
    *("summary", "solved_for", "decision_count", "day_count", "lift", "power", "baseline", "best_mean"),
    *("standard_deviation", "arm_count", "alpha", "final", "minimize", "daily_traffic", "compared_power"),
)


class TrafficPlan:
    """The result of `kuji.plan_traffic`. Its other arguments are attributes of the same names.

    Attributes:
        decision_count: The number of decisions, over all arms.
        day_count: The days that they take, rounded up, or None without `daily_traffic`.
        lift: The best arm's relative improvement.
        best_mean: The best arm's rate or mean.
        power: The probability that a report on `decision_count` outcomes names the best arm.
        solved_for: Which of "decision_count", "lift" and "power" was computed from the other two.
        compared_power: The power for which `designs` and `bandit` give traffic. It is `power` or, if that was
            computed and is outside 0.5 to 0.99, 0.8.
    """

    def __init__(
        self,
        design: Design,
        decision_count: int,
        power: float,
        daily_traffic: float | None,
        solved_for: Unknown,
    ) -> None:
        self._design, self.solved_for = design, solved_for
        self.decision_count, self.lift, self.power = decision_count, design.lift, power
        self.daily_traffic, self.day_count = daily_traffic, count_days(decision_count, daily_traffic)
        self.baseline, self.best_mean = design.baseline, design.best_mean
        self.standard_deviation, self.arm_count = design.standard_deviation, design.arm_count
        self.alpha = float(design.criterion.alpha)
        self.final, self.minimize = bool(design.criterion.is_final), bool(design.criterion.minimize)
        self.compared_power = power if _MIN_COMPARED_POWER <= power <= _MAX_COMPARED_POWER else _USUAL_POWER

    @property
    def summary(self) -> str:
        """The plan, as text."""
        return f"{output.format_headline(self)} {output.format_explanation(self)}"

    @cached_property
    def bandit(self) -> BanditForecast:
        """What a bandit would earn in the planned decisions, and how many its verdict would need."""
        return summarize_curve(
            self._bandit_curve, self._design, self.decision_count, self.compared_power, self.daily_traffic
        )

    @cached_property
    def designs(self) -> pl.DataFrame:
        """The `decision_count` and `day_count` of each `design`: "sequential", "final" and "bandit"."""
        counts = {
            name: self.decision_count
            if is_final == self.final and self.compared_power == self.power
            else self._design.with_final(is_final).find_decision_count(self.compared_power)
            for name, is_final in (("sequential", False), ("final", True))
        } | {"bandit": self.bandit.decision_count}
        rows = [(name, count, count_days(count, self.daily_traffic)) for name, count in counts.items()]
        schema = {"design": pl.String, "decision_count": pl.Int64, "day_count": pl.Float64}
        return pl.DataFrame(rows, schema, orient="row").cast({"day_count": pl.Int64}, strict=False)

    @cached_property
    def curves(self) -> pl.DataFrame:
        """The `power` of each `design` by `decision_count`."""
        max_count = _CURVE_MARGIN * max(self.decision_count, *self.designs["decision_count"].drop_nulls())
        # The points are denser at the start, where the curves are steep.
        fractions = np.linspace(0, 1, _CURVE_POINT_COUNT) ** 2
        min_count = MIN_DECISIONS_PER_ARM * self.arm_count
        counts = np.union1d((min_count + fractions * (max_count - min_count)).round(), [self.decision_count])
        powers_by_design = {
            "sequential": [self._design.with_final(False).compute_power(count) for count in counts],
            "final": [self._design.with_final(True).compute_power(count) for count in counts],
            "bandit": np.interp(counts, self._bandit_curve.decision_counts, self._bandit_curve.powers),
        }
        return pl.concat(
            pl.DataFrame({"design": name, "decision_count": counts.astype(int), "power": powers})
            for name, powers in powers_by_design.items()
        )

    @cached_property
    def _bandit_curve(self) -> BanditCurve:
        return simulate_bandit(self._design, self.decision_count)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes, except `curves`, and explanatory `notes` as JSON-serializable data."""
        return {name: getattr(self, name) for name in _EXPORTED_ATTRIBUTES} | {
            "bandit": dataclasses.asdict(self.bandit),
            "designs": self.designs.to_dicts(),
            "notes": [output.format_bandit_comparison(self), *output.format_notes(self)],
        }

    def plot(self) -> Figure:
        """Draw `curves` as a Matplotlib figure."""
        return output.draw_figure(self)

    def html(self, title: str = "Traffic plan") -> str:
        """Return a self-contained HTML page with the heading `title`, the designs and the figure."""
        return render_page(title, self.summary, output.build_sections(self))

    def _repr_html_(self) -> str:
        return render_notebook_html(
            output.format_headline(self), output.format_explanation(self), output.build_sections(self)
        )

    def __repr__(self) -> str:
        return f"<TrafficPlan: {self.summary}>"
