"""`BanditRuntime`: the only interface through which the layers above read or change live engine state."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
lazy import polars as pl

from kuji.arrays import Flags, Floats, Ints
from kuji.bandit.learning_runtime import LearningRuntime
from kuji.bandit.row_sampler import RowSampler
from kuji.bandit.slots import LAST_SLOT_FACTORS, UPPER_SLOT_FACTORS, Placement, build_placement
from kuji.engine import dense
from kuji.engine import dispatcher as opcodes
from kuji.engine.jit import bind
from kuji.engine.replay import BatchPredictor, Replay


class SampledDecisions(NamedTuple):
    """Consecutive decisions that had the same eligible arms."""

    arms: Ints
    probabilities: Floats
    is_eligible: Flags
    distributions: Floats | None  # a column for each eligible arm; None if there are too many


class RankedDecision(NamedTuple):
    arm: int
    probability: float  # given the decisions that were drawn before it
    distribution: Floats  # likewise, for every arm
    is_eligible: Flags
    placement: Placement


class ReplayTotals(NamedTuple):
    """The accepted rows of one replay."""

    row_count: float
    reward_total: float
    reward_squares: float


class BanditRuntime(LearningRuntime):
    """A learner with named arms, for a caller that tracks its own decisions and does its own locking.

    Arms are passed as indices into `arm_names`, and contexts as rows from `contexts`. Without declared arms,
    the arms are those of the last `set_candidates`. Rewards and estimates are in the caller's terms: with
    `spec.minimize`, only the engine sees them inverted.
    """

    def set_seed(self, seed: int | None) -> None:
        """Start the random stream for `seed`, or with None, an unpredictable one."""
        self.set_random_state(int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) - 2**63)

    def set_random_state(self, state: int) -> None:
        """Set the random generator's state, a signed 64-bit integer."""
        self._learner.rng.counter = state

    def sample_decisions(self, rows: Floats, max_distribution_size: int) -> list[SampledDecisions]:
        """Make a decision for each row. It counts as pending and toward caps. Call `check_capacity` first."""
        arms = self._learner.arms
        is_eligible = np.zeros(len(self.arm_names), bool)
        is_eligible[arms.eligible_arms[: arms.eligible_count]] = True
        chosen, counts = np.empty((2, len(rows)), np.int64)
        probabilities = np.empty(len(rows))
        distributions = np.empty((len(rows), min(arms.eligible_count, max_distribution_size)))
        results = {"probabilities": probabilities, "eligible_counts": counts, "distributions": distributions}
        with self._attach_batch(contexts=rows, arms=chosen, **results):
            for tile in dense.predict_in_tiles(self._learner.model, rows):
                self._dispatch(opcodes.SAMPLE_BATCH, tile.start, len(tile))
        ends, runs = [*(np.flatnonzero(counts[1:] != counts[:-1]) + 1), len(rows)], []
        for run in map(slice, [0, *ends[:-1]], ends, strict=True):
            count = counts[run.start]
            own = distributions[run, :count] if count <= max_distribution_size else None
            runs.append(SampledDecisions(chosen[run], probabilities[run], is_eligible.copy(), own))
            is_eligible[chosen[run.stop - 1]] = False  # a run ends when its last arm reaches its cap
        return runs

    def create_row_sampler(self, max_distribution_size: int) -> RowSampler:
        """Return a faster form of `sample_decisions` for single rows. It replaces any earlier one."""
        return RowSampler(self._dispatcher, self._dispatch, max_distribution_size)

    def sample_ranking(self, slot_count: int) -> list[RankedDecision]:
        """Draw distinct arms for the context of `contexts.set_context`. Call `check_slot_count` first.

        Each decision counts toward caps, and as pending by its placement's weight. They are returned in the
        order of drawing. Set the eligible arms or the candidates again before the next decision.
        """
        arms = self._learner.arms
        is_eligible, decisions = np.zeros(len(self.arm_names), bool), []
        is_eligible[arms.eligible_arms[: arms.eligible_count]] = True
        for arm, probability, distribution, placement in self._fill_slots(slot_count, is_tracked=False):
            decisions.append(RankedDecision(arm, probability, distribution, is_eligible.copy(), placement))
            is_eligible[arm] = False
        return decisions

    def _fill_slots(
        self, slot_count: int, *, is_tracked: bool
    ) -> Iterator[tuple[int, float, Floats, Placement]]:
        """Yield each draw's arm, its probability, every arm's probability, and its placement."""
        self.eligible_names = (object(),)  # matches no argument, so the next `set_eligible` resets the arms
        current, previous = self._dispatcher.probabilities[0, : len(self.arm_names)], None
        plan = self.slots.plan_slots(slot_count)
        for index, (_, weight) in enumerate(plan):
            if slot_count > 1:
                factors = UPPER_SLOT_FACTORS if index + 1 < slot_count else LAST_SLOT_FACTORS
                self._learner.temperature_factor, self._learner.bonus_factor = factors
            arm, _, probability = self._dispatch(opcodes.FILL_SLOT, is_tracked, weight)
            previous_probability = 0.0 if previous is None else previous.item(arm)
            previous = current.copy()
            yield arm, probability, previous, build_placement(plan, index, probability, previous_probability)

    def compute_probabilities(self) -> dict[Any, float]:
        """Return each live arm's probability by name, for the context of `contexts.set_context`."""
        self._dispatch(opcodes.WRITE_PROBABILITIES, 0, 0.0)
        probabilities = self._dispatcher.probabilities[0].tolist()
        arms = zip(self.arm_names, probabilities, self._learner.arms.is_live.tolist(), strict=False)
        return {name: probability for name, probability, is_live in arms if is_live}

    def compute_estimates(self) -> pl.DataFrame:
        """Return `arm`, `count`, `mean`, `low` and `high`, for the context of `contexts.set_context`."""
        self._dispatch(opcodes.WRITE_ESTIMATES, 0, 0.0)
        counts, means, lows, highs = self._dispatcher.estimates[:, : len(self.arm_names)].copy()
        if self.spec.minimize:
            means, lows, highs = map(self._orient_rewards, (means, highs, lows))
        return pl.DataFrame(
            {
                "arm": pl.Series(self.arm_names, strict=False),
                "count": counts,
                "mean": means,
                "low": lows,
                "high": highs,
            }
        )

    def predict_means(self, rows: Floats) -> Floats:
        """Return the expected rewards, by row and arm."""
        predictor = self._create_predictor(rows, None)
        bind(predictor.write_means)()
        return self._orient_rewards(predictor.results)

    def predict_probabilities(self, rows: Floats, is_eligible: Flags | None, use_count: float) -> Floats:
        """Return the probabilities by row and arm, as precisely as for `use_count` decisions in each row."""
        predictor = self._create_predictor(rows, is_eligible)
        bind(predictor.write_probabilities)(use_count)
        return predictor.results

    def replay_log(
        self,
        rows: Floats,
        is_eligible: Flags | None,
        *,
        arms: Ints,
        rewards: Floats,
        probabilities: Floats,
        min_probability: float,
        random_state: int,
        chunks: Iterable[slice],
    ) -> ReplayTotals:
        """Run a copy of the learner on a log by rejection sampling, one of `chunks` at a time."""
        replay = Replay(
            learner=self._learner.clone(),
            contexts=rows,
            is_eligible=np.zeros((0, 0), np.bool_) if is_eligible is None else is_eligible,
            arms=arms,
            rewards=self._orient_rewards(rewards),
            probabilities=probabilities,
            min_probability=min_probability,
        )
        replay.learner.rng.counter = random_state
        replay_rows = bind(replay.replay_rows)
        for chunk in chunks:
            replay_rows(chunk.start, chunk.stop)
        sums = float(replay.accepted_count), float(replay.reward_total), float(replay.reward_squares)
        return ReplayTotals(sums[0], *self._orient_sums(*sums))

    def _create_predictor(self, rows: Floats, is_eligible: Flags | None) -> BatchPredictor:
        arm_count = len(self.arm_names)
        return BatchPredictor(
            learner=self._learner,
            contexts=rows,
            is_eligible=np.zeros((0, 0), np.bool_) if is_eligible is None else is_eligible,
            results=np.empty((len(rows), arm_count)),
            scratch=np.empty(arm_count),
        )
