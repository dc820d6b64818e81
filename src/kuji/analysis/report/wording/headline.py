"""A report's verdict in one sentence."""

from collections.abc import Sequence

from kuji.analysis.report.audiences import find_shared_values
from kuji.analysis.report.wording.phrases import (
    MAX_LISTED_DETAILS,
    format_names,
)
lazy from kuji.analysis.report.result import Report


def format_headline(report: Report) -> str:
    """Return the answer in one sentence. It names the audiences' winners, apart from the overall one."""
    audiences_by_winner = group_audiences_by_winner(report)
    if not audiences_by_winner:
        return format_overall_headline(report)
    winners = [f"{arm} for {_describe_audiences(names)}" for arm, names in audiences_by_winner.items()]
    listing = format_names(winners, MAX_LISTED_DETAILS, separator="; ")
    if report.winner is not None:
        return f"{report.winner} is the winner overall, but not in every audience: {listing}."
    decided_count = sum(map(len, audiences_by_winner.values()))
    if decided_count == len(report.audiences):
        return f"Each audience has a winner: {listing}."
    verb = "has" if decided_count == 1 else "have"
    return f"{decided_count} of {len(report.audiences)} audiences {verb} a winner: {listing}."


def format_overall_headline(report: Report) -> str:
    if report.winner is not None:
        return f"{report.winner} is the winner."
    if report.obstacle:
        return "No verdict."
    return "No winner." if report.final else "No winner yet."


def _describe_audiences(names: Sequence[str]) -> str:
    """Name one audience, or several by the values that they share."""
    if len(names) == 1:
        return names[0]
    if shared_values := find_shared_values(names):
        return f"{len(names)} audiences with {', '.join(shared_values)}"
    return f"{names[0]} and {len(names) - 1} more"


def group_audiences_by_winner(report: Report) -> dict[str, list[str]]:
    """Return the audiences of each arm that wins some, apart from the overall winner, largest first."""
    groups: dict[str, list[str]] = {}
    if report.mismatches:  # the alarm comes first, and too few outcomes may hide it in an audience
        return groups
    for name, audience in sorted(report.audiences.items(), key=lambda item: -item[1].arms["count"].sum()):
        if audience.winner is not None and audience.winner != report.winner:
            groups.setdefault(audience.winner, []).append(name)
    return groups
