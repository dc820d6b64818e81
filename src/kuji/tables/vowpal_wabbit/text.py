"""Vowpal Wabbit's text format: `--cb`, with an event on each line, and `--cb_adf`, with a line an action."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import BinaryIO, NamedTuple

from kuji.errors import KujiError
from kuji.tables.content import read_head
from kuji.tables.table import Table
from kuji.tables.vowpal_wabbit.events import ActionKey, Event, EventError, LogBuilder, iter_lines
from kuji.tables.vowpal_wabbit.features import Feature

_SAMPLE_LINES = 2_000
_NUMBER = rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LABEL = re.compile(rb"[^\s:]+:" + _NUMBER + rb"(?::" + _NUMBER + rb")?")
_UNSUPPORTED_FORMATS = {
    b"ccb": "the text format of --ccb_explore_adf is not supported: give the log as DSJSON",
    b"slates": "slates are not supported, since their slots share one cost",
    b"ca": "continuous actions are not supported",
}


class _Line(NamedTuple):
    number: int
    tokens: list[bytes]  # of the label
    tag: bytes
    features: bytes  # after the first bar

    @property
    def is_shared(self) -> bool:
        return self.tokens[:1] == [b"shared"] or (not self.tokens and self.tag == b"shared")

    @property
    def labels(self) -> list[bytes]:
        return [token for token in self.tokens if b":" in token]

    @property
    def has_label_as_tag(self) -> bool:
        return _LABEL.fullmatch(self.tag) is not None

    @property
    def unsupported_problem(self) -> str | None:
        return _UNSUPPORTED_FORMATS.get(self.tokens[0]) if len(self.tokens) > 1 else None


def is_text_log(head: bytes) -> bool:
    """Whether the first line is an example, and some line has a label. A table's header is no example."""
    if b"|" not in (first_text := head.partition(b"\n")[0]):
        return False
    first_line = _split_line(1, first_text)
    if first_line.unsupported_problem:
        return first_line.tokens[1] == b"shared" or bool(first_line.labels)
    is_example = first_line.is_shared or all(
        _LABEL.fullmatch(token) or token.isdigit() for token in first_line.tokens
    )
    lines = (line for group in _sample_groups(head) for line in group)
    if first_line.tag and not first_line.tokens:  # as in the header `time|arm`, so it needs blank lines too
        is_example = len(_sample_groups(head)) > 1 or first_line.is_shared
    return is_example and any(_LABEL.fullmatch(label) for line in lines for label in line.labels)


def read_text_log(content: BinaryIO, source: str) -> Table:
    """Return a row for each labelled event. Raises `KujiError` for an invalid one."""
    is_multiline = _is_multiline(_sample_groups(read_head(content).removeprefix(b"\xef\xbb\xbf")))
    builder = LogBuilder(source, f"Vowpal Wabbit's --cb{'_adf' * is_multiline} text", _parse_features)
    numbered_lines = iter_lines(content, source)
    if is_multiline:
        groups = _iter_groups(numbered_lines)
    else:
        groups = ([_split_line(number, text)] for number, text in numbered_lines if text.strip())
    for lines in groups:
        try:
            if problem := lines[0].unsupported_problem:
                raise EventError(problem)
            if event := _parse_multiline_event(lines) if is_multiline else _parse_event(lines[0]):
                builder.add_event(event, lines[0].number)
            else:
                builder.skipped_counts["events without a cost"] += 1
        except EventError as error:
            raise KujiError(f"{source}, line {lines[0].number}: {error}") from None
    return builder.build_table()


def _split_line(number: int, text: bytes) -> _Line:
    """The tag is the last token before the bar, if it touches the bar or starts with an apostrophe."""
    label, bar, features = text.partition(b"|")
    tokens = label.split()
    has_tag = tokens and ((bar and not label[-1:].isspace()) or tokens[-1].startswith(b"'"))
    return _Line(number, tokens, tokens.pop().removeprefix(b"'") if has_tag else b"", features)


def _iter_groups(numbered_lines: Iterable[tuple[int, bytes]]) -> Iterator[list[_Line]]:
    """Yield the runs of lines between blank ones."""
    for is_filled, lines in groupby(numbered_lines, lambda line: bool(line[1].strip())):
        if is_filled:
            yield [_split_line(*line) for line in lines]


def _sample_groups(head: bytes) -> list[list[_Line]]:
    return list(_iter_groups(enumerate(head.split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES], 1)))


def _is_multiline(groups: list[list[_Line]]) -> bool:
    """Whether a line is shared, or most runs of lines are several actions with at most one label."""
    if any(line.is_shared for lines in groups for line in lines):
        return True
    event_count = sum(
        len(lines) > 1 and sum(bool(line.labels) or line.has_label_as_tag for line in lines) <= 1
        for lines in groups
    )
    return 2 * event_count > len(groups)


def _parse_event(line: _Line) -> Event | None:
    """Actions without a cost beside the label are the other eligible ones."""
    if line.is_shared:
        raise EventError("a `shared` line follows examples that are not in the multi-line format")
    if (label := _find_label([line])) is None:
        return None
    actions = [token.partition(b":")[0].decode() for token in line.tokens]
    if "0" in actions:
        raise EventError("actions count from 1; in the multi-line format, a blank line ends each event")
    cost, probability = _parse_label(label[1])
    return Event(
        actions=actions,
        chosen_index=line.tokens.index(label[1]),
        cost=cost,
        probability=probability,
        shared_features=_parse_features(line.features),
        eligible_indices=range(len(actions)) if len(actions) > 1 else None,
    )


def _parse_multiline_event(lines: list[_Line]) -> Event | None:
    """The labelled line is the chosen action, whatever number its label has."""
    shared_features, actions = (lines[0].features, lines[1:]) if lines[0].is_shared else (b"", lines)
    for line in actions:
        if line.is_shared:
            raise EventError(f"line {line.number} is `shared`, so a blank line must precede it")
    if (label := _find_label(actions)) is None:
        return None
    keys: list[ActionKey] = [
        line.tag.decode() or b" ".join(_normalize_features(line.features)) for line in actions
    ]
    chosen_index, (cost, probability) = label[0], _parse_label(label[1])
    return Event(
        actions=keys,
        chosen_index=chosen_index,
        cost=cost,
        probability=probability,
        shared_features=_parse_features(shared_features),
        action_features=_parse_features(actions[chosen_index].features),
        eligible_indices=range(len(actions)),
    )


def _normalize_features(text: bytes) -> list[bytes]:
    """Return the tokens, with an empty first one for the default namespace."""
    return [b""] * text[:1].isspace() + text.split()


def _find_label(lines: list[_Line]) -> tuple[int, bytes] | None:
    """Return the index of the labelled line, and its label."""
    labels = [(index, label) for index, line in enumerate(lines) if line.tokens for label in line.labels]
    if len(labels) > 1:
        raise EventError(f"the event has {len(labels)} labels, and a bandit's log has one")
    if not labels and any(line.has_label_as_tag for line in lines):
        raise EventError("a label touches the `|`, which makes it a tag: put a space between them")
    return labels[0] if labels else None


def _parse_label(label: bytes) -> tuple[float, float]:
    """Return the cost and the probability."""
    try:
        cost, probability = map(float, label.split(b":")[1:])
    except ValueError:
        raise EventError(f"the label {label.decode()!r} is not action:cost:probability") from None
    return cost, probability


def _parse_features(text: bytes) -> Iterator[Feature]:
    """`name=value` is a category, `name:value` a number, and any other name the number 1."""
    for section in text.decode().split("|"):
        tokens = section.split()
        namespace, _, scale = (tokens.pop(0) if tokens and not section[0].isspace() else "").partition(":")
        for token in tokens:
            name, _, value = token.partition(":")
            if "=" in name and not _is_number(value):
                yield Feature(namespace, *token.split("=", 1))
            elif value and not _is_number(value):
                yield Feature(namespace, name, value)
            else:
                yield Feature(namespace, name, float(value or 1) * (float(scale) if _is_number(scale) else 1))


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
