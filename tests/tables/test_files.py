import gzip

import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from kuji.errors import KujiError
from kuji.tables import read_counts, read_table

CLEAN_CSV = "arm,impressions,clicks\nA,10000,200\nB,10000,230\nC,10000,215\n"
EXPECTED_COUNTS = [("A", 10000, 200), ("B", 10000, 230), ("C", 10000, 215)]
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";")
FILE_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons": SEMICOLON_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "bom": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "sep line": "sep=;\n" + SEMICOLON_CSV,
    "title": "Spring report\n\n" + CLEAN_CSV,
    "title with commas": "Report, 12,345 rows\n" + SEMICOLON_CSV,
    "title with a pipe": "Ads | March\nAccount:,1234\n,,\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\nB", "\n\n,,\n  \nB") + "\n\n",
    "empty columns": "".join(f",{line},\n" for line in CLEAN_CSV.splitlines()),
    "trailing commas": CLEAN_CSV.replace("0\n", "0,\n"),
    "index column": ",arm,impressions,clicks\n0,A,10000,200\n1,B,10000,230\n2,C,10000,215\n",
    "padded": CLEAN_CSV.replace(",", " , "),
    "padded quotes": CLEAN_CSV.replace(",10000", ', "10,000"'),
    "capitals": CLEAN_CSV.upper(),
    "thousands commas": CLEAN_CSV.replace("10000", '"10,000"'),
    "thousands points": SEMICOLON_CSV.replace("10000", "10.000"),
    "thousands spaces": SEMICOLON_CSV.replace("10000", "10\u202f000"),
    "totals": CLEAN_CSV + 'Total,"30,000",645\n',
    "totals on top": CLEAN_CSV.replace("\nA", "\nGrand total,30000,645\nA"),
    "rates": "Variant;Visitors;CTR\nA;10.000;2,00 %\nB;10.000;2,30 %\nC;10.000;2,15 %\nSumme;30.000;2,15 %\n",
    "percent header": "arm,sent,CTR (%)\nA,10000,2\nB,10000,2.3\nC,10000,2.15\n",
    "shift-jis": (CLEAN_CSV.replace("arm,impressions,clicks", "見出し,表示回数,クリック数")).encode("cp932"),
}


@pytest.mark.parametrize("content", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_every_file_variant_gives_the_same_counts(save_file, content):
    assert read_counts(save_file(content)).rows() == EXPECTED_COUNTS


@pytest.mark.parametrize("name", ["Соме Зомите", "−3", "春 🌸", "it's a|b;c", '5" disk', "007"])
def test_text_is_unchanged(save_file, name):
    assert read_table(save_file(f"arm,reward\n{name},1\n7,0\n")).text("arm").to_list() == [name, "7"]


def test_long_ids_keep_their_digits(save_file):
    ids = ["9007199254740993001", "9007199254740993002"]
    assert read_table(save_file("unit\n" + "\n".join(ids))).text("unit").to_list() == ids
    lines = "".join(f'{{"unit": {unit}}}\n' for unit in ids)
    assert read_table(save_file(lines, "t.jsonl")).text("unit").to_list() == ids


def test_parquet_and_json_lines(save_file):
    frame = pl.read_csv(CLEAN_CSV.encode())
    frame.write_parquet(save_file("", "t[1].parquet"))
    assert read_counts("t[1].parquet").rows() == EXPECTED_COUNTS
    assert (
        read_counts(save_file(gzip.compress(frame.write_ndjson().encode()), "t.jsonl.gz")).rows()
        == EXPECTED_COUNTS
    )


def write_workbook(save_file, **sheets):
    with xlsxwriter.Workbook(save_file("", "t.xlsx")) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows, 2):
                sheet.write_row(row_index, 1, row)
    return "t.xlsx"


def test_a_workbook_keeps_ids_small_numbers_and_row_numbers(save_file):
    rows = [["Title"], [], ["arm", "p"], ["007", 1.25e-12], [], [7, 0.0123456789012]]
    table = read_table(write_workbook(save_file, Notes=[["Read me"]], Data=rows))
    assert table.text("arm").to_list() == ["007", "7"]
    assert table.numbers("p").to_list() == [1.25e-12, 0.0123456789012]
    with pytest.raises(KujiError, match=r"t\.xlsx, sheet 'Data', row 8, column 'arm': '7' is odd"):
        table.reject(table.text("arm") == "7", "arm", "is odd")


def test_a_list_is_found_among_sheets_and_below_names_of_column_groups(save_file):
    rows = [["Contact", None, "Details"], ["email", "name", "age"], ["ann@x.org", "Ann", 31]]
    table = read_table(write_workbook(save_file, Notes=[["Read me"], ["Ask Bob"]], List=rows))
    assert table.text("email").to_list() == ["ann@x.org"]


@pytest.mark.parametrize("first_column", [0, 2])
def test_error_values_of_a_workbook_are_not_blank_rewards(save_file, first_column):
    with xlsxwriter.Workbook(save_file("", "t.xlsx")) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([["arm", None, "sent", "ctr", "clicks"], ["a", None, 100, 0.05, 5]], 1):
            sheet.write_row(index, first_column, row)
        sheet.write_row(3, first_column, ["b", None, 0])
        sheet.write_formula(3, first_column + 3, "=1/0", None, "#DIV/0!")
        sheet.write_formula(3, first_column + 4, "=NA()", None, "#N/A")
    with pytest.raises(KujiError, match="row 4, column 'clicks': '#N/A' is not a number"):
        read_counts("t.xlsx")
    assert read_counts("t.xlsx", reward="ctr").rows() == [("a", 100, 5), ("b", 0, 0)]


def test_two_sheets_of_data_are_ambiguous(save_file):
    rows = [["arm", "reward"], ["a", 1]]
    with pytest.raises(KujiError, match="sheets 'May' and 'June'"):
        read_table(write_workbook(save_file, May=rows, June=rows))


@pytest.mark.parametrize("clicks", [250, 645])
def test_an_arm_called_total_is_not_dropped(save_file, clicks):
    assert read_counts(save_file(f"{CLEAN_CSV}Total,10000,{clicks}\n")).rows() == [
        *EXPECTED_COUNTS,
        ("Total", 10000, clicks),
    ]


MALFORMED_FILES = [
    ("t.csv", "", "t.csv is empty"),
    ("t.csv", "\ufeff,,\n", "t.csv is empty"),
    ("t.csv", "arm,clicks", "t.csv has no rows"),
    ("t.csv", bytes(range(256)), "not text in a known encoding"),
    ("t.csv", "arm,clicks,clicks\nA,1,0\n", "'clicks (column 2)' and 'clicks (column 3)' could each be"),
    ("t.csv", CLEAN_CSV.replace("B,10000", "B,10,000"), "line 3: 4 cells under a header of 3"),
    ("t.csv", CLEAN_CSV.replace("10000", "10,000"), "line 2: 4 cells under a header of 3"),
    ("t.csv", CLEAN_CSV.replace("B,10000", "B"), "line 3, column 'clicks': '(the row has too few cells)'"),
    ("t.csv", CLEAN_CSV.replace("B", '"B'), "line 3: a quotation mark is out of place"),
    ("t.csv", CLEAN_CSV.replace("A", '"A').replace("C", '"C'), "line 2: a quotation mark is out of place"),
    ("t.csv", "email,name\nann@x.org,Lee, Ann\n", "line 2: 3 cells under a header of 2"),
    ("t.csv", CLEAN_CSV.replace("10000", "10.000"), "'10.000' could be thousands or a decimal"),
    ("t.csv", CLEAN_CSV + "Total,31000,700\n", "line 5, column 'arm': 'Total' looks like a totals row"),
    ("t.csv", 'Title\n\narm,reward\n"two\nlines",1\n\nB,x\nC,y\n', "line 7, column 'reward': 'x' is not a"),
    ("t.csv", "arm,reward\n春,1\n".encode() + "秋,1\n".encode() * 9 + b"\x8f\x74,1\n", "line 12: not UTF-8"),
    ("t.csv.gz", gzip.compress(CLEAN_CSV.encode())[:-12], "damaged gzip file"),
    ("t.xlsx", "PK\x03\x04 cut short", "not an Excel workbook"),
    ("t.parquet", "PAR1 cut short", "not a Parquet file"),
    ("t.jsonl", '{"arm": "a", "reward": 1}\n\n{"arm": ', "line 3: not one valid JSON object"),
    ("t.jsonl", '{"arm": "a", "reward": true}\n\n{"arm": "b", "reward": 2}\n', "line 3, column 'reward'"),
]


@pytest.mark.parametrize(
    ("name", "content", "cause"), MALFORMED_FILES, ids=[cause for *_, cause in MALFORMED_FILES]
)
def test_a_malformed_file_raises_a_one_line_error_that_names_the_cause(save_file, name, content, cause):
    with pytest.raises(KujiError) as error:
        read_counts(save_file(content, name))
    assert str(error.value).startswith(name)
    assert cause in str(error.value)
    assert "\n" not in str(error.value)


def test_a_missing_file_and_a_directory(tmp_path):
    with pytest.raises(KujiError, match="No such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(KujiError, match="it is a directory"):
        read_table(tmp_path)


def test_repeated_and_unnamed_columns_do_not_matter_unless_used(save_file):
    path = save_file("arm,Note,sent,,clicks,Note,clicks,column 4\nA,x,10,?,1,y,1,a\nB,z,10,#REF!,2,z,2,b\n")
    assert read_counts(path).rows() == [("A", 10, 1), ("B", 10, 2)]
    table = read_table(path, verbatim=True)
    assert table.frame.row(0) == ("A", "x", "10", "?", "1", "y", "a")
    assert table.text("Note (column 6)").to_list() == ["y", "z"]
    with pytest.raises(KujiError, match=r"Note \(column \d\)"):
        table.text("Note")


def test_repeated_columns_of_a_pandas_frame():
    rows = [[10, 1, 1, "x", "y"], [10, 2, 2, "x", "z"]]
    frame = pd.DataFrame(rows, pd.Index(["A", "B"], name="arm"), ["sent", "clicks", "clicks", "note", "note"])
    assert read_counts(frame).rows() == [("A", 10, 1), ("B", 10, 2)]


@pytest.fixture
def filtered_workbook(save_file):
    with xlsxwriter.Workbook(save_file("", "t.xlsx")) as workbook:
        workbook.add_worksheet("Empty")
        sheet = workbook.add_worksheet("A & B")
        rows = [["arm", "sent", "clicks"], ["A", 10, 1], ["B", 10, 2], ["C", 10, 3], [], ["Total", 30, 6]]
        for row_index, row in enumerate(rows, 1):
            sheet.write_row(row_index, 1, row)
        for row_index in 3, 5:
            sheet.set_row(row_index, options={"hidden": True})
    return "t.xlsx"


def test_hidden_rows_need_an_option(filtered_workbook):
    with pytest.raises(
        KujiError, match=r"1 hidden row, from sheet 'A & B', row 4.*--hidden-rows.*--no-hidden-rows"
    ):
        read_table(filtered_workbook)


@pytest.mark.parametrize(("hidden_rows", "arms", "note"), [(True, "ABC", "with"), (False, "AC", "without")])
def test_hidden_rows_are_included_or_excluded(filtered_workbook, hidden_rows, arms, note):
    table = read_table(filtered_workbook, hidden_rows=hidden_rows)
    assert table.text("arm").to_list() == list(arms)
    assert table.notes == (f"{note} 1 hidden row", "without 1 totals row ('Total')")
    assert table.row_location(len(arms) - 1) == "sheet 'A & B', row 5"
