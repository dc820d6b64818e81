"""Changes a running experiment's arms and settings, and refuses the changes that would invalidate its log."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from kuji.errors import ConflictError, KujiError, build_unknown_name_error
from kuji.experiments.holdout import Holdout, HoldoutLike, read_holdout
from kuji.experiments.metrics import update_metrics
from kuji.experiments.settings import ExperimentState
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction
from kuji.features.attributes import ArmName
from kuji.policies import parse_policy
from kuji.spec import Arm, read_arm
from kuji.validation import convert_value

_UPDATABLE_SETTINGS = ("policy", "guardrails", "metrics", "holdout")
_REASONS_BY_FIXED_SETTING = {
    "window": "outcomes under different windows are not comparable",
    "reward": "the rewards so far were recorded under the present type",
    "minimize": "the verdict so far tested the other direction",
    "context": "the decisions so far have only the present fields",
    "attributes": "the decisions so far have only the present attributes",
    "terms": "they are part of the model's definition",
    "sticky": "units would change arms, or count a different number of times",
    "seed": "the decisions so far could no longer be reproduced",
    "history": "it precedes the first decision",
    "name": "clients and links refer to it",
}
_METHODS_BY_SETTING = {"arms": "add_arm, retire_arm or update_arm", "caps": "set_cap"}


def update_settings(store: ExperimentStore, updates: Mapping[str, Any]) -> None:
    """Apply the arguments of `Experiment.update_settings`: all of them, or none."""
    for name in updates:
        if name in _REASONS_BY_FIXED_SETTING:
            raise KujiError(
                f"{name} cannot change, because {_REASONS_BY_FIXED_SETTING[name]}: create a new experiment"
            )
        if name in _METHODS_BY_SETTING:
            raise KujiError(f"to change {name}, use {_METHODS_BY_SETTING[name]}")
        if name not in _UPDATABLE_SETTINGS:
            raise build_unknown_name_error("setting", name, _UPDATABLE_SETTINGS)
    if not updates:
        raise KujiError("give a setting to change: policy, guardrails or holdout")
    _commit_state(store, lambda transaction: _build_updated_state(transaction, updates))


def update_attributes(store: ExperimentStore, name: ArmName, attributes: Mapping[str, Any]) -> None:
    """Set some attributes of the arm `name`, and keep its others."""
    if store.settings.spec.has_candidates:
        raise KujiError(
            f"this experiment has no declared arms: give the attributes of {name!r} in candidates"
        )
    new_values = read_arm(name, attributes, None).attributes
    if not new_values:
        raise KujiError("attributes is empty: give at least one")

    def build_state(transaction: Transaction) -> ExperimentState:
        state = transaction.experiment_state
        known_names = dict.fromkeys(key for arm in state.arms for key in arm.attributes)
        for key in new_values:
            if known_names and key not in known_names:
                raise build_unknown_name_error("attribute", key, known_names)
        old_values = state.arms[state.get_arm_index(name)].attributes
        return state.with_updated_arm(name, attributes=old_values | new_values)

    _commit_state(store, build_state)


def update_state(store: ExperimentStore, transform: Callable[[ExperimentState], ExperimentState]) -> None:
    """Store the result of `transform`, which must not change the model's definition."""
    with store.begin_write() as transaction:
        transaction.set_experiment_state(transform(transaction.experiment_state))


def add_arm(store: ExperimentStore, arm: Arm) -> None:
    """Append `arm`, or restore it if it is retired."""
    store.load_model()
    with store.begin_write() as transaction:
        replica = store.model_cache.get_current(transaction)
        has_started = bool(transaction.head.decision_count or replica.runtime.outcome_count)
        state = transaction.experiment_state.with_added_arm(arm, is_added_after_start=has_started)
        transaction.set_experiment_state(state)
        replica.apply_experiment_state(state)  # raises past a size limit, which rolls back


def resume_arm(store: ExperimentStore, name: ArmName) -> None:
    store.record_stops()
    with store.begin_write() as transaction:
        state = transaction.experiment_state.with_resumed_arm(name, transaction.head.last_key)
        transaction.set_experiment_state(state)


def _commit_state(store: ExperimentStore, build_state: Callable[[Transaction], ExperimentState]) -> None:
    """A change of the model's definition is committed together with a model that is rebuilt from the log."""
    with store.begin_write() as transaction:
        settings, state = transaction.settings, build_state(transaction)
        if state.has_same_model(transaction.experiment_state, settings):
            store.apply_guardrails(transaction, state)
            return
    store.replace_snapshots(rebuild=True, build_state=build_state)


def _build_updated_state(transaction: Transaction, updates: Mapping[str, Any]) -> ExperimentState:
    state, settings = transaction.experiment_state, transaction.settings
    has_started = transaction.head.decision_count > 0
    if "policy" in updates and str(policy := parse_policy(updates["policy"])) != state.get_policy(settings):
        if has_started and policy.learns_from_even_split_only:
            raise ConflictError(
                f"the policy cannot change to {policy} after the first decision, because its even split "
                "must come first: for an even split, use random"
            )
        state = replace(state, policy=str(policy))
    bounds = convert_value(updates.get("guardrails", {}), dict[str, Any], "guardrails")
    metrics = update_metrics(state.metrics, updates.get("metrics"))
    metrics = update_metrics(metrics, {name: {"guardrail": bound} for name, bound in bounds.items()})
    changed_names = [name for name, metric in metrics.items() if metric != state.metrics[name]]
    state = replace(state, metrics=metrics).without_stops(changed_names)
    if "holdout" in updates:
        state = state.with_holdout(_update_holdout(state, updates["holdout"], has_started))
    state.check_consistency(settings)
    return state


def _update_holdout(state: ExperimentState, update: HoldoutLike, has_started: bool) -> Holdout | None:
    old = state.holdout
    if update is None:
        return old and replace(old, share=0.0)
    new = read_holdout(update, None if state.has_candidates else state.arm_names, old)
    if old and has_started and new.arm != old.arm:
        baseline = "an even split" if old.arm is None else repr(old.arm)
        raise ConflictError(
            f"the holdout's arm cannot change from {baseline}, because the lift would mix two baselines"
        )
    return new
