"""Properties of seeded random tables: clean ones are read, and clutter never changes a number."""

import datetime as dt
import re
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import kuji
from kuji.tables import read_counts

START = dt.date(2030, 1, 20)
ARM_NAMES = [
    ["A", "B", "C", "D"],
    ["control", "treatment", "variant 2", "variant 3"],
    ["Free tea", "Café sale", "New in", "Last call"],
    ["101", "102", "103", "104"],
]
DAILY_TRAFFIC = {
    "steady": lambda rng, days: np.ones(len(days)),
    "noisy": lambda rng, days: rng.lognormal(0, 0.3, len(days)),
    "linear ramp": lambda rng, days: 1 + rng.uniform(0.02, 1) * days,
    "geometric ramp": lambda rng, days: rng.uniform(1.03, 1 + 5 / len(days)) ** days,
    "staged ramp": lambda rng, days: np.minimum(2.0 ** (days // rng.integers(1, 4)), 16),
    "decline": lambda rng, days: rng.uniform(0.8, 0.97) ** days,
}


class Case(NamedTuple):
    shape: str
    frame: pl.DataFrame  # its first three columns are the arm, the reward and, for totals, the count
    is_summed: bool
    context: list[str]

    def sum_by_arm(self):
        arm, reward, *others = self.frame.columns
        count = pl.sum(others[0]) if self.is_summed else pl.len()
        sums = self.frame.group_by(arm).agg(count.alias("outcomes"), pl.col(reward).cast(pl.Float64).sum())
        return {name: (count, pytest.approx(reward)) for name, count, reward in sums.rows()}


def choose(rng, *values):
    return values[rng.integers(len(values))]


def generate_totals(rng):
    arms, shape = choose(rng, *ARM_NAMES)[: rng.integers(2, 5)], choose(rng, *DAILY_TRAFFIC)
    days = np.arange(choose(rng, 1, 2, 3, 4, 5, 7, 7, 10, 14, 14, 21, 30))
    segments = choose(rng, [""], [""], ["phone", "desktop"], ["north", "south", "west"])
    traffic = choose(rng, 100, 500, 2_000, 20_000) * DAILY_TRAFFIC[shape](rng, days)
    base_rate, drift = choose(rng, 0.005, 0.02, 0.1, 0.3), rng.lognormal(0, choose(rng, 0, 0.1), len(days))
    is_exact_split, rows = rng.random() < 0.4, []
    for segment in segments:
        rates = base_rate * rng.uniform(0.3, 1.5) * rng.uniform(0.8, 1.2, len(arms))
        for day in days:
            for arm, rate in zip(arms, rates, strict=True):
                count = max(round(traffic[day]) if is_exact_split else rng.poisson(traffic[day]), 1)
                reward = rng.binomial(count, min(rate * drift[day], 1))
                rows.append((arm, reward, count, str(START + dt.timedelta(int(day))), segment))
    names = [
        choose(rng, "arm", "variant", "Ad name", "Subject"),
        choose(rng, "clicks", "conversions", "reward", "Link clicks", "converted"),
        choose(rng, "impressions", "count", "visitors", "Impr.", "Sessions"),
        choose(rng, "date", "Day"),
        "device",
    ]
    frame = pl.DataFrame(rows, names, orient="row").drop(["device"] if len(segments) == 1 else [])
    if rng.random() < 0.3:
        frame = frame.with_columns(Cost=rng.uniform(1, 90, len(frame)).round(2))
    if rng.random() < 0.3:
        frame = frame.reverse()
    return Case(f"{shape}, {len(days)} days", frame, True, [])


def generate_log(rng):
    arms, row_count = choose(rng, *ARM_NAMES)[: rng.integers(2, 5)], choose(rng, 12, 40, 200, 1_000, 6_000)
    is_member = rng.random(row_count) < 0.4
    rates = choose(rng, 0.02, 0.1, 0.3) * np.where(is_member, choose(rng, 1, 1.5, 3), choose(rng, 1, 0.3))
    rewards, shape = rng.random(row_count) < rates, choose(rng, "clicks", "clicks", "flags", "amounts")
    reward_name = choose(rng, "reward", "clicked", "converted", "click", "conversion")
    if shape == "amounts":
        rewards = (rewards * rng.lognormal(3, 1, row_count)).round(2)
        reward_name = choose(rng, "revenue", "reward")
    columns = {
        choose(rng, "arm", "variant", "group"): rng.choice(arms, row_count),
        reward_name: rewards if shape != "clicks" else rewards * 1,
    }
    seconds = np.sort(rng.integers(0, choose(rng, 1, 3, 14) * 86_400, row_count)).astype("timedelta64[s]")
    times = np.datetime64(START) + seconds
    optional_columns = {
        choose(rng, "user_id", "id", "visitor"): rng.permutation(row_count) + 1_000,
        "email": [f"person{index}@example.com" for index in range(row_count)],
        choose(rng, "timestamp", "created_at"): times.astype(str),
        "date": times.astype("datetime64[D]").astype(str),
        choose(rng, "age", "n", "size", "total_visits", "score"): rng.integers(1, 80, row_count),
        choose(rng, "past_purchases", "num_orders", "items"): rng.poisson(2, row_count),
        "time_on_page": rng.exponential(30, row_count).round(1),
        "probability": np.full(row_count, 1 / len(arms)),
        "country": rng.choice(["de", "fr", "jp"], row_count),
        "is_member": is_member,
    }
    columns |= {name: cells for name, cells in optional_columns.items() if rng.random() < 0.35}
    return Case(shape, pl.DataFrame(columns), False, ["is_member"] if "is_member" in columns else [])


def generate_case(seed):
    rng = np.random.default_rng(seed)
    return choose(rng, generate_totals, generate_log)(rng)


def read_sums(source, context, **options):
    result = kuji.report(source, context=context or None, **options)
    sums = {
        name: (count, reward) for name, count, reward in result.arms.select("arm", "count", "reward").rows()
    }
    return sums, (result.winner, result.obstacle, sorted(result.audiences))


def add_unused_columns(rng, case, frame):
    columns = {
        "Currency": pl.lit("EUR"),
        "Status": pl.lit("Sent"),
        "Notes": pl.lit(None, pl.String),
        "Reach": rng.integers(1, 5_000, len(frame)),
        "Frequency": rng.uniform(1, 3, len(frame)),
        "Customer ID": pl.lit("123-456-7890"),
        "Campaign name": pl.lit("Winter"),
    }
    return frame.with_columns(**{name: cells for name, cells in columns.items() if rng.random() < 0.6})


def add_outcome_dependent_column(rng, case, frame):
    has_reward = pl.nth(1).cast(pl.Float64).fill_null(0) > 0
    return frame.with_columns(
        **{choose(rng, "Result type", "Badge"): pl.when(has_reward).then(pl.lit("hit"))}
    )


def blank_zeros(rng, case, frame):
    return frame.with_columns(pl.when(pl.nth(1).cast(pl.Float64) != 0).then(pl.nth(1)))


def add_empty_days(rng, case, frame):
    if not case.is_summed:
        return frame
    figure = pl.lit(choose(rng, 0, None), pl.Int64)
    _, reward, count, day, *_ = frame.columns
    empty_rows = frame.head(2).with_columns(**{reward: figure, count: figure, day: pl.lit("2030-03-01")})
    return pl.concat([frame, empty_rows])


def repeat_units(rng, case, frame):
    if not {"user_id", "email"} & set(frame.columns) or frame.dtypes[1].is_float():
        return frame
    return pl.concat([frame, frame[rng.integers(0, 5, 30)]])


def respell_arms(rng, case, frame):
    respelled = pl.first().str.replace(" ", choose(rng, "\u00a0", "  ", " \u200b")).str.normalize("NFD")
    return frame.with_columns(pl.when(pl.int_range(pl.len()) % 7 == 6).then(respelled).otherwise(pl.first()))


CLUTTER = [
    add_unused_columns,
    add_outcome_dependent_column,
    blank_zeros,
    add_empty_days,
    repeat_units,
    respell_arms,
]


def check_cluttered_case(seed, path):
    """Return whether the cluttered table was read."""
    case, rng = generate_case(seed), np.random.default_rng([seed, 1])
    frame, expected = case.frame, read_sums(case.frame, case.context, cumulative=False)
    for add_clutter in CLUTTER:
        frame = add_clutter(rng, case, frame) if rng.random() < 0.5 else frame
    frame.select(rng.permutation(frame.columns).tolist()).write_csv(path)
    try:
        sums, verdict = read_sums(path, case.context)
    except kuji.KujiError as error:
        message = str(error)
    else:
        assert (sums, verdict) == (case.sum_by_arm(), expected[1]), seed
        return True
    assert re.search(r"--\w+|column '", message), seed
    return False


def test_clean_tables_are_read_without_options():
    refusals = []
    for seed in range(100):
        case = generate_case(seed)
        try:
            assert read_sums(case.frame, case.context)[0] == case.sum_by_arm(), (seed, case.shape)
        except kuji.KujiError as error:
            refusals.append((case.shape, str(error)))
    # A few days of traffic that grows like 1, 2, 3 can be indistinguishable from running totals.
    assert len(refusals) <= 4
    for shape, message in refusals:
        assert re.search(r"ramp, [2-7] days", shape)
        assert "--no-cumulative" in message


def test_running_totals_are_never_summed():
    for seed in range(150):
        frame = generate_totals(np.random.default_rng(seed)).frame
        arm, reward, count, day, *_ = frame.columns
        keys = [name for name in (arm, "device") if name in frame.columns]
        if frame[day].n_unique() > 1:
            with pytest.raises(kuji.KujiError, match="--cumulative"):
                read_counts(frame.sort(day).with_columns(pl.col(reward, count).cum_sum().over(keys)))


def test_clutter_gives_the_same_result_or_a_named_refusal(tmp_path):
    assert sum(check_cluttered_case(seed, tmp_path / "cluttered.csv") for seed in range(30)) >= 20
