import json
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from kuji import simulate


def test_json_has_the_same_numbers_as_python(run_command):
    status, output, _ = run_command(
        "simulate --rates 5%,.07 --policy ucb --policy random --runs 9 --seed 4 --json"
    )
    assert status == 0
    assert (
        json.loads(output)["policies"]
        == simulate([0.05, 0.07], ["ucb", "random"], runs=9, seed=4).summary.to_dicts()
    )


def test_the_table_names_the_best_policy_and_those_indistinguishable_from_it(run_command):
    _, output, _ = run_command(
        "simulate ten-arms --policy thompson --policy thompson --policy random --runs 20"
    )
    assert "Earns most: thompson." in output
    assert "not distinguishable from thompson (2)" in output
    assert "more than random" in output


def test_out_gets_figures_tables_and_a_page_in_which_names_stay_text(run_command):
    Path("s.toml").write_text('name = "<script>"\n[arms]\n"=1+1" = 0.1\n"$b$" = 0.2\n')
    assert (
        run_command(
            "simulate s.toml --policy epsilon-greedy --sweep epsilon=.1,.2 --runs 3 --horizon 99 --out o"
        )[0]
        == 0
    )
    assert {path.stem for path in Path("o").glob("*.png")} >= {
        "regret",
        "best-arm",
        "totals",
        "arms",
        "sweep",
    }
    assert pl.read_csv("o/arms.csv")["arm"][0] == "'=1+1"
    page = Path("o/index.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_a_sheet_of_counts_is_a_scenario(run_command):
    Path("last_week.csv").write_text("Variant;Impressions;Clicks\nA;600;6\nB;400;12\n")
    assert (
        json.loads(run_command("simulate last_week.csv --policy ucb --runs 2 --json")[1])["horizon"] == 1_000
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("ten-arm", "did you mean 'ten-arms'"),
        ("ten-arms --policy thomson", "did you mean 'thompson'"),
        ("--rates .1,1.2", "is 1.2"),
        ("--rates .1,x", "'x' is not a number"),
        ("broken.toml", "broken.toml is not valid TOML"),
        ("absent.toml", "No such file"),
        ("ten-arms --runs 0", "runs is 0"),
        ("ten-arms --runs many", "--runs"),
        ("ten-arms --rusn 3", "--rusn"),
        ("ten-arms --out broken.toml", "cannot create the directory"),
        ("ten-arms --sweep epsilon=.1", "--policy"),
        ("", "give a scenario"),
    ],
)
def test_invalid_input_gets_a_one_line_error(run_command, arguments, expected_message):
    Path("broken.toml").write_text("rates = [0.1,")
    status, output, (line,) = run_command(f"simulate {arguments}")
    assert (status, output) == (2, "")
    assert expected_message in line


def test_help_imports_neither_numpy_nor_polars():
    code = "import sys, kuji.cli as c; c.main(['--help']); print({'numpy', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")


def test_ctrl_c_stops_a_run_that_would_take_days():
    code = """
import sys, kuji.cli, kuji.simulation.api as api
execute_job = api.execute_job
api.execute_job = lambda job, workers, *_: execute_job(job, workers, lambda *_: print(flush=True))
sys.exit(kuji.cli.main("simulate ten-arms --policy thompson --horizon 10000000000".split()))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        try:
            assert "Traceback" not in process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert process.returncode == 130


def test_a_required_setting_can_be_swept(run_command):
    output = run_command(
        "simulate --rates 0,1 --policy ab-test --sweep explore=10,1e3 --runs 50 --seed 1 --json"
    )[1]
    assert [row["regret"] for row in json.loads(output)["sweep"]] == pytest.approx([5, 500], rel=0.2)
