"""`plan_traffic`: solves for the traffic, the lift or the power."""

import math
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from kuji.analysis.planning.power import MAX_DECISIONS, MIN_DECISIONS_PER_ARM, Design
from kuji.analysis.planning.result import TrafficPlan
from kuji.analysis.report.criterion import Criterion
from kuji.analysis.report.e_values import ALPHA
from kuji.errors import KujiError
from kuji.validation import convert_value

_DEFAULT_POWER = 0.8
_MAX_MAGNITUDE = 1e50
_Number = Annotated[float, Meta(ge=-_MAX_MAGNITUDE, le=_MAX_MAGNITUDE)]
_Positive = Annotated[float, Meta(ge=1 / _MAX_MAGNITUDE, le=_MAX_MAGNITUDE)]
_Count = Annotated[int, Meta(ge=1, le=MAX_DECISIONS)]
_ArmCount = Annotated[int, Meta(ge=2, le=100)]
_Power = Annotated[float, Meta(ge=0.5, le=0.99)]


def plan_traffic(
    baseline: float,
    lift: float | None = None,
    *,
    arm_count: int = 2,
    power: float | None = None,
    alpha: float = ALPHA,
    daily_traffic: float | None = None,
    decision_count: int | None = None,
    day_count: int | None = None,
    standard_deviation: float | None = None,
    final: bool = False,
    minimize: bool = False,
) -> TrafficPlan:
    """Plan an even split in which one arm is better than all the others, for the verdict of `report`.

    This is a sample size calculation. Give `lift` to get the traffic, the traffic to get the minimum
    detectable lift, or both to get the power.

    >>> plan_traffic(baseline=0.19, lift=0.05, daily_traffic=5_000, final=True).day_count
    11

    Args:
        baseline: The rate of the other arms or, with `standard_deviation`, their mean amount.
        lift: The best arm's improvement, relative to `baseline`: 0.05 takes a rate of 20% to 21%.
        arm_count: The number of arms, including the control, from 2 to 100.
        power: The probability that the report names the best arm, from 0.5 to 0.99. By default 0.8.
        alpha: The bound on the probability of a false winner, as for `report`.
        daily_traffic: The number of decisions a day, over all arms.
        decision_count: The traffic that is available, over all arms.
        day_count: The same, in days of `daily_traffic`.
        standard_deviation: For amounts, that of one decision's reward, counting those that earn 0.
        final: Whether to plan for one look with `report(final=True)`, not for the sequential verdict.
        minimize: Whether the improvement is a decrease, as for bounces or costs.

    Returns:
        The plan, with a forecast for a bandit in place of the even split.

    Raises:
        KujiError: An argument is invalid, the lift needs over 10¹² decisions, or the traffic detects none.
    """
    criterion = Criterion(minimize, alpha, final)
    baseline = convert_value(baseline, _Number, "baseline")
    lift = _convert_optional(lift, _Number, "lift")
    power = _convert_optional(power, _Power, "power")
    daily_traffic = _convert_optional(daily_traffic, _Positive, "daily_traffic")
    design = Design(
        baseline=baseline,
        lift=lift or 0.0,
        standard_deviation=_convert_optional(standard_deviation, _Positive, "standard_deviation"),
        arm_count=convert_value(arm_count, _ArmCount, "arm_count"),
        criterion=criterion,
    )
    _check_baseline(design)
    if lift is not None:
        _check_lift(design)
    decision_count = _read_available_traffic(decision_count, day_count, daily_traffic, design.arm_count)

    if decision_count is None:
        if lift is None:
            raise KujiError(
                "give lift (--lift), or the traffic as decision_count (--decisions) or day_count (--days)"
            )
        power = power or _DEFAULT_POWER
        if (decision_count := design.find_decision_count(power)) is None:
            raise KujiError(f"a lift of {lift:g} is too small: {MAX_DECISIONS:,} decisions do not detect it")
        return TrafficPlan(design, decision_count, power, daily_traffic, "decision_count")
    if lift is None:
        power = power or _DEFAULT_POWER
        if (lift := design.find_detectable_lift(decision_count, power)) is None:
            raise KujiError(f"{decision_count:,} decisions detect no lift with a power of {power:g}")
        return TrafficPlan(replace(design, lift=lift), decision_count, power, daily_traffic, "lift")
    if power is not None:
        raise KujiError("lift and the traffic determine the power: omit one of the three")
    return TrafficPlan(design, decision_count, design.compute_power(decision_count), daily_traffic, "power")


def _convert_optional(value: Any, target_type: Any, name: str) -> Any:
    return None if value is None else convert_value(value, target_type, name)


def _check_baseline(design: Design) -> None:
    if design.standard_deviation is None and not 0 < design.baseline < 1:
        raise KujiError(
            f"baseline is {design.baseline:g}, which is not a rate between 0 and 1: for amounts, give "
            "standard_deviation (--standard-deviation)"
        )
    if abs(design.baseline) < 1 / _MAX_MAGNITUDE:
        raise KujiError("baseline must not be 0, since lift is relative to it")


def _check_lift(design: Design) -> None:
    if design.lift <= 0:
        raise KujiError(
            f"lift must be above 0, not {design.lift:g}: for a decrease, add minimize (--minimize)"
        )
    if design.standard_deviation is None and not 0 <= design.best_mean <= 1:
        raise KujiError(
            f"a lift of {design.lift:g} takes the rate from {design.baseline:g} to {design.best_mean:g}: "
            "lift is a fraction, such as 0.05 for 5%"
        )


def _read_available_traffic(
    decision_count: int | None, day_count: int | None, daily_traffic: float | None, arm_count: int
) -> int | None:
    if day_count is not None:
        if decision_count is not None:
            raise KujiError("give decision_count (--decisions) or day_count (--days), not both")
        if daily_traffic is None:
            raise KujiError("day_count (--days) needs daily_traffic (--daily-traffic)")
        decision_count = math.floor(convert_value(day_count, _Count, "day_count") * daily_traffic)
    if decision_count is None:
        return None
    decision_count = int(convert_value(decision_count, _Count, "decision_count"))
    if decision_count < (min_count := MIN_DECISIONS_PER_ARM * arm_count):
        raise KujiError(f"{arm_count} arms need at least {min_count:,} decisions, not {decision_count:,}")
    return decision_count
