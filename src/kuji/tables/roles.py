"""Infers a column's role, such as arm or reward, from its name."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

USUAL_NAMES = {
    "arm": (
        "arms variant variants variant_name variant_id variation version treatment action item_id "
        "headline subject subject_line ad ad_name creative banner "
        "アーム バリアント バリエーション パターン 案 見出し 件名 広告 広告名 クリエイティブ バナー"
    ),
    "reward": (
        "rewards click clicks clicked conversion conversions converted success successes "
        "open opens opened purchases orders signups revenue sales "
        "報酬 クリック クリック数 コンバージョン コンバージョン数 cv cv数 開封数 購入数 売上 収益"
    ),
    "count": (
        "counts impressions impr imps views visitors visits sessions users trials pulls "
        "sent sends delivered recipients "
        "表示回数 表示数 インプレッション インプレッション数 訪問者数 訪問数 配信数 送信数 試行回数"
    ),
    "rate": (
        "ctr cvr click_rate click_through_rate conversion_rate conv_rate open_rate "
        "クリック率 コンバージョン率 開封率"
    ),
    "probability": "prob propensity propensity_score pscore action_prob 確率 選択確率 傾向スコア",
    "period": "date day nth_day week month hour wave 期間 日付 日 週 月",
    "test": "test_id test_name experiment experiment_id experiment_name テスト テストid 実験",
    "label": "labels class target ラベル クラス 正解",
}
# Names for the time of a decision. Those that depend on the outcome, such as clicked_at, are excluded.
_TIME_NAMES = (
    "time timestamp datetime ts dt ds created created_at created_on created_date sent_at sent_on sent_date "
    "send_date send_time shown_at served_at assigned_at decided_at delivered_at exposed_at logged_at "
    "occurred_at viewed_at visited_at started_at event_time event_date event_timestamp event_at visit_time "
    "visit_date visit_timestamp session_date session_start impression_time exposure_time report_date "
    "reporting_starts レポート開始日 "
    "日時 時刻 タイムスタンプ 作成日時 配信日時 送信日時 表示日時 配信日 送信日"
)


@lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Fold letter case and character width, and remove spaces, invisible characters and _ . -"""
    return re.sub(
        r"[\s_.\-\u00ad\u200b-\u200f\u2060\ufeff]", "", unicodedata.normalize("NFKC", name).casefold()
    )


_ROLES_BY_NAME = {
    normalize_column_name(name): role
    for role, names in USUAL_NAMES.items()
    for name in [role, *names.split()]
}


def infer_role(column: str) -> str | None:
    """Return the role that a column's name suggests, ignoring a unit such as the one in "Revenue ($)"."""
    return _ROLES_BY_NAME.get(strip_unit(column))


def select_time_columns(columns: Iterable[str]) -> list[str]:
    """Return the columns that are named like a decision's time, ignoring a suffix as in time_utc."""
    time_names = {normalize_column_name(name) for name in _TIME_NAMES.split()}
    return [name for name in columns if re.sub("(utc|jst|ms)$", "", strip_unit(name)) in time_names]


def is_money_column(column: str) -> bool:
    return strip_unit(column) in ("revenue", "売上", "収益")


@lru_cache(maxsize=4096)
def strip_unit(column: str) -> str:
    """Return the normalized name without a final unit or remark, such as "($)" or "(all)"."""
    return re.sub(r"(\(.*\)|\[.*\]|%)$", "", normalize_column_name(column))
