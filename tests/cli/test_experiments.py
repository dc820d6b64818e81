"""The commands that create, run and maintain experiments."""

import contextlib
import csv
import io
import json
import sqlite3
import sys
from pathlib import Path

import polars as pl
import pytest

import kuji
from kuji import Experiment
from kuji.errors import KujiError
from kuji.experiments.ingest import assignment
from kuji.tables import read_table, sheets

RECIPIENTS = [f"p{number}@x.com" for number in range(100)]


@pytest.fixture
def run_ok(run_command, clock, monkeypatch):
    """Runs a command that must succeed, and returns its output. The experiment `s` and list.csv exist."""
    monkeypatch.delenv("KUJI_DB", raising=False)

    def run_and_check(line):
        status, output, errors = run_command(line)
        assert (status, errors) == (0, [])
        return json.loads(output) if "--json" in line else output

    write_lines("list.csv", "email", *RECIPIENTS)
    run_and_check("create s --arms a,b --window 2d --policy thompson --seed 1")
    return run_and_check


@pytest.fixture
def run_failing(run_command, run_ok):
    """Runs a command that must fail, and returns its one line of error output."""

    def run_and_check(line):
        status, output, [error] = run_command(line)
        assert (status, output) == (2, "")
        return error

    return run_and_check


@pytest.fixture
def each_database(run_ok, db, monkeypatch):
    """Runs the test on SQLite and on PostgreSQL."""
    monkeypatch.setenv("KUJI_DB", db)
    run_ok("create s --arms a,b --window 2d --policy thompson --seed 1 --exist-ok")


class TerminalInput(io.StringIO):
    def isatty(self):
        return True


def write_lines(name, *lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), "utf-8")


def read_column(name, field):
    return read_table(name).text(field).to_list()


def sum_outcomes(report):
    return tuple(sum(arm[key] for arm in report["arms"]) for key in ("count", "reward"))


def count_decisions(name="s"):
    with Experiment.open(name) as experiment:
        return experiment.status().decisions


def test_bounces_are_not_counted_and_clicks_count_once(run_ok, each_database, clock):
    assert "100 decisions are pending" in run_ok("assign s list.csv --unit email --out wave.csv")
    write_lines("bounces.csv", "email", *RECIPIENTS[:40])
    write_lines(
        "clicks.csv", "email", *RECIPIENTS[40:46], RECIPIENTS[40], RECIPIENTS[40], RECIPIENTS[0], "P50@x.com"
    )
    assert "Cancelled 40 decisions" in run_ok("cancel s bounces.csv --unit email")
    output = run_ok("reward s clicks.csv --unit email")
    for expected_text in (
        "Counted 6",
        "2 clicks were duplicates",
        "Skipped 1 unit",
        "unknown: 'P50@x.com'",
        "letter case",
    ):
        assert expected_text in output
    repeated = run_ok("reward s clicks.csv --unit email --json")
    assert (repeated["counted"], repeated["duplicate"], repeated["unknown_units"]) == (0, 8, ["P50@x.com"])
    assert sum_outcomes(run_ok("report s --json")) == (0, 0)
    clock.advance("49h")
    assert sum_outcomes(run_ok("report s --json")) == (60, 6)


def test_a_later_export_replaces_a_zero(run_ok, each_database, clock):
    run_ok("assign s list.csv --unit email --out wave.csv")
    clock.advance("3d")
    wave = pl.read_csv("wave.csv")
    for clicks in 5, 8:
        wave.with_columns(clicked=pl.int_range(100) < clicks).write_csv("export.csv")
        run_ok("reward s export.csv")
        assert sum_outcomes(run_ok("report s --json")) == (100, clicks)
    with Experiment.open("s") as experiment:
        before = experiment.estimates()
    run_ok("rebuild s")
    with Experiment.open("s") as experiment:
        assert experiment.estimates().equals(before)


@pytest.mark.parametrize("output_name", ["wave.csv", "wave.xlsx", "wave.parquet", "wave.jsonl"])
def test_units_and_cells_keep_their_text(run_ok, output_name):
    units = ["007", "7", "1234567890123456789", "1234567890123456788", "+49 151 1234567", "=1+1", "<r>x</r>"]
    write_lines("ids.csv", "price,id,joined", *(f"1.50,{unit},01/02/2030" for unit in units))
    run_ok(f"assign s ids.csv --unit id --out {output_name}")
    assert read_table(output_name).columns == ["price", "id", "joined", "arm", "probability", "decision_id"]
    assert read_column(output_name, "id") == units
    assert read_column(output_name, "price")[0] == "1.50"
    assert read_column(output_name, "joined")[0] == "01/02/2030"
    assert run_ok(f"reward s {output_name} --unit id --value 1 --json")["counted"] == len(units)
    run_ok("export s --out log.xlsx")
    assert read_column("log.xlsx", "unit") == units


def test_formulas_stay_text_unless_raw(run_ok):
    cells = ["=1+1", "'=2", "'+49151", "+1 (555) 010-0199", "-1,50", "@x"]
    write_lines("f.csv", "id,note", *(f'{number},"{cell}"' for number, cell in enumerate(cells)))
    for flag, expected in ("", ["'=1+1", *cells[1:-1], "'@x"]), ("--raw", cells):
        run_ok(f"assign s f.csv --unit id --out out.csv {flag}")
        assert [row["note"] for row in csv.DictReader(io.StringIO(Path("out.csv").read_text()))] == expected


def test_waves_cover_the_list_once_and_repeat_by_file_name(run_ok, each_database):
    assert run_ok("assign s list.csv --unit email --size 30 --out 1.csv --json")["left"] == 70
    first = Path("1.csv").read_bytes()
    run_ok("assign s list.csv --unit email --size 30 --out 2.csv")
    assert "ran before" in run_ok("assign s list.csv --unit email --size 30 --out ./1.csv")
    assert Path("1.csv").read_bytes() == first
    run_ok("assign s list.csv --unit email --rest --out 3.csv")
    waves = [read_column(f"{wave}.csv", "email") for wave in "123"]
    assert [len(each) for each in waves] == [30, 30, 40]
    assert sorted(unit for each in waves for unit in each) == sorted(RECIPIENTS)
    assert waves[0] == sorted(waves[0], key=RECIPIENTS.index) != RECIPIENTS[:30]
    assert "Wrote 0 rows" in run_ok("assign s list.csv --unit email --rest --out 4.csv")
    run_ok("assign s 1.csv --unit email --out x.csv")
    assert "100 units already had a decision" in run_ok("assign s list.csv --unit email --out all.csv")
    assert read_column("x.csv", "previous_decision_id") == read_column("x.csv", "decision_id")
    assert run_ok(f"erase s {waves[0][0]} nobody --json") == {
        "units": 1,
        "decisions": 1,
        "reading": None,
        "unknown_units": ["nobody"],
    }
    assert "erased" in run_ok("assign s list.csv --unit email --size 30 --out 1.csv")
    assert read_column("1.csv", "email") == waves[0][1:]


def test_a_bounce_is_excluded_from_later_waves(run_ok):
    run_ok("assign s list.csv --size 30 --out 1.csv")
    write_lines("bounces.csv", *read_column("1.csv", "email")[:5])
    run_ok("cancel s bounces.csv")
    assert "Made 70 new" in run_ok("assign s list.csv --rest --out 2.csv")
    assert "Made 5 new" in run_ok("assign s bounces.csv --out again.csv")


def test_a_new_wave_does_not_replace_an_earlier_one(run_ok, run_failing):
    write_lines("wave.csv", "notes")
    run_ok("assign s list.csv --size 30 --out wave.csv")
    assert "give another --out" in run_failing("assign s list.csv --size 40 --out wave.csv")
    assert len(read_column("wave.csv", "email")) == count_decisions() == 30


def test_a_wave_that_was_stored_and_not_written_is_not_lost(run_ok, run_failing, monkeypatch):
    def raise_disk_full(*_, **__):
        raise KujiError("cannot write wave.csv: No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(assignment, "write_table", raise_disk_full)
        assert "run the same command again" in run_failing("assign s list.csv --size 30 --out wave.csv")
    run_ok("assign s list.csv --size 30 --out wave.csv")
    assert len(read_column("wave.csv", "email")) == count_decisions() == 30


def test_assign_checks_everything_before_it_decides(run_failing, monkeypatch):
    monkeypatch.setattr(sheets, "_MAX_ROWS", 99)
    Path("directory.csv").mkdir()
    Path("link.csv").symlink_to("list.csv")
    write_lines("gap.csv", "email,name", "a@x.com,A", ",B")
    write_lines("rounded.csv", "email,name", "1.23457E+18,A")
    for arguments, expected_message in {
        "list.csv --out absent/w.csv": "No such file",
        "list.csv --out directory.csv": "is a directory",
        "list.csv --out w.pdf": "end its name in",
        "list.csv --out w.xlsx": "at most 99 rows",
        "list.csv --out link.csv": "would replace the list",
        "list.csv --out w.csv --size 0": "size",
        "list.csv --out w.csv --size 5 --rest": "not both",
        "gap.csv --out w.csv": "line 3",
        "rounded.csv --out w.csv": "lost digits",
    }.items():
        assert expected_message in run_failing(f"assign s {arguments} --unit email")
    assert count_decisions() == 0
    assert not [*Path().glob("w.*"), *Path().glob(".w*")]


def test_create_from_options_or_a_file(run_ok, run_failing):
    write_lines("past.csv", "arm,count,reward,device,age", "a,100,9,phone,30")
    options = "--window 1h --context device,age:number --caps b=5 --sticky 7d --policy linucb"
    by_options = run_ok(f"create o --arms a,b {options} --history past.csv --json")
    keys = ['window = "1h"', 'sticky = "7d"', 'policy = "linucb"', 'history = "past.csv"']
    write_lines(
        "t.toml", *keys, "arms = { a = {}, b = { cap = 5 } }", 'context = { device = ["x"], age = "number" }'
    )
    assert run_ok("create t.toml --json") | {"name": "o"} == by_options
    assert by_options["arms"][1]["cap"] == 5
    assert by_options["context"] == {"device": "category", "age": "number"}
    with Experiment.open("t") as experiment:
        assert experiment.estimates({"device": "phone", "age": 30})["count"][0] == 100
    assert [each["name"] for each in run_ok("list --json")["experiments"]] == ["s", "o", "t"]
    write_lines("bad.toml", 'windows = "1h"')
    assert "did you mean 'window'" in run_failing("create bad.toml")
    assert "window is required" in run_failing("create x --arms a,b")
    assert "already exists" in run_failing("create s --arms a,b --window 1d")


def test_arms_and_states_change(run_ok, run_failing):
    for line in "add-arm s c --attribute price=9.5", "retire-arm s a", "cap s b 10", "pause s":
        run_ok(line)
    assert "paused" in run_failing("assign s list.csv --out w.csv")
    run_ok("resume s")
    assert run_ok("assign s list.csv --out w.csv --json")["arms"] == {"b": 10, "c": 90}
    run_ok("cap s b none")
    run_ok("finish s b")
    assert run_ok("assign s list.csv --out v.csv --json")["arms"] == {"b": 100}
    assert "finished on b" in run_ok("list")
    assert "unknown arm" in run_failing("finish s z")


def test_delete_asks_first(run_ok, run_failing, run_command, monkeypatch):
    assert "--yes" in run_failing("delete s")
    for reply, expected_status in ("", 2), ("no\n", 2), ("y\n", 0):
        assert len(Experiment.all()) == 1
        monkeypatch.setattr(sys, "stdin", TerminalInput(reply))
        assert run_command("delete s")[0] == expected_status
    assert "no experiments" in run_ok("list")


def test_a_name_is_a_file_or_an_experiment(run_ok, run_failing, clock, monkeypatch):
    run_ok("assign s list.csv --out wave.csv")
    write_lines("clicks.csv", *RECIPIENTS[:9])
    run_ok("reward s clicks.csv")
    clock.advance("3d")
    run_ok("export s --out log.csv")
    assert run_ok("evaluate s --policy random --json") == run_ok("evaluate log.csv --policy random --json")
    assert "is for files" in run_failing("report s --count sent")
    assert "no file 'z'" in run_failing("report z")
    Path("s").write_bytes(Path("log.csv").read_bytes())
    assert "both a file and an experiment" in run_failing("report s")
    assert sum_outcomes(run_ok("report ./s --json")) == (100, 9)
    write_lines("broken.db", "not a database")
    for address in "absent.db", "broken.db", "sqlite:///broken.db":
        monkeypatch.setenv("KUJI_DB", address)
        assert sum_outcomes(run_ok("report s --json")) == (100, 9)
    assert not Path("absent.db").exists()


def test_a_long_list_keeps_the_formatting_of_its_numbers(run_ok):
    note = "x" * 400
    write_lines("long.csv", "email,propensity,note", *(f"p{row}@x.com,0.50,{note}" for row in range(5_000)))
    run_ok("assign s long.csv --unit email --size 10 --out wave.csv")
    assert set(read_column("wave.csv", "propensity")) == {"0.50"}


def test_an_import_says_how_it_was_read_and_can_be_undone(run_ok, run_failing):
    output = run_ok("assign s list.csv --unit email --out wave.csv")
    assert "Read 100 rows as a recipient each; units from 'email'." in output
    assert "--value 1" in run_failing("reward s wave.csv")
    assert "kuji undo s 1" in run_ok("reward s wave.csv --value 1")
    write_lines(
        "events.csv",
        "email,event,timestamp",
        "p1@x.com,delivered,2030-01-07 18:00",
        "p1@x.com,click,2030-01-07 19:00",
        "p2@x.com,click,2029-10-07 19:00",
    )
    assert "--where event=click" in run_failing("reward s events.csv --unit email --event event")
    command = "reward s events.csv --unit email --where event=click --timezone Asia/Tokyo"
    output = run_ok(command)
    assert "times from 'timestamp'; units from 'email'; only rows where 'event' is 'click'." in output
    assert "1 row is dated before the decision, or imported before it, and not counted." in output
    assert "These are the rows of import 2, so nothing changed." in run_ok(command)
    assert "Undid import 1: 100 rows of wave.csv" in run_ok("undo s 1")
    assert "reward, undone" in run_ok("imports s")
    assert [(each["id"], each["counted"]) for each in run_ok("imports s --json")["imports"]] == [
        (1, 100),
        (2, 1),
    ]
    assert run_ok("undo s --json")["id"] == 2
    assert "no import to undo" in run_failing("undo s")


def test_a_damaged_experiment_is_listed_and_deleted(run_ok):
    with contextlib.closing(sqlite3.connect("kuji.db", autocommit=True)) as connection:
        connection.execute("UPDATE kuji_experiments SET settings = x'ff00'")
    assert "damaged" in run_ok("list")
    assert "Deleted the damaged experiment 's'." in run_ok("delete s --yes")
    assert "no experiments" in run_ok("list")


def test_history_columns_can_be_named(run_ok, run_failing):
    rows = [
        f"{arm},{region},1,{amount},{100 - amount}"
        for arm, amount in (("a", 10), ("b", 90))
        for region in "xyyy"
    ]
    write_lines("old.csv", "arm,region,conversion,profit,margin", *rows)
    command = "create h --arms a,b --window 1h --reward amount --policy thompson --history old.csv"
    assert "--history-reward" in run_failing(command)
    assert "applies to history" in run_failing("create h --arms a,b --window 1h --where region=y")
    reading = run_ok(f"{command} --history-reward profit --where region=y --json")["reading"]
    assert "6 rows" in reading
    assert "'profit'" in reading
    with kuji.Experiment.open("h") as experiment:
        assert experiment.shares()["b"] > 0.9


def test_repeated_unit_columns_that_differ_are_ambiguous(run_ok, run_failing):
    write_lines(
        "log.csv", "user_id,arm,click,user_id", *(f"{row},{'ab'[row % 2]},0,{row // 4}" for row in range(40))
    )
    for options in ("", "--unit user_id"):
        assert "'user_id (column 1)' and 'user_id (column 4)'" in run_failing(f"report log.csv {options}")
