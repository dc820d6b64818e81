"""`auto` in campaigns that a scenario cannot describe, for regret.py: a stored experiment, and an outlier."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import kuji
from kuji.experiments import times

STEP_SIZE = 250  # decisions between two imports of rewards; there is one decision a second
OUTLIER_BATCH_SIZE, OUTLIER_BATCH_COUNT, OUTLIER_BATCH_INDEX = 500, 200, 2


def run_stored_experiment(rates, mean_delays, window, horizon, rng):
    """Return the regret, and whether a report, read ten times in all, ever named a winner."""
    arm_names, start_time = list(map(str, range(len(rates)))), times.get_current_time()
    pending_ids, due_rounds, regret, has_winner = np.empty(0, object), np.empty(0), 0.0, False
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(times, "get_current_time", return_value=start_time) as clock,
        kuji.Experiment.create(
            "delays",
            arm_names,
            window=f"{window}s",
            db=Path(directory, "kuji.db"),
            seed=int(rng.integers(2**31)),
        ) as experiment,
    ):
        for end in range(STEP_SIZE, horizon + 1, STEP_SIZE):
            decisions = experiment.choose_many(STEP_SIZE)
            arms = decisions["arm"].cast(str).cast(int).to_numpy()
            regret += float((rates.max() - rates[arms]).sum())
            is_click = rng.random(STEP_SIZE) < rates[arms]
            pending_ids = np.append(pending_ids, decisions["id"].to_numpy()[is_click])
            due_rounds = np.append(due_rounds, end - STEP_SIZE + rng.exponential(mean_delays[arms[is_click]]))
            clock.return_value = start_time + end * times.SECOND
            if (is_due := due_rounds <= end).any():
                experiment.reward_many({"id": pending_ids[is_due].tolist()}, value=1)
                pending_ids, due_rounds = pending_ids[~is_due], due_rounds[~is_due]
            if end % (horizon // 10) == 0:
                has_winner |= experiment.report().winner is not None
    return regret, has_winner


def run_with_outlier(amount, rng):
    """Return the share of later traffic of the worse arm, which gets one order of `amount`, if any."""
    bandit, rates = (
        kuji.Bandit([0, 1], reward="amount", seed=int(rng.integers(2**62))),
        np.array([0.05, 0.04]),
    )
    shares = []
    for batch_index in range(OUTLIER_BATCH_COUNT):
        decisions = bandit.choose_many(OUTLIER_BATCH_SIZE)
        arms = decisions["arm"].to_numpy()
        rewards = (rng.random(len(arms)) < rates[arms]) * rng.lognormal(np.log(50) - 0.125, 0.5, len(arms))
        bandit.learn_many(decisions.with_columns(reward=rewards))
        if batch_index == OUTLIER_BATCH_INDEX and amount:
            bandit.learn_many({"arm": [1], "reward": [amount]})
        shares.append(arms.mean())
    return np.mean(shares[OUTLIER_BATCH_INDEX + 1 :])
