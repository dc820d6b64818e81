"""Tables whose totals are even although the split changed."""

import numpy as np
import polars as pl
import pytest

import kuji

ROW_COUNT = 8_000
START = pl.datetime(2030, 1, 1)


def build_log(shares, rates_a, rates_b):
    """Each argument has a value for each of some equal segments of the log. `shares` are A's."""
    rng = np.random.default_rng(0)
    share, *rates = (np.repeat(values, ROW_COUNT // len(values)) for values in (shares, rates_a, rates_b))
    is_a = (
        rng.permutation(np.arange(ROW_COUNT) % 2 == 0) if shares == [0.5] else rng.random(ROW_COUNT) < share
    )
    clicks = rng.random(ROW_COUNT) < np.where(is_a, *rates)
    return pl.DataFrame({"arm": np.where(is_a, "A", "B"), "reward": clicks * 1})


def spread_timestamps(seconds):
    return START + pl.duration(seconds=pl.int_range(ROW_COUNT) * seconds // ROW_COUNT)


EQUAL_ARMS = build_log([0.9, 0.1], [0.05, 0.2], [0.05, 0.2])
B_IS_BETTER = build_log([0.5], [0.02, 0.04], [0.06, 0.12])
TWO_DAYS = spread_timestamps(2 * 86_400)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("timestamp", TWO_DAYS.dt.strftime("%Y-%m-%dT%H:%M:%S%.6fZ")),
        ("Created At", TWO_DAYS.dt.replace_time_zone("Asia/Tokyo")),
        ("sent_at", TWO_DAYS.dt.strftime("%d/%m/%Y %H:%M")),
        ("datetime", TWO_DAYS.dt.date()),
        ("time", TWO_DAYS.dt.epoch("s").cast(pl.String)),
        ("event_time_utc", pl.when(pl.int_range(ROW_COUNT) > 3).then(TWO_DAYS.dt.epoch("ms"))),
    ],
)
def test_a_column_of_times_gives_the_periods(name, cells):
    result = kuji.report(EQUAL_ARMS.with_columns(cells.alias(name)).sort("arm"))
    assert (result.winner, result.obstacle, result.method) == (None, None, "periods")


def test_a_split_that_changed_within_a_day_is_compared_by_the_hour():
    result = kuji.report(EQUAL_ARMS.with_columns(timestamp=spread_timestamps(4 * 3_600)).sort("arm"))
    assert (result.winner, result.obstacle) == (None, None)
    assert result.periods["period"].unique().sort().to_list() == [
        f"2030-01-01 0{hour}:00" for hour in range(4)
    ]


def test_the_order_of_the_rows_shows_a_split_that_changed():
    assert kuji.report(EQUAL_ARMS, fixed_split=True).winner == "B"
    daily = build_log([0.8, 0.2] * 8, *[[0.05, 0.2] * 8] * 2)
    sums = {"arm": list("ABAB"), "count": [1800, 200, 200, 1800], "reward": [90, 10, 40, 360]}
    for rows in (
        EQUAL_ARMS,
        daily,
        EQUAL_ARMS.sort("reward", maintain_order=True),
        EQUAL_ARMS.with_columns(time=12.5),
        sums,
    ):
        result = kuji.report(rows)
        assert (result.winner, result.obstacle) == (None, "moved")
    assert "--period" in result.verdict


@pytest.mark.parametrize("order", [["row"], ["arm"], ["reward"], ["reward", "arm"], ["country", "arm"]])
def test_a_fixed_split_keeps_its_winner_however_the_rows_are_sorted(order):
    rows = B_IS_BETTER.with_row_index("row").with_columns(country=pl.col("row") % 7)
    assert kuji.report(rows.sort(order, maintain_order=True)).winner == "B"


def test_the_times_of_sums_are_periods_unless_constant_within_each_arm():
    sums = {"arm": list("AABB"), "count": [1800, 200, 200, 1800], "reward": [90, 40, 10, 360]}
    result = kuji.report(sums | {"timestamp": ["2030-01-01 09:00", "2030-01-01 10:00"] * 2})
    assert (result.winner, result.method, result.audiences) == (None, "periods", {})
    ads = {"arm": list("AB"), "count": [2000] * 2, "reward": [130, 370]}
    assert kuji.report(ads | {"created_at": ["2029-05-01", "2029-06-01"]}).winner == "B"
