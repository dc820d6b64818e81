"""`kuji.report`: its error rates, stopping times and speed.

python benchmarks/verdicts.py [errors] [other-errors] [final] [lifts] [stopping] [speed] [json] [--runs N]
"""

import timing  # isort: skip

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgspec
import numpy as np
import polars as pl
from scipy import stats
lazy from estimators.bandits import snips

import kuji
import kuji.policies
from kuji.analysis.report import e_values, judge, report, summarize
from kuji.analysis.report.candidates import CandidateArms
from kuji.analysis.report.comparison import compare_pairs, compare_totals_once, compare_weighted
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.pairs import PairSums, compute_pair_sums
from kuji.analysis.report.sums import OutcomeSums, WeightedSums
from kuji.arrays import Floats, Ints
from kuji.bandit import factory
from kuji.engine.jit import bind, copy_state
from kuji.engine.learner import Learner
from kuji.engine.state import State, array
from kuji.tables import objects

BATCH_SIZE = 10  # visitors between a policy's updates
MIN_Z_SCORE = 1.9  # a necessary condition for a verdict, and much cheaper than the e-value
MSGSPEC_BATCH_ROWS = 2**12
JSON_REPEATS = 21


class SimulatedLog(NamedTuple):
    arms: Ints
    rewards: Floats
    distributions: Floats


class LogRecorder(State):
    """Runs a policy, and records what a kuji log would."""

    learner: Learner
    untrained: Learner
    rates: Floats = array("arms")
    drift_factors: Floats = array("visitors")
    context: Floats = array(0)
    chosen_arms: Ints = array("visitors", dtype=np.int64)
    rewards: Floats = array("visitors")
    distributions: Floats = array("visitors", "arms")

    def record_run(self, seed: int) -> None:
        learner, arm_count = self.learner, len(self.rates)
        self.untrained.refit_after_resize()
        copy_state(learner, self.untrained)
        learner.rng.set_seed(seed, 0)
        learner.set_context(self.context)
        for start in range(0, len(self.chosen_arms), BATCH_SIZE):
            cache_index = learner.use_distribution(learner.rule)
            for row in range(start, start + BATCH_SIZE):
                for index in range(arm_count):
                    self.distributions[row, index] = learner.cache.probabilities[cache_index, index]
                arm = learner.cache.sample_eligible_index(cache_index, arm_count, learner.rng)
                reward = 1.0 * (learner.rng.sample_uniform() < self.rates[arm] * self.drift_factors[row])
                self.chosen_arms[row], self.rewards[row] = arm, reward
                learner.learn_outcomes(arm, 1.0, reward, reward)
            learner.apply_deferred_updates()


def simulate_logs(rates, policy, visitor_count, run_count, has_drift=False):
    """Yield a `SimulatedLog` for each run. With `has_drift`, all rates double over the run."""
    spec = kuji.Scenario(list(rates)).build_spec(kuji.policies.parse_policy(policy))
    learner, _ = factory.build_learner(spec, spec.build_problem())
    recorder = LogRecorder(learner=learner.clone(), untrained=learner).resize(
        arms=len(rates), visitors=visitor_count
    )
    recorder.rates, recorder.drift_factors = np.array(rates), np.linspace(1, 1 + has_drift, visitor_count)
    record_run = bind(recorder.record_run)
    for seed in range(run_count):
        record_run(seed)
        yield SimulatedLog(recorder.chosen_arms, recorder.rewards, recorder.distributions)


def find_threshold_crossings(log):
    """Return the visitor counts at which some arm's e-value exceeds the threshold against every rival.

    It is computed row by row, without the report's bands and vetoes, which can only delay a verdict.
    """
    row_count, arm_count = log.distributions.shape
    rows_by_arm = [np.flatnonzero(log.arms == arm) for arm in range(arm_count)]
    tests = flag_large_z_scores, partial(flag_large_e_values, arm_count=arm_count)
    has_winner = np.zeros(row_count, bool)
    for arm in np.argsort([-log.rewards[rows].sum() for rows in rows_by_arm]):
        beats_all = np.ones(row_count, bool)
        for test, rival in itertools.product(tests, np.delete(np.arange(arm_count), arm)):
            rows = np.sort(np.concatenate([rows_by_arm[arm], rows_by_arm[rival]]), kind="stable")
            probabilities = log.distributions[rows, arm]
            pair_shares = probabilities / (probabilities + log.distributions[rows, rival])
            beats_rival = np.append(False, test(log.arms[rows] == arm, pair_shares, log.rewards[rows]))
            beats_all &= np.repeat(beats_rival, np.diff(rows, prepend=0, append=row_count))
            if not beats_all.any():
                break
        has_winner |= beats_all
    return np.flatnonzero(has_winner) + 1


def flag_large_z_scores(is_arm, pair_shares, clicks):
    excess, variance, misses = is_arm - pair_shares, pair_shares * (1 - pair_shares), 1 - clicks
    has_more_clicks = np.cumsum(excess * clicks) > MIN_Z_SCORE * np.sqrt(np.cumsum(variance * clicks))
    has_fewer_misses = -np.cumsum(excess * misses) > MIN_Z_SCORE * np.sqrt(np.cumsum(variance * misses))
    return has_more_clicks | has_fewer_misses


def flag_large_e_values(is_arm, pair_shares, clicks, arm_count):
    mixture = 0
    for weight, sign, is_event in (
        (e_values.SUCCESS_TEST_WEIGHT, 1, clicks > 0),
        (1 - e_values.SUCCESS_TEST_WEIGHT, -1, clicks == 0),
    ):
        effects = sign * e_values.LOG_RATE_RATIOS[:, None]
        log_ratios = is_arm[is_event] * effects - np.log1p(pair_shares[is_event] * np.expm1(effects))
        ratios = e_values.EFFECT_PRIOR @ np.exp(np.clip(log_ratios.cumsum(axis=1), -50, 50))
        mixture += weight * np.append(1, ratios)[np.cumsum(is_event)]
    return mixture >= np.exp(e_values.compute_log_e_threshold(arm_count))


def find_stopping_time(log):
    """Return the visitor count, to within 1%, at which `kuji.report` first names a winner, and that arm."""
    names = [str(arm) for arm in range(log.distributions.shape[1])]
    probabilities = pl.DataFrame(log.distributions, names).to_struct()
    frame = pl.DataFrame({"arm": log.arms, "reward": log.rewards, "probabilities": probabilities})
    next_check = 0
    for visitor_count in find_threshold_crossings(log):
        if visitor_count >= next_check:
            if (winner := report(frame.head(visitor_count)).winner) is not None:
                return visitor_count, int(winner)
            next_check = visitor_count * 1.01
    return np.inf, -1


def measure_error_rates(run_count, policies):
    timing.print_header(
        "Equal arms at 4%, a look after each of 20,000 visitors", "Policy", "Steady", "Rates double"
    )
    for arm_count, policy in itertools.product((2, 10), policies or ("random", "thompson", "auto")):
        error_rates = []
        for has_drift in False, True:
            logs = simulate_logs([0.04] * arm_count, policy, 20_000, run_count or 2_000, has_drift)
            error_rates.append(np.mean([find_threshold_crossings(log).size > 0 for log in logs]))
        timing.print_row(f"{arm_count} arms", policy, *(f"{rate:.2%}" for rate in error_rates))


def measure_normal_error_rates(run_count, policies):
    """Measure the tests that use the normal approximation."""
    timing.print_header(
        "Two equal arms at 4% that double, 50 looks in 20,000", "Chosen probability", "Amounts", "Both"
    )
    rng, checkpoints = np.random.default_rng(0), np.unique(np.geomspace(100, 20_000, 50).astype(int))
    log_e_threshold = e_values.compute_log_e_threshold(2)
    for policy in policies or ("random", "thompson"):
        false_positives = []
        for click_log in simulate_logs([0.04] * 2, policy, 20_000, run_count or 1_000, has_drift=True):
            amount_log = click_log._replace(
                rewards=click_log.rewards * rng.lognormal(3, 1.5, len(click_log.arms))
            )
            sequences = (
                iter_weighted_comparisons(click_log, checkpoints),
                iter_pair_comparisons(amount_log, checkpoints),
                iter_weighted_comparisons(amount_log, checkpoints),
            )
            false_positives.append(
                [
                    any(comparison.log_evidence.max() >= log_e_threshold for comparison in comparisons)
                    for comparisons in sequences
                ]
            )
        timing.print_row(policy, *(f"{rate:.1%}" for rate in np.mean(false_positives, axis=0)))


def measure_final_error_rates(run_count, _policies):
    """Measure `final=True` on equal arms. Inferior arms leave only a tie among the others."""
    timing.print_header("One look, equal arms", "Outcomes an arm", "alpha", "False winners", "95% interval")
    rng, run_count = np.random.default_rng(0), run_count or 20_000
    for name, rates, counts, alpha in [
        ("2 at 4%", [0.04] * 2, [5_000] * 2, 0.05),
        ("2 at 4%", [0.04] * 2, [5_000] * 2, 0.01),
        ("2 at 0.5%", [0.005] * 2, [1_000] * 2, 0.05),
        ("2 at 1%", [0.01] * 2, [9_000, 1_000], 0.05),
        ("3 at 30%", [0.3] * 3, [1_000] * 3, 0.05),
        ("10 at 4%", [0.04] * 10, [5_000] * 10, 0.05),
        ("2 at 4% and 8 at 1%", [0.04] * 2 + [0.01] * 8, [5_000] * 10, 0.05),
        ("2 of lognormal sales at 5%", [0.05] * 2, [2_000] * 2, 0.05),
        ("2 of lognormal sales at 5%", [0.05] * 2, [9_000, 1_000], 0.05),
    ]:
        counts, amounts = np.array(counts, dtype=float), "sales" in name
        candidates = CandidateArms.from_flags(counts > 0, counts > 0)
        threshold = Criterion(alpha=alpha, is_final=True).compute_winner_threshold(len(counts))
        winner_count = 0
        for successes in rng.binomial(counts.astype(int), rates, (run_count, len(counts))):
            totals = OutcomeSums(counts, 1.0 * successes, 1.0 * successes)
            if amounts:
                sales = [rng.lognormal(3, 1, sale_count) for sale_count in successes]
                totals = OutcomeSums(counts, *np.array([(each.sum(), each @ each) for each in sales]).T)
            comparison = compare_totals_once(totals, amounts=amounts)
            winner_count += comparison.find_winner(threshold, candidates) is not None
        low, high = stats.binomtest(winner_count, run_count).proportion_ci()
        sizes = " and ".join(f"{count:,.0f}" for count in dict.fromkeys(counts))
        timing.print_row(name, sizes, alpha, f"{winner_count / run_count:.2%}", f"{low:.2%} to {high:.2%}")


def measure_lift_coverage(run_count, _policies):
    """Measure the lifts' intervals over 10 looks, or over one with `final=True`."""
    timing.print_header("Control and rival", "Covered at all 10 looks", "Covered with final=True")
    rng, run_count = np.random.default_rng(0), run_count or 300
    counts = np.geomspace(200, 20_000, 10).astype(int)
    for name, rates in [
        ("2% and 3%", [0.02, 0.03]),
        ("60% and 90%", [0.6, 0.9]),
        ("Sales at 5% and 10%", [0.05, 0.1]),
    ]:
        amounts, true_lift, results = "Sales" in name, rates[1] / rates[0] - 1, []
        for _ in range(run_count):
            rewards = 1.0 * (rng.random((counts[-1], 2)) < rates)
            rewards *= rng.lognormal(3, 1, rewards.shape) if amounts else 1
            totals, squares = (np.cumsum(values, axis=0)[counts - 1] for values in (rewards, rewards**2))
            summaries = [
                summarize(
                    pl.DataFrame(
                        {"arm": ["a", "b"], "count": count, "reward": total, "reward_squares": square}
                    )
                )
                for count, total, square in zip(counts, totals, squares, strict=True)
            ]
            reports = [judge(summary, amounts=amounts, control="a") for summary in summaries]
            reports.append(judge(summaries[-1], amounts=amounts, control="a", final=True))
            bounds = [each.arms.select("lift_low", "lift_high").row(1) for each in reports]
            *looks, final = (low is None or low <= true_lift <= high for low, high in bounds)
            results.append((all(looks), final))
        timing.print_row(name, *(f"{rate:.1%}" for rate in np.mean(results, axis=0)))


def get_outcome_sums(log):
    return OutcomeSums(np.ones(len(log.arms)), log.rewards, log.rewards**2)


def iter_weighted_comparisons(log, checkpoints):
    propensities = log.distributions[np.arange(len(log.arms)), log.arms]
    terms = np.array(WeightedSums.from_outcomes(get_outcome_sums(log), 1 / propensities))
    starts = np.append(0, checkpoints[:-1])
    increments = [np.add.reduceat(terms * (log.arms == arm), starts, axis=1) for arm in (0, 1)]
    for sums, outcome_count in zip(np.cumsum(increments, axis=2).T, checkpoints, strict=True):
        yield compare_weighted(WeightedSums(*sums), outcome_count)


def iter_pair_comparisons(log, checkpoints):
    outcomes = get_outcome_sums(log)
    increments = (
        compute_pair_sums(log.arms[rows], log.distributions[rows], outcomes.select_rows(rows))
        for rows in itertools.starmap(slice, itertools.pairwise([0, *checkpoints]))
    )
    for sums in itertools.accumulate(increments, np.add):
        yield compare_pairs("probabilities", PairSums(*sums), amounts=True)


def measure_stopping_times(run_count, policies):
    timing.print_header("Rates", "Policy", "Runs", "Median visitors", "With a verdict", "Wrong")
    ten_arm_rates = kuji.Scenario.load("ten-arms").truth.rates[0, 0].tolist()
    for name, rates, policy, visitor_count, default_run_count in [
        ("10% and 12%", [0.1, 0.12], "random", 40_000, 1_000),
        ("ten-arms", ten_arm_rates, "random", 250_000, 200),
        ("ten-arms", ten_arm_rates, "top-two", 60_000, 200),
        ("ten-arms", ten_arm_rates, "thompson", 300_000, 40),
    ]:
        if policies and policy not in policies:
            continue
        logs = simulate_logs(rates, policy, visitor_count, run_count or default_run_count)
        stopping_times, winners = np.array([find_stopping_time(log) for log in logs]).T
        median, has_winner = np.median(stopping_times), winners >= 0
        timing.print_row(
            name,
            policy,
            len(stopping_times),
            f"{median:,.0f}" if np.isfinite(median) else f"over {visitor_count:,}",
            f"{np.mean(has_winner):.0%} by {visitor_count:,}",
            f"{np.mean(has_winner & (winners != np.argmax(rates))):.1%}",
        )


def generate_log(row_count, *, arm_count, batch_size, has_distributions):
    """Return a log whose shares change after every `batch_size` rows."""
    rng, names = np.random.default_rng(0), list("abcdefghij"[:arm_count])
    shares = rng.dirichlet(np.full(arm_count, 20), row_count // batch_size).round(6)
    batches = np.arange(row_count) // batch_size
    arms = (rng.random(row_count)[:, None] > shares.cumsum(axis=1)[batches, :-1]).sum(axis=1)
    log = {"arm": pl.Series(names).gather(arms), "reward": (rng.random(row_count) < 0.04).astype(int)}
    log["probability"] = shares[batches, arms]
    if has_distributions:
        log["probabilities"] = pl.DataFrame(shares, names).to_struct().struct.json_encode().gather(batches)
    return pl.DataFrame(log)


def generate_experiment_log(row_count):
    """Return a log with every column of `Experiment.log`."""
    row_index = pl.int_range(pl.len())
    timestamp = pl.datetime(2030, 1, 1) + pl.duration(microseconds=row_index * 123_456)
    return generate_log(row_count, arm_count=3, batch_size=1, has_distributions=True).with_columns(
        id=row_index.hash().cast(pl.String).str.zfill(36),
        time=timestamp.dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ"),
        unit=pl.format("user-{}", row_index),
        eligible=pl.lit('["a","b","c"]'),
        late=False,
        late_reward=0.0,
        reward_so_far="reward",
        decision_status=pl.lit("closed"),
    )


SPEED_CASES = {
    "10 arms, the chosen probability": partial(
        generate_log, arm_count=10, batch_size=1_000, has_distributions=False
    ),
    "3 arms, every probability, new each 1,000 rows": partial(
        generate_log, arm_count=3, batch_size=1_000, has_distributions=True
    ),
    "3 arms, every probability, new each row": partial(
        generate_log, arm_count=3, batch_size=1, has_distributions=True
    ),
    "The same, with all columns of an experiment's log": generate_experiment_log,
}


def measure_peak_bytes(*arguments):
    """Run a kuji command in a new process, and return its peak resident memory."""
    script = "import sys; from kuji.cli import main; main(sys.argv[1:])"
    script += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    return int(subprocess.check_output([sys.executable, "-c", script, *arguments]).split()[-1]) * 1024


def run_vw_estimators(log):
    """Estimate each arm's rate by SNIPS. The rows are already in memory, so reading is not timed."""
    estimators = {name: snips.Estimator() for name in log["arm"].unique()}
    for arm, reward, probability in log.select("arm", "reward", "probability").iter_rows():
        for name, estimator in estimators.items():
            estimator.add_example(probability, reward, float(name == arm))
    return len(log)


def measure_speed(row_count, _policies):
    row_count = row_count or 10_000_000
    columns = "Reading and report", "Ratio", "Peak", "vw-estimators", "Reading and evaluate", "Ratio", "Peak"
    timing.print_header(f"{row_count:,} rows", "polars.read_csv", *columns)
    for name, generate_case in SPEED_CASES.items():
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "log.csv")
            generate_case(row_count).write_csv(path)
            timing.print_row(name, *measure_log_file(path, row_count))


def measure_log_file(path, row_count):
    """Return the formatted cells of one row of `measure_speed`."""
    seconds_per_row = timing.measure_interleaved(
        3,
        read=lambda: len(pl.read_csv(path)),
        report=lambda: report(path).arms["count"].sum(),
        evaluate=lambda: len(kuji.evaluate(path, "random")) and row_count,
        vw=partial(run_vw_estimators, pl.read_csv(path, n_rows=100_000)),
    )
    seconds = {name: row_count * value for name, value in seconds_per_row.items()}
    return [
        timing.format_duration(seconds["read"]),
        timing.format_duration(seconds["report"]),
        f"{seconds['report'] / seconds['read']:.1f}x",
        f"{measure_peak_bytes('report', path) / 1e9:.2f} GB",
        f"{seconds['vw'] / seconds['report']:.1f}x the time",
        timing.format_duration(seconds["evaluate"]),
        f"{seconds['evaluate'] / seconds['read']:.1f}x",
        f"{measure_peak_bytes('evaluate', path, '--policy', 'random') / 1e9:.2f} GB",
    ]


def decode_with_msgspec(texts):
    """Decode in the fastest way that was found with msgspec: small batches of structs, flattened by NumPy."""
    keys = list(msgspec.json.decode(texts[0]))
    decoder = msgspec.json.Decoder(
        msgspec.defstruct("Record", [(key, float) for key in keys], forbid_unknown_fields=True, gc=False)
    )
    batches = []
    for start in range(0, len(texts), MSGSPEC_BATCH_ROWS):
        lines = texts.slice(start, MSGSPEC_BATCH_ROWS).str.join("\n").cast(pl.Binary).item()
        records = decoder.decode_lines(lines)
        values = itertools.chain.from_iterable(map(msgspec.structs.astuple, records))
        batches.append(np.fromiter(values, float, len(records) * len(keys)))
    return pl.DataFrame(np.concatenate(batches).reshape(-1, len(keys)), keys, orient="row")


def compare_json_decoders(row_count, _policies):
    """Compare kuji's string splitting with JSON libraries, on probabilities that differ in every row."""
    row_count = row_count or 1_000_000
    decoders = {
        "Splitting": objects._split_uniform_objects,
        "Polars": objects._decode_json,
        "msgspec": decode_with_msgspec,
    }
    log = generate_log(row_count, arm_count=3, batch_size=1, has_distributions=True)
    timing.print_header(f"CPU time for {row_count:,} rows", *decoders)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        log.write_csv(path)
        tasks = {
            "Decoding": partial(objects.decode_objects, log["probabilities"]),
            "Reading and report": partial(report, path),
            "Reading and evaluate": partial(kuji.evaluate, path, "random"),
        }
        for task_name, run_task in tasks.items():
            samples = {name: [] for name in decoders}
            for _, (name, decoder) in itertools.product(range(JSON_REPEATS), decoders.items()):
                with mock.patch.object(objects, "_split_uniform_objects", decoder):
                    start = time.process_time()
                    run_task()
                    samples[name].append(time.process_time() - start)
            cells = []
            for seconds in samples.values():
                ratio = statistics.median(np.divide(seconds, samples["Splitting"]))
                cells.append(f"{timing.format_duration(statistics.median(seconds))}, {ratio:.2f}x")
            timing.print_row(task_name, *cells)


if __name__ == "__main__":
    parts = {
        "errors": measure_error_rates,
        "other-errors": measure_normal_error_rates,
        "final": measure_final_error_rates,
        "lifts": measure_lift_coverage,
        "stopping": measure_stopping_times,
        "speed": measure_speed,
        "json": compare_json_decoders,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--runs", type=int, help="simulated tests, or rows for speed and json")
    parser.add_argument("--policy", action="append")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.runs, options.policy)
