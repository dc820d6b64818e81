"""Computes a scenario's true rates from its settings, or from a labelled table."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from kuji.arrays import Floats, Ints, Singles
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.context import CATEGORY, NUMBER, FieldKind
from kuji.features.reading import read_columns
from kuji.features.terms import filter_fields
from kuji.simulation.catalog import generate_items
from kuji.simulation.contexts import ContextDistribution
from kuji.simulation.effects import EffectEvaluator
from kuji.simulation.schema import ArmSettings, Rate, ScenarioSettings
from kuji.spec import combinations
from kuji.tables import Table
from kuji.validation import convert_value

MAX_RATES = 10**8  # keyframes × contexts × arms
_MIN_LOG_ODDS = -700.0  # `exp` overflows soon after


@dataclass(frozen=True)
class GroundTruth:
    """The possible contexts, and each arm's rate in them. Rates are interpolated between keyframes."""

    arms: dict[str, ArmSettings]
    fields: dict[str, FieldKind]
    contexts: dict[str, pl.Series]  # a column for each field
    weights: Floats
    keyframe_rounds: Ints
    rates: Floats  # by keyframe, context and arm
    embeddings: Singles | None = None  # by arm, if the arms are candidates

    def get_context(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.contexts.items()}

    def get_context_label(self, index: int) -> str:
        if len(self.fields) > 3 or any(kind != CATEGORY for kind in self.fields.values()):
            return f"row {index + 1}"
        return "/".join(map(str, self.get_context(index).values()))


def _check_size(*sizes: int) -> None:
    if math.prod(sizes) > MAX_RATES:
        raise KujiError(
            f"contexts × arms × changes make {math.prod(sizes):,} rates: the limit is {MAX_RATES:,}"
        )


def build_truth(settings: ScenarioSettings) -> GroundTruth:
    arms, embeddings = {} if settings.candidates else _read_arms(settings), None
    distribution = ContextDistribution(settings)
    _check_size(
        settings.candidates.count if settings.candidates else len(arms),
        1 + 2 * len(settings.changes),
        distribution.count,
    )
    contexts, weights = distribution.build_contexts()
    labels = distribution.build_labels(contexts)
    if settings.arrival != "random" and np.ptp(weights) > 0:
        raise KujiError(f"arrival = {settings.arrival!r} visits every context equally often: drop the shares")
    log_odds: Floats | float = 0.0
    if settings.candidates:
        if settings.arms or settings.attributes or settings.rates or settings.terms:
            raise KujiError("[candidates] generates the items: give no rates, terms, [arms] or [attributes]")
        arms, embeddings, log_odds = generate_items(settings.candidates, settings.horizon, labels)
    if settings.effects and all(arm.rate is not None for arm in arms.values()):
        raise KujiError("every arm has a rate of its own, so the effects would do nothing")
    rates = _sum_effects(
        settings.effects, arms, contexts, np.zeros((distribution.count, len(arms))) + log_odds
    )
    for index, (name, arm) in enumerate(arms.items()):
        if arm.rate is not None or not (settings.effects or settings.candidates):
            rates[:, index] = _read_rate(arm.rate, name, labels)
    keyframe_rounds, keyframes = _apply_changes(settings, rates, list(arms), labels)
    amplitude = settings.seasonality.amplitude if settings.seasonality else 0
    if amplitude and keyframes.max() * (1 + amplitude) > 1:
        raise KujiError(f"swing: an amplitude of {amplitude} raises the rate {keyframes.max()} above 1")
    return GroundTruth(arms, distribution.fields, contexts, weights, keyframe_rounds, keyframes, embeddings)


def build_truth_from_labels(rows: Table, label: str) -> GroundTruth:
    """Each row is a context and each class an arm. The correct class has the rate 1."""
    label = rows.require("label", label)
    labels = rows.text(label)
    rows.reject(labels.is_null(), label, "is empty")
    classes = labels.unique().sort()
    _check_size(len(rows), len(classes))
    fields: dict[str, FieldKind] = {
        name: NUMBER if rows.is_numeric(name) else CATEGORY for name in rows.columns if name != label
    }
    if not fields or len(classes) < 2:
        raise KujiError(f"the table needs two or more classes in {label!r}, and a column to tell them by")
    for name in filter_fields(NUMBER, fields, fields):
        rows = rows.clear_placeholders(name)
    rates = np.zeros((1, len(rows), len(classes)))
    rates[0, np.arange(len(rows)), classes.search_sorted(labels).to_numpy()] = 1
    arms = {name: ArmSettings() for name in classes}
    return GroundTruth(arms, fields, read_columns(rows, fields), np.ones(len(rows)), np.zeros(1, int), rates)


def list_attribute_names(arms: dict[str, ArmSettings]) -> list[str]:
    return list(dict.fromkeys(name for arm in arms.values() for name in arm.attributes))


def _read_arms(settings: ScenarioSettings) -> dict[str, ArmSettings]:
    """Arms come from `rates` or `attributes`, and `arms` adds to them; or from `arms` alone."""
    arms: dict[str, dict[str, Any]] = {}
    if settings.attributes:
        arms = {name: {"attributes": values} for name, values in combinations(**settings.attributes).items()}
    if settings.rates is not None:
        arms = arms or {str(index): {} for index in range(len(settings.rates))}
        for name, rate in _map_rates_to_arms(settings.rates, list(arms), "rates").items():
            arms[name]["rate"] = rate
    declared_names = list(arms)
    for name, entry in settings.arms.items():
        if declared_names and name not in arms:
            raise build_unknown_name_error("arm", name, declared_names)
        known, entry = arms.get(name, {}), to_arm_table(entry)
        arms[name] = known | entry
        if isinstance(entry.get("attributes"), dict):
            arms[name]["attributes"] = known.get("attributes", {}) | entry["attributes"]
    if not arms:
        raise KujiError("there are no arms: give rates, [arms] or [attributes]")
    entries = {name: convert_value(entry, ArmSettings, f"arm {name!r}") for name, entry in arms.items()}
    for name, entry in entries.items():
        if entry.end <= entry.start:
            raise KujiError(f"arm {name!r} ends in round {entry.end}, which is not after its start")
    return entries


def to_arm_table(entry: Any) -> dict[str, Any]:
    """Expand a bare rate to a table with only that key."""
    return entry if isinstance(entry, dict) else {"rate": entry}


def _map_rates_to_arms(rates: list[Any] | dict[str, Any], arms: list[str], field: str) -> dict[str, Any]:
    if isinstance(rates, dict):
        if unknown_names := rates.keys() - set(arms):
            raise build_unknown_name_error(f"arm in {field},", min(unknown_names), arms)
        return rates
    if len(rates) != len(arms):
        raise KujiError(f"{field}: {len(rates)} rates for {len(arms)} arms")
    return dict(zip(arms, rates, strict=True))


def _read_rate(rate: Any, arm: str, labels: list[str]) -> list[float]:
    if rate is None:
        raise KujiError(f"arm {arm!r} has no rate")
    if not isinstance(rate, dict):
        return [convert_value(rate, Rate, f"the rate of arm {arm!r}")]
    if unknown_names := rate.keys() - set(labels):
        raise build_unknown_name_error(
            f"context in the rates of arm {arm!r},", min(unknown_names), filter(None, dict.fromkeys(labels))
        )
    if missing := set(labels) - rate.keys():
        raise KujiError(f"arm {arm!r} has no rate for {min(missing)!r}")
    rates = {
        label: convert_value(rate[label], Rate, f"the rate of arm {arm!r} for {label!r}") for label in rate
    }
    return [rates[label] for label in labels]


def _sum_effects(
    effects: dict[str, Any], arms: dict[str, ArmSettings], contexts: dict[str, pl.Series], log_odds: Floats
) -> Floats:
    """Return the logistic function of `log_odds` plus the effects, by context and arm."""
    evaluator = EffectEvaluator(arms, contexts)
    for term, effect in effects.items():
        log_odds += evaluator.evaluate_term(term, effect)
    return np.asarray(1 / (1 + np.exp(-np.maximum(log_odds, _MIN_LOG_ODDS))))


def _apply_changes(
    settings: ScenarioSettings, first: Floats, arms: list[str], labels: list[str]
) -> tuple[Ints, Floats]:
    """Each arm has its own path, so that changes to different arms may overlap."""
    if not settings.changes:
        return np.zeros(1, np.int64), first[None]
    paths = {name: [(-1, first[:, index])] for index, name in enumerate(arms)}
    for change in sorted(settings.changes, key=lambda change: change.round):
        start, end = change.round - (change.duration == 0), change.round + change.duration
        for name, rate in _map_rates_to_arms(
            change.rates, arms, f"the change at round {change.round}"
        ).items():
            last_round, last_rates = paths[name][-1]
            if last_round > change.round:
                raise KujiError(f"changes: arm {name!r} is still changing at round {change.round}")
            if last_round > start:  # a jump in the round where the previous change ends truncates that change
                before_round, before_rates = paths[name][-2]
                last_rates = last_rates - (last_rates - before_rates) / (last_round - before_round)
                paths[name].pop()
            paths[name] += [
                (start, last_rates),
                (end, np.resize(_read_rate(rate, name, labels), len(labels))),
            ]
    rounds = np.array(sorted({max(knot, 0) for path in paths.values() for knot, _ in path}))
    keyframes = np.repeat(first[None], len(rounds), axis=0)
    for index, path in enumerate(paths.values()):
        for context in range(len(labels) if len(path) > 1 else 0):
            knots = [(knot, rates[context]) for knot, rates in path]
            keyframes[:, context, index] = np.interp(rounds, *zip(*knots, strict=True))
    return rounds, keyframes
