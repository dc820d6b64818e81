"""The probability that each of several independent scores is the highest, by quadrature."""

import numpy as np

from kuji.arrays import Floats, Indices, Ints
from kuji.engine.algebra import dot, fill_vector, sum_vector
from kuji.engine.jit import math, noinline
from kuji.engine.state import State, array

GRID_SIZE = 48
SUPPORT_RADIUS = 5.5  # standard deviations; a normal score exceeds it once in 50 million draws
MIN_PROBABILITY = 1e-12
_MAX_Z = 9.0  # beyond it, a normal density is negligible
# The rounding of the grid: steps for each unit of its log scale, of its start in scales, and of its extent.
_SCALE_STEPS, _START_STEPS, _END_STEPS = 6, 12, 12


class ArgmaxQuadrature(State):
    """Integrates each density times the other scores' distribution functions, on one shared grid.

    The maximum lies above the highest lower bound of the supports. A score with a small variance can be the
    maximum only near that bound, so a grid whose spacing grows from there resolves scores of every variance.

    Call `set_support` for each score, and `build_grid`. For each candidate that `needs_density`, write its
    `densities` at `grid` and call `accumulate_density`. Then call `write_probabilities`.

    An outcome changes one score a little. The grid is rounded so that it usually stays the same, and the
    other scores' integrals are reused. The result depends only on the current scores.
    """

    parameters: Floats = array("arms", 2, fill=math.nan)  # of each score's distribution
    lower_bounds: Floats = array("arms")
    upper_bounds: Floats = array("arms")
    grid_versions: Ints = array("arms", dtype=np.int64)  # for which `cdfs` and `hazards` are valid
    candidates: Indices = array("arms", dtype=np.uint32, scratch=True)
    densities: Floats = array(GRID_SIZE, scratch=True)
    cdfs: Floats = array("arms", GRID_SIZE)
    hazards: Floats = array("arms", GRID_SIZE)  # each point's mass over its `cdfs`
    grid: Floats = array(GRID_SIZE)
    spacings: Floats = array(GRID_SIZE)
    cdf_product: Floats = array(GRID_SIZE, scratch=True)
    grid_version: int = 0
    scale: float = 0.0
    step: float = 0.0

    def has_parameters(self, index: int, first: float, second: float) -> bool:
        return bool(self.parameters[index, 0] == first and self.parameters[index, 1] == second)

    def set_support(self, index: int, first: float, second: float, low: float, high: float) -> None:
        """Set the two parameters of a score's distribution, and the bounds of its support."""
        self.parameters[index, 0], self.parameters[index, 1] = first, second
        self.lower_bounds[index], self.upper_bounds[index] = low, high
        self.grid_versions[index] = -1

    def set_normal(self, index: int, mean: float, deviation: float) -> None:
        deviation = max(deviation, 1e-11 * abs(mean), 1e-150)
        if not self.has_parameters(index, mean, deviation):
            margin = SUPPORT_RADIUS * deviation
            self.set_support(index, mean, deviation, mean - margin, mean + margin)

    def needs_density(self, index: int) -> bool:
        return bool(self.grid_versions[index] != self.grid_version)

    @noinline
    def build_grid(self, count: int) -> int:
        """Write the indices of the scores that can be the maximum to `candidates`, and return their count."""
        start, end, min_width, candidate_count = -math.inf, -math.inf, math.inf, 0
        for index in range(count):
            start, end = max(start, self.lower_bounds[index]), max(end, self.upper_bounds[index])
        for index in range(count):
            if self.upper_bounds[index] > start:
                min_width = min(min_width, self.upper_bounds[index] - self.lower_bounds[index])
                self.candidates[candidate_count] = index
                candidate_count += 1
        scale = 0.7 * math.exp((math.log(min_width) * _SCALE_STEPS + 0.5) // 1 / _SCALE_STEPS)
        start = start * _START_STEPS // scale * scale / _START_STEPS
        step = (math.asinh((end - start) / scale) * _END_STEPS // 1 + 1) / _END_STEPS / (GRID_SIZE - 1)
        if start != self.grid[0] or scale != self.scale or step != self.step:
            self.scale, self.step, self.grid_version = scale, step, self.grid_version + 1
            growth, power = math.exp(step), 1.0
            for point in range(GRID_SIZE):  # start + scale · sinh(point · step)
                self.grid[point] = start + scale * (power - 1 / power) / 2
                self.spacings[point] = step * scale * (power + 1 / power) / 2
                power *= growth
        return candidate_count

    @noinline
    def accumulate_density(self, index: int) -> None:
        mass, cdf = self.densities, self.cdfs[index]
        for point in range(GRID_SIZE):
            mass[point] *= self.spacings[point]
        # The trapezoid rule from the top down, with the Euler-Maclaurin correction at its lower end.
        upper_mass = 0.0
        for point in range(GRID_SIZE - 1, -1, -1):
            cdf[point] = 1 - upper_mass - mass[point] / 2
            upper_mass += mass[point]
        for point in range(2, GRID_SIZE - 2):
            inner, outer = mass[point + 1] - mass[point - 1], mass[point + 2] - mass[point - 2]
            cdf[point] -= (82 * inner - 11 * outer) / 1440
        for point in range(GRID_SIZE):
            cdf[point] = max(cdf[point], 1e-30)
            self.hazards[index, point] = mass[point] / cdf[point]
        self.grid_versions[index] = self.grid_version

    @noinline
    def write_probabilities(self, count: int, candidate_count: int, probabilities: Floats) -> None:
        product = self.cdf_product[:GRID_SIZE]
        fill_vector(product, 1.0)
        for candidate in range(candidate_count):
            cdf = self.cdfs[self.candidates[candidate]]
            for point in range(GRID_SIZE):
                product[point] *= cdf[point]
        fill_vector(probabilities[:count], MIN_PROBABILITY)
        for candidate in range(candidate_count):
            probabilities[self.candidates[candidate]] += dot(
                product, self.hazards[self.candidates[candidate]]
            )
        total = sum_vector(probabilities[:count])
        for index in range(count):
            probabilities[index] /= total

    @noinline
    def integrate_normals(self, count: int, probabilities: Floats) -> None:
        """Run all steps, for scores given by `set_normal`."""
        candidate_count = self.build_grid(count)
        for candidate in range(candidate_count):
            index = self.candidates[candidate]
            if self.needs_density(index):
                mean, inverse_deviation = self.parameters[index, 0], 1 / self.parameters[index, 1]
                factor = inverse_deviation / math.sqrt(2 * math.pi)
                for point in range(GRID_SIZE):
                    z = (self.grid[point] - mean) * inverse_deviation
                    self.densities[point] = factor * math.exp(-z * z / 2) if z < _MAX_Z else 0.0
                self.accumulate_density(index)
        self.write_probabilities(count, candidate_count, probabilities)
