import numpy as np
import pytest


@pytest.fixture
def play_rounds():
    """Plays rounds against `rate(arm, context)`, and returns each context with its decision."""

    def play_bandit(bandit, rounds, rate, draw_context=lambda rng: None, amount=1, seed=0):
        rng, log = np.random.default_rng(seed), []
        for _ in range(rounds):
            context = draw_context(rng)
            decision = bandit.choose(context)
            bandit.learn(decision, amount * (rng.random() < rate(decision.arm, context)))
            log.append((context, decision))
        return log

    return play_bandit
