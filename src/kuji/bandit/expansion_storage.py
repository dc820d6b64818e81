"""A saved regression omits the spare capacity that its arrays have for curves and pairs of fields."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuji.engine.models.expansion import MAX_DEGREE, NO_COLUMN
from kuji.engine.models.regression import Regression
from kuji.engine.state import Statistics

type Arrays = dict[str, NDArray[Any]]


def trim_statistics(model: Regression, statistics: Statistics) -> Arrays:
    """Return the model's exported `statistics` with only the features, terms and functions in use."""
    return dict(statistics) | {
        name: statistics[name][index]
        for name, index in _get_used_indices(model).items()
        if name in statistics
    }


def pad_statistics(model: Regression, statistics: Statistics) -> Arrays:
    """Invert `trim_statistics`, for a model that has its final dimensions.

    Raises:
        KeyError: An array of the expansion is missing.
        ValueError: An array has the wrong shape, or an index is out of range.
    """
    expansion, (function_count,) = model.design.expansion, statistics["expansion.function_count"]
    if not 0 <= function_count <= len(expansion.columns):
        raise ValueError("expansion.function_count is out of range")
    columns, indices = statistics["expansion.columns"], statistics["expansion.indices"]
    is_number = (columns >= 0) & (columns < expansion.number_count)
    is_valid = (columns >= [0, NO_COLUMN]) & (columns < len(expansion.knots))
    if not (is_valid & (~is_number | ((indices >= 1) & (indices <= MAX_DEGREE)))).all():
        raise ValueError("expansion.columns or expansion.indices is out of range")
    expansion.function_count = function_count
    expansion.columns[:function_count] = columns
    model.design.index_expansion()

    was_compressed, model.history.is_compressed = model.history.is_compressed, True  # to export `gram` too
    targets, model.history.is_compressed = model.export_statistics(), was_compressed
    padded = dict(statistics)
    for name, index in _get_used_indices(model).items():
        if name in targets and name in statistics:
            if statistics[name].shape != targets[name][index].shape:
                raise ValueError(f"{name} has the shape {statistics[name].shape}")
            padded[name] = np.zeros(targets[name].shape, statistics[name].dtype)
            padded[name][index] = statistics[name]
    return padded


def _get_used_indices(model: Regression) -> dict[str, Any]:
    design, expansion = model.design, model.design.expansion
    vector, matrix = (
        np.s_[..., : design.feature_count],
        np.s_[:, : design.feature_count, : design.feature_count],
    )
    return {
        "regression.prior_mean": vector,
        "regression.prior_precision": vector,
        "regression.weights": vector,
        "regression.covariance_factor": matrix,
        "history.gram": matrix,
        "history.target_sums": vector,
        "history.feature_sums": vector,
        "prior.term_variances": np.s_[: design.term_count],
        "expansion.columns": np.s_[: expansion.function_count],
        "expansion.indices": np.s_[: expansion.function_count],
        "expansion.knots": np.s_[: expansion.number_count if expansion.function_count else 0],
    }
