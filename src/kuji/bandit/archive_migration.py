"""Converts a saved bandit of version 1 to version 2.

Version 1 held every field of the engine under its attribute path, flattened and without trailing zeros.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kuji.engine.models.expansion import KNOT_COUNT
from kuji.engine.models.model import NO_TIME
from kuji.engine.state import Statistics

type Arrays = dict[str, NDArray[Any]]

_NAMES = {
    "ledger.next_id": "pending.next_id",
    "learner.arms.live": "arms.live",
    "learner.arms.caps": "arms.caps",
    "learner.arms.taken": "arms.decision_counts",
    "learner.rng.counter": "random_counter",
    "learner.outcomes": "outcome_count",
    "learner.pending": "pending_count",
    "learner.since_fade": "outcomes_since_decay",
    "learner.rule.final": "ab_test.committed",
    "learner.rule.results": "ab_test.scores",
    "learner.rule.last_shares": "top_two.probabilities",
    "learner.rule.seen": "top_two.arm_sums",
    "learner.rule.shared": "top_two.pair_sums",
    "learner.rule.anchor": "ucb.tangent_point",
    "learner.model.rewards.count": "rewards.count",
    "learner.model.rewards.total": "rewards.total",
    "learner.model.rewards.squares": "rewards.squares",
}
_TABULAR_NAMES = {
    "learner.model.counts": "cells.counts",
    "learner.model.totals": "cells.totals",
    "learner.model.squares": "cells.squares",
    "learner.model.pending": "cells.pending_counts",
    "learner.model.cell_evidence": "cells.decision_counts",
}
_REGRESSION_NAMES = {
    "learner.model.until_refit": "regression.outcomes_until_refit",
    "learner.model.offset": "regression.offset",
    "learner.model.prior_mean": "regression.prior_mean",
    "learner.model.prior_precision": "regression.prior_precision",
    "learner.model.mean": "regression.weights",
    "learner.model.root": "regression.covariance_factor",
    "learner.model.counts": "regression.counts",
    "learner.model.totals": "regression.totals",
    "learner.model.squares": "regression.squares",
    "learner.model.pending": "regression.pending_counts",
    "learner.model.narrowing": "regression.width_factors",
    "learner.model.all_pending": "regression.pending_count",
    "learner.model.unexplained": "regression.unexplained_fraction",
    "learner.model.design.centres": "scaling.centres",
    "learner.model.design.inverse_scales": "scaling.inverse_scales",
    "learner.model.design.lowest": "scaling.lower_bounds",
    "learner.model.design.highest": "scaling.upper_bounds",
    "learner.model.history.folded": "history.compressed",
    "learner.model.history.gram": "history.gram",
    "learner.model.history.moment": "history.target_sums",
    "learner.model.history.mass": "history.feature_sums",
    "learner.model.tournament.rng.counter": "monte_carlo.random_counter",
    "learner.model.pooling.unit": "prior.effect_scale",
    "learner.model.pooling.level_variance": "prior.intercept_variance",
    "learner.model.pooling.context_variance": "prior.context_variance",
    "learner.model.pooling.variances": "prior.term_variances",
    "learner.model.pooling.met": "prior.registered_arms",
    "learner.model.pooling.late": "prior.late_arms",
}
_PENDING_NAMES = {
    "ledger.ids": "pending.ids",
    "ledger.arms": "pending.arms",
    "ledger.contexts": "pending.contexts",
}
_HISTORY_NAMES = {
    "learner.model.history.rows.contexts": "history.contexts",
    "learner.model.history.rows.tags": "history.arms",
    "learner.model.history.counts": "history.counts",
    "learner.model.history.totals": "history.totals",
}
_DISTRIBUTION_NAMES = {
    "learner.plans.shares": "distributions.probabilities",
    "learner.plans.last_outcome": "distributions.outcome_limits",
    "learner.plans.uses": "distributions.use_counts",
    "learner.plans.last_use": "distributions.use_limits",
}
_EMPTY_EXPANSION: Arrays = {  # version 1 had no curves or pairs of fields
    "expansion.function_count": np.zeros(1, np.int64),
    "expansion.refits_until_selection": np.zeros(1, np.int64),
    "expansion.columns": np.zeros((0, 2), np.int64),
    "expansion.indices": np.zeros((0, 2), np.int64),
    "expansion.knots": np.zeros((0, KNOT_COUNT)),
    "prior.expansion_variance": np.zeros(1),
}
# Version 2 derives these, but an index out of range shows that the file is damaged.
_DERIVED_INDEX_SUFFIXES = (
    *("arms.open", "arms.count", "rows.buckets", "tournament.leader", "design.slots", "design.own_slots"),
    *("design.slot_terms", "design.arm_levels", "design.first_levels", "design.level_pairs"),
    *("design.category_columns", "design.number_columns"),
)
_ROW_TABLE_PREFIXES = ("ledger.", "learner.plans.", *_HISTORY_NAMES)
_NEW_PREFIXES = ("decision_number", "timeline.", "tracker.", "limits.")
_SETTLED_ARM = -1
_MAX_CONTEXT_WIDTH = 2**13


def migrate_version_1(header_json: bytes, flat_arrays: Arrays) -> tuple[bytes, Arrays]:
    """Return the header and the arrays of version 2.

    Raises:
        LookupError, TypeError, ValueError: The archive is damaged.
    """
    header = msgspec.json.decode(header_json, type=dict[str, Any])
    shapes = msgspec.convert(header.pop("shapes"), dict[str, tuple[int, ...]])
    _check_sizes(flat_arrays, shapes)
    old = {name: _restore_shape(flat_arrays[name], shape) for name, shape in shapes.items()}
    is_regression = "learner.model.mean" in old
    names = _NAMES | (_REGRESSION_NAMES if is_regression else _TABULAR_NAMES)
    new = {new_name: old[name] for name, new_name in names.items() if name in old}

    entry_arms = old["ledger.arms"][: old["ledger.size"][0]]
    new |= _select_rows(old, _PENDING_NAMES, np.flatnonzero(entry_arms != _SETTLED_ARM))

    new["contexts"] = old["learner.plans.rows.contexts"][: old["learner.plans.rows.count"][0]]
    is_current = old["learner.plans.version"][: len(new["contexts"])] == old["learner.arms.version"].item()
    new["distributions.context_indices"] = np.flatnonzero(is_current)
    new |= _select_rows(old, _DISTRIBUTION_NAMES, np.flatnonzero(is_current))

    header |= {"version": 2, "features": header.pop("slots"), "history_capacity": 0}
    if is_regression:
        new |= _select_rows(old, _HISTORY_NAMES, slice(old["learner.model.history.rows.count"][0]))
        new |= _EMPTY_EXPANSION
        header["history_capacity"] = len(old["learner.model.history.counts"])
    return msgspec.json.encode(header), new


def _check_sizes(flat_arrays: Arrays, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Check the indices, and the sizes of the rows that are copied, against the data that the file holds."""
    # Rows are distinct, so at most one of them consists of trailing zeros.
    max_row_count = max(values.size for values in flat_arrays.values()) + 1
    max_width = max(_MAX_CONTEXT_WIDTH, len(flat_arrays["learner.arms.caps"]))
    max_index = max(math.prod(shape) for shape in shapes.values())
    for name, shape in shapes.items():
        values = flat_arrays[name]
        is_row_count = name.endswith(("ledger.size", "rows.count"))
        if is_row_count and ((values < 0) | (values > max_row_count)).any():
            raise ValueError(f"{name} is out of range")
        if name.endswith(_DERIVED_INDEX_SUFFIXES) and ((values < -1) | (values > max_index)).any():
            raise ValueError(f"{name} is out of range")
        if name.startswith(_ROW_TABLE_PREFIXES) and math.prod(shape[1:]) > max_width:
            raise ValueError(f"{name} has shape {shape}")


def add_new_statistics(statistics: Statistics, untrained: Statistics) -> Arrays:
    """Add what version 1 did not record, as an untrained bandit has it. Its decisions have no times."""
    new = {name: values for name, values in untrained.items() if name.startswith(_NEW_PREFIXES)}
    return {**statistics, **new, "pending.times": np.full(len(statistics["pending.ids"]), NO_TIME)}


def _restore_shape(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    padded = np.zeros(math.prod(shape), values.dtype)
    padded[: len(values)] = values
    return padded.reshape(shape)


def _select_rows(arrays: Arrays, names: Mapping[str, str], rows: Any) -> Arrays:
    return {new_name: arrays[name][rows] for name, new_name in names.items()}
