"""The names that exports use, beyond the usual names of `kuji.tables.roles`.

They are weaker evidence than a usual name, so the values must agree. Patterns match normalized names.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from kuji.tables.roles import normalize_column_name, strip_unit

_REWARD_STEMS = {
    "reward": "rewards?|報酬",
    "click": "click(?:s|ed|throughs)?|klicks|clics|クリック",
    "open": "open(?:s|ed)?|開封",
    "conversion": "conversions?|converted|conv|keyevents|goalcompletions|success(?:es)?|cv|コンバージョン"
    "|キーイベント",
    "order": "orders|placedorder|purchase[sd]?|purchasers|transactions|購入|注文",
    "signup": "signups?|signedup",
    "revenue": "revenue|sales|(?:conv|conversions?)value|売上|収益|コンバージョン値",
}
_COUNT_STEMS = {
    "count": "counts?|trials|pulls|試行",
    "impression": "impressions|impressionen|impr|imps|表示|インプレッション",
    "view": "views",
    "session": "sessions|visits|セッション|訪問",
    "user": "users|visitors|ユーザー",
    "sent": "sent|sends|recipients|送信|受信者",
    "delivered": "delivered|deliveries|配信|配信成功|到達",
}
COVARIATE_FAMILIES = ("view", "session")  # in a log, these counts may describe the person
_CUMULATIVE_WORDS = "cumulative|cumul|cum|running|todate|sofar|累計|累積"
_PREFIXES = (
    "unique|total|all|link|outbound|website|successful(?:ly)?|active|gross|net|numberof|noof|#of|#|sumof|num|n|has|is|did"
    f"|e?mails?|messages|ad|page|ecommerce|purchase|ユニーク|合計|総|リンクの?|すべての|アクティブ|{_CUMULATIVE_WORDS}"
)
_SUFFIXES = f"count|total|unique|flag|[?]|(?:者|回)?数|の合計数|{_CUMULATIVE_WORDS}"
_METRIC_PATTERNS = {
    (role, family): re.compile(f"(?:{_PREFIXES})*(?:{stem})(?:{_SUFFIXES})*")
    for role, stems in (("reward", _REWARD_STEMS), ("count", _COUNT_STEMS))
    for family, stem in stems.items()
}

# Each of these applies only if no column has a better name for the role.
FALLBACK_ARM_NAME = re.compile(
    r"(?:ab|abtest|test|exp|experiment|treatment|user|assigned|email|message|campaign)?"
    r"(?:group|bucket|cohort|condition|cell|branch|variant|variation|arm|version|subject|subjectline)"
    r"(?:name|id|key|label)?|(?:campaign|adset|adgroup|ad|creative|template|asset|message)(?:name|id|title)?"
    r"|(?:headline|広告見出し|見出し)1|(?:session|firstuser)?(?:manualadcontent|campaign)|utmcontent"
    r"|landingpage(?:\+querystring)?|page(?:title|path)?(?:andscreen(?:class|name))?|title|design|layout|offer"
    r"|グループ|群|(?:キャンペーン|広告グループ|広告セット)名?|広告の名前|ランディングページ|アセット"
)
FALLBACK_REWARD_NAME = re.compile(
    r"results?|outcome|leads|(?:app)?installs|registrations|interactions|engagements|responses?|responded"
    r"|replie[sd]|bought|subscribed|結果"
)
FALLBACK_COUNT_NAME = re.compile(
    r"n|total|(?:sample|audience|list|group)?size|samples?|reach|exposures|exposed|participants|audience"
    r"|subscribers|contacts|people|observations|リーチ|人数|母数"
)
AMOUNT_NAME = re.compile(
    r"(?:total|order|purchase|basket|cart)?(?:amount|value|spend|spent|profit|margin)(?:usd|eur|gbp|jpy)?"
    r"|ordertotal|(?:購入|注文)?金額"
)
RATE_NAME = re.compile(r".*(?:rate|ctr|cvr|率)")
FLAG_NAME = re.compile(r"(?:has|is|did|was)_.*|.*(?:ed|flag|\?)|bought")  # matches a name in lower case
CUMULATIVE_NAME = re.compile(f"^(?:{_CUMULATIVE_WORDS})|(?:{_CUMULATIVE_WORDS})\\)?$")
IDENTIFIER_NAME = re.compile(r".*id|index|row(?:number)?|unnamed:\d+|column\d+|#|no|")
OUTCOME_NAME = re.compile(
    r"(?:has|is|did)?(?:(?:click|open|convert|conversion|purchase?|order)(?:ed)?"
    r"(?:at|on|time|date|timestamp|id|value|amount|type|url)|unsubscribed?|bounced?|refunded|bought"
    r"|result(?:type|indicator))|結果タイプ"
)
COMPLEMENT_NAME = re.compile(
    r"failures?|failed|misses|losses|(?:not|non|no|didnot|un)(?:conver|click|open).*"
)
_ID_PREFIX, _ID_SUFFIX = "(?:hashed|anon|anonymous|external|app)?", "(?:id|uuid|guid|key|hash|no|number)?"
# In order of preference.
UNIT_NAMES = tuple(
    map(
        re.compile,
        (
            rf"unit(?:id)?|{_ID_PREFIX}user{_ID_SUFFIX}|username|uid|ユーザー?id",
            rf"{_ID_PREFIX}(?:visitor|customer|recipient|subscriber|contact|member|person|profile|participant"
            rf"|player|shopper|buyer|patient|student){_ID_SUFFIX}|(?:会員|顧客)(?:id|番号)",
            r"(?:recipient|to|user|customer|subscriber|contact|hashed)?e?mail(?:address|hash)?|to|メール(?:アドレス)?|宛先",
            r"(?:userpseudo|client|anonymous|distinct|cookie|device|fullvisitor|account)id",
            r"(?:session|(?:sg)?message|msg)id",
        ),
    )
)
BARE_ID_NAME = re.compile("id|uuid|guid")
# In the arm column, these label a figure that is no arm's.
NOTE_LABEL = re.compile(
    r"(?:daily|monthly|total|ad|remaining|planned)?"
    r"(?:budget|costs?|spend|spent|target|goal|forecast|quota|cap|limit|benchmark|notes?|listsize|samplesize)"
    r"|予算|費用|目標|備考|.*:"
)
ARM_VALUE = re.compile(
    r"(?:control|ctrl|baseline|original|holdout|treatment|treated|test|exposed|variant|variation|challenger"
    r"|対照|コントロール|テスト)(?:group|群)?[a-z]?\d*"
)


class Metric(NamedTuple):
    """What a column measures. "Unique Clicks" is a reward of the family "click"."""

    role: str
    family: str


@lru_cache(maxsize=4096)
def parse_metric(column: str) -> Metric | None:
    """Return None unless the name is that of a reward or a count, with any qualifiers."""
    name = strip_unit(column)
    for (role, family), pattern in _METRIC_PATTERNS.items():
        if pattern.fullmatch(name):
            return Metric(role, family)
    return None


def get_family(column: str) -> str | None:
    return metric.family if (metric := parse_metric(column)) else None


def matches_name(pattern: re.Pattern[str], column: str) -> bool:
    return pattern.fullmatch(strip_unit(column)) is not None


def is_tally_name(column: str) -> bool:
    """Whether the name is that of a number of actions, such as clicks, and so not of an amount."""
    metric = parse_metric(column)
    return metric is not None and metric.role == "reward" and metric.family not in ("reward", "revenue")


def is_amount_name(column: str) -> bool:
    return get_family(column) == "revenue" or matches_name(AMOUNT_NAME, column)


def is_flag_name(column: str) -> bool:
    """Whether the name is that of a yes or no, such as converted or is_member."""
    return FLAG_NAME.fullmatch(column.lower()) is not None


def has_own_name(column: str, role: str) -> bool:
    return normalize_column_name(column) == role
