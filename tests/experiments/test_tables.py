"""Tables in and out: recipients, rewards, cancellations and the exported log."""

import datetime as dt
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kuji
from kuji.errors import KujiError, StorageError
from kuji.experiments import export, times
from kuji.tables import read_table
from kuji.tables.timestamps import read_timestamps
from kuji.tables.write import FORMATS, write_table


@pytest.fixture
def create_with_recipients(create_experiment, sqlite_path, clock):
    def create_and_assign(**settings):
        experiment = create_experiment(sqlite_path, **settings)
        experiment.assign({"email": ["ann", "bo", "cy"]})
        return experiment

    return create_and_assign


@pytest.fixture
def write_csv(tmp_path):
    def write_table_text(text):
        (path := tmp_path / "table.csv").write_text(text.replace("|", "\n") + "\n", "utf-8")
        return path

    return write_table_text


def list_rewards(experiment):
    return experiment.log()["reward_so_far"].to_list()


def test_the_log_has_each_decisions_outcome_and_status(create_experiment, db, clock):
    experiment = create_experiment(db, reward="amount", context={"device": str})
    assert experiment.log().is_empty()
    ids = experiment.assign({"unit": list("vwxyz"), "device": ["phone", None] * 2 + ["tv"]})["decision_id"]
    experiment.reward(ids[0], 2.0)
    experiment.cancel(ids[1])
    experiment.erase("z")
    clock.advance("2h")
    experiment.reward(ids[0], 3.0, event="second")
    experiment.finish("b")
    experiment.reward(experiment.choose({"device": "tv"}), 4.0)
    log = experiment.log()
    assert log["id"][:4].equals(ids[:4])
    assert log.select(
        "unit", "device", "reward", "late", "late_reward", "reward_so_far", "decision_status"
    ).rows() == [
        ("v", "phone", 5, True, 3, 5, "closed"),
        ("w", None, None, False, None, None, "cancelled"),
        ("x", "phone", 0, False, 0, 0, "closed"),
        ("y", None, 0, False, 0, 0, "closed"),
        (None, "tv", None, False, None, 4, "finished"),
    ]
    assert log.select("eligible", "probabilities").gather_every(4).rows() == [
        ('["a","b"]', '{"a":0.5,"b":0.5}'),
        ('["b"]', '{"b":1}'),
    ]
    assert log["time"][-1] == times.to_datetime(clock.now)


def test_each_row_keeps_its_own_context(create_experiment, sqlite_path):
    contexts = pl.DataFrame({"index": ["a", None, "a", "b", None], "age": [1.0, 2.0, None, 1.0, 2.0]})
    experiment = create_experiment(sqlite_path, context={"index": str, "age": float}, policy="linucb")
    assert experiment.choose_many(contexts.clear()).is_empty()
    experiment.choose_many(contexts)
    assert experiment.log().select(contexts.columns).equals(contexts)


def test_pages_reflect_the_start_of_the_export_in_any_thread(create_experiment, db, clock, monkeypatch):
    monkeypatch.setattr(export, "_MAX_PAGE_ROWS", 3)
    experiment = create_experiment(db)
    experiment.choose_many(9)
    full_log, chunks = experiment.log(), export.iter_log_csv(experiment.store)
    first_chunk = next(chunks)
    clock.advance("2h")
    experiment.choose()
    with ThreadPoolExecutor(1) as pool:
        other_chunks = pool.submit(list, chunks).result()
    streamed_log = pl.read_csv(io.BytesIO(b"".join([first_chunk, *other_chunks])))
    assert len(other_chunks) == 2
    assert streamed_log.select("id", "decision_status").equals(full_log.select("id", "decision_status"))


@pytest.mark.parametrize("reward", ["binary", "amount"])
def test_every_format_gives_the_experiments_own_report(
    create_experiment, sqlite_path, clock, tmp_path, monkeypatch, reward
):
    monkeypatch.setattr(export, "_MAX_PAGE_ROWS", 250)
    experiment = create_experiment(sqlite_path, ["=a", 'b,"'], reward=reward, context={"device": str})
    rng = np.random.default_rng(1)
    for wave in range(3):
        rows = experiment.assign({"unit": np.arange(200) + 200 * wave, "device": rng.choice(["p", "q"], 200)})
        experiment.reward_many(rows[:60].with_columns(reward=1 if reward == "binary" else rng.random(60)))
        experiment.cancel_many(rows[-5:])
        clock.advance("1d" if wave < 2 else "1m")
        experiment.reward(rows["decision_id"][100], 1)
    stored_report, value = experiment.report(), kuji.evaluate(experiment.log(), "random")["value"]
    assert stored_report.arms["count"].sum() == 390
    for suffix in FORMATS:
        path = tmp_path / f"log{suffix}"
        assert experiment.export(path) == 600
        assert_frame_equal(kuji.report(path).arms.sort("arm"), stored_report.arms.sort("arm"))
        assert kuji.evaluate(path, "random")["value"].to_list() == pytest.approx(value.to_list())


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failed_write_leaves_the_old_file(tmp_path, suffix):
    def iter_failing_pages():
        yield pl.DataFrame({"x": [1]})
        raise StorageError("the connection was lost")

    (path := tmp_path / f"log{suffix}").write_text("old")
    with pytest.raises(StorageError, match="connection was lost"):
        write_table(iter_failing_pages(), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("email|ann|cy", {"unit": "email"}),
        ("ann|cy", {}),
        ("ann|cy", {"unit": "email"}),
        ("Clicks in 2030|E-mail|ann|cy", {}),
        ("email,name,url|ann,Ann,/a|cy,Cy,/b", {"unit": "email"}),
        ("unit,status|ann,click|cy,click", {}),
        ("unit,event|ann,Email Clicked|cy,link_clicked", {}),
        ("unit,Clicked?|ann,yes|bo,no|cy,YES", {}),
        ("unit,vip,converted|ann,0,TRUE|bo,1,FALSE|cy,1,TRUE", {}),
        ("unit,clicked|ann,x|bo,|cy,Y", {}),
        ("unit,Total Clicks,revenue|ann,3,0|bo,N/A,0|cy,1,9.5", {}),
        ("unit,opened,clicked|ann,1,1|bo,1,0|cy,1,1", {"reward": "clicked"}),
        ("unit,vip|ann,0|cy,1", {"value": 1}),
        ("unit,clicked_at|ann,2030-01-07|bo,|cy,2030-01-07", {"reward": "clicked_at"}),
        (
            "unit,orders,arm,probability,decision_id,clicked|ann,0,a,1,,1|bo,2,a,1,,|cy,0,a,1,,1",
            {"unit": "unit"},
        ),
    ],
)
def test_clicks_as_mailers_export_them(create_with_recipients, write_csv, text, options):
    experiment = create_with_recipients()
    assert set(experiment.reward_many(write_csv(text), **options)) == {"counted"}
    assert list_rewards(experiment) == [1, 0, 1]


def test_an_ambiguous_or_invalid_table_changes_nothing(create_with_recipients, write_csv):
    experiment = create_with_recipients()
    for text, expected_message in {
        "unit,opened,clicked|ann,1,0": "'opened' or 'clicked' could be the reward",
        "unit,hit|ann,1|bo,0": "'hit' could be the reward",
        "unit,revenue|ann,9.5": "'revenue' could be the reward",
        "unit,event|ann,click|bo,open": "--where event=click",
        "unit,event|ann,Email Clicked|bo,Email Opened": "--where 'event=Email Clicked'",
        "unit,Bounce type|ann,hard": "'Bounce type' could be the reward",
        "unit,first click|ann,2030-01-31|bo,": "could be the reward",
        "unit,clicked|ann,1|bo,5": "line 3.*not 0 or 1",
        "unit,clicks|ann,1|bo,-1": "not a count",
        "unit,clicked|ann,1|bo,maybe": "not a number",
        "unit,clicked|ann,1|bo,#REF!": "not a number",
        "unit,clicked|ann,1|,1": "needs a value",
        "unit,clicked_at|ann,soon": "is not a time",
        "email,name|ann,Ann": "--unit email",
        "zed|ann": "put a header above it",
    }.items():
        with pytest.raises(KujiError, match=expected_message):
            experiment.reward_many(write_csv(text))
    assert list_rewards(experiment) == [0, 0, 0]


def test_amounts_add_up_only_by_event(create_with_recipients, write_csv):
    experiment = create_with_recipients(reward="amount")
    orders = write_csv("unit,order,revenue|ann,1,$10|ann,2,$5.50|bo,,|cy,3,7|cy,3,7")
    with pytest.raises(KujiError, match=r"line 3.*--event"):
        experiment.reward_many(orders)
    assert experiment.reward_many(orders, event="order") == ["counted"] * 4 + ["duplicate"]
    assert set(experiment.reward_many(orders, event="order")) == {"duplicate"}
    assert list_rewards(experiment) == [15.5, 0, 7]
    with pytest.raises(KujiError, match="rewards are amounts"):
        experiment.reward_many({"unit": ["bo"]})


def test_an_amount_does_not_count_once_with_an_event_and_once_without(create_experiment, db):
    experiment = create_experiment(db, reward="amount")
    experiment.assign({"unit": ["ann", "bo"]})
    orders = pl.DataFrame({"unit": ["ann", "ann", "bo"], "order": [7, 8, 9], "revenue": [30.1, 12, 5]})
    experiment.reward_many(orders[0])
    with pytest.raises(KujiError, match=r"row 1.*without --event"):
        experiment.reward_many(orders, event="order")
    experiment.reward_many(orders[1:], event="order")
    with pytest.raises(KujiError, match="with --event"):
        experiment.reward_many(orders[2])
    assert list_rewards(experiment) == [42.1, 5]


def test_ids_are_recognized_by_their_values(create_experiment, sqlite_path):
    experiment = create_experiment(sqlite_path)
    decisions = experiment.choose_many(3)
    assert experiment.reward_many(decisions[0]) == ["counted"]
    assert experiment.reward_many(decisions[1], unit="id") == ["counted"]
    assert experiment.cancel_many(decisions[2].rename({"id": "DECISION_ID"})) == ["cancelled"]


def test_special_characters_round_trip_in_a_batch(create_experiment, db):
    experiment = create_experiment(db, reward="amount")
    units = ["\\.", "\\N", "a\tb", "a\r\nb", "NULL", "%s", '{"a",b}', "😀" * 512]
    table = {"unit": units, "reward": range(1, 9), "event": [None, *units[1:]]}
    experiment.choose_many(table)
    for expected_status in "counted", "duplicate":
        assert set(experiment.reward_many(table, event="event")) == {expected_status}
    assert experiment.cancel_many({"unit": units[3:]}) == ["cancelled"] * 5
    assert (experiment.log()["unit"].to_list(), list_rewards(experiment)) == (units, [1, 2, 3] + [None] * 5)


def test_only_a_row_with_a_time_can_be_late(create_with_recipients, clock):
    experiment, start = create_with_recipients(), times.to_datetime(clock.now)
    clock.advance("1d")
    click_times = [start + dt.timedelta(minutes=59), start + dt.timedelta(minutes=61), None]
    table = {"unit": ["ann", "bo", "cy"], "clicked": [1, 1, 1], "clicked_at": click_times}
    assert experiment.reward_many(table) == ["counted", "late", "counted"]


def test_a_full_export_is_not_cancelled_without_where(create_with_recipients, write_csv):
    experiment, table = create_with_recipients(), write_csv("unit,bounced|ann,no|bo,yes|cy,")
    with pytest.raises(KujiError, match="--where"):
        experiment.cancel_many(table)
    assert experiment.cancel_many(table, where="bounced") == ["cancelled"]
    for text in [
        "unit,bounced|ann,no|cy,no",
        "unit,bounce type|ann,hard|cy,",
        "unit,delivered|ann,yes|cy,yes",
        "unit,clicks|ann,0|cy,2",
        "unit,status|ann,Bounced|cy,Active",
    ]:
        with pytest.raises(KujiError, match="--where"):
            experiment.cancel_many(write_csv(text))
    assert experiment.cancel_many(write_csv("unit,bounce type,bounce reason|bo,hard,")) == ["duplicate"]
    assert list_rewards(experiment) == [0, None, 0]


def test_a_workbook_keeps_its_dates_and_must_keep_its_ids(create_experiment, sqlite_path, tmp_path):
    experiment, path = create_experiment(sqlite_path), tmp_path / "list.xlsx"
    pl.DataFrame({"unit": [7, 8], "joined": dt.date(2030, 1, 31)}).write_excel(path)
    assert experiment.assign(path).row(0)[:2] == ("7", "2030-01-31")
    pl.DataFrame({"unit": [1234567890123456789.0], "name": "Ann"}).write_excel(path)
    with pytest.raises(KujiError, match="lost digits"):
        experiment.assign(path)


@pytest.fixture
def tokyo_time_zone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def parse_times(*cells, name="at", plausible_range=(0, times.MAX_TIMESTAMP)):
    return [
        times.to_datetime(each)
        for each in read_timestamps(read_table({name: cells}), name, plausible_range).instants
    ]


def test_common_time_formats_are_parsed(tokyo_time_zone):
    expected = dt.datetime(2030, 1, 31, 12, 30, tzinfo=dt.UTC)
    for cell in [
        *[
            "2030-01-31T12:30:00Z",
            "2030-01-31 13:30:00.000+01:00",
            "2030-01-31 07:30 -0500",
            "2030/1/31 21:30",
        ],
        *["31/01/2030 21:30", "31.01.2030 21:30:00", "1/31/30 9:30 PM", "Jan 31, 2030 at 9:30pm"],
        *["Thu, 31 Jan 2030 12:30:00 GMT", "31-Jan-30 21:30", "2030年1月31日 21:30", "47514.895833333"],
        *[
            expected.timestamp(),
            int(expected.timestamp()) * 1_000,
            expected,
            dt.datetime(2030, 1, 31, 21, 30),
        ],
    ]:
        assert parse_times(cell) == [expected], cell
    assert parse_times("2030-01-31 12:30", name="Time (UTC)") == [expected]


def test_an_ambiguous_date_is_resolved_or_rejected(tokyo_time_zone):
    february = times.read_timestamp("2030-02-01", "at")
    assert parse_times("01/02/2030 09:00", "13/02/2030 09:00")[0].month == 2
    assert parse_times("01/02/2030 09:00", "01/13/2030 09:00")[0].month == 1
    assert parse_times("01/02/2030 09:00", plausible_range=(february, february + times.DAY))[0].month == 2
    with pytest.raises(KujiError, match="day or the month first"):
        parse_times("01/02/2030 09:00")
    for cells in ["13/02/2030", "02/13/2030"], ["2030-01-31 09:30 EST"], ["2030-01-31 25:00"], ["12"]:
        with pytest.raises(KujiError, match="is not a time"):
            parse_times(*cells)
