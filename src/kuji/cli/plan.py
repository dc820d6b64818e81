"""`kuji plan`."""

from typing import Annotated

from typer import Option

from kuji.cli.options import JsonOption
from kuji.cli.pages import PageOption, write_page
from kuji.errors import KujiError
lazy from kuji import plan_traffic
lazy from kuji.analysis.planning import output
lazy from kuji.cli.terminal import create_console, print_json, print_lines, print_table


def plan_test(
    baseline: Annotated[
        str, Option("--baseline", metavar="NUMBER", help="Today's rate, as in 0.19 or 19%, or mean amount.")
    ],
    lift: Annotated[
        str | None,
        Option("--lift", metavar="NUMBER", help="The relative improvement to detect, as in 0.05 or 5%."),
    ] = None,
    arm_count: Annotated[int, Option("--arms", help="The number of arms, with the control.")] = 2,
    daily_traffic: Annotated[float | None, Option("--daily-traffic", help="Decisions a day.")] = None,
    decision_count: Annotated[
        int | None, Option("--decisions", help="The traffic that is available, over all arms.")
    ] = None,
    day_count: Annotated[int | None, Option("--days", help="The same in days of --daily-traffic.")] = None,
    standard_deviation: Annotated[
        float | None, Option("--standard-deviation", help="For amounts: that of one decision's reward.")
    ] = None,
    power: Annotated[
        str | None,
        Option("--power", metavar="NUMBER", help="The chance of finding the winner. By default 80%."),
    ] = None,
    alpha: Annotated[
        str, Option("--alpha", metavar="NUMBER", help="The chance of a false winner. By default 5%.")
    ] = "5%",
    is_final: Annotated[bool, Option("--final", help="Plan one look, with report --final.")] = False,
    is_minimized: Annotated[bool, Option("--minimize", help="The improvement is a decrease.")] = False,
    output_path: PageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say how much traffic a lift needs, or what lift your traffic can detect.

    This is a sample size and power calculation for `kuji report`. Give --lift to get the traffic, the
    traffic (--decisions, or --days with --daily-traffic) to get the smallest detectable lift, or both to get
    the power. It assumes that one arm is better by the lift, and that the others are at the baseline.

    Example: kuji plan --baseline 19% --lift 5% --daily-traffic 5000
    """
    plan = plan_traffic(
        baseline=_parse_fraction(baseline, "--baseline"),
        lift=None if lift is None else _parse_fraction(lift, "--lift"),
        arm_count=arm_count,
        power=None if power is None else _parse_fraction(power, "--power"),
        alpha=_parse_fraction(alpha, "--alpha"),
        daily_traffic=daily_traffic,
        decision_count=decision_count,
        day_count=day_count,
        standard_deviation=standard_deviation,
        final=is_final,
        minimize=is_minimized,
    )
    if output_path:
        write_page(output_path, plan.html())
    if as_json:
        print_json(plan.to_dict())
        return
    console = create_console()
    console.print(output.format_headline(plan), style="bold")
    console.print(output.format_explanation(plan), end="\n\n")
    print_table(output.build_designs_table(plan))
    console.print()
    print_lines(output.format_bandit_comparison(plan), *output.format_notes(plan))


def _parse_fraction(text: str, option: str) -> float:
    try:
        return float(text.strip().replace("%", "e-2"))
    except ValueError:
        raise KujiError(f"{option}: write {text!r} as a number, as in 0.05 or 5%") from None
