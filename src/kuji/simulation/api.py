"""`simulate` and `sweep`."""

import functools
import itertools
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from msgspec import Meta

from kuji.errors import KujiError
from kuji.policies import Policy, parse_policy
from kuji.simulation.custom import CustomPolicy, get_custom_label
from kuji.simulation.job import Job
from kuji.simulation.result import Result, SweepPoint
from kuji.simulation.scenario import BUILT_IN, Scenario
from kuji.simulation.scheduler import ClusterLike, execute_job
from kuji.simulation.schema import Horizon, Round, RunCount
from kuji.validation import Seed, convert_value, to_builtin, to_list

type ScenarioLike = Scenario | str | os.PathLike[str] | Iterable[float] | Mapping[str, Any]
type PolicyLike = str | Policy | type[Policy] | CustomPolicy | type[CustomPolicy]
_WorkerCount = Annotated[int, Meta(ge=1, le=1024)]


def simulate(
    scenario: ScenarioLike,
    policies: PolicyLike | Iterable[PolicyLike] | None = None,
    *,
    runs: int | None = None,
    horizon: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    cluster: ClusterLike = None,
    delay: int | None = None,
    batch: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Result:
    """Run policies on a scenario, with common random numbers. Omitted settings come from the scenario.

    Args:
        scenario: A `Scenario`, a built-in one's name, a TOML file, or the arms' rates as a list or a mapping.
        policies: One policy or several: each a `Policy`, its text form, or a class or object with `choose`
            and `learn` methods.
        runs: The number of independent runs of each policy.
        horizon: The number of rounds in a run.
        seed: With the same seed the results are the same, for any number of workers. By default it is random.
        workers: The number of threads. By default, one for each core.
        cluster: A Dask scheduler's address or a `Client`, whose workers replace the local threads.
        delay: The number of rounds before an outcome can be learned.
        batch: Outcomes are learned only at the end of each batch of this many rounds.
        progress: Called periodically with the number of completed rounds and their total.

    Returns:
        The rewards and regrets as tables, with methods to plot and save them.

    Raises:
        KujiError: An argument is invalid, a round has no eligible arm, or the cluster is unusable.
    """
    scenario = _to_scenario(scenario)
    settings = scenario.settings

    def read_option(value: int | None, option_type: Any, name: str, default: int) -> int:
        return default if value is None else int(convert_value(value, option_type, name))

    job = Job(
        scenario,
        _label_policies(scenario.list_default_policies() if policies is None else to_list(policies)),
        run_count=read_option(runs, RunCount, "runs", settings.runs),
        horizon=read_option(horizon, Horizon, "horizon", settings.horizon),
        seed=read_option(seed, Seed, "seed", secrets.randbelow(10**6)),
        delay=read_option(delay, Round, "delay", settings.delay),
        batch_size=read_option(batch, Horizon, "batch", settings.batch),
    )
    worker_count = read_option(workers, _WorkerCount, "workers", os.process_cpu_count() or 1)
    return Result(job, execute_job(job, worker_count, progress, cluster))


def sweep(
    scenario: ScenarioLike,
    policies: str | Policy | Iterable[str | Policy],
    setting: str,
    values: Iterable[Any],
    **options: Any,
) -> Result:
    """Simulate each policy with each value of one of its settings.

    Args:
        scenario: As for `simulate`.
        policies: One built-in policy or several, which all have the setting.
        setting: The setting's name, such as "epsilon".
        values: Its values: numbers, or None.
        **options: The keyword arguments of `simulate`.

    Returns:
        A result whose `sweep` table has a row for each policy and value.

    Raises:
        KujiError: A policy lacks the setting or rejects a value, or `simulate` raises it.
    """
    values_type = Annotated[list[int | float | None], Meta(min_length=1)]
    numbers = convert_value([to_builtin(value) for value in to_list(values)], values_type, "values")
    points = {}
    for base_policy, value in itertools.product(to_list(policies), numbers):
        policy = parse_policy(base_policy, **{setting: value})
        points[policy] = SweepPoint(policy.format_text(omit=setting), setting, value)
    result = simulate(scenario, list(points), **options)
    return Result(result.job, result.run_results, list(points.values()))


def _to_scenario(source: ScenarioLike) -> Scenario:
    if isinstance(source, Scenario):
        return source
    if isinstance(source, str) and source in BUILT_IN:
        return _load_built_in(source)
    if isinstance(source, str | os.PathLike):
        return Scenario.load(source)
    if hasattr(source, "columns"):
        raise KujiError("to simulate from a table, use Scenario.from_counts or Scenario.from_labels")
    if not isinstance(source, Iterable):
        raise KujiError(
            f"scenario must be a name, a TOML file, a list of rates or a Scenario, not {source!r}"
        )
    return Scenario(source, name="rates")


@functools.cache
def _load_built_in(name: str) -> Scenario:
    """Cached, because loading takes a quarter of a short simulation's time."""
    return Scenario.load(name)


def _label_policies(sources: list[Any]) -> dict[str, Policy | CustomPolicy]:
    """A policy's label is its text as given. Duplicates are numbered."""
    if not sources:
        raise KujiError("policies is empty: give at least one")
    policies: dict[str, Policy | CustomPolicy] = {}
    for source in sources:
        if hasattr(source, "choose") != hasattr(source, "learn"):
            raise KujiError(f"your policy {get_custom_label(source)} needs both a choose and a learn method")
        policy = source if isinstance(source, CustomPolicy) else parse_policy(source)
        label = get_custom_label(policy) if isinstance(policy, CustomPolicy) else str(policy)
        label = source.strip() if isinstance(source, str) else label
        unique_label, number = label, 1
        while unique_label in policies:
            unique_label = f"{label} ({(number := number + 1)})"
        policies[unique_label] = policy
    return policies
