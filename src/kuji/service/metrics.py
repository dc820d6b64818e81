"""Prometheus metrics. Each route declares its value of the label `route`."""

import functools
import os

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

COMMIT_SECONDS = Histogram(
    "kuji_commit_seconds", "Time to store a group of requests.", buckets=_BUCKET_SECONDS
)
_REQUEST_SECONDS = Histogram(
    "kuji_request_seconds", "Time to answer.", ["route", "status"], buckets=_BUCKET_SECONDS
)
_DECISIONS = Counter("kuji_decisions", "New decisions.", ["experiment"])
_REWARDS = Counter("kuji_rewards", "Rewards and cancellations, by status.", ["experiment", "status"])

# Cached, because a lookup by label values costs more than an update.
get_request_histogram = functools.cache(_REQUEST_SECONDS.labels)
get_decision_counter = functools.cache(_DECISIONS.labels)
get_feedback_counter = functools.cache(_REWARDS.labels)


def render_metrics() -> bytes:
    """Return the text exposition, summed over the node's worker processes."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
