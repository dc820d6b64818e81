import re

import pytest

import kuji

METRICS = {"unsubscribe": {"minimize": True, "guardrail": 0.05}}


@pytest.fixture
def send_wave(clock):
    """Makes 600 decisions, of which a fifth of b's unsubscribe and half of b's click, and closes them."""

    def send_and_close(experiment):
        decisions = experiment.choose_many(600)
        ids = decisions.filter(arm="b")["id"]
        experiment.reward_many({"decision_id": ids[::2]})
        experiment.reward_many({"decision_id": ids[::5]}, metric="unsubscribe")
        clock.advance("2h")
        return decisions

    return send_and_close


def list_stopped_arms(experiment):
    return [arm.name for arm in experiment.status().arms if arm.stopped]


def test_an_arm_beyond_its_bound_is_stopped_until_it_is_resumed(
    db, create_experiment, open_experiment, send_wave
):
    experiment = create_experiment(db, ["a", "b", "c"], policy="random", metrics=METRICS)
    other_process = open_experiment(db)
    other_process.choose(eligible=["b"], unit="sticky")
    send_wave(experiment)
    assert set(other_process.choose_many(60)["arm"]) == {"a", "c"}  # nobody has asked for a report
    assert other_process.choose(unit="sticky").arm != "b"
    assert experiment.shares() == {"a": 0.5, "b": 0, "c": 0.5}
    report = experiment.report()
    assert report.winner is None
    assert report.leader != "b"
    assert re.match("its unsubscribe rate was .* above the guardrail of 5%", report.stopped["b"])
    assert experiment.status().arms[1].stopped == report.stopped["b"]
    assert kuji.report(experiment.log()).leader != "b"
    for call in (lambda: experiment.choose(eligible=["b"]), lambda: experiment.finish("b")):
        with pytest.raises(kuji.ConflictError, match="above the guardrail"):
            call()

    experiment.resume_arm("b")
    with pytest.raises(kuji.ConflictError, match="not stopped"):
        experiment.resume_arm("b")
    experiment.rebuild()
    assert experiment.report().winner == "b"
    send_wave(other_process)
    assert [status.arms[1].stopped is None for status in kuji.Experiment.all(db)] == [False]
    changes = experiment.list_changes()
    assert changes["setting", "target"].rows() == [("stop", "b")] * 3
    assert changes["new"].is_null().to_list() == [False, True, False]


def test_a_stop_follows_undos_and_changes_of_the_bound(sqlite_path, create_experiment, send_wave):
    experiment = create_experiment(sqlite_path, policy="random", metrics=METRICS)
    send_wave(experiment)
    experiment.update_settings(guardrails={"unsubscribe": 0.19})
    assert (experiment.report().winner, experiment.report().obstacle) == (None, "guardrail")
    experiment.update_settings(guardrails={"unsubscribe": 0.3})
    assert experiment.report().winner == "b"
    for bound, expected in [(0.05, ["b"]), (0.19, []), (0.02, ["b"]), (None, []), (0.05, ["b"])]:
        experiment.update_settings(guardrails={"unsubscribe": bound})
        assert list_stopped_arms(experiment) == expected
    experiment.update_settings(guardrails={"unsubscribe": 0.04}, policy="thompson")
    assert experiment.list_changes()["new"][-1].endswith("above the guardrail of 4%")
    assert experiment.list_changes()["old"][-1].endswith("above the guardrail of 5%")
    experiment.undo_import()
    assert list_stopped_arms(experiment) == []


def test_a_stop_outlasts_weaker_evidence(sqlite_path, clock, create_experiment):
    experiment = create_experiment(sqlite_path, metrics=METRICS)
    experiment.reward_many(
        {"decision_id": experiment.choose_many(100, eligible=["b"])["id"][:20]}, metric="unsubscribe"
    )
    clock.advance("40m")
    experiment.choose_many(250, eligible=["b"])
    assert list_stopped_arms(experiment) == []
    clock.advance("40m")
    assert list_stopped_arms(experiment) == ["b"]
    clock.advance("40m")  # 20 of 350 is beyond 5%, but would not stop an arm
    assert list_stopped_arms(experiment) == ["b"]


def test_a_lower_bound_on_amounts_counts_imports_after_the_window(sqlite_path, clock, create_experiment):
    metrics = {"revenue": {"type": "amount", "guardrail": 3}}
    experiment = create_experiment(sqlite_path, policy="random", metrics=metrics)
    decisions = experiment.choose_many(1000)
    clock.advance("2h")
    assert list_stopped_arms(experiment) == []
    for arm, expected in [("a", ["b"]), ("b", [])]:
        experiment.reward_many(
            {"decision_id": decisions.filter(arm=arm)["id"][::2]}, value=10, metric="revenue"
        )
        assert list_stopped_arms(experiment) == expected


@pytest.mark.parametrize("has_candidates", [False, True])
def test_a_lower_bound_waits_for_the_import_of_each_wave(db, clock, create_experiment, has_candidates):
    arms, arguments = (None, {"candidates": ["a", "b"]}) if has_candidates else (["a", "b"], {})
    experiment = create_experiment(db, arms, policy="random", metrics={"open": {"guardrail": 0.5}})
    first_wave = experiment.choose_many(100, **arguments)
    clock.advance("2h")
    assert list_stopped_arms(experiment) == []
    experiment.reward_many({"decision_id": first_wave["id"][30:]}, metric="open", value=1)
    second_wave = experiment.choose_many(600, **arguments)
    clock.advance("2h")
    assert list_stopped_arms(experiment) == []
    experiment.cancel_many({"decision_id": second_wave["id"][:10]})
    assert list_stopped_arms(experiment) == []
    experiment.reward_many({"decision_id": second_wave[10:].filter(arm="a")["id"]}, metric="open", value=1)
    assert list_stopped_arms(experiment) == ["b"]
