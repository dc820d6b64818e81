"""The logging policy's support, from the columns `eligible` and `probabilities`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from kuji.analysis.candidate_lists import (
    ARM_LIST_DECODER,
    MALFORMED_ARM_LIST,
    CandidateLists,
    has_candidate_lists,
    read_candidate_lists,
)
from kuji.analysis.numerics import IndexArray
from kuji.analysis.propensities import (
    MALFORMED_DISTRIBUTION,
    DistributionError,
    check_distributions,
    decode_distributions,
    flag_unit_sums,
)
from kuji.analysis.slots import Slots
from kuji.arrays import Flags, Floats
from kuji.tables import Table
from kuji.tables.objects import KeyCounts, convert_to_json, count_sampled_keys

_CHUNK_ROWS = 2**16


class ArmTraffic(NamedTuple):
    """Each arm's number of outcomes, and its mean and variance under the logged distributions."""

    observed: Floats
    expected: Floats
    variance: Floats


@dataclass(frozen=True)
class Support:
    """The matrices are by row and arm. Where they would be large and mostly false, `lists` replaces them."""

    is_eligible: Flags | None = None  # None if every arm always was
    is_possible: Flags | None = None  # had a probability above 0; None without `probabilities`
    min_probability: float = 1.0  # the smallest of those
    traffic: ArmTraffic | None = None  # None without `probabilities`
    lists: CandidateLists | None = None


class _ChunkFlags(NamedTuple):
    """Flags for a chunk of rows, and for the arms that were known up to it."""

    rows: slice
    flags: Flags
    is_stated: Flags  # for each row, whether its cell names any arm


def read_support(
    table: Table,
    arm_names: list[str],
    arms: NDArray[np.unsignedinteger],
    counts: Floats | None,
    arm_column: str,
    slots: Slots | None,
) -> tuple[list[str], Support]:
    """Also return `arm_names`, extended by the arms that only these columns name.

    An arm is not eligible after its ranking has drawn it, unless it still had a chance.
    """
    if _has_sparse_candidates(table, len(arm_names)):
        return _read_sparse_support(table, arm_names, arms.astype(np.intp), counts, arm_column, slots)
    arm_names, support = read_dense_support(table, arm_names, arms, counts, arm_column)
    if slots is None:
        return arm_names, support
    is_eligible = np.ones((len(table), len(arm_names)), np.bool_)
    rows = np.arange(len(table))
    later_rows, earlier_rows = rows, slots.previous_rows
    while (has_earlier := earlier_rows >= 0).any():
        later_rows, earlier_rows = later_rows[has_earlier], earlier_rows[has_earlier]
        is_eligible[later_rows, arms[earlier_rows]] = False
        earlier_rows = slots.previous_rows[earlier_rows]
    is_eligible[rows, arms] = True
    if support.is_possible is not None:
        is_eligible |= support.is_possible & table.frame["probabilities"].is_not_null().to_numpy()[:, None]
    if support.is_eligible is not None:
        is_eligible &= support.is_eligible
    return arm_names, replace(support, is_eligible=is_eligible)


def _has_sparse_candidates(table: Table, arm_count: int) -> bool:
    columns = [name for name in ("eligible", "probabilities") if name in table.columns]
    if not columns or not has_candidate_lists(table):
        return False
    distinct_counts, lengths, _ = zip(
        *(count_sampled_keys(table.frame[name]) for name in columns), strict=True
    )
    return KeyCounts(max(arm_count, *distinct_counts), max(lengths)).is_sparse


def _read_sparse_support(
    table: Table,
    arm_names: list[str],
    arms: IndexArray,
    counts: Floats | None,
    arm_column: str,
    slots: Slots | None,
) -> tuple[list[str], Support]:
    arm_names, lists = read_candidate_lists(table, arm_names, arms, arm_column)
    if slots is not None:
        lists = lists.drop_drawn_arms(arms, slots)
    is_complete = flag_unit_sums(lists.sum_by_row(lists.probabilities))
    complete_counts = np.where(is_complete, 1.0 if counts is None else counts, 0.0)
    observed = np.bincount(arms, complete_counts, len(arm_names)).astype(float)
    traffic = ArmTraffic(observed, *lists.compute_traffic_moments(complete_counts, len(arm_names)))
    return arm_names, Support(traffic=traffic, lists=lists)


def read_dense_support(
    table: Table,
    arm_names: list[str],
    arms: NDArray[np.unsignedinteger],
    counts: Floats | None,
    arm_column: str,
) -> tuple[list[str], Support]:
    """As `read_support` without slots, and always with matrices."""
    arm_indices = {name: index for index, name in enumerate(arm_names)}
    listed_chunks, named_chunks, positive_chunks = [], [], []
    for rows, cells in _iter_nonempty_chunks(table, "eligible"):
        _, is_listed = _align_with_arms(_decode_arm_lists(table, rows, cells), len(cells), arm_indices)
        listed_chunks.append(_compress_flags(rows, is_listed, is_listed))

    min_probability, traffic_sums = 1.0, np.zeros((len(ArmTraffic._fields), 0))
    for rows, cells in _iter_nonempty_chunks(table, "probabilities"):
        chunk_arms = arms[rows].astype(np.intp)
        try:
            distributions, is_named = _align_with_arms(
                _decode_optional_distributions(cells), len(cells), arm_indices
            )
            totals = check_distributions(
                distributions, chunk_arms, is_stated=is_named.any(axis=1), allow_partial=True
            )
        except DistributionError as error:
            error.raise_with_location(table, rows.start)
        is_positive = distributions > 0
        named_chunks.append(_compress_flags(rows, is_named, is_named))
        positive_chunks.append(_compress_flags(rows, is_positive, is_named))
        chunk_minimum = distributions.min() or float(np.min(distributions, where=is_positive, initial=1))
        min_probability = min(min_probability, chunk_minimum)
        # Only rows that have every arm's probability count toward the traffic.
        complete_counts = np.where(flag_unit_sums(totals), 1.0 if counts is None else counts[rows], 0.0)
        traffic_sums = _pad_columns(traffic_sums, len(arm_indices))
        traffic_sums += _sum_traffic(distributions, chunk_arms, complete_counts)

    shape = len(table), len(arm_indices)
    # An arm that a row's `probabilities` does not name did not exist at the time.
    is_eligible = _merge_flags(listed_chunks, shape, defaults=_merge_flags(named_chunks, shape))
    if is_eligible is not None:
        table.reject(
            ~is_eligible[np.arange(len(table)), arms], arm_column, "is not among the row's eligible arms"
        )
        if is_eligible.all():
            is_eligible = None
    if not named_chunks:
        return list(arm_indices), Support(is_eligible)
    if (is_possible := _merge_flags(positive_chunks, shape)) is None:
        is_possible = np.broadcast_to(True, shape)
    return list(arm_indices), Support(is_eligible, is_possible, min_probability, ArmTraffic(*traffic_sums))


def _iter_nonempty_chunks(table: Table, column: str) -> Iterator[tuple[slice, pl.Series]]:
    if column not in table.columns:
        return
    for start in range(0, len(table), _CHUNK_ROWS):
        cells = table.frame[column].slice(start, _CHUNK_ROWS)
        if not cells.is_null().all():
            yield slice(start, start + len(cells)), cells


def _decode_optional_distributions(cells: pl.Series) -> pl.DataFrame:
    """As `decode_distributions`, but a blank cell counts as null."""
    try:
        decoded = decode_distributions(cells)
    except DistributionError:
        decoded = decode_distributions(convert_to_json(cells))
    if (
        not decoded.width
        and (is_empty_object := cells.is_not_null() & (convert_to_json(cells) != "null")).any()
    ):
        raise DistributionError(is_empty_object.arg_true()[0], MALFORMED_DISTRIBUTION)
    return decoded


def _decode_arm_lists(table: Table, rows: slice, cells: pl.Series) -> pl.DataFrame:
    """Return a column for each arm, with 1 where a cell lists it and null elsewhere."""
    runs = cells.rle().struct.unnest()
    texts = convert_to_json(runs["value"])
    distinct = texts.unique(maintain_order=True)
    codes = texts.cast(pl.Enum(distinct)).to_physical().to_numpy().repeat(runs["len"].to_numpy())
    records = []
    for code, text in enumerate(distinct):
        try:
            names = ARM_LIST_DECODER.decode(text)
        except msgspec.DecodeError:
            is_invalid = np.pad(codes == code, (rows.start, len(table) - rows.stop))
            table.reject(is_invalid, "eligible", MALFORMED_ARM_LIST)
        records.append(dict.fromkeys(map(str, names or []), 1.0))
    frame = pl.DataFrame(records, infer_schema_length=None)
    return frame[codes] if frame.width else frame


def _align_with_arms(
    frame: pl.DataFrame, row_count: int, arm_indices: dict[str, int]
) -> tuple[Floats, Flags]:
    """Return values by row and arm, with 0 for null, and a non-null mask. Add new arms to `arm_indices`."""
    for name in frame.columns:
        arm_indices.setdefault(name, len(arm_indices))
    values = np.zeros((row_count, len(arm_indices)), order="F")
    is_present = np.zeros_like(values, np.bool_)
    for column in frame:
        arm = arm_indices[column.name]
        values[:, arm] = column.fill_null(0.0).to_numpy()
        is_present[:, arm] = column.is_not_null().to_numpy() if column.has_nulls() else True
    return values, is_present


def _sum_traffic(distributions: Floats, arms: IndexArray, counts: Floats) -> ArmTraffic:
    return ArmTraffic(
        observed=np.bincount(arms, counts, distributions.shape[1]).astype(float),
        expected=np.einsum("i,ij", counts, distributions),
        variance=np.einsum("i,ij,ij->j", counts, distributions, 1 - distributions),
    )


def _compress_flags(rows: slice, flags: Flags, is_named: Flags) -> _ChunkFlags:
    """If all `flags` are true, as usual, store one row to be broadcast."""
    if flags.all():
        return _ChunkFlags(rows, flags[:1].copy(), np.ones(1, np.bool_))
    return _ChunkFlags(rows, flags, np.any(is_named, axis=1))


def _merge_flags(
    chunks: list[_ChunkFlags], shape: tuple[int, int], defaults: Flags | None = None
) -> Flags | None:
    """Return one matrix, or None if it would be all true. Unstated rows keep `defaults`, or else are true."""
    arm_count = shape[1]
    if defaults is None and all(chunk.flags.shape[1] == arm_count and chunk.flags.all() for chunk in chunks):
        return None
    merged = np.ones(shape, np.bool_) if defaults is None else defaults
    for chunk in chunks:
        np.copyto(merged[chunk.rows], _pad_columns(chunk.flags, arm_count), where=chunk.is_stated[:, None])
    return merged


def _pad_columns[T: np.generic](matrix: NDArray[T], column_count: int) -> NDArray[T]:
    return np.pad(matrix, ((0, 0), (0, column_count - matrix.shape[1])))
