"""Reports on tables whose correct result is known."""

import json

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

import kuji
from kuji import KujiError
from kuji.analysis.report import Summary, judge, report, summarize


def build_counts(**arms):
    return pl.DataFrame(
        [(arm, *sums) for arm, sums in arms.items()], ["arm", "reward", "count"], orient="row"
    )


def build_log(rates, share_of_a, rng):
    """Return a two-arm log in kuji's format. `rates` are A's and B's for each row."""
    is_a = rng.random(len(share_of_a)) < share_of_a
    shares = pl.DataFrame({"A": share_of_a, "B": 1 - share_of_a})
    columns = {
        "arm": np.where(is_a, "A", "B"),
        "reward": (rng.random(len(is_a)) < np.where(is_a, *rates)) * 1,
    }
    columns["probability"] = np.where(is_a, share_of_a, 1 - share_of_a)
    return pl.DataFrame(columns).with_columns(probabilities=shares.to_struct().struct.json_encode())


def build_stationary_log(rate_a, rate_b, row_count, share=0.5):
    return build_log((rate_a, rate_b), np.full(row_count, share), np.random.default_rng(0))


@pytest.fixture(scope="module")
def device_log():
    rng = np.random.default_rng(0)
    is_phone = rng.random(150_000) < 0.8
    rates = np.where(is_phone, 0.12, 0.03), np.where(is_phone, 0.1, 0.2)
    return build_log(rates, np.where(is_phone, 0.5, 0.02), rng).with_columns(
        device=np.where(is_phone, "phone", "desktop")
    )


def test_probability_best_and_expected_loss_agree_with_sampling_the_posterior():
    result = report(build_counts(A=(200, 10_000), B=(230, 10_000), C=(215, 10_000)), control="A")
    draws = stats.beta([201, 231, 216], [9_801, 9_771, 9_786]).rvs((400_000, 3), random_state=0)
    assert result.arms["probability_best"].to_list() == pytest.approx([0.043, 0.735, 0.222], abs=6e-4)
    assert result.expected_loss == pytest.approx((draws.max(axis=1) - draws[:, 1]).mean(), rel=0.02)
    assert result.arms["rate"].to_list() == pytest.approx([0.02, 0.023, 0.0215])
    assert result.arms["lift"].to_list() == pytest.approx([0, 0.15, 0.075])
    assert (result.winner, result.leader) == (None, "B")


def test_interval_ends_are_where_the_beta_binomial_ratio_is_twenty():
    row = report(build_counts(A=(30, 200), B=(0, 200))).arms.row(0, named=True)
    for end in (row["low"], row["high"]):
        assert stats.betabinom.pmf(30, 200, 0.5, 0.5) / stats.binom.pmf(30, 200, end) == pytest.approx(20)


def test_large_equal_arms_are_equally_likely_to_be_best():
    result = report(build_counts(**dict.fromkeys("ABC", (900, 600_000))))
    assert result.arms["probability_best"].to_list() == pytest.approx([1 / 3] * 3)
    assert result.traffic_needed is None


def test_an_arm_with_few_outcomes_does_not_lead():
    result = report(build_counts(A=(150, 10_000), B=(100, 10_000), C=(0, 5)), fixed_split=True)
    assert result.leader == "A"


@pytest.mark.parametrize(("clicks", "winner"), [((200, 320), "B"), ((9_900, 9_800), "A"), ((200, 230), None)])
def test_winners_at_low_and_high_rates(clicks, winner):
    assert report(build_counts(A=(clicks[0], 10_000), B=(clicks[1], 10_000))).winner == winner


def test_the_projected_traffic_is_enough_for_a_verdict():
    early = report(build_counts(A=(500, 5_000), B=(560, 5_000), C=(200, 5_000)))
    assert (early.winner, early.ruled_out) == (None, ["C"])
    for factor, winner in (0.7, None), (1.5, "B"):
        count = 5_000 + round(factor * early.traffic_needed / 3)
        rates = {"A": 0.1, "B": 0.112, "C": 0.04}
        assert (
            report(build_counts(**{arm: (round(rate * count), count) for arm, rate in rates.items()})).winner
            == winner
        )


def test_a_rival_with_little_traffic_prompts_the_advice_to_use_top_two():
    rows = pl.concat(
        [build_counts(A=(100, 1_000), B=(120, 1_000)), build_counts(A=(10, 100), B=(12_000, 100_000))]
    )
    result = report(rows.with_columns(day=pl.Series([1, 1, 2, 2])))
    assert "may never come" in result.verdict
    assert "top-two" in result.verdict
    assert result.traffic_needed > 20 * result.traffic_needed_even


def test_periods_correct_simpsons_paradox():
    rows = pl.concat(
        [build_counts(A=(100, 1_000), B=(100, 1_000)), build_counts(A=(40, 200), B=(360, 1_800))]
    )
    result = report(rows.with_columns(week=pl.Series([1, 1, 2, 2])))
    assert (result.winner, result.obstacle) == (None, None)
    assert result.arms["rate"].to_list() == pytest.approx([0.117, 0.164], abs=5e-4)
    assert result.arms["probability_best"].to_list() == pytest.approx([0.5, 0.5], abs=0.02)
    assert result.arms["lift"].to_list() == pytest.approx([0, 0])


def test_uneven_totals_need_periods_or_fixed_split():
    totals = build_counts(A=(140, 1_200), B=(560, 2_800))
    result = report(totals)
    assert (result.winner, result.ruled_out) == (None, [])
    assert "a row a day" in result.verdict
    assert report(totals, fixed_split=True).winner == "B"


def test_timestamps_are_grouped_by_day():
    rows = build_stationary_log(0.1, 0.3, 2_000).select("arm", "reward")
    timestamps = pl.datetime(2024, 5, 1) + pl.duration(minutes=pl.int_range(2_000))
    for date in timestamps, timestamps.cast(pl.String):
        result = report(rows.with_columns(date=date))
        assert result.periods["period"].unique(maintain_order=True).to_list() == ["2024-05-01", "2024-05-02"]
        assert result.winner == "B"


def test_each_audience_has_its_own_winner(device_log):
    counts = device_log.group_by("device", "arm").agg(pl.sum("reward"), count=pl.len())
    results = report(device_log), report(device_log.drop("probabilities"), context="device")
    for result in *results, report(counts, fixed_split=True):
        assert result.winner == "B"
        assert result.arms.sort("arm")["adjusted"].to_list() == pytest.approx([0.102, 0.12], abs=0.006)
        winners = {audience: audience_report.winner for audience, audience_report in result.audiences.items()}
        assert winners == {"device=phone": "A", "device=desktop": "B"}


def test_a_context_that_is_missing_or_numeric_names_no_false_winner(device_log):
    without_context = device_log.drop("device")
    with_age = without_context.with_columns(age=pl.int_range(len(device_log)) / 1_000)
    for rows in without_context, without_context.drop("probabilities"), with_age:
        result = report(rows)
        assert (result.winner, result.method) == ("B", "weighted")


def test_an_arm_added_on_better_days_does_not_win():
    share = np.repeat([1.0, 0.5], 20_000)
    rows = build_log([np.repeat([0.02, 0.2], 20_000)] * 2, share, np.random.default_rng(0))
    assert report(rows).winner is None
    result = report(rows.drop("probabilities"))
    assert (result.winner, result.uncovered, result.alarm) == (None, ("B",), None)


def test_a_deterministic_policy_gets_no_verdict():
    rows = build_log((0.1, 0.3), np.repeat([1.0, 0.0], 3_000), np.random.default_rng(0))
    assert report(rows).obstacle == report(rows.drop("probabilities")).obstacle == "unrandomised"


@pytest.mark.parametrize("column", ["probability", "probabilities"])
def test_the_alarm_is_raised_only_for_a_traffic_mismatch(column):
    even_probability = {"probability": 1 / 3, "probabilities": json.dumps(dict.fromkeys("ABC", 1 / 3))}[
        column
    ]
    mismatched = build_counts(A=(10, 700), B=(0, 0), C=(200, 690)).with_columns(
        pl.lit(even_probability).alias(column)
    )
    for rows in mismatched, mismatched.filter(pl.col("count") > 0):
        result = report(rows)
        assert result.mismatches["A"] == pytest.approx(2_100 / 1_390)
        assert result.winner is None
    assert report(build_stationary_log(0.1, 0.1, 20_000, 0.9).select("arm", "reward", column)).alarm is None
    changing_log = build_log((0.1, 0.1), np.linspace(0.2, 0.8, 20_000), np.random.default_rng(0)).select(
        "arm", "reward", column
    )
    assert report(changing_log).alarm is None
    assert (
        "A" in report(changing_log.filter((pl.col("arm") == "A") | (pl.int_range(20_000) % 3 > 0))).mismatches
    )


def test_rounded_probabilities_are_no_mismatch():
    assert (
        report(build_counts(**dict.fromkeys("ABC", (10, 10**7))).with_columns(probability=0.33)).alarm is None
    )


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *[("probability", cell) for cell in (0, -0.2, 1.4, None)],
        *[("probabilities", cell) for cell in ('{"A":1.4,"B":-0.4}', '{"A":0.2,"B":0.2}', '{"C":1}', "[1]")],
        *[("probabilities", cell) for cell in ("{oops", '{"A":"x","B":0.5}', "{}", None)],
    ],
)
def test_impossible_probabilities_are_rejected_by_row(column, cell):
    rows = build_stationary_log(0.1, 0.1, 5).to_dicts()
    rows[3][column] = cell
    with pytest.raises(KujiError, match=f"row 4, column '{column}'"):
        report(rows)


def test_other_invalid_input_is_rejected():
    with pytest.raises(KujiError, match="row 2, column 'reward'"):
        report(build_counts(A=(1, 2), B=(4, 2)))
    with pytest.raises(KujiError, match="unknown control arm 'Z'"):
        report(build_counts(A=(1, 2), B=(1, 2)), control="Z")


def test_amounts_agree_in_any_unit_and_as_sums():
    rng = np.random.default_rng(0)
    rows = build_stationary_log(0.3, 0.2, 10_000).with_columns(price=rng.lognormal(0, 0.5, 10_000))
    rows = rows.select("arm", reward=pl.col("reward") * pl.col("price") * (1 + (pl.col("arm") == "B")))
    sums = rows.group_by("arm", maintain_order=True).agg(
        pl.sum("reward"), count=pl.len(), reward_squares=(pl.col("reward") ** 2).sum()
    )
    result = report(rows)
    assert (result.winner, result.amounts) == ("B", True)
    assert_frame_equal(report(sums).arms, result.arms)
    in_cents = report(rows.with_columns(pl.col("reward") * 100))
    assert in_cents.arms["low"].to_list() == pytest.approx((100 * result.arms["low"]).to_list())
    without_squares = report(sums.drop("reward_squares"), amounts=True)
    assert (without_squares.winner, without_squares.obstacle, without_squares.arms["low"].count()) == (
        None,
        "squares",
        0,
    )


@pytest.mark.parametrize(("mean", "noise"), [(1e8, 1), (-1e10, 1), (9.99, 0)])
def test_a_variance_lost_to_rounding_names_no_winner(mean, noise):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        rows = pl.DataFrame({"arm": rng.choice(["A", "B"], 2_000), "reward": rng.normal(mean, noise, 2_000)})
        result = report(rows)
        assert (result.winner, result.obstacle, result.arms["low"].count()) == (None, "rounding", 0)
        far_behind = rows.head(1_000).with_columns(pl.col("reward") - abs(mean), arm=pl.lit("C"))
        result = report(pl.concat([rows, far_behind]), fixed_split=True)
        assert (result.winner, result.ruled_out) == (None, ["C"])


@pytest.mark.parametrize(("mean", "noise"), [(1e6, 1), (9.99, 0)])
def test_a_difference_above_the_rounding_error_has_a_winner(mean, noise):
    rewards = np.random.default_rng(0).normal(mean, noise, 2_000) + [0, 1] * 1_000
    assert report({"arm": ["A", "B"] * 1_000, "reward": rewards}).winner == "B"


def test_pending_rows_and_late_rewards_are_excluded():
    rows = build_stationary_log(0.1, 0.2, 10_000).with_columns(late=False)
    pending_rows = rows.with_columns(reward=pl.lit(None, pl.Int64))
    assert_frame_equal(report(pl.concat([rows, pending_rows])).arms, report(rows).arms)
    for late_interval, winner in (10, "B"), (1.25, None):
        is_late = (
            (pl.col("arm") == "B") & (pl.col("reward") == 1) & (pl.int_range(10_000) % late_interval < 1)
        )
        result = report(rows.with_columns(late=is_late))
        assert result.winner == winner
        assert result.arms["count"].sum() == 10_000
        assert result.arms["late_share"].to_list() == pytest.approx([0, 1 / late_interval], abs=0.05)
    assert result.obstacle == "late"


def test_summaries_add_subtract_and_stay_small():
    rng = np.random.default_rng(0)
    rows = build_log((0.1, 0.15), rng.uniform(0.1, 0.9, 6_000), rng).with_columns(
        period=pl.int_range(6_000) // 2_000
    )
    expected, retracted = summarize(rows), summarize(rows.tail(500).with_columns(reward=1, period=7))
    combined = sum((summarize(batch) for batch in rows.iter_slices(700)), Summary()) + retracted - retracted
    assert_frame_equal(combined.cells, expected.cells, check_row_order=False)
    assert_frame_equal(combined.pairs, expected.pairs, check_row_order=False)
    assert_frame_equal(judge(combined).arms, report(rows).arms)
    assert len(expected.cells) + len(expected.pairs) < 40
    assert (combined - expected).cells.is_empty()
    structs = rows.with_columns(pl.col("probabilities").str.json_decode(pl.Struct({"A": float, "B": float})))
    assert_frame_equal(summarize(structs).pairs, expected.pairs)


def test_names_are_escaped_on_the_page_and_in_figures():
    names = ["<script>x</script>", "$a^$", "^.*$", "見出し"]
    rows = pl.DataFrame({"arm": names * 2, "reward": [1, 2, 3, 4] * 2, "count": 50, "day": [1] * 4 + [2] * 4})
    result = report(rows.with_columns(probabilities=pl.lit(json.dumps(dict.fromkeys(names, 0.25)))))
    assert result.arms["arm"].to_list() == names
    page = result.html()
    assert "<script>" not in page
    assert page.count("<img") == 2


def test_top_two_allocates_traffic_to_the_closest_rival():
    for reward, squares in ("binary", {}), ("amount", {"reward_squares": pl.col("reward")}):
        bandit = kuji.Bandit(list("ABC"), policy="top-two", reward=reward)
        bandit.learn_many(
            build_counts(A=(100, 1_000), B=(190, 1_000), C=(200, 1_000)).with_columns(**squares)
        )
        assert bandit.shares() == pytest.approx({"A": 0, "B": 0.5, "C": 0.5}, abs=0.001)
        assert bandit.shares()["A"] > 0


@pytest.mark.parametrize("segment_ids", [[1, 1, 2, 2], [True, True, False, False], ["1", "1", "2", "2"]])
@pytest.mark.parametrize("period", [{}, {"day": [1] * 4}])
def test_rows_distinguished_by_a_segment_id_are_not_pooled(segment_ids, period):
    equal = {"arm": list("ABAB"), "count": [1800, 200, 200, 1800], "reward": [180, 20, 40, 360]}
    result = report({**equal, **period, "segment": segment_ids})
    assert result.winner is None
    assert len(result.audiences) == 2


@pytest.mark.parametrize("measure", [[10.5, 11, 12, 13, 9, 8], [0, 0, 1, 1, 0, 0]])
def test_a_measure_makes_no_audiences(measure):
    result = report({"arm": list("AB") * 3, "count": [1000] * 6, "reward": [20, 60] * 3, "spend": measure})
    assert result.winner == "B"
    assert not result.audiences


def test_a_lead_in_the_evenly_split_period_does_not_outweigh_a_larger_loss():
    days = {"day": [1, 1, 2, 2], "arm": list("ABAB"), "probability": [0.5, 0.5, 0.02, 0.98]}
    sums = {"count": [40_000, 40_000, 400, 19_600], "reward": [4800, 4000, 12, 3920]}
    assert report(days | sums).winner == "B"


@pytest.mark.parametrize("amounts", [False, True])
def test_a_constant_relative_lift_is_recovered_when_the_split_and_the_rates_move_together(amounts):
    clicks = np.array([5_400, 1_800, 400, 10_800])  # 3% and 9% for A, and two thirds of those for B
    table = {"arm": list("AABB"), "day": [1, 2, 1, 2], "count": [180_000, 20_000, 20_000, 180_000]}
    table |= {"reward": 7 * clicks, "reward_squares": 49 * clicks} if amounts else {"reward": clicks}
    row = kuji.report(table, control="A").arms.row(1, named=True)
    assert row["adjusted"] == pytest.approx(0.024 * (7 if amounts else 1), rel=0.03)
    assert row["lift_low"] < -1 / 3 < row["lift_high"]
