"""The names that scripts depend on. The expected values are those of release 0.2.0."""

import json
import subprocess
import sys
from pathlib import Path

import typer

from kuji.cli import app

PARAMETERS_BY_COMMAND = {
    "simulate": "scenario --rates --label --arm --reward --count --policy --sweep --runs --horizon --delay "
    "--batch --seed --workers --cluster --out --json",
    "split": "file --policy --traffic --arm --reward --count --period --context --amounts --json",
    "report": "file --arm --reward --count --probability --period --context --no-context --control --amounts "
    "--fixed-split --out --db --json",
    "evaluate": "file --policy --always --shares --bandit --target-probability --estimator --arm --reward "
    "--count --probability --period --context --arms --amounts --seed --db --json",
    "create": "name file --arms --arm --window --policy --reward --context --caps/--cap --terms --sticky "
    "--seed --history --exist-ok --db --json",
    "assign": "name file --out --unit --size --rest --eligible --raw --db --json",
    "reward": "name file --unit --id --reward --value --event --at --db --json",
    "cancel": "name file --unit --id --where --db --json",
    "serve": "--db --host --port --workers --origin",
    "keys": "--rotate --db",
    "add-arm": "name arm --attribute --cap --db",
    "retire-arm": "name arm --db",
    "cap": "name arm cap --db",
    "pause": "name --db",
    "resume": "name --db",
    "finish": "name arm --db",
    "list": "--db --json",
    "export": "name --out --raw --db --json",
    "erase": "name units --file --unit --db --json",
    "rebuild": "name --db",
    "delete": "name --yes/-y --db",
}
JSON_KEYS_BY_COMMAND_LINE = {
    "create s --arms a,b --window 1h --policy random": "name state final created arms context reward policy "
    "window sticky decisions pending cancelled late duplicate unknown closes",
    "assign s units.csv --out wave.csv": "out rows arms made kept copies left repeated erased renamed "
    "pending closes",
    "reward s units.csv": "rows zeros reward_column time_column counted late duplicate unknown unknown_units "
    "pending closes",
    "cancel s wave.csv": "rows cancelled duplicate unknown unknown_ids pending closes",
    "export s --out log.csv": "out rows pending closes",
    "erase s u": "units decisions unknown_units",
    "list": "experiments",
}


def format_parameter(parameter):
    return "/".join(parameter.opts) if parameter.param_type_name == "option" else parameter.metavar


def test_commands_arguments_and_options_have_their_released_names():
    commands = typer.main.get_command(app).commands
    for name, expected in PARAMETERS_BY_COMMAND.items():
        actual = list(map(format_parameter, commands[name].params))
        assert set(actual) >= set(expected.split())
        arguments = [parameter for parameter in expected.split() if not parameter.startswith("-")]
        assert actual[: len(arguments)] == arguments


def test_json_output_has_its_released_keys(run_command):
    Path("units.csv").write_text("unit\nu\n")
    for command_line, expected_keys in JSON_KEYS_BY_COMMAND_LINE.items():
        document = json.loads(run_command(f"{command_line} --db kuji.db --json")[1])
        assert set(document) >= set(expected_keys.split())
    assert document["experiments"][0]["arms"][0] == {"name": "a", "attributes": {}, "cap": None, "live": True}


def test_a_report_on_a_file_does_not_import_sqlalchemy(run_command, monkeypatch):
    monkeypatch.delenv("KUJI_DB", raising=False)
    assert run_command("create s --arms a,b --window 1h --policy random")[0] == 0
    Path("counts.csv").write_text("arm,impressions,clicks\na,9,1\nb,9,2\n")
    code = "import sys, kuji.cli; print(kuji.cli.main(['report', 'counts.csv']), 'sqlalchemy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("0 False\n")
