from pathlib import Path

import pytest

CLEAR_SCREEN = "\x1b[2J"


@pytest.mark.parametrize("command", ["report", "report --reward absent"])
def test_control_characters_are_printed_as_text(run_command, command):
    text = f"arm,sent,clicks,{CLEAR_SCREEN}\nA{CLEAR_SCREEN}\x07\x9b\u202e,900,90,x\nB,900,9,x\n"
    Path("t.csv").write_text(text)
    status, output, errors = run_command(f"{command} t.csv")
    output += "".join(errors)
    assert not set(output) & set("\x1b\x07\x9b\u202e")
    assert status == 2 or r"A\x1b[2J\x07\x9b\u202e" in output


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("report t.csv --reward a --reward=b", "--reward takes one value, but got 'a' and 'b'"),
        ("create s --window 1h --window 2h", "--window takes one value, but got '1h' and '2h'"),
        ("report t.csv --reward a --reward a", "cannot read t.csv: No such file or directory"),
    ],
)
def test_an_option_takes_one_value(run_command, command_line, message):
    assert run_command(command_line) == (2, "", [f"kuji: {message}"])
