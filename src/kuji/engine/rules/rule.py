"""The interface of a rule, and the state that a rule can read."""

from typing import Any

from numpy.typing import NDArray

from kuji.arrays import Floats
from kuji.engine.arms import Arms
from kuji.engine.jit import compiled, math, noinline
from kuji.engine.probability_cache import ProbabilityCache
from kuji.engine.random import Random
from kuji.engine.state import State, Statistics, array, stored_as

_TIE_TOLERANCE = 1e-12  # relative; scores this close differ only by rounding


@compiled
def compute_tie_threshold(best: float) -> float:
    """Return the lowest score that counts as equal to `best`."""
    return min(best * (1 - _TIE_TOLERANCE), best * (1 + _TIE_TOLERANCE))


class Rule[M](State):
    """Turns the predictions of a model of type `M` into a distribution over the eligible arms.

    A subclass must implement `compute_probabilities`. The other methods have safe defaults.
    """

    def compute_probabilities(self, state: DecisionState[M], probabilities: Floats) -> None:
        """Write each eligible arm's probability, by eligible index. They sum to 1."""
        raise NotImplementedError

    def sample_eligible_index(self, state: DecisionState[M]) -> int:
        """Draw from that distribution. Override this if sampling is faster than computing it."""
        cache_index = state.use_distribution(self)
        return state.cache.sample_eligible_index(cache_index, state.arms.eligible_count, state.rng)

    def count_operations(self, state: DecisionState[M], use_count: float) -> float:
        """Return the rough work of `compute_probabilities`, if it is more than linear in the arms."""
        return 0.0

    def apply_deferred_updates(self, state: DecisionState[M]) -> None:
        """Update the rule's own state after the model may have learned outcomes."""

    def reset_commitment(self) -> None:
        """Discard any final conclusion, because the outcomes behind it may be corrected."""

    def rebuild_derived_state(self) -> None:
        """Recompute fields that are not stored, after loading."""

    def get_cache_outcome_limit(self, state: DecisionState[M]) -> float:
        """Return for how many new outcomes the probabilities just computed stay valid."""
        return 0.0

    def get_cache_use_limit(self, state: DecisionState[M]) -> float:
        """Return for how many more decisions they stay valid. It is finite if pending decisions matter."""
        return math.inf

    def is_monte_carlo(self, state: DecisionState[M]) -> bool:
        """Return whether `compute_probabilities` samples, with more draws for a higher `state.use_count`."""
        return False


class DecisionState[M](State):
    """The inputs to one decision."""

    model: M
    arms: Arms
    rng: Random
    cache: ProbabilityCache
    context: Floats = array("columns")
    scores: Floats = array("arms", scratch=True)  # by eligible index
    outcome_count: float = stored_as("outcome_count")  # without decay
    pending_count: float = stored_as("pending_count")
    # The current slot of a ranking scales the temperature and the exploration bonus of `auto`'s rules.
    temperature_factor: float = 1.0
    bonus_factor: float = 1.0
    use_count: float = 0.0  # the decisions made for this context since new outcomes expired its distribution

    def use_distribution(self, rule: Rule[M]) -> int:
        """Count one use of this context's distribution, refreshed if it expired. Return its cache index."""
        cache = self.cache
        cache_index = cache.find_entry(self.context)
        if self._check_expiry(cache_index):
            self._compute_probabilities(rule, cache.probabilities[cache_index])
            self._set_expiry(rule, cache_index)
        cache.use_counts[cache_index] += 1
        return cache_index

    def preview_probabilities(self, rule: Rule[M], use_count: float, probabilities: Floats) -> None:
        """Write the distribution of the next decision, as precisely as for `use_count` decisions."""
        cache = self.cache
        cache_index = cache.find_entry(self.context)
        if rule.is_monte_carlo(self) and (
            self._check_expiry(cache_index) or cache.use_limits[cache_index] < math.inf
        ):
            # Sampling again would give other probabilities, so these are cached.
            self.use_count = use_count
            self._compute_probabilities(rule, cache.probabilities[cache_index])
            self._set_expiry(rule, cache_index)
        elif self._check_expiry(cache_index):
            self._compute_probabilities(rule, probabilities)
            return
        for index in range(self.arms.eligible_count):
            probabilities[index] = cache.probabilities[cache_index, index]

    def has_untried_arm(self) -> bool:
        """Return whether one of `scores` is infinite, as it is for an arm that was never chosen."""
        has_untried = False
        for index in range(self.arms.eligible_count):
            has_untried |= self.scores[index] == math.inf
        return has_untried

    def find_best_index(self) -> int:
        """Return the eligible index of the highest of `scores`, with ties broken at random."""
        scores = self.scores
        best_index, best, second = 0, scores[0], -math.inf
        for index in range(1, self.arms.eligible_count):
            score = scores[index]
            second = max(second, min(score, best))
            best_index = index if score > best else best_index
            best = max(best, score)
        threshold = compute_tie_threshold(best)
        return best_index if second < threshold else self._sample_tied_index(threshold)

    def write_greedy_probabilities(self, probabilities: Floats, greedy_mass: float) -> None:
        """Split `greedy_mass` evenly among the highest of `scores`, and the rest among all eligible arms."""
        count, best, tied_count = self.arms.eligible_count, -math.inf, 0
        for index in range(count):
            best = max(best, self.scores[index])
        threshold = compute_tie_threshold(best)
        for index in range(count):
            tied_count += self.scores[index] >= threshold
        uniform_part, greedy_part = (1 - greedy_mass) / count, greedy_mass / max(tied_count, 1)
        for index in range(count):
            probabilities[index] = uniform_part + greedy_part * (self.scores[index] >= threshold)

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        distributions = self.cache.export_distributions(self.arms.version, self.outcome_count)
        return super().export_statistics(prefix) | distributions

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        super().import_statistics(statistics, prefix)
        self.cache.import_distributions(statistics, self.arms.version)

    def _check_expiry(self, cache_index: int) -> bool:
        """Set `use_count` for a cache entry, and return whether the entry must be recomputed."""
        cache = self.cache
        if (
            cache.arms_versions[cache_index] != self.arms.version
            or self.outcome_count > cache.outcome_limits[cache_index]
        ):
            cache.use_counts[cache_index], cache.use_limits[cache_index] = 0, -1
        self.use_count = cache.use_counts[cache_index]
        return bool(self.use_count > cache.use_limits[cache_index])

    @noinline
    def _compute_probabilities(self, rule: Rule[M], probabilities: Floats) -> None:
        rule.compute_probabilities(self, probabilities)

    def _set_expiry(self, rule: Rule[M], cache_index: int) -> None:
        cache = self.cache
        cache.update_cumulative(cache_index, self.arms.eligible_count)
        cache.arms_versions[cache_index] = self.arms.version
        cache.outcome_limits[cache_index] = self.outcome_count + rule.get_cache_outcome_limit(self)
        cache.use_limits[cache_index] = self.use_count + rule.get_cache_use_limit(self)

    @noinline
    def _sample_tied_index(self, threshold: float) -> int:
        """Draw uniformly among the eligible indices whose `scores` reach `threshold`."""
        count, tied_count = self.arms.eligible_count, 0
        for index in range(count):
            tied_count += self.scores[index] >= threshold
        rank, chosen_index, tied_count = self.rng.sample_integer(tied_count), 0, 0
        for index in range(count - 1):  # without a branch, which would be mispredicted
            tied_count += self.scores[index] >= threshold
            chosen_index += tied_count <= rank
        return chosen_index


class IndexRule[M](Rule[M]):
    """A rule that selects the arm with the highest score. A subclass must implement `compute_scores`."""

    def compute_scores(self, state: DecisionState[M]) -> None:
        """Write `state.scores`, by eligible index."""
        raise NotImplementedError

    def compute_probabilities(self, state: DecisionState[M], probabilities: Floats) -> None:
        self.compute_scores(state)
        state.write_greedy_probabilities(probabilities, 1.0)

    def sample_eligible_index(self, state: DecisionState[M]) -> int:
        self.compute_scores(state)
        return state.find_best_index()

    def get_cache_use_limit(self, state: DecisionState[M]) -> float:
        """Scores may depend on pending decisions, but late in a large batch one more is negligible."""
        return state.use_count / 256
