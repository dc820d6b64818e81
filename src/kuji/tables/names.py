"""Compares the names of arms and categories as a reader would, ignoring differences that are invisible."""

import re
import unicodedata
from collections.abc import Iterable

import polars as pl

from kuji.tables.table import Table, get_category_names

# The soft hyphen, zero-width spaces, direction marks and the byte order mark. Joiners change how text looks.
_INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def normalize_name(name: str) -> str:
    """Compose accents, remove invisible characters, and reduce each run of whitespace to one space."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", name)).split())


def match_names(names: Iterable[str], known_names: Iterable[str]) -> list[str]:
    """Return each name as `known_names` spells it. One that matches none of them is unchanged."""
    exact_names = dict.fromkeys(known_names)
    spellings = {normalize_name(name): name for name in exact_names}
    return [name if name in exact_names else spellings.get(normalize_name(name), name) for name in names]


def read_names(table: Table, column: str) -> pl.Series:
    """As `Table.read_categories`, but merge the values that look the same, and make blank ones null."""
    categories = table.read_categories(column)
    keys = {name: normalize_name(name) for name in get_category_names(categories)}
    spellings: dict[str, str] = {}
    for name, key in keys.items():
        if key and (key not in spellings or name == key):
            spellings[key] = name
    if len(spellings) == len(keys):
        return categories
    merged_names = pl.Series(
        [spellings.get(key) for key in keys.values()], dtype=pl.Enum(list(spellings.values()))
    )
    return merged_names.gather(categories.to_physical()).alias(categories.name)
