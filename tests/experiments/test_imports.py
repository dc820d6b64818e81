"""What an imported table means, given the log: repetitions, recipient lists, event types and times."""

import datetime as dt
import time

import polars as pl
import pytest

from kuji.errors import KujiError

UNITS = [f"user-{number}" for number in range(100)]


@pytest.fixture
def experiment(sqlite_path, clock, create_experiment):
    """Its decisions are at 2030-01-07 09:00 UTC, and their window is 12 hours."""
    experiment = create_experiment(sqlite_path, window="12h", sticky=False)
    experiment.assign({"unit": UNITS})
    return experiment


@pytest.fixture
def set_local_zone(monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()


def count_clicks(experiment):
    return experiment.log()["reward_so_far"].sum()


def test_a_list_of_recipients_is_not_a_list_of_clicks(db, clock, create_experiment):
    experiment = create_experiment(db)
    first_wave = experiment.assign({"unit": UNITS}, size=30)
    for table in (first_wave, first_wave.select("unit")[2:], {"unit": UNITS}):
        with pytest.raises(KujiError, match=r"nearly everyone.*--value 1"):
            experiment.reward_many(table)
    second_wave, tiny_wave = (experiment.assign({"unit": UNITS}, size=size) for size in (20, 3))
    for table in (second_wave.select("unit"), tiny_wave):
        with pytest.raises(KujiError, match="--value 1"):
            experiment.reward_many(table)
    assert count_clicks(experiment) == len(experiment.list_imports()) == 0
    assert experiment.reward_many(first_wave[:15]) == ["counted"] * 15
    assert experiment.reward_many(second_wave, value=1) == ["counted"] * 20


def test_recipients_that_were_decided_one_at_a_time_are_not_clicks(sqlite_path, clock, create_experiment):
    experiment = create_experiment(sqlite_path)
    for unit in UNITS[:10]:
        experiment.choose(unit=unit)
    with pytest.raises(KujiError, match="--value 1"):
        experiment.reward_many({"unit": UNITS})


@pytest.mark.parametrize("key", ["unit", "id"])
def test_a_reward_never_precedes_its_decision(experiment, clock, key):
    ages = [dt.timedelta(days=90), dt.timedelta(days=3), dt.timedelta(minutes=6), dt.timedelta(minutes=4)]
    keys, times = experiment.log()[key][:4], [clock.datetime - age for age in ages]
    assert experiment.reward_many({key: keys, "clicked_at": times}) == ["unknown"] * 3 + ["counted"]
    assert experiment.reward(unit="user-9", at=times[2]) == "unknown"
    assert (count_clicks(experiment), experiment.status().unknown) == (1, 4)


def test_a_date_counts_for_a_decision_at_any_time_of_that_day(experiment):
    table = {"unit": UNITS[:2], "clicked_at": ["2030-01-07", "2030-01-06"]}
    assert experiment.reward_many(table, timezone="UTC") == ["counted", "unknown"]
    assert experiment.reward(unit="user-9", at=dt.date(2030, 1, 7)) == "counted"


@pytest.mark.parametrize("time_column", [None, "2030-01-07T09:01:00Z", "2030-01-07"])
def test_a_version_of_an_imported_file_changes_nothing_after_new_decisions(
    db, clock, create_experiment, time_column
):
    def import_clicks(units):
        times = {"clicked_at": [time_column] * len(units)} if time_column else {}
        return experiment.reward_many({"unit": units} | times, timezone="UTC")

    experiment = create_experiment(db)
    experiment.assign({"unit": UNITS}, eligible=["a"])
    assert import_clicks([*UNITS[:20], "newcomer"]) == ["counted"] * 20 + ["unknown"]
    experiment.retire_arm("a")
    experiment.assign({"unit": [*UNITS, "newcomer"]})
    assert import_clicks([*UNITS[:20], "newcomer"]) == ["duplicate"] * 20 + ["unknown"]
    assert import_clicks(UNITS[:20][::-1]) == ["duplicate"] * 20
    assert import_clicks(UNITS[:5]) == ["duplicate"] * 5
    assert import_clicks(UNITS[:50]) == ["duplicate"] * 20 + ["counted"] * 30
    assert dict(experiment.log().group_by("arm").agg(pl.sum("reward_so_far")).rows()) == {"a": 20, "b": 30}


@pytest.mark.parametrize(("method", "status"), [("reward_many", "counted"), ("cancel_many", "cancelled")])
def test_an_event_of_an_unknown_unit_never_goes_to_its_later_decision(
    db, clock, create_experiment, method, status
):
    create_experiment(db, name="other")
    experiment = create_experiment(db)
    import_table = getattr(experiment, method)
    experiment.assign({"unit": UNITS})
    assert import_table({"unit": ["ann", "bob", *UNITS[:8]]}) == ["unknown"] * 2 + [status] * 8
    experiment.assign({"unit": ["ann", "bob", "cem"]})
    for count in (9, 10):
        statuses = import_table({"unit": [*UNITS[:count], "bob", "cem", "ann"]})
        assert statuses[-4:] == [status, "unknown", status if count == 9 else "duplicate", "unknown"]
    assert import_table({"unit": [UNITS[0], "ann"]}) == ["duplicate", "unknown"]
    experiment.erase("bob")
    with experiment.store.begin_read() as transaction:
        imports = transaction.repository.imports
        assert [len(imports.read_unmatched_events(each)) for each in imports.read_records()] == [1] * 4
    assert import_table({"unit": ["ann", *UNITS[50:55]]}) == [status] * 6  # another export


def test_an_import_before_any_decision_does_not_block_later_clicks(sqlite_path, clock, create_experiment):
    experiment = create_experiment(sqlite_path)
    assert experiment.reward_many({"unit": UNITS}) == ["unknown"] * 100
    experiment.assign({"unit": UNITS})
    assert experiment.reward_many({"unit": UNITS[:10]}) == ["counted"] * 10


@pytest.mark.parametrize(
    ("first_row", "unit_format"),
    [("-,-", "{}"), ("(id),", "{}"), ("id,years", "u{}"), ("address,", "{}@example.com")],
)
def test_a_row_that_describes_the_columns_gets_no_decision(
    sqlite_path, create_experiment, tmp_path, first_row, unit_format
):
    experiment, path = create_experiment(sqlite_path), tmp_path / "list.csv"
    rows = [f"{unit_format.format(number)},{20 + number}" for number in range(5)]
    path.write_text("\n".join(["unit,age", first_row, *rows]))
    for decide in (experiment.assign, experiment.choose_many):
        with pytest.raises(KujiError, match=r"line 2.*remove the row"):
            decide(path)
    path.write_text("\n".join(["unit,age", "guest,30", "7,31", "8,32"]))
    assert len(experiment.assign(path)) == experiment.status().decisions == 3


def test_a_unit_can_click_in_two_waves(experiment, clock):
    experiment.reward_many({"unit": UNITS[:20]})
    clock.advance("7d")
    experiment.assign({"unit": UNITS})
    assert experiment.reward_many({"unit": UNITS[15:35]}) == ["counted"] * 20
    assert count_clicks(experiment) == 40


def test_bounces_given_again_do_not_cancel_new_decisions(experiment):
    experiment.cancel_many({"unit": UNITS[:10]})
    experiment.assign({"unit": UNITS})
    assert experiment.cancel_many({"unit": UNITS[:10]}) == ["duplicate"] * 10
    assert experiment.cancel_many({"unit": UNITS[:11]}) == ["duplicate"] * 10 + ["cancelled"]


@pytest.mark.parametrize(
    ("column", "delivery", "open_event", "click", "bounce"),
    [
        ("event", "delivered", "open", "click", "bounce"),
        ("Metric", "Received Email", "Opened Email", "Clicked Email", "Bounced Email"),
        ("type", "email.delivered", "email.opened", "email.clicked", "email.bounced"),
        ("種別", "配信", "開封", "クリック", "バウンス"),
    ],
)
def test_an_export_of_events_needs_a_filter(experiment, column, delivery, open_event, click, bounce):
    events = {
        "unit": ["user-0", "user-0", "user-0", "user-1", "user-2"],
        column: [delivery, open_event, click, bounce, click],
        "timestamp": ["2030-01-07T10:00:00Z"] * 4 + ["2030-01-09T10:00:00Z"],
    }
    for options in ({}, {"event": column}, {"value": 1}):
        with pytest.raises(KujiError, match=f"--where '?{column}={click}"):
            experiment.reward_many(events, unit="unit", **options)
    with pytest.raises(KujiError, match=f"--where '?{column}={bounce}"):
        experiment.cancel_many(events)
    assert experiment.reward_many(events, where=f"{column}={click}") == ["counted", "late"]
    assert experiment.cancel_many(events, where={column: bounce}) == ["cancelled"]


@pytest.mark.parametrize(
    ("zone", "utc_time", "status"),
    [
        ("Asia/Tokyo", "2030-01-07 23:00", "late"),  # locally timely
        ("Asia/Tokyo", "2030-01-07 10:00", "counted"),  # locally before the decision
        ("America/Los_Angeles", "2030-01-07 20:00", "counted"),  # locally late
    ],
)
def test_a_zone_that_changes_a_status_must_be_stated(
    experiment, clock, set_local_zone, zone, utc_time, status
):
    set_local_zone(zone)
    clock.advance("2d")
    table = {"unit": ["user-0"], "clicked_at": [utc_time]}
    with pytest.raises(KujiError, match=r"row 1, column 'clicked_at'.*--timezone"):
        experiment.reward_many(table)
    assert experiment.reward_many(table, timezone="UTC") == [status]


def test_a_zone_that_changes_no_status_is_not_needed(experiment, clock, set_local_zone):
    set_local_zone("Asia/Tokyo")
    clock.advance("3d")
    table = {"unit": UNITS[:3], "clicked_at": ["2030-01-07 19:00", "2030-01-09 12:00", "2030-01-02 12:00"]}
    assert experiment.reward_many(table) == ["counted", "late", "unknown"]


@pytest.mark.parametrize(
    ("zone", "clock_time"), [("America/Los_Angeles", "2030-01-07 02:00"), ("Asia/Tokyo", "2030-01-08 01:00")]
)
def test_times_that_are_impossible_locally_need_their_zone(
    experiment, clock, set_local_zone, zone, clock_time
):
    set_local_zone("UTC")
    clock.advance("8h")
    table = {"unit": ["user-0"], "clicked_at": [clock_time]}
    with pytest.raises(KujiError, match="--timezone"):
        experiment.reward_many(table)
    assert experiment.reward_many(table, timezone=zone) == ["counted"]


@pytest.mark.parametrize("column", ["timestamp", "Date", "Last clicked", "first_click_at", "クリック日時"])
def test_a_time_column_is_inferred_unless_disabled(experiment, column):
    table = {"unit": UNITS[:2], column: ["2029-10-01T10:00:00Z", "2030-01-07T10:00:00Z"]}
    assert experiment.reward_many(table, value=1) == ["unknown", "counted"]
    assert experiment.reward_many(table, value=1, at=False) == ["counted", "duplicate"]


def test_a_creation_time_is_used_only_for_events(experiment):
    table = {"unit": UNITS[:1], "created_at": ["2029-10-01T10:00:00Z"]}
    assert experiment.reward_many(table | {"event": ["click"]}) == ["unknown"]
    assert experiment.reward_many(table) == ["counted"]


@pytest.mark.parametrize(
    ("other_type", "reward_name"),
    [("injection", None), ("delivered", "count"), ("delivered", "click"), ("delivered", "event")],
)
def test_other_events_are_never_counted_as_clicks(experiment, other_type, reward_name):
    table = {"unit": UNITS[:3], "event": [other_type, other_type, "click"]}
    with pytest.raises(KujiError, match="--where event=click"):
        experiment.reward_many(table | ({"count": [1] * 3} if reward_name else {}), reward=reward_name)


def test_a_list_of_deliveries_is_not_a_list_of_clicks(experiment):
    with pytest.raises(KujiError, match="--value 1"):
        experiment.reward_many({"unit": UNITS, "event": ["delivered"] * 100}, where="event=delivered")


def test_equal_amounts_of_two_orders_need_an_event_key(sqlite_path, clock, create_experiment):
    experiment = create_experiment(sqlite_path, reward="amount")
    experiment.choose(unit="ann")
    orders = {"unit": ["ann", "ann"], "order_id": [1, 2], "amount": [5, 5]}
    with pytest.raises(KujiError, match="--event 'order_id'"):
        experiment.reward_many(orders)
    assert experiment.reward_many(orders, event="order_id") == ["counted"] * 2


def test_an_amount_that_may_be_a_second_one_is_not_dropped_as_a_duplicate(
    sqlite_path, clock, create_experiment
):
    shop = create_experiment(sqlite_path, reward="amount")
    shop.assign({"unit": UNITS})
    clock.advance("30m")
    first_time, second_time = "2030-01-07T09:10:00Z", "2030-01-07T09:20:00Z"
    rows = {"unit": ["user-1"] * 2, "revenue": [30, 30]}
    for column, cells in (("timestamp", [first_time, second_time]), ("product", ["hat", "cap"])):
        with pytest.raises(KujiError, match=f"--event '{column}'"):
            shop.reward_many(rows | {column: cells})
    assert shop.reward_many(rows | {"timestamp": [first_time] * 2}) == ["counted", "duplicate"]
    for amount, timestamp in ((30, second_time), (12, first_time)):
        with pytest.raises(KujiError, match="already has another amount"):
            shop.reward_many({"unit": ["user-1"], "revenue": [amount], "timestamp": [timestamp]})
    longer_export = {"unit": ["user-1", "user-2"], "revenue": [30, 5], "timestamp": [first_time, second_time]}
    assert shop.reward_many(longer_export) == ["duplicate", "counted"]
