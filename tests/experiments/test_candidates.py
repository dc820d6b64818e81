"""Candidates and vectors in an experiment: what is stored, and when the factorized model learns it."""

import math

import numpy as np
import polars as pl
import pytest

import kuji
from kuji.experiments.projections import candidate_guardrails

ATTRIBUTES = {"section": str, "price": float, "embedding": 4}
CONTEXT = {"country": str, "user": 3}
VISITOR = {"country": "jp", "user": [0.5, -1.0, 2.0]}


def build_items(first=0, count=6):
    return {
        f"item-{number}": {
            "section": ["sport", "news", None][number % 3],
            "price": number + 0.1,
            "embedding": np.random.default_rng(number).normal(size=4),
        }
        for number in range(first, first + count)
    }


ITEMS = build_items()


@pytest.fixture
def create_recommender(create_experiment, sqlite_path, clock):
    def create_with_settings(db=sqlite_path, arms=None, **settings):
        attributes = None if arms else ATTRIBUTES
        return create_experiment(db, arms, attributes=attributes, context=CONTEXT, **settings)

    return create_with_settings


def get_estimates(experiment, items=ITEMS):
    return experiment.estimates(VISITOR, items).rows()


def test_a_repeated_item_and_list_are_stored_once(create_recommender, open_experiment, execute_sql, db):
    experiment = create_recommender(db)
    for each in (experiment, experiment, open_experiment(db)):
        each.rank(6, VISITOR, candidates=ITEMS)
    discounted = {"item-1": ITEMS["item-1"] | {"price": 0.5}}
    experiment.choose(VISITOR, candidates=discounted)
    assert execute_sql(experiment, "SELECT count(*) FROM kuji_candidates") == [(7,)]
    assert execute_sql(experiment, "SELECT count(*), count(names) FROM kuji_candidate_lists") == [(4, 3)]
    rows = experiment.log().filter(arm="item-1")["attribute.section", "attribute.price", "user[2]"].rows()
    assert rows == [("news", 1.1, 2.0)] * 3 + [("news", 0.5, 2.0)]


def test_a_late_reward_trains_on_what_was_shown(create_recommender, clock):
    """The item has other attributes by then, and the reference is a bandit that was told at once."""
    experiment = create_recommender()
    bandit = kuji.Bandit(attributes=ATTRIBUTES, context=CONTEXT, policy="thompson")
    versions = [{"item": attributes} for attributes in ITEMS.values()]
    decisions = [experiment.choose(VISITOR, candidates=version) for version in versions]
    for index, version in enumerate(versions):
        bandit.learn(bandit.choose(VISITOR, candidates=version), index == 1)
    clock.advance("59m")
    experiment.reward(decisions[1])
    clock.advance("2h")
    assert get_estimates(experiment) == get_estimates(bandit)


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["binary", "amount"])
@pytest.mark.parametrize("has_candidates", [True, False])
def test_a_restart_or_a_rebuild_continues_with_the_same_decisions(
    create_recommender, open_experiment, sqlite_path, clock, small_batches, has_candidates, reward
):
    def run_steps(name, interrupt):
        arms = None if has_candidates else ITEMS
        experiment = create_recommender(name=name, arms=arms, reward=reward, window="20s")
        rng, decisions = np.random.default_rng(0), []
        for step in range(24):
            candidates = build_items(step // 5) if has_candidates else None
            decisions += experiment.rank(2, VISITOR, candidates=candidates)
            decisions.append(experiment.choose(VISITOR, candidates=candidates))
            clock.advance("3s")
            experiment.reward(decisions[-rng.integers(1, min(len(decisions), 5))], 1)
            if step % 7 == 6:
                experiment.cancel(decisions[step])
                experiment.reward(decisions[step - 1], 1)
            if step % 9 == 8:
                experiment = interrupt(experiment)
        return [(each.arm, each.probability) for each in decisions]

    expected = run_steps("steady", lambda experiment: experiment)
    assert run_steps("restarted", lambda each: open_experiment(sqlite_path, each.name)) == expected
    assert run_steps("rebuilt", lambda each: each.rebuild() or each) == expected


def test_history_trains_the_model_as_it_does_a_bandit(create_experiment, sqlite_path):
    settings = {"attributes": {"section": str}, "context": {"country": str}, "policy": "thompson"}
    history = {
        "arm": list("xyx"),
        "country": ["jp", "jp", "us"],
        "attribute.section": ["news", "sport", "news"],
    }
    history |= {"count": [100, 200, 50], "reward": [30, 10, 5]}
    experiment = create_experiment(sqlite_path, None, history=history, **settings)
    (bandit := kuji.Bandit(**settings)).learn_many(history)
    query = {"country": "jp"}, {"x": {"section": "news"}, "new": {"section": "sport"}}
    assert experiment.estimates(*query).rows() == bandit.estimates(*query).rows()
    assert experiment.estimates(*query)["count"].to_list() == [150, 0]


def test_it_learns_inside_the_window_but_not_from_an_unanswered_batch(create_recommender, clock):
    experiment = create_recommender(window="1d")
    for _ in range(10):
        decision = experiment.choose(VISITOR, candidates=ITEMS)
        clock.advance("1s")
        experiment.reward(decision)
        clock.advance("1s")
    assert experiment.estimates(VISITOR, ITEMS)["count"].sum() == 9
    batch = experiment.choose_many(50, VISITOR, candidates=ITEMS)
    clock.advance("1h")
    experiment.reward_many({"id": batch["id"][:20]}, id="id")
    assert experiment.estimates(VISITOR, ITEMS)["count"].sum() == 10
    clock.advance("1d")
    assert experiment.estimates(VISITOR, ITEMS)["count"].sum() == 60


@pytest.mark.slow
@pytest.mark.parametrize("reward", ["binary", "amount"])
def test_an_undo_gives_the_model_that_would_be_without_the_imports(create_recommender, clock, reward):
    def run_steps(name, has_imports):
        experiment = create_recommender(name=name, reward=reward, policy="thompson:floor=1")
        ids = [each.id for _ in range(4) for each in experiment.rank(1, VISITOR, candidates=ITEMS)]
        clock.advance("2h")
        if has_imports:
            experiment.reward_many(
                {"id": ids[:3], "reward": [1] * 3, "order": ["x"] * 3}, id="id", event="order"
            )
            experiment.cancel_many({"id": ids[3:]}, id="id")
        experiment.reward(ids[0], 1)
        experiment.cancel(ids[1])
        experiment.reward(ids[3], 1)
        get_estimates(experiment)
        for _ in range(2 * has_imports):
            experiment.undo_import()
        return get_estimates(experiment)

    assert run_steps("undone", True) == run_steps("reference", False)


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        (None, "candidates is missing"),
        ({}, "candidates is empty"),
        ([("x", ITEMS["item-0"])] * 2, "candidate 'x' is listed twice"),
        ({"x": ITEMS["item-0"] | {"embedding": [1, 2]}}, "embedding of candidate 'x' must be a vector of 4"),
        ({"x": ITEMS["item-0"] | {"embedding": [1, 2, math.nan, 4]}}, "candidate 'x', at index 2"),
        ({"x": ITEMS["item-0"] | {"section": "\ud800"}}, "unpaired surrogate"),
        ({"x": {"price": 1}}, "candidate 'x' lacks the attribute 'section'"),
        ({"x\0": ITEMS["item-0"]}, "candidate's id holds a character"),
        ({"x" * 513: ITEMS["item-0"]}, "candidate's id must be"),
    ],
)
def test_invalid_candidates_are_named_and_log_nothing(create_recommender, candidates, message):
    experiment = create_recommender()
    with pytest.raises(kuji.KujiError, match=message):
        experiment.choose(VISITOR, candidates=candidates)
    assert experiment.status().decisions == 0


def test_operations_on_declared_arms_are_refused_by_name(create_recommender, create_experiment, sqlite_path):
    experiment = create_recommender()
    for operation, message in [
        (lambda: experiment.add_arm("x"), "no declared arms"),
        (lambda: experiment.update_arm("x", {"price": 1}), "no declared arms"),
        (lambda: experiment.finish("x"), "no declared arm to finish on"),
        (lambda: experiment.update_settings(attributes={}), "attributes cannot change"),
        (lambda: experiment.update_settings(policy="top-two"), "top-two does not work with candidates"),
        (lambda: create_experiment(sqlite_path, name="x").choose(candidates=["a"]), "takes no candidates"),
    ]:
        with pytest.raises(kuji.KujiError, match=message):
            operation()
    status = experiment.status()
    assert status.attributes == {"section": "category", "price": "number", "embedding": 4}
    assert (status.arms, status.policy, status.state) == ([], "thompson", "running")


def test_a_new_policy_keeps_what_was_learned(create_recommender, clock):
    experiment = create_recommender()
    experiment.reward(experiment.rank(2, VISITOR, candidates=ITEMS)[0])
    clock.advance("2h")
    expected = get_estimates(experiment)
    experiment.update_settings(policy="thompson:floor=1")
    assert get_estimates(experiment) == expected
    assert list(experiment.shares(VISITOR, candidates=ITEMS).values()) == pytest.approx([1 / 6] * 6)


def test_integer_ids_are_retired_restored_capped_and_assigned(create_experiment, sqlite_path):
    experiment = create_experiment(sqlite_path, None)
    experiment.retire_arm(1)
    assert experiment.choose(candidates=[1, 2], request="key").arm == 2
    assert experiment.choose(candidates=[1, 2], request="key").arm == 2
    with pytest.raises(kuji.ConflictError, match="request key"):
        experiment.choose(candidates=[3, 2], request="key")
    experiment.add_arm(1, cap=2)
    with pytest.raises(kuji.ConflictError, match="no arm is eligible"):
        experiment.choose_many(3, candidates=[1])
    wave = experiment.assign({"unit": list("uvwx")}, size=2, candidates=[1])
    assert wave["arm"].to_list() == [1, 1]
    assert experiment.log()["arm"].to_list() == ["2", "1", "1"]


def test_guardrails_track_a_bounded_number_of_candidates(create_experiment, db, clock, monkeypatch):
    monkeypatch.setattr(candidate_guardrails, "MAX_TRACKED_CANDIDATES", 8)
    monkeypatch.setattr(candidate_guardrails, "_PAGE_DECISIONS", 4)
    experiment = create_experiment(db, None, metrics={"complaint": {"minimize": True, "guardrail": 0.01}})
    for number in range(12):
        experiment.rank(3, unit=number, candidates=["bad", f"x{number}", f"y{number}"])
        experiment.reward(unit=number, arm="bad", metric="complaint")
    clock.advance("2h")
    assert [(arm.name, "over 12 decisions" in arm.stopped) for arm in experiment.status().arms] == [
        ("bad", True)
    ]
    assert len(experiment.store._monitor_cache.projection._sums) <= 8


@pytest.mark.slow
def test_an_exported_log_gives_the_experiments_report(create_recommender, clock, tmp_path):
    experiment = create_recommender()
    for step in range(10):
        experiment.reward(experiment.rank(2, VISITOR, candidates=build_items(step))[step % 2])
    clock.advance("2h")
    assert experiment.export(tmp_path / "log.csv") == 20
    columns = ["arm", "count", "reward"]
    expected = experiment.report().arms[columns].sort("arm")
    assert kuji.report(tmp_path / "log.csv").arms[columns].sort("arm").equals(expected)
    assert expected.select(pl.sum("count", "reward")).row(0) == (20, 10)


def test_a_holdout_with_a_candidate_can_be_added_later(create_experiment, sqlite_path):
    experiment = create_experiment(sqlite_path, None)
    experiment.update_settings(holdout={"arm": "plain", "share": 0.5})
    assert experiment.shares(candidates=["plain", "bold"]) == pytest.approx({"plain": 0.75, "bold": 0.25})
