"""Analyses that the dashboard requests on demand. They run in the render worker."""

from collections.abc import Mapping
from typing import Any

lazy import polars as pl

from kuji.experiments.experiment import Experiment
from kuji.service.routes.uploads import save_upload
lazy from kuji.analysis.planning import output as plan_output
lazy from kuji.analysis.planning import plan_traffic
lazy from kuji.analysis.report import Report
lazy from kuji.analysis.targeting import learn_targeting
lazy from kuji.analysis.targeting import output as targeting_output
lazy from kuji.plots.page import Section, render_sections
lazy from kuji.tables import read_table


def render_plan(arguments: Mapping[str, Any]) -> str:
    """Return an HTML fragment for `plan_traffic(**arguments)`."""
    plan = plan_traffic(**arguments)
    summary = Section(plan_output.format_headline(plan), plan_output.format_explanation(plan))
    return render_sections([summary, *plan_output.build_sections(plan)])


def render_targeting(db: str | None, name: str, fields: list[str] | None, max_depth: int) -> str:
    """Return an HTML fragment with the rules that the log of the experiment `name` supports."""
    with Experiment.open(name, db) as experiment:
        targeting = learn_targeting(experiment, context=fields, max_depth=max_depth)
    headline = targeting_output.format_headline(targeting)
    summary = Section(headline, targeting_output.format_explanation(targeting))
    return render_sections([summary, *targeting_output.build_sections(targeting)])


def render_report_page(report: Report, title: str) -> str:
    return report.html(title)


def read_uploaded_rows(content: bytes, file_name: str) -> list[dict[str, Any]]:
    """Return a file's rows as JSON data, for the `history` of a new experiment."""
    with save_upload(content, file_name) as path:
        table = read_table(path)
        return pl.DataFrame([table.text(name).alias(name) for name in table.columns]).to_dicts()
