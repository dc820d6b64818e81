"""Sequential tests of which arm is best. `summarize` aggregates rows, and `judge` builds the `Report`."""

from kuji.analysis.report.api import report, report_log
from kuji.analysis.report.holdout import HoldoutLift
from kuji.analysis.report.result import Report
from kuji.analysis.report.summary import Summary, summarize, summarize_shares
from kuji.analysis.report.verdict import judge

__all__ = [
    "HoldoutLift",
    "Report",
    "Summary",
    "judge",
    "report",
    "report_log",
    "summarize",
    "summarize_shares",
]
