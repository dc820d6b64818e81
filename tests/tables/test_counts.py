import polars as pl
import pytest

from kuji.errors import KujiError
from kuji.tables import read_counts


def test_outcomes_are_summed_in_first_seen_order():
    counts = read_counts({"variant": ["b", "a", "b"], "clicked": [True, False, True]})
    assert counts.schema == {"arm": pl.String, "count": pl.Float64, "reward": pl.Float64}
    assert counts.rows() == [("b", 2, 2), ("a", 1, 0)]


def test_named_columns_and_amounts():
    table = {"page": [1, 2], "n": [2, 3], "profit": [40.5, -3]}
    counts = read_counts(table, arm="page", count="n", reward="profit", binary=False)
    assert counts.rows() == [("1", 2, 40.5), ("2", 3, -3)]


def test_a_rate_is_used_when_named_or_alone():
    table = {"arm": ["a", "b"], "views": [1000, 0], "ctr": [0.023, None]}
    assert read_counts(table)["reward"].to_list() == [23, 0]
    assert read_counts(table | {"clicks": [5, 0]})["reward"].to_list() == [5, 0]
    assert read_counts(table | {"clicks": [5, 0]}, reward="ctr")["reward"].to_list() == [23, 0]


def test_a_frames_totals_row_is_dropped():
    table = {"arm": ["a", "b", "合計"], "count": [10, 20, 30], "reward": [1, 2, 3]}
    assert read_counts(table)["arm"].to_list() == ["a", "b"]


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"count": [5, -2], "reward": [1, 0]}, "row 2, column 'count': -2 is negative"),
        ({"count": [5, 2.5], "reward": [1, 0]}, "row 2, column 'count': 2.5 is not a whole number"),
        ({"count": [5, 2], "reward": [1, 4]}, "row 2, column 'reward': 4 is more than the row's 'count'"),
        ({"reward": [1, -1]}, "row 2, column 'reward': -1 is negative"),
        ({"reward": [1, 30]}, "30 is more than 1, and there is no count column"),
        ({"arm": ["a", None], "reward": [1, 0]}, "row 2, column 'arm': an empty cell"),
        ({"ctr": [0.1, 0.2]}, "no count column"),
        ({"count": [5, 2], "ctr": [0.9, 2.3]}, "2.3 is not a rate from 0 to 1"),
        ({"count": [5, 2], "CTR %": [0.5, 0.4]}, "could be a fraction or a percentage"),
    ],
)
def test_impossible_counts_are_rejected(columns, problem):
    with pytest.raises(KujiError, match=problem):
        read_counts({"arm": ["a", "b"]} | columns)


@pytest.mark.parametrize("rare_spelling", ["Café", "café.", "ｃａｆé"])
def test_a_rare_spelling_of_an_arm_is_rejected_and_a_frequent_one_is_an_arm(tmp_path, rare_spelling):
    path = tmp_path / "log.csv"
    path.write_text("arm,clicks\n" + "café,1\n" * 9 + f"{rare_spelling},0\n", "utf-8")
    with pytest.raises(KujiError, match=r"line 11, column 'arm'.*looks like 'café'"):
        read_counts(path)
    path.write_text("arm,clicks\n" + "café,1\n" * 9 + f"{rare_spelling},0\n" * 3, "utf-8")
    assert read_counts(path)["count"].to_list() == [9, 3]


def test_a_spelling_that_completes_an_arm_of_a_short_sheet_is_rejected(tmp_path):
    path = tmp_path / "days.csv"
    path.write_text("day,arm,views,clicks\n1,RED,9,1\n1,blue,9,1\n2,red,9,1\n2,blue,9,1\n")
    with pytest.raises(KujiError, match=r"line 2, column 'arm'.*looks like 'red'"):
        read_counts(path)
    path.write_text("arm,views,clicks\nRED,9,1\nred,9,1\nblue,9,1\n")
    assert read_counts(path)["arm"].to_list() == ["RED", "red", "blue"]


@pytest.mark.parametrize(
    ("columns", "rewards"),
    [
        ({"ctr": [0.02, 0.03]}, [2_000, 3_000]),
        ({"open rate": [0.2, 0.3]}, [20_000, 30_000]),
        ({"ctr": [0.2034, 0.3117]}, [20_340, 31_170]),  # 0.2034% would be 203.4 clicks
        ({"ctr": [0.2, 0.3], "clicks": [230, 270]}, [200, 300]),
        ({"ctr": [0.02, 0.03], "Cost": [10, 15], "Avg. CPC": [0.5, 0.5]}, [20, 30]),
        ({"ctr": [0.2, 0.3], "Cost": [10_000, 15_000], "Avg. CPC": [0.5, 0.5]}, [20_000, 30_000]),
    ],
    ids=str,
)
def test_the_scale_of_a_rate_is_inferred(columns, rewards):
    table = {"arm": ["a", "b"], "impressions": [100_000] * 2} | columns
    assert read_counts(table, reward=next(iter(columns)))["reward"].to_list() == rewards


@pytest.mark.parametrize(
    ("columns", "percentage_reward", "fraction_reward"),
    [
        ({"ctr": [0.2, 0.3]}, 200, 20_000),
        ({"ctr": ["0.05", "0.06%"]}, 50, 5_000),
        ({"ctr": [0.05, 0.06], "conversion rate": [3.4, 2.9]}, 50, 5_000),
    ],
    ids=str,
)
def test_an_ambiguous_rate_needs_the_percent_option(columns, percentage_reward, fraction_reward):
    table = {"arm": ["a", "b"], "impressions": [100_000] * 2} | columns
    with pytest.raises(KujiError, match=r"row 1, column 'ctr'.*--percent.*--no-percent"):
        read_counts(table, reward="ctr")
    assert read_counts(table, reward="ctr", percent=True)["reward"][0] == percentage_reward
    assert read_counts(table, reward="ctr", percent=False)["reward"][0] == fraction_reward


@pytest.mark.parametrize(
    ("name", "count", "problem"),
    [("Budget", 50, "'Budget' has no 'clicks', and may be a note"), ("Plafond", 5_000, "0 or unknown")],
)
def test_a_row_without_a_reward_is_rejected_unless_zero_is_plausible(name, count, problem):
    table = {"ad": ["a", "b", name], "views": [1_000, 1_000, count], "clicks": [20, 30, None]}
    with pytest.raises(KujiError, match=f"row 3.*{problem}"):
        read_counts(table)
    assert read_counts(table | {"clicks": [20, 30, 0]}).row(2) == (name, count, 0)
    assert read_counts(table | {"ad": list("abc"), "views": [1_000, 1_000, 200]}).row(2) == ("c", 200, 0)


@pytest.mark.parametrize(
    ("ids", "count"),
    [
        (range(600), 300),
        ([index % 200 for index in range(600)], 100),  # people
        ([index // 2 for index in range(600)], 300),  # requests with two slots
        ([index % 4 for index in range(600)], 300),  # ads
    ],
    ids=["rows", "people", "requests", "ads"],
)
def test_a_bare_id_is_the_unit_if_it_repeats_within_an_arm(ids, count):
    table = {"id": list(ids), "arm": ["a", "b"] * 300, "clicked": [1] * 600}
    assert read_counts(table).rows() == [("a", count, count), ("b", count, count)]


def test_a_bare_id_with_dozens_of_rows_is_ambiguous():
    table = {"id": list(range(20)) * 30, "arm": ["a", "b"] * 300, "clicked": [1] * 600}
    with pytest.raises(KujiError, match=r"'id' repeat.*--unit.*--no-unit"):
        read_counts(table)
    assert read_counts(table, unit="id")["count"].to_list() == [10, 10]


def test_rare_spellings_of_units_are_normalized_in_a_long_table():
    emails = [f"user{index}@example.com" for index in range(50_000)]
    emails[1:5] = ["USER0@example.com", " user0@example.com", "unknown", "unknown"]
    table = {"email": emails, "arm": ["a"] * 50_000, "clicked": [0] * 50_000}
    assert read_counts(table)["count"].item() == 49_998


def test_a_subtotal_in_the_middle_of_a_long_table_is_found():
    arms = ["a"] * 3_000 + ["a total"] + ["b"] * 3_000
    table = {"arm": arms, "revenue": [2.0] * 3_000 + [6_000.0] + [1.0] * 3_000}
    with pytest.raises(KujiError, match=r"row 3001.*looks like a totals row"):
        read_counts(table, binary=False)
