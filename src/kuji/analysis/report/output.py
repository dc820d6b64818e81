"""Renders a report as formatted tables, figures and an HTML page."""

import math
from dataclasses import replace
from typing import Any

import polars as pl
lazy from matplotlib.figure import Figure

from kuji.analysis.report import wording
from kuji.analysis.report.items.wording import has_many_items
from kuji.errors import build_unknown_name_error
from kuji.plots.numbers import count_decimals, format_with_interval
lazy from kuji.analysis.report.result import Report
lazy from kuji.plots import report as figures
lazy from kuji.plots.page import Section, render_notebook_html, render_page, render_png

_RATE_BOUND_NAMES = {"low": "rate_low", "high": "rate_high"}
MAX_SUMMARY_ROWS = 10  # of each table in a summary, so that it fits one screen
_MAX_AUDIENCE_ALARMS = 3


def build_arms_table(report: Report, max_rows: int | None = None) -> pl.DataFrame:
    """With more arms than `max_rows`, keep the leader, the control and the likeliest to be best."""
    arms = report.arms
    if max_rows is not None and len(arms) > max_rows:
        arms = _sort_arms(report).head(max_rows)
    rows = arms.rename(_RATE_BOUND_NAMES).to_dicts()
    rate_format = _choose_rate_format(report)
    are_rewards_integers = all(row["reward"] == round(row["reward"]) for row in rows)
    table = {
        "Arm": [row["arm"] for row in rows],
        "Count": [f"{row['count']:,}" for row in rows],
        "Reward": [f"{row['reward']:,.{0 if are_rewards_integers else 2}f}" for row in rows],
    }
    rate_heading = "Mean" if report.amounts else "Rate"
    if wording.is_adjusted(report):
        table[rate_heading] = ["" if row["rate"] is None else f"{row['rate']:{rate_format}}" for row in rows]
        table["Adjusted"] = [format_with_interval(row, "adjusted", rate_format) for row in rows]
    else:
        table[rate_heading] = [format_with_interval(row, "rate", rate_format) for row in rows]
    table["Chance best"] = [_format_probability_best(row) for row in rows]
    table[_get_lift_heading(report)] = [_format_lift_cell(report, row) for row in rows]
    if report.arms["late_share"].sum():
        table["Late"] = [f"{row['late_share']:.1%}" for row in rows]
    if report.ruled_out or report.retired or report.stopped:
        table["Status"] = ["" if row["status"] == "running" else row["status"] for row in rows]
    return _drop_empty_columns(pl.DataFrame(table).cast(pl.String))


def build_audiences_section(report: Report, max_rows: int | None = None) -> Section:
    """Build a row for each audience. Above `max_rows`, keep those with a winner, then the largest."""
    audiences = list(report.audiences.items())
    if max_rows is not None and len(audiences) > max_rows:
        audiences.sort(key=lambda item: (item[1].winner is None, -item[1].arms["count"].sum()))
    columns = [
        "Audience",
        "Best arm",
        "Verdict",
        "Chance best",
        "Mean" if report.amounts else "Rate",
        "Shown most",
    ]
    rows = [
        [name, *_format_leader_cells(audience, _choose_rate_format(report)), _format_modal_arm(audience)]
        for name, audience in audiences[:max_rows]
    ]
    caption = "An arm that only leads may still be overtaken, above all if its chance of being best is small."
    table = _drop_empty_columns(pl.DataFrame(rows, columns, orient="row"))
    return Section("Best arm for each audience", caption, table, ["Best arm", "Verdict", "Shown most"])


def build_metrics_section(report: Report) -> Section:
    """Build a row for each further metric: its best arm, and how the objective's leader does on it."""
    rows = []
    for name, metric in report.metrics.items():
        cells = ["", ""]
        for row in (
            metric.arms.filter(pl.col("arm").eq_missing(report.leader)).rename(_RATE_BOUND_NAMES).to_dicts()
        ):
            cells = [
                _format_rate_cell(metric, row, _choose_rate_format(metric)),
                _format_lift_cell(metric, row),
            ]
        goal = "lower" if metric.minimize else "higher"
        rows.append([name, goal, metric.leader or "", _get_verdict_label(metric), *cells])
    columns = [
        "Metric",
        "Better",
        "Best arm",
        "Verdict",
        f"Mean of {report.leader}",
        f"Its {_get_lift_heading(report).lower()}",
    ]
    table = _drop_empty_columns(pl.DataFrame(rows, columns, orient="row"))
    return Section("Other metrics", table=table, text_columns=["Better", "Best arm", "Verdict"])


def build_item_sections(report: Report, max_rows: int | None = None) -> list[Section]:
    """Build the tables of slots and attributes. Above `max_rows`, keep the most significant lifts."""
    sections = []
    if report.slots is not None:
        rows = report.slots.head(max_rows or len(report.slots)).to_dicts()
        table = {
            "Slot": [str(row["slot"]) for row in rows],
            **_format_outcome_columns(report, rows),
            "Seen": [
                format_with_interval(row, "visibility", ".0%") if index else "100%"
                for index, row in enumerate(rows)
            ],
        }
        text = "Seen is what an item earns in a slot, relative to the first. Its interval is for one look."
        omission = format_omission(len(report.slots), "slots") if max_rows else ""
        sections.append(Section("Slots", f"{text} {omission}".strip(), pl.DataFrame(table)))
    if report.attributes is not None:
        attributes = report.attributes
        if max_rows is not None:
            clarity = pl.max_horizontal(pl.col("lift_low"), -pl.col("lift_high")).fill_null(-math.inf)
            attributes = attributes.filter(clarity.rank("ordinal", descending=True) <= max_rows)
        rows = attributes.to_dicts()
        table = {
            "Attribute": [f"{row['attribute']}: {row['value']}" for row in rows],
            **_format_outcome_columns(report, rows),
            "Lift over average": [format_with_interval(row, "lift", "+z.1%") for row in rows],
        }
        baseline = "candidate" if rows[0]["weighted"] else "item that was shown, to whoever got it"
        text = (
            f"A value's lift is over the average {baseline}. Other attributes are not held fixed. The "
            "intervals hold together, for one look."
        )
        omission = format_omission(len(report.attributes), "values") if max_rows else ""
        sections.append(Section("Attributes", f"{text} {omission}".strip(), pl.DataFrame(table)))
    return sections


def _format_outcome_columns(report: Report, rows: list[dict[str, Any]]) -> dict[str, list[str]]:
    rate_format = _choose_format(max(abs(row["rate"]) for row in rows), amounts=report.amounts)
    return {
        "Count": [f"{row['count']:,}" for row in rows],
        "Mean" if report.amounts else "Rate": [f"{row['rate']:{rate_format}}" for row in rows],
    }


def format_arm_omission(report: Report) -> str:
    if has_many_items(report):
        return f"The {MAX_SUMMARY_ROWS} leaders of {report.item_count:,} items are shown."
    return format_omission(len(report.arms), "arms")


def list_detail_reports(report: Report) -> list[tuple[str, Report]]:
    """Return the reports of the metrics and the audiences, each with a heading."""
    metrics = [(f"Metric {name}", metric) for name, metric in report.metrics.items()]
    return metrics + [(f"Audience {name}", audience) for name, audience in report.audiences.items()]


def format_omission(row_count: int, noun: str) -> str:
    """Return a sentence if a table of `MAX_SUMMARY_ROWS` omits rows, or else an empty string."""
    return f"{MAX_SUMMARY_ROWS} of {row_count} {noun} are shown." if row_count > MAX_SUMMARY_ROWS else ""


def build_notes_section(report: Report) -> Section:
    return Section("How to read this", [*wording.format_notes(report), *filter(None, [report.reading])])


def draw_figure(
    report: Report, name: str, *, titled: bool = True, narrow: bool = False, max_arms: int = 30
) -> Figure:
    """`narrow` is for a phone. Rates are drawn for the `max_arms` arms that are likeliest to be best."""
    if name not in list_figure_names(report):
        raise build_unknown_name_error("figure", name, list_figure_names(report))
    title = wording.format_headline(report) if titled else None
    if name == "traffic":
        return figures.plot_traffic_shares(report.periods, title=title, narrow=narrow)
    adjusted = wording.is_adjusted(report) and report.arms["adjusted"].count() > 0
    return figures.plot_arm_rates(
        report.arms if report.item_count is None else _sort_arms(report),
        title=title,
        amounts=report.amounts,
        adjusted=adjusted,
        leader=report.leader,
        minimize=report.minimize,
        confidence=wording.format_confidence(report),
        is_final=report.final,
        caveat=wording.UNADJUSTED_NOTE if report.unsupported and not adjusted else "",
        narrow=narrow,
        max_arms=max_arms,
        arm_count=report.item_count,
    )


def render_report_page(report: Report, title: str) -> str:
    """Render the summary, followed by every table in collapsed sections."""
    sections = _build_summary_sections(report)
    if "traffic" in list_figure_names(report):
        sections.insert(-1, _add_figure(Section(figures.TRAFFIC_HEADING), report, "traffic"))
    details = []
    if len(report.arms) > MAX_SUMMARY_ROWS:
        heading = f"The {len(report.arms)} leaders" if has_many_items(report) else "All arms"
        details.append(Section(heading, table=build_arms_table(report)))
    details += [
        replace(section, heading=f"All {section.heading.lower()}")
        for section in build_item_sections(report)
        if section.table is not None and len(section.table) > MAX_SUMMARY_ROWS
    ]
    if len(report.audiences) > MAX_SUMMARY_ROWS:
        details.append(replace(build_audiences_section(report), heading="All audiences"))
    details += [
        Section(heading, [detail.verdict, detail.alarm or ""], build_arms_table(detail))
        for heading, detail in list_detail_reports(report)
    ]
    sections += [replace(section, is_collapsed=True) for section in details]
    return render_page(title, report.verdict, sections)


def render_notebook_output(report: Report) -> str:
    *sections, notes = _build_summary_sections(report)
    explanation = " ".join(wording.format_explanation(report))
    return render_notebook_html(
        wording.format_headline(report), explanation, [*sections, replace(notes, is_collapsed=True)]
    )


def _build_summary_sections(report: Report) -> list[Section]:
    """Return the sections that a page and a notebook share. The last has the notes."""
    alarms = [report.alarm] if report.alarm else list_audience_alarms(report)
    sections = [Section("Alarm", alarms)] if alarms else []
    if report.audiences:
        section = build_audiences_section(report, MAX_SUMMARY_ROWS)
        sections.append(
            replace(section, text=format_omission(len(report.audiences), "audiences") or section.text)
        )
    arms_table = build_arms_table(report, MAX_SUMMARY_ROWS)
    heading = "Arms, for everyone" if report.audiences else "Arms"
    if has_many_items(report):
        heading = "Leaders"
    if len(report.arms):
        section = Section(heading, format_arm_omission(report), arms_table, alt="Rates")
        sections.append(section if report.obstacle == "empty" else _add_figure(section, report, "rates"))
    sections += build_item_sections(report, MAX_SUMMARY_ROWS)
    if report.metrics:
        sections.append(build_metrics_section(report))
    return [*sections, build_notes_section(report)]


def _add_figure(section: Section, report: Report, name: str) -> Section:
    image, narrow_image = (
        render_png(draw_figure(report, name, titled=False, narrow=narrow, max_arms=MAX_SUMMARY_ROWS))
        for narrow in (False, True)
    )
    return replace(section, image=image, narrow_image=narrow_image)


def list_audience_alarms(report: Report) -> list[str]:
    alarms = [f"{name}: {audience.alarm}" for name, audience in report.audiences.items() if audience.alarm]
    return alarms[:_MAX_AUDIENCE_ALARMS]


def list_figure_names(report: Report) -> list[str]:
    return ["rates", "traffic"] if report.periods["period"].n_unique() > 1 else ["rates"]


def _choose_rate_format(report: Report) -> str:
    column = "adjusted" if has_many_items(report) and report.arms["adjusted"].count() else "rate"
    max_rate = max((abs(rate or 0) for rate in report.arms[column]), default=0)
    return _choose_format(max_rate, amounts=report.amounts)


def _choose_format(max_rate: float, *, amounts: bool) -> str:
    if amounts:
        return f",.{count_decimals(max_rate, 3)}f"
    return f".{count_decimals(100 * max_rate, 3)}%"


def _format_leader_cells(report: Report, rate_format: str) -> list[str]:
    verdict = _get_verdict_label(report)
    if report.leader is None:
        return ["", verdict, "", ""]
    row = report.arms.filter(arm=report.leader).rename(_RATE_BOUND_NAMES).row(0, named=True)
    return [
        report.leader,
        verdict,
        _format_probability_best(row),
        _format_rate_cell(report, row, rate_format),
    ]


def _format_rate_cell(report: Report, row: dict[str, Any], rate_format: str) -> str:
    return format_with_interval(row, "adjusted" if wording.is_adjusted(report) else "rate", rate_format)


def _get_lift_heading(report: Report) -> str:
    return "Lift over even" if report.control is None else "Lift over control"


def _format_lift_cell(report: Report, row: dict[str, Any]) -> str:
    return "control" if row["arm"] == report.control else format_with_interval(row, "lift", "+z.1%")


def _sort_arms(report: Report) -> pl.DataFrame:
    arm = pl.col("arm")
    keys = [arm.eq_missing(report.leader), arm.eq_missing(report.control), pl.col("probability_best")]
    if report.item_count is not None:
        keys.append(pl.col("adjusted") * (-1 if report.minimize else 1))
    keys.append(pl.col("count"))
    return report.arms.sort(keys, descending=True, nulls_last=True, maintain_order=True)


def _drop_empty_columns(table: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column for column in table if (column != "").any()])


def _get_verdict_label(report: Report) -> str:
    if report.winner:
        return "winner"
    if report.alarm:
        return "alarm"
    return "none" if report.obstacle or report.leader is None else "leads"


def _format_modal_arm(report: Report) -> str:
    counts = report.arms["count"]
    arm, count = report.arms.select("arm", "count").row(counts.arg_max() or 0)
    return f"{arm} ({count / counts.sum():.0%})" if count else ""


def _format_probability_best(row: dict[str, Any]) -> str:
    probability = row["probability_best"]
    return "" if probability is None else wording.format_probability(probability)
