"""Which arms are eligible."""

import numpy as np

from kuji.arrays import Flags, Floats, Indices
from kuji.engine.jit import math, noinline
from kuji.engine.random import Random
from kuji.engine.state import State, array


class Arms(State):
    """The first `eligible_count` entries of `eligible_arms` are the live, allowed arms below their caps.

    An eligible index is a position in that list. Rules index their scores and probabilities by it.
    """

    is_live: Flags = array("arms", dtype=np.bool_, fill=True, stored_as="arms.live")
    is_allowed: Flags = array("arms", dtype=np.bool_, fill=True)
    caps: Floats = array("arms", fill=math.inf, stored_as="arms.caps")
    decision_counts: Floats = array("arms", stored_as="arms.decision_counts")
    eligible_arms: Indices = array("arms", dtype=np.uint32)
    eligible_count: int = 0
    version: int = 0  # incremented whenever the list changes, which invalidates cached probabilities

    @noinline
    def update_eligible_arms(self) -> None:
        """Recompute the list after a change to `is_live`, `is_allowed`, `caps` or `decision_counts`."""
        count, has_changed = 0, False
        for arm in range(len(self.eligible_arms)):
            if self.is_live[arm] and self.is_allowed[arm] and self.get_remaining_capacity(arm) >= 1:
                has_changed |= self.eligible_arms[count] != arm
                self.eligible_arms[count] = arm
                count += 1
        self.version += has_changed or count != self.eligible_count
        self.eligible_count = count

    def reset_limits(self, allowed_count: int) -> None:
        """Allow only the first arms, and remove all caps."""
        for arm in range(len(self.caps)):
            self.is_allowed[arm], self.caps[arm], self.decision_counts[arm] = (
                arm < allowed_count,
                math.inf,
                0.0,
            )
        self.update_eligible_arms()

    def get_remaining_capacity(self, arm: int) -> float:
        """Return how many more decisions the arm's cap allows."""
        return float(self.caps[arm] - self.decision_counts[arm])

    def add_decisions(self, arm: int, count: float) -> None:
        self.decision_counts[arm] += count
        if self.get_remaining_capacity(arm) < 1:
            self.update_eligible_arms()

    def remove_decision(self, arm: int) -> None:
        self.decision_counts[arm] -= 1
        if self.get_remaining_capacity(arm) < 2:
            self.update_eligible_arms()

    def sample_uniform_index(self, rng: Random) -> int:
        return rng.sample_integer(self.eligible_count)
