"""`Scenario`: a simulated environment in which to compare policies."""

import math
import os
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from kuji.engine import environment
from kuji.engine.random import Random
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.terms import parse_terms
from kuji.policies import POLICIES, Policy
from kuji.simulation.catalog import EMBEDDING
from kuji.simulation.ground_truth import (
    GroundTruth,
    build_truth,
    build_truth_from_labels,
    list_attribute_names,
    to_arm_table,
)
from kuji.simulation.schema import ScenarioSettings
from kuji.spec import Spec
from kuji.tables import ReadOptions, Table, TableLike, is_table_file, read_counts, read_table
from kuji.tables.outcomes import ColumnChoice
from kuji.tables.outcomes.roles import format_names
from kuji.validation import convert_value, to_builtin, to_int_if_exact

BUILT_IN = {
    file.name.removesuffix(".toml"): file
    for file in resources.files(__package__).joinpath("builtin").iterdir()
}
_ARRIVAL_ORDERS = {
    "random": environment.RANDOM,
    "rotation": environment.ROTATION,
    "shuffled": environment.SHUFFLED,
}
_KEYS_DERIVED_FROM_LABELS = {
    "rates",
    "arms",
    "attributes",
    "context",
    "effects",
    "changes",
    "swing",
    "candidates",
}


class Scenario:
    """The true rates, contexts and default settings of a simulation.

    >>> Scenario(arms={"a": 0.05, "b": 0.07}, horizon=5000)
    <Scenario scenario: 2 arms, 1 contexts>

    Args:
        rates: The arms' rates, as a list or by name.
        **settings: The keys of a scenario file, such as `arms`, `context`, `changes`, `horizon` and `runs`.

    Attributes:
        reading: For a scenario from a table, one line on how the table was read.

    Raises:
        KujiError: A key is unknown, or a value is invalid.
    """

    reading: str | None = None

    def __init__(self, rates: Iterable[float] | Mapping[Any, Any] | None = None, **settings: Any) -> None:
        if isinstance(rates, Mapping):
            settings["arms"] = {str(name): rate for name, rate in rates.items()}
        elif rates is not None:
            settings["rates"] = list(rates) if isinstance(rates, Iterable) else rates
        validated = convert_value(_to_builtin_settings(settings), ScenarioSettings, "scenario")
        self._initialize(validated, build_truth(validated))

    def _initialize(self, settings: ScenarioSettings, truth: GroundTruth) -> None:
        self.settings, self.truth = settings, truth
        has_amounts = settings.amount_spread > 0 or any(arm.amount is not None for arm in truth.arms.values())
        self.reward = settings.reward or ("amount" if has_amounts else "binary")
        if has_amounts and self.reward == "binary":
            raise KujiError('amounts need reward = "amount"')
        arms_without_amount = [name for name, arm in truth.arms.items() if arm.amount is None]
        if 0 < len(arms_without_amount) < len(truth.arms):
            raise KujiError(f"arm {arms_without_amount[0]!r} has no amount, though other arms have")
        if settings.has_rankings and (settings.window or settings.reward_delay):
            raise KujiError("slots and [candidates] take delay and batch, but no window or reward_delay")
        if settings.terms is not None:
            parse_terms(settings.terms, truth.fields, list_attribute_names(truth.arms))
        self.amounts = np.array([1.0 if arm.amount is None else arm.amount for arm in truth.arms.values()])
        for name in settings.terms_for or []:
            if name not in POLICIES:
                raise build_unknown_name_error("policy in terms_for,", name, POLICIES)

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Self:
        """Return the built-in scenario named `source`, or the one in the TOML file at that path.

        Raises:
            KujiError: There is no such scenario, or the file is unreadable or invalid.
        """
        file = BUILT_IN.get(source.lower()) if isinstance(source, str) else None
        if is_table_file(source):
            raise KujiError(
                f"{source} is not a TOML file: for a table, use Scenario.from_counts or from_labels"
            )
        if file is None and not Path(source).suffix and not Path(source).exists():
            raise build_unknown_name_error("scenario", str(source), sorted(BUILT_IN))
        try:
            settings = tomllib.loads((file or Path(source)).read_text("utf-8-sig"))
            settings.setdefault("name", Path(source).stem)
            return cls(**settings)
        except OSError as error:
            raise KujiError(f"{source}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise KujiError(f"{source}: a TOML file must be saved as UTF-8") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise KujiError(f"{source} is not valid TOML: {error}") from None
        except KujiError as error:
            raise KujiError(f"{source}: {str(error).removeprefix('scenario: ')}") from None

    @classmethod
    def from_counts(
        cls,
        table: TableLike,
        *,
        arm: str | None = None,
        reward: str | None = None,
        count: ColumnChoice = None,
        unit: ColumnChoice = None,
        cumulative: bool | None = None,
        **settings: Any,
    ) -> Self:
        """Return a scenario whose true rates are those observed in a table of outcomes.

        Args:
            table: A file or a frame of outcomes, events or totals.
            arm: The column of arms. By default, each column is found by its usual names.
            reward: The column of rewards or rates or, if the rows are events, the rewarded event.
            count: The column with each row's number of outcomes, or False if each row is one.
            unit: The column of people's ids, each of which counts once, or False to count every row.
            cumulative: Whether the rows are running totals. By default, rows that look so are an error.
            **settings: Options of `read_table`, such as `where`, and further scenario keys. `horizon`
                defaults to the table's total count.

        Raises:
            KujiError: The table is unreadable or ambiguous, or an arm has a count of 0.
        """
        readings: list[str] = []
        counts = read_counts(
            table,
            arm=arm,
            reward=reward,
            count=count,
            unit=unit,
            cumulative=cumulative,
            on_read=readings.append,
            **_pop_read_options(settings),
        )
        if empty_arms := counts.filter(pl.col("count") == 0)["arm"].to_list():
            raise KujiError(f"arm {empty_arms[0]!r} has a count of 0, so it has no rate")
        rates = dict(zip(counts["arm"], counts["reward"] / counts["count"], strict=True))
        extra = settings.pop("arms", {})
        arms = {name: {"rate": rate} for name, rate in rates.items()}
        arms |= {name: arms.get(name, {}) | to_arm_table(entry) for name, entry in extra.items()}
        settings.setdefault("name", _get_source_name(table, "counts"))
        settings.setdefault("horizon", int(counts["count"].sum()))
        scenario = cls(arms=arms, **settings)
        scenario.reading = readings[0]
        return scenario

    @classmethod
    def from_labels(cls, table: TableLike, label: str = "label", **settings: Any) -> Self:
        """Return a classification table as a scenario: each row is a context, and each class an arm.

        The correct class has the reward 1. Each run shuffles the rows.

        Args:
            table: A file or a frame.
            label: The column of classes. All other columns are the context.
            **settings: Options of `read_table`, such as `where`, and further scenario keys. `horizon`
                defaults to one pass, up to 10,000 rounds.

        Raises:
            KujiError: The table is unreadable, or has fewer than two classes or no other column.
        """
        if conflicting := _KEYS_DERIVED_FROM_LABELS & settings.keys():
            raise KujiError(
                f"from_labels takes its arms and contexts from the table, so not {min(conflicting)}"
            )
        truth = build_truth_from_labels(rows := read_table(table, **_pop_read_options(settings)), label)
        defaults = {"name": _get_source_name(table, "labels"), "horizon": min(len(rows), 10_000), "runs": 10}
        scenario = cls.__new__(cls)
        scenario._initialize(
            convert_value(defaults | {"arrival": "shuffled"} | settings, ScenarioSettings, "scenario"), truth
        )
        columns = f"label {rows.resolve_column(label)!r}, context {format_names(list(truth.fields))}"
        summary = f"Read {len(rows):,} rows as labelled examples: {columns}"
        scenario.reading = "; ".join([summary, *rows.notes]) + "."
        return scenario

    @property
    def rates(self) -> pl.DataFrame:
        """The true rates in the first round, a row for each context and arm."""
        contexts, arms = np.indices(self.truth.rates.shape[1:]).reshape(2, -1)
        columns = {name: column.gather(contexts) for name, column in self.truth.contexts.items()}
        columns = {
            f"context_{name}" if name in ("arm", "rate") else name: column for name, column in columns.items()
        }
        names = pl.Series(list(self.truth.arms)).gather(arms)
        return pl.DataFrame(columns | {"arm": names, "rate": self.truth.rates[0].ravel()})

    def list_default_policies(self) -> list[str]:
        if self.settings.policies:
            return self.settings.policies
        if self.settings.candidates:
            return ["random", "epsilon-greedy", "auto"]
        if not self.truth.fields:
            return ["random", "epsilon-greedy", "ucb", "thompson", "auto"]
        models = ["linucb", "linear-thompson", *["logistic-thompson"] * (self.reward == "binary")]
        return ["random", *models, "auto"]

    def build_spec(self, policy: Policy) -> Spec:
        """Return the spec of a bandit with this policy in this scenario."""
        if (embeddings := self.truth.embeddings) is not None:
            attributes = {EMBEDDING: embeddings.shape[1]} if embeddings.size else {}
            return Spec.create(
                None, attributes=attributes, context=self.truth.fields, reward=self.reward, policy=policy
            )
        terms_for = self.settings.terms_for
        takes_terms = policy.uses_terms and (terms_for is None or policy.name in terms_for)
        return Spec.create(
            {name: arm.attributes for name, arm in self.truth.arms.items()},
            context=self.truth.fields,
            reward=self.reward,
            policy=policy,
            caps={name: arm.cap for name, arm in self.truth.arms.items() if arm.cap is not None},
            terms=self.settings.terms if takes_terms else None,
        )

    def build_environment(self) -> environment.Environment:
        truth, seasonality = self.truth, self.settings.seasonality
        return environment.Environment(
            rng=Random(),
            arrival_order=_ARRIVAL_ORDERS[self.settings.arrival],
            cumulative_weights=truth.weights.cumsum(),
            keyframe_rounds=truth.keyframe_rounds,
            rates=truth.rates,
            seasonal_amplitude=seasonality.amplitude if seasonality else 0.0,
            seasonal_period=seasonality.period if seasonality else 1.0,
            amounts=self.amounts,
            log_amount_deviation=math.sqrt(math.log1p(self.settings.amount_spread**2)),
            start_rounds=np.array([arm.start for arm in truth.arms.values()]),
            end_rounds=np.array([arm.end for arm in truth.arms.values()]),
            initial_best_means=(truth.rates[0] * self.amounts).max(axis=1),
            is_stationary=len(truth.rates) == 1 and not seasonality,
            permutation=np.zeros(len(truth.weights), np.uint32),
        )

    def compute_true_means(self, round_index: int) -> np.ndarray:
        """Return the expected rewards in a round, by context and arm."""
        return np.asarray(self.compute_true_rates(round_index) * self.amounts)

    def compute_true_rates(self, round_index: int, contexts: int | slice = slice(None)) -> np.ndarray:
        """Return the rates in a round for some contexts, by arm."""
        rounds, seasonality = self.truth.keyframe_rounds, self.settings.seasonality
        rates: np.ndarray = self.truth.rates[0, contexts]
        if len(rounds) > 1:
            position = float(np.interp(round_index, rounds, np.arange(len(rounds))))
            before, after = self.truth.rates[[math.floor(position), math.ceil(position)], contexts]
            rates = before + position % 1 * (after - before)
        if seasonality:
            rates = rates * environment.compute_seasonal_factor(
                seasonality.amplitude, seasonality.period, round_index
            )
        return rates

    def __repr__(self) -> str:
        _, contexts, arms = self.truth.rates.shape
        return f"<Scenario {self.settings.name}: {arms:,} arms, {contexts:,} contexts>"


def _to_builtin_settings(value: Any) -> Any:
    """Convert NumPy values recursively, and floats such as 1e4 to integers."""
    value = to_builtin(value)
    if isinstance(value, dict):
        return {key: _to_builtin_settings(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin_settings, value))
    return to_int_if_exact(value)


def _pop_read_options(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings.pop(name) for name in ReadOptions.__optional_keys__ if name in settings}


def _get_source_name(table: TableLike, default: str) -> str:
    if isinstance(table, Table):
        table = table.source
    return Path(table).name.partition(".")[0] if isinstance(table, str | os.PathLike) else default
