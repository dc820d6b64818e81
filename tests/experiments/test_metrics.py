import random

import pytest

import kuji
from kuji.experiments.commands.group_commit import execute_command
from kuji.experiments.commands.messages import FeedbackEvent

METRICS = {"revenue": {"type": "amount"}, "unsubscribe": {"minimize": True}}
UNITS = [f"u{index}" for index in range(16)]


def apply_random_operation(rng, experiment, twin, clock):
    """Apply one operation to the metric `revenue` of `experiment`, and to the objective of `twin`."""
    units = rng.sample(UNITS, 3)
    orders = {"unit": units, "amount": [rng.choice([0, 5, -2])] * 3, "order": [rng.choice("xyz")] * 3}
    value, event = rng.choice([0, 3, 7]), rng.choice("pq")
    operation = rng.choice(
        [
            lambda target, metric: target.reward(unit=units[0], value=value, event=event, metric=metric),
            lambda target, metric: target.reward(unit=units[1], value=value, event=event, metric=metric),
            lambda target, metric: target.reward_many(orders, event="order", metric=metric),
            lambda target, _: target.cancel_many({"unit": units[:2]}),
            lambda target, _: target.cancel(unit=units[0]),
            lambda target, _: target.assign({"unit": units})["arm"].to_list(),
            lambda target, _: target.list_imports()["undone"].all() or target.undo_import().id,
        ]
    )
    assert operation(experiment, "revenue") == operation(twin, None)
    clock.advance("7m")


@pytest.mark.slow
@pytest.mark.usefixtures("small_batches")
def test_a_metric_follows_the_rules_of_the_objective(
    db, clock, create_experiment, open_experiment, get_totals
):
    experiment = create_experiment(db, policy="random", metrics=METRICS)
    twin = create_experiment(db, name="twin", policy="random", reward="amount")
    rng = random.Random(3)
    for target in (experiment, twin):
        target.assign({"unit": UNITS})
    for _ in range(24):
        apply_random_operation(rng, experiment, twin, clock)
    experiment.report()
    clock.advance("20m")
    with experiment.store.lock_aggregates(is_deciding=True):  # it leaves the metrics behind
        pass
    assert experiment.reward(unit="u1", value=9, event="last", metric="revenue") == twin.reward(
        unit="u1", value=9, event="last"
    )
    assert get_totals(open_experiment(db).report().metrics["revenue"]) == get_totals(twin.report())
    assert experiment.erase(UNITS[2:6]) == twin.erase(UNITS[2:6])
    clock.advance("2h")
    actual = experiment.log()["revenue", "revenue_late", "revenue_so_far"].rows()
    assert actual == twin.log()["reward", "late_reward", "reward_so_far"].rows()
    assert any(value for value, _, _ in actual)
    assert any(late_value for _, late_value, _ in actual)
    assert experiment.status().get_tallies() == twin.status().get_tallies()
    report = open_experiment(db).report()
    assert get_totals(report.metrics["revenue"]) == get_totals(twin.report())
    adjusted = report.metrics["revenue"].arms["adjusted"].to_list()
    assert adjusted == pytest.approx(twin.report().arms["adjusted"].to_list())
    assert report.arms["reward"].sum() == report.metrics["unsubscribe"].arms["reward"].sum() == 0


def test_an_undone_cancellation_restores_every_metric_and_erasure_leaves_no_value(
    sqlite_path, clock, create_experiment, execute_sql
):
    experiment = create_experiment(sqlite_path, metrics=METRICS)
    experiment.choose(unit="u")
    events = [
        FeedbackEvent(None, "u", value, metric=metric)
        for value, metric in [(1, "unsubscribe"), (1, None), (42, "revenue"), (1, "unsubscribe")]
    ]
    assert execute_command(experiment.store, events) == ["counted", "counted", "counted", "duplicate"]
    experiment.cancel_many({"unit": ["u"]})
    assert experiment.reward(unit="u", value=8, event="second", metric="revenue") == "unknown"
    experiment.undo_import()
    assert experiment.log()["reward_so_far", "revenue_so_far", "unsubscribe_so_far"].rows() == [(1, 50, 1)]
    experiment.erase("u")
    assert execute_sql(experiment, "SELECT * FROM kuji_metric_values") == []
    query = "SELECT max(value), max(old_reward), max(new_reward) FROM kuji_changes"
    assert execute_sql(experiment, query) == [(None, 0, 0)]


@pytest.mark.parametrize(
    ("columns", "metric", "expected"),
    [
        ({}, "unsubscribe", [1, 1]),
        ({"clicked": [1, 1], "Unsubscribed": ["no", "yes"]}, "unsubscribe", [0, 1]),
        ({"unsubscribed_at": [None, "2030-01-07T09:10:00Z"]}, "unsubscribe", [0, 1]),
        ({"clicked": [1, 0]}, "unsubscribe", "name the column of metric 'unsubscribe'"),
        ({"event": ["click", "unsubscribe"]}, "unsubscribe", "--where event=unsubscribe"),
        ({"event": ["unsubscribe", "unsubscribe"]}, "unsubscribe", [1, 1]),
        ({"unsubscribed_at": ["2030-01-07T09:10:00Z"] * 2}, None, "suggests the metric 'unsubscribe'"),
        ({"clicked": [1, 1], "revenue": [None, 12.5]}, "revenue", [0, 12.5]),
        ({}, "revenue", "name the column of metric 'revenue'"),
        ({}, "unsubscibe", "did you mean 'unsubscribe'"),
    ],
)
def test_an_import_finds_its_metric_or_refuses(
    sqlite_path, clock, create_experiment, columns, metric, expected
):
    experiment = create_experiment(sqlite_path, metrics=METRICS)
    experiment.assign({"unit": UNITS})
    table = {"unit": UNITS[:2]} | columns
    if isinstance(expected, str):
        with pytest.raises(kuji.KujiError, match=expected):
            experiment.reward_many(table, metric=metric)
        assert experiment.list_imports().is_empty()
    else:
        experiment.reward_many(table, metric=metric)
        assert experiment.log()[f"{metric}_so_far"][:2].to_list() == expected
        assert experiment.list_imports()["metric"].to_list() == [metric]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": {"x": {"guardrial": 0.1}}}, "did you mean 'guardrail'"),
        ({"metrics": {"x": {"guardrail": 1.5}}}, "guardrail of metric 'x' is 1.5"),
        ({"metrics": {"x": {"type": "count"}}}, "unknown type 'count'"),
        ({"metrics": ["reward"]}, "would repeat the log's column 'reward'"),
        ({"metrics": ["x", "x_late"]}, "would repeat the log's column 'x_late'"),
        ({"metrics": ["^.*$"]}, "a metric's name"),
        ({"metrics": [f"m{index}" for index in range(21)]}, "the limit is 20"),
        ({"holdout": {"arm": "z", "share": 0.1}}, "unknown holdout arm 'z'"),
        ({"holdout": {"arm": "a"}}, "holdout needs a share"),
        ({"holdout": 1}, "holdout share is 1"),
        ({"holdout": 0}, "at least 0.001"),
        ({"holdout": 0.1, "arms": range(301)}, "at most 300 arms"),
        ({"holdout": {"arm": "a", "share": 0.1}, "policy": "ab-test:explore=9"}, "cannot have an arm"),
    ],
)
def test_invalid_settings_store_nothing(tmp_path, create_experiment, settings, message):
    with pytest.raises(kuji.KujiError, match=message):
        create_experiment(tmp_path / "kuji.db", **settings)
    assert not (tmp_path / "kuji.db").exists()


def test_minimize_reaches_the_model_the_report_and_the_export(
    sqlite_path, clock, create_experiment, open_experiment
):
    experiment = create_experiment(sqlite_path, minimize=True, metrics=["signup"], holdout=0.1)
    decisions = experiment.choose_many(400)
    bounces, signups = decisions.filter(arm="a")[:100], decisions.filter(arm="a")[:60]
    experiment.reward_many({"decision_id": bounces["id"]})
    experiment.reward_many({"decision_id": signups["id"]}, metric="signup")
    clock.advance("2h")
    experiment.reward(decisions.filter(arm="b")["id"][0], metric="signup")  # late
    experiment.rebuild()
    reopened = open_experiment(sqlite_path)
    assert reopened.shares()["b"] == pytest.approx(0.95, abs=1e-3)
    assert reopened.estimates()["mean"][0] == pytest.approx(101 / (len(decisions.filter(arm="a")) + 2))
    report, log = reopened.report(), reopened.log()
    assert (report.winner, report.metrics["signup"].winner) == ("b", "a")
    from_log, metric_from_log = kuji.report(log), kuji.report(log, reward="signup")
    assert (from_log.winner, metric_from_log.winner, from_log.audiences) == ("b", "a", {})
    assert metric_from_log.arms["reward"].sum() == 60
