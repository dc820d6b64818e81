"""Error rates of guardrails, coverage of the holdout's interval, and the cost of metrics.

Usage: python benchmarks/guardrails.py [stops] [experiments] [intervals] [holdout] [speed]

`stops` and `intervals` simulate the statistics alone, which allows many runs and a look after every decision.
The other parts run experiments on SQLite, with a manual clock.
"""

import contextlib
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
from scipy import stats

import kuji
from kuji.analysis.guardrails import MetricSums, find_violations
from kuji.analysis.holdout import GroupSums, compute_holdout_weights, estimate_holdout_lift
from kuji.experiments import times
from kuji.experiments.commands.group_commit import execute_command
from kuji.experiments.commands.messages import FeedbackEvent
from kuji.experiments.holdout import BUCKET_COUNT

BOUND = 0.01
WAVE_COUNT, WAVE_SIZE = 4, 750  # with a holdout
GUARDRAIL = {"minimize": True, "guardrail": BOUND}


def format_rate(flags):
    low, high = stats.binomtest(int(np.sum(flags)), len(flags)).proportion_ci(method="wilson")
    return f"{np.mean(flags):.1%} [{low:.1%}, {high:.1%}] of {len(flags):,} runs"


@contextlib.contextmanager
def create_experiment(arms, **settings):
    with (
        tempfile.TemporaryDirectory() as directory,
        kuji.Experiment.create("test", arms, db=Path(directory) / "kuji.db", **settings) as experiment,
    ):
        yield experiment


@contextlib.contextmanager
def use_manual_clock():
    """Yield a function that closes every window of an hour."""
    now = times.get_current_time()
    with mock.patch.object(times, "get_current_time", lambda: now):  # noqa: PT008 - a mock records calls

        def close_windows():
            nonlocal now
            now += 2 * times.HOUR

        yield close_windows


def record_values(experiment, ids, values, metric=None):
    pairs = zip(ids, values.tolist(), strict=True)
    execute_command(
        experiment.store,
        [FeedbackEvent(key, None, float(value), metric=metric) for key, value in pairs if value],
    )


def find_first_stop(values, bound, *, is_upper_bound, is_binary):
    """Return the number of decisions for each arm after which one is first stopped, or None.

    Evidence for an upper bound peaks at a nonzero value, and for a lower bound just before one. So looks at
    those rounds stand for a look after every round.
    """
    sums = np.stack([np.ones_like(values), values, values**2, values != 0], axis=1).cumsum(axis=0)
    rounds = np.flatnonzero(values.any(axis=1)) - (not is_upper_bound)
    for index in [*rounds[rounds >= 0].tolist(), len(values) - 1]:
        if find_violations(
            MetricSums(*sums[index]), bound, is_upper_bound=is_upper_bound, is_binary=is_binary
        ):
            return index + 1
    return None


def measure_stops(run_count=500, round_count=20_000):
    rng, shape = np.random.default_rng(1), (round_count, 2)
    for label, is_upper_bound, is_binary, mean_ratios in [
        ("rate, both arms at an upper bound", True, True, [1, 1]),
        ("rate, both arms at a lower bound", False, True, [1, 1]),
        ("rate, one arm at 4 times the bound", True, True, [1, 4]),
        ("lognormal amounts, both arms at an upper bound", True, False, [1, 1]),
        ("lognormal amounts, both arms at a lower bound", False, False, [1, 1]),
        ("lognormal amounts, one arm at 4 times the bound", True, False, [1, 4]),
    ]:
        stops = []
        for _ in range(run_count):
            values = (rng.random(shape) < BOUND * np.array(mean_ratios)).astype(float)
            if not is_binary:
                values[values > 0] = rng.lognormal(-1.125, 1.5, int(values.sum()))  # with a mean of 1
            stops.append(find_first_stop(values, BOUND, is_upper_bound=is_upper_bound, is_binary=is_binary))
        line = f"Stopped ({label}): {format_rate([stop is not None for stop in stops])}"
        if max(mean_ratios) > 1:
            line += f", after a median of {statistics.median(filter(None, stops)):,.0f} decisions"
        print(line, flush=True)


def measure_experiments(run_count=100, wave_count=12, wave_size=300):
    """The harmful arm has the best click rate, and the two others are exactly at the bound."""
    click_rates, unsubscribe_rates, results = np.array([0.05, 0.06, 0.1]), BOUND * np.array([1, 1, 4]), []
    for seed in range(run_count):
        rng, winners = np.random.default_rng(seed), []
        settings = {"window": "1h", "policy": "thompson", "metrics": {"unsubscribe": GUARDRAIL}, "seed": seed}
        with use_manual_clock() as close_windows, create_experiment([0, 1, 2], **settings) as experiment:
            for _ in range(wave_count):
                ids, arms = experiment.choose_many(wave_size)["id", "arm"]
                record_values(experiment, ids, rng.random(wave_size) < click_rates[arms])
                record_values(experiment, ids, rng.random(wave_size) < unsubscribe_rates[arms], "unsubscribe")
                close_windows()
                if not experiment.status().arms[2].stopped:
                    winners.append(experiment.report().winner)
            winners.append(experiment.report().winner)
            stopped_arms = set(experiment.list_changes()["target"])
            results.append(("2" in stopped_arms, "2" in winners, bool(stopped_arms - {"2"})))
    labels = "Harmful arm stopped", "Harmful arm won at any look", "Another arm stopped"
    for label, flags in zip(labels, zip(*results, strict=True), strict=True):
        print(f"{label}: {format_rate(flags)}", flush=True)


def get_wave_rates(wave, has_drift):
    """With drift, the level falls to a third, and the best arm changes."""
    if has_drift:
        return np.array([0.1, 0.12 + 0.02 * wave, 0.16 - 0.02 * wave]) * (1.8 - 0.4 * wave)
    return np.array([0.1, 0.12, 0.16])


def check_coverage(lifts, policy_rates, baseline_rates, is_treated):
    """Return whether each lift's intervals cover the true lift and gain over the policy's decisions."""
    actual, baseline = (np.ravel(rates)[is_treated].sum() for rates in (policy_rates, baseline_rates))
    return [
        is_covered
        for lift in lifts
        for is_covered in (
            lift.low <= actual / baseline - 1 <= lift.high,
            lift.gain_low <= actual - baseline <= lift.gain_high,
        )
    ]


def run_with_holdout(seed, *, has_drift=False, has_changes=False, has_repeats=False):
    rng = np.random.default_rng(seed)
    settings = {"window": "1h", "policy": "thompson", "seed": seed, "sticky": False}
    settings |= {"metrics": {"revenue": {"type": "amount"}}, "holdout": {"arm": 0, "share": 0.2}}
    unit_levels = rng.choice([0.2, 1.8], WAVE_SIZE) if has_repeats else np.ones(WAVE_SIZE)
    rows = {"unit": range(WAVE_SIZE)} if has_repeats else WAVE_SIZE
    policy_rates, baseline_rates = [], []
    with use_manual_clock() as close_windows, create_experiment([0, 1, 2], **settings) as experiment:
        for wave in range(WAVE_COUNT):
            if has_changes and wave == WAVE_COUNT // 2:
                experiment.update_settings(policy="top-two", holdout={"share": 0.4})
            rates = get_wave_rates(wave, has_drift)
            ids, arms = experiment.choose_many(rows)["id", "arm"]
            clicks = rng.random(WAVE_SIZE) < rates[arms] * unit_levels
            record_values(experiment, ids, clicks)
            record_values(experiment, ids, clicks * rng.lognormal(-0.5, 1, WAVE_SIZE), "revenue")
            policy_rates.append(rates[arms] * unit_levels)
            baseline_rates.append(rates[0] * unit_levels)
            close_windows()
        report, is_treated = experiment.report(), ~experiment.log()["holdout"].to_numpy()
    return check_coverage(
        [report.holdout, report.metrics["revenue"].holdout], policy_rates, baseline_rates, is_treated
    )


def simulate_holdout(seed, *, has_drift=False, has_changes=False, has_repeats=False):
    """Do what `run_with_holdout` does without a database. The changed policy is an even split."""
    rng, shape = np.random.default_rng(seed), (WAVE_COUNT, WAVE_SIZE)
    unit_shape = WAVE_SIZE if has_repeats else shape
    is_changed = has_changes & (np.arange(WAVE_COUNT) >= WAVE_COUNT // 2)
    shares = np.where(is_changed, 0.4, 0.2)[:, None]
    is_held_out = rng.random(unit_shape) < shares
    unit_levels = rng.choice([0.2, 1.8], WAVE_SIZE) if has_repeats else np.ones(WAVE_SIZE)
    policy_rates, baseline_rates, clicks = np.zeros((3, *shape))
    posterior = np.ones((2, 3))
    for wave in range(WAVE_COUNT):
        scores = rng.random((WAVE_SIZE, 3)) if is_changed[wave] else rng.beta(*posterior, (WAVE_SIZE, 3))
        arms, rates = scores.argmax(axis=1) * ~is_held_out[wave], get_wave_rates(wave, has_drift)
        policy_rates[wave], baseline_rates[wave] = rates[arms] * unit_levels, rates[0] * unit_levels
        clicks[wave] = rng.random(WAVE_SIZE) < policy_rates[wave]
        posterior += [np.bincount(arms, clicks[wave], 3), np.bincount(arms, 1 - clicks[wave], 3)]
    cells = is_held_out * BUCKET_COUNT + rng.integers(BUCKET_COUNT, size=unit_shape)
    weights, lifts = compute_holdout_weights(is_held_out, shares), []
    for is_binary, values in [(True, clicks), (False, clicks * rng.lognormal(-0.5, 1, shape))]:
        sums = [
            np.bincount(cells.ravel(), each.ravel(), 2 * BUCKET_COUNT).reshape(2, -1)
            for each in (weights, weights * values)
        ]
        lifts.append(
            estimate_holdout_lift(*map(GroupSums, *sums, strict=True), is_held_out.sum(), is_binary=is_binary)
        )
    return check_coverage(lifts, policy_rates, baseline_rates, ~is_held_out.ravel())


def measure_coverage(run_once, run_count):
    scenarios = {
        "steady": {},
        "drift": {"has_drift": True},
        "drift, new policy and share": {"has_drift": True, "has_changes": True},
        "returning units": {"has_repeats": True},
    }
    for index, (label, options) in enumerate(scenarios.items()):
        results = [run_once(index * run_count + run, **options) for run in range(run_count)]
        quantities = "lift in clicks", "clicks gained", "lift in revenue", "revenue gained"
        for quantity, flags in zip(quantities, zip(*results, strict=True), strict=True):
            print(f"Covered ({label}), {quantity}: {format_rate(flags)}", flush=True)


def time_single_decisions(experiment, metric_names, block_size=100):
    """Every tenth decision gets a reward and one metric's value."""
    total_seconds = 0.0
    for index in range(block_size):
        start = time.process_time()
        decision = experiment.choose(unit=uuid.uuid4())
        total_seconds += time.process_time() - start
        if index % 10 == 0:
            experiment.reward(decision)
            experiment.reward(decision, metric=metric_names[index // 10 % len(metric_names)])
    return total_seconds / block_size


def time_batch(experiment, metric_names, block_size=20_000):
    """The call also learns the previous batch, and updates the report's sums. Each metric is 2%."""
    units = {"unit": [str(uuid.uuid4()) for _ in range(block_size)]}
    start = time.process_time()
    ids = experiment.choose_many(units)["id"]
    total_seconds = time.process_time() - start
    record_values(experiment, ids[::10], np.ones(block_size // 10))
    for index, metric in enumerate(filter(None, metric_names)):
        record_values(experiment, ids[index::50], np.ones(block_size // 50), metric)
    return total_seconds / block_size


def measure_speed():
    """Time the variants in alternating blocks, with the default policy. Windows close between blocks."""
    metrics = {f"metric{index}": {} for index in range(5)}
    variants = {
        "no metrics": {},
        "five metrics": {"metrics": metrics},
        "five guardrails": {"metrics": dict.fromkeys(metrics, GUARDRAIL | {"guardrail": 0.5})},
        "a holdout": {"holdout": 0.1},
    }
    for method, time_block, block_count in [
        ("choose", time_single_decisions, 60),
        ("choose_many", time_batch, 12),
    ]:
        seconds = {label: [] for label in variants}
        with contextlib.ExitStack() as stack:
            close_windows = stack.enter_context(use_manual_clock())
            experiments = {
                label: stack.enter_context(create_experiment(["a", "b", "c"], window="1h", **settings))
                for label, settings in variants.items()
            }
            for _ in range(block_count):
                for label, experiment in experiments.items():
                    seconds[label].append(
                        time_block(experiment, list(variants[label].get("metrics", [None])))
                    )
                close_windows()
        for label, values in seconds.items():
            ratios = np.array(values) / seconds["no metrics"] - 1
            interval = stats.bootstrap([ratios], np.median, method="percentile", rng=1).confidence_interval
            print(
                f"{method} with {label}: {np.median(values) * 1e6:.0f} µs of CPU a decision, "
                f"{np.median(ratios):+.1%} [{interval.low:+.1%}, {interval.high:+.1%}]",
                flush=True,
            )


if __name__ == "__main__":
    PARTS = {
        "stops": measure_stops,
        "experiments": measure_experiments,
        "intervals": lambda: measure_coverage(simulate_holdout, 5_000),
        "holdout": lambda: measure_coverage(run_with_holdout, 200),
        "speed": measure_speed,
    }
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
