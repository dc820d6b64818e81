import pytest

import kuji


def test_a_new_policy_learns_the_log_in_every_process(db, clock, create_experiment, open_experiment):
    experiment = create_experiment(db, policy="random")
    other_process = open_experiment(db)
    units = {"unit": list(range(200))}
    decisions = other_process.choose_many(units)
    experiment.reward_many({"decision_id": decisions.filter(arm="b")["id"][::2]})
    clock.advance("2h")
    verdict = experiment.report().verdict
    experiment.update_settings(policy="thompson:floor=0.2")
    assert other_process.shares() == pytest.approx({"a": 0.1, "b": 0.9})
    assert other_process.choose_many(units).equals(decisions)
    assert other_process.report().verdict == verdict
    other_process.rebuild()
    assert open_experiment(db).shares() == pytest.approx({"a": 0.1, "b": 0.9})
    assert experiment.list_changes().rows() == [
        (clock.datetime, 200, "policy", None, "random", "thompson:floor=0.2")
    ]
    for policy in ("random", "thompson:floor=0.2"):  # the settings at creation, and the present ones
        assert create_experiment(db, policy=policy, exist_ok=True).status().policy == "thompson:floor=0.2"


def test_updated_attributes_give_the_regression_that_had_them_from_the_start(sqlite_path, create_experiment):
    history = {"arm": ["a", "b"], "count": [500, 500], "reward": [50, 250]}
    arms = {"a": {"design": "plain", "text": "x"}, "b": {"design": "bold", "text": "x"}}
    settings = {"policy": "linear-thompson", "history": history}
    experiment = create_experiment(sqlite_path, arms | {"c": arms["a"]}, **settings)
    expected = create_experiment(sqlite_path, arms | {"c": arms["b"]}, name="expected", **settings)
    experiment.shares()
    for attributes, message in [
        ({"desing": "bold"}, "did you mean 'design'"),
        ({"design": 3}, "is a category"),
    ]:
        with pytest.raises(kuji.KujiError, match=message):
            experiment.update_arm("c", attributes)
    experiment.update_arm("c", attributes={"design": "bold"})
    assert experiment.status().arms[2].attributes == arms["b"]
    assert experiment.estimates()["mean"].to_list() == pytest.approx(expected.estimates()["mean"].to_list())
    assert experiment.list_changes()["setting", "target"].rows() == [("attributes", "c")]


def test_unsafe_changes_are_refused_and_change_nothing(sqlite_path, clock, create_experiment, subtests):
    experiment = create_experiment(sqlite_path, reward="amount", metrics=["open"])
    experiment.choose()
    status = experiment.status()
    for settings, message in [
        ({"window": "2h"}, "window cannot change, because"),
        ({"minimize": True}, "minimize cannot change, because"),
        ({"caps": {"a": 1}}, "use set_cap"),
        ({"polcy": "ucb"}, "did you mean 'policy'"),
        ({"policy": "logistic-thompson"}, "needs binary rewards"),
        ({"policy": "ab-test:explore=10"}, "even split must come first"),
        ({"metrics": {"open": {"type": "amount"}}}, "only its guardrail can change"),
        ({"guardrails": {"spam": 0.1}}, "cannot be added later"),
        ({"guardrails": {"open": 2}}, "guardrail of metric 'open' is 2"),
    ]:
        with subtests.test(settings=settings), pytest.raises(kuji.KujiError, match=message):
            experiment.update_settings(holdout=0.1, **settings)
    assert experiment.status() == status
    assert experiment.list_changes().is_empty()


def test_an_unpaired_surrogate_in_a_setting_is_refused(sqlite_path, create_experiment):
    experiment, text = create_experiment(sqlite_path), "\ud800"
    for call in (
        lambda: create_experiment(sqlite_path, ["a", text], name="other"),
        lambda: create_experiment(sqlite_path, name="other", context={text: str}),
        lambda: experiment.add_arm(text),
        lambda: experiment.update_arm("a", {"label": text}),
    ):
        with pytest.raises(kuji.KujiError):
            call()
    assert [arm.name for arm in experiment.status().arms] == ["a", "b"]
    assert len(kuji.Experiment.all(sqlite_path)) == 1
