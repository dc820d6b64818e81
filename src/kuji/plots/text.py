"""Measures, wraps and truncates text. Widths are in inches, and font sizes in points."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

_CHARACTER_WIDTH_EMS = 0.6  # slightly above the average of DejaVu Sans, so that widths are overestimated
_POINTS_PER_INCH = 72
_MAX_CONTEXT_LENGTH = 8  # the characters before a difference that a label may keep, to start at a word


def estimate_width(text: str, font_size: float) -> float:
    """Return the approximate width of the longest line."""
    character_count = max(sum(map(_get_relative_width, line)) for line in text.split("\n"))
    return character_count * font_size * _CHARACTER_WIDTH_EMS / _POINTS_PER_INCH


def _get_relative_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 2
    return 1.7 if character in "MW@" else 1


def split_at_break_points(text: str) -> list[str]:
    """Split where a line may break: after a space, colon, slash or comma, but not inside 10,000."""
    return re.split(r"(?<=[ :/])|(?<=,)(?!\d)", text)


def wrap_text(text: str, max_width: float, font_size: float) -> str:
    """Insert line breaks at break points, or between the characters of a segment over `max_width`."""
    lines = [""]
    for segment in split_at_break_points(" ".join(text.split())):
        tokens = [segment] if estimate_width(segment, font_size) <= max_width else list(segment)
        for token in tokens:
            if lines[-1] and estimate_width(lines[-1] + token.rstrip(), font_size) > max_width:
                lines.append("")
            lines[-1] += token
    return "\n".join(line.strip() for line in lines)


def truncate_middle(text: str, max_width: float, font_size: float) -> str:
    """Return one line within `max_width`. Both ends remain, since similar names tend to differ at one."""
    line = " ".join(text.split())
    end_length = len(line) // 2
    while end_length > 1 and estimate_width(line, font_size) > max_width:
        end_length -= 1
        line = f"{line[:end_length]}…{line[-end_length:]}"
    return line


def truncate_labels(names: Iterable[str], max_width: float, font_size: float) -> list[str]:
    """Return distinct labels within `max_width`. Those that would be equal show where their names differ."""
    lines = [" ".join(name.split()) for name in names]
    labels = [truncate_middle(line, max_width, font_size) for line in lines]
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_label[label].append(index)
    for indices in indices_by_label.values():
        if len(distinct_lines := {lines[index] for index in indices}) > 1:
            for index in indices:
                line = lines[index]
                prefix_length = max(_count_shared_prefix(line, other) for other in distinct_lines - {line})
                labels[index] = _truncate_around(line, prefix_length, max_width, font_size)
    label_counts = Counter(labels)
    return [
        label if label_counts[label] == 1 else truncate_middle(f"{label} ({number})", max_width, font_size)
        for number, label in enumerate(labels, start=1)
    ]


def _count_shared_prefix(line: str, other: str) -> int:
    differences = (index for index, pair in enumerate(zip(line, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(line), len(other)))


def _truncate_around(line: str, index: int, max_width: float, font_size: float) -> str:
    """Keep the start of `line`, and as much as fits from the word at `index` on."""
    min_start = max(index - _MAX_CONTEXT_LENGTH, 0)
    start = line.rfind(" ", min_start, index) + 1 or max(index - 2, 0)
    head = line[:start]
    while head and estimate_width(head, font_size) > max_width / 4:
        head = head[:-1]
    label = line if len(head) == start else f"{head.rstrip()}…{line[start:]}"
    while len(label) > 2 and estimate_width(label, font_size) > max_width:
        label = label[:-2] + "…"
    return label
