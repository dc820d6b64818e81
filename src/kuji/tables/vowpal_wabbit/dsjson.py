"""The DSJSON format of Vowpal Wabbit and Azure Personalizer: one event on each line."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
from msgspec import Raw, Struct, field

from kuji.errors import KujiError
from kuji.tables.table import Table
from kuji.tables.vowpal_wabbit.events import ActionKey, Event, EventError, LogBuilder, iter_lines
from kuji.tables.vowpal_wabbit.features import Feature

_SIGNATURE = re.compile(rb'"(?:_label_cost|_label_ca|_multi)"\s*:')
_MAX_VECTOR_LENGTH = 32


class _Outcome(Struct):
    """One slot. Its actions count from 0, and the chosen one is first."""

    cost: float | None = field(name="_label_cost", default=None)
    actions: list[int] | int = field(name="_a", default_factory=list)
    probabilities: list[float] | float = field(name="_p", default_factory=list)


class _Line(Struct):
    cost: float | None = field(name="_label_cost", default=None)
    probability: float | None = field(name="_label_probability", default=None)
    action_number: int | None = field(name="_label_Action", default=None)  # from 1
    action_index: int | None = field(name="_labelIndex", default=None)  # from 0
    action_numbers: list[int] | None = field(name="a", default=None)  # from 1, in the order of `p`
    probabilities: list[float] | None = field(name="p", default=None)
    context: dict[str, Raw] | None = field(name="c", default=None)
    outcomes: list[_Outcome] | None = field(name="_outcomes", default=None)
    time: str | None = field(name="Timestamp", default=None)
    drop_probability: float = field(name="pdrop", default=0.0)
    is_skipped: bool = field(name="_skipLearn", default=False)
    dangling_reward: Any = field(name="RewardValue", default=None)
    continuous_label: Any = field(name="_label_ca", default=None)
    label_object: Any = field(name="_label", default=None)


class _Action(Struct):
    tag: str | int | None = field(name="_tag", default=None)
    slate_slot: int | None = field(name="_slot_id", default=None)


_LINE_DECODER = msgspec.json.Decoder(_Line)
_ACTIONS_DECODER = msgspec.json.Decoder(list[_Action])
_RAW_LIST_DECODER = msgspec.json.Decoder(list[Raw])


def is_dsjson(head: bytes) -> bool:
    return head.startswith((b"{", b"[")) and _SIGNATURE.search(head) is not None


def read_dsjson(content: BinaryIO, source: str) -> Table:
    """Return a row for each labelled event, or each of its slots. Raises `KujiError` if one is invalid."""
    builder = LogBuilder(source, "Vowpal Wabbit's DSJSON", _parse_action_features)
    for line_number, line in iter_lines(content, source):
        try:
            for event in _parse_line(line.strip(), builder.skipped_counts):
                builder.add_event(event, line_number)
        except (EventError, msgspec.ValidationError) as error:
            raise KujiError(f"{source}, line {line_number}: {error}") from None
        except msgspec.DecodeError, RecursionError:
            raise KujiError(f"{source}, line {line_number}: not one valid JSON object") from None
    return builder.build_table()


def _parse_line(text: bytes, skipped_counts: Counter[str]) -> Iterator[Event]:
    if not text.startswith(b"{"):  # Vowpal Wabbit ignores these too
        skipped_counts.update(["lines that are not objects"] if text else [])
        return
    line = _LINE_DECODER.decode(text)
    if line.continuous_label is not None:
        raise EventError("continuous actions (`_label_ca`) are not supported")
    if line.label_object is not None:
        raise EventError(
            "`_label` is not supported: write `_label_cost`, `_label_probability` and `_labelIndex`"
        )
    if line.is_skipped:
        skipped_counts["events with `_skipLearn`"] += 1
    elif line.cost is None and not line.outcomes:
        skipped_counts["events without a cost" if line.dangling_reward is None else "dangling rewards"] += 1
    elif line.context is None:
        raise EventError("the event has no context `c`: Vowpal Wabbit's plain --json format is not supported")
    else:
        yield from _parse_events(line, line.context, skipped_counts)


def _parse_events(line: _Line, context: dict[str, Raw], skipped_counts: Counter[str]) -> Iterator[Event]:
    raw_actions, actions = [], []
    if "_multi" in context:
        raw_actions, actions = (
            _RAW_LIST_DECODER.decode(context["_multi"]),
            _ACTIONS_DECODER.decode(context["_multi"]),
        )
    if actions and actions[0].slate_slot is not None:
        raise EventError("slates (`_slot_id`) are not supported, since their slots share one cost")
    keys: list[ActionKey] = [
        bytes(raw) if action.tag in (None, "") else str(action.tag)
        for action, raw in zip(actions, raw_actions, strict=True)
    ]
    shared = {name: msgspec.json.decode(raw) for name, raw in context.items() if name != "_multi"}
    shared_features = list(_flatten_features(shared, "", "", skipped_counts))
    for event in _parse_slots(line, keys, skipped_counts) if line.outcomes else [_parse_decision(line, keys)]:
        event.shared_features, event.time, event.drop_probability = (
            shared_features,
            line.time,
            line.drop_probability,
        )
        if 0 <= event.chosen_index < len(raw_actions):
            action = msgspec.json.decode(raw_actions[event.chosen_index])
            event.action_features = _flatten_features(action, "", "", skipped_counts)
        yield event


def _parse_decision(line: _Line, keys: list[ActionKey]) -> Event:
    """As in Vowpal Wabbit, `_labelIndex` and `_label_probability` take precedence over `a` and `p`."""
    assert line.cost is not None
    indices = [number - 1 for number in line.action_numbers or range(1, len(keys) + 1)]
    if line.action_index is not None and keys:
        chosen_index = line.action_index
    elif line.action_number is not None:
        chosen_index = line.action_number - 1
    elif line.action_numbers:
        chosen_index = indices[0]
    else:
        raise EventError("the event has a cost, but no `_labelIndex`, `_label_Action` or `a`")
    probabilities, probability = line.probabilities if line.action_numbers else None, line.probability
    if probability is None:
        probability = dict(zip(indices, probabilities or (), strict=False)).get(chosen_index)
    if probability is None:
        raise EventError("the event has a cost, but no `_label_probability`")
    if not keys:  # without `_multi`, the actions are only numbers
        numbers = indices or [chosen_index]
        keys = [str(number + 1) for number in numbers]
        chosen_index = numbers.index(chosen_index) if chosen_index in numbers else -1
        indices = list(range(len(indices)))
    return Event(
        actions=keys,
        chosen_index=chosen_index,
        cost=line.cost,
        probability=probability,
        eligible_indices=indices or None,
        probabilities=probabilities,
    )


def _parse_slots(line: _Line, keys: list[ActionKey], skipped_counts: Counter[str]) -> Iterator[Event]:
    for slot, outcome in enumerate(line.outcomes or (), 1):
        if outcome.cost is None:
            skipped_counts["slots without a cost"] += 1
            continue
        indices = outcome.actions if isinstance(outcome.actions, list) else [outcome.actions]
        probabilities = (
            outcome.probabilities if isinstance(outcome.probabilities, list) else [outcome.probabilities]
        )
        if not indices or len(indices) != len(probabilities):
            raise EventError(f"slot {slot} of `_outcomes` needs `_a` and `_p` of one length")
        # A lone action with a probability below 1 had rivals that the slot does not list.
        is_listed = len(indices) > 1 or probabilities[0] == 1
        yield Event(
            actions=keys,
            chosen_index=indices[0],
            cost=outcome.cost,
            probability=probabilities[0],
            eligible_indices=indices if is_listed else range(len(keys)),
            probabilities=probabilities if is_listed else None,
            slot=slot,
        )


def _parse_action_features(text: bytes) -> Iterator[Feature]:
    return _flatten_features(msgspec.json.decode(text), "", "", Counter())


def _flatten_features(
    value: Any, namespace: str, name: str, skipped_counts: Counter[str]
) -> Iterator[Feature]:
    """An object is a namespace, as is an array of objects. A key that starts with `_` is metadata."""
    if isinstance(value, dict):
        for key, member in value.items():
            if key == "_text" and isinstance(member, str):
                yield from (Feature(name, word, 1.0) for word in member.split())
            elif not key.startswith("_"):
                yield from _flatten_features(member, name, key, skipped_counts)
    elif isinstance(value, list):
        if len(value) > _MAX_VECTOR_LENGTH and isinstance(value[0], int | float):
            skipped_counts[f"vectors of more than {_MAX_VECTOR_LENGTH} numbers"] += 1
            return
        for index, element in enumerate(value):
            element_name = f"{name}[{index}]" if isinstance(element, int | float) else name
            yield from _flatten_features(element, namespace, element_name, skipped_counts)
    elif isinstance(value, int) and abs(value) > 2**53:  # an id
        yield Feature(namespace, name, str(value))
    elif value is not None:
        yield Feature(namespace, name, value if isinstance(value, str) else float(value))
