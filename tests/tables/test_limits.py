import gzip
import json

import polars as pl
import pytest
import xlsxwriter

from kuji.errors import KujiError
from kuji.tables import limits, read_table
from kuji.tables.objects import decode_objects


def write_cells(save_file, cells):
    with xlsxwriter.Workbook(save_file("", "t.xlsx")) as workbook:
        sheet = workbook.add_worksheet()
        for row_index, column_index, value in cells:
            sheet.write(row_index, column_index, value)
    return "t.xlsx"


def test_a_sheet_with_a_distant_cell_is_rejected(save_file):
    with pytest.raises(KujiError, match="2 filled cells span 1,048,576 rows and 16,384 columns"):
        read_table(write_cells(save_file, [(0, 0, "arm"), (2**20 - 1, 2**14 - 1, " ")]))


def test_a_wide_sheet_is_read(save_file):
    cells = [(row, column, value) for column in range(1_002) for row, value in enumerate([f"x{column}", 1])]
    assert read_table(write_cells(save_file, cells)).frame.shape == (1, 1_002)


def test_expansion_is_limited(save_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES_AT_ANY_RATIO", 10**6)
    pl.DataFrame({"arm": ["a" * 10**7]}).write_parquet(save_file("", "t.parquet"), statistics=False)
    shared_strings = write_cells(save_file, [(row, 0, "a" * 30_000) for row in range(200)])
    for name in save_file(gzip.compress(b"a,1\n" * 10**6)), "t.parquet", shared_strings:
        with pytest.raises(KujiError, match="expands to more than 1,000,000 bytes and 100 times"):
            read_table(name)


def test_the_elements_of_lists_in_parquet_count_as_cells(save_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    pl.DataFrame({"vector": [[0.0] * 101]}).write_parquet(save_file("", "t.parquet"))
    with pytest.raises(KujiError, match="101 values"):
        read_table("t.parquet")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a," * 20_000 + "\n1\n", "the limit is 16,384"),
        ("a," * 10_000 + "\n" * 60_000, "the limit is 500,000,000 cells"),
        ("arm,text\nA," + "x" * 2 * 10**6, "line 2: a cell is longer than the limit of 1,000,000"),
        ("arm,text\n" + "A,x\n" * 300 + "A," + "x" * 2 * 10**6, "line 302: a cell is longer"),
        ('arm,text\nA,"x\n' + "A,x\n" * 300_000, "line 2: a cell is .* or a quotation mark is not closed"),
        ('{"a": 1}\n{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 2: JSON is nested deeper"),
        ("".join(f'{{"key{index}": 1}}\n' for index in range(20_000)), "the limit is 16,384"),
    ],
    ids=["columns", "cells", "first cell", "later cell", "quote", "nesting", "keys"],
)
def test_a_text_file_past_a_limit_is_rejected(save_file, content, cause):
    with pytest.raises(KujiError, match=cause):
        read_table(save_file(content))


def test_the_keys_of_json_cells_count_as_columns():
    with pytest.raises(KujiError, match=r"column 'p'.* the limit is 16,384"):
        decode_objects(pl.Series("p", [f'{{"key{index}": 1}}' for index in range(20_000)]))


def test_long_cells_and_vectors_are_within_the_limits(save_file):
    assert len(read_table(save_file("arm,text\nA," + "x" * 500_000)).text("text")[0]) == 500_000
    row = {"text": "[" * 200, "vector": [0.5] * 1_536, "pairs": [[1, 2]] * 200}
    assert json.loads(read_table(save_file(json.dumps(row))).text("vector")[0]) == row["vector"]
