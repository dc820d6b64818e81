import json
from pathlib import Path

import pytest

SHEETS = {
    "utf-8": "variant,impressions,clicks\nA,10000,200\nB,10000,230\nC,10000,215\n",
    "utf-8-sig": 'May\n\nVariant,Impressions,Clicks\nA,"10,000",200\nB,"10,000",230\n'
    'C,"10,000",215\nTotal,"30,000",645\n',
    "utf-16": "Variant;Impressions;CTR\nA;10.000;2,00%\nB;10.000;2,30%\nC;10.000;2,15%\n",
    "cp932": "見出し\t表示回数\tクリック数\nA\t10000\t200\nB\t10000\t230\nC\t10000\t215\n",
}


@pytest.mark.parametrize("encoding", SHEETS)
def test_a_sheet_in_any_encoding(run_command, encoding):
    Path("ads.csv").write_text(SHEETS[encoding], encoding)
    status, output, _ = run_command("split ads.csv --policy thompson --traffic 1000 --json")
    assert status == 0
    assert json.loads(output)["shares"] == pytest.approx({"A": 0.043, "B": 0.735, "C": 0.222}, abs=5e-4)
    assert json.loads(output)["traffic"] == {"A": 43, "B": 735, "C": 222}


def test_the_table_keeps_names_as_text(run_command):
    Path("ads.csv").write_text(SHEETS["utf-8"].replace("B", "[bold]:smile:"))
    _, output, _ = run_command("split ads.csv --policy thompson")
    assert ["[bold]:smile:", "10,000", "230", "2.30%", "73.5%"] in map(str.split, output.splitlines())


def test_audiences_in_json(run_command):
    Path("ads.csv").write_text("os,ad,n,wins\nios,a,300,90\nios,b,300,9\npc,a,100,2\npc,b,100,40\n")
    _, output, _ = run_command("split ads.csv --policy thompson --count n --reward wins --context os --json")
    result = json.loads(output)
    assert result["shares"] == pytest.approx({"a": 0.75, "b": 0.25}, abs=1e-3)
    assert result["audiences"][1] == {
        "context": {"os": "pc"},
        "shares": pytest.approx({"a": 0, "b": 1}, abs=1e-3),
    }


def test_an_invalid_row_gets_a_one_line_error(run_command):
    Path("ads.csv").write_text("arm,impressions,clicks\na,9,1\nb,2,4\n")
    expected_message = "kuji: ads.csv, line 3, column 'clicks': '4' is more than the row's 'impressions'"
    assert run_command("split ads.csv") == (2, "", [expected_message])
