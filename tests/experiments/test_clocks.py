"""Machines whose clocks are wrong."""

import time

import pytest

from kuji.experiments.times import DAY


def count_outcomes(experiment):
    counts = {experiment.estimates()["count"].sum(), experiment.report().arms["count"].sum()}
    counts |= {
        experiment.log()["reward"].count(),
        experiment.status().decisions - experiment.status().pending,
    }
    assert len(counts) == 1
    return counts.pop()


def test_decisions_close_on_time_after_one_by_a_clock_that_was_ahead(
    db, clock, create_experiment, open_experiment
):
    experiment = create_experiment(db, sticky="1d")
    clock.now += 365 * DAY
    future_decision = experiment.choose()
    clock.now -= 365 * DAY
    decision_time = clock.datetime
    wave = experiment.assign({"unit": list(range(50))})
    assert experiment.log()["time"][1:].to_list() == [decision_time] * 50
    assert [experiment.reward(each) for each in (future_decision, wave["decision_id"][0])] == ["counted"] * 2
    clock.advance("59m")
    experiment.choose()
    assert count_outcomes(experiment) == 0
    clock.advance("2m")
    assert count_outcomes(experiment) == 51
    assert (experiment.status().closes - clock.datetime).total_seconds() == 58 * 60
    assert experiment.reward(unit=1) == "late"
    experiment.rebuild()
    assert count_outcomes(open_experiment(db)) == 51
    clock.advance("1d")
    assert experiment.choose(unit=0).id != wave["decision_id"][0]


@pytest.mark.parametrize("lag_days", [1, 365])
def test_a_clock_that_is_behind_closes_no_window_early(db, clock, create_experiment, lag_days):
    experiment = create_experiment(db)
    experiment.choose_many(10)
    clock.now -= lag_days * DAY
    decision = experiment.choose()
    clock.now += lag_days * DAY
    clock.advance("30m")
    assert (count_outcomes(experiment), experiment.reward(decision)) == (0, "counted")
    clock.advance("31m")
    assert count_outcomes(experiment) == 11


def test_a_node_whose_clock_is_ahead_uses_the_time_of_postgresql(
    postgres, create_experiment, open_experiment, monkeypatch
):
    experiment = create_experiment(postgres, window="1m")
    decision = experiment.choose()
    get_true_time = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: get_true_time() + 240 * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 10**9)
    fast_node = open_experiment(postgres)
    assert fast_node.status().pending == 1
    assert fast_node.reward(decision) == "counted"
