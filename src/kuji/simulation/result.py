"""`Result`: a simulation's numbers as tables."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import stdtrit
lazy from matplotlib.figure import Figure

from kuji.arrays import Floats
from kuji.engine.simulator import BEST_ARM_RATE, EXPECTED_REWARD, REGRET, REWARD
from kuji.simulation import output
from kuji.simulation.job import Job, RunResults

_METRICS = {"reward": REWARD, "regret": REGRET, "best_arm_rate": BEST_ARM_RATE}


class SweepPoint(NamedTuple):
    policy: str
    setting: str
    value: float | None


class Result:
    """The result of `simulate` or `sweep`.

    Every table is a Polars frame. Columns ending in `_low` and `_high` bound a 95% confidence interval of
    the mean over runs (Student's t).

    Attributes:
        seed: The seed that reproduces the result.
    """

    def __init__(self, job: Job, results: dict[str, RunResults], points: Sequence[SweepPoint] = ()) -> None:
        self.job, self.run_results, self._points = job, results, points
        self.seed = job.seed

    @cached_property
    def summary(self) -> pl.DataFrame:
        """A row for each `policy`, with the means over runs of `reward`, `regret` and `best_arm_rate`.

        `regret_p95` is the 95th percentile of regret. `best_arm_rate` covers the last 1% of rounds.
        """

        def build_row(results: RunResults) -> dict[str, Any]:
            runs, columns = results.runs, dict[str, Any]()
            for name, metric in _METRICS.items():
                columns |= self._compute_interval(
                    name, runs[:, metric].mean(keepdims=True), runs[:, metric].var()
                )
                if metric == REGRET:
                    columns["regret_p95"] = np.quantile(runs[:, REGRET], [0.95])
            return columns

        return self._concat_by_policy(build_row)

    @cached_property
    def runs(self) -> pl.DataFrame:
        """`reward`, `regret` and `best_arm_rate` for each `policy` and `run`.

        Runs with the same number had the same random numbers.
        """
        numbers = {"run": np.arange(self.job.run_count)}
        return self._concat_by_policy(
            lambda results: numbers | {name: results.runs[:, metric] for name, metric in _METRICS.items()}
        )

    @cached_property
    def curves(self) -> pl.DataFrame:
        """A row for each `policy` and each of 100 values of `round`.

        `reward` and `regret` are cumulative, and `best_arm_rate` covers the rounds since the previous row.
        """

        def build_rows(results: RunResults) -> dict[str, Any]:
            means, squares = results.curves / self.job.run_count
            columns: dict[str, Any] = {"round": self.job.checkpoints}
            for name, metric in _METRICS.items():
                columns |= self._compute_interval(name, means[:, metric], (squares - means**2)[:, metric])
            return columns

        return self._concat_by_policy(build_rows)

    @cached_property
    def differences(self) -> pl.DataFrame:
        """For each pair, the `gain` in expected reward of the better `policy` over its `rival`, run by run.

        That is the regret saved, unless there are caps: then each policy has its own best eligible arm.
        `verdict` is "better" or "not distinguishable".
        """
        earnings = {label: results.runs[:, EXPECTED_REWARD] for label, results in self.run_results.items()}
        pairs = list(itertools.combinations(sorted(earnings, key=lambda label: -earnings[label].mean()), 2))
        gains = np.array([earnings[better] - earnings[rival] for better, rival in pairs])
        gains[np.abs(gains) < 1e-12 * max(np.abs(each).max() for each in earnings.values())] = 0  # rounding
        gains = gains.reshape(len(pairs), self.job.run_count)
        frame = pl.DataFrame(pairs, {"policy": pl.String, "rival": pl.String}, orient="row")
        frame = frame.hstack(
            pl.DataFrame(self._compute_interval("gain", gains.mean(1), gains.var(1))).fill_nan(None)
        )
        is_clear = pl.col("gain_low") > 0
        return frame.with_columns(
            verdict=pl.when(is_clear).then(pl.lit("better")).otherwise(pl.lit("not distinguishable"))
        )

    @cached_property
    def arms(self) -> pl.DataFrame:
        """For each `policy` and `arm`, the mean number of decisions in a run (`pulls`), and their `share`.

        `rate` is the arm's true mean reward in the last round.
        """
        job, truth = self.job, self.job.scenario.truth
        rates = np.average(job.scenario.compute_true_means(job.horizon - 1), axis=0, weights=truth.weights)
        return self._concat_by_policy(
            lambda results: {
                "arm": list(truth.arms),
                "rate": rates,
                "pulls": results.pulls / job.run_count,
                "share": results.pulls / job.run_count / job.horizon / len(job.scenario.settings.slots),
            }
        )

    @cached_property
    def predictions(self) -> pl.DataFrame:
        """For each `policy`, `context` and `arm`, the true `rate` and the policy's last estimate.

        `predicted` is the estimate's mean over runs, and `spread` is its standard deviation.
        """
        job, truth = self.job, self.job.scenario.truth
        truths = {
            "context": np.repeat(
                [truth.get_context_label(index) for index in range(job.predicted_context_count)],
                len(truth.arms),
            ),
            "arm": list(truth.arms) * job.predicted_context_count,
            "rate": job.scenario.compute_true_means(job.horizon - 1)[: job.predicted_context_count].ravel(),
        }

        def build_rows(results: RunResults) -> dict[str, Any]:
            total, squares, count = results.predictions.reshape(3, -1)
            count = np.where(count > 0, count, np.nan)
            deviation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
            return truths | {"predicted": total / count, "spread": deviation}

        return self._concat_by_policy(build_rows).drop_nulls("predicted")

    @cached_property
    def sweep(self) -> pl.DataFrame | None:
        """From `kuji.sweep`, the summary with each row's `setting` and `value`."""
        if not self._points:
            return None
        schema = {"policy": pl.String, "setting": pl.String, "value": pl.Float64}
        return pl.DataFrame(self._points, schema, orient="row").hstack(self.summary.drop("policy"))

    def plot(self, figure: str | None = None) -> Figure:
        """Return a Matplotlib figure.

        Args:
            figure: "overview", "regret", "reward", "best-arm", "totals", "arms", "predictions" or "sweep".
                By default the overview, or for a sweep its curves.

        Raises:
            KujiError: There is no such figure.
        """
        return output.draw_figure(self, figure or ("sweep" if self._points else "overview"))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the figures as PNG, the tables as CSV, and index.html into a directory.

        Args:
            folder: The output directory.

        Raises:
            KujiError: The directory cannot be created or written.
        """
        output.save_result(self, folder)

    def _repr_html_(self) -> str:
        return output.render_notebook_output(self)

    def __repr__(self) -> str:
        return f"{output.format_title(self)}\n{self.summary}"

    def _concat_by_policy(self, columns: Callable[[RunResults], dict[str, Any]]) -> pl.DataFrame:
        frames = [
            pl.DataFrame(columns(results)).select(pl.lit(label).alias("policy"), pl.all())
            for label, results in self.run_results.items()
        ]
        return pl.concat(frames).fill_nan(None)

    def _compute_interval(
        self, name: str, mean: Floats, variance: Floats | np.floating[Any]
    ) -> dict[str, Floats]:
        """Return the mean with its Student's t interval, from the variance over runs. One run has none."""
        degrees_of_freedom = self.job.run_count - 1
        margin = (
            stdtrit(degrees_of_freedom, 0.975) * np.sqrt(np.maximum(variance, 0) / degrees_of_freedom)
            if degrees_of_freedom
            else np.nan
        )
        lowest, highest = {"best_arm_rate": (0, 1), "regret": (0, np.inf)}.get(name, (-np.inf, np.inf))
        low, high = np.maximum(mean - margin, lowest), np.minimum(mean + margin, highest)
        return {name: mean, f"{name}_low": low, f"{name}_high": high}
