import json
from pathlib import Path

import polars as pl


def test_metrics_guardrails_and_updates(run_command, clock):
    status, output, _ = run_command(
        "create mail --arms a,b --window 1h --policy random --seed 1 "
        "--metric unsubscribe:minimize,revenue:amount --guardrail unsubscribe=0.05 "
        "--holdout 0.1 --holdout-arm a"
    )
    assert status == 0
    assert "'unsubscribe' is shown to be above 0.05" in output
    assert "10% of new units gets 'a'" in output
    pl.DataFrame({"unit": range(400)}).write_csv("list.csv")
    run_command("assign mail list.csv --out wave.csv")
    pl.read_csv("wave.csv").filter(arm="b")[:50, ["unit"]].write_csv("left.csv")
    clock.advance("2h")
    _, output, _ = run_command("reward mail left.csv --metric unsubscribe")
    assert "Counted 50 'unsubscribe' events" in output
    assert "kuji resume-arm mail b" in output
    for command in ("list", "report mail", "changes mail"):
        assert "above the guardrail of 5%" in run_command(command)[1]
    assert run_command("resume-arm mail b")[0] == run_command("update-arm mail b --attribute text=Hi")[0] == 0
    _, output, _ = run_command(
        "update mail --policy thompson --guardrail unsubscribe=none --holdout 0 --json"
    )
    assert json.loads(output)["holdout"] == {"arm": "a", "share": 0}
    settings = [change["setting"] for change in json.loads(run_command("changes mail --json")[1])["changes"]]
    assert settings == ["stop", "stop", "attributes", "policy", "guardrail", "holdout"]
    assert run_command("update mail")[0] == run_command("update mail --guardrail spam=0.1")[0] == 2


def test_options_override_the_metrics_of_a_settings_file(run_command):
    Path("page.toml").write_text(
        'arms = ["a", "b"]\nwindow = "1h"\npolicy = "thompson"\nminimize = true\nholdout = {share = 0.2}\n'
        "[metrics.error]\nminimize = true\nguardrail = 0.1\n"
    )
    status = json.loads(run_command("create page.toml --guardrail error=0.2 --holdout-arm b --json")[1])
    assert status["minimize"]
    assert status["metrics"] == {"error": {"type": "binary", "minimize": True, "guardrail": 0.2}}
    assert status["holdout"] == {"arm": "b", "share": 0.2}
