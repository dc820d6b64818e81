"""Detects a change of the traffic split from the order of a table's rows."""

import numpy as np
import polars as pl
from scipy.special import chdtrc

from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.arrays import Floats

_MAX_SEGMENT_COUNTS = (4, 32, 256)  # few segments detect a small lasting change, and many a large brief one
_ALPHA = 1e-4  # for each of those tests
_MIN_SEGMENT_ROWS_PER_ARM = 25
_MIN_EXPECTED_COUNT = 5
_MIN_SINGLE_ROW_RUN_FRACTION = 0.1  # a random order has far more runs of length 1


def detect_split_change(rows: pl.DataFrame) -> bool:
    """Whether the arms' frequencies differ among consecutive segments of one period and audience."""
    keys: list[str] = [name for name in ("period", "audience") if name in rows.columns]
    if "count" in rows.columns:
        return not keys and _detect_change_between_cycles(_get_codes(rows["arm"]), rows["count"].to_numpy())
    if rows["reward"].is_sorted() or rows["reward"].is_sorted(descending=True):
        keys.append("reward")  # otherwise the better arm would be more frequent at one end
    strata, arms = np.zeros(len(rows), np.intp), _get_codes(rows["arm"])
    if keys:
        strata = _get_codes(rows.select(pl.struct(pl.col(keys).to_physical()).rank("dense") - 1).to_series())
        order = np.argsort(strata, kind="stable")
        strata, arms = strata[order], arms[order]
    if _is_sorted_by_arm(arms):
        return False
    stratum_sizes, arm_count = np.bincount(strata), int(arms.max()) + 1
    indices_in_stratum = np.arange(len(arms)) - _compute_offsets(stratum_sizes)[strata]
    for max_segment_count in _MAX_SEGMENT_COUNTS:
        segment_counts = (stratum_sizes // (_MIN_SEGMENT_ROWS_PER_ARM * arm_count)).clip(1, max_segment_count)
        segments = indices_in_stratum * segment_counts[strata] // stratum_sizes[strata]
        segments += _compute_offsets(segment_counts)[strata]
        counts = np.bincount(segments * arm_count + arms, minlength=segment_counts.sum() * arm_count)
        if _rejects_homogeneity(counts.reshape(-1, arm_count).astype(float), segment_counts):
            return True
    return False


def _get_codes(cells: pl.Series) -> IndexArray:
    return cells.to_physical().to_numpy().astype(np.intp)


def _compute_offsets(group_sizes: IndexArray) -> IndexArray:
    """Return the first index of each of some consecutive groups."""
    return group_sizes.cumsum() - group_sizes


def _is_sorted_by_arm(arms: IndexArray) -> bool:
    """Whether rows are grouped by arm, overall or within groups such as countries, and so not by time."""
    run_lengths = np.diff(np.flatnonzero(np.diff(arms, prepend=-1, append=-1)))
    has_one_run_per_arm = len(run_lengths) == arms.max() + 1
    return has_one_run_per_arm or bool((run_lengths == 1).mean() < _MIN_SINGLE_ROW_RUN_FRACTION)


def _detect_change_between_cycles(arms: IndexArray, counts: Floats) -> bool:
    """If summed rows cycle through the arms in a fixed order, each cycle is probably a period."""
    arm_count = int(arms.max()) + 1
    if len(arms) % arm_count or (arms.reshape(-1, arm_count) != np.arange(arm_count)).any():
        return False
    return _rejects_homogeneity(counts.reshape(-1, arm_count), np.array([len(arms) // arm_count]))


def _rejects_homogeneity(counts: Floats, segment_counts: IndexArray) -> bool:
    """Apply Pearson's test to `counts` by segment and arm. Each stratum spans `segment_counts` rows."""
    arm_totals = np.add.reduceat(counts, _compute_offsets(segment_counts)).repeat(segment_counts, axis=0)
    stratum_sizes, segment_sizes = arm_totals.sum(axis=1, keepdims=True), counts.sum(axis=1, keepdims=True)
    shares = divide_or_zero(arm_totals, stratum_sizes)
    expected = segment_sizes * shares
    is_tested = expected >= _MIN_EXPECTED_COUNT
    degrees_of_freedom = ((1 - shares) * (1 - divide_or_zero(segment_sizes, stratum_sizes)))[is_tested].sum()
    chi_squared = divide_or_zero((counts - expected) ** 2, expected)[is_tested].sum()
    return bool(degrees_of_freedom > 0 and chdtrc(max(degrees_of_freedom, 1), chi_squared) < _ALPHA)
