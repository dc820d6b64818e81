"""A report names the arms that changed, apart from a level that all share."""

import numpy as np
import polars as pl
import pytest

import kuji

DAYS = np.arange(30)


def generate_table(rng, rates_by_arm, counts_by_arm):
    level = 1 + 0.5 * np.sin(DAYS)
    return pl.concat(
        pl.DataFrame(
            {"day": DAYS, "arm": arm, "impressions": count, "clicks": rng.binomial(count, level * rates)}
        )
        for (arm, rates), count in zip(rates_by_arm.items(), counts_by_arm, strict=True)
    )


@pytest.mark.parametrize("arm_count", [2, 3])
@pytest.mark.parametrize(("arm", "rate"), [("a", 0.0), ("b", 0.08)])
def test_the_arm_and_the_period_of_a_change_are_reported(arm_count, arm, rate):
    rates = dict(zip("abc"[:arm_count], (0.05, 0.04, 0.03), strict=False))
    old_rate = rates[arm]
    rates[arm] = np.where(DAYS < 18, old_rate, rate)
    report = kuji.report(generate_table(np.random.default_rng(0), rates, [5_000] * arm_count))
    [change] = report.changes
    assert change == (arm, "18", pytest.approx(old_rate, rel=0.15), pytest.approx(rate, rel=0.15))
    assert f"{arm} changed by period 18" in report.verdict
    assert report.to_dict()["changes"][0]["arm"] == arm


def test_a_shared_level_and_a_moving_split_are_no_change():
    rng = np.random.default_rng(0)
    counts = [200 + 300 * DAYS, 9_000 - 300 * DAYS, np.full(30, 500)]
    reports = (
        kuji.report(generate_table(rng, {"a": 0.05, "b": 0.04, "c": 0.01}, counts), cumulative=False)
        for _ in range(60)
    )
    assert sum(bool(report.changes) for report in reports) <= 2
