"""`Bandit` against its peers, through the public API: `python benchmarks/live.py [SECTION...]`."""

from timing import (
    create_workload,
    format_duration,
    measure_interleaved,
    print_header,
    print_row,
    run_sections,
)

# isort: split

import itertools
import resource
import tempfile
from functools import partial
from pathlib import Path

import ads
import bayesianbandits
import contextualbandits.online
import live_peers as peers
import numpy as np
import polars as pl
import river.bandit
from isolated_peers import prepare_pymab, prepare_pymab_linucb, prepare_vowpal_wabbit, start_workload
from mabwiser.mab import MAB, LearningPolicy

import kuji
from kuji.policies import POLICIES

RNG = np.random.default_rng(0)
UNIFORMS = RNG.random(20_000).tolist()
TEN_RATES = kuji.Scenario.load("ten-arms").rates["rate"].to_list()


def run_ten_arms(policy, probabilities):
    bandit = kuji.Bandit(range(10), policy=policy, probabilities=probabilities)
    for uniform in UNIFORMS:
        decision = bandit.choose()
        bandit.learn(decision, uniform < TEN_RATES[decision.arm])
    return len(UNIFORMS)


def run_ads(policy, probabilities, terms=ads.TERMS):
    bandit = kuji.Bandit(
        ads.ARMS, context={"audience": str}, policy=policy, terms=terms, probabilities=probabilities
    )
    visitors = [
        ({"audience": audience}, dict(zip(ads.ARMS, rates, strict=True)))
        for audience, rates in zip(ads.AUDIENCES, ads.RATES.tolist(), strict=True)
    ]
    for uniform, (context, rates) in zip(UNIFORMS, itertools.cycle(visitors)):
        decision = bandit.choose(context)
        bandit.learn(decision, uniform < rates[decision.arm])
    return len(UNIFORMS)


def run_linucb(contexts, rewards, probabilities):
    bandit = kuji.Bandit(
        range(len(rewards[0])), context=len(contexts[0]), policy="linucb", probabilities=probabilities
    )
    for context, arm_rewards in zip(contexts, rewards, strict=True):
        decision = bandit.choose(context)
        bandit.learn(decision, arm_rewards[decision.arm])
    return len(contexts)


def print_comparison(name, run_kuji, repeat_count=5, **peer_workloads):
    """Print a row: the fastest of the peers, and kuji with and without probabilities."""
    own_workloads = {"logged": partial(run_kuji, True), "unlogged": partial(run_kuji, False)}
    times = measure_interleaved(repeat_count, **own_workloads, **peer_workloads)
    fastest = min(peer_workloads, key=times.get)
    cells = [f"{format_duration(times[key])} ({times[fastest] / times[key]:.1f}x)" for key in own_workloads]
    print_row(name, f"{fastest} {format_duration(times[fastest])}", *cells)


def generate_linear_problem(row_count, arm_count, feature_count):
    contexts = RNG.normal(size=(row_count, feature_count))
    scores = contexts @ RNG.normal(size=(feature_count, arm_count)) / feature_count**0.5
    return contexts, 1.0 * (RNG.random((row_count, arm_count)) < 1 / (1 + np.exp(1 - scores)))


def compare_on_ten_arms():
    gittins = partial(peers.run_gittins, [{}], [(str(arm), {}) for arm in range(10)], [TEN_RATES], UNIFORMS)
    peer_policies = {
        "epsilon-greedy": (partial(river.bandit.EpsilonGreedy, 0.1), "EpsilonGreedyPolicy"),
        "ucb": (partial(river.bandit.UCB, delta=1), "UCBPolicy"),
        "thompson": (
            partial(river.bandit.ThompsonSampling, river.proba.Beta()),
            "BernoulliThompsonSamplingPolicy",
        ),
    }
    for policy, (river_policy, pymab_class) in peer_policies.items():
        print_comparison(
            f"Ten arms, {policy}",
            partial(run_ten_arms, policy),
            river=partial(peers.run_river, river_policy, TEN_RATES, UNIFORMS),
            pymab=start_workload(prepare_pymab, pymab_class, TEN_RATES, UNIFORMS),
            **({"gittins": gittins} if policy == "epsilon-greedy" else {}),
        )
    print_comparison("Ten arms, auto", partial(run_ten_arms, "auto"), gittins=gittins)


def compare_on_ads():
    contexts, rates = [{"audience": audience} for audience in ads.AUDIENCES], ads.RATES.tolist()
    logging_peers = {
        "Vowpal Wabbit": start_workload(prepare_vowpal_wabbit, ads.FEATURE_NAMES, rates, UNIFORMS),
        "gittins": partial(peers.run_gittins, contexts, list(ads.ARMS.items()), rates, UNIFORMS),
    }
    for policy in ("auto", "epsilon-greedy"):
        print_comparison(f"`ads`, {policy}", partial(run_ads, policy, terms=None), **logging_peers)
    for policy in ("linucb", "linear-thompson", "logistic-thompson"):
        print_comparison(f"`ads`, {policy}", partial(run_ads, policy), **logging_peers)
    default_features = partial(run_ads, "logistic-thompson", terms=None)
    print_comparison("`ads`, logistic-thompson, default features", default_features, **logging_peers)
    learners = {
        "linear-thompson": partial(bayesianbandits.NormalRegressor, 1.0, 30.0),
        "logistic-thompson": bayesianbandits.BayesianGLM,
    }
    for policy, learner in learners.items():
        peer = partial(
            peers.run_bayesianbandits_on_ads, learner, bayesianbandits.ThompsonSampling, UNIFORMS[:1_000]
        )
        print_comparison(f"`ads`, {policy}, like for like", partial(run_ads, policy), 3, bayesianbandits=peer)


def compare_linucb(arm_count, feature_count, round_count):
    contexts, rewards = generate_linear_problem(round_count, arm_count, feature_count)
    rewards, named_contexts = rewards.tolist(), [dict(enumerate(context)) for context in contexts.tolist()]
    print_comparison(
        f"LinUCB, {arm_count} arms × {feature_count} features",
        partial(run_linucb, list(contexts), rewards),
        3,
        pymab=start_workload(prepare_pymab_linucb, contexts, rewards),
        river=partial(peers.run_river_linucb, named_contexts, rewards),
    )


def measure_online():
    print_header("Choose + learn", "Fastest peer", "kuji", "kuji without probabilities")
    compare_on_ten_arms()
    compare_on_ads()
    compare_linucb(10, 20, 10_000)
    compare_linucb(100, 100, 1_000)


def compare_batches(arm_count, feature_count, row_count):
    contexts, all_rewards = generate_linear_problem(100_000, arm_count, feature_count)
    arms = RNG.integers(arm_count, size=len(contexts))
    rewards, single_contexts = all_rewards[np.arange(len(arms)), arms], contexts.astype(np.float32)

    def train_kuji(probabilities):
        bandit = kuji.Bandit(
            range(arm_count), context=feature_count, policy="linucb", probabilities=probabilities
        )
        bandit.learn_many({"arm": arms, "reward": rewards, "context": contexts})
        return bandit

    def train_mabwiser():
        peer = MAB(list(range(arm_count)), LearningPolicy.LinUCB())
        peer.fit(arms, rewards, contexts)
        return peer

    def train_contextualbandits(rows=slice(None), **options):
        peer = contextualbandits.online.LinUCB(arm_count, njobs=1, **options)
        return peer.fit(single_contexts[rows], arms[rows], rewards[rows])

    bandits = {probabilities: train_kuji(probabilities) for probabilities in (True, False)}
    sherman_morrison = train_contextualbandits(slice(10_000))  # its fastest method to predict with
    print_comparison(
        f"Choose, {arm_count} × {feature_count}, {row_count:,} rows",
        lambda probabilities: len(bandits[probabilities].choose_many(contexts[:row_count])),
        contextualbandits=create_workload(row_count, sherman_morrison.predict, single_contexts[:row_count]),
        MABWiser=create_workload(row_count, train_mabwiser().predict, contexts[:row_count]),
    )
    print_comparison(
        f"Learn, {arm_count} × {feature_count}, 100,000 rows",
        lambda probabilities: create_workload(len(arms), train_kuji, probabilities)(),
        MABWiser=create_workload(len(arms), train_mabwiser),
        contextualbandits=create_workload(len(arms), train_contextualbandits, method="chol"),
    )


def measure_batches():
    print_header("LinUCB in batches, a row", "Fastest peer", "kuji", "kuji without probabilities")
    compare_batches(10, 20, 100_000)
    compare_batches(100, 100, 10_000)


def measure_recipients():
    print_header("1,000,000 recipients in 360 groups", "Polars reads the CSV", "`choose_many`", "Ratio")
    sizes = {"region": 12, "age_band": 6, "device": 5}
    columns = {
        name: RNG.choice([f"{name}_{level}" for level in range(size)], 10**6) for name, size in sizes.items()
    }
    policies = [name for name, policy_class in POLICIES.items() if policy_class.uses_context]
    with tempfile.TemporaryDirectory() as directory:
        pl.DataFrame(columns).write_csv(path := Path(directory, "recipients.csv"))
        recipients = pl.read_csv(path)
        for policy, arms in itertools.product(policies, (list("abcde"), ads.ARMS)):
            bandit = kuji.Bandit(arms, context=dict.fromkeys(sizes, str), policy=policy)
            decisions = bandit.choose_many(recipients[:50_000])
            bandit.learn_many(decisions.with_columns(reward=RNG.random(50_000) < 0.03))
            read_seconds, choose_seconds = measure_interleaved(
                3,
                read=create_workload(1, pl.read_csv, path),
                choose=create_workload(1, bandit.choose_many, recipients),
            ).values()
            durations = map(format_duration, (read_seconds, choose_seconds))
            print_row(f"{policy}, {len(arms)} arms", *durations, f"{choose_seconds / read_seconds:.1f}")


def measure_stability():
    print_header("Linear updates, one at a time", "Error against a direct solve", "Peak memory")
    bandit = kuji.Bandit(["a"], context=8, reward="amount", policy="linucb:prior_variance=1,noise_variance=1")
    gram, target_sums = np.zeros((9, 9)), np.zeros(9)
    for update_count in range(100_000, 10_000_001, 100_000):
        contexts = RNG.uniform(-1, 1, (100_000, 8))
        rewards = contexts @ np.arange(8) + RNG.normal(size=len(contexts))
        for context, reward in zip(contexts, rewards.tolist(), strict=True):
            bandit.learn(bandit.choose(context), reward)
        features = np.column_stack([np.ones(len(contexts)), contexts])
        gram, target_sums = gram + features.T @ features, target_sums + features.T @ rewards
        if update_count in (1_000_000, 10_000_000):
            scaler = bandit._runtime._learner.model.design.scaler  # the prior is on standardised numbers
            to_raw = np.diag([1, *scaler.inverse_scales])
            to_raw[0, 1:] = -scaler.centres * scaler.inverse_scales
            expected = features[:100] @ np.linalg.solve(gram + np.linalg.inv(to_raw @ to_raw.T), target_sums)
            actual = [bandit.estimates(context)["mean"][0] for context in contexts[:100]]
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print_row(f"{update_count:,}", f"{np.abs(actual - expected).max():.0e}", f"{peak:.0f} MB")


if __name__ == "__main__":
    run_sections(measure_stability, measure_online, measure_batches, measure_recipients)
