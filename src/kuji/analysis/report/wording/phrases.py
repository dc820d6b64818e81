"""The phrases that several parts of a report's text share."""

from collections.abc import Sequence

from kuji.plots.numbers import count_decimals
lazy from kuji.analysis.report.result import Report

TALLY_PHRASES = {
    "pending": ("decision is pending", "decisions are pending"),
    "cancelled": ("decision was cancelled", "decisions were cancelled"),
    "late": ("reward came late", "rewards came late"),
    "duplicate": ("reward was a duplicate", "rewards were duplicates"),
    "unknown": ("reward matched no decision", "rewards matched no decision"),
}
_MAX_LISTED_NAMES = 8
MAX_LISTED_DETAILS = 3


def has_one_live_arm(report: Report) -> bool:
    return len(report.arms) - len(report.retired) - len(report.stopped) == 1


def get_measure_noun(report: Report) -> str:
    return "mean" if report.amounts else "rate"


def format_lift(lift: float, low: float, high: float, baseline: str) -> str:
    return f"{abs(lift):.1%} {'less' if lift < 0 else 'more'} than {baseline} [{low:+z.1%}, {high:+z.1%}]"


def format_tally(report: Report, name: str) -> str:
    count, (singular, plural) = report.tallies[name], TALLY_PHRASES[name]
    return f"{count:,} {singular if count == 1 else plural}"


def format_names(names: Sequence[str], limit: int = _MAX_LISTED_NAMES, separator: str = ", ") -> str:
    suffix = f"{separator.strip(', ')} and {len(names) - limit} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + suffix


def format_confidence(report: Report) -> str:
    return f"{100 * (1 - report.alpha):.10g}%"


def format_probability(probability: float) -> str:
    """Format an estimated probability, which is never rounded to 0% or 100%."""
    if not 0.001 <= probability <= 0.999:
        return "<0.1%" if probability < 0.5 else ">99.9%"
    return f"{probability:.1%}"


def format_number(value: float, significant_digits: int) -> str:
    return f"{value:,.{min(count_decimals(value, significant_digits), 6)}f}"
