"""The demo's experiment, and the simulated visitors that call its HTTP routes."""

import contextlib
import http.client
import json
import random
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from kuji.experiments.db.database import Database
from kuji.experiments.experiment import Experiment

EXPERIMENT_NAME = "headline"
_VISITORS_PER_SECOND = 400
_MAX_VISITOR_COUNT = 1_000_000  # bounds the temporary database
_REQUEST_TIMEOUT_SECONDS = 60


class TrueRates(NamedTuple):
    phone: float  # of sign-ups
    desktop: float
    bounce: float


TRUE_RATES = {
    "Welcome to our coffee shop": TrueRates(0.04, 0.04, bounce=0.05),
    "Fresh coffee in two taps": TrueRates(0.14, 0.06, bounce=0.05),
    "Roasted today, at your desk tomorrow": TrueRates(0.06, 0.12, bounce=0.05),
    "You won't believe this coffee": TrueRates(0.07, 0.07, bounce=0.4),
}


def create_experiment(database: Database) -> None:
    Experiment.create(
        EXPERIMENT_NAME,
        list(TRUE_RATES),
        window="5s",
        context={"device": str},
        policy="thompson:floor=0.2",
        metrics={"bounce": {"minimize": True, "guardrail": 0.15}},
        holdout={"arm": next(iter(TRUE_RATES)), "share": 0.1},
        db=database,
    ).close()


@contextlib.contextmanager
def send_traffic(host: str, port: int, client_key: str) -> Iterator[None]:
    """Send a batch of visitors each second, from a thread, while the block runs."""
    is_stopping = threading.Event()

    def post_items(route: str, items: list[dict[str, Any]]) -> Any:
        """Return no items if the server refuses, as it does while the experiment is paused."""
        connection = http.client.HTTPConnection(host, port, timeout=_REQUEST_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            path, headers = (
                f"/v1/experiments/{EXPERIMENT_NAME}/{route}",
                {"Authorization": f"Bearer {client_key}"},
            )
            connection.request("POST", path, json.dumps(items), headers)
            response = connection.getresponse()
            return json.load(response) if response.status == http.HTTPStatus.OK else []

    def send_batches() -> None:
        visitor_count, start_time = 0, time.monotonic()
        while visitor_count < _MAX_VISITOR_COUNT and not is_stopping.wait(start_time + 1 - time.monotonic()):
            start_time = time.monotonic()
            devices = random.choices(["phone", "desktop"], k=_VISITORS_PER_SECOND)
            with contextlib.suppress(
                OSError, http.client.HTTPException
            ):  # the server is starting or stopping
                decisions = post_items("decisions", [{"context": {"device": device}} for device in devices])
                post_items("rewards", list(_sample_rewards(devices, decisions)))
                visitor_count += len(decisions)

    threading.Thread(target=send_batches, daemon=True).start()
    try:
        yield
    finally:
        is_stopping.set()


def _sample_rewards(devices: list[str], decisions: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for device, decision in zip(devices, decisions, strict=False):
        rates = _get_true_rates(decision["arm"])
        if random.random() < getattr(rates, device):
            yield {"id": decision["id"]}
        if random.random() < rates.bounce:
            yield {"id": decision["id"], "metric": "bounce"}


def _get_true_rates(arm: str) -> TrueRates:
    """An arm that the user adds gets random rates, which depend only on its name."""
    if arm in TRUE_RATES:
        return TRUE_RATES[arm]
    generator = random.Random(arm)
    return TrueRates(generator.uniform(0.02, 0.16), generator.uniform(0.02, 0.16), 0.05)
