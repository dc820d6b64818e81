"""`LogBuilder`: collects the labelled events of either format, and builds their table."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import BinaryIO

import msgspec
import numpy as np
import polars as pl

from kuji.errors import KujiError
from kuji.tables import limits
from kuji.tables.content import iter_line_blocks
from kuji.tables.encodings import check_utf8
from kuji.tables.logs import ATTRIBUTE_PREFIX
from kuji.tables.table import Table
from kuji.tables.vowpal_wabbit.features import MAX_FEATURES, Feature, FeatureColumns

type ActionKey = str | bytes
"""An action's tag or, if it has none, the text of its features."""

_SUM_TOLERANCE = 0.02
_PROBABILITY_TOLERANCE = 0.01  # relative, between a label and its distribution
_MIN_REPETITIONS = 2  # on average, for features to identify an action
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class EventError(Exception):
    """An event is invalid. The reader adds its line to the message."""


@dataclass(slots=True, kw_only=True)
class Event:
    """One labelled decision, or one slot of a ranking."""

    actions: Sequence[ActionKey]
    chosen_index: int  # into `actions`
    cost: float
    probability: float
    shared_features: Iterable[Feature] = ()
    action_features: Iterable[Feature] = ()  # of the chosen action
    eligible_indices: Sequence[int] | None = None  # into `actions`; None if the log does not list them
    probabilities: Sequence[float] | None = None  # in the order of `eligible_indices`
    time: str | None = None
    slot: int | None = None
    drop_probability: float = 0.0


def iter_lines(content: BinaryIO, source: str) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its number, without its line ending."""
    check_utf8(content, source)
    for line_count, block in iter_line_blocks(content, source):
        if block:
            lines = block.removeprefix(_BYTE_ORDER_MARK).removesuffix(b"\n").split(b"\n")
            yield from enumerate((line.removesuffix(b"\r") for line in lines), line_count + 1)


class LogBuilder:
    """`parse_features` converts the key of an action without a tag."""

    def __init__(
        self, source: str, format_name: str, parse_features: Callable[[bytes], Iterable[Feature]]
    ) -> None:
        self.skipped_counts = Counter[str]()  # by a noun phrase in the plural
        self._source, self._format_name, self._parse_features = source, format_name, parse_features
        self._action_codes: dict[ActionKey, int] = defaultdict(count().__next__)
        self._context, self._attributes = FeatureColumns(), FeatureColumns(ATTRIBUTE_PREFIX)
        # By entry, which is an eligible action of a row:
        self._codes, self._indices, self._probabilities = array("i"), array("i"), array("d")
        # By row:
        self._offsets, self._chosen_entries, self._line_numbers = array("q", [0]), array("q"), array("q")
        self._rewards, self._propensities, self._drop_probabilities = array("d"), array("d"), array("d")
        self._times: list[str | None] = []
        self._slots: list[int | None] = []
        self._is_listed: list[bool] = []
        self._has_distributions, self._contradiction_count = True, 0

    def add_event(self, event: Event, line_number: int) -> None:
        """Raises `EventError` if the label or the list of actions is invalid."""
        _check_event(event)
        row, indices = len(self._rewards), event.eligible_indices or [event.chosen_index]
        chosen_entry = indices.index(event.chosen_index)
        if event.probabilities is None:
            self._has_distributions = False
        elif not _is_consistent(event.probabilities, chosen_entry, event.probability):
            self._has_distributions, self._contradiction_count = False, self._contradiction_count + 1
        self._chosen_entries.append(len(self._codes) + chosen_entry)
        self._codes.extend(map(self._action_codes.__getitem__, map(event.actions.__getitem__, indices)))
        self._indices.extend(indices)
        self._probabilities.extend(event.probabilities or ())
        self._offsets.append(len(self._codes))
        self._line_numbers.append(line_number)
        self._rewards.append(0.0 - event.cost)
        self._propensities.append(event.probability)
        self._drop_probabilities.append(event.drop_probability)
        self._times.append(event.time)
        self._slots.append(event.slot)
        self._is_listed.append(event.eligible_indices is not None)
        self._context.add_features(row, event.shared_features)
        tag = event.actions[event.chosen_index]
        self._attributes.add_features(row, (each for each in event.action_features if each.value != tag))

    def build_table(self) -> Table:
        """Raises `KujiError` if there is no event, or two actions of an event have one name."""
        row_count, line_numbers = len(self._rewards), self._line_numbers
        skipped = [f"{phrase}: {number:,}" for phrase, number in self.skipped_counts.items()]
        if not row_count:
            details = f" (skipped {', '.join(skipped)})" if skipped else ""
            raise KujiError(f"{self._source} is {self._format_name} without a labelled event{details}")
        limits.check_shape(
            row_count, self._context.column_count + self._attributes.column_count, self._source
        )
        names, entry_codes, naming_notes = self._name_actions()
        columns = [
            *([pl.Series("time", self._times)] if all(self._times) else []),
            *self._context.build_columns(row_count),
            pl.Series("arm", names[entry_codes[self._chosen_entries]].tolist()),
            pl.Series("probability", np.asarray(self._propensities)),
            pl.Series("reward", np.asarray(self._rewards)),
            *self._build_candidate_columns(names, entry_codes),
            *self._attributes.build_columns(row_count),
        ]
        if any(self._slots):
            columns += [
                pl.Series("slot", self._slots, pl.Int64),
                pl.Series("ranking", np.asarray(line_numbers)),
            ]
        if len(set(self._drop_probabilities)) > 1:  # a constant one changes no mean
            columns.append(pl.Series("pdrop", np.asarray(self._drop_probabilities)))
        notes = [f"from {self._format_name}, with minus the cost as the reward", *naming_notes]
        notes += [f"skipped {text}" for text in skipped]
        if self._contradiction_count:
            notes.append(
                "ignored `p`, which contradicts the label or does not sum to 1 "
                f"(rows: {self._contradiction_count:,})"
            )
        if omitted_count := self._context.omitted_count + self._attributes.omitted_count:
            notes.append(f"ignored {omitted_count:,} features beyond the {MAX_FEATURES} most frequent")
        return Table(
            pl.DataFrame(columns),
            self._source,
            lambda row: f"line {line_numbers[row]}",
            notes=tuple(notes),
            has_candidates=True,
        )

    def _name_actions(self) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Return an array of names, each entry's index into it, and a note on the actions without a tag."""
        keys, codes, indices = list(self._action_codes), np.asarray(self._codes), np.asarray(self._indices)
        is_untagged = np.array([isinstance(key, bytes) for key in keys])[codes]
        if not is_untagged.any():
            return np.array(keys, object), codes, []
        if self._are_features_identifying(is_untagged):
            names = [self._format_features(key) if isinstance(key, bytes) else key for key in keys]
            if len(set(names)) < len(names):
                names = [key.decode() if isinstance(key, bytes) else key for key in keys]
            return np.array(names, object), codes, ["actions without a tag are named by their features"]
        numbers = map(str, range(1, indices.max() + 2))
        codes = np.where(is_untagged, len(keys) + indices, codes)
        return np.array([*keys, *numbers], object), codes, ["actions without a tag are numbered from 1"]

    def _are_features_identifying(self, is_untagged: np.ndarray) -> bool:
        """Whether the same features recur at different indices, and never twice in one event."""
        rows = np.repeat(np.arange(len(self._rewards)), np.diff(self._offsets))
        entries = pl.DataFrame(
            {"row": rows, "index": np.asarray(self._indices), "code": np.asarray(self._codes)}
        )
        entries = entries.filter(is_untagged)
        code_count = entries["code"].n_unique()
        return (
            _MIN_REPETITIONS * code_count <= len(entries)
            and entries.n_unique(["index", "code"]) > code_count
            and entries.n_unique(["row", "code"]) == len(entries)
        )

    def _format_features(self, key: bytes) -> str:
        return " ".join(
            name if value == 1 else f"{name}={value}" for _, name, value in self._parse_features(key)
        )

    def _build_candidate_columns(self, names: np.ndarray, entry_codes: np.ndarray) -> list[pl.Series]:
        """`probabilities` is empty unless every row has them."""
        lists: list[str | None] = []
        distributions: list[str | None] = []
        for row, (start, stop) in enumerate(pairwise(self._offsets)):
            row_names = names[entry_codes[start:stop]].tolist()
            if len(set(row_names)) < len(row_names):
                repeated_name = Counter(row_names).most_common(1)[0][0]
                location = f"{self._source}, line {self._line_numbers[row]}"
                raise KujiError(f"{location}: two actions are named {repeated_name!r}")
            lists.append(msgspec.json.encode(sorted(row_names)).decode() if self._is_listed[row] else None)
            if self._has_distributions:
                distribution = dict(zip(row_names, self._probabilities[start:stop], strict=True))
                distributions.append(msgspec.json.encode(distribution, order="sorted").decode())
        return [
            pl.Series("eligible", lists, pl.String),
            pl.Series("probabilities", distributions or [None] * len(lists), pl.String),
        ]


def _check_event(event: Event) -> None:
    if not math.isfinite(event.cost):
        raise EventError(f"the cost {event.cost} is not a finite number")
    if not 0 < event.probability <= 1:
        raise EventError(f"the probability {event.probability:g} is not above 0 and up to 1")
    if not 0 <= event.drop_probability < 1:
        raise EventError(f"`pdrop` is {event.drop_probability:g}, and must be at least 0 and below 1")
    indices = event.eligible_indices or [event.chosen_index]
    if not 0 <= min(indices) <= max(indices) < len(event.actions):
        raise EventError(f"an action's number is not among the event's {len(event.actions):,} actions")
    if event.chosen_index not in indices:
        raise EventError("the labelled action is not among the listed ones")
    if event.probabilities is not None and len(event.probabilities) != len(indices):
        raise EventError(f"there are {len(indices):,} actions and {len(event.probabilities):,} probabilities")


def _is_consistent(probabilities: Sequence[float], chosen_entry: int, propensity: float) -> bool:
    is_distribution = abs(sum(probabilities) - 1) <= _SUM_TOLERANCE
    return is_distribution and math.isclose(
        probabilities[chosen_entry], propensity, rel_tol=_PROBABILITY_TOLERANCE
    )
