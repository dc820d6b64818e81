"""Off-policy estimates from logs with slots and changing candidates."""

import itertools
import json

import numpy as np
import polars as pl
import pytest

import kuji
from kuji import KujiError

UNBIASED_ESTIMATORS = ["ips", "snips", "dr"]
RATES, VISIBILITIES, SCORES = [0.9, 0.4, 0.2, 0.1], [1.0, 0.5, 0.25], [4, 3, 2, 1]


def build_exact_log(slot_order=(1, 2, 3)):
    """Every ranking with its exact probability as `count`, and its expected rewards, so there is no noise."""
    rows, scale = [], 10 * 9 * 8 * 7 * 6 * 5 * 4 * 3
    for ranking, items in enumerate(itertools.permutations(range(4), 3)):
        distributions = []
        for draw in range(3):
            weights = {str(item): SCORES[item] for item in range(4) if item not in items[:draw]}
            distributions.append({name: weight / sum(weights.values()) for name, weight in weights.items()})
        count = round(
            scale * np.prod([each[str(item)] for each, item in zip(distributions, items, strict=True)])
        )
        for slot, item, distribution in zip(slot_order, items, distributions, strict=True):
            row = {"ranking": ranking, "slot": slot, "arm": str(item), "count": count}
            reward = count * RATES[item] * VISIBILITIES[slot - 1]
            row |= {"reward": reward, "reward_squares": reward, "probability": distribution[str(item)]}
            rows.append(row | {"probabilities": json.dumps(distribution), "eligible": '["0","1","2","3"]'})
    return pl.DataFrame(rows)


@pytest.mark.parametrize("slot_order", [(1, 2, 3), (2, 3, 1)])
@pytest.mark.parametrize("dropped", [[], ["probabilities"], ["probabilities", "eligible"]])
def test_estimates_of_rankings_are_exact_in_expectation(slot_order, dropped):
    log = build_exact_log(slot_order).drop(dropped)
    fixed_ranking = pl.DataFrame({"slot": [1, 2, 3], "arm": ["1", "3", "0"], "share": [1, 1, 1]})
    estimates = kuji.evaluate(log, {"even": "random", "fixed": fixed_ranking}, estimators=UNBIASED_ESTIMATORS)
    expected = [np.mean(RATES) * np.mean(VISIBILITIES), (0.4 + 0.1 * 0.5 + 0.9 * 0.25) / 3]
    assert estimates["value"].to_list() == pytest.approx(np.repeat(expected, 3))


def test_a_slot_that_the_log_cannot_answer_is_named():
    log = build_exact_log()
    assert (
        kuji.evaluate(log, {"0": 1})["reason"].str.contains("in slot 2, .* none of the target's arms").all()
    )
    assert kuji.evaluate(log, {"0": 1}, where="slot=1")["value"][0] == pytest.approx(RATES[0])
    with pytest.raises(KujiError, match="every ranking lacks an earlier slot"):
        kuji.evaluate(log, "random", where="slot=2")


def test_rankings_without_their_first_draw_are_skipped(simulate_log):
    log = simulate_log(RATES, 100, seed=0, visibilities=VISIBILITIES).frame.with_row_index("id")
    log, readings = log.with_columns(ranking=pl.col("ranking") * 3), []
    first_ranking = pl.col("ranking") == 0
    reordered = log.with_columns(slot=pl.when(first_ranking).then(4 - pl.col("slot")).otherwise("slot"))
    estimates = kuji.evaluate(reordered[1:], "random", on_read=readings.append)
    assert "skipped 2 rows of rankings that lack an earlier slot" in readings[0]
    assert estimates.equals(kuji.evaluate(log[3:], "random"))


@pytest.fixture(scope="module")
def catalog_log(simulate_log):
    rng = np.random.default_rng(0)
    scores = rng.uniform(1, 3, 500)
    return simulate_log(
        scores / 6, 3_000, seed=0, visibilities=(1, 0.5), candidate_count=5, scores=scores
    ).frame


@pytest.mark.parametrize("dropped", [[], ["probabilities"]])
def test_changing_candidates_match_the_definition(catalog_log, dropped):
    weights = pl.when(slot=1).then(1 / 5).otherwise(1 / 4) / pl.col("probability")
    expected = catalog_log.select((weights.cum_prod().over("ranking") * pl.col("reward")).mean()).item()
    assert kuji.evaluate(catalog_log.drop(dropped), "random")["value"][0] == pytest.approx(expected)
    own_value = kuji.evaluate(catalog_log.drop(dropped), target_probability="probability")["value"][0]
    assert own_value == pytest.approx(catalog_log["reward"].mean())


def test_shares_pass_to_each_rows_candidates(catalog_log):
    shares = {f"item-{item}": 1 / 500 for item in range(500)}
    values = kuji.evaluate(catalog_log, ["random", shares])["value"].to_list()
    assert values[:4] == pytest.approx(values[4:])
    reason = kuji.evaluate(catalog_log, {"item-7": 1})["reason"][0]
    assert "none of the target's arms is eligible" in reason


@pytest.mark.slow
def test_policies_that_learn_are_refused_with_a_reason(catalog_log):
    assert "these are rankings" in kuji.evaluate(catalog_log, "thompson")["reason"].item()
    assert "candidates come and go" in kuji.evaluate(catalog_log, "thompson", where="slot=1")["reason"].item()


@pytest.mark.slow
@pytest.mark.parametrize("item_count", [20, 400])
def test_a_bandit_is_asked_for_its_shares_of_each_rows_candidates(simulate_log, item_count):
    sections = {
        f"item-{item}": {"section": ("news", "sport", "travel")[item % 3]} for item in range(item_count)
    }
    log = simulate_log([0.3] * item_count, 6_000, seed=0, candidate_count=3).frame
    log = log.filter(
        pl.col("eligible") != pl.col("eligible").first(), pl.col("eligible") != pl.col("eligible").last()
    )
    shown = set(log["arm"])
    log = log.filter(pl.Series([shown.issuperset(json.loads(cell)) for cell in log["eligible"]]))
    bandit = kuji.Bandit(attributes={"section": str}, policy="epsilon-greedy:epsilon=0.5", seed=0)
    for _ in range(100):
        decision = bandit.choose(candidates=dict(list(sections.items())[:6]))
        bandit.learn(decision, int(sections[decision.arm]["section"] == "sport"))
    probabilities = [
        bandit.shares(candidates={name: sections[name] for name in json.loads(cell)})[arm]
        for arm, cell in log.select("arm", "eligible").rows()
    ]
    estimates = kuji.evaluate(
        log.with_columns(target=pl.Series(probabilities)),
        bandit,
        target_probability="target",
        estimators="ips",
    )
    assert estimates["value"][0] == pytest.approx(estimates["value"][1])
    with pytest.raises(KujiError, match=r"no column 'attribute.embedding'"):
        kuji.evaluate(log, kuji.Bandit(attributes={"embedding": 4}))
    with pytest.raises(KujiError, match="candidates that were never shown"):
        kuji.evaluate(log.filter(pl.col("arm") != "item-9"), bandit)


@pytest.mark.slow
def test_a_bandit_with_declared_arms_chooses_among_the_candidates(catalog_log):
    bandit = kuji.Bandit([f"item-{item}" for item in range(500)], policy="random")
    values = kuji.evaluate(catalog_log, [bandit, "random"])["value"].to_list()
    assert values[:4] == pytest.approx(values[4:])


@pytest.mark.slow
@pytest.mark.parametrize(("item_count", "candidate_count"), [(6, 6), (400, 6)])
def test_estimates_are_unbiased_in_simulation(simulate_log, item_count, candidate_count):
    """The logging policy favours the better items, so it earns clearly more than the target."""
    scores = np.resize([1, 2, 4, 1.5, 3, 6], item_count)
    errors, logged_errors, is_covered = [], [], []
    for seed in range(40):
        log = simulate_log(
            scores / 10,
            1_000,
            seed=seed,
            visibilities=VISIBILITIES,
            candidate_count=candidate_count,
            scores=scores,
        )
        estimates, truth = (
            kuji.evaluate(log.frame, "random", estimators=UNBIASED_ESTIMATORS),
            log.uniform_value,
        )
        errors.append(estimates["value"].to_numpy() - truth)
        is_covered.append((estimates["low"] < truth) & (estimates["high"] > truth))
        logged_errors.append(log.frame["reward"].mean() - truth)
    standard_errors = np.std(errors, axis=0, ddof=1) / len(errors) ** 0.5
    assert (abs(np.mean(errors, axis=0)) < 3.5 * standard_errors).all()
    assert np.mean(logged_errors) > 15 * standard_errors.max()
    assert np.mean(is_covered) >= 0.93


def test_an_export_gives_the_same_estimates_in_any_order_of_rows():
    log = build_exact_log((2, 3, 1)).with_row_index("id")
    export = log.select(
        pl.col("id").cast(pl.String).str.zfill(3),
        pl.lit("2027-01-01").alias("time"),
        *("arm", "probability", "reward", "reward_squares", "count", "probabilities", "slot"),
        ranking=(pl.col("ranking") * 3).cast(pl.String).str.zfill(3),
        decision_status=pl.lit("closed"),
    )
    estimates = kuji.evaluate(export.sort("slot"), "random", estimators=UNBIASED_ESTIMATORS)
    assert estimates["value"].to_list() == pytest.approx([np.mean(RATES) * np.mean(VISIBILITIES)] * 3)
