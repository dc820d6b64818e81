"""Validates the candidates of one request, and encodes them as rows of hashes and numbers."""

import contextlib
import functools
import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kuji.arrays import Floats, Singles
from kuji.engine.models.factorized import MAX_VALUE
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.attributes import ArmName, read_arm_name
from kuji.features.categories import is_missing, to_category
from kuji.features.context import CATEGORY, NUMBER
from kuji.features.hashing import HashCache
from kuji.features.reading import read_number, read_vector
from kuji.features.schema import Schema, flatten_schema, get_vector_lengths

MAX_CANDIDATES = 10_000
MAX_REQUEST_VALUES = 2**22  # candidates × values of each

type CandidatesLike = Mapping[Any, Mapping[str, Any] | None] | Iterable[Any]

_NAME_TYPES, _NUMBER_TYPES = frozenset([str, int]), frozenset([float, int, np.float64, np.float32, np.int64])


class Candidates(NamedTuple):
    """Validated items, with a row or a list item for each. The arrays are copies of the caller's values."""

    names: list[ArmName]
    keys: Floats  # 0, the hash of the name, then that of each category
    values: Singles  # the numbers, then the vectors; NaN where one is missing
    categories: list[list[Any]]  # each category attribute's values, as they were given


class CandidateReader:
    """Reads items that have the attributes of a schema. Safe to share between threads."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._vector_lengths = schema, get_vector_lengths(schema)
        self.category_names = [name for name, kind in schema.items() if kind == CATEGORY]
        self.number_names = [name for name, kind in schema.items() if kind == NUMBER]
        self.key_count = 2 + len(self.category_names)
        self.value_count = len(flatten_schema(schema)) - len(self.category_names)
        self._name_hashes = HashCache(_to_id_text)
        self._category_hashes = [
            HashCache(functools.partial(to_category, field=name)) for name in self.category_names
        ]

    def read_candidates(self, candidates: CandidatesLike | None) -> Candidates:
        """Validate a mapping from id to attributes, or a list of ids or of such pairs.

        Raises:
            KujiError: A candidate is invalid or repeated, or there are none or too many.
        """
        names, records = _split_candidates(candidates)
        if not names:
            raise KujiError("candidates is empty: give at least one")
        if len(names) > MAX_CANDIDATES:
            raise KujiError(f"{len(names):,} candidates exceed the limit of {MAX_CANDIDATES:,} in a request")
        if (value_count := len(names) * (self.key_count - 2 + self.value_count)) > MAX_REQUEST_VALUES:
            raise KujiError(
                f"the candidates have {value_count:,} values, and the limit in a request is "
                f"{MAX_REQUEST_VALUES:,}"
            )
        return self.read_items(names, records, "candidate")

    def read_items(self, names: list[Any], records: list[Any], noun: str) -> Candidates:
        """Validate items, given their names and their attributes. An error calls an item `noun`."""
        if not _NAME_TYPES.issuperset(map(type, names)) or "" in names:
            names = [read_arm_name(name, f"each {noun}'s id") for name in names]
        keys = np.zeros((len(names), self.key_count))
        keys[:, 1] = hashes = list(map(self._name_hashes.__getitem__, names))
        if len(set(hashes)) < len(names):
            repeated_name = names[hashes.index(Counter(hashes).most_common(1)[0][0])]
            raise KujiError(f"{noun} {str(repeated_name)!r} is listed twice")
        columns = self._split_attributes(names, records, noun)
        categories = [columns[name] for name in self.category_names]
        for index, column in enumerate(categories):
            try:
                keys[:, 2 + index] = list(map(self._category_hashes[index].__getitem__, column))
            except TypeError, KujiError:
                for name, value in zip(names, column, strict=True):
                    to_category(value, f"{self.category_names[index]!r} of {noun} {name!r}", noun="attribute")
                raise
        values, start = np.empty((len(names), self.value_count), np.float32), len(self.number_names)
        for index, attribute in enumerate(self.number_names):
            values[:, index] = _read_numbers(columns[attribute], names, f"{attribute} of {noun}")
        for attribute, length in self._vector_lengths.items():
            vectors = _read_vectors(columns[attribute], length, names, f"{attribute} of {noun}")
            if length == self.value_count:
                values = np.asarray(vectors, np.float32)
            else:
                values[:, start : start + length] = vectors
            start += length
        return Candidates(names, keys, values, categories)

    def get_attributes(self, candidates: Candidates, index: int) -> dict[str, Any]:
        """Return one item's canonical attributes: text, floats and float32 arrays, or None if missing."""
        attributes: dict[str, Any] = {
            name: to_category(column[index], name)
            for name, column in zip(self.category_names, candidates.categories, strict=True)
        }
        row, start = candidates.values[index], len(self.number_names)
        for name, number in zip(self.number_names, row, strict=False):
            attributes[name] = None if math.isnan(number) else float(str(number))
        for name, length in self._vector_lengths.items():
            attributes[name] = None if math.isnan(row[start]) else row[start : start + length]
            start += length
        return {name: attributes[name] for name in self._schema}

    def _split_attributes(self, names: list[ArmName], records: list[Any], noun: str) -> dict[str, list[Any]]:
        """Return each attribute's values."""
        try:
            if set(map(len, records)) == {len(self._schema)}:
                return {name: [record[name] for record in records] for name in self._schema}
        except LookupError, TypeError:
            pass
        for name, record in zip(names, records, strict=True):
            if not isinstance(record, Mapping | None):
                raise KujiError(f"attributes of {noun} {name!r} must be a dict, not {reprlib.repr(record)}")
            for attribute in record or ():
                if not self._schema:
                    raise KujiError(
                        f"{noun} {name!r} has the attribute {attribute!r}, but none is declared: "
                        "declare them, as in attributes={'section': str}"
                    )
                if attribute not in self._schema:
                    raise build_unknown_name_error(f"attribute of {noun} {name!r},", attribute, self._schema)
            for attribute in self._schema:
                if attribute not in (record or ()):
                    raise KujiError(
                        f"{noun} {name!r} lacks the attribute {attribute!r}: give None, or null, where it "
                        "is not known"
                    )
        return {name: [record[name] for record in records] for name in self._schema}


def _to_id_text(name: ArmName) -> str:
    """Surrounding whitespace is no part of an id, since a table's cells lose it."""
    return str(read_arm_name(name, "each candidate's id")).strip()


def _split_candidates(candidates: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(candidates, (dict, Mapping)):  # the first is faster to test
        return list(candidates), list(candidates.values())
    if candidates is None:
        raise KujiError("candidates is missing: without declared arms, each request must give them")
    if (
        isinstance(candidates, str | bytes)
        or not isinstance(candidates, Iterable)
        or hasattr(candidates, "columns")
        or getattr(candidates, "ndim", 1) != 1
    ):
        raise KujiError(
            f"candidates must map ids to attributes, or be a list of ids, not {reprlib.repr(candidates)}"
        )
    items = sorted(candidates, key=str) if isinstance(candidates, set | frozenset) else list(candidates)
    if items and all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
        return [name for name, _ in items], [record for _, record in items]
    return items, [{}] * len(items)


def _read_numbers(column: list[Any], names: Sequence[ArmName], field: str) -> Any:
    if _NUMBER_TYPES.issuperset(map(type, column)):
        with contextlib.suppress(OverflowError):
            numbers = np.array(column, np.float64)
            if np.vdot(numbers, numbers) < MAX_VALUE:
                return numbers
    return [
        math.nan if is_missing(value) else read_number(value, f"{field} {name!r}", MAX_VALUE)
        for name, value in zip(names, column, strict=True)
    ]


def _read_vectors(column: list[Any], length: int, names: Sequence[ArmName], field: str) -> Any:
    try:
        if set(map(len, column)) == {length}:
            numbers = np.concatenate(column)  # faster than `np.array` or `np.stack`
            if (
                numbers.ndim == 1
                and numbers.dtype.kind == "f"
                and float(np.vdot(numbers, numbers)) < MAX_VALUE
            ):
                return numbers.reshape(-1, length)
    except TypeError, ValueError:
        pass
    return [
        read_vector(value, length, f"{field} {name!r}") for name, value in zip(names, column, strict=True)
    ]
