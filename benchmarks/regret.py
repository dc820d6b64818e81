"""The regret of `auto` against Thompson sampling: `python benchmarks/regret.py DATA [SECTION...]`.

DATA is a directory with upworthy.csv (test_id, arm, impressions, clicks), and in uci/, mushroom.csv.gz,
pendigits.csv.gz and shuttle.csv.gz, whose class is in the column `label`.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from campaigns import run_stored_experiment, run_with_outlier
from timing import print_header, print_row

import kuji

RNG = np.random.default_rng(2027)
TEN_RATES = kuji.Scenario.load("ten-arms").truth.rates[0, 0]
RESAMPLES = 1_000


def simulate_regrets(scenarios, policies, runs, horizon):
    """By policy, scenario and run. Policies share each run's random numbers."""
    results = [
        kuji.simulate(scenario, policies, runs=runs, horizon=horizon, seed=int(RNG.integers(2**62)))
        for scenario in scenarios
    ]
    return np.stack(
        [result.runs["regret"].to_numpy().reshape(len(policies), runs) for result in results], axis=1
    )


def bootstrap_ratios(own_regrets, reference_regrets):
    """The ratio of means, then its bootstrap over scenarios, or over runs if there is one scenario."""
    own_regrets, reference_regrets = (
        each.mean(axis=1) if len(each) > 1 else each[0] for each in (own_regrets, reference_regrets)
    )
    samples = np.vstack(
        [np.arange(len(own_regrets)), RNG.integers(len(own_regrets), size=(RESAMPLES, len(own_regrets)))]
    )
    return own_regrets[samples].mean(axis=1) / reference_regrets[samples].mean(axis=1)


def format_bootstrap(values, number_format=".2f"):
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:{number_format}} [{low:{number_format}}, {high:{number_format}}]"


def permute_rates(rates, count=100):
    return [RNG.permutation(rates) for _ in range(count)]


def load_held_out_tests(data_directory):
    """The second, fourth, ... tests. The constants were chosen on the others."""
    rate = pl.col("clicks") / pl.col("impressions")
    tests = (
        pl.read_csv(data_directory / "upworthy.csv").group_by("test_id", maintain_order=True).agg(rate=rate)
    )
    return [RNG.permutation(rates) for rates in tests["rate"].to_list()[1::2]]


def compare_with_thompson(title, problems):
    print_header(
        title,
        "Thompson's regret",
        "`auto` / Thompson",
        "95th percentile",
        "Told the horizon",
        "95th percentile",
    )
    all_ratios = []
    for name, (scenarios, runs, horizon) in problems.items():
        reference_regrets, *own_regrets = simulate_regrets(
            scenarios, ["thompson", "auto", f"auto:horizon={horizon}"], runs, horizon
        )
        all_ratios.append([bootstrap_ratios(each, reference_regrets) for each in own_regrets])
        tails = [
            f"{np.quantile(each, 0.95) / np.quantile(reference_regrets, 0.95):.2f}" for each in own_regrets
        ]
        without_horizon, with_horizon = map(format_bootstrap, all_ratios[-1])
        print_row(name, f"{reference_regrets.mean():,.1f}", without_horizon, tails[0], with_horizon, tails[1])
    return np.exp(np.log(all_ratios).mean(axis=0))


def measure_suite(data_directory):
    without_horizon, with_horizon = compare_with_thompson(
        "The suite",
        {
            "`ten-arms`, 10,000 rounds": (permute_rates(TEN_RATES), 20, 10_000),
            "Ten rates from U(0, 1), 1,000": (RNG.random((500, 10)), 8, 1_000),
            "0.1 and three each of 0.05, 0.02, 0.01, 20,000": (
                permute_rates([0.1, *[0.05, 0.02, 0.01] * 3]),
                20,
                20_000,
            ),
            "0.5 and nine of 0.4, 10,000": (permute_rates([0.5, *[0.4] * 9]), 20, 10_000),
            "48 rates near 0.028, 12,500": (0.028 * np.exp(0.17 * RNG.normal(size=(200, 48))), 4, 12_500),
            "1,181 held-out Upworthy tests, 20,000": (load_held_out_tests(data_directory), 2, 20_000),
        },
    )
    print_row(
        "**Geometric mean**",
        "",
        format_bootstrap(without_horizon, ".3f"),
        "",
        format_bootstrap(with_horizon, ".3f"),
        "",
    )


def measure_harder(_):
    ten = {str(arm): rate for arm, rate in enumerate(TEN_RATES)}

    def create_revenue_scenario(offers):
        arms = {str(arm): {"rate": rate, "amount": amount} for arm, (rate, amount) in enumerate(offers)}
        return kuji.Scenario(arms=arms, amount_spread=1.3)

    problems = {
        "`ten-arms` in batches of 1,000": kuji.Scenario(TEN_RATES, batch=1_000),
        "An arm of 0.25 added halfway": kuji.Scenario(arms=ten | {"new": {"rate": 0.25, "start": 5_000}}),
        "Swinging ±50% over 2,500 rounds": kuji.Scenario(
            TEN_RATES, swing={"amplitude": 0.5, "period": 2_500}
        ),
        "Swinging ±50% over 10,000 rounds": kuji.Scenario(
            TEN_RATES, swing={"amplitude": 0.5, "period": 10_000}
        ),
        "Revenue: a third of those rates, one price": create_revenue_scenario(
            (rate / 3, 40) for rate in TEN_RATES
        ),
        "Revenue: five prices": create_revenue_scenario(
            [(0.06, 20), (0.04, 35), (0.02, 60), (0.01, 170), (0.03, 30)]
        ),
        "Revenue: 5% at 10 against 0.2% at 500": create_revenue_scenario([(0.05, 10), (0.002, 500)]),
        "Two arms, 4% and 5%": [0.04, 0.05],
        "0.15 among 29 of 0.05": [0.15, *[0.05] * 29],
    }
    compare_with_thompson(
        "10,000 rounds", {name: ([scenario], 2_000, 10_000) for name, scenario in problems.items()}
    )


def compare_long_runs(title, problems):
    print_header(title, "Runs", "Thompson's regret", "`auto`'s", "`auto` / Thompson", "95th percentile")
    for name, (scenarios, runs, horizon) in problems.items():
        reference_regrets, own_regrets = simulate_regrets(scenarios, ["thompson", "auto"], runs, horizon)
        print_row(
            name,
            f"{own_regrets.size:,}",
            f"{reference_regrets.mean():,.1f}",
            f"{own_regrets.mean():,.1f}",
            format_bootstrap(bootstrap_ratios(own_regrets, reference_regrets)),
            f"{np.quantile(own_regrets, 0.95) / np.quantile(reference_regrets, 0.95):.2f}",
        )


def measure_short(_):
    samples = {
        "U(0, 1)": RNG.random((1_000, 10)),
        "U(0.25, 0.75)": RNG.uniform(0.25, 0.75, (1_000, 10)),
        "Beta(1, 8)": RNG.beta(1, 8, (1_000, 10)),
        "Beta(8, 1)": RNG.beta(8, 1, (1_000, 10)),
    }
    compare_long_runs(
        "500 rounds, ten rates from", {name: (rates, 4, 500) for name, rates in samples.items()}
    )


def measure_long(_):
    cases = (100_000, 1_000), (1_000_000, 300)
    compare_long_runs("`ten-arms`", {f"{n:,} rounds": ([TEN_RATES], runs, n) for n, runs in cases})


def measure_change(_):
    problems = {
        "Nothing changes": {},
        "Broken: the best drops to 0 halfway": {"changes": [{"round": 200_000, "rates": {"a": 0}}]},
        "Fatigue: it fades to 2.5%": {
            "changes": [{"round": 100_000, "over": 100_000, "rates": {"a": 0.025}}]
        },
        "Riser: the worst jumps to 7%": {"changes": [{"round": 100_000, "rates": {"c": 0.07}}]},
        "Swing: all ±50% over 50,000 rounds": {"swing": {"amplitude": 0.5, "period": 50_000}},
    }
    arms = {"a": 0.05, "b": 0.04, "c": 0.03, "d": 0.035}
    compare_long_runs(
        "5%, 4%, 3% and 3.5%, for 400,000 rounds",
        {name: ([kuji.Scenario(arms=arms, **settings)], 300, 400_000) for name, settings in problems.items()},
    )


def measure_window(_):
    print_header(
        "`ten-arms`, 50,000 rounds, a window of 20,000", "Thompson's regret", "Simulated", "`Experiment`"
    )
    for name, ratio in ("Rewards after 1,400 on average", 1), ("The best arm's three times as slow", 3):
        delays = np.where(TEN_RATES.max() == TEN_RATES, ratio, 1) * 1_400
        arms = {
            str(arm): {"rate": rate, "reward_delay": int(delays[arm])} for arm, rate in enumerate(TEN_RATES)
        }
        scenario = kuji.Scenario(arms=arms, window=20_000)
        reference_regrets, simulated = simulate_regrets([scenario], ["thompson", "auto"], 200, 50_000)
        stored = np.array(
            [[run_stored_experiment(TEN_RATES, delays, 20_000, 50_000, RNG)[0] for _ in range(30)]]
        )
        ratios = (bootstrap_ratios(each, reference_regrets[:, : each.size]) for each in (simulated, stored))
        print_row(name, f"{reference_regrets.mean():,.0f}", *map(format_bootstrap, ratios))
    rates, delays = np.array([0.1, 0.1]), np.array([100, 2_000])
    winner_count = sum(run_stored_experiment(rates, delays, 10_000, 30_000, RNG)[1] for _ in range(60))
    print(f"\nTwo arms at 10%, with delays of 100 and 2,000: a winner in {winner_count} of 60 experiments.")


def measure_outlier(_):
    print_header("One order for the worse arm", "Its median share of later traffic")
    for amount in (0, 5_000, 50_000):
        shares = np.array([run_with_outlier(amount, RNG) for _ in range(200)])
        medians = np.median(np.vstack([shares, RNG.choice(shares, (RESAMPLES, len(shares)))]), axis=1)
        print_row(f"${amount:,}" if amount else "None", format_bootstrap(medians, ".1%"))


def format_regret(result):
    return f"{result['regret']:.0f} [{result['regret_low']:.0f}, {result['regret_high']:.0f}]"


def measure_with_context(data_directory):
    print_header("`ads`, 50,000 rounds, raw attributes", "Regret")
    for result in kuji.simulate(
        "ads", ["auto", "auto:horizon=50000"], runs=200, seed=2027
    ).summary.to_dicts():
        print_row(f"`{result['policy']}`", format_regret(result))
    print_header("Mistakes in 5,000 rows", "Textbook LinUCB", "`auto`", "Ratio")
    all_ratios = []
    for name in ("mushroom", "pendigits", "shuttle"):
        path = data_directory / "uci" / f"{name}.csv.gz"
        own_regrets = simulate_regrets([kuji.Scenario.from_labels(path)], ["auto"], 20, 5_000)[0]
        reference_regrets = np.array([[run_textbook_linucb(pl.read_csv(path)) for _ in range(20)]])
        all_ratios.append(bootstrap_ratios(own_regrets, reference_regrets))
        print_row(
            name,
            f"{reference_regrets.mean():.0f}",
            f"{own_regrets.mean():.0f}",
            format_bootstrap(all_ratios[-1]),
        )
    print_row("**Geometric mean**", "", "", format_bootstrap(np.exp(np.log(all_ratios).mean(axis=0))))


def measure_founding(_):
    print_header("Scenario and rounds", "Policy", "Regret ± standard error")
    cases = [("ten-arms", 10_000, 4_000, ["random", "epsilon-greedy:epsilon=0.2", "ucb", "thompson"])]
    on_ads = [
        "random",
        *kuji.Scenario.load("ads").list_default_policies()[:-1],
        "logistic-thompson:prior_variance=0.1",
    ]
    for name, horizon, runs, policies in [*cases, ("ads", 5_000, 500, on_ads), ("ads", 50_000, 100, on_ads)]:
        for policy, (values,) in zip(
            policies, simulate_regrets([name], policies, runs, horizon), strict=True
        ):
            print_row(
                f"`{name}`, {horizon:,}",
                f"`{policy}`",
                f"{values.mean():.1f} ± {values.std() / runs**0.5:.1f}",
            )


def run_textbook_linucb(table):
    """A ridge model an arm: ridge 1, bonus 1, standardised numbers, one-hot categories, an intercept."""
    labels = table["label"].rank("dense").to_numpy() - 1
    numbers = pl.selectors.numeric()
    table = table.drop("label").with_columns((numbers - numbers.mean()) / numbers.std())
    features = table.to_dummies(pl.selectors.string()).with_columns(one=1.0).to_numpy()
    arms, size = labels.max() + 1, features.shape[1]
    inverses, sums, mistakes = np.tile(np.eye(size), (arms, 1, 1)), np.zeros((arms, size)), 0
    for index in RNG.permutation(len(labels))[:5_000]:
        gains = inverses @ features[index]
        variances = gains @ features[index]
        arm = np.argmax((gains * sums).sum(axis=1) + np.sqrt(variances) + 1e-9 * RNG.random(arms))
        inverses[arm] -= np.outer(gains[arm], gains[arm]) / (1 + variances[arm])
        sums[arm] += (arm == labels[index]) * features[index]
        mistakes += arm != labels[index]
    return mistakes


if __name__ == "__main__":
    sections = ["founding", "suite", "harder", "short", "long", "change", "window", "outlier", "with_context"]
    for section in sys.argv[2:] or sections:
        globals()[f"measure_{section}"](Path(sys.argv[1]))
