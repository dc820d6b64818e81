"""Applies a `BanditRuntime` to a log's rows: as a reward model, for replay, or as a trained target."""

from typing import Any

import numpy as np

from kuji.analysis.candidate_lists import CandidateLists
from kuji.analysis.evaluate.candidate_bandits import build_candidate_distributions
from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.targets import StaticTarget, reorder_to_log_arms
from kuji.analysis.numerics import IndexArray
from kuji.arrays import Flags, Floats
from kuji.bandit.bandit import Bandit, copy_runtime
from kuji.bandit.batches import read_table_with_vectors
from kuji.bandit.runtime import BanditRuntime
from kuji.policies import Policy
from kuji.spec import Spec

_BANDIT_NOTE = "The bandit as it stands, learning no more. If it learned from this log, this flatters it."
_MAX_BATCH_ELEMENTS = 2**21
_USE_COUNT_PER_CHUNK = 1e6  # sets the precision of sampled probabilities; divided among a chunk's contexts


def create_runtime(
    log: Log, policy: str | Policy, context: dict[str, Any], *, minimize: bool = False
) -> BanditRuntime:
    """Return an untrained runtime for the log's arms and reward type."""
    reward = "binary" if log.is_binary else "amount"
    spec = Spec.create(log.arm_names, context=context, reward=reward, policy=policy, minimize=minimize)
    return BanditRuntime(spec, computes_probabilities=False)


def encode_contexts(runtime: BanditRuntime, log: Log) -> Floats:
    return runtime.contexts.encode_table(*read_table_with_vectors(log.table))


def predict_means(runtime: BanditRuntime, contexts: Floats) -> Floats:
    """Return the expected rewards by row and arm, computed once for each distinct context."""
    first_rows, inverse_indices = _find_distinct_rows(contexts, None)
    return runtime.predict_means(contexts[first_rows])[inverse_indices]


def build_bandit_target(log: Log, bandit: Bandit) -> StaticTarget:
    """Return a bandit's current policy, without further learning."""
    runtime = copy_runtime(bandit)  # encoding may add categories, and the caller's bandit must not change
    if runtime.spec.has_candidates:
        return StaticTarget(build_candidate_distributions(log, bandit, runtime), note=_BANDIT_NOTE)
    runtime.check_capacity(0)
    contexts, bandit_arm_names = encode_contexts(runtime, log), list(map(str, runtime.arm_names))
    log_arm_indices = {name: index for index, name in enumerate(log.arm_names)}
    # An arm that the log lacks selects the padding column, and so is never eligible.
    columns = [log_arm_indices.get(name, -1) for name in bandit_arm_names]
    bandit_indices = np.full(len(log.arm_names) + 1, -1)
    bandit_indices[columns] = np.arange(len(columns))

    def compute_distributions(rows: slice) -> Floats:
        if log.support.lists is not None:
            return _predict_entries(
                runtime, contexts[rows], log.support.lists.slice_rows(rows), bandit_indices
            )
        is_eligible = log.support.is_eligible
        if is_eligible is not None:
            is_eligible = np.pad(is_eligible[rows], ((0, 0), (0, 1)))[:, columns]
        is_constant = not contexts.size and is_eligible is None
        distributions = _predict_distributions(
            runtime, contexts[:1] if is_constant else contexts[rows], is_eligible
        )
        return reorder_to_log_arms(log, bandit_arm_names, distributions)

    return StaticTarget(
        compute_distributions,
        unlogged_arms=tuple(str(name) for name in bandit.arms if str(name) not in log_arm_indices),
        note=_BANDIT_NOTE,
    )


def _predict_entries(
    runtime: BanditRuntime, contexts: Floats, lists: CandidateLists, bandit_indices: IndexArray
) -> Floats:
    """`bandit_indices` maps the log's arms to the runtime's, or to -1."""
    arm_count, batches = len(runtime.arm_names), []
    batch_size = max(_MAX_BATCH_ELEMENTS // arm_count, 1)
    for start in range(0, len(contexts), batch_size):
        rows = slice(start, min(start + batch_size, len(contexts)))
        batch = lists.slice_rows(rows)
        entries = batch.repeat_for_entries(np.arange(rows.stop - start)), bandit_indices[batch.arms]
        is_eligible = np.zeros((rows.stop - start, arm_count + 1), np.bool_)  # -1 selects the last column
        is_eligible[entries] = True
        distributions = _predict_distributions(runtime, contexts[rows], is_eligible[:, :-1].copy())
        batches.append(np.pad(distributions, ((0, 0), (0, 1)))[entries])
    return np.concat(batches)


def _predict_distributions(runtime: BanditRuntime, contexts: Floats, is_eligible: Flags | None) -> Floats:
    first_rows, inverse_indices = _find_distinct_rows(contexts, is_eligible)
    distributions = runtime.predict_probabilities(
        contexts[first_rows],
        None if is_eligible is None else is_eligible[first_rows],
        _USE_COUNT_PER_CHUNK / len(first_rows),
    )
    return distributions[inverse_indices]


def _find_distinct_rows(contexts: Floats, is_eligible: Flags | None) -> tuple[IndexArray, IndexArray]:
    """Return the first row with each distinct context and eligibility, and each row's index among those."""
    # The column of zeros keeps the keys from being empty.
    keys = np.column_stack([contexts, np.zeros(len(contexts)) if is_eligible is None else is_eligible])
    row_bytes = np.ascontiguousarray(keys).view(f"V{keys.shape[1] * keys.itemsize}").ravel()
    _, first_rows, inverse_indices = np.unique(row_bytes, return_index=True, return_inverse=True)
    return first_rows, inverse_indices
