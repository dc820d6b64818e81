"""Selects fonts that have the glyphs for user-supplied names."""

import functools
import re
from pathlib import Path

from matplotlib import font_manager

_DEFAULT_FAMILY = "DejaVu Sans"
_CJK_FAMILIES = (
    "Noto Sans CJK JP",
    "Noto Sans JP",
    "Source Han Sans JP",
    "Hiragino Sans",
    "Yu Gothic",
    "Meiryo",
    "IPAexGothic",
    "IPAGothic",
    "TakaoGothic",
    "MS Gothic",
    "Arial Unicode MS",
    "WenQuanYi Zen Hei",
)
_CJK_FILE_PATTERN = re.compile(r"NotoSans(CJK|JP)|SourceHanSans|ipaexg|ipag", re.IGNORECASE)
# Matplotlib's final fallback. It warns for each glyph taken from this font, unless the font was requested.
_PLACEHOLDER_FAMILY = "Last Resort High-Efficiency"


def select_font_families(text: str) -> list[str]:
    """Return the font families to try for each character of `text`, in order."""
    return [_DEFAULT_FAMILY] if text.isascii() else [_DEFAULT_FAMILY, *_find_fallback_families()]


@functools.cache
def _find_fallback_families() -> tuple[str, ...]:
    """Return installed families only, because Matplotlib logs each lookup of a missing one."""
    if not _filter_installed(_CJK_FAMILIES):
        # Matplotlib's font cache lacks fonts that were installed after its first run.
        for path in font_manager.findSystemFonts():
            if _CJK_FILE_PATTERN.match(Path(path).name):
                font_manager.fontManager.addfont(path)
    return (*_filter_installed(_CJK_FAMILIES)[:1], *_filter_installed((_PLACEHOLDER_FAMILY,)))


def _filter_installed(families: tuple[str, ...]) -> list[str]:
    installed_families = font_manager.get_font_names()
    return [family for family in families if family in installed_families]
