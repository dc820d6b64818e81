"""JSON Lines files: one object on each line."""

import codecs
import re
from itertools import chain
from typing import BinaryIO

import msgspec
import numpy as np
import polars as pl

from kuji.errors import KujiError
from kuji.tables import limits
from kuji.tables.content import iter_line_blocks
from kuji.tables.encodings import check_utf8
from kuji.tables.table import Table

_OBJECT_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_NON_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


def read_json_lines(content: BinaryIO, source: str) -> Table:
    check_utf8(content, source)
    names: dict[str, None] = {}
    blank_line_numbers: list[int] = []
    row_count = 0
    for line_count, block in iter_line_blocks(content, source):
        objects = []
        for line_number, line in enumerate(_split_lines(block), line_count + 1):
            if line.strip():
                objects.append(_decode_line(line, source, line_number))
            else:
                blank_line_numbers.append(line_number)
        names |= dict.fromkeys(chain.from_iterable(objects))
        row_count += len(objects)
        limits.check_shape(row_count + len(blank_line_numbers), max(len(names), 1), source)

    def locate_row(row_index: int) -> str:
        line_number = row_index + 1
        for blank_line_number in blank_line_numbers:
            line_number += blank_line_number <= line_number
        return f"line {line_number}"

    content.seek(0)
    data = content.read().removeprefix(codecs.BOM_UTF8)
    try:
        # As strings, a column may mix true, 1 and "1", and long ids keep their digits.
        frame = pl.read_ndjson(data, schema=dict.fromkeys(names, pl.String))
    except pl.exceptions.PolarsError as error:
        raise KujiError(f"{source} cannot be read as JSON Lines: {str(error).splitlines()[0]}") from None
    table = Table(frame, source, locate_row)
    limits.check_cell_lengths(table)
    return table


def _split_lines(block: bytes) -> list[bytes]:
    return block.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n").split(b"\n")


def _decode_line(line: bytes, source: str, line_number: int) -> dict[str, msgspec.Raw]:
    if len(line) > limits.MAX_JSON_DEPTH and _is_too_deep(line):
        problem = f"JSON is nested deeper than the limit of {limits.MAX_JSON_DEPTH} levels"
        raise KujiError(f"{source}, line {line_number}: {problem}")
    try:
        return _OBJECT_DECODER.decode(line)
    except msgspec.DecodeError:
        raise KujiError(f"{source}, line {line_number}: not one valid JSON object") from None


def _is_too_deep(line: bytes) -> bool:
    if line.count(b"[") + line.count(b"{") <= limits.MAX_JSON_DEPTH:
        return False
    brackets = np.frombuffer(_STRING.sub(b"", line).translate(None, _NON_BRACKETS), np.uint8)
    return bool(_DEPTH_CHANGES[brackets].cumsum().max(initial=0) > limits.MAX_JSON_DEPTH)
