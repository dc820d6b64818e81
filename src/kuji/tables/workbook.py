"""Reads Excel workbooks."""

import zipfile
import zlib
from typing import BinaryIO
from xml.etree.ElementTree import ParseError

import numpy as np
import polars as pl
lazy import fastexcel

from kuji.errors import KujiError
from kuji.tables import limits
from kuji.tables.annotations import contains_email_address, is_key
from kuji.tables.content import get_size, seek_to_start
from kuji.tables.headers import HEADER_SEARCH_ROWS, apply_header, find_header_index, format_row_count
from kuji.tables.roles import infer_role
from kuji.tables.table import Table
from kuji.tables.totals import drop_totals_rows
from kuji.tables.workbook_markers import WorkbookMarkers, find_workbook_markers
from kuji.tables.xlsx_scan import SheetScan, scan_workbook

_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ParseError,
    LookupError,
    UnicodeError,
)


def read_workbook(content: BinaryIO, source: str, hidden_rows: bool | None) -> Table:
    """Read the only visible sheet with data or, among several, the only one with usual names or addresses."""
    try:
        scans = _scan_archive(content, source)
        workbook = fastexcel.read_excel(seek_to_start(content).read())
        names = workbook.sheet_names if scans is None else scans
        sheets = {name: cells for name in names if (cells := _read_sheet(workbook, name)) is not None}
    except (fastexcel.FastExcelError, *_ARCHIVE_ERRORS):
        raise KujiError(f"{source} is damaged, locked with a password or not an Excel workbook") from None
    name, header_index = _select_sheet(sheets, source)
    if scans is not None:
        sheets[name] = _restore_error_values(sheets[name], scans[name].error_cells)
    header, body_start = sheets[name].row(header_index), header_index + 1
    body = Table(
        sheets[name][body_start:], source, lambda index: f"sheet {name!r}, row {body_start + index + 1}"
    )
    limits.check_cell_lengths(body)
    if scans is None:
        return _read_unscanned_sheet(apply_header(header, body), find_workbook_markers(content), hidden_rows)
    is_hidden = pl.Series(np.isin(np.arange(len(body)) + body_start, scans[name].hidden_rows))
    if is_hidden.any():
        is_hidden &= body.frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    if is_hidden.any():
        body = _apply_hidden_rows(body, is_hidden, hidden_rows)
    # A SUM includes hidden rows, and a SUBTOTAL does not.
    return drop_totals_rows(apply_header(header, body), is_partial=is_hidden.any())


def _read_unscanned_sheet(table: Table, markers: WorkbookMarkers, hidden_rows: bool | None) -> Table:
    """Outside .xlsx, hidden rows and error values can be detected but not located."""
    if markers.may_have_hidden_rows:
        if not hidden_rows:
            raise KujiError(
                f"{table.source} may have hidden rows: give --hidden-rows to include them, or save the "
                "workbook as .xlsx to leave them out"
            )
        table = table.with_note("with any hidden rows")
    table = drop_totals_rows(table)
    for column in table.columns if markers.may_have_errors else ():
        if infer_role(column) != "rate" and table.is_numeric(column):
            problem = "may be an error value such as #REF!: write a number, or save the workbook as .xlsx"
            table.reject(table.frame[column].is_null(), column, problem)
    return table


def _scan_archive(content: BinaryIO, source: str) -> dict[str, SheetScan] | None:
    """Check the limits, and return the scan of each visible sheet, or None unless the format is .xlsx."""
    if not zipfile.is_zipfile(content):
        return None
    with zipfile.ZipFile(content) as archive:
        limits.check_expansion(sum(info.file_size for info in archive.infolist()), get_size(content), source)
        return (
            scan_workbook(archive, source)
            if "xl/workbook.xml" in map(str.lower, archive.namelist())
            else None
        )


def _select_sheet(sheets: dict[str, pl.DataFrame], source: str) -> tuple[str, int]:
    """Return the name of the sheet with the table, and the index of its header."""
    if not sheets:
        raise KujiError(f"{source} is empty")
    header_indices = {
        name: find_header_index(cells.head(HEADER_SEARCH_ROWS).rows(), source)
        for name, cells in sheets.items()
    }
    recognized = [name for name, cells in sheets.items() if _is_recognized(cells[header_indices[name] :])]
    candidates = recognized or list(sheets)
    if len(candidates) > 1:
        names = " and ".join(map(repr, candidates))
        raise KujiError(f"{source}: sheets {names} each hold a table: save the one to read by itself")
    return candidates[0], header_indices[candidates[0]]


def _is_recognized(rows: pl.DataFrame) -> bool:
    """Whether the header has a usual name, or the row below it an e-mail address."""
    addresses = (cell for row in rows[1:2].rows() for cell in row if contains_email_address(cell or ""))
    return any(infer_role(cell or "") for cell in rows.row(0)) or any(map(is_key, addresses))


def _apply_hidden_rows(body: Table, is_hidden: pl.Series, hidden_rows: bool | None) -> Table:
    description = format_row_count(int(is_hidden.sum()), "hidden")
    if hidden_rows is None:
        raise KujiError(
            f"{body.source} has {description}, from {body.row_location(is_hidden.arg_true()[0])}: give "
            "--hidden-rows to include hidden and filtered rows, or --no-hidden-rows to leave them out"
        )
    if hidden_rows:
        return body.with_note(f"with {description}")
    return body.drop_rows(is_hidden).with_note(f"without {description}")


def _read_sheet(workbook: fastexcel.ExcelReader, name: str) -> pl.DataFrame | None:
    """Return all of a sheet's rows as strings, or None if it is hidden or empty."""
    sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string", whitespace_as_null=True)
    strings, is_visible = sheet.to_polars(), sheet.visible == "visible"
    del sheet  # it holds a copy of every cell
    if not is_visible or all(cells.is_null().all() for cells in strings):
        return None
    # fastexcel rounds strings to nine decimals, which would turn a small probability into 0.
    floats = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    columns = [
        values.cast(pl.String).zip_with(text.cast(pl.Float64, strict=False) != values, text)
        for text, values in zip(strings, floats, strict=True)
    ]
    return pl.DataFrame(columns)


def _restore_error_values(cells: pl.DataFrame, error_cells: pl.DataFrame) -> pl.DataFrame:
    """fastexcel returns null for a value such as #REF!, which would then count as 0."""
    error_cells = error_cells.filter(
        pl.col("row").is_between(0, cells.height - 1), pl.col("column").is_between(0, cells.width - 1)
    )
    for (column_index,), errors in error_cells.group_by("column"):
        column = cells.to_series(column_index)
        cells = cells.with_columns(column.fill_null(column.clone().scatter(errors["row"], errors["error"])))
    return cells
