"""`kuji.evaluate`: how often its intervals cover, its values on real logs, and its speed.

python benchmarks/evaluation.py coverage [--logs 400] [--logger auto]...
python benchmarks/evaluation.py replay [--logs 200]
python benchmarks/evaluation.py real DIRECTORY    # holds obd/, the Open Bandit Dataset sample
python benchmarks/evaluation.py heavy DIRECTORY [--logs 400]
python benchmarks/evaluation.py speed [--rows 10000000]
"""

import timing  # isort: skip

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
lazy from estimators.bandits import ips, snips

import kuji
from kuji import evaluate


class Case(NamedTuple):
    rates: Sequence[float]  # each arm's probability of a reward
    row_count: int
    amounts: bool = False


CASES = {
    "2 arms near 1%, 1,000 rows": Case([0.008, 0.012], 1_000),
    "5 arms near 1%, 5,000 rows": Case([0.006, 0.008, 0.01, 0.012, 0.016], 5_000),
    "10 arms, 3% to 12%, 5,000 rows": Case(np.linspace(0.03, 0.12, 10), 5_000),
    "3 arms, 30% to 70%, 1,000 rows": Case([0.3, 0.5, 0.7], 1_000),
    "3 arms, lognormal sales near 5%, 3,000 rows": Case([0.04, 0.05, 0.07], 3_000, amounts=True),
}


def simulate_log(rng, logging_policy, case):
    """The logging policy learns after every 50 decisions. An amount has the mean 1."""
    rates, arm_count, row_count = np.asarray(case.rates), len(case.rates), case.row_count
    reward_sizes = rng.lognormal(-0.5, 1, row_count) if case.amounts else np.ones(row_count)
    uniform_draws = rng.random(row_count)
    if logging_policy == "random":
        chosen, probabilities = rng.integers(arm_count, size=row_count), np.full(row_count, 1 / arm_count)
    else:
        reward = "amount" if case.amounts else "binary"
        bandit = kuji.Bandit(
            range(arm_count), policy=logging_policy, reward=reward, seed=int(rng.integers(2**31))
        )
        decisions = []
        for start in range(0, row_count, 50):
            decisions += [bandit.choose() for _ in range(50)]
            for row, decision in enumerate(decisions[start:], start):
                bandit.learn(decision, float(reward_sizes[row] * (uniform_draws[row] < rates[decision.arm])))
        chosen = np.array([decision.arm for decision in decisions])
        probabilities = np.array([decision.probability for decision in decisions])
    return {
        "arm": chosen,
        "probability": probabilities,
        "reward": reward_sizes * (uniform_draws < rates[chosen]),
    }


def measure_coverage(options):
    print("Each cell: the share of intervals that cover the true value, and its mean width")
    print("over 3.92 standard deviations of the estimate.")
    timing.print_header("Log", "Case", "Target", "Answered", "IPS", "SNIPS", "DR")
    for logging_policy in options.logger or ["random", "thompson", "auto"]:
        for name, case in CASES.items():
            rates = case.rates
            rng, arms = np.random.default_rng(options.seed), range(len(rates))
            targets = {"even": "random", "best arm": {arms[-1]: 1}, "worst arm": {0: 1}}
            true_values = {"even": np.mean(rates), "best arm": rates[-1], "worst arm": rates[0]}
            logs = (simulate_log(rng, logging_policy, case) for _ in range(options.logs))
            results = pl.concat(evaluate(log, targets, arms=arms) for log in logs).drop_nulls("value")
            for target, true_value in true_values.items():
                estimates = [
                    results.filter(target=target, estimator=estimator) for estimator in ("ips", "snips", "dr")
                ]
                answered = f"{len(estimates[0]) / options.logs:.0%}"
                timing.print_row(
                    logging_policy,
                    name,
                    target,
                    answered,
                    *(format_coverage(rows, true_value) for rows in estimates),
                )


def format_coverage(estimates, true_value):
    if len(estimates) < 2:
        return "-"
    covered = ((estimates["low"] <= true_value) & (estimates["high"] >= true_value)).mean()
    relative_width = (estimates["high"] - estimates["low"]).mean() / 3.92 / estimates["value"].std()
    return f"{covered:.1%}, {relative_width:.2f}x"


def compare_replay_with_simulation(options):
    timing.print_header("Policy", "Case", "Simulated", "Replayed", "Covered, width")
    for policy in ("thompson", "epsilon-greedy"):
        for name, case in CASES.items():
            if case.amounts:
                continue
            rng, horizon = np.random.default_rng(options.seed), case.row_count // len(case.rates)
            simulated = kuji.simulate(
                list(case.rates), policy, runs=4_000, horizon=horizon, seed=1, workers=1
            )
            true_value = simulated.summary["reward"].item() / horizon
            logs = (simulate_log(rng, "random", case) for _ in range(options.logs))
            estimates = pl.concat(evaluate(log, policy) for log in logs).drop_nulls("value")
            timing.print_row(
                policy,
                name,
                f"{true_value:.4f}",
                f"{estimates['value'].mean():.4f}",
                format_coverage(estimates, true_value),
            )


def evaluate_real_logs(options):
    directory = options.directory / "obd"
    shares = directory / "bts_action_dist_all.csv"
    timing.print_header("Log", "Estimator", "Value", "Interval", "Effective rows")
    for name, target in [("bts_all", "random"), ("random_all", shares), ("bts_women", "random")]:
        for row in evaluate(directory / f"{name}.csv.gz", target).to_dicts():
            cells = (
                [row["reason"], ""]
                if row["reason"]
                else [f"{row['value']:.6g}", f"{row['low']:.2g} to {row['high']:.2g}"]
            )
            timing.print_row(name, row["estimator"], *cells, f"{row['effective_rows']:,.1f}")


def measure_heavy_weight_coverage(options):
    """Keep the arms and weights of `bts_all`, and draw clicks at known rates whose mean is 0.4%."""
    log = pl.read_csv(options.directory / "obd" / "bts_all.csv.gz", columns=["item_id", "propensity_score"])
    arms, weights = log["item_id"].to_numpy(), 1 / 80 / log["propensity_score"].to_numpy()
    counts, rng = np.bincount(arms), np.random.default_rng(options.seed)
    relative_rates = {
        "equal": lambda: np.ones(80),
        "lognormal, sigma 1": lambda: rng.lognormal(0, 1, 80),
        "rarest 20 arms 5x": lambda: np.where(counts <= np.sort(counts)[19], 5.0, 1.0),
    }
    timing.print_header("Arms' rates", "SNIPS covers", "Mean upper end", "A bootstrap covers")
    for name, draw_rates in relative_rates.items():
        results = []
        for _ in range(options.logs):
            rates = draw_rates()
            clicks = rng.random(len(arms)) < (rates * 0.004 / rates.mean())[arms]
            row = evaluate(log.with_columns(click=clicks), "random", estimators="snips").row(0, named=True)
            resampled_sums = rng.poisson(1, (1_000, clicks.sum())) @ weights[clicks]
            low, high = np.quantile(resampled_sums / len(arms), [0.025, 0.975])
            results.append((row["low"] <= 0.004 <= row["high"], row["high"], low <= 0.004 <= high))
        coverage, upper_end, bootstrap_coverage = np.mean(results, axis=0)
        timing.print_row(name, f"{coverage:.1%}", f"{upper_end:.4f}", f"{bootstrap_coverage:.1%}")


def run_vw_estimators(path):
    estimators = ips.Estimator(), snips.Estimator()
    with path.open(newline="") as file:
        rows = csv.reader(file)
        next(rows)
        for _, probability, reward in rows:
            probability, reward = float(probability), float(reward)
            for estimator in estimators:
                estimator.add_example(probability, reward, 0.1)
    return [estimator.get() for estimator in estimators]


def measure_peak_gigabytes(*arguments):
    """Return the peak resident memory of a new Python process. Linux reports it in kilobytes."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e9


def write_log(path, row_count):
    """Write ten arms whose shares change every 1,000 rows, in batches to limit this process's memory."""
    rng, names = np.random.default_rng(0), pl.Series([f"arm-{arm}" for arm in range(10)])
    with path.open("wb") as file:
        for start in range(0, row_count, 1_000):
            shares = rng.dirichlet(np.full(10, 5.0))
            chosen = rng.choice(10, 1_000, p=shares)
            rewards = (rng.random(1_000) < 0.03 + 0.01 * chosen).astype(int)
            batch = pl.DataFrame(
                {"arm": names.gather(chosen), "probability": shares[chosen], "reward": rewards}
            )
            batch.write_csv(file, include_header=start == 0)


def measure_speed(options):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        write_log(path, options.rows)
        memory = measure_peak_gigabytes("-m", "kuji", "evaluate", path, "--policy", "random")
        expected = evaluate(path, "random", estimators=["ips", "snips"])["value"]
        seconds = timing.measure_interleaved(
            3,
            read_csv=lambda: bool(len(pl.read_csv(path))),
            ips_and_snips=lambda: bool(len(evaluate(path, "random", estimators=["ips", "snips"]))),
            all_estimators=lambda: bool(len(evaluate(path, "random"))),
        )
        seconds |= timing.measure_interleaved(
            1, vw_estimators=lambda: np.testing.assert_allclose(run_vw_estimators(path), expected) or 1
        )
    timing.print_header(f"{options.rows:,} rows from CSV", "Time", "Over read_csv", "vw-estimators over this")
    for name, elapsed in seconds.items():
        ratios = elapsed / seconds["read_csv"], seconds["vw_estimators"] / elapsed
        timing.print_row(name, timing.format_duration(elapsed), *(f"{ratio:.1f}x" for ratio in ratios))
    print(f"\nPeak memory of kuji evaluate: {memory:.2f} GB. Threads: {pl.thread_pool_size()}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {
        "coverage": measure_coverage,
        "replay": compare_replay_with_simulation,
        "real": evaluate_real_logs,
        "heavy": measure_heavy_weight_coverage,
        "speed": measure_speed,
    }
    parser.add_argument("part", choices=parts)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--logs", type=int, default=400)
    parser.add_argument("--logger", action="append")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    if options.part in ("real", "heavy") and not options.directory:
        parser.error(f"{options.part} needs the data's directory")
    parts[options.part](options)
