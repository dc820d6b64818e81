import json
from pathlib import Path

import pytest

from kuji import Bandit


@pytest.fixture(autouse=True)
def log_file(run_command):
    Path("log.csv").write_text("Variant,Clicked,Propensity,new\n" + "A,true,0.5,0.9\nB,false,0.5,0.1\n" * 200)


def test_every_kind_of_target_side_by_side(run_command):
    Path("shares.csv").write_text("arm,share\nA,20%\nB,80%\n")
    Bandit(["A", "B"], policy="thompson").save("new.kuji")
    targets = "--policy random --always A --shares A=70%,B=0.3 --shares shares.csv --bandit new.kuji"
    status, output, _ = run_command(
        f"evaluate log.csv {targets} --target-probability new --estimator ips --json"
    )
    assert status == 0
    assert {row["target"]: row["value"] for row in json.loads(output)["estimates"]} == pytest.approx(
        {"random": 0.5, "always A": 1, "A 70%, B 30%": 0.7, "shares.csv": 0.2, "bandit": 0.5, "new": 0.9}
    )


def test_the_terminal_shows_numbers_caveats_and_reasons(run_command):
    _, output, _ = run_command("evaluate log.csv --policy random --policy thompson --always [Z]")
    with_estimates, without_estimates = output.split("always [Z]")
    assert "dm: Depends on its model" in with_estimates
    assert ["ips", "0.5000"] in [line.split()[:2] for line in with_estimates.splitlines()]
    assert "replay: The mean over its first" in with_estimates
    assert without_estimates.strip().startswith("ips, snips, dm, dr: the log cannot answer")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [("", "give a target"), ("--shares A=x", "as in a=0.7"), ("--policy randm", "did you mean 'random'")],
)
def test_invalid_options_get_a_one_line_error(run_command, options, expected_message):
    status, output, (line,) = run_command(f"evaluate log.csv {options}")
    assert (status, output) == (2, "")
    assert expected_message in line
