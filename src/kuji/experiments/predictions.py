"""Read-only queries of an experiment's model."""

from typing import Any

lazy import polars as pl

from kuji.bandit.bandit import Eligible
from kuji.experiments.commands import messages
from kuji.experiments.commands.holdout_sampler import compute_shares
from kuji.experiments.store import ExperimentStore
from kuji.features.attributes import ArmName
from kuji.features.candidates import CandidatesLike


def predict_shares(
    store: ExperimentStore, context: Any, eligible: Eligible, candidates: CandidatesLike | None
) -> dict[ArmName, float]:
    """Return the result of `Experiment.shares`."""
    items = messages.read_candidates(store.settings, candidates)
    with store.lock_replica() as replica:
        replica.set_arms(messages.read_eligible_names(eligible), items, {})
        replica.check_capacity(0)
        replica.runtime.contexts.set_context(context, remember=False)
        return compute_shares(replica)


def predict_rewards(store: ExperimentStore, context: Any, candidates: CandidatesLike | None) -> pl.DataFrame:
    """Return the result of `Experiment.estimates`."""
    items = messages.read_candidates(store.settings, candidates)
    with store.lock_replica() as replica:
        if items:
            replica.runtime.set_candidates(items)
        replica.runtime.contexts.set_context(context, remember=False)
        return replica.runtime.compute_estimates()
