"""Cancellation by request key, on both databases."""

import pytest

import kuji
from kuji.errors import ConflictError
from kuji.experiments.commands.group_commit import QueuedCommand, commit_together, execute_command
from kuji.experiments.commands.messages import DecisionCommand, FeedbackEvent, read_request_digest


def build_cancellation(request_key):
    return FeedbackEvent(None, None, request_digest=read_request_digest(request_key))


@pytest.fixture
def experiment(db):
    with kuji.Experiment.create("e", ["a", "b"], window="1h", policy="thompson", db=db) as experiment:
        yield experiment


def test_only_the_decisions_that_a_request_created_are_cancelled(experiment):
    for unit, request_key in [("returning", "shown"), ("returning", "reused"), ("new", "timed out")]:
        experiment.choose(unit=unit, request=request_key)
    events = list(map(build_cancellation, ["reused", "timed out", "timed out", "early", "early"]))
    statuses = execute_command(experiment.store, events)
    assert statuses == ["unknown", "cancelled", "duplicate", "cancelled", "duplicate"]
    assert experiment.log()["decision_status"].to_list() == ["pending", "cancelled"]


def test_a_request_that_shares_a_commit_with_its_cancellation_is_refused(experiment):
    experiment.choose()
    request = QueuedCommand(
        experiment.store, DecisionCommand([None], [None], [None], read_request_digest("r"))
    )
    cancellations = [QueuedCommand(experiment.store, [build_cancellation("r")]) for _ in range(2)]
    commit_together([request, *cancellations])
    assert [each.result for each in cancellations] == [["cancelled"], ["duplicate"]]
    assert isinstance(request.result, ConflictError)
    assert experiment.status().decisions == 1
