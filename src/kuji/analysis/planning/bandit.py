"""Forecasts what a bandit earns on a design, and when it gets a verdict.

It simulates Thompson sampling on normal batch means, so its time does not depend on the traffic, and it
compiles nothing. `benchmarks/planning.py` compares it with the real policy and the real report.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kuji.analysis.planning.power import MAX_Z_SCORE, Design
from kuji.arrays import Floats, Singles

FLOOR = 0.1  # without one, the rivals get so little traffic that a verdict may never come
POLICY = f"thompson:floor={FLOOR}"
_RUN_COUNT, _POSTERIOR_DRAW_COUNT = 1_000, 24
_FIRST_BATCH_FRACTION = 0.01  # of the planned decisions
_BATCH_GROWTH = 1.05
_MAX_HORIZON_RATIO = 200
_CRITICAL_VALUE_COUNT = 16


@dataclass(frozen=True)
class BanditForecast:
    """What a bandit would do in place of the even split.

    Attributes:
        policy: The policy that was assumed.
        gain: The expected total reward that it earns over the even split in the planned decisions. With
            `minimize`, the reward that it saves.
        best_arm_share: The expected share of those decisions that go to the best arm.
        decision_count: The decisions that its sequential verdict needs for the planned power, or None if
            that is over 200 times the planned number.
        day_count: The same in days, or None without `daily_traffic`.
    """

    policy: str
    gain: float
    best_arm_share: float
    decision_count: int | None
    day_count: int | None


class BanditCurve(NamedTuple):
    """The state after each batch, averaged over runs."""

    decision_counts: Floats
    powers: Floats
    best_arm_counts: Floats

    def find_decision_count(self, power: float) -> int | None:
        """Interpolate, and round to the two significant digits that the simulation supports."""
        if not (self.powers >= power).any():
            return None
        last = int((self.powers >= power).argmax())
        batches = slice(max(last - 1, 0), last + 1)
        return int(float(f"{np.interp(power, self.powers[batches], self.decision_counts[batches]):.2g}"))


def simulate_bandit(design: Design, planned_count: int) -> BanditCurve:
    """Run until every run has a verdict, but at least for `planned_count` decisions. Arm 0 is the best."""
    design, arm_count, rng = design.with_final(False), design.arm_count, np.random.default_rng(0)
    max_count = _MAX_HORIZON_RATIO * planned_count
    arm_sizes = np.geomspace(max(planned_count / arm_count / 100, 1), max_count, _CRITICAL_VALUE_COUNT)
    critical_z_scores = np.nan_to_num(list(map(design.find_critical_z_score, arm_sizes)), posinf=MAX_Z_SCORE)
    true_means = design.effect_size * np.eye(arm_count)[0]
    posterior_noise = rng.standard_normal((_RUN_COUNT, _POSTERIOR_DRAW_COUNT, arm_count), np.float32)
    shares = np.full((_RUN_COUNT, arm_count), 1 / arm_count)
    counts, reward_sums = np.zeros((2, _RUN_COUNT, arm_count))
    # The report compares two arms on the traffic that they share, by their overlap weights.
    information, weighted_differences = np.zeros((2, _RUN_COUNT, arm_count - 1))

    total_count, batch_size, power, rows = 0.0, _FIRST_BATCH_FRACTION * planned_count, 0.0, []
    while total_count < planned_count or (power < 1 and total_count < max_count):
        batch_counts = batch_size * shares
        batch_means = true_means + rng.standard_normal(shares.shape) / np.sqrt(batch_counts)
        counts += batch_counts
        reward_sums += batch_counts * batch_means
        batch_information = 1 / (1 / batch_counts[:, :1] + 1 / batch_counts[:, 1:])
        information += batch_information
        weighted_differences += batch_information * (batch_means[:, :1] - batch_means[:, 1:])
        thresholds = np.interp(np.log(2 * information), np.log(arm_sizes), critical_z_scores)
        power = float((weighted_differences >= thresholds * np.sqrt(information)).all(axis=1).mean())
        total_count += batch_size
        rows.append((total_count, power, counts[:, 0].mean()))
        batch_size = max(batch_size, (_BATCH_GROWTH - 1) * total_count)
        shares = _compute_shares(counts, reward_sums, posterior_noise[rng.permutation(_RUN_COUNT)])
    return BanditCurve(*np.array(rows).T)


def summarize_curve(
    curve: BanditCurve, design: Design, planned_count: int, power: float, daily_traffic: float | None
) -> BanditForecast:
    best_arm_share = (
        float(np.interp(planned_count, curve.decision_counts, curve.best_arm_counts)) / planned_count
    )
    extra_count = (best_arm_share - 1 / design.arm_count) * planned_count
    decision_count = curve.find_decision_count(power)
    return BanditForecast(
        policy=POLICY,
        gain=extra_count * abs(design.best_mean - design.baseline),
        best_arm_share=best_arm_share,
        decision_count=decision_count,
        day_count=count_days(decision_count, daily_traffic),
    )


def count_days(decision_count: int | None, daily_traffic: float | None) -> int | None:
    """Round up. Return None if either argument is None."""
    if decision_count is None or daily_traffic is None:
        return None
    return math.ceil(decision_count / daily_traffic)


def _compute_shares(counts: Floats, reward_sums: Floats, posterior_noise: Singles) -> Floats:
    """Return each run's shares: how often each arm has the best posterior draw, mixed with the floor."""
    run_count, arm_count = counts.shape
    means, deviations = (each.astype(np.float32)[:, None] for each in (reward_sums / counts, counts**-0.5))
    best_arms = (means + deviations * posterior_noise).argmax(axis=-1) + arm_count * np.arange(run_count)[
        :, None
    ]
    win_counts = np.bincount(best_arms.ravel(), minlength=counts.size).reshape(counts.shape)
    return np.asarray(FLOOR / arm_count + (1 - FLOOR) * win_counts / _POSTERIOR_DRAW_COUNT)
