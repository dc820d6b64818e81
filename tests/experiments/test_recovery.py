"""Huge amounts that are taken back, damaged experiments, forks and pickles."""

import pickle

import pytest

import kuji
from kuji.errors import KujiError, NotFoundError


@pytest.mark.parametrize("removal", ["cancel", "refund", "erase"])
@pytest.mark.parametrize("policy", ["thompson", "auto"])
def test_a_huge_amount_leaves_no_trace_once_removed(
    sqlite_path, clock, create_experiment, open_experiment, policy, removal
):
    results = []
    for name, huge_amount in (("test", -9e49), ("reference", 0)):
        experiment = create_experiment(sqlite_path, name=name, reward="amount", policy=policy)
        for arm, amount in (("a", 30), ("b", 5)):
            wave = experiment.assign({"unit": [f"{arm}{number}" for number in range(40)]}, eligible=[arm])
            experiment.reward_many(wave[:20], value=amount)
        experiment.reward(unit="a0", value=huge_amount, event="mistake")
        clock.advance("2h")
        other_process = open_experiment(sqlite_path, name)
        other_process.estimates(), other_process.report()
        if removal == "refund":
            experiment.reward(unit="a0", value=-huge_amount, event="refund", at=clock.now / 1e6 - 7_000)
        else:
            getattr(experiment, removal)(**{"unit" if removal == "cancel" else "units": "a0"})
        estimates, report = other_process.estimates(), other_process.report()
        results.append([*estimates["mean"], *estimates["high"], *report.arms["reward"]])
    assert results[0] == pytest.approx(results[1], rel=1e-3)


@pytest.mark.parametrize("column", ["settings", "lineup"])
def test_a_damaged_experiment_is_listed_and_can_be_deleted(db, create_experiment, execute_sql, column):
    intact = create_experiment(db, name="intact")
    for experiment in (intact, create_experiment(db)):
        experiment.assign({"unit": ["u", "v"]}, request="wave")
        experiment.reward_many({"unit": ["u"]})
    execute_sql(intact, f"UPDATE kuji_experiments SET {column} = '{{' WHERE name = 'test'")
    assert [status.state for status in kuji.Experiment.all(db)] == ["running", "damaged"]
    kuji.Experiment.delete_by_name("test", db)
    assert [status.name for status in kuji.Experiment.all(db)] == ["intact"]
    for table in ("heads", "snapshots", "decisions", "changes", "requests", "batches", "imports"):
        assert execute_sql(intact, f"SELECT DISTINCT experiment FROM kuji_{table}") == [
            (intact.store.record.id,)
        ]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_gets_an_error_in_place_of_a_deadlock(sqlite_path, create_experiment, run_in_forks):
    experiment = create_experiment(sqlite_path)
    experiment.choose(unit="u")
    experiment.report(), experiment.log()
    calls = [
        experiment.report,
        experiment.log,
        experiment.rebuild,
        experiment.undo_import,
        lambda: experiment.erase("u"),
        lambda: experiment.reward_many({"unit": ["u"]}),
        lambda: kuji.report({"arm": ["a"], "reward": [1]}),
    ]
    for call in calls:
        with pytest.raises(KujiError, match="'spawn' or 'forkserver'"):
            run_in_forks(lambda _, call=call: call(), 1)

    def use_without_thread_pool(_):
        return experiment.reward(unit="u"), len(experiment.estimates()), len(experiment.choose_many(3))

    assert run_in_forks(use_without_thread_pool, 1) == [("counted", 2, 3)]


def test_a_pickle_reopens_the_same_experiment(db, create_experiment):
    experiment = create_experiment(db)
    data, decision = pickle.dumps(experiment), experiment.choose(unit="u")
    with pickle.loads(data) as copy:
        assert copy.choose(unit="u") == decision
    experiment.delete()
    create_experiment(db)
    with pytest.raises(NotFoundError, match="has been deleted"):
        pickle.loads(data)


def test_a_large_distribution_is_stored_once(db, clock, create_experiment, execute_sql, get_totals):
    experiment = create_experiment(db, range(100), policy="random")
    experiment.choose(unit="first")
    experiment.choose_many(200)
    experiment.erase("first")
    clock.advance("2h")
    assert execute_sql(experiment, "SELECT count(probabilities) FROM kuji_decisions") == [(1,)]
    assert experiment.log()["probabilities"].n_unique() == 1
    assert get_totals(experiment.report()) == get_totals(kuji.report(experiment.log()))
    assert experiment.report().arms["count"].sum() == 200


def test_an_export_gives_the_verdict_of_an_experiment_with_retired_arms(
    sqlite_path, clock, create_experiment, tmp_path
):
    experiment = create_experiment(sqlite_path, ["a", "b", "c"], policy="random")
    wave = experiment.assign({"unit": list(range(1_500))})
    experiment.reward_many(wave.filter(wave["arm"] != "b")[:400])
    experiment.retire_arm("c")
    clock.advance("2h")
    experiment.export(tmp_path / "log.csv")
    assert experiment.report().winner == kuji.report(tmp_path / "log.csv").winner == "a"
