"""The probability that each of several correlated normal scores is the highest, by sampling."""

import functools
from typing import Self

import numpy as np

from kuji.arrays import Floats, Indices, Singles
from kuji.engine.algebra import combine_rows, factorise_cholesky, fill_vector, sum_vector
from kuji.engine.arms import Arms
from kuji.engine.jit import dot_singles, math, noinline
from kuji.engine.models.argmax_quadrature import MIN_PROBABILITY
from kuji.engine.models.design import Design
from kuji.engine.models.effects import LevelEffects
from kuji.engine.random import Random
from kuji.engine.state import State, array, stored_as

_BATCH_SIZE = 128  # samples
_POOL_SIZE = 2048  # at least the maximum number of arm levels
_OPERATION_BUDGET = 500  # additions per sample; a smaller problem gets more batches in the same time
_MAX_BATCHES = 128
_USES_PER_BATCH = 64


@functools.cache
def _create_normal_pool() -> Singles:
    return np.random.default_rng(0).standard_normal((_POOL_SIZE, _BATCH_SIZE), np.float32)


class ArgmaxMonteCarlo(State):
    """Samples the effects of the arm levels, and counts how often each arm is the maximum.

    Normal variates come from a random offset in a fixed pool, so a sample costs only its additions.
    """

    rng: Random = stored_as("monte_carlo.")
    pool: Singles = array(_POOL_SIZE, _BATCH_SIZE, dtype=np.float32, scratch=True)
    cholesky_factor: Floats = array("arm_levels", "arm_levels", scratch=True)
    gaps: Floats = array("arms", scratch=True)  # each mean score minus the leader's, in noise scales
    distances: Floats = array("arms", scratch=True)
    level_samples: Singles = array("arm_levels", _BATCH_SIZE, dtype=np.float32, scratch=True)
    samples: Singles = array("arms", _BATCH_SIZE, dtype=np.float32, scratch=True)  # minus the leader's
    # Two alternating rows, since a conditional store is slow, and then the leader's samples.
    maxima: Singles = array(3, _BATCH_SIZE, dtype=np.float32, scratch=True)
    rows: Indices = array("arm_levels", dtype=np.uint32, scratch=True)
    weights: Singles = array("arm_levels", dtype=np.float32, scratch=True)
    leader_index: int = 0
    jitter: float = 0.0

    @classmethod
    def create_empty(cls) -> Self:
        return cls(rng=Random(), pool=_create_normal_pool())

    @noinline
    def set_distribution(self, design: Design, arms: Arms, effects: LevelEffects, noise_scale: float) -> None:
        factor, max_variance = self.cholesky_factor, 0.0
        for level in range(len(effects.means)):
            for other in range(level + 1):
                factor[level, other] = effects.get_covariance(level, other)
            max_variance = max(max_variance, factor[level, level])
        factorise_cholesky(factor)
        self.jitter = 1e-5 * math.sqrt(max_variance) + 1e-30  # breaks ties between arms with equal features
        effects.write_scores(design, arms, self.gaps)
        self.leader_index = 0
        for index in range(arms.eligible_count):
            if self.gaps[index] > self.gaps[self.leader_index]:
                self.leader_index = index
        best_score = self.gaps[self.leader_index]
        for index in range(arms.eligible_count):
            self.gaps[index] = (self.gaps[index] - best_score) / noise_scale

    @noinline
    def estimate_probabilities(self, design: Design, arms: Arms, use_count: float, wins: Floats) -> None:
        """Count each arm's wins in `wins`, and normalise them to probabilities."""
        count, sample_batch_count = arms.eligible_count, self._plan_batches(design, arms, use_count)[0]
        fill_vector(wins, 0.0)
        fill_vector(self.distances, 0.0)
        for _ in range(sample_batch_count):
            self._sample_batch(design, arms)
            maxima = self.maxima[count & 1]
            for index in range(count):
                samples, win_count = self.samples[index], np.int32(0)
                for i in range(_BATCH_SIZE):
                    win_count = np.int32(win_count + (samples[i] >= maxima[i]))
                wins[index] += win_count
                self.distances[index] += dot_singles(samples, samples)
        # One extra win is divided by each arm's chance of exceeding the leader, so that no probability is 0.
        smoothing, sample_count = self.distances, sample_batch_count * _BATCH_SIZE
        for index in range(count):
            variance = max(self.distances[index] / sample_count - self.gaps[index] ** 2, 1e-300)
            smoothing[index] = math.exp(-(self.gaps[index] ** 2) / (2 * variance)) + MIN_PROBABILITY
        total_smoothing, total_wins = sum_vector(smoothing[:count]), sum_vector(wins[:count])
        for index in range(count):
            wins[index] = (wins[index] + smoothing[index] / total_smoothing) / (total_wins + 1)

    def get_use_limit(self, use_count: float) -> float:
        return 3 * use_count + 2 * _USES_PER_BATCH if use_count < _MAX_BATCHES * _USES_PER_BATCH else math.inf

    def count_operations(self, design: Design, arms: Arms, use_count: float) -> float:
        sample_batch_count, operation_count = self._plan_batches(design, arms, use_count)
        return 3 * _BATCH_SIZE * sample_batch_count * operation_count

    def _plan_batches(self, design: Design, arms: Arms, use_count: float) -> tuple[int, float]:
        """Return the number of batches, and of additions for each sample."""
        operation_count = len(self.cholesky_factor) ** 2 / 2 + arms.eligible_count * (
            len(design.arm_levels) + 2
        )
        affordable_count = max(_OPERATION_BUDGET / operation_count, use_count / _USES_PER_BATCH, 1.0)
        return int(min(affordable_count, _MAX_BATCHES)), operation_count

    def _sample_batch(self, design: Design, arms: Arms) -> None:
        rows, weights, start = self.rows, self.weights, self.rng.sample_integer(_POOL_SIZE)
        level_count = len(self.cholesky_factor)
        for level in range(level_count):
            rows[level] = (start + level) % _POOL_SIZE
            for other in range(level + 1):
                weights[other] = self.cholesky_factor[level, other]
            combine_rows(self.pool, rows[: level + 1], weights, self.level_samples[level])
        fill_vector(self.maxima[0], -math.inf)
        leader_samples, jitter = self.maxima[2], np.float32(self.jitter)
        self._combine_levels(design, arms.eligible_arms[self.leader_index], leader_samples)
        for index in range(arms.eligible_count):
            samples, gap = self.samples[index], np.float32(self.gaps[index])
            self._combine_levels(design, arms.eligible_arms[index], samples)
            normals = self.pool[(start + level_count + index) % _POOL_SIZE]
            old, new = self.maxima[index & 1], self.maxima[~index & 1]
            for i in range(_BATCH_SIZE):
                sample = samples[i] = samples[i] - leader_samples[i] + (gap + jitter * normals[i])
                new[i] = max(old[i], sample)

    @noinline
    def _combine_levels(self, design: Design, arm: int, samples: Singles) -> None:
        factor_count = len(design.arm_levels)
        for factor in range(factor_count):
            self.rows[factor], self.weights[factor] = (
                design.arm_levels[factor, arm],
                design.arm_values[factor, arm],
            )
        combine_rows(self.level_samples, self.rows[:factor_count], self.weights, samples)
