"""Recognizes by their wording the rows that annotate a table: comments, export notes and totals labels."""

import re
from collections.abc import Sequence

type Row = Sequence[str | None]

_TOTAL = (
    r"(?:total(?:s|e|es|i|t)?|totaux|totaal|totais|gesamt|insgesamt|summe|summa|razem|celkem|toplam|итого|всего"
    r"|合計|合计|總計|总计|計|합계)"
)
_COMPOUND_TOTAL = (
    r"(?:(?:grand|sub|sous|overall|report)[ -]?totals?|total g[eé]n[eé]ral|total geral"
    r"|gesamt(?:summe|ergebnis)|zwischensumme|総合?計|小計|小计|총계|소계|총합계)"
)
# Polars and `re` both accept these patterns. An explicit label is no plausible name for an arm.
EXPLICIT_TOTALS_LABEL = (
    rf"(?i)^\W*(?:{_COMPOUND_TOTAL}(?:\W.*)?|{_TOTAL}(?:\s*[:：(（]|\s+[-–—]\s|\s+(?:for|of|results)\b).*)$"
)
TOTALS_LABEL = (
    rf"(?i)^\W*(?:(?:{_TOTAL}|{_COMPOUND_TOTAL})(?:\W.*)?|.*\W(?:{_TOTAL}|{_COMPOUND_TOTAL}|ergebnis|集計)\W*"
    r"|.*(?:合計|小計|総計|合计|小计))$"
)
# These mark a total only if the figures add up, since they are also ordinary values.
AGGREGATE_LABEL = (
    r"(?i)^\W*(?:sum|summary|σ|both|overall|combined"
    r"|(?:all|results? from)(?:\s.*)?|alle|null|全体|全て|すべて|全部|전체|)\W*$"
)

_EXPORT_VERB = (
    r"(?:(?:report|data|file|list|last) )?(?:exported|generated|downloaded|printed|created|extracted"
    r"|retrieved|prepared|updated|refreshed|run|exportiert|erstellt|exporté|généré|exportado|generado)"
)
_DATE_LABEL = (
    r"(?:(?:export|report|download|run) (?:date|time)|date range|as of|stand:"
    r"|(?:出力|作成|抽出|更新|エクスポート|ダウンロード)(?:日|\s*[:：]))"
)
_ROW_NOUN = r"(?:(?:row|record|contact|result|recipient|subscriber|item|line)s?|entries|zeilen|lignes|filas)"
_ROW_COUNT = (
    rf"\W*(?:showing |total:? )?\d[\d,. ]*(?:(?:of|to|-) ?\d[\d,. ]*)*{_ROW_NOUN}(?:\(s\))?"
    r"(?: (?:affected|selected|exported|found|returned|total|in total))?\W*$"
    rf"|(?:total |number of )?{_ROW_NOUN}(?: count|:| exported)+:? ?\d[\d,.]*$"
    r"|(?:全|合計|計|件数)?[:： ]*\d[\d,]* ?[件行名]$"
)
_SINGLE_CELL_NOTE = re.compile(
    rf"{_EXPORT_VERB}(?::| (?:on|at|from|by|with|via|am|le|el)\b| \d)|{_DATE_LABEL}|{_ROW_COUNT}"
    r"|#(?:[\s#=-]|$)|[※©†]|\*+ |[-=_*`]{3}|(?:copyright|confidential|disclaimer)\b|page \d|以上$"
    r"|(?:source|notes?|filters?(?: applied)?|applied filters|time ?zone|quelle|hinweis|注|出典)\s*[:：]"
    r"|\W*end of (?:report|file|list|data|export)",
    re.IGNORECASE,
)
_DATE = r"(?:\d[-/.:]\d\d?[-/.:]\d|\d:\d\d|\d年|[a-z]{3}\.? (?:\d\d?,? )?20\d\d)"
_MULTIPLE_CELL_NOTE = re.compile(
    rf"(?:{_EXPORT_VERB}(?::| (?:on|at|from|by|am|le|el)\b| \d)|{_DATE_LABEL}).{{0,200}}{_DATE}"
    rf"|{_ROW_COUNT}|[※©]|copyright (?:©|\(c\))|notes?: ",
    re.IGNORECASE,
)
_EMAIL_ADDRESS = re.compile(r"\w@\w")
_KEY = re.compile(r"(?=[!-~]*$)\D*\d.*|\+?\d[\d ().:/-]+")


def get_filled_cells(row: Row) -> dict[int, str]:
    """Return the cells that are not blank, stripped, by column index."""
    return {index: text for index, cell in enumerate(row) if cell and (text := cell.strip())}


def is_note(row: Row) -> bool:
    """Whether a row is worded like "Exported on 2027-01-05" or "2 rows". Commas may have split it."""
    cells = list(get_filled_cells(row).values())
    if len(cells) > 1:
        return bool(_MULTIPLE_CELL_NOTE.match(" ".join(cells)))
    return bool(cells and _SINGLE_CELL_NOTE.match(cells[0]) and not (is_key(cells[0]) and "@" in cells[0]))


def is_comment(row: Row) -> bool:
    return bool(row and re.match(r"#(?:[\s#=-]|$)", row[0] or ""))


def is_totals_label(text: str) -> bool:
    return bool(re.match(TOTALS_LABEL, text.strip()))


def contains_email_address(text: str) -> bool:
    return bool(_EMAIL_ADDRESS.search(text))


def is_key(text: str) -> bool:
    """Whether `text` has the form of an e-mail address, an id, a phone number or a date."""
    return bool(_KEY.fullmatch(text)) or (contains_email_address(text) and " " not in text)
