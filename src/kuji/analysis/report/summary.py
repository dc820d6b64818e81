"""`Summary`: the sufficient statistics for a report, in a size that does not grow with the log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl

from kuji.analysis.numerics import IndexArray
from kuji.analysis.propensities import DistributionError, check_distributions, decode_distributions
from kuji.analysis.report.pairs import PAIR_SUM_COLUMNS, check_arm_count, compute_pair_sums
from kuji.analysis.report.sums import OUTCOME_COLUMNS, WEIGHTED_COLUMNS, OutcomeSums, WeightedSums
from kuji.arrays import Floats
from kuji.errors import KujiError
from kuji.tables.objects import is_repetitive
from kuji.tables.table import get_category_names

# Database snapshots store these column names.
_STRATUM_KEYS = ("period", "audience")
_CELL_KEYS = dict.fromkeys([*_STRATUM_KEYS, "arm"], pl.String())
_PAIR_KEYS = {**dict.fromkeys(["audience", "arm", "rival"], pl.String()), "band": pl.Int64()}
_UNWEIGHTED_COLUMNS = (*OUTCOME_COLUMNS, "late_reward")
CELL_SUM_COLUMNS = (*_UNWEIGHTED_COLUMNS, "logged", *WEIGHTED_COLUMNS, "expected", "expected_variance")
_CELL_SCHEMA = pl.Schema({**_CELL_KEYS, **dict.fromkeys(CELL_SUM_COLUMNS, pl.Float64())})
_PAIR_SCHEMA = pl.Schema({**_PAIR_KEYS, **dict.fromkeys(PAIR_SUM_COLUMNS, pl.Float64())})

_CANCELLATION_TOLERANCE = 1e-13  # a sum this small relative to its largest term is rounding error


@dataclass(frozen=True, eq=False)
class Summary:
    """Two frames of keys and Float64 sums. `+` and `-` combine summaries key by key; `Summary()` is empty.

    Attributes:
        cells: A row for each period, audience and arm. Its weights are inverse propensities, `logged` counts
            the outcomes that have one, and `expected` is the expected count under the rows' `probabilities`.
        pairs: A row for each audience, arm, rival and band of overlap weights. It needs `probabilities`.
    """

    cells: pl.DataFrame = field(default_factory=_CELL_SCHEMA.to_frame)
    pairs: pl.DataFrame = field(default_factory=_PAIR_SCHEMA.to_frame)

    def __add__(self, other: Self) -> Self:
        return type(self)(_merge_sums(self.cells, other.cells), _merge_sums(self.pairs, other.pairs))

    def __neg__(self) -> Self:
        return type(self)(*(frame.with_columns(-pl.col(pl.Float64)) for frame in (self.cells, self.pairs)))

    def __sub__(self, other: Self) -> Self:
        return self + -other

    def relabel(
        self, period: Mapping[str, str] | None = None, audience: Mapping[str, str] | None = None
    ) -> Self:
        """Rename periods and audiences.

        Args:
            period: A mapping from old names of periods to new ones. Other names are unchanged.
            audience: The same for audiences.

        Returns:
            A new summary, in which rows whose keys have become equal are merged.
        """
        periods = pl.col("period").replace(period or {})
        audiences = pl.col("audience").replace(audience or {})
        cells, pairs = self.cells.with_columns(periods, audiences), self.pairs.with_columns(audiences)
        return type(self)(_merge_sums(cells), _merge_sums(pairs))


def summarize(rows: pl.DataFrame) -> Summary:
    """Aggregate a batch of outcomes.

    Args:
        rows: A frame with `arm` and `reward`, the reward that arrived in time. Optional columns are `count`
            with `reward_squares`; `late_reward`; `period` and `audience`, as text; and either `probability`
            or `probabilities`, every arm's, as JSON text or a struct. A row with a `count` of 0 or less
            corrects earlier ones: its sums are the changes.

    Returns:
        The summary, which can be added to those of other batches.

    Raises:
        KujiError: A cell of `probabilities` is invalid. No other column is validated.
    """
    if rows.is_empty():
        return Summary()
    rows = _add_default_columns(rows)
    if "probabilities" not in rows.columns:
        propensities = rows["probability"].to_numpy() if "probability" in rows.columns else None
        return Summary(_sum_cells(rows, propensities))
    if not is_repetitive(rows["probabilities"]):
        return _summarize_with_distributions(rows)
    groups = rows.with_row_index("row_index").group_by(*_CELL_KEYS, "probabilities", maintain_order=True)
    grouped_rows = groups.agg(pl.col(*_UNWEIGHTED_COLUMNS).sum(), pl.first("row_index"))
    try:
        return _summarize_with_distributions(grouped_rows)
    except DistributionError as error:
        raise DistributionError(grouped_rows["row_index"][error.row_index], error.problem) from None


def summarize_shares(rows: pl.DataFrame, names: Sequence[str], shares: Floats) -> Summary:
    """Aggregate a batch of outcomes, with every arm's probability in a matrix.

    Args:
        rows: As for `summarize`. Columns of probabilities are ignored.
        names: The arms' distinct names.
        shares: The probabilities, with a row for each of `rows` and a column for each of `names`.

    Returns:
        The summary, which can be added to those of other batches.

    Raises:
        KujiError: `shares` has the wrong shape or an invalid row, or there are more than 300 names.
    """
    if rows.is_empty():
        return Summary()
    rows, arm_names, shares = _add_default_columns(rows), list(names), np.asarray(shares, dtype=float)
    check_arm_count(len(arm_names))
    if shares.shape != (len(rows), len(set(arm_names))):
        raise KujiError("shares needs a row for each row, and a column for each distinct name")
    arms = _find_arm_indices(rows["arm"], arm_names)
    totals = check_distributions(shares, arms)
    distributions = shares / totals[:, None]
    propensities = distributions[np.arange(len(arms)), arms]
    cells = _merge_sums(_sum_expected_counts(rows, arm_names, distributions), _sum_cells(rows, propensities))
    return Summary(cells, _sum_pairs(rows, arm_names, arms, distributions))


def _summarize_with_distributions(rows: pl.DataFrame) -> Summary:
    decoded = decode_distributions(rows["probabilities"])
    shares = decoded.fill_null(0.0).to_numpy(order="fortran").reshape(len(rows), decoded.width)
    return summarize_shares(rows, decoded.columns, shares)


def _add_default_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the optional keys and sums that are absent, and cast keys to Enum and sums to Float64."""
    reward = pl.col("reward").cast(pl.Float64)
    defaults = dict.fromkeys(_STRATUM_KEYS, pl.lit("", pl.Enum([""])))
    defaults |= {"count": pl.lit(1.0), "late_reward": pl.lit(0.0)}
    defaults["reward_squares"] = reward if "count" in rows.columns else reward * reward
    rows = rows.with_columns(**{name: value for name, value in defaults.items() if name not in rows.columns})
    keys = map(_cast_to_enum, rows.select(*_CELL_KEYS))
    return rows.with_columns(pl.col(*_UNWEIGHTED_COLUMNS).cast(pl.Float64), *keys)


def _cast_to_enum(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Enum and not cells.has_nulls():
        return cells
    text = cells.cast(pl.String).fill_null("")
    return text.cast(pl.Enum(text.unique(maintain_order=True)))


def _find_arm_indices(arms: pl.Series, arm_names: list[str]) -> IndexArray:
    """Return the index in `arm_names` of each value of an Enum series, or -1."""
    indices_by_name = {name: index for index, name in enumerate(arm_names)}
    indices_by_code = np.array([indices_by_name.get(name, -1) for name in get_category_names(arms)], np.intp)
    return indices_by_code.take(arms.to_physical().to_numpy())


def _get_outcome_sums(rows: pl.DataFrame) -> OutcomeSums:
    return OutcomeSums._make(rows[name].to_numpy() for name in OUTCOME_COLUMNS)


def _sum_cells(rows: pl.DataFrame, propensities: Floats | None) -> pl.DataFrame:
    keys, cell_indices = _factorize_keys(rows.select(*_CELL_KEYS))
    outcomes = _get_outcome_sums(rows)
    rewarded_rows = outcomes.find_rewarded_rows()
    rewarded, rewarded_indices = outcomes.select_rows(rewarded_rows), cell_indices[rewarded_rows]
    terms = {"count": outcomes.counts, "late_reward": rows["late_reward"].to_numpy()}
    rewarded_terms = {"reward": rewarded.rewards, "reward_squares": rewarded.reward_squares}
    if propensities is not None:
        weighted_counts = outcomes.counts / propensities
        terms |= {"w_count": weighted_counts, "ww_count": weighted_counts / propensities}
        weighted = WeightedSums.from_outcomes(rewarded, 1 / propensities[rewarded_rows])
        rewarded_terms |= {
            name: values for name, values in zip(WEIGHTED_COLUMNS, weighted, strict=True) if name not in terms
        }
    cells = keys.with_columns(
        pl.Series(name, np.bincount(indices, values, len(keys)))
        for indices, columns in ((cell_indices, terms), (rewarded_indices, rewarded_terms))
        for name, values in columns.items()
    )
    return _conform_cells(cells if propensities is None else cells.with_columns(logged="count"))


def _sum_expected_counts(rows: pl.DataFrame, arm_names: list[str], distributions: Floats) -> pl.DataFrame:
    """Return cells with the mean and variance of each arm's count under `distributions`."""
    strata, stratum_indices = _factorize_keys(rows.select(*_STRATUM_KEYS))

    def sum_by_stratum(terms: Floats) -> Floats | np.float64:
        return np.bincount(stratum_indices, terms) if len(strata) > 1 else terms.sum()

    counts = rows["count"].to_numpy()
    means, variances = np.zeros((2, len(strata), len(arm_names)))
    for arm, probabilities in enumerate(distributions.T):
        expected_counts = probabilities * counts
        means[:, arm] = sum_by_stratum(expected_counts)
        variances[:, arm] = sum_by_stratum(expected_counts * (1 - probabilities))
    cells = strata.join(pl.DataFrame({"arm": arm_names}), how="cross", maintain_order="left_right")
    return _conform_cells(cells.with_columns(expected=means.ravel(), expected_variance=variances.ravel()))


def _sum_pairs(
    rows: pl.DataFrame, arm_names: list[str], arms: IndexArray, distributions: Floats
) -> pl.DataFrame:
    audiences, audience_indices = _factorize_keys(rows.select("audience"))
    outcomes, names, frames = _get_outcome_sums(rows), pl.Series(arm_names), []
    for index, audience in enumerate(audiences.to_series()):
        selection = np.flatnonzero(audience_indices == index) if len(audiences) > 1 else slice(None)
        sums = compute_pair_sums(arms[selection], distributions[selection], outcomes.select_rows(selection))
        pair_arms, rivals, bands = nonzero_indices = np.nonzero(np.any(sums, axis=0))
        columns = {
            "audience": [audience] * len(bands),
            "arm": names.gather(pair_arms),
            "rival": names.gather(rivals),
            "band": bands,
            **{name: values[nonzero_indices] for name, values in zip(PAIR_SUM_COLUMNS, sums, strict=True)},
        }
        frames.append(pl.DataFrame(columns, schema=_PAIR_SCHEMA))
    return pl.concat(frames)


def _factorize_keys(keys: pl.DataFrame) -> tuple[pl.DataFrame, IndexArray]:
    """Return the distinct rows of some Enum columns in first-seen order, and each row's index among them."""
    varying_codes, sizes = [], []
    for column in keys:
        codes = column.to_physical().to_numpy()
        if (size := int(codes.max()) + 1) > 1:
            varying_codes.append(codes)
            sizes.append(size)
    if not varying_codes:
        return keys.head(1), np.zeros(len(keys), np.intp)
    combined_codes = np.ravel_multi_index(varying_codes, sizes)
    if combined_codes.max() > len(keys):  # too sparse for a lookup table
        combined_codes = np.unique_inverse(combined_codes).inverse_indices
    first_rows = pl.Series(combined_codes).arg_unique().sort().to_numpy()
    indices_by_code = np.zeros(combined_codes.max() + 1, np.intp)
    indices_by_code[combined_codes[first_rows]] = np.arange(len(first_rows))
    return keys[first_rows], indices_by_code[combined_codes]


def _conform_cells(cells: pl.DataFrame) -> pl.DataFrame:
    """Cast to `_CELL_SCHEMA`, with zeros for absent sums."""
    cells = cells.select(name if name in cells.columns else pl.lit(0.0).alias(name) for name in _CELL_SCHEMA)
    return cells.cast(_CELL_SCHEMA)


def _merge_sums(*frames: pl.DataFrame) -> pl.DataFrame:
    """Add the frames' sums key by key."""
    rows, sums, had_data = pl.concat(frames), pl.col(pl.Float64), pl.col("had_data")
    keys = rows.select(pl.exclude(pl.Float64)).columns
    exceeds_rounding_error = sums.sum().abs() > _CANCELLATION_TOLERANCE * sums.abs().max()
    merged = (
        rows.with_columns(had_data=pl.any_horizontal(sums != 0))
        .group_by(keys, maintain_order=True)
        .agg(sums.sum() * exceeds_rounding_error, had_data.any())
    )
    # Drop a row whose sums cancelled. An arm that never had traffic stays until its whole stratum cancels.
    is_zero = pl.all_horizontal(sums == 0)
    stratum_keys = [key for key in _STRATUM_KEYS if key in keys]
    is_stratum_cancelled = (is_zero.all() & had_data.any()).over(stratum_keys)
    return merged.filter(~(is_zero & had_data), ~is_stratum_cancelled).drop("had_data")
