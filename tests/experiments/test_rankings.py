"""Rankings of declared arms and of candidates, with each feature of an experiment."""

import datetime as dt
import json

import numpy as np
import polars as pl
import pytest

import kuji
from kuji.experiments import reports
from kuji.experiments.commands.group_commit import QueuedCommand, commit_together
from kuji.experiments.commands.messages import FeedbackEvent, read_ranking_command

NAMES = list("abcde")


class Subject:
    """An experiment among `NAMES`, which are its declared arms or each request's candidates."""

    def __init__(self, experiment, has_candidates):
        self.experiment, self.arguments = experiment, {"candidates": NAMES} if has_candidates else {}

    def rank(self, slot_count=3, **arguments):
        return self.experiment.rank(slot_count, **self.arguments, **arguments)

    def rank_names(self, slot_count=3, **arguments):
        return [decision.arm for decision in self.rank(slot_count, **arguments)]

    def count_learned_decisions(self):
        with self.experiment.store.lock_replica() as replica:
            return replica.runtime.outcome_count


@pytest.fixture(params=["arms", pytest.param("candidates", marks=pytest.mark.slow)])
def create_subject(request, create_experiment, sqlite_path, clock):
    def create_with_settings(db=sqlite_path, **settings):
        has_candidates = request.param == "candidates"
        return Subject(create_experiment(db, None if has_candidates else NAMES, **settings), has_candidates)

    return create_with_settings


def test_the_log_has_a_row_for_each_slot_with_conditional_probabilities(create_subject, db):
    subject = create_subject(db)
    single = subject.experiment.choose(**subject.arguments)
    ranking = subject.rank(eligible=list("abde"))
    log = subject.experiment.log()
    expected = [(each.id, each.arm, each.probability) for each in (single, *ranking)]
    assert log["id", "arm", "probability"].rows() == expected
    assert log["slot", "ranking"].rows() == [(1, single.id), *((slot, ranking[0].id) for slot in (1, 2, 3))]
    remaining = list("abde")
    for arm, probability, eligible, text in log[1:]["arm", "probability", "eligible", "probabilities"].rows():
        distribution = json.loads(text)
        assert json.loads(eligible) == list(distribution) == remaining
        assert distribution[arm] == probability
        assert sum(distribution.values()) == pytest.approx(1)
        remaining.remove(arm)


def test_a_sticky_unit_keeps_its_ranking_while_all_of_it_is_available(create_subject, db):
    subject = create_subject(db)
    first = subject.rank(unit="u")
    assert subject.rank(unit="u") == first
    second = subject.rank(unit="u", eligible=[name for name in NAMES if name != first[1].arm])
    assert subject.rank(unit="u") == second != first
    subject.experiment.cancel(second[0])
    third = subject.rank(unit="u")
    subject.experiment.retire_arm(third[2].arm)
    assert third[2].arm not in subject.rank_names(unit="u")
    subject.rank(2, unit="u")
    subject.experiment.choose(unit="u", **subject.arguments)
    assert subject.experiment.status().decisions == 4 * 3 + 2 + 1


def test_a_request_key_repeats_a_ranking(create_subject, db):
    subject = create_subject(db)
    assert subject.rank(request="key") == subject.rank(request="key")
    with pytest.raises(kuji.ConflictError, match="request key"):
        subject.rank(2, request="key")
    assert subject.experiment.status().decisions == 3


def test_caps_hold_across_processes_and_a_cancellation_frees_one(create_subject, open_experiment, db):
    subject = create_subject(db, caps={"a": 3}, policy="thompson:floor=1")
    other = Subject(open_experiment(db), bool(subject.arguments))
    decisions = [decision for each in (subject, other) * 4 for decision in each.rank(4)]
    capped = [decision for decision in decisions if decision.arm == "a"]
    assert len(capped) == 3
    with pytest.raises(kuji.KujiError, match="only 4 are eligible"):
        subject.rank(5)
    other.experiment.cancel(capped[0])
    subject.experiment.rebuild()
    assert sorted(subject.rank_names(5)) == NAMES
    assert "a" not in other.rank_names(4)


def test_a_reward_by_unit_needs_the_arm(create_subject, db, clock):
    subject = create_subject(db, sticky=False)
    experiment, first = subject.experiment, subject.rank(2, unit="u", eligible=["a", "b"])
    second = subject.rank(2, unit="u", eligible=["b", "c"])
    clock.advance("1s")
    with pytest.raises(kuji.KujiError, match="unit 'u' got a ranking"):
        experiment.reward(unit="u")
    with pytest.raises(kuji.KujiError, match="unit 'u' got a ranking"):
        experiment.reward_many({"unit": ["u"], "reward": [1]})
    statuses = [experiment.reward(unit="u", arm=arm) for arm in "abbe"]
    assert statuses == ["counted", "counted", "duplicate", "unknown"]
    expected = {each.id for each in first if each.arm == "a"} | {
        each.id for each in second if each.arm == "b"
    }
    assert set(experiment.log().filter(reward_so_far=1)["id"]) == expected


def test_a_refused_command_fails_alone_in_a_shared_commit(create_subject):
    subject = create_subject(caps={"a": 3})
    store, candidates = subject.experiment.store, subject.arguments.get("candidates")
    ranking = subject.rank(5, unit="u")
    commands = [
        [FeedbackEvent(None, "u", 1.0)],
        [FeedbackEvent(ranking[0].id, None, 1.0)],
        *(read_ranking_command(store.settings, size, None, None, None, candidates) for size in (5, 6, 5)),
    ]
    commit_together(batch := [QueuedCommand(store, command) for command in commands])
    assert [isinstance(each.result, kuji.KujiError) for each in batch] == [True, False, False, True, False]
    assert subject.experiment.log()["arm"].value_counts()["count"].to_list() == [3] * 5


def test_cancelling_a_unit_cancels_its_whole_ranking_and_can_be_undone(create_subject, clock):
    subject = create_subject()
    experiment = subject.experiment
    rankings = [subject.rank(unit=unit) for unit in "uvw"]
    assert experiment.cancel(unit="u") == experiment.cancel(unit="w", arm=rankings[2][1].arm) == "cancelled"
    assert experiment.cancel_many({"unit": ["v"]}) == ["cancelled"]
    assert (experiment.status().cancelled, experiment.status().pending) == (7, 2)
    experiment.undo_import()
    assert (experiment.status().cancelled, experiment.status().pending) == (4, 5)


def test_erasing_removes_a_units_ranking_from_the_log_and_the_model(create_subject, clock):
    subject = create_subject()
    subject.experiment.reward(subject.rank(unit="u")[0])
    clock.advance("2h")
    assert subject.count_learned_decisions() == 3
    assert subject.experiment.erase("u") == 3
    assert (subject.count_learned_decisions(), len(subject.experiment.log())) == (0, 0)


def test_held_out_units_get_uniform_rankings(create_subject, clock):
    subject = create_subject(holdout=0.5, sticky=False, metrics=["open"])
    for unit in [*range(12)] * 2:
        subject.rank(2, unit=unit)
    log = subject.experiment.log()
    assert log.group_by("unit").agg(pl.col("holdout").n_unique())["holdout"].max() == 1
    assert set(log.filter("holdout")["slot", "probability"].rows()) == {(1, 1 / 5), (2, 1 / 4)}
    clock.advance("2h")
    report = subject.experiment.report()
    assert 0 < report.holdout.count == report.metrics["open"].holdout.count == log["holdout"].sum() < 48
    assert subject.count_learned_decisions() == 48


def test_a_holdout_with_an_arm_refuses_several_slots(create_subject):
    subject = create_subject(holdout={"arm": "c", "share": 0.5})
    with pytest.raises(kuji.ConflictError, match="the holdout's arm 'c' cannot fill 3 slots"):
        subject.rank()
    assert subject.experiment.shares(**subject.arguments)["c"] == pytest.approx(0.6)
    subject.experiment.choose_many(20, **subject.arguments)
    assert set(subject.experiment.log().filter("holdout")["arm"]) == {"c"}


def test_a_guardrail_stops_an_item_until_it_is_resumed(create_subject, clock, open_experiment, sqlite_path):
    subject = create_subject(metrics={"complaint": {"minimize": True, "guardrail": 0.01}})
    experiment = subject.experiment
    for _ in range(10):
        experiment.reward(next(each for each in subject.rank(5) if each.arm == "b"), metric="complaint")
    clock.advance("2h")
    assert "b" not in subject.rank_names(4)
    experiment.rebuild()
    assert [arm.name for arm in open_experiment(sqlite_path).status().arms if arm.stopped] == ["b"]
    experiment.resume_arm("b")
    clock.advance("2h")
    assert "b" in subject.rank_names(5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slot_count": 6}, "cannot rank 6 .*only 5"),
        ({"slot_count": 0}, "slot_count"),
        ({"slot_count": 101}, "slot_count"),
        ({"eligible": ["a", "z"]}, "'z'"),
    ],
)
def test_an_invalid_ranking_logs_nothing(create_subject, arguments, message):
    subject = create_subject()
    with pytest.raises(kuji.KujiError, match=message):
        subject.rank(**arguments)
    assert subject.experiment.status().decisions == 0
    assert "slot" not in subject.experiment.log().columns


def test_rankings_are_refused_after_finish_and_beside_a_field_named_slot(create_experiment, sqlite_path):
    finished = create_experiment(sqlite_path, NAMES)
    finished.finish("a")
    with pytest.raises(kuji.ConflictError, match="finished on 'a'"):
        finished.rank(2)
    with pytest.raises(kuji.KujiError, match="the column 'slot'"):
        create_experiment(sqlite_path, name="other", context={"slot": str}).rank(2, {"slot": "top"})


def test_a_report_on_a_long_log_covers_its_latest_rankings(create_subject, clock, monkeypatch):
    subject = create_subject()
    for _ in range(5):
        subject.rank()
    assert subject.experiment.report().obstacle == "empty"
    clock.advance("2h")
    assert subject.experiment.report().arms["count"].sum() == 15
    monkeypatch.setattr(reports, "MAX_REPORT_DECISIONS", 7)
    report = subject.experiment.report()
    assert report.arms["count"].sum() == 6
    assert "the latest 6 of 15" in report.reading


def test_the_shares_of_alpha_add_up_to_at_most_one_over_all_report_ranges():
    shares = {}
    for max_count in (200_000, 150_000, 90_000, 10_000, 999):
        for count in range(0, 300 * max_count, max_count // 5):
            report_range = reports.select_report_range(count, max_count)
            assert min(count, max_count / 2) <= count - report_range.start <= max_count
            shares[report_range.start] = max(shares.get(report_range.start, 0), report_range.alpha_share)
    assert 0.95 < sum(shares.values()) <= 1


def test_a_later_report_range_needs_more_evidence(sqlite_path, clock, create_experiment, monkeypatch):
    experiment = create_experiment(sqlite_path, None, policy="random")
    monkeypatch.setattr(reports, "MAX_REPORT_DECISIONS", 127)
    experiment.choose_many(320, candidates=["a", "b"])
    ids = experiment.choose_many(120, candidates=["a", "b"]).filter(arm="a")["id"]
    clock.advance("2h")
    experiment.reward_many({"decision_id": ids[:15]})
    report = experiment.report()
    assert (report.winner, report.alpha, report.arms["count"].sum()) == (None, 0.05, 120)
    assert kuji.report(experiment.log()[320:]).winner == "a"
    experiment.reward_many({"decision_id": ids})
    assert experiment.report().winner == "a"
    report = experiment.report(alpha=1e-9)  # its share is below the smallest alpha that can be tested
    assert (report.winner, set(report.arms["status"])) == (None, {"running"})


def test_a_few_rankings_leave_the_report_on_the_whole_log(
    db, clock, create_experiment, open_experiment, get_totals, monkeypatch
):
    monkeypatch.setattr(reports, "MAX_REPORT_DECISIONS", 7)
    experiment = create_experiment(db, NAMES, policy="random", metrics=["open"])
    experiment.reward_many(experiment.choose_many(100)[:30].select("id"))
    ranking = experiment.rank(4)
    clock.advance("2h")
    experiment.report()
    for decision in ranking:
        experiment.reward(decision, at=clock.datetime - dt.timedelta(hours=2))
    experiment.cancel(ranking[3])
    totals = experiment.log().filter(slot=1).group_by("arm").agg(pl.len(), pl.sum("reward"))
    expected = {arm: (count, reward) for arm, count, reward in totals.rows()}
    assert get_totals(experiment.report(final=True)) == expected
    experiment.rebuild()
    report = open_experiment(db).report()
    assert get_totals(report) == expected
    assert report.metrics["open"].arms["count"].sum() == 101
    assert "first draw only, which leaves out 2 of" in report.reading


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["thompson", "auto"])
def test_visibilities_and_first_slot_rates_are_learned(create_subject, clock, reward_decisions, policy):
    subject, rng = create_subject(policy=f"{policy}:floor=0.3"), np.random.default_rng(0)
    rates, visibilities = dict(zip(NAMES, [0.8, 0.6, 0.5, 0.3, 0.2], strict=True)), [1, 0.5, 0.25]
    for _ in range(40):
        slots = [pair for _ in range(25) for pair in zip(subject.rank(), visibilities, strict=True)]
        clicked = [each.id for each, visibility in slots if rng.random() < rates[each.arm] * visibility]
        reward_decisions(subject.experiment, clicked)
        clock.advance("40m")
    clock.advance("2h")
    assert subject.experiment.slot_visibilities == pytest.approx(visibilities, abs=0.13)
    means = subject.experiment.estimates(**subject.arguments)["mean"].to_list()
    assert means[:3] == pytest.approx([0.8, 0.6, 0.5], abs=0.12)
    assert subject.experiment.report().leader == "a"
    subject.experiment.rebuild()
    assert subject.experiment.estimates(**subject.arguments)["mean"].to_list() == pytest.approx(
        means, abs=0.02
    )
