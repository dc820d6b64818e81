"""A process may change from the interpreter to machine code at any call, so the two must agree."""

import math

import numba  # noqa: F401 - it reads NUMBA_DISABLE_JIT when it is imported
import numpy as np
import pytest

import kuji
from kuji.engine.jit import math as total_math


class FirstArm:
    def choose(self, context, eligible, rng):
        return eligible[0]

    def learn(self, arm, context, reward):
        pass


@pytest.fixture
def assert_modes_agree(monkeypatch):
    """Returns a function that compares the names and numbers that a generator yields in the two modes."""

    def compare_results(generate_results, *arguments):
        results = []
        for value in "01":
            monkeypatch.setenv("NUMBA_DISABLE_JIT", value)
            results.append(list(generate_results(*arguments)))
        assert list(map(type, results[1])) == list(map(type, results[0]))
        assert results[1] == [
            pytest.approx(each, rel=1e-7, abs=1e-12) if type(each) is float else each for each in results[0]
        ]

    return compare_results


def generate_decisions(options, round_count, create_request):
    rng, bandit = np.random.default_rng(3), kuji.Bandit(**options, seed=5)
    for round_index in range(round_count):
        request = create_request(rng)
        decisions = [bandit.choose(**request)] if round_index % 7 else bandit.rank(2, **request)
        for decision in decisions:
            yield from (decision.id, decision.arm, decision.probability)
            is_sale = rng.random() < (0.5 if decision.arm in "ab" else 0.2)
            bandit.learn(decision, is_sale * rng.lognormal(3) if options.get("reward") else is_sale)
    yield from bandit.estimates(**request)["mean"]


def test_decisions_without_a_context(assert_modes_agree, policy):
    assert_modes_agree(generate_decisions, {"arms": list("abcd"), "policy": policy}, 60, lambda rng: {})


@pytest.mark.parametrize("has_attributes", [False, True])
def test_decisions_with_a_context(assert_modes_agree, regression_policy, has_attributes):
    arms = {name: {"tone": name in "ac", "size": float(name < "c")} for name in "abcd"}
    options = {"arms": arms if has_attributes else list(arms), "context": {"city": str, "age": float}}

    def create_request(rng):
        return {"context": {"city": "xyz"[rng.integers(3)], "age": rng.normal(40, 10)}}

    assert_modes_agree(generate_decisions, options | {"policy": regression_policy}, 40, create_request)


@pytest.mark.parametrize("policy", ["auto", "thompson"])
def test_decisions_for_amounts(assert_modes_agree, policy):
    options = {"arms": list("abc"), "policy": policy, "reward": "amount"}
    assert_modes_agree(generate_decisions, options, 60, lambda rng: {})


def test_decisions_among_candidates_with_vectors(assert_modes_agree):
    topics = np.random.default_rng(0).normal(size=(2, 37))

    def create_request(rng):
        vectors = rng.normal(size=(3, 2)) @ topics + rng.normal(size=(3, 37)) / 3
        items = {name: {"text": row, "price": rng.random()} for name, row in zip("abc", vectors, strict=True)}
        return {"context": {"city": "xy"[rng.integers(2)]}, "candidates": items}

    options = {"attributes": {"text": 37, "price": float}, "context": {"city": str}}
    assert_modes_agree(generate_decisions, options, 130, create_request)


@pytest.mark.parametrize("policy", ["thompson", "ucb", FirstArm])
def test_simulations(assert_modes_agree, policy):
    assert_modes_agree(lambda: kuji.simulate([0.2, 0.5], policy, runs=2, horizon=100, seed=1).runs["reward"])


def test_functions_give_the_results_of_the_c_library_where_python_raises():
    with np.errstate(all="ignore"):
        assert (total_math.exp(1e3), total_math.log(0.0), 1 / total_math.sqrt(0.0)) == (
            math.inf,
            -math.inf,
            math.inf,
        )
        assert math.isnan(total_math.sqrt(-1.0))
