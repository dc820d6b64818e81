"""A file's bytes, decompressed, as a seekable binary file. Polars memory-maps one that is on disk."""

import gzip
import io
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kuji.errors import KujiError
from kuji.tables import limits

HEAD_BYTES = 2**20
BLOCK_BYTES = 2**18
_GZIP_SIGNATURE = b"\x1f\x8b"
_MAX_BUFFER_BYTES = 2**27


@contextmanager
def open_content(path: Path) -> Iterator[BinaryIO]:
    """Open a file or a pipe, and decompress it if it is a gzip file."""
    with ExitStack() as stack:
        content: BinaryIO = stack.enter_context(path.open("rb"))
        if not path.is_file():  # a pipe can be read only once
            content = stack.enter_context(spool_blocks(_iter_stream_blocks(content, str(path))))
        if read_head(content, len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE:
            content = stack.enter_context(spool_blocks(_iter_gzip_blocks(content, str(path))))
        yield content


@contextmanager
def spool_blocks(blocks: Iterable[bytes]) -> Iterator[BinaryIO]:
    """Yield a file with `blocks`: in memory if it is small, and otherwise an anonymous temporary file."""
    blocks = iter(blocks)
    with io.BytesIO() as buffer:
        while buffer.tell() < _MAX_BUFFER_BYTES:
            if (block := next(blocks, None)) is None:
                yield buffer
                return
            buffer.write(block)
        with tempfile.TemporaryFile() as file:
            file.write(buffer.getvalue())
            buffer.close()
            file.writelines(blocks)
            file.flush()
            yield file


def seek_to_start(content: BinaryIO) -> BinaryIO:
    """Seek to the start, and return `content`. The seek to the end discards its read buffer."""
    get_size(content)
    content.seek(0)
    return content


def get_size(content: BinaryIO) -> int:
    return content.seek(0, io.SEEK_END)


def read_head(content: BinaryIO, byte_count: int = HEAD_BYTES) -> bytes:
    return seek_to_start(content).read(byte_count)


def iter_line_blocks(content: BinaryIO, source: str) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines and finally an empty one, each with the number of line feeds before it."""
    seek_to_start(content)
    line_count = 0
    while block := content.read(BLOCK_BYTES):
        line_end = content.readline(limits.MAX_LINE_BYTES)
        if len(line_end) == limits.MAX_LINE_BYTES and b"\r" not in line_end:
            location = f"{source}, line {line_count + block.count(b'\n') + 1}"
            raise KujiError(f"{location}: a line is longer than the limit of {limits.MAX_LINE_BYTES:,} bytes")
        block += line_end
        yield line_count, block
        line_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # beats bytes.count
    yield line_count, b""


def _iter_stream_blocks(stream: BinaryIO, source: str) -> Iterator[bytes]:
    byte_count = 0
    while block := stream.read(BLOCK_BYTES):
        byte_count += len(block)
        limits.check_expansion(byte_count, byte_count, source)
        yield block


def _iter_gzip_blocks(content: BinaryIO, source: str) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=seek_to_start(content), mode="rb") as file:
            while block := file.read(BLOCK_BYTES):
                limits.check_expansion(file.tell(), content.tell(), source)
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise KujiError(f"{source} is a damaged gzip file: {error}") from None
