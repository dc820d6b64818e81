"""How a score explains an outcome: as the log odds of a binary reward, or as a standardized amount."""

from kuji.engine.jit import compiled, math, noinline
from kuji.engine.models.effect_table import EffectTable
from kuji.engine.state import State, stored_as

_MAX_SCALE_ERROR = 1.3  # a larger ratio between an estimate and the value in use replaces that value
_MIN_NOISE_RATIO = 0.05


@compiled
def _compute_sigmoid(score: float) -> float:
    return 1 / (1 + math.exp(min(-score, 700.0)))


class Likelihood(State):
    """An amount is `offset` + `unit` × score, plus noise whose variance is `noise_ratio` × `unit`².

    The unit is the amounts' mean absolute deviation, so that the same priors suit any currency, and rare
    purchases as well as ratings.
    """

    is_binary: bool
    offset: float = stored_as("offset")
    unit: float = stored_as("unit", 1.0)
    noise_ratio: float = stored_as("noise_ratio", 1.0)
    count: float = stored_as("count")
    total: float = stored_as("total")  # of the amounts less `offset`
    absolute_deviations: float = stored_as("absolute_deviations")
    squared_residuals: float = stored_as("squared_residuals")

    def get_intercept_variance(self) -> float:
        return 9.0 if self.is_binary else 1e4

    def compute_mean(self, score: float) -> float:
        return _compute_sigmoid(score) if self.is_binary else self.offset + self.unit * score

    @noinline
    def compute_step(self, score: float, variance: float, count: float, total: float) -> tuple[float, float]:
        """Return the log likelihood's gradient and curvature at the mode of the score's posterior."""
        if not self.is_binary:
            curvature = count / self.noise_ratio
            gradient = (total - count * self.compute_mean(score)) / (self.unit * self.noise_ratio)
            return gradient / (1 + variance * max(curvature, 0.0)), curvature
        if count <= 0:  # a correction
            rate = _compute_sigmoid(score)
            gradient = total - count * rate
            return min(max(gradient, -2 / variance), 2 / variance), count * rate * (1 - rate)
        low, high = score + variance * (total - count), score + variance * total
        mode, curvature = min(max(score, low), high), 0.0
        for _ in range(100):  # Newton's method, within a bracket
            rate = _compute_sigmoid(mode)
            curvature = count * rate * (1 - rate)
            excess = mode - score - variance * (total - count * rate)
            low, high = (low, mode) if excess > 0 else (mode, high)
            change = excess / (1 + variance * curvature)
            mode -= min(max(change, -2.0), 2.0)
            if not low <= mode <= high:
                mode = (low + high) / 2
            if abs(change) < 1e-6:
                break
        return (mode - score) / variance, curvature

    @noinline
    def update_scales(
        self, effects: EffectTable, score: float, variance: float, count: float, total: float, squares: float
    ) -> float:
        """Update the amounts' scales with outcomes, and convert `effects`. Return their converted score."""
        if self.is_binary:
            return score
        if self.count == 0 and count > 0:
            self.offset = total / count
        if count > 0:
            mean, residual = total / count, total / count - self.compute_mean(score)
            overall_mean = self.offset + self.total / self.count if self.count > 0 else mean
            self.absolute_deviations += count * abs(mean - overall_mean)
            self.squared_residuals += max(squares - total * mean, 0.0)
            self.squared_residuals += count * residual**2 / (1 + count * variance / self.noise_ratio)
        else:  # a correction
            self.absolute_deviations += math.copysign(total, squares)
            self.squared_residuals += squares
        self.count += count
        self.total += total - count * self.offset
        if min(self.count, self.squared_residuals) <= 0:
            return score
        noise_variance = self.squared_residuals / self.count
        unit = max(self.absolute_deviations / self.count, 0.01 * math.sqrt(noise_variance))
        noise_ratio = max(noise_variance / unit**2, _MIN_NOISE_RATIO)
        unit_error, noise_error = unit / self.unit, noise_ratio / self.noise_ratio
        if max(unit_error, 1 / unit_error, noise_error, 1 / noise_error) < _MAX_SCALE_ERROR:
            return score
        self.unit, self.noise_ratio = unit, noise_ratio
        effects.scale_likelihoods(1 / noise_error, 1 / (noise_error * unit_error))
        return score / unit_error

    def apply_decay(self, factor: float) -> None:
        self.count *= factor
        self.total *= factor
        self.absolute_deviations *= factor
        self.squared_residuals *= factor
