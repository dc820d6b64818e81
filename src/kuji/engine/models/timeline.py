"""Each arm's outcomes and pending decisions by interval of time. Time is the number of earlier decisions."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Ints
from kuji.engine.algebra import add_scaled, fill_vector
from kuji.engine.context_table import TABLE_FULL, ContextHashTable
from kuji.engine.jit import compiled, noinline
from kuji.engine.models.model import MAX_TIME, NO_TIME
from kuji.engine.models.regression import Regression
from kuji.engine.state import State, Statistics, array, read_statistic, stored_as

# The planes of `Timeline.sums`. Provisional rewards are those that pending decisions have had so far.
COUNT, TOTAL, PENDING_COUNT, PROVISIONAL_TOTAL, FOLDED_COUNT, FOLDED_MEAN_SUM, _PLANE_COUNT = range(7)
MAX_ARMS = 1_000

_MIN_WIDTH, _MAX_COARSE_INTERVALS, _WIDTH_RATIO = 64, 64, 8
_MAX_INTERVALS = _MAX_COARSE_INTERVALS + 4 * _WIDTH_RATIO
_MAX_MIX_ROWS, _MAX_MIX_ELEMENTS = 2**14, 2**19
_ARM_BITS = 17
_MIN_COUNT = 1e-6  # a smaller count is the rounding residue of removed outcomes


@compiled
def compute_partition(clock: int) -> tuple[int, int, int, int, int]:
    """Divide time up to `clock` into coarse, medium and fine intervals, the last being the most recent.

    A later partition is a coarsening of an earlier one, so sums do not depend on when they were added.

    Returns:
        The coarse width, the start and width of the medium intervals, and those of the fine ones.
    """
    coarse = _MIN_WIDTH
    while coarse * _MAX_COARSE_INTERVALS <= clock:
        coarse *= 2
    medium = max(coarse // _WIDTH_RATIO, _MIN_WIDTH)
    fine = max(medium // _WIDTH_RATIO, _MIN_WIDTH)
    return coarse, max(clock // coarse - 1, 0) * coarse, medium, max(clock // medium - 1, 0) * medium, fine


class _MixTable(ContextHashTable):
    contexts: Floats = array("capacity", "columns")


class Timeline(State):
    """With a context, it also keeps each interval's mix of contexts, to compute its expected rewards."""

    clock: int = stored_as("timeline.clock")  # the latest time
    sums: Floats = array("intervals", _PLANE_COUNT, "arms")
    starts: Ints = array("intervals", dtype=np.int64)
    interval_count: int = 0
    end: int = 0  # of the last interval
    current: int = NO_TIME  # the interval that `set_time` selected
    mix: _MixTable  # a row's tag is its interval's start and its arm
    mix_counts: Floats = array("mix_rows")
    has_folded_rows: bool = stored_as("timeline.folded")
    means: Floats = array("intervals", "arms", scratch=True)  # the model's expected reward of a decision
    weights: Floats = array("intervals", "arms", scratch=True)

    @classmethod
    def create_empty(cls, arm_count: int, field_count: int) -> Self:
        """With more than `MAX_ARMS` arms, it has no intervals and records nothing."""
        is_enabled = arm_count <= MAX_ARMS
        capacity = min(_MAX_MIX_ROWS, _MAX_MIX_ELEMENTS // field_count) if field_count and is_enabled else 1
        timeline = cls(mix=_MixTable().set_capacity(capacity))
        return timeline.resize(intervals=_MAX_INTERVALS * is_enabled, mix_rows=capacity)

    def set_time(self, time: int) -> None:
        """Select the interval for later additions, and advance the clock to `time`."""
        if time < 0 or not len(self.starts):
            self.current = NO_TIME
            return
        self.clock = max(self.clock, time)
        if time >= self.end:
            self.update_partition()
        last = self.interval_count - 1
        self.current = last if time >= self.starts[last] else self.find_interval(time)

    def get_time(self) -> int:
        """Return a time that selects the selected interval again."""
        return NO_TIME if self.current == NO_TIME else int(self.starts[self.current])

    def get_end(self, interval: int) -> int:
        return int(self.starts[interval + 1]) if interval + 1 < self.interval_count else self.clock + 1

    @noinline
    def find_interval(self, time: int) -> int:
        low, high = 0, self.interval_count
        while high - low > 1:
            middle = (low + high) >> 1
            if self.starts[middle] <= time:
                low = middle
            else:
                high = middle
        return low

    def add_decisions(self, model: Regression, plane: int, arm: int, count: float) -> None:
        """Add to `COUNT` or `PENDING_COUNT`, for the model's context and the selected interval."""
        self.sums[self.current, plane, arm] += count
        if len(model.context) and count:
            self._add_mix_row(model, arm, count)

    @noinline
    def update_partition(self) -> None:
        """Merge the intervals that have aged, and append those up to the clock."""
        coarse, medium_start, medium, fine_start, fine = compute_partition(self.clock)
        old, old_count, count, start = 0, self.interval_count, 0, 0
        while start <= self.clock:
            end = start + (coarse if start < medium_start else medium if start < fine_start else fine)
            while old < old_count and self.starts[old] < end:
                if old != count:
                    add_scaled(self.sums[count].reshape(-1), 1.0, self.sums[old].reshape(-1))
                    fill_vector(self.sums[old].reshape(-1), 0.0)
                old += 1
            self.starts[count] = start
            count, start = count + 1, end
        self.interval_count, self.end = count, start

    @noinline
    def compute_means(self, model: Regression) -> None:
        """Write `means` under the model's present weights."""
        design, arm_count = model.design, len(model.counts)
        for arm in range(arm_count):
            default = model.rewards.get_mean() if len(model.context) else self._predict_mean(model, arm)
            for interval in range(self.interval_count):
                self.means[interval, arm] = default
        if not len(model.context):
            return
        for interval in range(self.interval_count):
            for arm in range(arm_count):
                self.weights[interval, arm] = _MIN_COUNT
                self.means[interval, arm] *= _MIN_COUNT
        for row in range(self.mix.row_count):
            if self.mix_counts[row]:
                interval, arm, mean = self._predict_mix_row(model, row)
                self.weights[interval, arm] += self.mix_counts[row]
                self.means[interval, arm] += self.mix_counts[row] * mean
        design.load_context(model.context)
        for arm in range(arm_count):
            if self.has_folded_rows:
                self._add_folded_rows(model, arm)
            for interval in range(self.interval_count):
                self.means[interval, arm] /= max(self.weights[interval, arm], _MIN_COUNT)

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        return super().export_statistics(prefix) | self._get_used_arrays()

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        """Call `rebuild_derived_state` afterwards."""
        super().import_statistics(statistics, prefix)
        self.mix.row_count = len(statistics["timeline.mix.tags"])
        self.interval_count = len(statistics["timeline.starts"])
        for name, target in self._get_used_arrays().items():
            target[...] = read_statistic(statistics, name, target.dtype, target.shape)
        starts, tags = self.starts[: self.interval_count], self.mix.tags[: self.mix.row_count]
        is_valid = (
            0 <= self.clock <= MAX_TIME
            and np.array_equal(starts, list_interval_starts(self.clock)[: len(starts) and None])
            and ((tags >= 0) & (tags % 2**_ARM_BITS < self.sums.shape[2]) & bool(len(starts))).all()
        )
        if not (is_valid and np.isfinite(self.sums).all() and np.isfinite(self.mix_counts).all()):
            raise ValueError("the timeline is invalid")

    def rebuild_derived_state(self) -> None:
        self.mix.rebuild_buckets()
        if self.interval_count:
            self.update_partition()

    def _get_used_arrays(self) -> dict[str, NDArray[Any]]:
        rows = slice(self.mix.row_count)
        return {
            "timeline.starts": self.starts[: self.interval_count],
            "timeline.sums": self.sums[: self.interval_count],
            "timeline.mix.contexts": self.mix.contexts[rows],
            "timeline.mix.tags": self.mix.tags[rows],
            "timeline.mix.counts": self.mix_counts[rows],
        }

    def _predict_mean(self, model: Regression, arm: int) -> float:
        """Return the arm's expected reward in the context that the design has loaded."""
        design = model.design
        score = design.dot_row(design.load_row(arm), model.weights[design.get_block(arm)])
        return model.apply_inverse_link(model.offset + score)

    @noinline
    def _predict_mix_row(self, model: Regression, row: int) -> tuple[int, int, float]:
        tag = self.mix.tags[row]
        arm = tag & (2**_ARM_BITS - 1)
        model.design.load_context(self.mix.contexts[row])
        return self.find_interval(tag >> _ARM_BITS), arm, self._predict_mean(model, arm)

    @noinline
    def _add_mix_row(self, model: Regression, arm: int, count: float) -> None:
        while True:
            row = self.mix.find_or_insert(model.context, self.starts[self.current] << _ARM_BITS | arm)
            if row != TABLE_FULL:
                self.mix_counts[row] += count
                return
            self._compact_mix(model)

    @noinline
    def _compact_mix(self, model: Regression) -> None:
        """Merge the rows of merged intervals. If that frees too few, replace all by their predictions."""
        mix, row_count = self.mix, self.mix.row_count
        mix.clear_rows()
        for row in range(row_count):
            count, tag = self.mix_counts[row], mix.tags[row]
            self.mix_counts[row] = 0.0
            if count:
                tag = self.starts[self.find_interval(tag >> _ARM_BITS)] << _ARM_BITS | tag & (
                    2**_ARM_BITS - 1
                )
                self.mix_counts[mix.find_or_insert(mix.contexts[row], tag)] += count
        if 4 * mix.row_count <= 3 * row_count:
            return
        self.compute_means(model)
        for interval in range(self.interval_count):
            for arm in range(len(model.counts)):
                count = self.weights[interval, arm] - _MIN_COUNT
                self.sums[interval, FOLDED_COUNT, arm] = count
                self.sums[interval, FOLDED_MEAN_SUM, arm] = count * self.means[interval, arm]
        fill_vector(self.mix_counts, 0.0)
        mix.clear_rows()
        self.has_folded_rows = True

    def _add_folded_rows(self, model: Regression, arm: int) -> None:
        """They were predicted by earlier weights. A fit reproduces the arm's total, which corrects them."""
        residual, folded_count = 0.0, 0.0
        for interval in range(self.interval_count):
            sums = self.sums[interval]
            self.weights[interval, arm] += sums[FOLDED_COUNT, arm]
            self.means[interval, arm] += sums[FOLDED_MEAN_SUM, arm]
            closed_fraction = sums[COUNT, arm] / max(self.weights[interval, arm], _MIN_COUNT)
            residual += sums[TOTAL, arm] - closed_fraction * self.means[interval, arm]
            folded_count += closed_fraction * sums[FOLDED_COUNT, arm]
        # Outcomes without a time take their part of the residual, and so does a prior of ten clicks.
        other_count = model.counts[arm] + 10 * model.rewards.get_outcomes_per_click()
        for interval in range(self.interval_count):
            other_count -= self.sums[interval, COUNT, arm]
        correction = residual / (folded_count + max(other_count, 1.0))
        for interval in range(self.interval_count):
            self.means[interval, arm] += correction * self.sums[interval, FOLDED_COUNT, arm]


def list_interval_starts(clock: int) -> Ints:
    coarse, medium_start, medium, fine_start, fine = compute_partition(clock)
    tiers = (0, medium_start, coarse), (medium_start, fine_start, medium), (fine_start, clock + 1, fine)
    return np.concatenate([np.arange(*tier) for tier in tiers])
