"""`read_table`: detects a source's format and reads it as a `Table`."""

import codecs
import datetime as dt
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from kuji.errors import KujiError
from kuji.forks import check_polars_usable
from kuji.tables.content import open_content, read_head, spool_blocks
from kuji.tables.delimited import read_delimited
from kuji.tables.encodings import NotUtf8Error, check_utf8, detect_encoding, iter_utf8_blocks, parse_encoding
from kuji.tables.options import RowFilter, parse_timezone
from kuji.tables.table import Table
from kuji.tables.totals import drop_totals_rows
from kuji.tables.vowpal_wabbit import is_dsjson, is_text_log, read_dsjson, read_text_log
from kuji.validation import convert_value
lazy from kuji.tables.filters import filter_rows
lazy from kuji.tables.json_lines import read_json_lines
lazy from kuji.tables.memory import convert_to_frame
lazy from kuji.tables.parquet import read_parquet
lazy from kuji.tables.workbook import read_workbook

_PARQUET_SIGNATURE = b"PAR1\x15"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .xls


class Frame(Protocol):
    """A data frame of Polars, pandas or another library that Narwhals supports."""

    @property
    def columns(self) -> Any: ...


type TableLike = str | os.PathLike[str] | Table | Frame | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def read_table(
    source: TableLike,
    *,
    where: RowFilter | None = None,
    encoding: str | None = None,
    timezone: str | dt.tzinfo | None = None,
    hidden_rows: bool | None = None,
    percent: bool | None = None,
    verbatim: bool = False,
) -> Table:
    """Read a file or an in-memory table.

    >>> table = read_table({"Variant": ["a", "b"], "CTR": ["2,3%", "4%"]})
    >>> table.numbers(table.require("rate")).to_list()
    [0.023, 0.04]

    Args:
        source: The path of a CSV, TSV, Parquet, JSON Lines or Excel file, or of a Vowpal Wabbit log; a
            data frame; a dict of columns; a list of dicts; or a `Table`.
        where: Selects rows: `{"event": "click"}`, `"event=click"`, or a list of such text. Several values
            for one column are alternatives. Letter case is ignored.
        encoding: A text file's encoding. By default it is detected.
        timezone: The zone of times that have none, such as "UTC", "Asia/Tokyo" or "+09:00".
        hidden_rows: Whether a workbook's hidden rows are read. By default, a sheet that has any is an error.
        percent: Whether a rate without a percent sign is a percentage, so that a CTR of 0.2 is 0.2%. By
            default it is a fraction, unless the table contradicts that or makes it implausible.
        verbatim: Whether numbers in a text file keep their original text, for writing them out again.

    Returns:
        The table, without a file's titles, empty rows, totals and footers. `Table.notes` lists those.

    Raises:
        KujiError: The source is unreadable, malformed, ambiguous or past a limit. The message names the
            line or row.
    """
    check_polars_usable("reading a table")
    zone, encoding = parse_timezone(timezone), parse_encoding(encoding)
    hidden_rows = convert_value(hidden_rows, bool | None, "hidden_rows")
    percent = convert_value(percent, bool | None, "percent")
    if isinstance(source, str | os.PathLike):
        table = _read_file(expand_path(source), encoding, hidden_rows, verbatim)
    else:
        table = source if isinstance(source, Table) else Table(convert_to_frame(source))
        if where is not None:  # afterwards, the totals would not add up
            table = drop_totals_rows(table)
    if zone is not None:
        table = replace(table, timezone=zone)
    if percent is not None:
        table = replace(table, has_percentages=percent)
    return table if where is None else filter_rows(table, where)


def expand_path(source: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises on Excel's ~$book.xlsx


def is_table_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` has an extension, and one other than `.toml`. The file need not exist."""
    return Path(path).suffix.lower() not in ("", ".toml")


def _read_file(path: Path, encoding: str | None, hidden_rows: bool | None, verbatim: bool) -> Table:
    source, suffix = str(path), Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with open_content(path) as content:
            head = read_head(content)
            if not head.strip():
                raise KujiError(f"{source} is empty")
            if head.startswith(_PARQUET_SIGNATURE) or suffix == ".parquet":
                return drop_totals_rows(read_parquet(content, source))
            if head.startswith(_WORKBOOK_SIGNATURES) or suffix == ".xlsx":
                return read_workbook(content, source, hidden_rows)
            return drop_totals_rows(_read_text(content, source, suffix, encoding, verbatim))
    except OSError as error:
        problem = "it is a directory" if isinstance(error, IsADirectoryError) else error.strerror or error
        raise KujiError(f"cannot read {path}: {problem}") from None


def _read_text(content: BinaryIO, source: str, suffix: str, encoding: str | None, verbatim: bool) -> Table:
    if encoding is None:
        try:
            check_utf8(content, source, head_only=True)
            return _read_utf8(content, source, suffix, verbatim)
        except NotUtf8Error as error:
            encoding = detect_encoding(error.sample, source)
    with spool_blocks(iter_utf8_blocks(content, encoding, source)) as utf8_content:
        table = _read_utf8(utf8_content, source, suffix, verbatim)
    return table if encoding.startswith("utf-8") else table.with_note(f"decoded as {encoding}")


def _read_utf8(content: BinaryIO, source: str, suffix: str, verbatim: bool) -> Table:
    head = read_head(content).removeprefix(codecs.BOM_UTF8).lstrip()
    if is_dsjson(head):
        return read_dsjson(content, source)
    if is_text_log(head):
        return read_text_log(content, source)
    if head.startswith(b'{"') or suffix in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(content, source)
    return read_delimited(content, source, verbatim=verbatim)
