"""Robust standardisation of the context's numbers."""

from kuji.arrays import Floats, Ints
from kuji.engine.algebra import select_median
from kuji.engine.jit import math, noinline
from kuji.engine.state import State, array

MAX_STANDARD_SCORE = 6.0  # in robust standard deviations, so that a few outliers cannot dominate a fit
_MAX_CLIP_BOUND = 1e5
_MIN_RECENT_ROWS, _MAX_RECENT_ROWS = 32, 512  # for detecting that a number's distribution has shifted
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution


class RobustScaler(State):
    """Centres each column on its median, scales it by its median absolute deviation, and clips it."""

    centres: Floats = array("columns", fill=math.nan, stored_as="scaling.centres")
    inverse_scales: Floats = array("columns", stored_as="scaling.inverse_scales")  # 0 while it is constant
    lower_bounds: Floats = array("columns", fill=-MAX_STANDARD_SCORE, stored_as="scaling.lower_bounds")
    upper_bounds: Floats = array("columns", fill=MAX_STANDARD_SCORE, stored_as="scaling.upper_bounds")

    def standardise_value(self, column: int, number: float) -> float:
        """Return the standard score of `number`, or 0 if it is missing."""
        value = (number - self.centres[column]) * self.inverse_scales[column]
        value = 0.0 if math.isnan(value) else value
        return float(min(max(value, self.lower_bounds[column]), self.upper_bounds[column]))

    @noinline
    def fit_columns(self, columns: Ints, contexts: Floats, is_frozen: bool, scratch: Floats) -> None:
        """Fit the non-negative `columns` to `contexts`. The order of the rows does not matter.

        With `is_frozen`, compressed rows depend on the centres and scales, so only the clipping bounds
        widen, to cover the most recent rows.
        """
        for column in columns:
            if column < 0:
                continue
            is_fixed = is_frozen and self.inverse_scales[column] > 0
            value_count = 0
            for row in range(max(len(contexts) - _MAX_RECENT_ROWS, 0) if is_fixed else 0, len(contexts)):
                scratch[value_count] = contexts[row, column]
                value_count += not math.isnan(scratch[value_count])
            if value_count < (_MIN_RECENT_ROWS if is_fixed else 1):
                continue
            median = select_median(scratch[:value_count])
            if not is_frozen or math.isnan(self.centres[column]):
                self.centres[column] = median
            deviation_count = 0
            for row in range(value_count):
                scratch[deviation_count] = abs(scratch[row] - (median if is_fixed else self.centres[column]))
                deviation_count += is_fixed or scratch[deviation_count] > 1e-300
            scale = math.inf
            if deviation_count:
                scale = _DEVIATIONS_PER_MAD * select_median(scratch[:deviation_count])
            if is_fixed:
                self._widen_bounds(column, median, scale)
            else:
                self.inverse_scales[column] = 1 / scale

    def _widen_bounds(self, column: int, median: float, scale: float) -> None:
        shift = (median - self.centres[column]) * self.inverse_scales[column]
        radius = MAX_STANDARD_SCORE * max(scale * self.inverse_scales[column], 1.0)
        if abs(shift) + radius > 2 * MAX_STANDARD_SCORE or abs(shift) > 1:  # beyond sampling noise
            self.lower_bounds[column] = max(min(self.lower_bounds[column], shift - radius), -_MAX_CLIP_BOUND)
            self.upper_bounds[column] = min(max(self.upper_bounds[column], shift + radius), _MAX_CLIP_BOUND)
