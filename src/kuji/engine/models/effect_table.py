"""Sparse effects in bounded memory, each with an independent Gaussian posterior."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Indices, Ints, Singles, hash_uint64
from kuji.engine.algebra import fill_vector, scale_vector
from kuji.engine.jit import compiled, math, noinline, reduction
from kuji.engine.state import State, Statistics, array, read_statistic, stored_as

ABSENT = -1
MAX_ENTRIES, MAX_CELLS = 2**20, 2**22
# Older evidence is forgotten beyond these, so that effects can follow change. A vector's errors add up.
_MAX_PRECISION, _MAX_VECTOR_PRECISION = 2_000.0, 30_000.0
_PRIOR_CELL_COUNT = 3.0  # how many well-measured cells a group's expected variance counts as
_PRIOR_UPDATE_INTERVAL = 16
_FUTURE_RATIO, _FUTURE_OUTCOMES = 2.0, 100_000.0  # expected outcomes: a multiple of the past ones, and more
_MIN_BUCKETS = 2**10
_PRIORITY_BINS = 256
_ENTRY_ARRAYS = ("keys", "widths", "groups", "spans", "times", "counts", "offsets", "center_weights")
_CELL_ARRAYS = ("precisions", "shifts", "centers")

type Step = tuple[float, float, float]


@compiled
def hash_key(key: float, index: int) -> Any:
    """Return a 64-bit hash of a 48-bit one and the index of its field."""
    return np.int64(hash_uint64(np.uint64(key) + (np.uint64(index) << np.uint64(48)) + np.uint64(1)))


@compiled
def combine_keys(context_hash: int, item_hash: int, kind: int) -> Any:
    mixed = np.uint64(np.int64(context_hash)) + np.uint64(3) * np.uint64(np.int64(item_hash))
    return np.int64(hash_uint64(mixed + np.uint64(kind)))


@reduction
def _sum_evidence(precisions: Floats, shifts: Floats, expected_variance: float) -> tuple[float, float, float]:
    """Return the terms of a moment estimate of the effects' variance v, from E[shift²] = p + p²v.

    They are its numerator, its denominator, and the numerator's empirical variance.
    """
    excess = information = squares = 0.0
    for cell in range(len(precisions)):
        precision = precisions[cell]
        weight = 1 / (1 + precision * expected_variance) ** 2
        term = weight * (shifts[cell] * shifts[cell] - precision)
        excess += term
        information += weight * precision * precision
        squares += term * term
    return excess, information, squares


@reduction
def _predict_cells(
    precisions: Floats, shifts: Floats, centers: Singles, prior: float, features: Floats
) -> tuple[float, float]:
    mean = variance = 0.0
    for cell in range(len(precisions)):
        feature = features[cell] - centers[cell]
        weight = feature / (precisions[cell] + prior)
        mean += weight * shifts[cell]
        variance += weight * feature
    return mean, variance


@reduction
def _update_cells(
    precisions: Floats,
    shifts: Floats,
    centers: Singles,
    prior: float,
    features: Floats,
    step: Step,
    scale: float,
    center_rate: float,
) -> float:
    """Return by how much moving the centers has lowered every prediction."""
    gradient, curvature, total_variance = step
    change, max_precision = 0.0, _MAX_VECTOR_PRECISION if center_rate else _MAX_PRECISION
    for cell in range(len(precisions)):
        deviation, variance = features[cell] - centers[cell], 1 / (precisions[cell] + prior)
        square = (scale * deviation) ** 2
        other_variance = max(total_variance - square * variance, 0.0)
        increment = square * curvature / (1 + max(curvature, 0.0) * other_variance)
        precision = min(max(precisions[cell] + increment, 0.0), max(max_precision, precisions[cell]))
        mean = variance * (shifts[cell] + scale * deviation * gradient)
        precisions[cell], shifts[cell] = precision, mean * (precision + prior)
        centers[cell] += center_rate * deviation
        change += mean * center_rate * deviation
    return change


class EffectTable(State):
    """An entry is a vector of effects under a hashed key. Each of its cells is one effect.

    A cell stores only its likelihood, as a precision and a precision-weighted mean (its shift). Its prior
    belongs to a group, whose variance is estimated from all of the group's cells, so a new estimate applies
    to old cells too. An entry's first `span` cells have consecutive groups, and the rest share the next one.

    A vector's features are centered on their mean over the entry's outcomes. A policy shows mostly similar
    items, so without that, independent cells would each claim the certainty that only their sum has.
    """

    keys: Ints = array("effect_entries", dtype=np.int64)
    starts: Indices = array("effect_entries", dtype=np.uint32)
    widths: Indices = array("effect_entries", dtype=np.uint32)
    groups: Indices = array("effect_entries", dtype=np.uint32)
    spans: Indices = array("effect_entries", dtype=np.uint32)
    times: Floats = array("effect_entries")  # `update_count` at the last update
    counts: Floats = array("effect_entries")  # outcomes
    offsets: Floats = array("effect_entries")  # the entry's part of a score at its centers
    center_weights: Floats = array("effect_entries")
    centers: Singles = array("effect_cells", dtype=np.float32)
    precisions: Floats = array("effect_cells")
    shifts: Floats = array("effect_cells")
    buckets: Indices = array("effect_buckets", dtype=np.uint32)  # an entry's index plus one, or zero
    entry_count: int = 0
    cell_count: int = 0
    bucket_count: int = _MIN_BUCKETS  # the prefix of `buckets` in use
    update_count: float = stored_as("update_count")
    expected_variances: Floats = array("effect_groups")
    min_variances: Floats = array("effect_groups")
    prior_precisions: Floats = array("effect_groups", stored_as="prior_precisions")
    evidence: Floats = array("effect_groups", 3, stored_as="evidence")  # the sums of `_sum_evidence`
    histogram: Floats = array(_PRIORITY_BINS, scratch=True)

    @classmethod
    def create_empty(cls, expected_variances: Floats) -> Self:
        """Return a table with a group for each variance. Its memory is mapped only as it fills."""
        table = cls().resize(
            effect_entries=MAX_ENTRIES,
            effect_cells=MAX_CELLS,
            effect_buckets=2 * MAX_ENTRIES,
            effect_groups=len(expected_variances),
        )
        table.expected_variances, table.prior_precisions = expected_variances, 1 / expected_variances
        return table

    def find_entry(self, key: int) -> int:
        """Return the index of the entry with `key`, or `ABSENT`."""
        return int(self.buckets[self._find_bucket(key)]) - 1

    def get_count(self, entry: int) -> float:
        return 0.0 if entry == ABSENT else float(self.counts[entry])

    def predict_future_precision(self, entry: int) -> float:
        """Return the precision that an entry's future outcomes will give, judged by its repeats so far."""
        if self.get_count(entry) <= 1:
            return 0.0
        growth = _FUTURE_RATIO + _FUTURE_OUTCOMES / (self.update_count + 1)
        return float(self.precisions[self.starts[entry]] * growth * (1 - 1 / self.counts[entry]))

    def get_learnability(self, future_precision: float, group: int) -> float:
        """Return the fraction of an effect's variance that `future_precision` would resolve.

        Exploring for a visitor who seldom returns would cost more than it could teach.
        """
        return float(future_precision / (future_precision + self.prior_precisions[group]))

    def get_offset(self, entry: int) -> float:
        return 0.0 if entry == ABSENT else float(self.offsets[entry])

    def get_center(self, entry: int, index: int) -> float:
        return 0.0 if entry == ABSENT else float(self.centers[int(self.starts[entry]) + index])

    def get_posterior(self, entry: int, index: int, group: int) -> tuple[float, float]:
        """Return the mean and variance of an entry's cell at `index`, which is in `group`."""
        if entry == ABSENT:
            return 0.0, 1 / self.prior_precisions[group]
        cell = int(self.starts[entry]) + index
        variance = 1 / (self.precisions[cell] + self.prior_precisions[group])
        return variance * self.shifts[cell], variance

    @noinline
    def predict_entry(self, entry: int, features: Floats) -> tuple[float, float]:
        """Return the mean and variance of the dot product of an entry's first cells with `features`."""
        start, span = int(self.starts[entry]), int(self.spans[entry])
        mean, variance = self.offsets[entry], 0.0
        for index in range(span + 1):
            cells = slice(start + index, start + (index + 1 if index < span else len(features)))
            prior = self.prior_precisions[int(self.groups[entry]) + index]
            part = _predict_cells(
                self.precisions[cells], self.shifts[cells], self.centers[cells], prior, features[index:]
            )
            mean, variance = mean + part[0], variance + part[1]
        return mean, variance

    @noinline
    def update_entry(self, entry: int, features: Floats, scale: float, step: Step) -> None:
        """Condition an entry on an outcome, by assumed density filtering.

        Args:
            entry: Its index.
            features: The multipliers of its first cells in the outcome's score.
            scale: A factor of all `features`.
            step: The log likelihood's gradient and curvature at the score's mode, and the score's variance.
        """
        start, span = int(self.starts[entry]), int(self.spans[entry])
        weight = scale**2 * max(step[1], 0.0) if self.widths[entry] > 1 else 0.0
        center_rate = weight / (self.center_weights[entry] + weight + 1)
        self.center_weights[entry] = min(self.center_weights[entry] + weight, _MAX_VECTOR_PRECISION)
        for index in range(span + 1):
            cells = slice(start + index, start + (index + 1 if index < span else len(features)))
            group = int(self.groups[entry]) + index
            precisions, shifts = self.precisions[cells], self.shifts[cells]
            self._add_evidence(group, precisions, shifts, -1.0)
            self.offsets[entry] += _update_cells(
                precisions,
                shifts,
                self.centers[cells],
                self.prior_precisions[group],
                features[index:],
                step,
                scale,
                center_rate,
            )
            self._add_evidence(group, precisions, shifts, 1.0)
        self.times[entry] = self.update_count

    @noinline
    def find_or_insert(self, key: int, width: int, group: int, span: int) -> int:
        """Return the index of the entry with `key`. `ensure_capacity` must have made space for it."""
        bucket = self._find_bucket(key)
        if self.buckets[bucket]:
            return int(self.buckets[bucket]) - 1
        entry, start = self.entry_count, self.cell_count
        self.keys[entry], self.starts[entry], self.widths[entry] = key, start, width
        self.groups[entry], self.spans[entry], self.counts[entry] = group, span, 0.0
        fill_vector(self.precisions[start : start + width], 0.0)
        self.offsets[entry] = self.center_weights[entry] = 0.0
        fill_vector(self.centers[start : start + width], 0.0)
        fill_vector(self.shifts[start : start + width], 0.0)
        self.buckets[bucket] = entry + 1
        self.entry_count += 1
        self.cell_count += width
        if 4 * self.entry_count > self.bucket_count and self.bucket_count < len(self.buckets):
            self.rebuild_buckets()
        return entry

    def ensure_capacity(self) -> None:
        """Evict entries if less than 30% of the table is free. One outcome needs no more than that."""
        if self._compute_load(self.entry_count, self.cell_count) > 0.7:
            self._evict_entries()

    def finish_update(self, outcome_count: float) -> None:
        """Call this after the entries of one score are updated."""
        self.update_count += 1
        if self.update_count % _PRIOR_UPDATE_INTERVAL == 0 or outcome_count > _PRIOR_UPDATE_INTERVAL:
            self._update_priors()

    def apply_decay(self, factor: float) -> None:
        self.scale_likelihoods(factor, factor)
        scale_vector(self.counts[: self.entry_count], factor)

    @noinline
    def _update_priors(self) -> None:
        """Estimate each group's variance, by empirical Bayes."""
        for group in range(1, len(self.prior_precisions)):  # the first is the intercept's
            expected, sums = self.expected_variances[group], self.evidence[group]
            excess, information, squares = sums[0], sums[1], sums[2]
            total_information = information + _PRIOR_CELL_COUNT / expected**2
            estimate = (excess + _PRIOR_CELL_COUNT / expected) / total_information
            # Effects that are clearly far larger than expected are not shrunk toward that expectation.
            lower_bound = (excess - 3 * math.sqrt(max(squares, 0.0))) / (information + 1)
            floor = max(0.5 / math.sqrt(total_information), self.min_variances[group])
            self.prior_precisions[group] = 1 / max(estimate, lower_bound, floor)

    @noinline
    def scale_likelihoods(self, precision_factor: float, shift_factor: float) -> None:
        """Multiply every cell's precision and shift, and recompute the groups' evidence."""
        scale_vector(self.precisions[: self.cell_count], precision_factor)
        scale_vector(self.shifts[: self.cell_count], shift_factor)
        scale_vector(self.center_weights[: self.entry_count], precision_factor)
        scale_vector(self.offsets[: self.entry_count], shift_factor / precision_factor)
        for group in range(len(self.evidence)):
            fill_vector(self.evidence[group], 0.0)
        for entry in range(self.entry_count):
            start, span = int(self.starts[entry]), int(self.spans[entry])
            for index in range(span + 1):
                cells = slice(start + index, start + (index + 1 if index < span else int(self.widths[entry])))
                self._add_evidence(
                    int(self.groups[entry]) + index, self.precisions[cells], self.shifts[cells], 1.0
                )

    @noinline
    def rebuild_buckets(self) -> None:
        while 4 * self.entry_count > self.bucket_count and self.bucket_count < len(self.buckets):
            self.bucket_count *= 2
        for bucket in range(self.bucket_count):
            self.buckets[bucket] = 0
        for entry in range(self.entry_count):
            self.buckets[self._find_bucket(self.keys[entry])] = entry + 1

    def _find_bucket(self, key: int) -> int:
        mask = self.bucket_count - 1
        bucket = key & mask
        while self.buckets[bucket] and self.keys[int(self.buckets[bucket]) - 1] != key:
            bucket = (bucket + 1) & mask
        return bucket

    @noinline
    def _add_evidence(self, group: int, precisions: Floats, shifts: Floats, sign: float) -> None:
        sums = _sum_evidence(precisions, shifts, self.expected_variances[group])
        for index in range(3):
            self.evidence[group, index] += sign * sums[index]

    def _compute_load(self, entry_count: int, cell_count: int) -> float:
        return max(entry_count / len(self.keys), cell_count / len(self.precisions))

    def _get_priority_bin(self, entry: int) -> int:
        """An entry is worth more the more outcomes it has, the more recent they are and the smaller it is."""
        age = self.update_count - self.times[entry] + 1
        priority = (max(self.counts[entry], 0.0) + 1) / (age * math.sqrt(self.widths[entry]))
        return int(min(max(4 * math.log2(priority) + 0.75 * _PRIORITY_BINS, 0.0), _PRIORITY_BINS - 1.0))

    @noinline
    def _evict_entries(self) -> None:
        """Keep the entries of highest priority that fit in half of the table."""
        threshold = 0
        for by_cells in range(2):
            fill_vector(self.histogram, 0.0)
            for entry in range(self.entry_count):
                load = self.widths[entry] / len(self.precisions) if by_cells else 1 / len(self.keys)
                self.histogram[self._get_priority_bin(entry)] += load
            retained_load = 0.0
            for index in range(_PRIORITY_BINS - 1, -1, -1):
                retained_load += self.histogram[index]
                if retained_load > 0.5:
                    threshold = max(threshold, index + 1)
        target, end = 0, 0
        for entry in range(self.entry_count):
            if self._get_priority_bin(entry) >= threshold:
                start, width = int(self.starts[entry]), int(self.widths[entry])
                for index in range(width):
                    self.precisions[end + index] = self.precisions[start + index]
                    self.shifts[end + index] = self.shifts[start + index]
                    self.centers[end + index] = self.centers[start + index]
                self.keys[target], self.starts[target], self.widths[target] = self.keys[entry], end, width
                self.groups[target], self.spans[target] = self.groups[entry], self.spans[entry]
                self.times[target], self.counts[target] = self.times[entry], self.counts[entry]
                self.offsets[target], self.center_weights[target] = (
                    self.offsets[entry],
                    self.center_weights[entry],
                )
                target, end = target + 1, end + width
        self.entry_count, self.cell_count = target, end
        self.rebuild_buckets()
        self.scale_likelihoods(1.0, 1.0)

    # The remaining methods run in Python.

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        return (
            super().export_statistics(prefix)
            | {prefix + name: self.get_view(name)[: self.entry_count] for name in _ENTRY_ARRAYS}
            | {prefix + name: self.get_view(name)[: self.cell_count] for name in _CELL_ARRAYS}
        )

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        super().import_statistics(statistics, prefix)
        entry_count = len(statistics[prefix + "keys"])
        cell_count = int(statistics[prefix + "widths"].sum())
        if self._compute_load(entry_count, cell_count) > 0.99:
            raise ValueError(f"{prefix}widths is out of range")
        for names, count in ((_ENTRY_ARRAYS, entry_count), (_CELL_ARRAYS, cell_count)):
            for name in names:
                target = self.get_view(name)
                target[:count] = read_statistic(statistics, prefix + name, target.dtype, (count,))
                if not np.isfinite(target[:count]).all():
                    raise ValueError(f"{prefix}{name} is not finite")
        widths, spans = self.widths[:entry_count], self.spans[:entry_count].astype(np.int64)
        if (spans > widths).any() or (self.groups[:entry_count] + spans >= len(self.evidence)).any():
            raise ValueError(f"{prefix}groups or {prefix}spans is out of range")
        self.starts[:entry_count] = widths.cumsum() - widths
        self.entry_count, self.cell_count = entry_count, cell_count
