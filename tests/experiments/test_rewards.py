"""Windows, late rewards, duplicates and cancellations."""

import datetime as dt
import os
import uuid

import numpy as np
import pytest

import kuji
from kuji.experiments.times import SECOND


def test_an_arm_that_converts_sooner_has_no_advantage(
    db, clock, create_experiment, reward_decisions, get_totals
):
    experiment = create_experiment(db)
    decisions = experiment.choose_many(2_000)
    ids = {arm: decisions.filter(arm=arm)["id"].to_list() for arm in "ab"}
    for arm in "ab":
        ids[arm] += experiment.choose_many(max(1_000 - len(ids[arm]), 0), eligible=[arm])["id"].to_list()
        for extra_id in ids[arm][1_000:]:
            experiment.cancel(extra_id)
    clock.advance("1m")
    assert set(reward_decisions(experiment, ids["a"][:50], [clock.now] * 50)) == {"counted"}
    clock.advance("9m")
    assert experiment.status().pending == experiment.report().tallies["pending"] == 2_000
    assert get_totals(experiment.report()) == {}
    assert experiment.shares() == pytest.approx({"a": 0.5, "b": 0.5})
    clock.advance("40m")
    assert set(reward_decisions(experiment, ids["b"][:100], [clock.now] * 100)) == {"counted"}
    clock.advance("11m")
    assert get_totals(experiment.report()) == {"a": (1_000, 50), "b": (1_000, 100)}
    assert experiment.estimates()["mean"].to_list() == pytest.approx([51 / 1_002, 101 / 1_002])
    assert experiment.status().pending == 0


def test_a_repeated_reward_counts_once(db, clock, create_experiment, reward_decisions, get_totals):
    experiment = create_experiment(db, ["a"])
    first, *others = experiment.choose_many(10)["id"]
    assert [experiment.reward(first) for _ in range(3)] == ["counted", "duplicate", "duplicate"]
    assert reward_decisions(experiment, others[:2] * 2) == ["counted", "counted", "duplicate", "duplicate"]
    clock.advance("2h")
    assert reward_decisions(experiment, others[:2]) == ["duplicate"] * 2
    report = experiment.report()
    assert (get_totals(report), report.tallies["duplicate"]) == ({"a": (10, 3)}, 6)


def test_an_id_that_was_never_issued_changes_nothing(db, clock, create_experiment):
    experiment, other = create_experiment(db), create_experiment(db, name="other")
    own_id, foreign_id = experiment.choose().id, other.choose().id  # made at the same microsecond
    log_before = experiment.log()
    invalid_ids = [
        foreign_id,
        own_id[:-1] + "01"[own_id[-1] == "0"],
        uuid.uuid4(),
        17,
        "ffffffff-ffff-7fff-bfff-" + "f" * 12,
    ]
    assert {experiment.reward(each) for each in invalid_ids} == {"unknown"}
    assert experiment.reward(unit="nobody") == experiment.cancel(foreign_id) == "unknown"
    assert experiment.log().equals(log_before)
    assert experiment.status().unknown == 7
    assert experiment.reward(own_id.upper()) == "counted"


@pytest.mark.parametrize("duration", ["1s", "2h"])
def test_cancelled_decisions_leave_the_denominator(
    db, clock, create_experiment, reward_decisions, get_totals, duration
):
    experiment = create_experiment(db, ["a"], policy="epsilon-greedy")
    ids = experiment.choose_many(100)["id"].to_list()
    reward_decisions(experiment, ids[:8])
    clock.advance(duration)
    experiment.report(), experiment.estimates()
    assert {experiment.cancel(each) for each in ids[6:46]} == {"cancelled"}
    assert (experiment.cancel(ids[6]), experiment.reward(ids[20])) == ("duplicate", "unknown")
    clock.advance("2h")
    assert get_totals(experiment.report()) == {"a": (60, 6)}
    assert experiment.estimates().select("count", "mean").row(0) == pytest.approx((60, 0.1))


def test_a_later_export_turns_a_zero_into_a_click(db, clock, create_experiment, reward_decisions, get_totals):
    experiment = create_experiment(db, ["a"], policy="epsilon-greedy")
    ids = experiment.choose_many(4)["id"].to_list()
    clock.advance("1d")
    assert set(reward_decisions(experiment, ids, value=0.0)) == {"counted"}
    assert get_totals(experiment.report()) == {"a": (4, 0)}
    clock.advance("1d")
    assert reward_decisions(experiment, ids[:1]) == ["counted"]  # it has no time, so it is not late
    assert reward_decisions(experiment, ids[:1], value=0.0) == ["duplicate"]
    assert get_totals(experiment.report()) == {"a": (4, 1)}
    assert experiment.estimates()["mean"][0] == 0.25


def test_a_late_reward_trains_the_model_and_is_excluded_from_reports(
    db, clock, create_experiment, get_totals
):
    experiment, start = create_experiment(db, ["a"], policy="epsilon-greedy"), clock.datetime
    first, second, *_ = experiment.choose_many(4)["id"]
    clock.advance("1d")
    assert experiment.reward(first) == "late"
    assert experiment.reward(second, at=start + dt.timedelta(minutes=59)) == "counted"
    report = experiment.report()
    assert (get_totals(report), report.arms["late_share"][0]) == ({"a": (4, 1)}, 0.5)
    assert experiment.estimates()["mean"][0] == 0.5
    assert experiment.reward(first, at=start) == "duplicate"  # but it shows that the click was in time
    assert get_totals(experiment.report()) == {"a": (4, 2)}
    assert experiment.estimates()["mean"][0] == 0.5


def test_amounts_add_up_when_their_events_differ(db, clock, create_experiment, get_totals):
    experiment = create_experiment(db, ["a"], reward="amount", policy="epsilon-greedy")
    experiment.choose(unit="u")
    rewards = [(10, "x"), (10, "x"), (5.5, "y"), (2, None), (2, None), (-5.5, "refund")]
    statuses = [experiment.reward(unit="u", value=value, event=event) for value, event in rewards]
    assert statuses == ["counted", "duplicate", "counted", "counted", "duplicate", "counted"]
    clock.advance("2h")
    assert experiment.reward(unit="u", value=100, event="z") == "late"
    assert get_totals(experiment.report()) == {"a": (1, 12)}
    assert experiment.estimates()["mean"][0] == 112


@pytest.mark.parametrize("value", [1e-200, 1e-99, 9e49])
def test_no_amount_stops_an_experiment(db, clock, create_experiment, value):
    experiment = create_experiment(db, reward="amount")
    experiment.reward(experiment.choose(), value)
    clock.advance("2h")
    assert experiment.choose().arm in "ab"
    assert experiment.report().arms["reward"].sum() == pytest.approx(value)


def test_a_reward_by_unit_finds_the_decision_that_earned_it(db, clock, create_experiment):
    experiment, start = create_experiment(db, reward="amount", sticky=False), clock.datetime
    experiment.choose(unit="u")
    experiment.reward(unit="u", value=1, event="first")
    clock.advance("7d")
    experiment.choose(unit="u")
    assert experiment.reward(unit="u", value=1, event="first") == "duplicate"
    experiment.reward(unit="u", value=10, event="old", at=start)
    experiment.reward(unit="u", value=100, event="new")
    assert experiment.log()["reward_so_far"].to_list() == [11, 100]


def test_a_pending_reward_goes_to_its_retired_arm(db, clock, create_experiment, get_totals):
    experiment = create_experiment(db)
    decision = experiment.choose(eligible=["a"])
    experiment.retire_arm("a")
    experiment.add_arm("c")
    assert experiment.reward(decision) == "counted"
    clock.advance("2h")
    report = experiment.report()
    assert (get_totals(report), report.retired) == ({"a": (1, 1)}, ["a"])
    assert experiment.estimates()["count"].to_list() == [1, 0, 0]
    assert set(experiment.choose_many(100)["arm"]) == {"b", "c"}


def test_units_stay_distinct_text(db, clock, create_experiment, tmp_path):
    units = ["007", "7", "7.0", "1234567890123456789", "1234567890123456788", "Ａ", "a", "A", '"\\😀']
    (tmp_path / "units.csv").write_text("\n".join(["unit", *units[:5]]), "utf-8")
    experiment = create_experiment(db)
    ids = experiment.choose_many(tmp_path / "units.csv")["id"].to_list()
    ids += [experiment.choose(unit=unit).id for unit in units[5:]]
    assert [experiment.choose(unit=unit).id for unit in units] == ids
    assert experiment.reward(unit=7) == experiment.reward(unit=1234567890123456789) == "counted"
    log = experiment.log()
    assert log["unit"].to_list() == units
    assert log.filter(reward_so_far=1)["unit"].to_list() == ["7", "1234567890123456789"]


def simulate_delayed_clicks(experiment, clock, reward_decisions, seed, wave_count):
    """Return each wave's report, for equal arms whose clicks take 100 and 2,000 seconds on average."""
    rng, click_times, reports, start = np.random.default_rng(seed), {}, [], clock.now
    for _ in range(wave_count):
        decisions = experiment.choose_many(2_000).filter(rng.random(2_000) < 0.1)
        delays = rng.exponential(np.where(decisions["arm"] == "a", 100, 2_000)) * SECOND
        click_times |= zip(decisions["id"], (clock.now + delays.astype(int)).tolist(), strict=True)
        clock.advance(2_000.01)
        clicked_ids = [each for each, at in click_times.items() if at <= clock.now]
        reward_decisions(experiment, clicked_ids, list(map(click_times.pop, clicked_ids)))
        if clock.now - start > 10_000 * SECOND:
            reports.append(experiment.report())
    experiment.close()
    return reports


def test_slow_clicks_make_no_false_winner(db, clock, create_experiment, reward_decisions):
    run_count = int(os.environ.get("KUJI_TEST_RACES", "3"))
    wave_count = 6 if run_count == 3 else 15
    runs = [
        simulate_delayed_clicks(
            create_experiment(db, name=f"run{seed}", window=10_000, seed=seed),
            clock,
            reward_decisions,
            seed,
            wave_count,
        )
        for seed in range(run_count)
    ]
    winner_count = sum(any(report.winner for report in reports) for reports in runs)
    print(f"{winner_count} of {run_count} runs named a winner")  # shown by pytest -s
    assert winner_count <= max(1, 0.05 * run_count)
    count, reward = sum(
        reports[-1].arms.sort("arm").select("count", "reward").to_numpy() for reports in runs
    ).T
    assert reward / count == pytest.approx([0.1, 0.1], abs=0.015)


def test_a_clock_that_goes_back_reopens_no_window(db, clock, create_experiment, open_experiment):
    experiment = create_experiment(db, ["a"], policy="epsilon-greedy")
    ids = [experiment.choose().id]
    clock.advance("2h")
    assert experiment.estimates()["count"][0] == 1
    clock.now -= 3 * 3_600 * SECOND
    ids.append(experiment.choose().id)
    experiment.reward(ids[0])
    clock.advance("3h")
    assert ids == sorted(ids)
    for handle in (experiment, open_experiment(db)):
        assert handle.estimates().select("count", "mean").row(0) == (2, 0.5)


def test_a_report_equals_the_report_of_the_log(db, clock, create_experiment, reward_decisions):
    experiment = create_experiment(db, list("abc"), context={"device": str}, policy="thompson:floor=0.5")
    rng = np.random.default_rng(0)
    for _ in range(4):
        decisions = experiment.choose_many({"device": rng.choice(["phone", "desktop"], 1_000)})
        reward_decisions(
            experiment,
            decisions.filter(rng.random(1_000) < np.where(decisions["arm"] == "b", 0.3, 0.1))["id"],
        )
        clock.advance("1d")
        stored_report = experiment.report()
    log_report = kuji.report(experiment.log())
    assert stored_report.winner == log_report.winner == "b"
    assert stored_report.audiences.keys() == log_report.audiences.keys()
    numbers = [
        each.arms.sort("arm").select("count", "rate", "low", "high").to_numpy()
        for each in (stored_report, log_report)
    ]
    assert numbers[0] == pytest.approx(numbers[1])


def test_choosing_lags_a_closed_window_by_a_second_at_most(db, clock, create_experiment, reward_decisions):
    experiment = create_experiment(db, window="1h", policy="epsilon-greedy:epsilon=0")
    experiment.choose_many(5, eligible=["a"])
    clock.advance("100ms")
    reward_decisions(experiment, experiment.choose_many(5, eligible=["b"])["id"])
    clock.advance("59m 59s 950ms")
    experiment.choose(eligible=["a"])  # learns the zeros of a
    clock.advance("1s")
    assert experiment.choose_many(20)["arm", "probability"].unique().rows() == [("b", 1)]
