"""Logs with slots and changing candidates, in the format of an export, whose true values are known.

An item's click rate is its own rate, times its slot's visibility, times a factor of the request.
"""

from dataclasses import dataclass

import msgspec
import numpy as np
import polars as pl

SECTIONS = ("news", "sport", "travel")


@dataclass(frozen=True)
class SimulatedLog:
    frame: pl.DataFrame
    uniform_value: float  # the expected reward of a row, under uniform rankings of the same requests


def simulate_log(
    rates,
    request_count,
    *,
    seed,
    visibilities=(1.0,),
    candidate_count=None,
    scores=None,
    request_factors=None,
    has_countries=False,
):
    """Draw each slot from the remaining candidates, in proportion to `scores`.

    The candidates are a window that moves over the items. `scores` is by item, or by request and item.
    With `has_countries`, requests alternate between two countries.
    """
    rng, rates = np.random.default_rng(seed), np.asarray(rates, float)
    item_count, slot_count, requests = len(rates), len(visibilities), np.arange(request_count)
    candidate_count = candidate_count or item_count
    starts = requests * (item_count - candidate_count + 1) // request_count
    candidates = starts[:, None] + np.arange(candidate_count)
    scores = np.broadcast_to(1.0 if scores is None else scores, (request_count, item_count))
    weights = scores[requests[:, None], candidates]
    factors = np.ones(request_count) if request_factors is None else request_factors
    names = np.array([f"item-{item}" for item in range(item_count)], object)
    eligible = [_encode(row.tolist()) for row in names[candidates]]

    frames = []
    for slot, visibility in enumerate(visibilities, 1):
        distributions = weights / weights.sum(axis=1, keepdims=True)
        columns = (distributions.cumsum(axis=1) < rng.random((request_count, 1))).sum(axis=1)
        items = candidates[requests, columns]
        rows = zip(names[candidates], distributions, strict=True)
        frame = {
            "ranking": requests,
            "slot": slot,
            **({"country": np.array(["fr", "jp"])[requests % 2]} if has_countries else {}),
            "arm": names[items].tolist(),
            "probability": distributions[requests, columns],
            "reward": (rng.random(request_count) < rates[items] * visibility * factors).astype(float),
            "eligible": eligible,
            "probabilities": [_encode(dict(zip(keys, row.tolist(), strict=True))) for keys, row in rows],
            "attribute.section": np.array(SECTIONS)[items % len(SECTIONS)],
            "decision_status": "closed",
        }
        frames.append(pl.DataFrame(frame))
        weights[requests, columns] = 0
    frame = pl.concat(frames).sort("ranking", "slot")
    uniform_value = float((rates[candidates].mean(axis=1) * factors).mean() * np.mean(visibilities))
    return SimulatedLog(frame.drop("ranking", "slot") if slot_count == 1 else frame, uniform_value)


def _encode(value):
    return msgspec.json.encode(value).decode()
