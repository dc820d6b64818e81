"""The report features that a running experiment uses: corrections, retired arms, tallies and its log."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kuji
from kuji import KujiError
from kuji.analysis.report import Summary, judge, summarize, summarize_shares

ARM_NAMES = ["A", "B", "never"]


def assert_summaries_equal(actual, expected):
    assert_frame_equal(actual.cells, expected.cells, check_row_order=False)
    assert_frame_equal(actual.pairs, expected.pairs, check_row_order=False)


def summarize_even_split(**clicks):
    return summarize(pl.DataFrame({"arm": list(clicks), "reward": list(clicks.values()), "count": 10_000}))


@pytest.fixture
def outcomes():
    rng = np.random.default_rng(0)
    share = rng.uniform(0.1, 0.9, 60)
    rows = pl.DataFrame({"arm": rng.choice(ARM_NAMES[:2], 60), "reward": rng.random(60), "count": 1})
    rows = rows.with_columns(
        period=(pl.int_range(60) // 20).cast(pl.String),
        audience=(pl.int_range(60) % 2).cast(pl.String),
        reward_squares=pl.col("reward") ** 2,
        late_reward=0.0,
    )
    return rows, np.column_stack([share, 1 - share, 0 * share])


def test_corrections_give_the_summary_of_the_corrected_rows(outcomes):
    rows, shares = outcomes
    corrected = rows.with_columns(reward=2.0, reward_squares=4.0, late_reward=1.0)
    sums = ["count", "reward", "reward_squares", "late_reward"]
    changes = rows.with_columns(corrected.select(sums) - rows.select(sums))
    summary = summarize_shares(rows, ARM_NAMES, shares) + summarize_shares(changes, ARM_NAMES, shares)
    assert_summaries_equal(summary, summarize_shares(corrected, ARM_NAMES, shares))
    summary += summarize_shares(corrected[35:].with_columns(-pl.col(sums)), ARM_NAMES, shares[35:])
    assert_summaries_equal(summary, summarize_shares(corrected[:35], ARM_NAMES, shares[:35]))
    texts = pl.Series([json.dumps(dict(zip(ARM_NAMES, row, strict=True))) for row in shares])
    assert_summaries_equal(
        summarize(changes.with_columns(probabilities=texts)), summarize_shares(changes, ARM_NAMES, shares)
    )


def test_relabelling_merges_rows(outcomes):
    rows, shares = outcomes
    merged = rows.with_columns(pl.col("period").replace("1", "0"), audience=pl.lit("all"))
    summary = summarize_shares(rows, ARM_NAMES, shares)
    assert_summaries_equal(summary.relabel(), summary)
    renamed = summary.relabel(period={"1": "0"}, audience=dict.fromkeys("01", "all"))
    assert_summaries_equal(renamed, summarize_shares(merged, ARM_NAMES, shares))
    with pytest.raises(KujiError, match="a column for each"):
        summarize_shares(rows, ARM_NAMES[:2], shares)


def test_a_retired_arm_cannot_win_and_need_not_be_beaten():
    result = judge(summarize_even_split(A=200, B=320, C=500), retired=["C"])
    assert result.arms["status"].to_list() == ["ruled out", "winner", "retired"]
    assert result.arms["rate"].to_list() == [0.02, 0.032, 0.05]
    assert "every other live arm" in result.verdict
    undecided = judge(summarize_even_split(A=200, B=230, C=500), retired=["C"])
    assert (undecided.winner, undecided.leader, undecided.ruled_out) == (None, "B", [])
    assert undecided.traffic_needed > 0
    assert "Retired arms cannot win or lead: C" in undecided.html()


def test_retired_arms_still_raise_the_threshold():
    summary = summarize_even_split(A=200, B=285)
    assert judge(summary).winner == "B"
    assert (
        judge(
            summary + summarize_even_split(**dict.fromkeys("CDEFGHIJKLMNOPQRST", 9)),
            retired=list("CDEFGHIJKLMNOPQRST"),
        ).winner
        is None
    )


@pytest.mark.parametrize(("clicks", "winner"), [(100, None), (210, None), (320, "B")])
def test_the_last_live_arm_must_beat_the_retired(clicks, winner):
    result = judge(summarize_even_split(A=200, B=clicks), retired=["A"])
    assert (result.winner, result.leader) == (winner, "B")
    assert judge(summarize_even_split(A=200, B=clicks), retired=["A", "B"]).leader is None


@pytest.mark.parametrize("amounts", [False, True])
def test_a_report_before_any_outcome(amounts):
    result = judge(Summary(), shares={"A": 0.5, "B": 0.5}, amounts=amounts, control="A")
    assert (result.winner, result.leader, result.arms["count"].to_list()) == (None, None, [0, 0])
    with_tallies = replace(result, tallies={"pending": 1_200, "cancelled": 1, "late": 0})
    assert "once their window closes" in with_tallies.html()
    data = json.loads(json.dumps(with_tallies.to_dict(), allow_nan=False))
    assert (data["pending"], data["late"]) == (1_200, 0)
    assert data["notes"] == ["1,200 decisions are pending and 1 decision was cancelled."]


def test_an_experiments_log_needs_no_flags(tmp_path):
    log = pl.DataFrame(
        {
            "time": "2027-01-02T19:03:15.000001Z",
            "arm": list("ABAB") * 50,
            "probability": 0.5,
            "probabilities": '{"A":0.5,"B":0.5}',
            "reward": [5.0, 3.0, None, None] * 50,
            "late": [True, False, False, False] * 50,
            "late_reward": [2.0, 0.0, None, None] * 50,
            "reward_so_far": [5.0, 3.0, 9.0, 0.0] * 50,
            "decision_status": ["closed", "closed", "pending", "cancelled"] * 50,
        }
    )
    log.write_csv(path := tmp_path / "log.csv")
    for table in log, path, log.with_columns(pl.col("reward").fill_null(0)):
        result = kuji.report(table)
        assert result.arms.select("count", "rate", "late_share").rows() == [(50, 3, 0.4), (50, 3, 0)]
        assert not result.audiences
        assert kuji.evaluate(table, "random", estimators="snips")["value"].item() == pytest.approx(4)
    assert kuji.split(path, "random").select("arm", "rate").rows() == [("A", 5), ("B", 3)]
    with pytest.raises(KujiError, match="'open' is not pending, closed, cancelled"):
        kuji.report(log.with_columns(decision_status=pl.lit("open")))
