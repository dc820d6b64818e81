import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from kuji.errors import KujiError
from kuji.tables import read_table


def build_table_with_columns(*names):
    return read_table({name: [1] for name in names})


def test_roles_are_found_by_usual_name_or_as_named():
    table = build_table_with_columns("Subject Line", "Revenue ($)", "ＣＴＲ", "My Column")
    assert [table.find(role) for role in ("arm", "reward", "rate", "count")] == [
        *table.columns[:3],
        None,
    ]
    assert table.require("count", "mycolumn") == "My Column"
    assert build_table_with_columns("clicks", "Reward", "revenue").find("reward") == "Reward"


def test_role_errors_name_the_fix():
    table = build_table_with_columns("clicks", "conversions")
    with pytest.raises(KujiError, match="'clicks' and 'conversions' could each be the reward column"):
        table.find("reward")
    with pytest.raises(KujiError, match="did you mean 'clicks'"):
        table.find("reward", "clikcs")
    with pytest.raises(KujiError, match="no arm column among 'clicks', 'conversions'"):
        table.require("arm")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["TRUE", "no", "Yes", "0"], [1, 0, 1, 0]),
        (["12,345", "7"], [12345, 7]),
        (["1,234", "2,5"], [1.234, 2.5]),
        (["1.234", "1.234,5"], [1234, 1234.5]),
        (["1.234", "2"], [1.234, 2]),
        (["0,125", "1e-3"], [0.125, 0.001]),
        (["2.3%", "50 %"], [0.023, 0.5]),
        (["2,345%"], [0.02345]),
        (["$1,200.50", "-$3", "($4.00)", " 5 "], [1200.5, -3, -4, 5]),
        (["１，２００円", "−3", "1'000", "1,23,456"], [1200, -3, 1000, 123456]),
        ([True, 2, 0.5, np.int64(3)], [1, 2, 0.5, 3]),
    ],
)
def test_formatted_numbers_are_parsed(cells, expected):
    table = read_table({"x": cells})
    assert table.is_numeric("x")
    assert table.numbers("x").dtype == pl.Float64
    assert table.numbers("x").to_list() == expected


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["1", "many", "few"], "'many' is not a number (and 1 more row)"),
        (["1", "1,2,3"], "'1,2,3' is not a number"),
        (["1", "inf"], "'inf' is not a finite number"),
        (np.array([1, np.nan]), "nan is not a finite number"),
        (["1", " "], "an empty cell needs a number"),
        (["1.5", "2,5", "3.5"], "'2,5' does not fit the column's decimal points"),
        (["$1", "€2"], "'€2' is in another currency"),
    ],
)
def test_invalid_numbers_are_rejected(cells, problem):
    with pytest.raises(KujiError) as error:
        read_table({"x": cells}).numbers("x")
    assert str(error.value) == f"table, row 2, column 'x': {problem}"


def test_other_columns_determine_the_decimal_mark(save_file):
    assert read_table(save_file("x;y\n1.234;0,5\n")).numbers("x").to_list() == [1234]
    assert read_table(save_file("x;y\n1.234;0.5\n")).numbers("x").to_list() == [1.234]
    with pytest.raises(KujiError, match="could be thousands or a decimal"):
        read_table(save_file("x;y\n1.234;5\n")).numbers("x")


def test_missing_numbers_are_allowed_on_request():
    assert read_table({"x": ["1", "", None]}).numbers("x", missing=True).to_list() == [1, None, None]
    assert read_table({"x": [None]}).numbers("x", missing=True).to_list() == [None]


def test_categories_are_not_numeric():
    table = read_table({"late": ["1"] * 300 + ["x"], "gap": ["1"] * 300 + ["N/A"], "none": [""] * 301})
    assert [table.is_numeric(column) for column in table.columns] == [False, True, False]


def test_reject_takes_a_numpy_mask():
    table = read_table({"p": [0.5, 1.4, 2.0, 3.0]})
    table.reject(np.zeros(4, bool), "p", "is above 1")
    with pytest.raises(KujiError, match=r"^table, row 2, column 'p': 1.4 is above 1 \(and 2 more rows\)$"):
        table.reject(table.numbers("p").to_numpy() > 1, "p", "is above 1")


@pytest.mark.parametrize(
    "source",
    [
        pl.DataFrame({"id": ["7", None], "x": [1, 2]}),
        pd.DataFrame({"id": ["7", np.nan], "x": [1, 2]}),
        pd.DataFrame({"id": [7, np.nan], "x": [1, "2"]}),
        pd.DataFrame({"id": pd.Categorical(["7", None]), "x": [1, 2]}).set_index("id"),
        {"id": ["7", float("nan")], "x": np.array([1, 2])},
        {"id": pd.Series(["7", None]), "x": range(1, 3)},
        [{"id": 7, "x": 1}, {"x": 2.0}],
    ],
)
def test_in_memory_sources_are_equivalent(source):
    table = read_table(source)
    assert (table.columns, len(table)) == (["id", "x"], 2)
    assert table.text("id").to_list() == ["7", None]
    assert table.numbers("x").to_list() == [1, 2]


def test_a_float_column_is_not_copied():
    values = np.arange(5.0)
    assert np.shares_memory(read_table({"x": values}).numbers("x").to_numpy(), values)


def test_pandas_and_excel_need_no_pyarrow(tmp_path):
    script = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "pyarrow" else find_spec(name, *rest)
import pandas as pd, polars as pl
from kuji.tables import read_table
table = read_table(pd.DataFrame({"a": ["x", None], "n": pd.array([7, None]), "c": pd.Categorical([1, None])}))
assert [table.text(name).to_list() for name in "anc"] == [["x", None], ["7", None], ["1", None]]
pl.DataFrame({"x": [1.5]}).write_excel("t.xlsx")
assert read_table("t.xlsx").numbers("x").to_list() == [1.5]
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (None, "not NoneType"),
        ([[1, 2]], "row 1: a row must be a dict"),
        ({"a": "xy"}, "must be a list or an array"),
        ({"a": np.ones((2, 2, 2))}, "must have one dimension"),
        ({"a": [1], "b": [1, 2]}, "'a' has 1 values and 'b' has 2"),
    ],
)
def test_invalid_sources_are_rejected(source, problem):
    with pytest.raises(KujiError, match=problem):
        read_table(source)


def test_pandas_intervals_and_periods_are_categories():
    months = pd.period_range("2030-01", periods=3, freq="M")
    table = read_table(pd.DataFrame({"age": pd.cut([5, 30, 99], [0, 18, 65]), "month": months}))
    assert table.read_categories("age").to_list() == ["(0, 18]", "(18, 65]", None]
    assert table.read_categories("month").to_list() == ["2030-01", "2030-02", "2030-03"]
    assert not table.is_numeric("age")
    assert read_table({"age": pd.cut([5], [0, 18])}).text("age").to_list() == ["(0, 18]"]


@pytest.mark.parametrize(
    "values", [[2, 0, 2, 0], [3] * 300 + [1, 0], [5, -1, 5], [1, None, 0], [7, 10**12]], ids=len
)
def test_integer_categories_are_in_first_seen_order(values):
    categories = read_table({"arm": values}).read_categories("arm")
    expected = [None if value is None else str(value) for value in values]
    assert (categories.name, categories.to_list()) == ("arm", expected)
    assert categories.dtype.categories.to_list() == list(filter(None, dict.fromkeys(expected)))
