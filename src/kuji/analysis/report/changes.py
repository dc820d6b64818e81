"""Finds the arms whose rates changed relative to the others, apart from a level that all arms share."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from kuji.analysis.period_effects import fit_period_effects
from kuji.arrays import Floats, Ints

_FALSE_ALARM_RATE = 0.005  # of one report, over all arms and periods
_MIN_RELATIVE_CHANGE = 1.2  # a smaller one may come from a split that moved within a period
_MAX_CHANGES, _MAX_CANDIDATES = 5, 8
_FIT_ITERATIONS = 30
_RATIOS = np.exp(np.sinh(np.linspace(-4, 4, 81)) / 4)[:, None]  # of an arm's rate to its fitted one


class ArmChange(NamedTuple):
    """An arm whose rate changed.

    Attributes:
        arm: Its name.
        period: The first period with the new rate. The change may have come late in the period before.
        before: Its rate in the earlier periods, since any earlier change.
        after: Its rate from then on, until any later change.
    """

    arm: str
    period: str
    before: float
    after: float


class _Cells(NamedTuple):
    """A row for each period, audience and arm. Rewards are in units whose variance equals their mean."""

    periods: Ints
    strata: Ints  # a period and an audience
    audiences: Ints
    counts: Floats
    rewards: Floats


def find_arm_changes(cells: pl.DataFrame, period_names: list[str]) -> tuple[ArmChange, ...]:
    """Split one arm's timeline at a time, while a likelihood ratio test finds a change.

    Args:
        cells: As in `Summary`.
        period_names: The periods, in chronological order.
    """
    cells = cells.filter(pl.col("count") > 0)
    counts, rewards, squares = (cells[name].to_numpy() for name in ("count", "reward", "reward_squares"))
    if len(period_names) < 2 or (rewards < 0).any() or not rewards.any() or np.isnan(squares).any():
        return ()
    periods = cells["period"].cast(pl.Enum(period_names)).to_physical().to_numpy().astype(np.int64)
    audiences, segments = (
        np.unique(cells[name].to_numpy(), return_inverse=True)[1] for name in ("audience", "arm")
    )
    strata = np.unique(periods * (audiences.max() + 1) + audiences, return_inverse=True)[1]
    data = _Cells(periods, strata, audiences, counts, rewards * rewards.sum() / squares.sum())
    threshold = math.log((segments.max() + 1) * len(period_names) / _FALSE_ALARM_RATE)
    splits: list[tuple[int, str]] = []
    while len(splits) < _MAX_CHANGES and (split := _find_best_split(data, segments, threshold)):
        segment, period = split
        is_later = (segments == segment) & (periods >= period)
        splits.append((period, cells["arm"][int(is_later.argmax())]))
        segments = np.where(is_later, segments.max() + 1, segments)

    def compute_rate(arm: str, period: int, *, is_later: bool) -> float:
        rows = np.flatnonzero((cells["arm"] == arm).to_numpy() & ((periods >= period) == is_later))
        nearest_row = rows[np.abs(periods[rows] - period).argmin()]
        is_in_segment = segments == segments[nearest_row]
        return float(rewards[is_in_segment].sum() / counts[is_in_segment].sum())

    return tuple(
        ArmChange(
            arm,
            period_names[period],
            compute_rate(arm, period, is_later=False),
            compute_rate(arm, period, is_later=True),
        )
        for period, arm in sorted(splits)
    )


def _find_best_split(data: _Cells, segments: Ints, threshold: float) -> tuple[int, int] | None:
    """Return the segment, which is a part of one arm's timeline, and the period at which it changes."""
    groups = segments * (data.audiences.max() + 1) + data.audiences
    rates, _ = fit_period_effects(groups, data.strata, data.counts, data.rewards, 1e-6, _FIT_ITERATIONS)
    exposures = data.counts * rates[groups] + 1e-12
    shares = exposures / np.bincount(data.strata, exposures)[data.strata]
    stratum_rewards = np.bincount(data.strata, data.rewards)[data.strata]
    expected = stratum_rewards * shares
    misfits = np.bincount(segments, (data.rewards - expected) ** 2 / (expected * (1 - shares) + 1))
    best_split, best_score = None, 0.0
    for segment in np.argsort(-misfits)[:_MAX_CANDIDATES].tolist():
        rows = np.flatnonzero(segments == segment)
        rows = rows[np.argsort(data.periods[rows], kind="stable")]
        starts = np.flatnonzero(np.diff(data.periods[rows])) + 1  # the first row after each possible split
        if not len(starts):
            continue
        # Given a stratum's reward, the arm's part of it is binomial.
        terms = data.rewards[rows] * np.log(_RATIOS) - stratum_rewards[rows] * np.log1p(
            shares[rows] * (_RATIOS - 1)
        )
        sums = terms.cumsum(axis=1)
        earlier, later = sums[:, starts - 1], sums[:, -1:] - sums[:, starts - 1]
        evidence = earlier.max(axis=0) + later.max(axis=0) - sums[:, -1].max()
        best = int(evidence.argmax())
        log_change = math.log(_RATIOS[later[:, best].argmax(), 0] / _RATIOS[earlier[:, best].argmax(), 0])
        if evidence[best] < threshold or abs(log_change) < math.log(_MIN_RELATIVE_CHANGE):
            continue
        # An arm's fall is also the rise of its rivals, so prefer the one whose own rate moved that way.
        parts = np.split(rows, [starts[best]])
        before, after = ((data.rewards[part].sum() + 1) / (exposures[part].sum() + 1) for part in parts)
        score = evidence[best] * np.clip(math.log(after / before) / log_change, 0.05, 1)
        if score > best_score:
            best_split, best_score = (segment, int(data.periods[rows[starts[best]]])), score
    return best_split
