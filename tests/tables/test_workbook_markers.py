"""Hidden rows and error values outside .xlsx. xlwt wrote the .xls files, with the cells of `write_ods`."""

import zipfile
from pathlib import Path

import pytest

from kuji import KujiError
from kuji.tables import read_counts

EXPECTED_ROWS = [("a", 100, 2), ("b", 100, 3), ("c", 100, 0)]


def format_cell(value):
    if isinstance(value, int):
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
    return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'


def write_ods(path, kind):
    header, first, second, third = (
        "".join(map(format_cell, row))
        for row in [("ad", "views", "clicks"), ("a", 100, 2), ("b", 100, 3), ("c", 100)]
    )
    if kind == "error":
        third += (
            '<table:table-cell office:value-type="string" office:string-value="" calcext:value-type="error"/>'
        )
    attributes = ["", "", ' table:visibility="filter"' if kind == "hidden" else "", ""]
    rows = "".join(
        f"<table:table-row{attribute}>{cells}</table:table-row>"
        for attribute, cells in zip(attributes, (header, first, second, third), strict=True)
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:spreadsheet><table:table table:name="s">{rows}</table:table></office:spreadsheet>',
        )
    return path


@pytest.fixture(params=["xls", "ods"])
def get_workbook(request, tmp_path):
    if request.param == "xls":
        return lambda kind: Path(__file__).parent / "workbooks" / f"{kind}.xls"
    return lambda kind: write_ods(tmp_path / f"{kind}.ods", kind)


def test_a_plain_workbook_needs_no_option(get_workbook):
    assert read_counts(get_workbook("plain")).rows() == EXPECTED_ROWS


def test_hidden_rows_need_an_option(get_workbook):
    for hidden_rows in None, False:
        with pytest.raises(KujiError, match="give --hidden-rows"):
            read_counts(get_workbook("hidden"), hidden_rows=hidden_rows)
    assert read_counts(get_workbook("hidden"), hidden_rows=True).rows() == EXPECTED_ROWS


def test_an_error_value_is_not_zero(get_workbook):
    with pytest.raises(KujiError, match=r"row 4, column 'clicks'.*may be an error value"):
        read_counts(get_workbook("error"))
