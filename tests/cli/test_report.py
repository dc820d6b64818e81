import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import kuji


@pytest.fixture
def ads_file(run_command):
    Path("ads.csv").write_text('Variant,Impressions,Clicks\n[red]A,"10,000",200\nB,"10,000",320\n')


def test_it_prints_the_verdict_and_a_table(run_command, ads_file):
    status, output, errors = run_command("report ads.csv --control [red]A")
    assert (status, errors) == (0, [])
    assert output.startswith("B is the winner.")
    assert "60.0% more than [red]A" in output
    assert "ruled out" in output


def test_json_is_all_that_it_prints_and_the_page_is_saved(run_command, ads_file):
    status, output, errors = run_command("report ads.csv --json --out pages/ads.html")
    result = json.loads(output)
    assert (status, result["winner"], result["ruled_out"]) == (0, "B", ["[red]A"])
    assert [row["rate"] for row in result["arms"]] == [0.02, 0.032]
    assert "B is the winner." in Path("pages/ads.html").read_text("utf-8")
    assert "ads.html" in errors[0]


def test_flags_name_columns_and_audiences(run_command):
    rows = ["kind,seen,hit,who", "a,5000,500,new", "b,5000,200,new", "a,5000,200,old", "b,5000,500,old"]
    Path("odd.csv").write_text("\n".join(rows))
    _, output, _ = run_command("report odd.csv --arm kind --count seen --reward hit --context who")
    assert output.startswith(
        "Each audience has a winner: a for who=new; b for who=old.\nFor everyone: no winner"
    )


def test_an_invalid_row_is_named_by_its_line(run_command):
    Path("log.csv").write_text("arm,reward,propensity\na,1,0.5\nb,0,1.4\n")
    status, output, errors = run_command("report log.csv")
    assert (status, output, len(errors)) == (2, "", 1)
    assert "line 3, column 'propensity'" in errors[0]


def test_a_page_that_cannot_be_written_gets_a_one_line_error(run_command, ads_file):
    status, _, errors = run_command("report ads.csv --out ads.csv/page.html")
    assert status == 2
    assert errors[0].startswith("kuji: cannot write")


@pytest.mark.parametrize(
    "command",
    ["report", "split --policy thompson", "simulate --policy random --runs 2", "evaluate --always a"],
)
def test_every_analysis_says_how_it_read_the_table(run_command, command):
    rows = [
        f"{shop},{day},{arm},0.5,{100 * day},{5 * day}" for shop in "xy" for day in (1, 2, 3) for arm in "ab"
    ]
    Path("log.csv").write_text("\n".join(["shop,day,arm,propensity,users,orders", *rows]))
    command_line = f"{command} log.csv --where shop=x"
    status, _, errors = run_command(command_line)
    assert status == 2
    assert "--no-cumulative" in errors[0]
    reading = json.loads(run_command(f"{command_line} --cumulative --json")[1])["reading"]
    assert reading.startswith("Read 6 rows as running totals: arm 'arm', reward 'orders', count 'users'")
    assert reading.endswith("only rows where 'shop' is 'x'.")
    assert reading in run_command(f"{command_line} --cumulative")[1].splitlines()


@pytest.mark.parametrize("option", ["--where a=b", "--no-cumulative", "--unit id", "--no-hidden-rows"])
def test_the_options_for_tables_are_errors_for_an_experiment(run_command, option):
    kuji.Experiment.create("test", ["a", "b"], window="1h", policy="random", db="kuji.db").close()
    for command in "report", "evaluate --always a":
        status, _, errors = run_command(f"{command} test --db kuji.db {option}")
        assert (status, errors) == (
            2,
            [f"kuji: {option.split()[0]} is for files, and 'test' is an experiment"],
        )


def test_minimize_alpha_and_final_reach_the_report(run_command, ads_file):
    result = json.loads(run_command("report ads.csv --minimize --final --alpha 0.01 --json")[1])
    assert (result["winner"], result["final"], result["alpha"]) == ("[red]A", True, 0.01)
    shares = json.loads(run_command("split ads.csv --policy thompson --minimize --json")[1])["shares"]
    assert shares["B"] < 0.01


def test_many_audiences_fit_one_screen(run_command):
    rows = [
        f"s{shop},{arm},5000,{500 if shop % 2 == index else 200}"
        for shop in range(12)
        for index, arm in enumerate("ab")
    ]
    Path("shops.csv").write_text("\n".join(["shop,arm,impressions,clicks", *rows]))
    lines = run_command("report shops.csv")[1].splitlines()
    assert lines[0] == "Each audience has a winner: a for shop=s0 and 5 more; b for shop=s1 and 5 more."
    assert len(lines) <= 30
    assert run_command("report shops.csv --all")[1].count("is the winner.") == 12


def test_the_log_of_an_experiment_that_minimizes_needs_no_flag():
    rows = [("a", 1)] * 60 + [("a", 0)] * 40 + [("b", 1)] * 20 + [("b", 0)] * 80
    log = pl.DataFrame(rows, ["arm", "reward"], orient="row").select(
        pl.datetime(2030, 1, 1).alias("time"),
        "arm",
        pl.lit(0.5).alias("probability"),
        "reward",
        probabilities=pl.lit('{"a":0.5,"b":0.5}'),
        minimize=True,
        decision_status=pl.lit("closed"),
    )
    assert (kuji.report(log).winner, kuji.report(log, minimize=False).winner) == ("b", "a")
    assert kuji.split(log, "thompson")["share"][1] > 0.99


def test_a_short_report_loads_no_slow_library_in_a_new_process(tmp_path):
    (path := tmp_path / "counts.csv").write_text("arm,visitors,conversions\na,1000,50\nb,1000,65\n")
    script = "import sys; from kuji.cli import main; main(); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "report", path], text=True)
    assert output.startswith("No winner yet")
    slow_modules = {
        "scipy.stats",
        "scipy.optimize",
        "scipy.sparse",
        "sklearn",
        "matplotlib",
        "numba",
        "jinja2",
    }
    assert slow_modules.isdisjoint(output.split())
