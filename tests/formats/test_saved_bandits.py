"""Bandits saved by each release open whole. Run this file to add the fixtures of a new format version."""

import json
from pathlib import Path

import numpy as np
import pytest

import kuji
from kuji.policies import POLICIES

FIXTURE_DIRECTORY = Path(__file__).parent / "bandits"
ADS = kuji.combinations(design=["x", "y"], font=["p", "q"])
CATEGORIES, MIXED = {"who": str}, {"who": str, "age": float}
# Each case reaches stored state that the plain fixture of its policy lacks.
CASES = {
    "attributes": {"arms": ADS, "context": CATEGORIES, "policy": "auto"},
    "compressed-history": {"context": MIXED, "policy": "linucb:half_life=3000", "round_count": 4_500},
    "monte-carlo": {"arms": ADS, "context": MIXED, "policy": "logistic-thompson"},
    "no-probabilities": {"context": CATEGORIES, "policy": "thompson:prior=[2,30]", "probabilities": False},
    "numbers": {"context": MIXED, "policy": "auto:half_life=200", "reward": "amount"},
    "terms": {"arms": ADS, "context": MIXED, "policy": "linear-thompson", "terms": ["design", "who:font"]},
    "top-two-decay": {"context": CATEGORIES, "policy": "top-two:half_life=100"},
    "ucb-decay": {"context": CATEGORIES, "policy": "ucb:half_life=100"},
}


def list_fixtures(pattern):
    paths = sorted(FIXTURE_DIRECTORY.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=lambda path: "-".join(path.with_suffix("").parts[-3:]))


@list_fixtures("*/*.kuji")
def test_a_policy_opens_whole(path):
    expected, bandit = json.loads(path.with_suffix(".json").read_text()), kuji.Bandit.load(path)
    assert str(bandit.policy) == expected["policy"]
    assert bandit.arms == ["a", "c", "d"]
    for name, column in expected["estimates"].items():
        assert bandit.estimates({"who": "x"})[name].to_list() == pytest.approx(column)
    bandit.learn(expected["pending"], 1)
    assert bandit.pending == 0


@list_fixtures("*/cases/*.kuji")
def test_a_bandit_continues_as_in_the_release_that_saved_it(path):
    expected, bandit = json.loads(path.with_suffix(".json").read_text()), kuji.Bandit.load(path)
    decisions = continue_bandit(bandit, CASES[path.stem]["context"], expected["pending"])
    assert [row[:2] for row in decisions] == [row[:2] for row in expected["decisions"]]
    # The rule of `auto` in version 1 had other constants, so only its posterior carries over.
    tolerance = 0.005 if path.parts[-3] == "1" and bandit.policy.name == "auto" else 1e-6
    expected_probabilities = [row[2] for row in expected["decisions"]]
    assert [row[2] for row in decisions] == pytest.approx(expected_probabilities, abs=tolerance)


@pytest.mark.slow
@list_fixtures("*/rankings/*.kuji")
def test_rankings_and_hashed_effects_continue_as_saved(path):
    expected, bandit = json.loads(path.with_suffix(".json").read_text()), kuji.Bandit.load(path)
    assert bandit.expire() == expected["pending_count"]
    decisions = rank_pages(bandit, 20, seed=2)
    assert [row[0] for row in decisions] == [row[0] for row in expected["decisions"]]
    assert [row[1] for row in decisions] == pytest.approx([row[1] for row in expected["decisions"]], abs=1e-3)


def test_the_current_format_has_a_fixture_for_each_policy(policy):
    from kuji.bandit.serialization import VERSION

    assert (FIXTURE_DIRECTORY / str(VERSION) / f"{policy.partition(':')[0]}.kuji").exists()


def play_rounds(bandit, fields, round_count, seed):
    """Leaves every seventh decision pending. Returns all decisions."""
    rng, decisions = np.random.default_rng(seed), []
    for index in range(round_count):
        context = {"who": "xyz"[rng.integers(3)], "age": rng.normal(40, 10)}
        decisions.append(bandit.choose({name: context[name] for name in fields}))
        if index % 7:
            bandit.learn(decisions[-1], rng.random() < 0.3)
    return decisions


def continue_bandit(bandit, fields, pending_ids):
    decisions = play_rounds(bandit, fields, 20, seed=2)
    for decision_id in pending_ids:
        bandit.learn(decision_id, 1)
    decisions += play_rounds(bandit, fields, 20, seed=3)
    return [[str(decision.id), decision.arm, decision.probability] for decision in decisions]


def write_policy_fixture(directory, name, reward):
    policy = name + ":explore=50" * (name == "ab-test")
    bandit = kuji.Bandit(
        list("abc"), context=CATEGORIES, reward=reward, policy=policy, caps={"a": 90}, seed=1
    )
    for index in range(120):
        bandit.learn(bandit.choose({"who": "xy"[index % 2]}), index % 3 == 0)
    pending_id = bandit.choose({"who": "x"}).id
    bandit.retire_arm("b")
    bandit.add_arm("d")
    path = directory / f"{name}{'-amounts' * (reward == 'amount')}.kuji"
    if not path.exists():
        bandit.save(path)
        estimates = bandit.estimates({"who": "x"}).drop("arm").to_dict(as_series=False)
        expected = {"policy": str(bandit.policy), "pending": pending_id, "estimates": estimates}
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def write_case_fixture(path, arms=("a", "b", "c"), round_count=700, **settings):
    bandit = kuji.Bandit(arms, seed=1, **settings)
    play_rounds(bandit, settings["context"], 50, seed=0)
    bandit.add_arm("new", {"design": "z", "font": "p"} if arms is ADS else None)
    pending_ids = [each.id for each in play_rounds(bandit, settings["context"], round_count, seed=1)[:70:7]]
    if not path.exists():
        bandit.save(path)
        decisions = continue_bandit(bandit, settings["context"], pending_ids)
        path.with_suffix(".json").write_text(
            json.dumps({"pending": pending_ids, "decisions": decisions}) + "\n"
        )


def rank_pages(bandit, page_count, seed):
    """Leaves every seventh page pending. Returns each decision's arm and probability."""
    rng, rows = np.random.default_rng(seed), []
    for page in range(page_count):
        items = {
            f"item-{index}": {
                "design": "xy"[index % 2],
                "size": rng.normal(),
                "vector": rng.normal() + rng.normal(size=6) / 4,
            }
            for index in rng.permutation(20)[:5]
        }
        for decision in bandit.rank(2, {"who": rng.integers(500)}, candidates=None if bandit.arms else items):
            rows.append([decision.arm, decision.probability])
            if page % 7:
                bandit.learn(decision, rng.random() < 0.3)
    return rows


def write_ranking_fixture(path, **settings):
    if not path.exists():
        bandit = kuji.Bandit(context=CATEGORIES, seed=1, **settings)
        rank_pages(bandit, 500, seed=1)
        path.parent.mkdir(exist_ok=True)
        bandit.save(path)
        expected = {"pending_count": bandit.expire(), "decisions": rank_pages(bandit, 20, seed=2)}
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


def write_fixtures(version):
    directory = FIXTURE_DIRECTORY / version
    (directory / "cases").mkdir(parents=True, exist_ok=True)
    for name in POLICIES:
        write_policy_fixture(directory, name, "binary")
    for name in ("auto", "thompson"):
        write_policy_fixture(directory, name, "amount")
    for name, settings in CASES.items():
        write_case_fixture(directory / "cases" / f"{name}.kuji", **settings)
    attributes = {"design": str, "size": float, "vector": 6}
    write_ranking_fixture(directory / "rankings/candidates.kuji", attributes=attributes, caps={"item-1": 9})
    write_ranking_fixture(directory / "rankings/rare-values.kuji", arms=list("abc"), policy="auto:floor=0.1")


if __name__ == "__main__":
    import sys

    write_fixtures(sys.argv[1])
