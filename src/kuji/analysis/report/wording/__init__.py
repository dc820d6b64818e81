"""The text of a report: its headline, explanation, alarm and notes."""

from kuji.analysis.report.wording.explanation import format_explanation
from kuji.analysis.report.wording.headline import format_headline
from kuji.analysis.report.wording.notes import UNADJUSTED_NOTE, format_alarm, format_notes, is_adjusted
from kuji.analysis.report.wording.phrases import format_confidence, format_probability

__all__ = [
    "UNADJUSTED_NOTE",
    "format_alarm",
    "format_confidence",
    "format_explanation",
    "format_headline",
    "format_notes",
    "format_probability",
    "is_adjusted",
]
