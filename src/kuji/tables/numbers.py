"""Parses formatted numbers, such as 12,345 or 12.345,6 or 2.3% or €5 or yes."""

import polars as pl

CURRENCY_PATTERN = r"\p{Sc}|円|\b(?:usd|eur|gbp|jpy|chf)\b"
_BOOLEAN_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "はい": "1", "いいえ": "0"}
_TO_ASCII = dict(zip("０１２３４５６７８９．，％＋－−’", "0123456789.,%+--'", strict=True))


def _build_number_pattern(decimal_mark: str, thousands_mark: str) -> str:
    separator = rf"[{thousands_mark}\s']"
    grouped = rf"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{2,3}})*{separator}[0-9]{{3}}"
    plain = rf"(?:[0-9]+[{decimal_mark}]?[0-9]*|[{decimal_mark}][0-9]+)(?:e[+-]?[0-9]+)?(?:\s*%)?"
    return rf"^[+-]?\s*(?:{plain}|{grouped}(?:[{decimal_mark}][0-9]+)?)$"


def _build_number_parser(decimal_mark: str, thousands_mark: str) -> pl.Expr:
    text = pl.col("normalized")
    digits = text.str.replace_all(rf"[{thousands_mark}\s']", "").str.replace(decimal_mark, ".", literal=True)
    # As an exponent, 2.3% is exactly 0.023; division by 100 would differ in the last bit.
    value = digits.str.replace("%", "e-2", literal=True).cast(pl.Float64, strict=False)
    return pl.when(text.str.contains(_build_number_pattern(decimal_mark, thousands_mark))).then(value)


_NORMALIZED_CELL = (
    pl.col("cell")
    .str.to_lowercase()
    .str.replace_many(_TO_ASCII)
    .str.replace(CURRENCY_PATTERN, "")
    .str.strip_chars()
    .str.replace(r"^\((.+)\)$", "-$1")  # accounting notation for a negative number
    .replace(_BOOLEAN_WORDS)
)
_PARSERS = {"point": _build_number_parser(".", ","), "comma": _build_number_parser(",", ".")}


def parse_with_both_marks(cells: pl.Series) -> pl.DataFrame:
    """Return each distinct `cell`, with its value under a decimal `point` and under a decimal `comma`."""
    distinct = cells.drop_nulls().unique(maintain_order=True).to_frame("cell")
    return distinct.lazy().with_columns(normalized=_NORMALIZED_CELL).select("cell", **_PARSERS).collect()


def find_required_marks(parsed: pl.DataFrame) -> set[str]:
    """Return the decimal marks that some cell requires: "point" for 0.5, "comma" for 2,3, none for 1,234."""
    fits_point, fits_comma = parsed["point"].is_not_null(), parsed["comma"].is_not_null()
    requirements = {"point": fits_point & ~fits_comma, "comma": fits_comma & ~fits_point}
    return {mark for mark, is_required in requirements.items() if is_required.any()}


def flag_numbers(cells: pl.Series) -> pl.Series:
    """Flag the cells that are numbers under either decimal mark."""
    is_number = pl.col("point").is_not_null() | pl.col("comma").is_not_null()
    return cells.is_in(parse_with_both_marks(cells).filter(is_number)["cell"].implode()).fill_null(False)
