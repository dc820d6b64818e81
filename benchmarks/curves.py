"""`auto` on curved effects and labelled tables: `python benchmarks/curves.py DATA RESULTS [REFERENCE]`.

DATA is a directory with mushroom, pendigits, shuttle, letter and magic, each as uci/NAME.csv.gz with its
class in the column `label`. The runs are saved in the JSON file RESULTS. The script uses only `Bandit`, so
an earlier release can run it too. Give that release's results as REFERENCE to get ratios.
"""

from timing import print_header, print_row  # isort: skip

import json
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

import kuji

FIRST_SEED = 1_000  # the constants were chosen on seeds below 200
AD_PROBLEMS, AD_RUNS, AD_ROUNDS = ("Curved", "Crossed", "Linear", "Irrelevant"), 24, 100_000
TABLES, TABLE_RUNS, TABLE_ROUNDS = ("mushroom", "pendigits", "shuttle", "letter", "magic"), 12, 5_000
ARM_AGES = np.array([24, 35, 46, 57, 68])
RESAMPLES = 2_000


def sample_ad_problem(name, rng):
    """Return the contexts, and the rates by round and arm. Each run has effects of its own."""
    arm_count = len(ARM_AGES)
    numbers = {"age": rng.uniform(18, 75, AD_ROUNDS), "hour": rng.uniform(0, 24, AD_ROUNDS)}
    numbers |= {f"noise{index}": rng.normal(size=AD_ROUNDS) for index in range(3)}
    device, audience = rng.choice(3, AD_ROUNDS, p=[0.55, 0.35, 0.1]), rng.integers(4, size=AD_ROUNDS)
    categories = {"device": device, "audience": audience}
    categories |= {"region": rng.integers(8, size=AD_ROUNDS), "browser": rng.integers(5, size=AD_ROUNDS)}
    age, phase = numbers["age"][:, None], numbers["hour"][:, None] / 24
    standard_age = (age - 46) / 16
    log_odds = (
        -3.6 + rng.normal(0, 0.1, arm_count) + rng.normal(0, 0.25, (3, 1))[device] + 0.15 * standard_age
    )
    if name == "Curved":
        log_odds += -0.15 + 0.25 * np.sin(2 * np.pi * phase) + 0.6 * (abs(age - ARM_AGES) < 7)
        log_odds += 0.25 * np.cos(2 * np.pi * (phase + rng.random(arm_count)))
    elif name == "Crossed":
        log_odds += -0.1 + rng.normal(0, 0.4, (3, 4, arm_count))[device, audience]
    elif name == "Linear":
        log_odds += rng.normal(0, 0.15, arm_count) * standard_age
        log_odds += rng.normal(0, 0.1, arm_count) * numbers["noise0"][:, None]
        log_odds += rng.normal(0, 0.15, (4, arm_count))[audience]
    return pl.DataFrame(numbers).hstack(pl.DataFrame(categories).cast(pl.String)), expit(log_odds)


def sample_table_problem(table, rng):
    labels = table["label"].rank("dense").to_numpy() - 1
    rows = rng.permutation(len(table))[:TABLE_ROUNDS]
    return table.drop("label")[rows], np.eye(labels.max() + 1)[labels[rows]]


def run_bandit(contexts, rates, rng):
    """Return the regret, and the CPU seconds of `choose` and `learn` for each round."""
    fields = {name: float if dtype.is_numeric() else str for name, dtype in contexts.schema.items()}
    bandit = kuji.Bandit(range(rates.shape[1]), context=fields, seed=int(rng.integers(2**62)))
    rewards, arms = (rng.random((len(rates), 1)) < rates).tolist(), []
    rows = contexts.with_columns(pl.selectors.numeric().cast(float)).to_dicts()
    start = time.process_time()
    for context, arm_rewards in zip(rows, rewards, strict=True):
        decision = bandit.choose(context)
        bandit.learn(decision, arm_rewards[decision.arm])
        arms.append(decision.arm)
    seconds = (time.process_time() - start) / len(rates)
    return float((rates.max(axis=1) - rates[np.arange(len(rates)), arms]).sum()), seconds


def measure_runs(sample_problem, source, run_count):
    generators = map(np.random.default_rng, range(FIRST_SEED, FIRST_SEED + run_count))
    return [run_bandit(*sample_problem(source, rng), rng) for rng in generators]


def format_interval(values, number_format):
    """`values` is an estimate, and then its bootstrap."""
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:{number_format}} [{low:{number_format}}, {high:{number_format}}]"


def print_results(results, reference):
    print_header("Problem", "Regret or mistakes", "µs a round", "Reference", "µs a round", "Ratio")
    rng, ratios = np.random.default_rng(0), {}
    for name, runs in results.items():
        samples = np.vstack([np.arange(len(runs)), rng.integers(len(runs), size=(RESAMPLES, len(runs)))])
        cells, means = [], []
        for regrets, seconds in (np.transpose(each[name]) for each in (results, reference or results)):
            means.append(regrets[samples].mean(axis=1))
            cells += [format_interval(means[-1], ",.0f"), f"{1e6 * seconds.mean():.0f}"]
        ratios[name] = means[0] / means[1]
        print_row(name, *([*cells, format_interval(ratios[name], ".2f")] if reference else cells[:2]))
    if reference:
        geometric_means = np.exp(np.log([ratios[name] for name in TABLES]).mean(axis=0))
        print_row("**Tables, geometric mean**", "", "", "", "", format_interval(geometric_means, ".3f"))


def main(data_directory, results_path, reference_path=None):
    results = {name: measure_runs(sample_ad_problem, name, AD_RUNS) for name in AD_PROBLEMS}
    for name in TABLES:
        table = pl.read_csv(data_directory / "uci" / f"{name}.csv.gz")
        results[name] = measure_runs(sample_table_problem, table, TABLE_RUNS)
    results_path.write_text(json.dumps(results))
    print_results(results, reference_path and json.loads(reference_path.read_text()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
