import json
from pathlib import Path

import pytest

import kuji

TOTALS = "zip,arm,impressions,clicks\n10,a,500,90\n10,b,500,30\n20,a,500,30\n20,b,500,80\n"


@pytest.mark.slow
def test_plan_reads_percentages_and_prints_the_python_result(run_command):
    status, output, _ = run_command("plan --baseline 19% --days 14 --daily-traffic 5000 --final --json")
    expected = kuji.plan_traffic(0.19, decision_count=70_000, final=True)
    assert (status, json.loads(output)["lift"]) == (0, expected.lift)
    status, output, _ = run_command("plan --baseline 19% --lift 5% --daily-traffic 5000 --final")
    assert output.startswith("A lift of 5% needs 54,550 decisions (11 days).")
    assert run_command("plan --baseline high") == (
        2,
        "",
        ["kuji: --baseline: write 'high' as a number, as in 0.05 or 5%"],
    )


@pytest.mark.slow
def test_target_prints_rules_and_writes_a_page(run_command):
    Path("totals.csv").write_text(TOTALS)
    status, output, _ = run_command("target totals.csv --context zip:category --out pages")
    assert status == 0
    assert output.startswith("Targeting by 'zip' beats the best single arm, 'a'.")
    assert "zip = '" in output
    assert "everyone else" in Path("pages/index.html").read_text("utf-8")
    document = json.loads(run_command("target totals.csv --context zip --minimize --json")[1])
    assert (document["has_gain"], document["best_arm"]) == (True, "b")
