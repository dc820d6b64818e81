"""`final`, `alpha`, `minimize` and stopped arms."""

import itertools

import numpy as np
import polars as pl
import pytest
from scipy import stats

from kuji import KujiError, report
from kuji.analysis.report import judge, summarize
from kuji.analysis.report.final_test import compute_mean_p_values, compute_rate_p_values, compute_winner_level


def build_totals(rewards, counts):
    return {"arm": list("ABCDEFGHIJ"[: len(rewards)]), "reward": rewards, "count": counts}


@pytest.mark.parametrize("rewards", [(200, 240), (200, 242), (260, 200), (4_000, 4_137)])
def test_a_final_test_of_rates_agrees_with_scipy(rewards):
    result = report(build_totals(rewards, [10_000] * 2), final=True)
    table = [[reward, 10_000 - reward] for reward in rewards]
    expected = stats.chi2_contingency(table, correction=False).pvalue
    assert result.p_value == pytest.approx(expected)
    assert result.winner == ("AB"[np.argmax(rewards)] if expected < 0.05 else None)
    wilson = stats.binomtest(rewards[0], 10_000).proportion_ci(method="wilson")
    assert result.arms.select("low", "high").row(0) == pytest.approx(tuple(wilson))


def test_small_counts_get_fishers_test():
    result = report(build_totals([9, 1], [200, 200]), final=True)
    assert result.p_value == pytest.approx(stats.fisher_exact([[9, 191], [1, 199]]).pvalue)


def test_a_final_test_of_amounts_agrees_with_scipy():
    rng = np.random.default_rng(0)
    first, second = rng.normal(10, 2, 300), rng.normal(10.7, 4, 300)
    result = report({"arm": ["A"] * 300 + ["B"] * 300, "reward": [*first, *second]}, final=True)
    assert result.p_value == pytest.approx(stats.ttest_ind(first, second, equal_var=False).pvalue)


@pytest.mark.parametrize("rates", [[0.05] * 2, [0.05] * 5, [0.05, 0.05, 0.01, 0.01, 0.01]])
def test_false_winners_stay_within_alpha(rates):
    successes = np.random.default_rng(0).binomial(2_000, rates, (20_000, len(rates)))
    p_values = compute_rate_p_values(successes[:, :, None], 2_000, successes[:, None, :], 2_000)
    beaten_counts = (p_values <= compute_winner_level(0.05)).sum(axis=2)
    assert 0 < (beaten_counts == len(rates) - 1).any(axis=1).mean() < 0.056


def test_skewed_amounts_under_an_uneven_split_stay_within_alpha():
    rng = np.random.default_rng(0)
    samples = [rng.lognormal(0, 1.5, (4_000, count)) for count in (450, 50)]
    large, small = ((each.mean(axis=1), each.var(axis=1, ddof=1), each.shape[1]) for each in samples)
    p_values = np.minimum(compute_mean_p_values(*large, *small), compute_mean_p_values(*small, *large))
    assert (p_values <= compute_winner_level(0.05)).mean() < 0.05


def test_a_final_test_is_refused_unless_the_split_was_fixed():
    days = {"day": [1, 1, 2, 2], "arm": list("ABAB"), "reward": [100, 130, 20, 230]}
    adaptive = days | {"count": [1_000, 1_000, 200, 1_800]}
    logged = adaptive | {"probability": [0.5, 0.5, 0.1, 0.9]}
    is_second = np.random.default_rng(0).random(4_000) < np.linspace(0.1, 0.9, 4_000)
    drifting = {"arm": is_second * 1, "reward": [0, 1] * 2_000}
    for table, problem in [
        (adaptive, "among periods"),
        (logged, "probabilities vary"),
        (drifting, "along the rows"),
    ]:
        with pytest.raises(KujiError, match=problem):
            report(table, final=True)
    with pytest.raises(KujiError, match="among periods"):
        report(adaptive, final=True, fixed_split=True)
    uneven = build_totals([900, 140], [9_000, 1_000])
    with pytest.raises(KujiError, match="fixed_split=True"):
        report(uneven, final=True)
    assert report(uneven, final=True, fixed_split=True).winner == "B"
    assert report(uneven | {"probability": [0.9, 0.1]}, final=True).winner == "B"
    assert report(days | {"count": [1_000] * 4}, final=True).winner == "B"


@pytest.mark.parametrize("final", [False, True])
def test_a_smaller_alpha_needs_more_evidence_and_widens_the_intervals(final):
    totals = build_totals([200, 280], [10_000] * 2)
    loose, strict = (report(totals, alpha=alpha, final=final) for alpha in (0.1, 0.0001))
    assert (loose.winner, strict.winner) == ("B", None)
    assert (strict.arms["low"] < loose.arms["low"]).all()
    assert "99.99% intervals" in strict.to_dict()["notes"][0]


@pytest.mark.parametrize("alpha", [0, 5, float("nan"), "0.05", None])
def test_an_invalid_alpha_is_rejected(alpha):
    with pytest.raises(KujiError, match="alpha must be a number"):
        report(build_totals([1, 2], [10, 10]), alpha=alpha)


@pytest.mark.parametrize(("shares", "gap"), list(itertools.product([[0.5, 0.5], [0.3, 0.7]], [0.03, 0.5])))
def test_minimizing_amounts_mirrors_maximizing_their_negation(shares, gap):
    rng = np.random.default_rng(0)
    share = np.repeat(shares, 1_000)
    is_second = rng.random(2_000) < share
    rows = pl.DataFrame({"arm": is_second * 1, "probability": np.where(is_second, share, 1 - share)})
    costs = rng.normal(10 - gap * is_second)
    lowest = report(rows.with_columns(reward=costs), minimize=True)
    highest = report(rows.with_columns(reward=-costs))
    assert (lowest.winner, lowest.leader) == (highest.winner, highest.leader)
    assert (lowest.winner == "1") == (gap == 0.5)
    assert lowest.traffic_needed == highest.traffic_needed
    assert lowest.arms["probability_best"].to_list() == pytest.approx(
        highest.arms["probability_best"].to_list()
    )


@pytest.mark.parametrize("final", [False, True])
def test_the_fewest_bounces_win(final):
    result = report(build_totals([500, 300, 520], [5_000] * 3), minimize=True, control="A", final=final)
    assert (result.winner, result.ruled_out) == ("B", ["A", "C"])
    assert "Its rate is about 40.0% less than A [" in result.verdict


def test_a_stopped_arm_cannot_win_or_lead():
    summary = summarize(pl.DataFrame(build_totals([900, 500, 300], [5_000] * 3)))
    result = judge(summary, stopped={"A": "too many unsubscribes"})
    assert (result.winner, result.arms["status"].to_list()) == ("B", ["stopped", "winner", "ruled out"])
    assert "A is stopped and cannot win: too many unsubscribes." in result.verdict
    last_arm = judge(summary, stopped={"A": "unsubscribes", "C": "unsubscribes"})
    assert (last_arm.winner, last_arm.leader, last_arm.arms["probability_best"].count()) == (None, "B", 0)
