"""Candidates, vectors and slots. Sections: vowpal_wabbit_grid, regret, slots, attributes, speed, memory."""

import timing  # isort: skip

import itertools
import resource

import isolated_peers
import numpy as np

import kuji
from kuji.simulation.requests import iter_requests

NEWS = kuji.Scenario.load("news")
SEED = 1
EXPLORATIONS = ["--epsilon 0.05", *(f"--squarecb --gamma_scale {scale}" for scale in (30, 100, 300, 1000))]
GRID = [f"-q ue {each} -l {rate}" for rate, each in itertools.product([0.5, 2, 0.1], EXPLORATIONS)]
GRID += [f"-q ue -q ui {each} -l 0.5" for each in EXPLORATIONS[2:4]]
BEST_OPTIONS = "-q ue --squarecb --gamma_scale 1000 -l 0.1"


def list_requests(scenario, run, horizon):
    """Return the requests of that run of `kuji.simulate(scenario, seed=SEED)`."""
    _, seed = np.random.SeedSequence([SEED, run]).generate_state(2).tolist()
    return [
        (request.context, request.arms.tolist(), request.rates, request.uniforms[0])
        for request in iter_requests(scenario, horizon, np.random.default_rng(seed))
    ]


def compute_peer_regret(options, run):
    requests = list_requests(NEWS, run, NEWS.settings.horizon)
    arguments = options, NEWS.truth.embeddings, len(NEWS.truth.weights), requests
    return isolated_peers.run_once(isolated_peers.prepare_vowpal_wabbit_regret, *arguments)


def measure_vowpal_wabbit_grid():
    timing.print_header("Options", "Regret")
    for options in GRID:
        timing.print_row(f"`{options}`", f"{compute_peer_regret(options, 0):,.0f}")


def measure_regret():
    result = kuji.simulate(NEWS, ["random", "auto"], runs=4, seed=SEED)
    peer_regrets = [compute_peer_regret(BEST_OPTIONS, run) for run in range(4)]
    timing.print_header("Policy", "Regret", "Each run", "Over Vowpal Wabbit")
    regrets = dict(result.runs.group_by("policy", maintain_order=True).agg("regret").iter_rows())
    for name, runs in (regrets | {"Vowpal Wabbit": peer_regrets}).items():
        ratio = np.mean(runs) / np.mean(peer_regrets)
        timing.print_row(name, f"{np.mean(runs):,.0f}", np.round(runs).tolist(), f"{ratio:.2f}")


def measure_slots():
    """The first problem is the one that was used in development."""
    rng = np.random.default_rng(2027)
    audiences = {
        f"item-{index}": {"rate": dict(zip("abc", rng.beta(3, 30, 3), strict=True))} for index in range(8)
    }
    problems = {
        "8 items, 3 slots": {"rates": np.linspace(0.1, 0.03, 8), "slots": [1, 0.5, 0.25]},
        "12 items, 4 slots": {"rates": rng.beta(2, 15, 12), "slots": [1, 0.7, 0.4, 0.1]},
        "6 items, 3 equal slots": {"rates": rng.beta(3, 30, 6), "slots": [1, 1, 1]},
        "The second slot is seen most": {"rates": rng.beta(2, 12, 8), "slots": [0.4, 1, 0.6]},
        "High rates": {"rates": rng.uniform(0.2, 0.8, 10), "slots": [1, 0.6, 0.3]},
        "3 audiences": {"arms": audiences, "context": {"audience": list("abc")}, "slots": [1, 0.5, 0.25]},
        "30 candidates": {"candidates": {"count": 30, "rate": 0.1, "seed": 7}, "slots": [1, 0.6, 0.3]},
    }
    timing.print_header("Problem", "Share of the optimum", "Worst run")
    for name, settings in problems.items():
        scenario = kuji.Scenario(**settings, horizon=15_000)
        best_rates = np.sort(scenario.truth.rates[0])[:, -len(settings["slots"]) :]
        optimum = 15_000 * (best_rates @ np.sort(settings["slots"])).mean()
        shares = 1 - kuji.simulate(scenario, "auto", runs=12, seed=SEED).runs["regret"] / optimum
        timing.print_row(name, f"{shares.mean():.1%}", f"{shares.min():.1%}")


def measure_attributes():
    """200 declared arms with 384 attributes from 6 topics, and 2,000 outcomes for each arm and country."""
    timing.print_header("Seed", "Worst country's share of its best rate")
    for seed in range(10):
        rng = np.random.default_rng(seed)
        topics = rng.standard_normal((200, 6))
        vectors = topics @ rng.standard_normal((6, 384)) + rng.standard_normal((200, 384))
        rates = 1 / (1 + np.exp(3 - 0.5 * topics.T))
        arms = {
            arm: {f"x{index}": value for index, value in enumerate(row)} for arm, row in enumerate(vectors)
        }
        bandit = kuji.Bandit(arms, context={"country": str}, seed=seed)
        countries, items = np.indices(rates.shape).reshape(2, -1)
        clicks = rng.binomial(2_000, rates).ravel()
        bandit.learn_many({"arm": items, "country": countries, "count": [2_000] * 1_200, "reward": clicks})
        shares = np.array([list(bandit.shares({"country": country}).values()) for country in range(6)])
        timing.print_row(seed, f"{((shares * rates).sum(axis=1) / rates.max(axis=1)).min():.1%}")


def measure_speed():
    timing.print_header("Candidates", "kuji", "Vowpal Wabbit", "Ratio")
    for size, round_count in ((10, 3_000), (100, 1_000), (1_000, 150)):
        candidates = {"count": 3_000, "per_request": size, "embedding": 384}
        scenario = kuji.Scenario(context=NEWS.settings.context, candidates=candidates)
        requests, embeddings = list_requests(scenario, 0, round_count), scenario.truth.embeddings
        times = timing.measure_interleaved(
            kuji=prepare_bandit(scenario, requests),
            peer=isolated_peers.start_workload(
                isolated_peers.prepare_vowpal_wabbit_candidates, BEST_OPTIONS, embeddings, 6, requests
            ),
        )
        durations = map(timing.format_duration, times.values())
        timing.print_row(f"{size:,}", *durations, f"{times['peer'] / times['kuji']:.1f}x")


def prepare_bandit(scenario, requests):
    """Return a workload for a bandit that has already found the embeddings' directions."""
    bandit = kuji.Bandit(attributes={"embedding": 384}, context={"audience": str}, seed=SEED)
    names, records = (
        list(scenario.truth.arms),
        [{"embedding": row.copy()} for row in scenario.truth.embeddings],
    )
    inputs = [
        (
            scenario.truth.get_context(audience),
            {names[item]: records[item] for item in items},
            {names[item]: uniform < rate for item, rate in zip(items, rates.tolist(), strict=True)},
        )
        for audience, items, rates, uniform in requests
    ]

    def run_rounds():
        for context, candidates, rewards in inputs:
            decision = bandit.choose(context, candidates=candidates)
            bandit.learn(decision, rewards[decision.arm])
        return len(inputs)

    for _ in range(3_000 // len(inputs)):
        run_rounds()
    return run_rounds


def measure_memory():
    """Every item is new, shown and learned. Run this section alone: it reads the process's peak."""
    bandit = kuji.Bandit(attributes={"embedding": 384}, context={"audience": str}, seed=SEED)
    rng = np.random.default_rng(SEED)
    timing.print_header("Distinct items", "Peak memory")
    for item in range(1, 2_000_001):
        candidates = {f"item-{item}": {"embedding": rng.random(384, np.float32)}}
        bandit.learn(bandit.choose({"audience": item % 6}, candidates=candidates), rng.random() < 0.05)
        if item in (10_000, 100_000, 500_000, 1_000_000, 2_000_000):
            timing.print_row(
                f"{item:,}", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
            )


if __name__ == "__main__":
    timing.run_sections(
        measure_memory,
        measure_slots,
        measure_attributes,
        measure_speed,
        measure_regret,
        measure_vowpal_wabbit_grid,
    )
