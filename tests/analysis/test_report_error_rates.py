"""Error rates over many simulated tests. `benchmarks/verdicts.py` runs longer ones."""

import numpy as np
import polars as pl
import pytest
from scipy import special

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report import e_values, report
from kuji.analysis.report.comparison import compare_pairs, compare_weighted
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.estimates import RateEstimates
from kuji.analysis.report.pairs import PairSums, compute_pair_sums, compute_pair_sums_from_strata
from kuji.analysis.report.sums import OutcomeSums, WeightedSums

LOG_E_THRESHOLD = e_values.compute_log_e_threshold(2)


def build_binary_sums(counts, clicks):
    return OutcomeSums(counts, rewards=clicks, reward_squares=clicks)


def compute_max_log_e_value(counts, clicks):
    """Test each arm's totals as if the split had been fixed."""
    sums = compute_pair_sums_from_strata(build_binary_sums(counts[None], clicks[None]))
    return e_values.compute_binary_log_e_values(sums).max()


def simulate_thompson_with_drift(rng, day_count=14):
    """Return shares, counts and clicks by day and arm, while two equal rates rise from 3% to 6%."""
    shares = np.full((day_count + 1, 2), 0.5)
    counts, clicks = np.zeros((2, day_count, 2))
    for day, rate in enumerate(np.linspace(0.03, 0.06, day_count)):
        counts[day] = rng.multinomial(5_000, shares[day])
        clicks[day] = rng.binomial(counts[day].astype(int), rate)
        successes, trials = clicks.sum(axis=0) + 1, counts.sum(axis=0) + 2
        z_score = np.diff(successes / trials) / np.sqrt((successes / trials**2).sum())
        shares[day + 1] = special.ndtr(np.array([-1, 1]) * z_score)
    return shares[:-1].clip(1e-12), counts, clicks


def test_banding_lowers_the_exact_e_value_only_slightly_and_never_raises_it():
    rng = np.random.default_rng(0)
    share = rng.beta(0.5, 0.5, 20_000)
    is_a = rng.random(20_000) < share
    is_click = rng.random(20_000) < np.where(is_a, 0.13, 0.1)

    def compute_e_value(rows, sign):
        tilted = special.expit(special.logit(share[rows]) + sign * e_values.LOG_RATE_RATIOS[:, None])
        ratios = np.where(is_a[rows], tilted / share[rows], (1 - tilted) / (1 - share[rows]))
        return e_values.EFFECT_PRIOR @ np.exp(np.log(ratios).sum(axis=1))

    weight = e_values.SUCCESS_TEST_WEIGHT
    exact = np.log(weight * compute_e_value(is_click, 1) + (1 - weight) * compute_e_value(~is_click, -1))
    outcomes = build_binary_sums(np.ones(20_000), is_click)
    sums = compute_pair_sums(1 - is_a, np.column_stack([share, 1 - share]), outcomes)
    assert exact - 0.25 < e_values.compute_binary_log_e_values(sums)[0, 1] <= exact


def test_repeated_testing_of_equal_arms_rarely_finds_a_winner():
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(600):
        counts_of_a = rng.binomial(200, 0.5, 200)
        counts = np.column_stack([counts_of_a, 200 - counts_of_a])
        clicks, counts = rng.binomial(counts, 0.04).cumsum(axis=0), counts.cumsum(axis=0)
        z_scores = np.diff(clicks / counts)[:, 0] / np.sqrt(0.04 / counts[:, 0] + 0.04 / counts[:, 1])
        extreme_steps = np.argsort(-abs(z_scores))[:3]  # where a verdict is likeliest
        false_positive_count += any(
            compute_max_log_e_value(counts[step], clicks[step]) >= LOG_E_THRESHOLD for step in extreme_steps
        )
    assert false_positive_count / 600 <= 0.05


def test_intervals_cover_under_thompson_sampling():
    rng, runs = np.random.default_rng(0), np.arange(2_000)
    counts, clicks = np.zeros((2, 2_000, 3))
    for _ in range(150):
        arms = rng.beta(1 + clicks, 1 + counts - clicks).argmax(axis=1)
        counts[runs, arms] += 1
        clicks[runs, arms] += rng.random(2_000) < 0.3
    rates = divide_or_zero(clicks, counts).ravel()
    low, high = RateEstimates(
        rates, counts.ravel(), variance=np.zeros(6_000), amounts=False, criterion=Criterion()
    ).interval
    assert np.mean((low <= 0.3) & (high >= 0.3)) >= 0.95


def test_totals_that_drift_has_biased_get_no_verdict():
    rng, results = np.random.default_rng(0), []
    while len(results) < 10:
        _, counts, clicks = simulate_thompson_with_drift(rng)
        counts, clicks = counts.sum(axis=0), clicks.sum(axis=0)
        if compute_max_log_e_value(counts, clicks) > LOG_E_THRESHOLD:
            results.append(report(pl.DataFrame({"arm": ["A", "B"], "reward": clicks, "count": counts})))
    assert {(result.winner, result.obstacle) for result in results} == {(None, "uneven")}


@pytest.mark.parametrize("method", ["periods", "probabilities", "amounts", "weighted"])
def test_drift_under_an_adaptive_policy_rarely_gives_a_winner(method):
    rng, false_positive_count = np.random.default_rng(0), 0
    for _ in range(150):
        shares, counts, clicks = simulate_thompson_with_drift(rng)
        outcomes = build_binary_sums(counts, clicks)
        if method == "weighted":
            daily_sums = np.stack(WeightedSums.from_outcomes(outcomes, 1 / shares), axis=1)
            comparisons = (
                compare_weighted(WeightedSums(*sums), outcome_count)
                for sums, outcome_count in zip(
                    daily_sums.cumsum(axis=0), counts.sum(axis=1).cumsum(), strict=True
                )
            )
        else:
            splits = np.maximum(counts, 1e-12) if method == "periods" else shares
            daily_sums = [
                compute_pair_sums(np.arange(2), np.tile(split, (2, 1)), outcomes.select_rows(day))
                for day, split in enumerate(splits)
            ]
            comparisons = (
                compare_pairs("periods", PairSums(*sums), amounts=method == "amounts")
                for sums in np.cumsum(daily_sums, axis=0)
            )
        false_positive_count += any(
            (comparison.log_evidence >= LOG_E_THRESHOLD).any() for comparison in comparisons
        )
    assert false_positive_count / 150 <= 0.05
