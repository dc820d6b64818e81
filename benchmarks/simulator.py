"""The simulator's speed, scaling and memory: `python benchmarks/simulator.py`."""

from timing import format_duration, measure_interleaved, print_header, print_row, run_sections

# isort: split

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import ads
import bayesianbandits as peer
import numpy as np
import numpy_simulator
from live_peers import run_bayesianbandits_on_ads

import kuji

KUJI = str(Path(sys.executable).with_name("kuji"))


def run_simulation(scenario, policy, runs, horizon, workers=1):
    return kuji.simulate(
        scenario, policy, runs=runs, horizon=horizon, seed=1, workers=workers
    ).job.round_count


def run_numpy(policy, rates):
    numpy_simulator.simulate_regret(policy, rates, 500, 10_000)
    return 500 * 10_000


def measure_command(*arguments):
    """Return its seconds and peak megabytes."""
    start = time.perf_counter()
    no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(arguments, **no_output)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def measure_ten_arms():
    """All but the first set of rates are drawn afresh in each run of the benchmark."""
    rng, policies = np.random.default_rng(), ("epsilon-greedy:epsilon=0.2", "ucb", "thompson")
    print_header("Ten arms, a round: kuji, NumPy", *(policy.partition(":")[0] for policy in policies))
    rate_sets = {"`ten-arms`": kuji.Scenario.load("ten-arms").truth.rates[0, 0]}
    for low, high in ((0, 1), (0, 0.2), (0.4, 0.5), (0.02, 0.04), (0.001, 0.01)):
        rate_sets[f"U({low}, {high})"] = rng.uniform(low, high, 10)
    for name, rates in rate_sets.items():
        cells = []
        for policy in policies:
            own, peer_seconds = measure_interleaved(
                kuji=partial(run_simulation, rates.tolist(), policy, 500, 10_000),
                peer=partial(run_numpy, policy, rates),
            ).values()
            cells.append(
                f"{format_duration(own)}, {format_duration(peer_seconds)} ({peer_seconds / own:.1f}x)"
            )
        print_row(name, *cells)


def measure_ads():
    print_header("`ads`, a round", "kuji", "bayesianbandits", "Ratio", "kuji at 500,000 over 5,000")
    linear = partial(peer.NormalRegressor, alpha=1e3, beta=1e4)
    peers = {
        "linucb": (linear, peer.UpperConfidenceBound),
        "linear-thompson": (linear, peer.ThompsonSampling),
        "logistic-thompson": (peer.BayesianGLM, peer.ThompsonSampling),
    }
    for policy in ads.SCENARIO.list_default_policies():
        if (name := policy.partition(":")[0]) in peers:
            times = measure_interleaved(
                3,
                short=partial(run_simulation, "ads", policy, 100, 5_000),
                long=partial(run_simulation, "ads", policy, 1, 500_000),
                peer=partial(
                    run_bayesianbandits_on_ads, *peers[name], np.random.default_rng(0).random(1_000)
                ),
            )
            short, long, peer_seconds = times.values()
            print_row(
                name,
                format_duration(short),
                format_duration(peer_seconds),
                f"{peer_seconds / short:.0f}x",
                f"{long / short:.2f}",
            )


def measure_cores():
    print_header("A round", "One core", "Two cores", "Ratio")
    for scenario, runs, horizon in (("ten-arms", 500, 10_000), ("ads", 10, 50_000)):
        job = partial(run_simulation, scenario, None, runs, horizon)
        times = measure_interleaved(one=partial(job, 1), two=partial(job, 2))
        print_row(scenario, *map(format_duration, times.values()), f"{times['one'] / times['two']:.2f}x")


def measure_commands():
    print_header("Command", "Time", "Peak memory")
    for scenario in ("ten-arms", "ads"):
        seconds, peak = min(measure_command(KUJI, "simulate", scenario) for _ in range(2))
        print_row(f"`kuji simulate {scenario}`", format_duration(seconds), f"{peak:.0f} MB")
    seconds, peak = measure_command(KUJI, "simulate", "ten-arms", "--horizon", "1000000")
    print_row("`kuji simulate ten-arms --horizon 1000000`", format_duration(seconds), f"{peak:.0f} MB")
    for name, arguments in {
        "kuji --help": (KUJI, "--help"),
        "import numpy": (sys.executable, "-c", "import numpy"),
    }.items():
        print_row(f"`{name}`", format_duration(min(measure_command(*arguments)[0] for _ in range(10))), "")


if __name__ == "__main__":
    run_sections(measure_ten_arms, measure_ads, measure_cores, measure_commands)
