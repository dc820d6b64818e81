"""The columns of `Report.arms`, for reports on arms and on items."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from kuji.analysis.numerics import divide_or_zero
from kuji.analysis.report.options import ReportOptions
from kuji.analysis.report.sums import OutcomeSums
from kuji.arrays import Flags, Floats


def build_arms_frame(
    arm_names: list[str],
    totals: OutcomeSums,
    late_rewards: Floats,
    *,
    rates: Iterable[Floats],
    adjusted_rates: Iterable[Floats],
    lifts: Iterable[Floats],
    probability_best: Floats,
    is_winner: Flags,
    is_ruled_out: Flags,
    options: ReportOptions,
) -> pl.DataFrame:
    """`rates`, `adjusted_rates` and `lifts` each have values, lower and upper bounds. NaN becomes null."""
    flags_by_status = {
        "winner": is_winner,
        "stopped": np.array([name in options.stopped for name in arm_names]),
        "retired": ~options.flag_live_arms(arm_names),
        "ruled out": is_ruled_out,
    }
    columns = {
        "arm": arm_names,
        "count": totals.counts.round().astype(int),
        "reward": totals.rewards,
        **dict(zip(("rate", "low", "high"), rates, strict=True)),
        "probability_best": probability_best,
        **dict(zip(("adjusted", "adjusted_low", "adjusted_high"), adjusted_rates, strict=True)),
        **dict(zip(("lift", "lift_low", "lift_high"), lifts, strict=True)),
        "late_share": divide_or_zero(late_rewards, late_rewards + totals.rewards),
        "ruled_out": is_ruled_out,
        "status": np.select(list(flags_by_status.values()), list(flags_by_status), "running"),
    }
    return pl.DataFrame(columns).fill_nan(None)
