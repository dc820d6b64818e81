"""Converts text files to UTF-8."""

import codecs
import io
import reprlib
from collections.abc import Iterator
from typing import BinaryIO

lazy import chardet

from kuji.errors import KujiError
from kuji.tables.content import BLOCK_BYTES, HEAD_BYTES, iter_line_blocks, read_head, seek_to_start

# Files that are called by these names have the additional characters of Windows.
_SUPERSETS = {"shift_jis": "cp932", "gb2312": "gb18030", "gbk": "gb18030", "euc_kr": "cp949", "big5": "cp950"}
_MIN_UTF8_CHARACTERS = 8  # outside ASCII: no other encoding has that many by chance


class NotUtf8Error(Exception):
    """A file is not UTF-8. `sample` starts at its first invalid line."""

    def __init__(self, sample: bytes) -> None:
        self.sample = sample


def parse_encoding(encoding: str | None) -> str | None:
    """Return the name of Python's codec for `encoding`. Raises `KujiError` if there is none."""
    if encoding is None:
        return None
    try:
        io.TextIOWrapper(io.BytesIO(), encoding.strip()).read()  # rejects codecs such as base64
        name = codecs.lookup(encoding.strip()).name
    except LookupError, AttributeError, ValueError:
        examples = "utf-8, utf-16, shift_jis, gbk or windows-1252"
        raise KujiError(
            f"unknown encoding {reprlib.repr(encoding)}: give a name such as {examples}"
        ) from None
    return _SUPERSETS.get(name, name)


def check_utf8(content: BinaryIO, source: str, *, head_only: bool = False) -> None:
    """Raise `NotUtf8Error` for another encoding, and `KujiError` for UTF-8 text with invalid bytes."""
    if b"\0" in (head := read_head(content)):  # UTF-16 and UTF-32 can be valid UTF-8
        raise NotUtf8Error(head)
    decoder, character_count = codecs.getincrementaldecoder("utf-8")(), 0
    for line_count, block in [(0, head)] if head_only else iter_line_blocks(content, source):
        try:
            character_count += _count_non_ascii(
                decoder.decode(block, final=len(block) < HEAD_BYTES if head_only else not block)
            )
        except UnicodeDecodeError as error:
            valid_lines = error.object[: error.object.rfind(b"\n", 0, error.start) + 1]
            if character_count + _count_non_ascii(valid_lines.decode()) >= _MIN_UTF8_CHARACTERS:
                location = f"{source}, line {line_count + valid_lines.count(b'\n') + 1}"
                raise KujiError(f"{location}: not UTF-8 text, unlike the lines above: correct it") from None
            raise NotUtf8Error(error.object[len(valid_lines) :] + content.read(HEAD_BYTES)) from None


def detect_encoding(sample: bytes, source: str) -> str:
    era = chardet.EncodingEra.MODERN_WEB
    result = chardet.detect(sample, encoding_era=era, prefer_superset=True, no_match_encoding=None)
    if (encoding := parse_encoding(result["encoding"])) is None:
        raise KujiError(f"{source} is not text in a known encoding: give --encoding, or save it as CSV UTF-8")
    return encoding


def iter_utf8_blocks(content: BinaryIO, encoding: str, source: str) -> Iterator[bytes]:
    """Yield `content` as UTF-8. An error names the first line that is not text in `encoding`."""
    decoder, line_count = codecs.getincrementaldecoder(encoding)(), 0
    seek_to_start(content)
    while True:
        block, state, problem = content.read(BLOCK_BYTES), decoder.getstate(), "a NUL character is not text"
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError:
            decoder.setstate(state)
            decoder.errors, problem = "replace", f"not {encoding} text"
            text = decoder.decode(block, final=not block).partition("\ufffd")[0] + "\0"
        if "\0" in text:
            location = f"{source}, line {line_count + text.count('\n', 0, text.index('\0')) + 1}"
            raise KujiError(f"{location}: {problem}: correct it, or give the file's encoding with --encoding")
        if not block:
            return
        line_count += text.count("\n")
        yield text.encode(errors="replace")


def _count_non_ascii(text: str) -> int:
    return 0 if text.isascii() else len(text) - len(text.encode("ascii", "ignore"))
