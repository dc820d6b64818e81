"""What a table's rows and columns mean, as every analysis and a bandit's history read them."""

import json
import unicodedata

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kuji
from kuji import KujiError
from kuji.experiments.ingest.history import read_history
from kuji.experiments.settings import Settings
from kuji.spec import Spec
from kuji.tables import long_logs, read_counts

DAYS = [f"2030-01-{day:02}" for day in range(1, 11)]


def list_sums(table, **options):
    return kuji.report(table, **options).arms.select("arm", "count", "reward").rows()


def build_daily_totals(counts):
    rng = np.random.default_rng(0)
    rows = [(day, arm, count) for day, count in zip(DAYS, counts, strict=True) for arm in "ab"]
    frame = pl.DataFrame(rows, ["date", "arm", "visitors"], orient="row")
    return frame.with_columns(conversions=rng.binomial(frame["visitors"], 0.05))


def build_export(row_count=3_000):
    """Return a log with the columns of an experiment's export. Arm c is as good as b."""
    rng = np.random.default_rng(0)
    arms = rng.choice(list("abc"), row_count)
    return pl.select(
        id=pl.int_range(row_count).cast(pl.String),
        time=pl.lit("2030-01-01T10:00:00.000000Z"),
        unit=pl.int_range(row_count) % 50,
        arm=pl.Series(arms),
        probability=1 / 3,
        reward=pl.Series(rng.random(row_count) < np.where(arms == "a", 0.1, 0.25)).cast(pl.Int64),
        probabilities=pl.lit(json.dumps(dict.fromkeys("abc", 1 / 3))),
        decision_status=pl.lit("closed"),
    )


# Totals


@pytest.mark.parametrize("run_analysis", [kuji.report, kuji.split])
@pytest.mark.parametrize(
    "columns",
    [
        {"revenue": [900, 700]},
        {"Unique Clicks": [300, 240]},
        {"conversions": [1, 0]},
        {"subject": list("xyxy"), "day": [1, 1, 2, 2], "Mailed": [30, 8, 30, 8], "revenue": [9, 7, 8, 8]},
    ],
    ids=str,
)
def test_totals_are_never_read_as_single_outcomes(run_analysis, columns):
    with pytest.raises(KujiError, match=r"look like totals.*such as 'Mailed', with --count"):
        run_analysis({"subject": ["x", "y"], "Mailed": [30_000, 8_000]} | columns)


def test_rows_that_look_like_totals_can_be_declared_single_outcomes():
    table = {"day": [1, 1, 2, 2], "arm": list("abab"), "revenue": [9, 7, 8, 8]}
    assert list_sums(table, count=False) == [("a", 2, 17), ("b", 2, 15)]


def test_a_count_of_visits_in_a_log_describes_the_person():
    log = {"variant": list("aaabbb"), "visits": [3, 1, 9, 2, 2, 7]}
    assert list_sums(log | {"converted": [1, 0, 0, 1, 1, 0]}) == [("a", 3, 1), ("b", 3, 2)]
    with pytest.raises(KujiError, match=r"'visits' may not count.*--no-count"):
        kuji.report(log | {"reward": [1, 0, 0, 1, 1, 0]})


def test_a_count_of_each_outcome_is_a_frequency():
    table = {"variant": list("aabb"), "converted": [0, 1, 0, 1], "users": [950, 50, 930, 70]}
    assert list_sums(table) == [("a", 1_000, 50), ("b", 1_000, 70)]


def test_blank_amounts_are_zero_and_blank_clicks_among_zeros_are_refused():
    assert list_sums({"arm": list("aabb"), "revenue": [None, 20.5, 0, None]}) == [("a", 2, 20.5), ("b", 2, 0)]
    assert list_sums({"arm": list("aabb"), "clicked": [None, 1, None, None]}) == [("a", 2, 1), ("b", 2, 0)]
    with pytest.raises(KujiError, match=r"row 1, column 'clicked'.*could be 0 or unknown"):
        kuji.report({"arm": list("aabb"), "clicked": [None, 1, 0, 0]})


def test_small_rows_with_repeat_clicks_are_capped_and_swapped_columns_are_refused():
    table = {
        "day": [1, 1, 2, 2],
        "ad": list("abab"),
        "views": [4_000, 4_000, 1, 0],
        "clicks": [90, 150, 3, 1],
    }
    result = kuji.report(table)
    assert result.arms["reward"].to_list() == [91, 150]
    assert "capped 'clicks' at 'views' in 2 rows" in result.reading
    with pytest.raises(KujiError, match="is more than the row's 'clicks'"):
        kuji.report(table, reward="views", count="clicks")


# Running totals


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%b %d, %Y"])
def test_running_totals_are_asked_about_and_then_give_the_daily_result(date_format):
    daily = build_daily_totals([500] * 10).with_columns(pl.col("date").str.to_date().dt.strftime(date_format))
    running = daily.with_columns(pl.col("visitors", "conversions").cum_sum().over("arm"))
    for table in running, running.reverse(), running.drop("date"), running.tail(12):
        with pytest.raises(KujiError, match=r"running totals: give --cumulative.*--no-cumulative"):
            kuji.report(table)
        assert sorted(list_sums(table, cumulative=True)) == list_sums(daily)
    assert_frame_equal(kuji.report(running, cumulative=True).periods, kuji.report(daily).periods)
    assert read_counts(running, cumulative=False)["count"].to_list() == [27_500] * 2
    named = running.rename({"visitors": "Cumulative visitors", "conversions": "Cumulative conversions"})
    assert list_sums(named) == list_sums(daily)


def test_traffic_that_ramps_up_is_no_running_total():
    ramp = build_daily_totals(range(500, 5_500, 500))
    assert [count for _, count, _ in list_sums(ramp)] == [27_500] * 2
    with pytest.raises(KujiError, match=r"row 3, column 'visitors'.*less than before"):
        kuji.report(build_daily_totals(range(5_000, 0, -500)), cumulative=True)


def test_a_running_total_keeps_its_last_figures_despite_corrections():
    table = {"day": [1, 2, 3, 4], "arm": ["a"] * 4, "users": [100, 200, 300, 300], "orders": [9, 8, 20, 23]}
    assert list_sums(table, cumulative=True) == [("a", 300, 23)]


# Units


@pytest.fixture
def visits():
    users = [(f"{arm}{index}", arm, int(index < 4)) for arm in "ab" for index in range(40)]
    repeats = [("a39", "a", 0), ("b0", "b", 1)] * 30 + [("both", "a", 0), ("both", "b", 1)]
    return pl.DataFrame(users + repeats, ["user_id", "variant", "converted"], orient="row")


def test_a_unit_counts_once_and_units_in_several_arms_are_reported(visits):
    expected = [("a", 40, 4), ("b", 40, 4)]
    assert list_sums(visits) == read_counts(visits).rows() == expected
    assert list_sums(visits.rename({"user_id": "card"}), unit="card") == expected
    assert "1 unit in several arms left out" in kuji.report(visits).reading
    assert list_sums(visits, unit=False) == [("a", 71, 4), ("b", 71, 35)]
    estimates = kuji.evaluate(visits.with_columns(probability=0.5), {"b": 1}, estimators="snips")
    assert estimates["value"].item() == pytest.approx(0.1)


def test_a_units_amounts_are_summed_in_the_period_of_its_first_row():
    rows = {
        "date": DAYS[2::-1],
        "email": ["x@y.z", "w@y.z", "X@y.z "],
        "arm": list("aaa"),
        "revenue": [5, 0, 7],
    }
    assert kuji.report(rows).periods.select("period", "reward").rows() == [(DAYS[0], 12), (DAYS[1], 0)]


def test_rows_that_were_each_randomized_all_count():
    log = build_export()
    for table in log, log.select("arm", "reward", user_id="unit"):
        assert kuji.report(table).arms["count"].sum() == len(log)


# Arms


def test_a_column_for_each_arm():
    outcomes = {"row": [1, 2, 3, 4], "Ad 1": [0, 1, 0, 0], "Ad 2": [1, 1, 0, None]}
    assert list_sums(outcomes) == [("Ad 1", 4, 1), ("Ad 2", 3, 2)]
    assert kuji.Scenario.from_counts(outcomes).rates["rate"].to_list() == [1 / 4, 2 / 3]
    by_metric = {"Metric": ["Visitors", "Conversions"], "old": [900, 40], "new": [800, 50]}
    by_name = {"old visitors": [900], "old conversions": [40], "new visitors": [800], "new conversions": [50]}
    assert list_sums(by_metric) == list_sums(by_name) == [("old", 900, 40), ("new", 800, 50)]
    amounts = {"control": [3.5, 0], "treatment": [9, 1]}
    assert list_sums(amounts, amounts=True) == [("control", 2, 3.5), ("treatment", 2, 10)]
    for table, option in (amounts, "--amounts"), ({"treated": [0, 1], "bought": [1, 1]}, "--arm"):
        with pytest.raises(KujiError, match=option):
            kuji.report(table)


@pytest.mark.parametrize(("column", "names"), [("test group", ["ad", "psa"]), ("side", ["Control", "Test"])])
def test_the_arm_is_found_by_a_weaker_name_or_by_its_values(column, names):
    log = {column: names * 2, "country": ["de", "de", "fr", "fr"], "converted": [0, 1, 1, 1]}
    assert list_sums(log) == [(names[0], 2, 1), (names[1], 2, 2)]


def test_unused_columns_of_any_type_are_ignored():
    others = {"wait": pl.duration(days=pl.int_range(4)), "blob": pl.lit(b"\xff"), "tags": pl.lit([1])}
    table = pl.DataFrame({"group": list("abab"), "views": 9, "clicks": [1, 2, 3, 4]}).with_columns(**others)
    assert list_sums(table) == [("a", 18, 4), ("b", 18, 6)]


def test_names_that_look_the_same_are_the_same():
    name, decomposed = "Café crème", unicodedata.normalize("NFD", "Café crème")
    arms = [name.replace(" ", "\u00a0"), decomposed, f"\u200b{name}", name, "Thé"]
    log = {unicodedata.normalize("NFD", "Créa"): arms, "reward": [1, 0, 0, 1, 1], "probability": [0.5] * 5}
    result = kuji.report(log, arm="Créa", control=decomposed)
    assert (result.control, result.arms["count"].to_list()) == (name, [4, 1])
    assert kuji.evaluate(log, {decomposed: 1}, arm="Créa", estimators="ips")["reason"].item() == (
        kuji.evaluate(log, {name: 1}, arm="Créa", estimators="ips")["reason"].item()
    )
    bandit = kuji.Bandit([name, "Thé"], policy="thompson")
    bandit.learn_many(log, arm="Créa")
    assert bandit.estimates()["count"].to_list() == [4, 1]


# Context


def test_a_column_that_follows_the_outcome_is_no_segment():
    rows = [
        (day, ad, gender, 100, clicks, "Link clicks" if clicks else None)
        for day in DAYS
        for ad, gender, clicks in [("x", "f", 0), ("y", "f", 4), ("x", "m", int(day[-1]) % 2), ("y", "m", 4)]
    ]
    table = pl.DataFrame(rows, ["day", "ad", "gender", "views", "clicks", "Goal"], orient="row")
    result = kuji.report(table)
    assert (result.winner, list(result.audiences)) == ("y", ["gender=f", "gender=m"])


@pytest.mark.parametrize("name", ["purchased", "flag"])
def test_a_column_that_follows_the_outcome_is_no_context_of_a_log(name):
    export = build_export()
    follows_reward = (pl.col("reward") * (pl.int_range(pl.len()) % 2)).cast(pl.Boolean).cast(pl.String)
    joined = export.with_columns(follows_reward.alias(name))
    for table in joined, joined.drop("time", "decision_status"):
        assert_frame_equal(kuji.report(table).arms, kuji.report(export).arms)
        assert name not in kuji.split(table, "thompson").columns
        with pytest.raises(KujiError, match=f"'{name}' follows the outcome"):
            kuji.report(table, context=name)


# Periods


@pytest.mark.parametrize(
    ("timezone", "day"), [(None, "2030-02-01"), ("America/New_York", "2030-01-31"), ("-06:00", "2030-01-31")]
)
def test_one_instant_in_two_zones_is_one_period(timezone, day):
    times = ["2030-01-31T23:30:00-05:00", "2030-02-01T04:30:00Z"]
    for repeats in 1, 3:
        table = {"date": times * repeats, "arm": ["a", "b"] * repeats, "count": [9] * 2 * repeats}
        result = kuji.report(table | {"reward": [2, 3] * repeats}, timezone=timezone)
        assert [period[:10] for period in result.periods["period"].unique()] == [day]


def test_the_time_zone_sets_the_days_of_a_long_log(tmp_path, monkeypatch):
    monkeypatch.setattr(long_logs, "_BLOCK_BYTES", 2**16)
    build_export().write_csv(path := tmp_path / "log.csv")
    assert set(kuji.report(path, timezone="Pacific/Kiritimati").periods["period"]) == {"2030-01-02"}
    assert kuji.report(path, where="unit=7").arms["count"].sum() == 60


# Retired arms


def test_an_export_states_which_arms_are_retired(tmp_path, monkeypatch):
    monkeypatch.setattr(long_logs, "_BLOCK_BYTES", 2**16)
    assert kuji.report(build_export()).winner is None
    export = build_export().with_columns(live_arms=pl.lit('["a", "b"]'))
    export.write_csv(path := tmp_path / "log.csv")
    for table in export, path:
        result = kuji.report(table)
        assert (result.winner, result.retired) == ("b", ["c"])
    with_new_arm = export.with_columns(live_arms=pl.lit('["a", "b", "d"]'))
    assert kuji.report(with_new_arm).winner is None
    shares = dict(kuji.split(with_new_arm, "thompson").select("arm", "share").rows())
    assert shares["c"] == 0 < shares["d"]


# History


def read_history_totals(table, **options):
    settings = Settings.create(Spec.create(["a", "b"], reward="amount", policy="auto"), "1d", False, None)
    rows, reading = read_history(table, settings, options, {})
    return [row.total for row in rows], reading


def test_a_history_of_amounts_learns_the_amounts():
    history = {"arm": list("aab"), "conversion": [1, 0, 1]}
    totals, reading = read_history_totals(history | {"spend": [30, 0, 12.5]})
    assert (totals, reading) == ([30, 0, 12.5], "Read 3 rows as outcomes: arm 'arm', reward 'spend'.")
    with pytest.raises(KujiError, match=r"'conversion' and 'takings' could each be.*--history-reward"):
        read_history_totals(history | {"takings": [30, 0, 12.5]})
    assert read_history_totals(history | {"takings": [30, 0, 12.5]}, reward="takings")[0] == [30, 0, 12.5]


@pytest.mark.parametrize("ids", [["u-1", "u-2", "u-3"], [1, 2, 3]])
def test_a_history_may_have_its_own_ids(ids):
    bandit = kuji.Bandit(["a", "b"], policy="thompson")
    bandit.learn_many({"id": ids, "arm": list("aab"), "reward": [1, 0, 1]})
    assert bandit.estimates()["count"].to_list() == [2, 1]


def test_a_bandit_takes_column_names_and_read_options():
    bandit = kuji.Bandit(["a", "b"], context=1, policy="linucb")
    table = {"shop": list("xyx"), "page": list("aab"), "hits": [1, 2, 3], "seen": [5, 6, 7]}
    table["context"] = np.ones((3, 1))
    bandit.learn_many(table, arm="page", reward="hits", count="seen", where={"shop": "x"})
    assert bandit.estimates([1.0])["count"].to_list() == [5, 7]
    assert len(bandit.choose_many(table, where="shop=y")) == 1
    with pytest.raises(KujiError, match="'where' is for tables"):
        bandit.choose_many(3, [1.0], where="shop=y")
