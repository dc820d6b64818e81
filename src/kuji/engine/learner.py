"""`Learner`: a model and a rule, combined with the floor, decay and pending counts."""

from typing import Any

from kuji.arrays import Floats
from kuji.engine.algebra import copy_vector, fill_vector
from kuji.engine.jit import math, noinline
from kuji.engine.models.model import Model
from kuji.engine.rules.rule import DecisionState, Rule
from kuji.engine.state import stored_as

DECAY_STEPS_PER_HALF_LIFE = 64  # decaying in steps avoids its cost on most outcomes
MIN_DECAY_FACTOR = 1e-30


class Learner(DecisionState[Model]):
    """The one implementation of a policy, for simulation, live decisions and replay."""

    rule: Rule[Any]
    floor: float = 0.0
    half_life: float = math.inf
    outcomes_since_decay: float = stored_as("outcomes_since_decay")
    decision_number: int = stored_as("decision_number")  # of the next live decision
    last_probability: float = math.nan  # of the arm that `sample_arm_with_probability` last returned

    def count_operations(self, round_count: float, use_count: float) -> float:
        """Return a rough bound on the work of that many rounds, with probabilities for `use_count` uses."""
        return self.model.count_operations(round_count) + round_count * self.rule.count_operations(
            self, use_count
        )

    @noinline
    def refit_after_resize(self) -> None:
        """Update the eligible arms and refit the model, after a change to the dimensions or the arms."""
        self.arms.update_eligible_arms()
        self.arms.version += 1
        self.model.register_arms(self.arms)
        self.model.refit()

    @noinline
    def rebuild_derived_state(self) -> None:
        """Recompute what `import_statistics` does not restore."""
        version = self.arms.version
        self.arms.update_eligible_arms()
        self.arms.version = version  # the imported distributions are for this list
        self.cache.table.rebuild_buckets()
        self.model.rebuild_derived_state()
        self.rule.rebuild_derived_state()

    def set_context(self, context: Floats) -> None:
        """Copy the encoded `context` row; later selections and updates use it."""
        copy_vector(self.context, context)
        self.model.set_context(self.context)

    def write_probabilities(self, use_count: float, scratch: Floats, by_arm: Floats) -> None:
        """Write every arm's probability, including the floor, as precisely as for `use_count` decisions."""
        fill_vector(by_arm, 0.0)
        if self.arms.eligible_count:
            self.preview_probabilities(self.rule, use_count, scratch)
        for index in range(self.arms.eligible_count):
            by_arm[self.arms.eligible_arms[index]] = self.apply_floor(scratch[index])

    def sample_arm(self) -> int:
        """Draw an eligible arm without computing its probability."""
        if self._sample_floor_event():
            index = self.arms.sample_uniform_index(self.rng)
        else:
            index = self.rule.sample_eligible_index(self)
        return int(self.arms.eligible_arms[index])

    def sample_arm_with_probability(self) -> int:
        """Draw an eligible arm from the context's distribution, and set `last_probability`."""
        cache_index = self.use_distribution(self.rule)
        if self._sample_floor_event():
            index = self.arms.sample_uniform_index(self.rng)
        else:
            index = self.cache.sample_eligible_index(cache_index, self.arms.eligible_count, self.rng)
        self.last_probability = self.apply_floor(self.cache.probabilities[cache_index, index])
        return int(self.arms.eligible_arms[index])

    def apply_floor(self, probability: float) -> float:
        return min(probability + self.floor * (1 / self.arms.eligible_count - probability), 1.0)

    def add_pending_count(self, arm: int, count: float) -> None:
        """Add `count` pending decisions for an arm. A negative `count` removes them."""
        self.pending_count += count
        self.model.add_pending_count(arm, count)

    def learn_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        """Learn `count` outcomes of an arm. Call `apply_deferred_updates` before the next decision."""
        self.model.add_outcomes(arm, count, total, squares)
        self.advance_decay_clock(count)

    def apply_deferred_updates(self) -> None:
        self.model.apply_deferred_updates()
        self.rule.apply_deferred_updates(self)

    def advance_decay_clock(self, outcome_count: float) -> float:
        """Age the model by `outcome_count`. Return those outcomes' mean weight if spread over that time."""
        self.outcome_count += outcome_count
        self.outcomes_since_decay += outcome_count
        is_decay_due = self.outcomes_since_decay * DECAY_STEPS_PER_HALF_LIFE >= self.half_life
        return self._apply_decay(outcome_count) if is_decay_due else 1.0

    def predict_all_arms(self) -> None:
        """Prepare the model's estimates for every arm, eligible or not."""
        arms, version = self.arms, self.arms.version
        arms.eligible_count = len(arms.eligible_arms)
        for arm in range(arms.eligible_count):
            arms.eligible_arms[arm] = arm
        self.model.predict_scores(arms)
        arms.update_eligible_arms()
        arms.version = version

    def _sample_floor_event(self) -> bool:
        return self.floor > 0 and self.rng.sample_uniform() < self.floor

    @noinline
    def _apply_decay(self, outcome_count: float) -> float:
        self.model.apply_decay(max(0.5 ** (self.outcomes_since_decay / self.half_life), MIN_DECAY_FACTOR))
        self.outcomes_since_decay = 0.0
        exponent = math.log(2) * outcome_count / self.half_life
        return -math.expm1(-exponent) / exponent
