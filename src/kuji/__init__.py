"""Multi-armed and contextual bandits: simulate before launch, decide live, find out what won."""

# The imports are lazy, so that `import kuji` does not load Numba or Polars.
from kuji import forks  # noqa: F401 - it must observe every fork
from kuji.version import VERSION
lazy from kuji.analysis.evaluate import evaluate
lazy from kuji.analysis.planning import TrafficPlan, plan_traffic
lazy from kuji.analysis.report import Report, report
lazy from kuji.analysis.split import split
lazy from kuji.analysis.targeting import Targeting, learn_targeting
lazy from kuji.bandit.bandit import Bandit, Decision
lazy from kuji.bandit.compilation import compile_policies
lazy from kuji.errors import ConflictError, KujiError, NotFoundError, StorageError
lazy from kuji.experiments.experiment import Experiment
lazy from kuji.policies import (
    UCB,
    ABTest,
    Auto,
    EpsilonGreedy,
    LinearThompson,
    LinUCB,
    LogisticThompson,
    Policy,
    Random,
    Thompson,
    TopTwo,
)
lazy from kuji.simulation.api import simulate, sweep
lazy from kuji.simulation.result import Result
lazy from kuji.simulation.scenario import Scenario
lazy from kuji.spec import combinations

__all__ = [
    "UCB",
    "ABTest",
    "Auto",
    "Bandit",
    "ConflictError",
    "Decision",
    "EpsilonGreedy",
    "Experiment",
    "KujiError",
    "LinUCB",
    "LinearThompson",
    "LogisticThompson",
    "NotFoundError",
    "Policy",
    "Random",
    "Report",
    "Result",
    "Scenario",
    "StorageError",
    "Targeting",
    "Thompson",
    "TopTwo",
    "TrafficPlan",
    "combinations",
    "compile_policies",
    "evaluate",
    "learn_targeting",
    "plan_traffic",
    "report",
    "simulate",
    "split",
    "sweep",
]
__version__ = VERSION
