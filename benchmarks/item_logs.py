"""Estimates and reports from logs with slots and candidates, and from Vowpal Wabbit's logs.

python benchmarks/item_logs.py bias own verdicts vw scale
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from item_simulation import SECTIONS, simulate_log

import kuji
from kuji.experiments import times

VISIBILITIES = (1, 0.5, 0.25)
ESTIMATORS = ["ips", "snips", "dr"]
# It needs Vowpal Wabbit, and so the peers' interpreter.
_VW_LOGGER = """
import json, random, sys
import vowpalwabbit

random.seed(0)
learner = vowpalwabbit.Workspace("--cb_explore_adf --dsjson --epsilon 0.3 -q UA --quiet")
for index in range(5_000):
    items = random.sample(range(12), random.randint(3, 6))
    country = random.choice(["fr", "jp"])
    actions = [{"_tag": f"item-{item}", "Action": {"id": f"item-{item}"}} for item in items]
    context = {"User": {"country": country}, "_multi": actions}
    event = {"a": list(range(1, len(items) + 1)), "c": context}
    distribution = learner.predict(json.dumps(event))
    chosen = random.choices(range(len(items)), distribution)[0]
    order = [chosen, *(other for other in range(len(items)) if other != chosen)]
    is_click = random.random() < 0.05 + 0.02 * items[chosen] * (country == "fr")
    event = {
        "_label_cost": -int(is_click), "_label_probability": distribution[chosen],
        "_label_Action": chosen + 1, "_labelIndex": chosen,
        **({"_skipLearn": True} if index % 50 == 49 else {}),
        "Timestamp": "2026-08-13T20:40:28.7880000Z", "Version": "1", "EventId": f"{index:032x}",
        "a": [other + 1 for other in order], "c": context, "p": [distribution[other] for other in order],
    }
    print(json.dumps(event, separators=(",", ":")))
    if "_skipLearn" not in event:
        learner.learn(json.dumps(event))
"""
_MEMORY_PROBE = """
import sys, time, kuji
start = time.perf_counter()
kuji.report(sys.argv[1]) if sys.argv[2] == "report" else kuji.evaluate(sys.argv[1], "random")
peak_kilobytes = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
print(f"{time.perf_counter() - start:.1f} s, {peak_kilobytes / 1024:,.0f} MB")
"""


def print_bias(name, logs):
    """`logs` yields a frame and its true value under uniform rankings."""
    errors, is_covered, naive_errors = [], [], []
    for frame, truth in logs:
        estimates = kuji.evaluate(frame, "random", estimators=ESTIMATORS)
        errors.append(estimates["value"].to_numpy() / truth - 1)
        is_covered.append(((estimates["low"] < truth) & (estimates["high"] > truth)).fill_null(False))
        naive_errors.append(frame["reward"].mean() / truth - 1)
    is_answered = ~np.isnan(errors).any(axis=1)
    errors, is_covered = np.array(errors)[is_answered], np.array(is_covered)[is_answered]
    print(f"{name}: {len(errors)} of {len(is_answered)} answered; the log earns {np.mean(naive_errors):+.0%}")
    for estimator, values, flags in zip(ESTIMATORS, errors.T, is_covered.T, strict=True):
        standard_error = values.std(ddof=1) / len(values) ** 0.5
        print(f"  {estimator:5} bias {values.mean():+.2%} ± {standard_error:.2%}, covered {flags.mean():.0%}")


def measure_bias(arguments):
    for name, item_count, visibilities in [
        ("8 items in 3 slots", 8, VISIBILITIES),
        ("8 of 1,000 candidates", 1_000, (1,)),
        ("8 of 1,000 candidates in 3 slots", 1_000, VISIBILITIES),
    ]:
        scores = np.resize([1, 2, 4, 1.5, 3, 6, 1, 2], item_count)
        logs = (
            simulate_log(
                scores / 12, 2_000, seed=seed, visibilities=visibilities, candidate_count=8, scores=scores
            )
            for seed in range(arguments.logs)
        )
        print_bias(name, ((log.frame, log.uniform_value) for log in logs))


def run_experiment(path, policy, seed, *, request_count, item_count, candidate_count=5):
    """Return the log of an experiment with 3 slots, and the value of uniform rankings of its candidates."""
    rng, rates = np.random.default_rng(seed), np.resize([0.2, 0.5, 0.3], item_count)
    settings = {"attributes": {"section": str}, "policy": policy, "window": "1s", "seed": seed, "db": path}
    candidate_means = []
    with kuji.Experiment.create(f"seed-{seed}", **settings) as experiment:
        for _ in range(request_count):
            items = rng.choice(item_count, candidate_count, replace=False).tolist()
            decisions = experiment.rank(
                3, candidates={item: {"section": SECTIONS[item % 3]} for item in items}
            )
            for decision, visibility in zip(decisions, VISIBILITIES, strict=True):
                if rng.random() < rates[int(decision.arm)] * visibility:
                    experiment.reward(decision.id)
            candidate_means.append(rates[items].mean())
            advance_clock()
        return experiment.log(), np.mean(candidate_means) * np.mean(VISIBILITIES)


def advance_clock():
    """Move the experiments' clock past the window."""
    now = times.get_current_time() + times.read_duration("2s", "duration")
    times.get_current_time = lambda: now


def measure_own_logs(arguments):
    for policy in "auto:floor=0.3", "auto":
        with tempfile.TemporaryDirectory() as directory:
            sizes = {"request_count": 400, "item_count": 1_000}
            logs = (
                run_experiment(Path(directory, "kuji.db"), policy, seed, **sizes)
                for seed in range(arguments.logs // 4)
            )
            print_bias(f"Experiment.rank under {policy}", logs)


def measure_verdicts(arguments):
    request_count = 2_000
    for item_count, candidate_count in (2, 2), (8, 8), (2_000, 20):
        counts, visibilities = np.zeros(4), VISIBILITIES[:item_count]
        for seed in range(arguments.logs):
            rng = np.random.default_rng(seed)
            log = simulate_log(
                np.full(item_count, 0.1),
                request_count,
                seed=seed,
                visibilities=visibilities,
                candidate_count=candidate_count,
                scores=rng.gamma(2, 1, item_count),
                request_factors=np.linspace(0.7, 1.4, request_count),
            )
            report = kuji.report(log.frame)
            last_slot = report.slots.row(-1, named=True)
            counts += [
                bool(report.winner or report.ruled_out),
                item_count > 300 and (report.arms["lift_low"] > 0).any(),
                ((report.attributes["lift_low"] > 0) | (report.attributes["lift_high"] < 0)).any(),
                last_slot["visibility_low"] < visibilities[-1] < last_slot["visibility_high"],
            ]
        labels = "verdict", "leader above average", "attribute effect", "visibility covered"
        rates = ", ".join(
            f"{label} {rate:.0%}" for label, rate in zip(labels, counts / arguments.logs, strict=True)
        )
        print(f"{item_count:,} equal items: {rates}")


def compare_with_vw(arguments):
    """Vowpal Wabbit chooses the actions, and vw-estimators reads the log with its own parser."""
    from estimators.bandits import ips, snips
    from estimators.utils.ds_parse import json_cooked

    data = subprocess.run([arguments.peer_python, "-c", _VW_LOGGER], capture_output=True, check=True).stdout
    references = [ips.Estimator(), snips.Estimator()]
    for line in data.splitlines():
        if not (event := json_cooked(line))["skipLearn"]:
            for reference in references:
                reference.add_example(event["p"], -float(event["cost"]), 1 / event["num_a"])
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "log.json")).write_bytes(data)
        estimates = kuji.evaluate(path, "random", estimators=["ips", "snips"])
    for (name, value), reference in zip(
        estimates.select("estimator", "value").rows(), references, strict=True
    ):
        print(f"DSJSON {name}: kuji {value:.12f}, vw-estimators {reference.get():.12f}")


def measure_scale(_):
    """Each row has 100 candidates, of which 10 are new."""
    with tempfile.TemporaryDirectory() as directory:
        for row_count in 25_000, 100_000:
            path, item_count = Path(directory, "log.csv"), 10 * row_count
            rates = np.random.default_rng(0).gamma(4, 0.01, item_count)
            simulate_log(rates, row_count, seed=0, candidate_count=100).frame.write_csv(path)
            print(f"{row_count:,} rows, {item_count:,} items, {path.stat().st_size / 2**20:,.0f} MB")
            for function in "report", "evaluate":
                command = [sys.executable, "-c", _MEMORY_PROBE, path, function]
                print(f"  {function}: {subprocess.check_output(command, text=True).strip()}")


def main():
    measurements = {
        "bias": measure_bias,
        "own": measure_own_logs,
        "verdicts": measure_verdicts,
        "vw": compare_with_vw,
        "scale": measure_scale,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=measurements)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    arguments = parser.parse_args()
    for name in arguments.names:
        measurements[name](arguments)


if __name__ == "__main__":
    main()
