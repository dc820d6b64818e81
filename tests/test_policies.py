import math

import numpy as np
import pytest

import kuji
from kuji.policies import parse_policy


@pytest.mark.parametrize(
    ("text", "policy"),
    [
        ("epsilon-greedy:epsilon=0.2", kuji.EpsilonGreedy(np.float64(0.2))),
        (" Epsilon_Greedy : epsilon = .2, half-life=500", kuji.EpsilonGreedy(0.2, half_life=500)),
        ("thompson:prior=[1,99],floor=1e-2", kuji.Thompson((1, 99), floor=0.01)),
        ("ab-test:explore=1e3", kuji.ABTest(1000)),
    ],
)
def test_text_and_objects_agree(text, policy):
    assert parse_policy(text) == policy == parse_policy(str(policy))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("thomson", "did you mean 'thompson'"),
        ("ucb:alpha=2", "unknown ucb setting 'alpha'"),
        ("epsilon-greedy:0.2", "key=value"),
        ("epsilon-greedy:epsilon=1.5", "epsilon is 1.5"),
        ("epsilon-greedy:epsilon=lots", "epsilon is 'lots'"),
        ("linucb:prior_variance=0", "prior_variance is 0"),
        ("linear-thompson:noise_variance=inf", "noise_variance is inf"),
        ("random:half_life=5", "half_life"),
        ("ab-test", "needs explore"),
    ],
)
def test_bad_text_names_its_cause(text, cause):
    with pytest.raises(kuji.KujiError, match=cause):
        parse_policy(text)


def test_objects_are_checked_when_made():
    with pytest.raises(kuji.KujiError, match="floor is nan"):
        kuji.UCB(floor=math.nan)
