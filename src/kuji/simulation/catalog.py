"""Generates the items of a scenario's `[candidates]`: their lifetimes, embeddings and rates."""

import math

import numpy as np

from kuji.arrays import Floats, Singles
from kuji.errors import KujiError
from kuji.simulation.schema import MAX_ROUNDS, ArmSettings, CandidateSettings

EMBEDDING = "embedding"
_MAX_EMBEDDING_VALUES = 10**8
_TOPIC_CONCENTRATION = 0.3  # of the Dirichlet distribution: an item has one or two main topics


def generate_items(
    settings: CandidateSettings, horizon: int, context_labels: list[str]
) -> tuple[dict[str, ArmSettings], Singles, Floats]:
    """Return the items by name, their embeddings, and their log odds by context and item.

    Contexts with the same categories have the same taste. Raises `KujiError` if the items are too large.
    """
    count, length = settings.count, settings.embedding_length
    if count * length > _MAX_EMBEDDING_VALUES:
        raise KujiError(
            f"candidates: count × embedding is {count * length:,}, and the limit is {_MAX_EMBEDDING_VALUES:,}"
        )
    rng = np.random.default_rng(settings.seed)
    topic_shares = rng.dirichlet([_TOPIC_CONCENTRATION] * settings.topic_count, count)
    audiences, audience_indices = np.unique(context_labels, return_inverse=True)
    tastes = settings.taste_deviation * rng.standard_normal((len(audiences), settings.topic_count))
    own_effects = settings.own_deviation * rng.standard_normal(count)
    log_odds = math.log(settings.rate / (1 - settings.rate)) + tastes @ topic_shares.T + own_effects
    embeddings = topic_shares @ rng.standard_normal((settings.topic_count, length))
    if length:
        embeddings += (
            settings.noise * math.sqrt(np.mean(embeddings**2)) * rng.standard_normal((count, length))
        )
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return _schedule_items(settings, horizon), embeddings.astype(np.float32), log_odds[audience_indices]


def _schedule_items(settings: CandidateSettings, horizon: int) -> dict[str, ArmSettings]:
    """Items appear at a steady rate, from before the first round. Those live at the horizon stay."""
    items, lifetime = {}, settings.lifetime
    for index in range(settings.count):
        start, end = 0, MAX_ROUNDS
        if lifetime is not None:
            start = index * (horizon + lifetime - 1) // settings.count - lifetime + 1
            end = start + lifetime if start + lifetime < horizon else MAX_ROUNDS
        items[f"item-{index + 1}"] = ArmSettings(start=max(start, 0), end=end)
    return items
