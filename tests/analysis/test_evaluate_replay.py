import numpy as np

import kuji


def test_a_replayed_ab_test_keeps_its_winner():
    """Arm a wins the test and then earns nothing. A policy that continued to learn would switch to b."""
    rng, is_early = np.random.default_rng(0), np.arange(8_000) < 400
    is_a = rng.random(len(is_early)) < 0.5
    rate = np.where(is_a, 1.0 * is_early, np.where(is_early, 0.4, 1.0))
    log = {"arm": np.where(is_a, "a", "b"), "reward": rng.random(len(is_early)) < rate}
    result = kuji.evaluate(log | {"probability": np.full(len(is_early), 0.5)}, "ab-test:explore=100")
    assert result["value"].item() < 0.1
