"""The interfaces of a model, one for each kind of caller.

`Model` is what the learner calls. A rule names the protocol that it needs as its type argument.
After `set_context`, every method refers to that context.
"""

from typing import Protocol

from kuji.arrays import Floats
from kuji.engine.arms import Arms
from kuji.engine.jit import math
from kuji.engine.random import Random
from kuji.engine.state import State

Z95 = 1.959963984540054
NO_TIME, MAX_TIME = -1, 2**45  # the first is for outcomes that have no order, such as history


class Model(State):
    """Training and estimates. A subclass overrides the steps that it needs."""

    def count_operations(self, round_count: float) -> float:
        """Return a rough bound on the work of that many decisions or outcomes, and of a refit."""
        return math.inf

    def set_context(self, context: Floats) -> None:
        """Select the encoded context for later predictions and updates."""

    def set_time(self, time: int) -> None:
        """Select the decision number to which later updates refer. A negative one means no order in time."""

    def register_arms(self, arms: Arms) -> None:
        """Record which arms are live. A `refit` follows."""

    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        """Add outcomes, given their count, sum and sum of squares. Negative values remove them."""

    def add_pending_count(self, arm: int, count: float) -> None:
        """Change the arm's number of pending decisions by `count`."""

    def add_provisional_rewards(self, arm: int, total: float, squares: float) -> None:
        """Add rewards that pending decisions have had so far. Remove them when those become outcomes."""

    def apply_decay(self, factor: float) -> None:
        """Multiply the weight of all learned outcomes, in every context, by `factor`."""

    def expect_outcomes(self, count: float) -> None:
        """Prepare for `count` outcomes before `apply_deferred_updates`. Infinity requests an exact fit."""

    def expect_query(self) -> None:
        """Request that `apply_deferred_updates` also accounts for all time and provisional rewards so far."""

    def apply_deferred_updates(self) -> None:
        """Do the work that `add_outcomes` and `apply_decay` postponed."""

    def refit(self) -> None:
        """Recompute the fit from the statistics. It is required after a resize."""

    def rebuild_derived_state(self) -> None:
        """Recompute lookup tables from the stored fields, without changing the fit."""

    def is_history_full(self) -> bool:
        """Return whether the next outcome may force `compress_history`."""
        return False

    def compress_history(self) -> None:
        """Replace the stored outcomes by a fixed-size summary."""

    def predict_scores(self, arms: Arms) -> None:
        """Prepare the per-arm getters for the eligible arms."""

    def get_estimate(self, arm: int) -> tuple[float, float, float]:
        """Return the expected reward, and the lower and upper bounds of its 95% interval."""
        return math.nan, math.nan, math.nan

    def get_outcome_count(self, arm: int) -> float:
        """Return the arm's number of outcomes, after decay."""
        return 0.0


class ScoringModel(Protocol):
    """Point estimates and confidence widths, for index rules."""

    def predict_scores(self, arms: Arms) -> None: ...

    def get_outcome_count(self, arm: int) -> float: ...

    def get_decision_count(self) -> float:
        """Return the outcomes and pending decisions, of all arms, that are relevant to this context."""

    def get_score(self, arm: int) -> float:
        """Return the arm's expected reward, or an increasing function of it."""

    def get_confidence_width(self, arm: int) -> float:
        """Return the score's standard deviation once pending outcomes are learned, in noise scales."""

    def get_noise_scale(self) -> float:
        """Return the standard deviation of one reward."""


class PosteriorModel(Protocol):
    """A posterior distribution over the scores, for Thompson sampling."""

    def sample_scores(self, arms: Arms, rng: Random, scores: Floats) -> None:
        """Write the eligible arms' scores under one posterior draw, by eligible index."""

    def compute_argmax_probabilities(self, arms: Arms, use_count: float, probabilities: Floats) -> None:
        """Write each eligible arm's probability of being best, more precisely for a higher `use_count`."""

    def get_argmax_use_limit(self, use_count: float) -> float:
        """Return after how many more uses those probabilities would be computed more precisely."""
