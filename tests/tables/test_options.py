import datetime as dt
from zoneinfo import ZoneInfo

import pytest

from kuji.errors import KujiError
from kuji.tables import read_table

EVENTS = {"unit": ["a", "b", "c", "d"], "Event Type": ["Click", "open", "click", None], "wave": [1, 1, 2, 2]}


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp932", ["赤", "本日限定①"]),
        ("euc_jp", ["春の新作", "本日限定"]),
        ("gbk", ["限时优惠", "免费配送"]),
        ("big5", ["限時優惠", "免費運送"]),
        ("cp949", ["무료 배송", "오늘만 할인"]),
        ("cp1250", ["Darmowa wysyłka", "Zniżka już dziś"]),
        ("cp1251", ["Скидка", "Бесплатная доставка"]),
        *(("cp1252", [name, "B"]) for name in ["fête", "São", "It’s", "Müller", "crème brûlée"]),
        ("utf-16-le", ["A", "B"]),
        ("utf-32", ["A", "春"]),
    ],
)
def test_the_encoding_of_a_short_file_is_detected_and_noted(save_file, encoding, names):
    text = "arm,sent,clicks\r\n" + "".join(f"{name},1000,20\r\n" for name in names)
    table = read_table(save_file(text.encode(encoding)))
    assert table.text("arm").to_list() == names
    assert table.notes[0].startswith("decoded as ")


def test_the_encoding_is_detected_after_a_megabyte_of_ascii(save_file):
    text = "arm,reward\n" + f"{'A' * 100},1\n" * 11_000 + "本日限定,1\n"
    assert read_table(save_file(text.encode("cp932"))).text("arm")[-1] == "本日限定"


@pytest.mark.parametrize(
    ("encoding", "codec", "name"), [("Shift-JIS", "cp932", "①"), ("cp437", "cp437", "£")]
)
def test_an_encoding_may_be_given(save_file, encoding, codec, name):
    assert read_table(save_file(f"arm\n{name}\n".encode(codec)), encoding=encoding).frame.item() == name


@pytest.mark.parametrize("encoding", ["klingon", "base64", "", "undefined", 5])
def test_an_unknown_encoding_is_rejected(save_file, encoding):
    with pytest.raises(KujiError, match="unknown encoding"):
        read_table(save_file("arm\nA\n"), encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "euc_jp"])
def test_undecodable_bytes_are_located(save_file, encoding):
    with pytest.raises(KujiError, match=f"line 3: not {encoding} text.*--encoding"):
        read_table(save_file(b"arm\nA\n\xff\n"), encoding=encoding)


@pytest.mark.parametrize(
    ("where", "units"),
    [
        ("event_type=click", "ac"),
        ({"Event Type": ["open", "CLICK"]}, "abc"),
        (["event type = click", "wave=2"], "c"),
        ({"wave": 1}, "ab"),
        ("event_type=", "d"),
    ],
)
def test_where_selects_rows_and_keeps_their_locations(where, units):
    table = read_table(EVENTS, where=where)
    assert table.text("unit").to_list() == list(units)
    assert table.row_location(0) == f"row {'abcd'.index(units[0]) + 1}"


@pytest.mark.parametrize(
    ("where", "cause"), [("wave", "COLUMN=VALUE"), ("wav=1", "unknown column"), ("wave=3", "are '1', '2'")]
)
def test_an_invalid_where_is_rejected(where, cause):
    with pytest.raises(KujiError, match=cause):
        read_table(EVENTS, where=where)


@pytest.mark.parametrize(
    ("timezone", "expected"),
    [
        ("utc", dt.UTC),
        ("asia/tokyo", ZoneInfo("Asia/Tokyo")),
        ("+09:00", dt.timezone(dt.timedelta(hours=9))),
        ("UTC-0330", dt.timezone(-dt.timedelta(hours=3.5))),
    ],
)
def test_a_timezone_is_parsed(timezone, expected):
    assert read_table(EVENTS, timezone=timezone).timezone == expected


@pytest.mark.parametrize("timezone", ["Tokio", "+25:00", "../etc", 9])
def test_an_invalid_timezone_is_rejected(timezone):
    with pytest.raises(KujiError, match="timezone"):
        read_table(EVENTS, timezone=timezone)


def test_where_matches_values_that_look_the_same():
    table = {"city": ["New York", "new\u00a0york", "York"], "wave": ["1", "1.0", "01"]}
    assert len(read_table(table, where="city=New York")) == len(read_table(table, where="wave=1")) == 2
