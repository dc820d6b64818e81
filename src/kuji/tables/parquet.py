"""Reads Parquet files, after checking the sizes in their footer, which Polars does not expose."""

import io
from typing import Any, BinaryIO

import polars as pl

from kuji.errors import KujiError
from kuji.tables import limits
from kuji.tables.content import get_size, seek_to_start
from kuji.tables.table import Table

# Field ids in parquet.thrift.
_ROW_COUNT, _ROW_GROUPS, _COLUMN_CHUNKS, _CHUNK_METADATA, _VALUE_COUNT, _UNCOMPRESSED_BYTES = 3, 4, 1, 3, 5, 6
# Types in Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _INT16, _INT32, _INT64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_TRAILER_BYTES = 8  # the footer's length, and the signature


def read_parquet(content: BinaryIO, source: str) -> Table:
    damaged = KujiError(f"{source} is damaged or not a Parquet file")
    try:
        footer = _read_footer(content)
        chunks = [chunk[_CHUNK_METADATA] for group in footer[_ROW_GROUPS] for chunk in group[_COLUMN_CHUNKS]]
        value_count = sum(abs(chunk[_VALUE_COUNT]) for chunk in chunks)  # each element of a list counts
        expanded_bytes = sum(abs(chunk[_UNCOMPRESSED_BYTES]) for chunk in chunks)
        row_count, column_count = abs(footer[_ROW_COUNT]), len(chunks) // max(len(footer[_ROW_GROUPS]), 1)
    except LookupError, TypeError, ValueError, OverflowError, RecursionError:
        raise damaged from None
    limits.check_shape(row_count, column_count, source)
    if value_count > limits.MAX_CELLS:
        raise KujiError(f"{source} has {value_count:,} values: the limit is {limits.MAX_CELLS:,} cells")
    limits.check_expansion(expanded_bytes, get_size(content), source)
    try:
        return Table(pl.read_parquet(seek_to_start(content)), source)
    except pl.exceptions.PolarsError, pl.exceptions.PanicException:
        raise damaged from None


def _read_footer(content: BinaryIO) -> Any:
    footer_end = content.seek(max(get_size(content) - _TRAILER_BYTES, 0))
    length = int.from_bytes(content.read(4), "little")
    content.seek(max(footer_end - length, 0))
    return _read_value(io.BytesIO(content.read(length)), _STRUCT)


def _read_value(stream: BinaryIO, value_type: int) -> Any:
    """Read a Thrift value. A struct becomes a dict by field id."""
    if _INT16 <= value_type <= _INT64:
        zigzag = _read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if value_type == _STRUCT:
        fields, field_id = {}, 0
        while header := stream.read(1)[0]:
            id_delta, field_type = divmod(header, 16)
            field_id = field_id + id_delta if id_delta else _read_value(stream, _INT16)
            fields[field_id] = (
                field_type == _TRUE if field_type <= _FALSE else _read_value(stream, field_type)
            )
        return fields
    if value_type in (_LIST, _SET):
        length, element_type = divmod(stream.read(1)[0], 16)
        return [
            _read_value(stream, element_type) for _ in range(length if length < 15 else _read_varint(stream))
        ]
    if value_type == _BINARY:
        return stream.read(_read_varint(stream))
    return stream.read({_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[value_type])[0]


def _read_varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a varint is longer than 64 bits")
