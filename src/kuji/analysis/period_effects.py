"""Removes the effect of periods in which all arms' rates were high or low."""

import numpy as np
import polars as pl

from kuji.arrays import Floats, Ints

_FIT_ITERATIONS = 200
_PRIOR_REWARD_COUNT = 2  # pseudo-rewards that shrink the effect of a period with little data toward none


def fit_period_effects(
    cells: Ints, periods: Ints, counts: Floats, rewards: Floats, prior_reward: float, iteration_count: int
) -> tuple[Floats, Floats]:
    """Fit reward = count · cell rate · period effect. Return the rates, and the effects, whose mean is 1."""
    cell_rewards, period_rewards = np.bincount(cells, rewards), np.bincount(periods, rewards)
    rates, effects = np.ones(len(cell_rewards)), np.ones(len(period_rewards))
    for _ in range(iteration_count):
        rates = cell_rewards / np.bincount(cells, counts * effects[periods]).clip(1e-9)
        expected_rewards = np.bincount(periods, counts * rates[cells])
        effects = (period_rewards + prior_reward) / (expected_rewards + prior_reward)
        effects *= counts.sum() / (counts @ effects[periods])
    return rates, effects


def _fit_period_offsets(cells: Ints, periods: Ints, counts: Floats, rewards: Floats) -> Floats:
    """Fit reward = count · (cell mean + period offset) by backfitting. Return the offsets, with mean 0."""
    cell_counts = np.bincount(cells, counts).clip(1e-9)
    period_counts = np.bincount(periods, counts) + _PRIOR_REWARD_COUNT
    offsets: Floats = np.zeros(len(period_counts))
    for _ in range(_FIT_ITERATIONS):
        means = np.bincount(cells, rewards - counts * offsets[periods]) / cell_counts
        offsets = np.bincount(periods, rewards - counts * means[cells]) / period_counts
        offsets -= counts @ offsets[periods] / counts.sum()
    return offsets


def remove_period_effects(rows: pl.DataFrame, cell_keys: list[str]) -> pl.DataFrame:
    """Adjust the sums as if every period had been average, so that no arm gains from a good period.

    Effects are factors, which rescale `count`. If a sum is negative, they are offsets to each reward.
    """
    counts, rewards, squares = (rows[name].to_numpy() for name in ("count", "reward", "reward_squares"))
    if not rewards.any():
        return rows
    cells, periods = (
        rows.select(pl.struct(keys).rank("dense") - 1).to_series().to_numpy()
        for keys in (cell_keys, "period")
    )
    if (rewards < 0).any():
        offsets = _fit_period_offsets(cells, periods, counts, rewards)[periods]
        return rows.with_columns(
            reward=rewards - counts * offsets,
            reward_squares=np.maximum(squares - 2 * offsets * rewards + counts * offsets**2, 0),
        )
    prior_reward = _PRIOR_REWARD_COUNT * squares.sum() / rewards.sum()
    _, effects = fit_period_effects(cells, periods, counts, rewards, prior_reward, _FIT_ITERATIONS)
    # With fewer outcomes, these sums would imply a negative variance.
    min_counts = np.maximum(np.ceil(rewards**2 / squares.clip(1e-300) - 1e-6), counts > 0)
    return rows.with_columns(count=np.maximum((counts * effects[periods]).round(), min_counts))
