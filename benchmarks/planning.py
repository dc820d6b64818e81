"""`kuji.learn_targeting` and `kuji.plan_traffic`, against simulated truth.

python benchmarks/planning.py [planted] [unplanted] [speed] [power] [stopping] [bandit] [--runs N]
"""

import timing  # isort: skip

import argparse
import bisect
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.stats import binomtest

import kuji

CITIES = np.array(["Kyoto", "Nara", "Osaka", "Sendai", "Tokyo"])
WAVE_COUNT = 10
MIN_PROBABILITY = 0.05
PURCHASE_RATE = 0.1
MIN_Z_SCORE = 1.8  # a necessary condition for a verdict
AGREEMENT_COUNT = 15


class Campaign(NamedTuple):
    """Arm a has the mean `rate`. The other arms' means are relative to it."""

    label: str
    row_count: int
    rate: float = 0.1
    arm_count: int = 2
    other_ratio: float = 0.7  # outside the planted group
    planted_ratio: float = 1.5  # of arm b, for those under 40 in three of the five cities
    amounts: bool = False
    is_adaptive: bool = False
    minimize: bool = False

    def compute_means(self, people):
        """Return the means by person and arm. `noise_0` raises all arms' means alike."""
        is_planted = (people["age"].to_numpy() < 40) & people["city"].is_in(CITIES[:3].tolist()).to_numpy()
        ratios = np.full((len(people), self.arm_count), self.other_ratio)
        ratios[:, 0] = 1
        ratios[is_planted, 1] = self.planted_ratio
        return self.rate * ratios * np.where(people["noise_0"].to_numpy() > 0, 1.3, 0.7)[:, None]


def sample_people(rng, row_count):
    """Return `age`, `city` and ten irrelevant fields: six numeric, and four with 2 to 40 categories."""
    columns = {
        "age": rng.integers(18, 71, row_count),
        "city": pl.Series(CITIES).gather(rng.integers(5, size=row_count)),
    }
    columns |= {f"noise_{index}": rng.normal(size=row_count).round(3) for index in range(6)}
    for index, category_count in enumerate((2, 4, 12, 40), 6):
        names = pl.Series([f"c{number}" for number in range(category_count)])
        columns[f"noise_{index}"] = names.gather(rng.integers(category_count, size=row_count))
    return pl.DataFrame(columns)


def sample_log(rng, campaign):
    """An adaptive log follows Thompson sampling by city, in waves with a floor, while all means drift."""
    people = sample_people(rng, campaign.row_count)
    means, arm_count = campaign.compute_means(people), campaign.arm_count
    cities = people["city"].cast(pl.Enum(CITIES.tolist())).to_physical().to_numpy()
    arms, (propensities, clicks) = np.zeros(len(people), int), np.zeros((2, len(people)))
    successes, failures = np.ones((2, len(CITIES), arm_count))
    shares = np.full((len(CITIES), arm_count), 1 / arm_count)
    waves = np.array_split(np.arange(len(people)), WAVE_COUNT)
    drifts = np.linspace(0.6, 1.4, WAVE_COUNT) if campaign.is_adaptive else np.ones(WAVE_COUNT)
    for rows, drift in zip(waves, drifts, strict=True):
        arms[rows] = (rng.random((len(rows), 1)) > shares[cities[rows]].cumsum(axis=1)[:, :-1]).sum(axis=1)
        propensities[rows] = shares[cities[rows], arms[rows]]
        clicks[rows] = rng.random(len(rows)) < drift * means[rows, arms[rows]]
        if campaign.is_adaptive:
            np.add.at(successes, (cities[rows], arms[rows]), clicks[rows])
            np.add.at(failures, (cities[rows], arms[rows]), 1 - clicks[rows])
            best_arms = rng.beta(successes, failures, (200, *shares.shape)).argmax(axis=-1)
            shares = MIN_PROBABILITY + (1 - arm_count * MIN_PROBABILITY) * np.eye(arm_count)[best_arms].mean(
                0
            )
    rewards = clicks * rng.lognormal(-0.5, 1, len(people)) if campaign.amounts else clicks
    arm_names = pl.Series(list("abcdefghij")).gather(arms)
    return people.with_columns(arm=arm_names, probability=propensities, reward=rewards)


def learn_rules(log, campaign):
    fields = [name for name in log.columns if name not in ("arm", "probability", "reward")]
    return kuji.learn_targeting(log, context=fields, minimize=campaign.minimize)


def format_proportion(flags):
    interval = binomtest(int(np.sum(flags)), len(flags)).proportion_ci(method="wilson")
    return f"{np.mean(flags):.1%} [{interval.low:.1%}, {interval.high:.1%}]"


def format_mean(values):
    mean, margin = np.mean(values), 1.96 * np.std(values, ddof=1) / len(values) ** 0.5
    return f"{mean:.1%} [{mean - margin:.1%}, {mean + margin:.1%}]"


def measure_planted(run_count):
    """The share of the planted gain that the rules capture on new people, over all runs."""
    campaigns = [
        Campaign("Clicks", 40_000),
        Campaign("Clicks, 4 arms", 80_000, arm_count=4),
        Campaign("Clicks, adaptive with drift", 80_000, is_adaptive=True),
        Campaign("Amounts", 100_000, amounts=True),
        Campaign("Minimized", 40_000, other_ratio=1.3, planted_ratio=0.5, minimize=True),
        Campaign("Clicks, too few rows", 10_000),
    ]
    timing.print_header(
        "Log", "Rows", "Gain claimed", "Gain captured", "Just the two fields", "Interval covers"
    )
    rng = np.random.default_rng(1)
    people = sample_people(rng, 50_000)
    for campaign in campaigns:
        means = campaign.compute_means(people) * (-1 if campaign.minimize else 1)
        best_single_mean = means.mean(axis=0).max()
        planted_gain = means.max(axis=1).mean() - best_single_mean
        runs = []
        for _ in range(run_count):
            targeting = learn_rules(sample_log(rng, campaign), campaign)
            arms = targeting.assign_arms(people).cast(pl.Enum(list("abcdefghij"))).to_physical().to_numpy()
            gain = means[np.arange(len(people)), arms].mean() - best_single_mean
            fields = set(targeting.importances.filter(pl.col("importance") > 0)["field"])
            is_covered = targeting.gain_low <= gain <= targeting.gain_high
            runs.append((targeting.has_gain, gain / planted_gain, fields == {"age", "city"}, is_covered))
        has_gain, captured, has_exact_fields, is_covered = map(np.array, zip(*runs, strict=True))
        timing.print_row(
            campaign.label,
            f"{campaign.row_count:,}",
            format_proportion(has_gain),
            format_mean(captured),
            f"{has_exact_fields.mean():.0%}",
            f"{is_covered[has_gain].mean():.0%}" if has_gain.any() else "",
        )


def measure_unplanted(run_count):
    """How often a gain is claimed where one arm is best, or tied for best, for everyone."""
    tied = {"other_ratio": 1.0, "planted_ratio": 1.0}
    campaigns = [
        Campaign("Equal arms", 10_000, **tied),
        Campaign("Equal arms, 4", 10_000, arm_count=4, **tied),
        Campaign("Equal arms, rate 1%", 10_000, rate=0.01, **tied),
        Campaign("Equal arms, amounts", 10_000, amounts=True, **tied),
        Campaign("Equal arms, adaptive with drift", 10_000, is_adaptive=True, **tied),
        Campaign("One arm is better, except for a tie in one group", 10_000, planted_ratio=1.0),
    ]
    timing.print_header("Log", "Rows", "Gain claimed", "Interval above 0")
    rng = np.random.default_rng(2)
    for campaign in campaigns:
        results = [learn_rules(sample_log(rng, campaign), campaign) for _ in range(run_count)]
        timing.print_row(
            campaign.label,
            f"{campaign.row_count:,}",
            format_proportion([targeting.has_gain for targeting in results]),
            format_proportion([targeting.gain_low > 0 for targeting in results]),
        )


def measure_speed(_run_count):
    """CPU time from a CSV file to rules, against `polars.read_csv`: the best of three runs each."""
    campaign = Campaign("Clicks", 1_000_000)
    log = sample_log(np.random.default_rng(3), campaign)
    with tempfile.TemporaryDirectory() as directory:
        log.write_csv(path := Path(directory, "log.csv"))
        workloads = {
            "read": lambda: pl.read_csv(path),
            "learn": lambda: kuji.learn_targeting(path, context=log.columns[:-3]),
        }
        seconds = {name: [] for name in workloads}
        for _ in range(3):
            for name, workload in workloads.items():
                start = time.process_time()
                workload()
                seconds[name].append(time.process_time() - start)
    read_seconds, learn_seconds = min(seconds["read"]), min(seconds["learn"])
    timing.print_header("Rows", "polars.read_csv", "learn_targeting", "Ratio")
    durations = map(timing.format_duration, (read_seconds, learn_seconds))
    timing.print_row(f"{len(log):,}", *durations, f"{learn_seconds / read_seconds:.1f}")


def sample_totals(rng, plan, look_count):
    """Return running totals by look and arm under a random even split. Arm 0 is the best.

    An amount is lognormal for the `PURCHASE_RATE` of decisions that have one, and otherwise 0.
    """
    means = np.array([plan.best_mean, *[plan.baseline] * (plan.arm_count - 1)])
    look_sizes = np.diff(np.linspace(0, plan.decision_count, look_count + 1).round().astype(int))
    counts = rng.multinomial(look_sizes, np.full(plan.arm_count, 1 / plan.arm_count))
    if plan.standard_deviation is None:
        return {"count": counts.cumsum(0), "reward": rng.binomial(counts, means).cumsum(0)}
    purchase_counts = rng.binomial(counts, PURCHASE_RATE * means / plan.baseline).ravel()
    amounts = rng.lognormal(-0.5, 1, purchase_counts.sum()) * plan.baseline / PURCHASE_RATE
    cells = np.repeat(np.arange(counts.size), purchase_counts)
    rewards, squares = (
        np.bincount(cells, each, counts.size).reshape(counts.shape) for each in (amounts, amounts**2)
    )
    return {"count": counts.cumsum(0), "reward": rewards.cumsum(0), "reward_squares": squares.cumsum(0)}


def compute_min_z_score(plan, totals, look):
    """Return the best arm's z-score against its closest rival."""
    counts = totals["count"][look]
    means = totals["reward"][look] / counts
    variances = (totals.get("reward_squares", totals["reward"])[look] / counts - means**2) / counts
    leads = (means[0] - means[1:]) * (-1 if plan.minimize else 1)
    return (leads / np.sqrt(variances[0] + variances[1:])).min()


def flag_right_winners(plan, runs):
    """Ask `kuji.report` about the runs near its boundary, since asking about thousands is slow.

    In order of z-score, it bisects for the boundary, and then goes outward until `AGREEMENT_COUNT`
    consecutive verdicts agree on each side. The runs beyond get those verdicts.
    """
    runs = sorted(runs, key=lambda totals: compute_min_z_score(plan, totals, 0))
    boundary = bisect.bisect_left(runs, True, key=lambda totals: has_right_winner(plan, totals, 0))
    wins = np.arange(len(runs)) >= boundary
    for expected, indices in (False, range(boundary - 1, -1, -1)), (True, range(boundary, len(runs))):
        agreement_count = 0
        for index in indices:
            wins[index] = has_right_winner(plan, runs[index], 0)
            agreement_count = agreement_count + 1 if wins[index] == expected else 0
            if agreement_count == AGREEMENT_COUNT:
                break
    return wins


def has_right_winner(plan, totals, look):
    if compute_min_z_score(plan, totals, look) < MIN_Z_SCORE:
        return False
    columns = {name: values[look] for name, values in totals.items()}
    report = kuji.report(
        {"arm": list("abcdefghij"[: plan.arm_count]), **columns},
        amounts=plan.standard_deviation is not None,
        fixed_split=True,
        final=plan.final,
        minimize=plan.minimize,
    )
    return report.winner == "a"


def measure_power(run_count):
    """How often `kuji.report` names the best arm at the planned traffic, for a power of 80% unless stated."""
    revenue = {"baseline": 5.0, "standard_deviation": 5.0 * (np.e / PURCHASE_RATE - 1) ** 0.5}
    cases = {
        "0.5%, lift 20%": {"baseline": 0.005, "lift": 0.2},
        "0.5%, lift 100%, 10 arms": {"baseline": 0.005, "lift": 1.0, "arm_count": 10},
        "0.5%, lift 300%": {"baseline": 0.005, "lift": 3.0},
        "5%, lift 10%, 5 arms, power 90%": {"baseline": 0.05, "lift": 0.1, "arm_count": 5, "power": 0.9},
        "30%, lift 2%": {"baseline": 0.3, "lift": 0.02},
        "30%, lift 30%, 10 arms": {"baseline": 0.3, "lift": 0.3, "arm_count": 10},
        "2%, decrease 30%, 3 arms": {"baseline": 0.02, "lift": 0.3, "arm_count": 3, "minimize": True},
        "Revenue, lift 10%, 3 arms": {**revenue, "lift": 0.1, "arm_count": 3},
    }
    timing.print_header("Baseline", "Sequential: decisions", "Power", "Final: decisions", "Power")
    rng = np.random.default_rng(4)
    for label, arguments in cases.items():
        cells = []
        for is_final in False, True:
            plan = kuji.plan_traffic(**arguments, final=is_final)
            wins = flag_right_winners(plan, [sample_totals(rng, plan, 1) for _ in range(run_count)])
            cells += [f"{plan.decision_count:,}", format_proportion(wins)]
        timing.print_row(label, *cells)


def measure_stopping(run_count):
    """The same when the test stops at the first winner of 20 looks."""
    timing.print_header("Plan", "Power", "Median stop, of the planned decisions")
    rng, look_count = np.random.default_rng(5), 20
    plan = kuji.plan_traffic(0.19, 0.05)
    stops = []
    for _ in range(run_count):
        totals = sample_totals(rng, plan, look_count)
        looks = (look + 1 for look in range(look_count) if has_right_winner(plan, totals, look))
        stops.append(next(looks, np.inf) / look_count)
    timing.print_row("19%, lift 5%", format_proportion(np.isfinite(stops)), f"{np.median(stops):.0%}")


def run_bandit(rng, plan, batch_count=40):
    """Run the real policy for the forecast's decisions, and return whether the report names the best arm."""
    arms = list("abcdefghij"[: plan.arm_count])
    rates = np.array([plan.best_mean, *[plan.baseline] * (plan.arm_count - 1)])
    bandit, batches = kuji.Bandit(arms, policy=plan.bandit.policy), []
    batch_sizes = np.diff((np.linspace(0, 1, batch_count + 1) ** 2 * plan.bandit.decision_count).round())
    for period, batch_size in enumerate(batch_sizes):
        shares = bandit.shares()
        counts = rng.multinomial(batch_size, [shares[arm] for arm in arms])
        batch = pl.DataFrame({"arm": arms, "count": counts, "reward": rng.binomial(counts, rates)})
        bandit.learn_many(batch)
        batches.append(batch.with_columns(period=period))
    return kuji.report(pl.concat(batches), period="period", cumulative=False).winner == "a"


def measure_bandit(run_count):
    """The forecast against the real policy: its gain in `kuji.simulate`, and its power in `kuji.report`."""
    timing.print_header("Baseline", "Forecast gain", "Simulated gain", "Times as long", "Power by then")
    rng = np.random.default_rng(6)
    for baseline, lift, arm_count in (0.05, 0.3, 2), (0.2, 0.2, 5):
        plan = kuji.plan_traffic(baseline, lift, arm_count=arm_count)
        rates = [plan.best_mean, *[baseline] * (arm_count - 1)]
        result = kuji.simulate(rates, plan.bandit.policy, runs=run_count, horizon=plan.decision_count, seed=0)
        even_regret = plan.decision_count * (plan.best_mean - np.mean(rates))
        gain, high, low = (
            even_regret - result.summary[name][0] for name in ("regret", "regret_low", "regret_high")
        )
        timing.print_row(
            f"{baseline:.0%}, lift {lift:.0%}, {arm_count} arms",
            f"{plan.bandit.gain:.0f}",
            f"{gain:.0f} [{low:.0f}, {high:.0f}]",
            f"{plan.bandit.decision_count / plan.decision_count:.1f}",
            format_proportion([run_bandit(rng, plan) for _ in range(run_count)]),
        )


if __name__ == "__main__":
    sections = {
        "planted": (measure_planted, 30),
        "unplanted": (measure_unplanted, 200),
        "speed": (measure_speed, 1),
        "power": (measure_power, 2_000),
        "stopping": (measure_stopping, 100),
        "bandit": (measure_bandit, 100),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(sections))
    parser.add_argument("--runs", type=int)
    arguments = parser.parse_args()
    for name in arguments.sections or sections:
        measure_section, default_run_count = sections[name]
        measure_section(arguments.runs or default_run_count)
