"""Turns a context's or an item's numbers into a few strong features and a residual vector."""

from typing import Any

import numpy as np

from kuji.arrays import Floats, Ints, Singles, hash_uint64
from kuji.engine.algebra import add_scaled, fill_vector, select_rank
from kuji.engine.jit import compiled, dot_singles, math, noinline
from kuji.engine.state import State, Statistics, array, stored_as

MAX_RANK = 24
SAMPLE_CAPACITY = 256
_MAX_STANDARD_SCORE = np.float32(4)
_MEAN_ABSOLUTE_SCORE = math.sqrt(2 / math.pi)
_FINGERPRINT_BUCKETS = 512
_MIN_SAMPLES, _MIN_SAMPLES_PER_DIRECTION = 64, 8
_POWER_ITERATIONS = 12
_EARLY_SAMPLE_COUNT, _MAX_SAMPLE_SCORE = 16, 6.0


@compiled
def _standardize(values: Singles, centers: Singles, inverse_scales: Singles, target: Singles) -> None:
    """Write clipped standard scores. That of a missing value, NaN, is 0."""
    for i in range(len(target)):
        score = (values[i] - centers[i]) * inverse_scales[i]
        score = score if score == score else np.float32(0)
        score = score if score < _MAX_STANDARD_SCORE else _MAX_STANDARD_SCORE
        target[i] = score if score > -_MAX_STANDARD_SCORE else -_MAX_STANDARD_SCORE


class FeatureSpace(State):
    """One side of a `FactorizedModel`. A row has hashed keys, then `number_count` numbers and a vector.

    Its dense features are each number's standard score and that score's magnitude, and the vector's whitened
    coordinates along `directions`. Those are principal directions of the distinct rows learned so far. They
    are only ever added to, so learned effects keep their meaning. The residual is the rest of the vector.
    """

    keys: Floats = array("space_rows", "space_keys")  # the first is the same in every row
    values: Singles = array("space_rows", "space_values", dtype=np.float32)
    number_count: int = 0
    moments: Floats = array(3, "space_values", stored_as="moments")  # count, mean, squared deviations
    centers: Singles = array("space_values", dtype=np.float32)
    inverse_scales: Singles = array("space_values", dtype=np.float32)
    directions: Singles = array(MAX_RANK, "space_vector", dtype=np.float32, stored_as="directions")
    direction_scales: Floats = array(MAX_RANK, stored_as="direction_scales")
    rank: int = stored_as("rank")
    residual_fraction: float = stored_as("residual_fraction", 1.0)  # of the vector's variance
    samples: Singles = array(
        SAMPLE_CAPACITY, "space_values", dtype=np.float32, fill=math.nan, stored_as="samples"
    )
    sample_count: int = stored_as("sample_count")
    fingerprints: Ints = array(
        _FINGERPRINT_BUCKETS, 8, dtype=np.int64, stored_as="fingerprints"
    )  # of recent rows
    scores: Singles = array("space_values", dtype=np.float32)  # this and the next two are of one row
    dense: Floats = array("space_dense")
    residual: Floats = array("space_vector")
    early_values: Floats = array(2, _EARLY_SAMPLE_COUNT, scratch=True)
    workspace: Singles = array(SAMPLE_CAPACITY + 1, "space_vector", dtype=np.float32, scratch=True)

    def count_operations(self, sample_count: float) -> float:
        """Return a rough bound on the work of finding all the directions of that many samples."""
        sample_count = min(sample_count, SAMPLE_CAPACITY)
        rank = min(sample_count / _MIN_SAMPLES_PER_DIRECTION, MAX_RANK)
        return 2 * _POWER_ITERATIONS * rank * sample_count * len(self.residual)

    def get_span(self) -> int:
        """Return the number of dense features that come from numbers."""
        return 2 * self.number_count

    def get_dense_count(self) -> int:
        return self.get_span() + self.rank

    def get_group_count(self) -> int:
        """Return the number of kinds of feature: each key and number feature, directions, the residual."""
        return len(self.keys[0]) + self.get_span() + 2

    def get_residual_scale(self) -> float:
        """Return the factor that gives a typical residual the length 1."""
        return 1 / math.sqrt(max(self.residual_fraction, 0.1) * max(len(self.residual), 1))

    @noinline
    def write_dense_features(self, row: int) -> None:
        _standardize(self.values[row], self.centers, self.inverse_scales, self.scores)
        for index in range(self.number_count):
            score = self.scores[index]
            is_informative = self.inverse_scales[index] > 0 and not math.isnan(self.values[row, index])
            self.dense[2 * index] = score
            self.dense[2 * index + 1] = (
                abs(self.dense[2 * index]) - _MEAN_ABSOLUTE_SCORE if is_informative else 0.0
            )
        vector = self.scores[self.number_count :]
        for index in range(self.rank):
            coordinate = dot_singles(vector, self.directions[index])
            self.dense[self.get_span() + index] = coordinate * self.direction_scales[index]

    @noinline
    def write_features(self, row: int) -> None:
        """Write `dense` and `residual`."""
        self.write_dense_features(row)
        vector, scale = self.scores[self.number_count :], self.get_residual_scale()
        self.remove_directions(vector)
        for index in range(len(vector)):
            self.residual[index] = scale * vector[index]

    @noinline
    def remove_directions(self, vector: Singles) -> None:
        for index in range(self.rank):
            add_scaled(vector, -dot_singles(vector, self.directions[index]), self.directions[index])

    @noinline
    def add_sample(self, row: int) -> None:
        """Learn the scales and directions from a row, unless it is a recent one."""
        values = self.values[row]
        if not (len(values) and self._remember_row(values)):
            return
        sample = self.samples[self.sample_count % SAMPLE_CAPACITY]
        self.sample_count += 1
        for index in range(len(values)):
            sample[index] = values[index]
            weight, mean, squares = self.moments[0, index], self.moments[1, index], self.moments[2, index]
            if self.sample_count <= _EARLY_SAMPLE_COUNT:
                self._reset_moments(index)
            else:
                bound = _MAX_SAMPLE_SCORE * math.sqrt(squares / weight) if squares > 1e-60 else math.inf
                self._add_value(index, values[index], mean, bound)
        self.update_scales()
        count = self.sample_count
        if count >= _MIN_SAMPLES and (count & (count - 1) == 0 or count % 2_048 == 0):
            self.add_directions()

    def _add_value(self, index: int, value: float, center: float, bound: float) -> None:
        """Add a value to the moments, clipped to `center` ± `bound`, so that no outlier sets the scale."""
        if not math.isnan(value):
            difference = min(max(float(value), center - bound), center + bound) - self.moments[1, index]
            self.moments[0, index] += 1
            self.moments[1, index] += difference / self.moments[0, index]
            self.moments[2, index] += difference**2 * (1 - 1 / self.moments[0, index])

    @noinline
    def _reset_moments(self, index: int) -> None:
        """Recompute a value's moments from the first samples, with a bound from their medians."""
        values, distances, count, distinct_count = self.early_values[0], self.early_values[1], 0, 0
        for row in range(self.sample_count):
            values[count] = self.samples[row, index]
            count += not math.isnan(values[count])
        median = select_rank(values[:count], count // 2) if count else 0.0
        for row in range(count):
            distances[distinct_count] = abs(values[row] - median)
            distinct_count += distances[distinct_count] > 0
        distance = (
            select_rank(distances[:distinct_count], (distinct_count - 1) // 2) if distinct_count else 0.0
        )
        self.moments[0, index] = self.moments[1, index] = self.moments[2, index] = 0.0
        for row in range(count):
            self._add_value(index, values[row], median, 1.5 * _MAX_SAMPLE_SCORE * distance)

    @noinline
    def update_scales(self) -> None:
        counts, means, deviations = self.moments[0], self.moments[1], self.moments[2]
        for index in range(len(self.centers)):
            self.centers[index] = means[index]
            has_variance = deviations[index] > 1e-60
            self.inverse_scales[index] = math.sqrt(counts[index] / deviations[index]) if has_variance else 0.0

    @noinline
    def add_directions(self) -> None:
        """Add the samples' principal directions whose variance is beyond what noise gives the largest."""
        count, length, first = min(self.sample_count, SAMPLE_CAPACITY), len(self.residual), self.number_count
        max_rank = min(MAX_RANK, count // _MIN_SAMPLES_PER_DIRECTION, length - 1)
        if self.rank >= max_rank:
            return
        for index in range(count):
            sample = self.workspace[index]
            _standardize(
                self.samples[index, first:], self.centers[first:], self.inverse_scales[first:], sample
            )
        for index in range(self.rank):
            self._deflate_samples(count, self.directions[index])
        while True:
            total_variance = 0.0
            for index in range(count):
                total_variance += (
                    np.float64(dot_singles(self.workspace[index], self.workspace[index])) / count
                )
            if self.rank:
                self.residual_fraction = total_variance / length
            if self.rank == max_rank or total_variance < 1e-3 * length:
                return
            variance, free_length = self._find_principal_direction(count), length - self.rank
            # The upper edge of the Marchenko-Pastur law.
            if variance < 1.25 * total_variance / free_length * (1 + math.sqrt(free_length / count)) ** 2:
                return
            self._deflate_samples(count, self.directions[self.rank])
            self.direction_scales[self.rank] = 1 / math.sqrt(variance)
            self.rank += 1

    @noinline
    def _deflate_samples(self, count: int, direction: Singles) -> None:
        """Remove what the coordinate along `direction` predicts, so that no later direction repeats it."""
        loadings, squares = self.workspace[SAMPLE_CAPACITY], 1e-20
        fill_vector(loadings, 0.0)
        for index in range(count):
            coordinate = dot_singles(self.workspace[index], direction)
            add_scaled(loadings, coordinate, self.workspace[index])
            squares += np.float64(coordinate) ** 2
        for index in range(count):
            add_scaled(
                self.workspace[index], -dot_singles(self.workspace[index], direction) / squares, loadings
            )

    def _find_principal_direction(self, count: int) -> float:
        """Write the next row of `directions` by power iteration. Return the variance along it."""
        direction, product, variance = self.directions[self.rank], self.workspace[SAMPLE_CAPACITY], 0.0
        for iteration in range(_POWER_ITERATIONS):
            fill_vector(product, 0.0)
            for index in range(count):
                sample = self.workspace[index]
                weight: Any = (
                    dot_singles(sample, direction) if iteration else np.float32(math.sin(index * index))
                )
                add_scaled(product, weight, sample)
            norm = math.sqrt(np.float64(dot_singles(product, product))) + 1e-30
            for index in range(len(product)):
                direction[index] = product[index] / norm
            variance = norm / count
        return variance

    def _remember_row(self, values: Singles) -> bool:
        """Return whether the row is new. Without this, the most often shown item would set the scales."""
        words, digest = values.view(np.uint32), np.uint64(1)
        for index in range(len(words)):
            digest += (np.uint64(words[index]) + np.uint64(1)) * hash_uint64(np.uint64(index + 1))
        fingerprint = np.int64(hash_uint64(digest))
        bucket = self.fingerprints[fingerprint & (_FINGERPRINT_BUCKETS - 1)]
        for index in range(len(bucket)):
            if bucket[index] == fingerprint:
                return False
        for index in range(len(bucket) - 1, 0, -1):
            bucket[index] = bucket[index - 1]
        bucket[0] = fingerprint
        return True

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        super().import_statistics(statistics, prefix)
        if not 0 <= self.rank <= len(self.dense) - self.get_span() or self.sample_count < 0:
            raise ValueError(f"{prefix}rank or {prefix}sample_count is out of range")
