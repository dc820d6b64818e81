"""Writes Excel worksheets. Strings go into text cells, which are never evaluated and keep their digits."""

import io
import tempfile
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO

import polars as pl
lazy import xlsxwriter

from kuji.tables.formulas import escape_formulas

_MAX_ROWS = 2**20 - 1
_MAX_COLUMNS = 2**14
_MAX_CHARACTERS = 2**15 - 1
_MAX_DIGITS = 11  # Excel displays a longer integer as 1.23E+11


def find_exceeded_limit(frame: pl.DataFrame, row_count: int) -> str | None:
    """Describe the limit that `row_count` rows like those of `frame` would exceed, if any."""
    if row_count > _MAX_ROWS or frame.width > _MAX_COLUMNS:
        return f"a sheet holds at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns"
    for cells in frame.select(pl.col(pl.String)):
        if (cells.str.len_chars() > _MAX_CHARACTERS).any():
            return f"a cell holds at most {_MAX_CHARACTERS:,} characters, and {cells.name!r} has more"
    return None


def write_sheet(pages: Iterable[pl.DataFrame], file: BinaryIO, *, is_hand_edited: bool) -> None:
    archive = io.BytesIO()
    # The rows are buffered on disk; only the compressed archive is in memory.
    with tempfile.TemporaryDirectory() as directory:
        options = {"constant_memory": True, "tmpdir": directory, "use_zip64": True, "nan_inf_to_errors": True}
        workbook = xlsxwriter.Workbook(archive, options)
        sheet = workbook.add_worksheet()
        try:
            _write_rows(sheet, pages, is_hand_edited)
            workbook.close()
        except (OSError, xlsxwriter.exceptions.FileCreateError) as error:
            cause = error if isinstance(error, OSError) else error.args[0]
            traceback.clear_frames(cause.__traceback__)  # closes XlsxWriter's ZipFile before `archive`
            raise OSError(f"{cause.strerror} in the temporary directory {tempfile.gettempdir()}") from None
        finally:
            for buffer_file in sheet.fh, sheet.row_data_fh:  # XlsxWriter leaves them open after an error
                with suppress(OSError):
                    buffer_file.close()
    file.write(archive.getbuffer())


def _write_rows(sheet: Any, pages: Iterable[pl.DataFrame], is_hand_edited: bool) -> None:
    sheet.add_write_handler(str, _write_text_cell)
    sheet.freeze_panes(1, 0)
    row_index = 0
    for page in pages:
        if row_index == 0:
            sheet.write_row(0, 0, page.columns)
        for row in pl.DataFrame([_convert_cells(cells, is_hand_edited) for cells in page]).iter_rows():
            row_index += 1
            sheet.write_row(row_index, 0, row)


def _convert_cells(cells: pl.Series, is_hand_edited: bool) -> pl.Series:
    if cells.dtype.is_float():
        return cells.fill_nan(None)
    if cells.dtype == pl.Boolean:
        return cells
    text = cells.cast(pl.String)
    if cells.dtype.is_integer() and not (text.str.len_bytes() > _MAX_DIGITS).any():
        return cells
    # `read_table` removes the apostrophe from text such as '=1, so only such text needs another.
    return text if is_hand_edited else escape_formulas(text).zip_with(text.str.starts_with("'"), text)


def _write_text_cell(sheet: Any, row_index: int, column_index: int, text: str, *_: object) -> Any:
    if text.startswith("<r>"):  # as one fragment, XlsxWriter would treat it as rich-text markup
        return sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:])
    return sheet.write_string(row_index, column_index, text) if text else 0
