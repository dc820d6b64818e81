"""Decides whether a rate without a percent sign, such as 0.2, is a fraction or a percentage."""

import re

import polars as pl

from kuji.tables.outcomes.candidates import list_metric_columns, match_columns
from kuji.tables.outcomes.count_column import find_rate_basis
from kuji.tables.outcomes.roles import ColumnRoles
from kuji.tables.outcomes.vocabulary import get_family, matches_name
from kuji.tables.roles import infer_role, normalize_column_name
from kuji.tables.table import Table

_CLICK_RATE_NAME = re.compile(r".*(?:ctr|click(?:through)?rate|クリック率)")
_CONVERSION_RATE_NAME = re.compile(r".*(?:cvr|conv(?:ersion)?rate|コンバージョン率)")
_MAX_PLAUSIBLE_FRACTIONS = {_CLICK_RATE_NAME: 0.1, _CONVERSION_RATE_NAME: 0.5}
_COST_NAME = re.compile(r"cost|spend|amountspent|費用|消化金額")
_COST_PER_CLICK_NAME = re.compile(
    r"(?:avg|average)?(?:cpc|cost(?:per|/)(?:link)?click)|(?:平均)?クリック単価"
)
_MAX_CLICK_RATIO = 3  # between two measures of the same clicks, such as all clicks and link clicks
_MAX_DECIMALS = 6


def convert_rates(
    roles: ColumnRoles, table: Table, rates: pl.Series, counts: pl.Series, is_binary: bool
) -> pl.Series:
    """Return the rates as fractions. Raises `KujiError` if their scale is ambiguous."""
    column, basis = rates.name, find_rate_basis(roles, rates.name)
    if basis is None:  # an arm that was never shown has no rate
        table.reject(rates.is_null() & (counts > 0), column, "needs a number")
    rates = rates.fill_null(0)
    lacks_percent_sign = (~table.text(column).str.contains("[%％]") & (rates > 0)).fill_null(False)
    is_percentage = table.has_percentages
    if is_percentage is None and basis is not None:
        return rates / basis.scale
    if is_percentage is None and lacks_percent_sign.any():
        is_percentage = _infer_is_percentage(roles, rates, counts, lacks_percent_sign, is_binary)
        if is_percentage is None:
            problem = (
                "could be a fraction or a percentage: give --percent if 0.2 is 0.2%, or else --no-percent"
            )
            table.reject(lacks_percent_sign, column, problem)
    if is_percentage:
        rates = (rates / 100).zip_with(lacks_percent_sign, rates)
    if is_binary:
        table.reject(
            rates > 1, column, "is not a rate from 0 to 1: write a percentage as in 2.3%, or give --percent"
        )
    return rates


def _infer_is_percentage(
    roles: ColumnRoles, rates: pl.Series, counts: pl.Series, lacks_percent_sign: pl.Series, is_binary: bool
) -> bool | None:
    """Return whether the rates in `lacks_percent_sign` are percentages, or None if that is ambiguous."""
    column, has_signed_rates = rates.name, (~lacks_percent_sign & (rates > 0)).any()
    if is_binary and not has_signed_rates and (scale := _infer_scale_from_clicks(roles, column)):
        return scale == 100
    rates, counts = rates.filter(lacks_percent_sign), counts.filter(lacks_percent_sign)
    if "%" in normalize_column_name(column):
        # Under "CTR (%)", 2.3 is a percentage, but 0.5 may be a fraction that Excel displays as 50%.
        return True if (rates > 1).any() else None
    if not is_binary or (rates > 1).any():
        return False
    if has_signed_rates or _has_unrounded_percentages(rates, counts):
        return None
    is_implausible = any(
        matches_name(pattern, column) and float((rates * counts).sum()) > max_fraction * float(counts.sum())
        for pattern, max_fraction in _MAX_PLAUSIBLE_FRACTIONS.items()
    )
    is_suspect = is_implausible or _has_other_percentages(roles)
    return None if is_suspect and _could_be_percentages(rates, counts) else False


def _infer_scale_from_clicks(roles: ColumnRoles, column: str) -> int | None:
    """Return 1 or 100 if a column of clicks, or the cost over the cost per click, fits that click rate."""
    if not matches_name(_CLICK_RATE_NAME, column):
        return None
    read_numbers = roles.read_sample_numbers
    click_columns = [
        read_numbers(name) for name in list_metric_columns(roles, "reward") if get_family(name) == "click"
    ]
    click_columns += [
        read_numbers(cost, expect_integers=False) / read_numbers(price, expect_integers=False)
        for cost in match_columns(roles, _COST_NAME)
        for price in match_columns(roles, _COST_PER_CLICK_NAME)
    ]
    rate_products = read_numbers(column, expect_integers=False) * read_numbers(str(roles.get_column("count")))
    for clicks in click_columns:
        is_comparable = clicks.is_finite() & rate_products.is_not_null()
        click_sum, product_sum = (float(each.filter(is_comparable).sum()) for each in (clicks, rate_products))
        for scale in 1, 100:
            if click_sum / _MAX_CLICK_RATIO < product_sum / scale < click_sum * _MAX_CLICK_RATIO:
                return scale
    return None


def _has_other_percentages(roles: ColumnRoles) -> bool:
    """Whether another rate is above 1 without a percent sign."""
    return any(
        (roles.read_sample_numbers(name, expect_integers=False) > 1).any()
        and not roles.sample.text(name).str.contains("[%％]").any()
        for name in roles.list_unknown_columns()
        if infer_role(name) == "rate" and "%" not in normalize_column_name(name)
    )


def _could_be_percentages(rates: pl.Series, counts: pl.Series) -> bool:
    """Whether whole rewards give these percentages, to as many decimals as the rates have."""
    decimals = next(
        (each for each in range(_MAX_DECIMALS) if (rates == rates.round(each)).all()), _MAX_DECIMALS
    )
    rewards = rates * counts / 100
    rounding_errors = counts / 100 * 0.5 * 10.0**-decimals
    return bool(((rewards - rewards.round()).abs() <= rounding_errors + 1e-9).all())


def _has_unrounded_percentages(rates: pl.Series, counts: pl.Series) -> bool:
    """Whether unrounded rates give whole rewards as percentages. As fractions, 1 row in 100 would."""
    rewards = (rates * counts / 100).filter(rates != rates.round(4))
    return len(rewards) > 1 and bool(
        ((rewards - rewards.round()).abs() < 0.005).all() and (rewards > 0.5).all()
    )
