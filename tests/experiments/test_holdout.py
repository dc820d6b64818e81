import json

import polars as pl
import pytest

import kuji

HISTORY = {"arm": ["a", "b"], "count": [1000, 1000], "reward": [10, 500]}


def test_probabilities_are_those_of_the_mixture_and_then_of_the_units_group(db, clock, create_experiment):
    holdout = {"arm": "a", "share": 0.25}
    experiment = create_experiment(db, holdout=holdout, history=HISTORY, sticky=False)
    assert experiment.shares() == pytest.approx({"a": 0.25, "b": 0.75})
    units = {"unit": list(range(400))}
    first = experiment.choose_many(units)
    assert (first["arm"] == "a").mean() == pytest.approx(0.25, abs=0.07)
    assert first["probability"].to_list() == pytest.approx(
        [{"a": 0.25, "b": 0.75}[arm] for arm in first["arm"]]
    )
    experiment.choose_many(units, eligible=["b"])  # outside the comparison
    experiment.update_settings(holdout={"share": 0.6})
    second = experiment.choose_many(units)
    assert second["arm"].equals(first["arm"])
    assert second["probability"].to_list() == pytest.approx([1] * 400)
    flags = (first["arm"] == "a").to_list()
    assert experiment.log()["holdout"].to_list() == [*flags, *[None] * 400, *flags]
    experiment.update_settings(holdout=None)
    assert set(experiment.choose_many(units)["arm"]) == {"b"}


@pytest.mark.parametrize("arm", [None, "a"])
def test_caps_hold_exactly(sqlite_path, create_experiment, arm):
    caps = {"a": 30, "b": 50}
    experiment = create_experiment(
        sqlite_path, ["a", "b", "c"], caps=caps, holdout={"arm": arm, "share": 0.4}
    )
    decisions = pl.concat([experiment.choose_many(count) for count in (1, 20, 379)])
    assert dict(decisions["arm"].value_counts().rows()) == caps | {"c": 320}
    for chosen, probability, text in experiment.log()["arm", "probability", "probabilities"].rows():
        distribution = json.loads(text)
        assert distribution[chosen] == probability
        assert sum(distribution.values()) == pytest.approx(1)
    with experiment.store.lock_replica() as replica:
        assert replica.runtime.remaining_capacities[:2].tolist() == [0, 0]


def test_the_lift_is_that_of_the_log_weighted_for_a_change_of_share(
    sqlite_path, clock, create_experiment, open_experiment
):
    experiment = create_experiment(
        sqlite_path,
        holdout={"arm": "a", "share": 0.2},
        history=HISTORY,
        metrics={"revenue": {"type": "amount"}},
    )
    assert experiment.report().holdout.lift is None
    for share, step in [(0.2, 2), (0.5, 4)]:
        experiment.update_settings(holdout={"share": share})
        decisions = experiment.choose_many(1000)
        ids = pl.concat(
            [decisions.filter(arm="b")["id"][::step], decisions.filter(arm="a")["id"][:: 2 * step]]
        )
        experiment.reward_many({"decision_id": ids})
        experiment.reward_many({"decision_id": ids}, value=20, metric="revenue")
    clock.advance("2h")
    experiment.report()
    log = experiment.log().with_columns(weight=pl.Series([4] * 1000 + [1] * 1000))
    treated, held_out = log.filter(~pl.col("holdout")), log.filter("holdout")
    baseline = held_out["reward"].dot(held_out["weight"]) / held_out["weight"].sum()
    report = open_experiment(sqlite_path).report()
    lift = report.holdout
    assert lift.count == len(held_out)
    assert lift.lift == pytest.approx(treated["reward"].mean() / baseline - 1)
    assert lift.gain == pytest.approx(treated["reward"].sum() - baseline * len(treated))
    assert 0 < lift.low < 1 < lift.high
    assert 0 < lift.gain_low < lift.gain < lift.gain_high
    assert report.metrics["revenue"].holdout.gain == pytest.approx(20 * lift.gain)
    assert not report.mismatches


def test_the_holdouts_arm_can_neither_change_nor_retire(sqlite_path, create_experiment):
    experiment = create_experiment(sqlite_path, holdout={"arm": "a", "share": 0.1})
    experiment.choose()
    with pytest.raises(kuji.ConflictError, match="two baselines"):
        experiment.update_settings(holdout={"arm": "b"})
    with pytest.raises(kuji.ConflictError, match="cannot be retired"):
        experiment.retire_arm("a")
    experiment.finish("b")
    assert set(experiment.choose_many(100)["arm"]) == {"b"}
