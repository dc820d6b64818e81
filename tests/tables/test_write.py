import resource
import tempfile

import numpy as np
import polars as pl
import pytest

from kuji.errors import KujiError
from kuji.tables import read_table, write_csv
from kuji.tables.write import FORMATS, write_table


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    arms = pl.Series(["=1+1", "@home", " +A1", "-5", None], dtype=pl.Categorical)
    write_csv(pl.DataFrame({"=arm": arms, "x": [-1, 2, 3, 4, 5]}), tmp_path / "t.csv")
    lines = (tmp_path / "t.csv").read_text().splitlines()
    assert lines == ["'=arm,x", "'=1+1,-1", "'@home,2", "' +A1,3", "-5,4", ",5"]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_text_survives_a_round_trip(tmp_path, name):
    units = ["@bob", "'@bob", "'tis", "-10% off, today", "007", "+8190"]
    write_csv(pl.DataFrame({"@unit": units}), tmp_path / name)
    assert read_table(tmp_path / name).text("@unit").to_list() == units


def test_an_invalid_path_or_column_type_is_rejected(tmp_path):
    with pytest.raises(KujiError, match="No such file"):
        write_csv(pl.DataFrame({"x": [1]}), tmp_path / "absent" / "t.csv")
    with pytest.raises(KujiError, match="cannot hold column 'x'"):
        write_csv(pl.DataFrame({"x": [[1]]}), tmp_path / "t.csv")


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_failed_write_is_one_line_and_leaves_no_file(tmp_path, monkeypatch, file_format):
    """A limit on the size of files fails a write as a full disk does."""
    frame = pl.DataFrame({"x": np.random.default_rng(0).random(5_000)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    write_csv(frame.head(), tmp_path / f"t{file_format}")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, original_limits[1]))
    try:
        with pytest.raises(KujiError, match=r"^cannot write \S+: File too large.*$"):
            write_csv(frame, tmp_path / f"t{file_format}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert [len(read_table(path)) for path in tmp_path.iterdir()] == [5]


@pytest.mark.parametrize(
    ("name", "raw", "has_mark"), [("春", False, True), ("春", True, False), ("a", False, False)]
)
def test_text_beyond_ascii_gets_a_byte_order_mark_for_excel(tmp_path, name, raw, has_mark):
    path = tmp_path / "out.csv"
    write_table(pl.DataFrame({"arm": [name], "count": [1]}), path, raw=raw)
    assert path.read_text("utf-8") == "\ufeff" * has_mark + f"arm,count\n{name},1\n"
    assert read_table(path).text("arm").to_list() == [name]
