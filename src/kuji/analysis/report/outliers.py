"""Finds amounts so extreme that one of them could decide the leader, and removes their influence on it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from kuji.analysis.report.e_values import MIN_EFFECTIVE_SIZE
lazy from kuji.analysis.report.result import Report

_MAX_OUTLIERS = 10
_MIN_GAP_RATIO = 4  # of an outlier's distance from the median to that of the next amount
_MIN_STANDARD_ERRORS = 0.5  # by which an outlier moves the mean of an arm of average size
_MIN_VARIANCE_RATIO = 10  # of a sum that seems to hold an outlier to the other sums


class Outlier(NamedTuple):
    """An extreme amount.

    Attributes:
        arm: The arm that received it.
        value: The amount.
        cap: The value that replaces it for the leader and the chances. None if `value` is only inferred from
            sums, in which case no chances are given.
    """

    arm: str
    value: float
    cap: float | None


def cap_outliers(rows: pl.DataFrame) -> tuple[pl.DataFrame, tuple[Outlier, ...]]:
    """Return `rows`, which are single outcomes, winsorized, and the outliers, largest first."""
    rewards = rows["reward"].to_numpy()
    deviations = rewards - rows["reward"].median()
    if np.count_nonzero(deviations) < MIN_EFFECTIVE_SIZE + _MAX_OUTLIERS:
        return rows, ()
    distances = np.abs(deviations)
    extremes = np.argpartition(distances, -_MAX_OUTLIERS - 1)[-_MAX_OUTLIERS - 1 :]
    extremes = extremes[np.argsort(-distances[extremes], kind="stable")]
    sorted_distances = distances[extremes]
    gaps = np.flatnonzero(sorted_distances[:-1] >= _MIN_GAP_RATIO * sorted_distances[1:])
    for last in gaps[::-1]:
        indices = extremes[: last + 1]
        others = np.delete(rewards, indices)
        arm_squares = others.var() * len(others) / rows["arm"].n_unique()
        if sorted_distances[last] ** 2 >= _MIN_STANDARD_ERRORS**2 * arm_squares:
            caps = rewards[indices].clip(others.min(), others.max())
            outliers = map(
                Outlier, rows["arm"].gather(indices), rewards[indices].tolist(), caps.tolist(), strict=True
            )
            capped_rows = rows.with_columns(pl.col("reward").clip(others.min(), others.max()))
            if "reward_squares" in rows.columns:
                capped_rows = capped_rows.with_columns(reward_squares=pl.col("reward") ** 2)
            return capped_rows, tuple(outliers)
    return rows, ()


def merge_capped_report(report: Report, capped: Report) -> Report:
    """Keep `report`'s rates and lifts, and take the leader from `capped`. A verdict must hold in both."""
    winner = report.winner if report.winner == capped.winner else None
    is_ruled_out = report.arms["ruled_out"] & capped.arms["ruled_out"]
    is_confirmed = report.arms["status"] == capped.arms["status"]
    arms = report.arms.with_columns(
        capped.arms["probability_best"],
        ruled_out=is_ruled_out,
        status=pl.when(is_confirmed).then("status").otherwise(pl.lit("running")),
    )
    audiences = {
        name: merge_capped_report(audience, capped.audiences[name])
        for name, audience in report.audiences.items()
    }
    return replace(
        report,
        winner=winner,
        leader=capped.leader,
        arms=arms,
        expected_loss=capped.expected_loss,
        p_value=report.p_value and capped.p_value and max(report.p_value, capped.p_value),
        traffic_needed=capped.traffic_needed,
        traffic_needed_even=capped.traffic_needed_even,
        starved=capped.starved,
        changes=capped.changes,
        audiences=audiences,
    )


def _infer_outlier(cells: pl.DataFrame) -> Outlier | None:
    """Return the single amount that would explain one sum's excess variance, if that excess dominates.

    Args:
        cells: As in `Summary`.
    """
    cells = cells.filter(pl.col("count") > 1)
    counts, rewards, squares = (cells[name].to_numpy() for name in ("count", "reward", "reward_squares"))
    if len(cells) < 2 or np.isnan(squares).any():
        return None
    residuals = np.maximum(squares - rewards**2 / counts, 0)
    index = int(residuals.argmax())
    other_count, other_reward, other_squares, other_residuals = (
        np.delete(sums, index).sum() for sums in (counts, rewards, squares, residuals)
    )
    expected_residuals = counts[index] * other_residuals / other_count
    has_enough_rewards = other_reward**2 >= MIN_EFFECTIVE_SIZE * other_squares
    min_residuals = max(_MIN_VARIANCE_RATIO * expected_residuals, other_residuals)
    if not (has_enough_rewards and residuals[index] > min_residuals > 0):
        return None
    mean, distance = rewards[index] / counts[index], np.sqrt(residuals[index] - expected_residuals)
    is_negative = mean < other_reward / other_count - distance / counts[index] / 2
    return Outlier(cells["arm"][index], float(mean - distance if is_negative else mean + distance), None)


def apply_inferred_outlier(report: Report, cells: pl.DataFrame) -> Report:
    """If `cells` suggest an outlier, withhold the chances, and a leader whose lead is within its effect."""
    has_open_lead = report.leader is not None and report.winner is None and not report.obstacle
    if not (has_open_lead and (outlier := _infer_outlier(cells))):
        return report
    rivals = report.arms.filter(pl.col("arm") != report.leader, status="running")["adjusted"].drop_nulls()
    leader_mean = report.arms.filter(arm=report.leader)["adjusted"].item()
    effect = abs(outlier.value) / report.arms.filter(arm=outlier.arm)["count"].item()
    has_clear_lead = ((rivals - leader_mean) * (1 if report.minimize else -1) > effect).all()
    return replace(
        report,
        leader=report.leader if has_clear_lead else None,
        arms=report.arms.with_columns(probability_best=pl.lit(None, pl.Float64)),
        expected_loss=None,
        traffic_needed=None,
        traffic_needed_even=None,
        outliers=(outlier,),
    )
