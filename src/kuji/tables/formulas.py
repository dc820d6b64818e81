"""Escaping with a leading apostrophe, which stops a spreadsheet from evaluating text as a formula."""

import polars as pl

# Text that already has the apostrophe gets another, so that unescaping is exact.
_FORMULA_PREFIX = r"'*(?:[\t\r]|\s*[=+\-@＝＋－＠])"
# A number, a phone number or a dash calls no function, and other programs need it unchanged.
_SAFE_TEXT = r"^(?:[+-][0-9]+(?:[.,][0-9]+)*(?:[eE][+-]?[0-9]+|%)?|\+[0-9](?:[ ().\-]{0,2}[0-9]){6,}|-)$"


def escape_formulas(text: pl.Series, *, is_hand_edited: bool = False) -> pl.Series:
    """With `is_hand_edited`, `text` is verbatim from a spreadsheet file, and may be escaped already."""
    needs_escape = text.str.contains(f"^{_FORMULA_PREFIX}")
    if not needs_escape.any():
        return text
    needs_escape &= ~text.str.contains(f"^'|{_SAFE_TEXT}" if is_hand_edited else _SAFE_TEXT)
    return ("'" + text).zip_with(needs_escape, text).alias(text.name)


def unescape_formulas(text: pl.Series) -> pl.Series:
    return text.str.replace(f"^'({_FORMULA_PREFIX})", "$1") if text.str.starts_with("'").any() else text
