"""The fastest peer of the simulator: ten arms in NumPy, vectorised across runs by hand."""

import numpy as np


def simulate_regret(policy, rates, runs, horizon, seed=0):
    """Each run's regret. Every arm is tried once first, and a tiny jitter breaks ties at random."""
    rng = np.random.default_rng(seed)
    arm_count, rows = len(rates), np.arange(runs)
    pulls, clicks = np.zeros((runs, arm_count)), np.zeros((runs, arm_count))
    means, widths = np.zeros((runs, arm_count)), np.zeros((runs, arm_count))
    for round_index in range(horizon):
        if policy == "thompson":
            arm = rng.beta(1 + clicks, 1 + pulls - clicks).argmax(1)
        elif round_index < arm_count:
            arm = np.full(runs, round_index)
        elif policy == "ucb":
            arm = (means + np.sqrt(np.log(round_index)) * widths).argmax(1)
        else:
            arm = np.where(rng.random(runs) < 0.2, rng.integers(arm_count, size=runs), means.argmax(1))
        flat_index = rows * arm_count + arm
        pulled = pulls.ravel()[flat_index] + 1
        clicked = clicks.ravel()[flat_index] + (rng.random(runs) < rates[arm])
        pulls.ravel()[flat_index], clicks.ravel()[flat_index] = pulled, clicked
        if policy != "thompson":
            means.ravel()[flat_index] = clicked / pulled + 1e-12 * rng.random(runs)
        if policy == "ucb":
            widths.ravel()[flat_index] = np.sqrt(0.5 / pulled)
    return pulls @ (rates.max() - rates)
