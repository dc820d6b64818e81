"""`Evaluation`: the frame that `evaluate` returns, with its figure and its formatted table."""

import math

import polars as pl
lazy from matplotlib.figure import Figure

lazy from kuji.plots.evaluation import plot_target_values
lazy from kuji.plots.page import Section, render_notebook_html, render_png

SCHEMA = pl.Schema(
    dict.fromkeys(["target", "estimator"], pl.String())
    | dict.fromkeys(["value", "low", "high", "effective_rows"], pl.Float64())
    | dict.fromkeys(["reason", "note"], pl.String())
)
HEADING = "The mean reward that each target would have earned, with 95% intervals"
_MAX_DECIMALS = 12


class Evaluation(pl.DataFrame):
    """A Polars frame with a row for each target and estimator. A notebook shows it with its figure.

    Its columns are:

    - `target`, `estimator`: their names.
    - `value`: the estimated mean reward of a decision, or null if the log supports no estimate.
    - `low`, `high`: its 95% confidence interval, for one look at one target.
    - `effective_rows`: the effective sample size, in decisions of the target.
    - `reason`: why `value` is null.
    - `note`: what the estimate assumes.
    """

    def plot(self) -> Figure:  # type: ignore[override]  # Polars' own needs Altair
        """Draw each estimate and its interval as a Matplotlib figure."""
        return plot_target_values(self, title=HEADING)

    def _repr_html_(self, *, _from_series: bool = False) -> str:
        if self.schema != SCHEMA:  # some of Polars' methods keep the class and change the columns
            return super()._repr_html_(_from_series=_from_series)
        sections, notes = [], []
        if len(rows := self.drop_nulls("value")):
            table = build_estimates_table(rows).insert_column(0, rows["target"].alias("Target"))
            image = render_png(plot_target_values(self, title=None))
            sections.append(Section("Estimates", table=table, text_columns=["Estimator"], image=image))
        for target_rows in self.partition_by("target"):
            notes += [f"{target_rows['target'][0]}, {note}" for note in format_notes(target_rows)]
        if notes:
            sections.append(Section("Notes", notes))
        return render_notebook_html("Evaluation", f"{HEADING}.", sections)


def build_estimates_table(rows: pl.DataFrame) -> pl.DataFrame:
    """Show at least two significant digits of each value and of each interval's width."""
    magnitudes = [*(rows["high"] - rows["low"]), *rows["value"].abs()]
    min_magnitude = min((magnitude for magnitude in magnitudes if magnitude > 0), default=1)
    decimals = 1 - math.floor(math.log10(min_magnitude))
    number_format = f",.{min(max(decimals, 0), _MAX_DECIMALS)}f"
    intervals = rows.select("low", "high").rows()
    return pl.DataFrame(
        {
            "Estimator": rows["estimator"],
            "Value": [f"{value:{number_format}}" for value in rows["value"]],
            "Interval": [f"[{low:{number_format}}, {high:{number_format}}]" for low, high in intervals],
            "Effective rows": [f"{count:,.0f}" for count in rows["effective_rows"]],
        }
    )


def format_notes(rows: pl.DataFrame) -> list[str]:
    """Return each distinct reason or note of one target's rows, after the estimators that have it."""
    notes = rows.select("estimator", note=rows["reason"].fill_null(rows["note"])).drop_nulls()
    groups = notes.group_by("note", maintain_order=True).agg("estimator")
    return [f"{', '.join(estimators)}: {note}" for note, estimators in groups.rows()]
