"""A `Summary`, or one audience's part of it, as NumPy arrays."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from kuji.analysis.numerics import IndexArray, divide_or_zero
from kuji.analysis.propensities import SUM_TOLERANCE
from kuji.analysis.report.pairs import BAND_COUNT, PAIR_SUM_COLUMNS, PairSums, check_arm_count
from kuji.analysis.report.summary import CELL_SUM_COLUMNS, Summary
from kuji.analysis.report.sums import OUTCOME_COLUMNS, WEIGHTED_COLUMNS, OutcomeSums, WeightedSums
from kuji.arrays import Floats


@dataclass(frozen=True)
class Strata:
    """Each array has a row for each stratum, which is a period and an audience, and a column for each arm."""

    arm_names: list[str]
    summary: Summary
    outcomes: OutcomeSums
    late_rewards: Floats
    logged_counts: Floats  # of the outcomes that have a propensity
    weighted: WeightedSums  # by inverse propensity
    expected_counts: Floats  # under the logged distributions
    count_variances: Floats  # likewise

    @classmethod
    def from_summary(cls, summary: Summary, arm_names: list[str]) -> Self:
        check_arm_count(len(arm_names))
        cells = summary.cells
        strata = cells.select(pl.struct("period", "audience").rank("dense") - 1).to_series().to_numpy()
        shape = strata.max(initial=0) + 1, len(arm_names)
        indices = strata, _encode_arms(cells["arm"], arm_names)
        arrays = _scatter_columns(cells.select(CELL_SUM_COLUMNS), indices, shape)
        sums = dict(zip(CELL_SUM_COLUMNS, arrays, strict=True))
        return cls(
            arm_names,
            summary,
            outcomes=OutcomeSums._make(sums[name] for name in OUTCOME_COLUMNS),
            late_rewards=sums["late_reward"],
            logged_counts=sums["logged"],
            weighted=WeightedSums._make(sums[name] for name in WEIGHTED_COLUMNS),
            expected_counts=sums["expected"],
            count_variances=sums["expected_variance"],
        )

    @property
    def has_periods(self) -> bool:
        return bool((self.summary.cells["period"] != "").any())

    @property
    def has_propensities(self) -> bool:
        """Whether every outcome has its own arm's probability."""
        return self._matches_outcome_count(self.logged_counts)

    @property
    def has_distributions(self) -> bool:
        """Whether every outcome has every arm's probability."""
        return self._matches_outcome_count(self.expected_counts)

    @property
    def is_deterministic(self) -> bool:
        """Whether every propensity is 1."""
        return self.has_propensities and self._matches_outcome_count(self.weighted.weights)

    def list_audiences(self) -> list[str]:
        return self.summary.cells["audience"].unique(maintain_order=True).to_list()

    def select_audience(self, audience: str) -> Self:
        cells, pairs = (frame.filter(audience=audience) for frame in (self.summary.cells, self.summary.pairs))
        return self.from_summary(Summary(cells, pairs), self.arm_names)

    def merge_audiences(self) -> Self:
        cells = self.summary.cells.with_columns(audience=pl.lit(""))
        return self.from_summary(Summary(cells, self.summary.pairs), self.arm_names)

    def build_pair_sums(self) -> PairSums:
        pairs, arm_count = self.summary.pairs, len(self.arm_names)
        arms, rivals = (_encode_arms(pairs[name], self.arm_names) for name in ("arm", "rival"))
        indices, shape = (arms, rivals, pairs["band"].to_numpy()), (arm_count, arm_count, BAND_COUNT)
        return PairSums(*_scatter_columns(pairs.select(PAIR_SUM_COLUMNS), indices, shape))

    def find_constant_propensities(self) -> Floats | None:
        """Return the propensities by stratum and arm, or None if they vary within a stratum."""
        counts, weights = self.outcomes.counts, self.weighted.weights
        propensities = divide_or_zero(counts, weights)
        # The Cauchy-Schwarz inequality is an equality only for constant weights.
        is_constant = np.allclose(counts * self.weighted.squared_weights, weights**2, rtol=1e-9, atol=0)
        is_distribution = (propensities.sum(axis=1) <= 1 + SUM_TOLERANCE).all()
        return propensities if self.has_propensities and is_constant and is_distribution else None

    def has_one_split(self) -> bool:
        """Whether each arm has the same propensity in all its outcomes, and these form a distribution."""
        cells = self.summary.cells.with_columns(period=pl.lit(""), audience=pl.lit(""))
        return self.from_summary(Summary(cells), self.arm_names).find_constant_propensities() is not None

    def _matches_outcome_count(self, counts: Floats) -> bool:
        return bool(abs(counts.sum() - self.outcomes.counts.sum()) < 0.5)


def _encode_arms(arms: pl.Series, arm_names: list[str]) -> IndexArray:
    return arms.cast(pl.Enum(arm_names)).to_physical().to_numpy().astype(np.intp)


def _scatter_columns(
    columns: pl.DataFrame, indices: tuple[IndexArray, ...], shape: tuple[int, ...]
) -> Floats:
    """For each column, add its values at `indices` into an array of `shape`. Return the arrays stacked."""
    flat_indices = np.ravel_multi_index(indices, shape)
    sums = [np.bincount(flat_indices, column.to_numpy(), np.prod(shape)) for column in columns]
    return np.array(sums, dtype=float).reshape(-1, *shape)
