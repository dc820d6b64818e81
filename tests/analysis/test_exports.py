"""Tables shaped like the exports of advertising, analytics and mail tools."""

import io

import polars as pl
import pytest

import kuji
from kuji import KujiError
from kuji.tables import read_counts

SEARCH_ADS = """\
Day,Ad name,Headline 1,Campaign,Ad group,Customer ID,Clicks,Impr.,CTR,Avg. CPC,Cost,Conv. rate,Conversions
2030-05-01, --,Warm socks,Winter,Socks,111-222-3333,200,"10,000",2.00%,0.50,100.00,5.25%,10.50
2030-05-01, --,Wool socks,Winter,Socks,111-222-3333,320,"10,000",3.20%,0.50,160.00,5.00%,16.00
2030-05-02, --,Warm socks,Winter,Socks,111-222-3333,0,0, --, --,0.00, --,0.00
"""
JAPANESE_ADS = """\
広告のステータス,広告見出し 1,キャンペーン,広告グループ,クリック数,表示回数,クリック率,\
平均クリック単価,費用,コンバージョン
有効,冬の靴下,冬,靴下,200,"10,000",2.00%,50,"10,000",10.00
有効,羊毛の靴下,冬,靴下,320,"10,000",3.20%,50,"16,000",16.00
"""
SOCIAL_ADS = """\
Reporting starts,Reporting ends,Ad name,Ad delivery,Results,Result indicator,Reach,Impressions,Link clicks,\
CTR (link click-through rate),Amount spent (USD)
2030-05-01,2030-05-01,still,active,40,actions:link_click,4100,5000,40,0.8,20.1
2030-05-01,2030-05-01,reel,active,45,actions:link_click,4300,5000,45,0.9,20.3
2030-05-02,2030-05-02,still,active,,,9,10,,,0.1
2030-05-02,2030-05-02,reel,active,5,actions:link_click,800,1000,5,0.5,3.9
2030-05-03,2030-05-03,still,active,,,,,,,
"""
ANALYTICS = """\
Landing page,Sessions,Active users,New users,Average engagement time per session,Key events,Total revenue,\
Session key event rate
/short,4000,3100,2900,31.5,120,0,0.03
/long,4000,3150,2950,48.2,200,0,0.05
(not set),70,66,0,0,0,0,0
"""
ANALYTICS_EVENTS = """\
Experiment variant,Event name,Event count,Total users
old,page_view,9000,4000
old,scroll,5000,2500
old,purchase,130,120
new,page_view,9100,4000
new,purchase,230,200
"""
CAMPAIGNS = """\
Campaign Name,Variant Name,Subject,Send Time,Total Recipients,Unique Placed Order,Revenue,Unique Opens,\
Total Opens,Unique Clicks,Click Rate,Total Clicks,Successful Deliveries,Bounces
May,Variation A,Socks are back,2030-05-01,30300.0,30.0,900.00,9000.0,12000.0,300.0,1.00%,420.0,30000.0,300.0
May,Variation B,Cold feet?,2030-05-01,8080.0,24.0,700.00,4000.0,5100.0,240.0,3.00%,310.0,8000.0,80.0
"""
NEWSLETTERS = """\
Status,Subject,List,Send Date,Total Recipients,Successful Deliveries,Total Bounces,Unique Clicks,Total Clicks
Sent,Socks are back,Readers,"May 01, 2030 09:00 am",5050,5000,50,100,170
Sent,Cold feet?,Readers,"May 01, 2030 09:00 am",5040,5000,40,150,260
"""
MEMBERS = """\
Email Address,Subject,Member Rating,Opens,Clicks
a@example.com,Socks are back,2,4,3
b@example.com,Socks are back,2,1,0
c@example.com,Cold feet?,5,0,0
"""
EVENTS = """\
timestamp,email,subject,event,url
2030-05-02T08:00:00Z,Ann@example.com,,click,https://example.com/2
2030-05-01T09:00:00Z,ann@example.com,plain,processed,
2030-05-01T09:00:01Z,ann@example.com,plain,delivered,
2030-05-01T10:00:00Z,ann@example.com,plain,open,
2030-05-01T10:01:00Z,ann@example.com,plain,click,https://example.com/1
2030-05-01T09:00:01Z,bob@example.com,plain,delivered,
2030-05-01T11:00:00Z,bob@example.com,plain,open,
2030-05-01T09:00:00Z,cat@example.com,bold,processed,
2030-05-01T09:00:02Z,cat@example.com,bold,bounce,
2030-05-01T09:00:01Z,dan@example.com,bold,delivered,
2030-05-01T12:00:00Z,dan@example.com,bold,unsubscribe,
"""


def parse_csv(text):
    return pl.read_csv(io.StringIO(text), infer_schema=False)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (SEARCH_ADS, {"reward": "Clicks"}, [("Warm socks", 10_000, 200), ("Wool socks", 10_000, 320)]),
        (SEARCH_ADS, {"reward": "Conversions"}, [("Warm socks", 10_000, 10.5), ("Wool socks", 10_000, 16)]),
        (SEARCH_ADS, {"reward": "Conv. rate"}, [("Warm socks", 200, 10.5), ("Wool socks", 320, 16)]),
        (JAPANESE_ADS, {"reward": "クリック数"}, [("冬の靴下", 10_000, 200), ("羊毛の靴下", 10_000, 320)]),
        (SOCIAL_ADS, {}, [("still", 5_010, 40), ("reel", 6_000, 50)]),
        (
            SOCIAL_ADS,
            {"reward": "CTR (link click-through rate)"},
            [("still", 5_010, 40), ("reel", 6_000, 50)],
        ),
        (ANALYTICS, {}, [("/short", 4_000, 120), ("/long", 4_000, 200)]),
        (ANALYTICS_EVENTS, {}, [("old", 4_000, 120), ("new", 4_000, 200)]),
        (CAMPAIGNS, {"reward": "Unique Clicks"}, [("Variation A", 30_000, 300), ("Variation B", 8_000, 240)]),
        (CAMPAIGNS, {"reward": "Click Rate"}, [("Variation A", 30_000, 300), ("Variation B", 8_000, 240)]),
        (NEWSLETTERS, {}, [("Socks are back", 5_000, 100), ("Cold feet?", 5_000, 150)]),
        (MEMBERS, {"reward": "Clicks"}, [("Socks are back", 2, 1), ("Cold feet?", 1, 0)]),
        (EVENTS, {"reward": "clicks"}, [("plain", 2, 1), ("bold", 1, 0)]),
        (EVENTS.replace("email", "destination"), {"reward": "open"}, [("plain", 2, 2), ("bold", 1, 0)]),
        (EVENTS, {"reward": "unsubscribe"}, [("plain", 2, 0), ("bold", 1, 1)]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_analysis_reads_the_same_counts(text, options, expected):
    frame = parse_csv(text)
    assert read_counts(frame, **options).rows() == expected
    for rows in kuji.report(frame, **options).arms, kuji.split(frame, "thompson", **options):
        assert rows.select("arm", "count", "reward").rows() == expected


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (SEARCH_ADS, "'Clicks' and 'Conversions' could each be the reward column: name one with --reward"),
        (CAMPAIGNS, "'Unique Opens' and 'Unique Clicks' could each be the reward column"),
        (EVENTS, "could be 'click' and 'open' in column 'event': name one with --reward"),
        ("subject,event\nx,delivered\ny,delivered\ny,click\n", "name it with --unit"),
        ("email,subject,event\na@b.c,x,click\nd@b.c,y,click\n", "those who did not respond are missing"),
        ("variant,successes,failures\na,5,90\nb,7,80\n", "the sum of 'successes' and 'failures'"),
        ("ad,Results,Result type,Impr.\na,5,Lead,90\nb,70,Reach,90\n", "--where 'Result type=VALUE'"),
        ("ad,Impr.,CTR\na,10013,0.81893538\nb,9987,0.91118454\n", "give --percent"),
        ("day,ad,Impr.,Cumulative clicks\n1,a,90,2\n2,a,80,5\n", "only 'Cumulative clicks' is named like"),
        ("day,ad,revenue\n1,a,9\n1,b,8\n2,a,7\n2,b,9\n3,a,6\n", "the rows look like totals"),
        ("ad,Mailed,Leads\na,500,9\na,400,8\nb,900,7\n", "such as 'Mailed', with --count"),
        ("variant,Sessions,Users,Key events\na,90,80,5\nb,90,70,7\n", "name one with --count"),
    ],
    ids=lambda value: value[:24],
)
def test_two_readings_are_refused_with_the_option_that_settles_them(text, problem):
    with pytest.raises(KujiError, match=problem):
        kuji.report(parse_csv(text))


def test_the_reading_names_the_rows_and_the_columns():
    assert kuji.report(parse_csv(SOCIAL_ADS)).reading == (
        "Read 5 rows as totals: arm 'Ad name', reward 'Link clicks', count 'Impressions', "
        "period 'Reporting starts'; skipped 1 row without figures; 1 blank reward read as 0."
    )
    assert "1 unit without a delivery" in kuji.report(parse_csv(EVENTS), reward="click").reading


def test_a_recipients_last_status_of_clicked_implies_an_open():
    statuses = {"to": ["a@b.c", "d@b.c", "e@b.c", "f@b.c"], "variant": list("xxxx")}
    statuses["status"] = ["Delivered", "Opened", "Clicked", "Bounced"]
    assert read_counts(statuses, reward="opened").rows() == [("x", 3, 2)]


def test_an_unknown_event_is_no_evidence_of_a_delivery():
    events = {"to": ["a@b.c", "a@b.c", "d@b.c", "d@b.c"], "variant": list("xxxx")}
    events["event"] = ["delivered", "click", "sent", "delivery_delayed"]
    assert read_counts(events).rows() == [("x", 1, 1)]


def test_a_metric_is_recognized_after_a_prefix_of_aggregation():
    table = {"variant": ["a", "b"], "Spend": [7, 9], "# of Impressions": [90, 80], "Sum of Clicks": [2, 3]}
    assert read_counts(table).rows() == [("a", 90, 2), ("b", 80, 3)]


@pytest.mark.parametrize("column", ["account_id", "hashed_user_id", "visitor_uuid", "username"])
def test_a_unit_is_recognized_under_a_qualified_name(column):
    table = {column: [f"u{index % 10}" for index in range(30)], "variant": ["x"] * 30, "clicked": [1] * 30}
    assert read_counts(table).rows() == [("x", 10, 10)]


def test_running_totals_of_two_periods_are_ambiguous():
    table = {"day": [1, 1, 2, 2], "arm": list("abab"), "sent": [50, 50, 99, 99], "clicks": [1, 2, 3, 5]}
    with pytest.raises(KujiError, match=r"give --cumulative.*--no-cumulative"):
        read_counts(table)
    assert read_counts(table, cumulative=True).rows() == [("a", 99, 3), ("b", 99, 5)]
    assert read_counts(table, cumulative=False).rows() == [("a", 149, 4), ("b", 149, 7)]
    assert read_counts(table | {"sent": [50, 50, 52, 53]}).rows() == [("a", 102, 4), ("b", 103, 7)]
    assert read_counts(table | {"sent": [50, 50, 450, 450]})["count"].to_list() == [500, 500]  # a pilot


def test_an_account_id_beside_small_counts_is_no_unit():
    table = {"Customer ID": [7, 7, 8, 8], "ad": list("abab"), "Impr.": [20] * 4, "Clicks": [2, 3, 4, 0]}
    assert read_counts(table).rows() == [("a", 40, 6), ("b", 40, 3)]
