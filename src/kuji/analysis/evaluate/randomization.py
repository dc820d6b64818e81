"""Estimates the propensities of a randomised test that did not log them, from the arms' counts."""

import polars as pl

from kuji.analysis.report.comparison import fits_even_split, fits_one_split
from kuji.analysis.report.reading import read_report_input
from kuji.analysis.report.strata import Strata
from kuji.analysis.report.summary import summarize
from kuji.analysis.slots import Slots
from kuji.tables.outcomes import Outcomes

INFERRED_NOTE = "with probabilities from the arms' counts, which assumes that arms were assigned at random"


def infer_propensities(outcomes: Outcomes, slots: Slots | None, *, fixed_split: bool) -> pl.Series:
    """Return the share of each row's arm: overall, or by period, audience and slot if those differ.

    Raises:
        KujiError: The split changed within a period, or is uneven and not known to be fixed.
    """
    data = read_report_input(outcomes, fixed_split=fixed_split, infers_audiences=True)
    rows = data.rows.drop("probability", "probabilities", strict=False)
    if slots is not None:
        if slots.rankings is not None:  # shares by slot are not conditional on the earlier slots
            raise outcomes.roles.build_missing_error("probability")
        audiences = pl.col("audience").cast(pl.String) if "audience" in rows.columns else pl.lit("")
        rows = rows.with_columns(audience=pl.format("{} {}", audiences, pl.lit(pl.Series(slots.indices))))
    strata = Strata.from_summary(summarize(rows), rows["arm"].cast(pl.String).unique().to_list())
    counts = strata.outcomes.counts
    if data.has_split_changed or len(strata.arm_names) < 2:
        raise outcomes.roles.build_missing_error("probability")
    if not (fixed_split or strata.has_periods or fits_even_split(counts)):
        raise outcomes.roles.build_error(
            "no probability column, and the arms' counts do not fit an even split: name the column or, if "
            "the split was random and never changed, add fixed_split=True (--fixed-split)"
        )
    keys = [] if fits_one_split(counts) else [name for name in ("period", "audience") if name in rows.columns]
    count = pl.col("count") if "count" in rows.columns else pl.repeat(1.0, pl.len())
    rows = rows.with_columns(count=count)
    total = pl.sum("count").over(keys) if keys else pl.sum("count")
    return rows.select(pl.sum("count").over("arm", *keys) / total).to_series()
