"""Reports on logs with slots, changing candidates or more than 300 arms."""

import json

import numpy as np
import polars as pl
import pytest

import kuji
from kuji import KujiError
from kuji.analysis.report import report_log
from kuji.analysis.report.comparison import compare_pairs
from kuji.analysis.report.items.log import ItemLog, build_choice_sets
from kuji.analysis.report.items.rivals import compare_with_rivals
from kuji.analysis.report.pairs import compute_pair_sums_from_strata
from kuji.analysis.report.sums import OutcomeSums
from kuji.analysis.slots import Slots

VISIBILITIES = (1, 0.5, 0.25)
RATES = np.array([0.4, 0.24, 0.22, 0.23])


@pytest.fixture(scope="module")
def ranking_log(simulate_log):
    """The best item mostly gets the last slot, and the worst the first."""
    return simulate_log(RATES, 4_000, seed=0, visibilities=VISIBILITIES, scores=[1, 2, 4, 16]).frame


@pytest.fixture(scope="module")
def catalog_log(simulate_log):
    """Of 600 items, item-300 is far the best, and sport earns half as much again as the other sections."""
    rates = np.tile([0.1, 0.15, 0.1], 200)
    rates[300] = 0.9
    return simulate_log(rates, 12_000, seed=0, candidate_count=25).frame


def test_the_best_item_wins_from_the_worst_slots(ranking_log):
    report = kuji.report(ranking_log)
    arms = report.arms.sort("arm")
    assert arms["rate"].arg_max() != 0
    assert (report.winner, report.item_count) == ("item-0", 4)
    assert ((arms["adjusted_low"].to_numpy() < RATES) & (arms["adjusted_high"].to_numpy() > RATES)).all()
    assert report.slots["visibility"].to_list() == pytest.approx(VISIBILITIES, rel=0.2)
    assert kuji.report(ranking_log.with_columns(reward=-pl.col("reward")), minimize=True).winner == "item-0"
    assert kuji.report(ranking_log.with_columns(reward=pl.col("reward") * 7 - 1)).winner == "item-0"


@pytest.mark.parametrize("dropped", [["probabilities"], ["probabilities", "eligible"]])
def test_slots_count_without_every_probability(ranking_log, dropped):
    report = kuji.report(ranking_log.drop(dropped))
    assert report.leader == "item-0"
    assert report.slots["visibility"].to_list() == pytest.approx(VISIBILITIES, rel=0.25)


@pytest.mark.slow
def test_a_confident_policy_still_gives_rates_and_the_effects_of_attributes(simulate_log):
    """It randomizes between two sections only once in a thousand draws, but often within one."""
    rates, scores = np.tile([0.2, 0.5, 0.3], 3), np.tile([1, 1e6, 1e3], 3)
    log = simulate_log(
        rates, 4_000, seed=0, visibilities=(1, 0.8, 0.6), candidate_count=6, scores=scores
    ).frame
    log = pl.concat(
        [
            log,
            simulate_log(rates, 1_000, seed=1, visibilities=(1, 0.8, 0.6), scores=scores).frame.with_columns(
                pl.col("ranking") + 4_000
            ),
        ]
    )
    report = kuji.report(log)
    arms = report.arms.filter(pl.col("count") > 500)
    expected = [rates[int(name.removeprefix("item-"))] for name in arms["arm"]]
    assert sorted(set(expected)) == [0.3, 0.5]
    assert arms["adjusted"].to_list() == pytest.approx(expected, rel=0.2)
    assert not report.attributes["weighted"].any()
    assert report.attributes.filter(pl.col("lift_high") < 0)["value"].to_list() == ["travel"]


def test_small_differences_of_large_amounts_are_resolved(ranking_log):
    """The noise is 1% of the mean, and so is the best item's lead."""
    noise = np.random.default_rng(0).normal(0, 1, len(ranking_log))
    report = kuji.report(
        ranking_log.with_columns(reward=100 + (pl.col("arm") == "item-1") + pl.Series(noise))
    )
    assert report.winner == "item-1"
    assert report.arms.sort("arm")["adjusted"].to_list() == pytest.approx([100, 101, 100, 100], abs=0.15)


def test_a_position_column_of_totals_is_a_slot():
    """Simpson's paradox: b is better in both positions, and a has the higher rate overall."""
    table = {
        "item_id": ["a", "a", "b", "b"],
        "position": [1, 2, 1, 2],
        "impressions": [9_000, 1_000, 1_000, 9_000],
        "clicks": [900, 20, 150, 270],
    }
    report = kuji.report(table, fixed_split=True)
    assert report.winner == "b"
    assert report.slots["visibility"].to_list() == pytest.approx([1, 0.2])
    assert report.arms["adjusted"].to_list() == pytest.approx([0.1, 0.15], rel=0.08)
    assert "slot 'position'" in report.reading
    assert kuji.report(table, slot=False, context=[]).winner == "a"
    fixed_positions = pl.DataFrame(table).filter(impressions=9_000)
    assert kuji.report(fixed_positions).obstacle == "unrandomised"


@pytest.mark.slow
def test_items_are_compared_only_where_they_were_candidates_together(simulate_log):
    """All items are equal, and the later ones are candidates while every rate is five times as high."""
    factors = np.linspace(1, 5, 6_000)
    log = simulate_log([0.1] * 12, 6_000, seed=1, candidate_count=3, request_factors=factors).frame
    report = kuji.report(log)
    assert report.arms["rate"].max() > 3 * report.arms["rate"].min()
    assert (report.winner, report.ruled_out) == (None, [])
    assert ((report.arms["lift_low"] < 0) & (report.arms["lift_high"] > 0)).all()
    assert "never competed with" in report.verdict
    assert kuji.report(log.drop("attribute.section")).arms.equals(report.arms)
    lifts = kuji.report(log, control="item-2").arms.sort("arm").drop_nulls("lift")
    assert lifts["arm"].to_list() == [f"item-{item}" for item in range(5)]


@pytest.mark.slow
def test_a_winner_for_everyone_is_weighted_across_audiences(simulate_log):
    scores = np.tile([[1, 1], [1, 3]], (2_000, 1))
    log = simulate_log([0.5, 0.2], 4_000, seed=2, visibilities=(1, 0.5), scores=scores, has_countries=True)
    report = kuji.report(log.frame)
    assert (report.method, report.winner) == ("weighted", "item-0")
    assert {name: each.winner for name, each in report.audiences.items()} == {
        "country=fr": "item-0",
        "country=jp": "item-0",
    }


@pytest.mark.parametrize("amounts", [False, True])
def test_the_test_of_one_item_equals_that_of_all_pairs(amounts):
    rng = np.random.default_rng(0)
    counts = rng.integers(100, 2_000, (3, 4)).astype(float)
    rewards = rng.binomial(counts.astype(int), [0.1, 0.07, 0.12, 0.05]).astype(float)
    sums = OutcomeSums(counts, rewards, rewards)
    slots, items = np.indices(counts.shape).reshape(2, -1)
    zeros, outcomes = np.zeros(12, np.intp), OutcomeSums._make(each.ravel() for each in sums)
    log = ItemLog(
        list("abcd"),
        items,
        outcomes,
        zeros,
        Slots([1, 2, 3], slots, None),
        zeros,
        zeros,
        None,
        None,
        np.ones(3),
    )
    expected = compare_pairs("periods", compute_pair_sums_from_strata(sums), amounts).log_evidence
    for minimize, expected_row in (False, expected[0]), (True, expected[:, 0]):
        tests = compare_with_rivals(log, build_choice_sets(log), 0, amounts=amounts, minimize=minimize)
        assert tests.log_evidence[1:] == pytest.approx(expected_row[1:])


def test_many_items_give_leaders_and_the_effects_of_attributes(catalog_log):
    report = kuji.report(catalog_log.with_columns((pl.int_range(pl.len()) % 100).alias("attribute.price")))
    assert (report.winner, report.leader, report.item_count, len(report.arms)) == (None, "item-300", 600, 100)
    assert report.arms.filter(pl.col("lift_low") > 0)["arm"].to_list() == ["item-300"]
    assert report.attributes.filter(pl.col("lift_low") > 0)["value"].to_list() == ["sport"]
    prices = report.attributes.filter(attribute="price")
    assert prices["value"].to_list() == ["up to 24", "24 to 49", "49 to 74", "74 to 99"]
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (len(data["attributes"]), data["slots"]) == (7, None)
    assert "1 of the 100 leaders beats the average item" in data["verdict"]


def test_one_of_many_arms_can_win():
    clicks = [300, *[100] * 999]
    report = kuji.report({"arm": range(1_000), "impressions": [2_000] * 1_000, "clicks": clicks}, control=7)
    assert report.winner == "0"
    assert report.arms["lift"][0] == pytest.approx(2, rel=0.25)


@pytest.mark.slow
def test_the_page_has_slots_and_attributes(ranking_log, catalog_log):
    page = kuji.report(ranking_log.with_columns(pl.col("attribute.section") + "<b>")).html()
    assert all(text in page for text in ("Seen", "section: sport&lt;b&gt;"))
    assert "The 100 leaders" in kuji.report(catalog_log).html()


def test_lost_rows_set_off_the_alarm(ranking_log):
    is_lost = (pl.col("arm") == "item-1") & (pl.col("ranking") % 2 == 0)
    report = kuji.report(ranking_log.filter(~is_lost))
    assert (report.obstacle, report.winner) == ("mismatch", None)
    assert report.mismatches["item-1"] < 0.8


@pytest.mark.slow
def test_an_experiments_log_in_pages(ranking_log):
    pages = list(ranking_log.iter_slices(5_000))
    assert report_log(pages).arms.equals(kuji.report(ranking_log).arms)
    assert report_log(pages, beyond_guardrail=["item-0"]).obstacle == "guardrail"
    assert report_log(pages, stopped={"item-0": "too many refunds"}).leader != "item-0"
    late = ranking_log.with_columns(late=(pl.col("arm") == "item-0") & (pl.col("reward") > 0))
    assert report_log(late).obstacle == "late"
    empty = report_log(ranking_log.with_columns(decision_status=pl.lit("pending")))
    assert (empty.obstacle, len(empty.arms)) == ("empty", 0)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("slot", 0, "row 2, column 'slot': 0 is not a whole number from 1"),
        ("slot", 1, "row 2, column 'slot': 1 occurs twice in its ranking"),
        ("arm", "other", "row 2, column 'arm': 'other' is not among the row's eligible arms"),
        ("eligible", "item-0", "row 2, column 'eligible': 'item-0' is not a list"),
        ("probabilities", "[1]", "row 2, column 'probabilities': '.1.' is not an object"),
    ],
)
def test_an_invalid_cell_is_named(ranking_log, column, value, message):
    log = ranking_log.head(30)
    with pytest.raises(KujiError, match=message):
        kuji.report(log.with_columns(log[column].scatter(1, value)))


def test_analyses_that_ignore_slots_reject_them(ranking_log):
    with pytest.raises(KujiError, match="final=True"):
        kuji.report(ranking_log, final=True)
    with pytest.raises(KujiError, match="is a later slot"):
        kuji.split(ranking_log)


@pytest.mark.slow
@pytest.mark.parametrize("item_count", [6, 500])
def test_equal_items_give_no_false_winners(simulate_log, item_count):
    false_count, request_count = 0, 1_500
    for seed in range(12):
        rng = np.random.default_rng(seed)
        log = simulate_log(
            np.full(item_count, 0.15),
            request_count,
            seed=seed,
            visibilities=VISIBILITIES,
            candidate_count=6,
            scores=rng.gamma(1, 1, item_count),
            request_factors=np.linspace(0.5, 2, request_count) if item_count == 6 else None,
        )
        report = kuji.report(log.frame)
        has_false_lift = (report.arms["lift_low"] > 0).any() or (report.attributes["lift_low"] > 0).any()
        false_count += bool(report.winner or report.ruled_out or has_false_lift)
    assert false_count <= 1
