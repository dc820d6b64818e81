"""When a simulation's rewards reach the learner."""

import numpy as np

from kuji.arrays import Floats
from kuji.engine.environment import Environment
from kuji.engine.random import Random
from kuji.engine.simulator import FeedbackQueue
from kuji.errors import KujiError
from kuji.simulation.job import Job

_MAX_QUEUED_OUTCOMES = 10**7


def build_feedback(job: Job) -> tuple[FeedbackQueue, Environment]:
    """Return the queue, and the environment without the rewards that would come after the window."""
    window, environment = job.scenario.settings.window, job.scenario.build_environment()
    if window and job.delay:
        raise KujiError("give window or delay, not both: with a window, reward_delay delays the rewards")
    delay, mean_delays = window or job.delay, _list_mean_delays(job)
    if (queue_size := min(delay + job.batch_size, job.horizon)) > _MAX_QUEUED_OUTCOMES:
        raise KujiError(
            f"{'window' if window else 'delay'} and batch queue {queue_size:,} outcomes: "
            f"the limit is {_MAX_QUEUED_OUTCOMES:,}"
        )
    if mean_delays.any():
        if not window:
            raise KujiError("reward_delay needs a window: the number of rounds after which a reward is lost")
        environment.rates = environment.rates * -np.expm1(-window / mean_delays.clip(1e-9))
        environment.initial_best_means = (environment.rates[0] * environment.amounts).max(axis=1)
    queue = FeedbackQueue(
        delay=delay,
        batch_size=job.batch_size,
        has_window=bool(window),
        rng=Random(),
        mean_reward_delays=mean_delays,
    )
    return queue.resize(queue=queue_size), environment


def _list_mean_delays(job: Job) -> Floats:
    default = job.scenario.settings.reward_delay
    arms = job.scenario.truth.arms.values()
    return np.array([default if arm.reward_delay is None else arm.reward_delay for arm in arms], np.float64)
