"""Presents a result as text, formatted tables, figures and files."""

import os
from pathlib import Path

import polars as pl
lazy from matplotlib.figure import Figure

from kuji.errors import KujiError, build_unknown_name_error
from kuji.files import write_text_file
from kuji.plots.numbers import count_decimals, format_with_interval
from kuji.tables import write_csv
lazy from kuji.plots import simulation
lazy from kuji.plots.page import Section, render_notebook_html, render_page, render_png
lazy from kuji.simulation.result import Result

REGRET_NOTE = "Regret is the expected reward lost to the best eligible arm. Brackets hold 95% intervals."
_TABLES = ("summary", "differences", "runs", "curves", "arms", "predictions", "sweep")
# For each figure: its heading on the page, its function in kuji.plots.simulation, and the tables it takes.
_FIGURES = {
    "overview": ("Overview", "plot_overview", ("summary", "curves")),
    "sweep": ("Sweep", "plot_sweep", ("sweep",)),
    "regret": ("Regret", "plot_regret", ("curves",)),
    "reward": ("Cumulative reward", "plot_cumulative_reward", ("curves",)),
    "best-arm": ("Finding the best arm", "plot_best_arm_rate", ("curves",)),
    "totals": ("Total reward", "plot_total_reward", ("summary",)),
    "arms": ("Arms chosen", "plot_arm_pulls", ("arms",)),
    "predictions": ("Predicted and true rates", "plot_predicted_rates", ("predictions",)),
}


def format_title(result: Result) -> str:
    job = result.job
    runs = "1 run" if job.run_count == 1 else f"{job.run_count:,} runs"
    feedback = f", delay {job.delay:,}" * (job.delay > 0) + f", batches of {job.batch_size:,}" * (
        job.batch_size > 1
    )
    if window := job.scenario.settings.window:
        feedback = f", window {window:,}{feedback}"
    return f"{job.scenario.settings.name}: {runs} of {job.horizon:,} rounds{feedback}, seed {job.seed}"


def build_summary_table(result: Result) -> pl.DataFrame:
    rows = result.summary.to_dicts()
    rewards, regrets = _choose_format(result, "reward"), _choose_format(result, "regret")
    return pl.DataFrame(
        {
            "Policy": result.summary["policy"],
            "Reward": [format_with_interval(row, "reward", rewards) for row in rows],
            "Regret": [format_with_interval(row, "regret", regrets) for row in rows],
            "95th pct.": [f"{row['regret_p95']:{regrets}}" for row in rows],
            "Best arm": [format_with_interval(row, "best_arm_rate", ".0%") for row in rows],
        }
    )


def format_verdicts(result: Result) -> list[str]:
    """Return sentences that compare the policy with the highest reward with each of the others."""
    if result.differences.is_empty():
        return []
    if result.job.run_count == 1:
        return ["The policies are not distinguishable in one run: ask for more."]
    leader, number_format = result.differences["policy"][0], _choose_format(result, "regret")
    lines = [f"Earns most: {leader}."]
    for row in result.differences.filter(policy=leader).to_dicts():
        gain = format_with_interval(row, "gain", number_format)
        if row["verdict"] == "better":
            lines.append(f"It earns {gain} more than {row['rival']}.")
        else:
            lines.append(f"It is not distinguishable from {row['rival']}: the difference is {gain}.")
    if any(arm.cap is not None for arm in result.job.scenario.truth.arms.values()):
        lines.append(
            "With caps, compare rewards: a policy that uses a cap up early lowers its own regret's bar."
        )
    return lines


def draw_figure(result: Result, name: str) -> Figure:
    if name not in _list_figure_names(result):
        raise build_unknown_name_error("figure", name, _list_figure_names(result))
    _, function, tables = _FIGURES[name]
    order = () if name == "sweep" else list(result.run_results)
    frames = [getattr(result, table) for table in tables]
    if name == "sweep":
        frames = [frames[0].drop_nulls("value")]  # a setting of none has no position on the axis
    figure: Figure = getattr(simulation, function)(*frames, title=format_title(result), policies=order)
    return figure


def render_notebook_output(result: Result) -> str:
    """Render the comparison, the summary and the overview, or for a sweep its curves."""
    name = "sweep" if "sweep" in _list_figure_names(result) else "overview"
    image = render_png(draw_figure(result, name))
    section = Section("Results", REGRET_NOTE, build_summary_table(result), image=image, alt=_FIGURES[name][0])
    return render_notebook_html(format_title(result), " ".join(format_verdicts(result)), [section])


def create_directory(directory: str | os.PathLike[str]) -> Path:
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KujiError(f"cannot create the directory {directory}: {error.strerror}") from None
    return Path(directory)


def save_result(result: Result, directory: str | os.PathLike[str]) -> None:
    images = {name: render_png(draw_figure(result, name)) for name in _list_figure_names(result)}
    sections = [Section("Results", [*format_verdicts(result), REGRET_NOTE], build_summary_table(result))]
    sections += [
        Section(_FIGURES[name][0], image=image) for name, image in images.items() if name != "overview"
    ]
    if len(result.run_results) > 2:
        text = "How much more the better policy earns, compared run by run."
        sections.append(Section("Every pair", text, _build_differences_table(result), ("Rival", "Verdict")))
    page = render_page(format_title(result), result.job.scenario.settings.description, sections)
    path = create_directory(directory)
    try:
        for name, image in images.items():
            (path / f"{name}.png").write_bytes(image)
        for name in _TABLES:
            if (table := getattr(result, name)) is not None:
                write_csv(table, path / f"{name}.csv")
        write_text_file(path / "index.html", page)
    except OSError as error:
        raise KujiError(f"cannot write to {directory}: {error.strerror}") from None


def _list_figure_names(result: Result) -> list[str]:
    return [
        name
        for name in _FIGURES
        if name != "sweep" or (result.sweep is not None and result.sweep["value"].count())
    ]


def _build_differences_table(result: Result) -> pl.DataFrame:
    frame, number_format = result.differences, _choose_format(result, "regret")
    gains = [format_with_interval(row, "gain", number_format) for row in frame.to_dicts()]
    return pl.DataFrame(
        {"Policy": frame["policy"], "Rival": frame["rival"], "Gain": gains, "Verdict": frame["verdict"]}
    )


def _choose_format(result: Result, metric: str) -> str:
    """Return one format for a column of the summary, which gives its largest number four digits."""
    return f",.{count_decimals(max(map(abs, result.summary[metric])), 4)}f"
