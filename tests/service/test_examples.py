"""The examples in docs/ and examples/, against a real server."""

import json
import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_command(server, *command):
    keys = {"KUJI_ADMIN_KEY": server.admin_key, "KUJI_CLIENT_KEY": server.client_key, "no_proxy": "*"}
    completed = subprocess.run(command, env=os.environ | keys, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


def test_the_documented_examples(server):
    text = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("serve.md", "deploy.md"))
    text = text.replace("http://127.0.0.1:8000", server.url)
    blocks = {
        language: re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S) for language in ("sh", "py")
    }
    strict_curl = 'curl() { command curl --fail-with-body --silent --write-out "\\n" "$@"; }\n'
    shell_output = run_command(server, "bash", "-ec", strict_curl + "".join(blocks["sh"]))
    responses = list(map(json.loads, shell_output.splitlines()))
    documented_responses = list(map(json.loads, re.findall(r"^# (\{.*)", "".join(blocks["sh"]), re.M)))
    assert documented_responses[0].keys() == responses[1].keys()
    assert all(response in responses for response in documented_responses[1:])
    python_output = run_command(server, sys.executable, "-c", *blocks["py"])
    assert re.fullmatch(r"(spring|sale) [-\w]{36}\n", python_output)


def test_the_routes_table_is_complete(server):
    page = (ROOT / "docs/serve.md").read_text("utf-8").replace("…", "/v1/experiments/{name}")
    paths = server.send_as_admin("GET", "/openapi.json").body["paths"]
    assert [
        (method, path) for path in paths for method in paths[path] if f"`{method.upper()} {path}`" not in page
    ] == []


def test_ads_traffic_can_run_twice(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--url", server.url, "--key", server.admin_key, "--seconds", "1"])
    monkeypatch.setenv("no_proxy", "*")
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/ads_traffic.py"))
        assert "2,000 visitors" in capsys.readouterr().out
    assert server.send_as_admin("GET", "/v1/experiments/ads").body["decisions"] == 4_000
    assert 'kuji_rewards_total{experiment="ads",status=' in server.send_as_admin("GET", "/metrics").body


def test_the_rule_in_contributing_is_served(start_server, tmp_path):
    rule, policy, _ = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.M | re.S
    )
    (tmp_path / "sitecustomize.py").write_text(rule + policy, "utf-8")
    server = start_server(env={"PYTHONPATH": str(tmp_path)})
    history = [{"arm": "a", "count": 1e6, "reward": 1e5}, {"arm": "b", "count": 1e6, "reward": 2e5}]
    path = server.create_experiment(policy="softmax:sharpness=10", history=history)
    decision = server.post_as_client(f"{path}/decisions").body
    expected = 1 / (1 + math.exp(1 if decision["arm"] == "a" else -1))
    assert decision["probability"] == pytest.approx(expected, abs=1e-4)
