"""`learn_targeting`: from a log to rules."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Protocol, Unpack, runtime_checkable

import numpy as np
import polars as pl
from msgspec import Meta

from kuji.analysis.direction import resolve_minimize
from kuji.analysis.targeting.gain import estimate_gain, select_arms_out_of_fold
from kuji.analysis.targeting.overlap import Overlap, find_overlap
from kuji.analysis.targeting.reading import read_sample, select_outcomes
from kuji.analysis.targeting.result import Targeting
from kuji.analysis.targeting.rules import RuleSet
from kuji.analysis.targeting.scores import Scores
from kuji.analysis.targeting.tree import PolicyTree
from kuji.errors import KujiError
from kuji.tables import ReadOptions, Table, TableLike
from kuji.tables.logs import list_declared_fields
from kuji.tables.long_logs import read_for_analysis
from kuji.tables.outcomes import ColumnChoice, OutcomeOptions, read_outcomes
from kuji.validation import Seed, convert_value, to_list

_Depth = Annotated[int, Meta(ge=1, le=5)]


@runtime_checkable
class ExperimentLike(Protocol):
    """What targeting reads of an `Experiment`, which this layer cannot import."""

    def log(self) -> pl.DataFrame: ...

    def status(self) -> Any: ...


def learn_targeting(
    table: TableLike | ExperimentLike,
    *,
    context: str | Iterable[str] | Mapping[str, type | None] | None = None,
    arm: str | None = None,
    reward: str | None = None,
    count: ColumnChoice = None,
    unit: ColumnChoice = None,
    probability: str | None = None,
    period: str | None = None,
    amounts: bool | None = None,
    cumulative: bool | None = None,
    fixed_split: bool = False,
    minimize: bool | None = None,
    max_depth: int = 3,
    seed: int = 0,
    **read_options: Unpack[ReadOptions],
) -> Targeting:
    """Learn a few rules for which arm to show to whom, and estimate their gain over the best single arm.

    The rules are a pruned tree on doubly robust scores, and the gain is cross-validated.

    >>> totals = {"arm": list("abab"), "city": list("xxyy"), "clicks": [90, 30, 30, 80], "count": [500] * 4}
    >>> learn_targeting(totals, context="city").assign_arms({"city": ["x", "y"]}).to_list()
    ['a', 'b']

    Args:
        table: An `Experiment`, or a table of outcomes, events or totals of clicks.
        context: The columns to target on, or a mapping from each to `str` or `float`. They must have been
            known before each decision. By default, the fields of an experiment or of its exported log.
        arm: The column of arm names. By default, each column is found by its usual names.
        reward: The column of rewards or rates or, if the rows are events, the rewarded event. For an
            experiment, a metric to use in place of the objective.
        count: The column with each row's number of outcomes, or False if each row is one.
        unit: The column of people's ids, each of which counts once, or False to count every row.
        probability: The column with the probability of each row's arm. Without one, the arms must have been
            assigned at random, whatever the context.
        period: Without probabilities, the column of periods within each of which the split was constant.
        amounts: Whether the rewards are amounts, not 0 or 1. By default it is inferred.
        cumulative: Whether the rows are running totals. By default, rows that look so are an error.
        fixed_split: Without probabilities, whether an uneven split is known never to have changed.
        minimize: Whether a lower reward is better. By default, only if the experiment or its metric says so.
        max_depth: The maximum number of splits that lead to a rule, from 1 to 5.
        seed: The seed for the folds.
        read_options: `where`, `encoding`, `timezone`, `hidden_rows` and `percent`, as for `read_table`.

    Returns:
        The rules and their gain. Unless the gain is shown to be above 0, the only rule is the best arm.

    Raises:
        KujiError: The table or an argument is invalid, there are over 100 arms or 200 fields, or the arms
            lack overlap: some were almost never shown to part of the traffic.
    """
    max_depth, seed = convert_value(max_depth, _Depth, "max_depth"), convert_value(seed, Seed, "seed")
    fixed_split = convert_value(fixed_split, bool, "fixed_split")
    field_names = None if context is None else to_list(context)
    field_types = dict(context) if isinstance(context, Mapping) else {}
    for name, field_type in field_types.items():
        if field_type not in (str, float, None):
            raise KujiError(f"context: the type of {name!r} must be str or float, not {field_type!r}")
    live_arms = None
    if isinstance(table, ExperimentLike):
        status = table.status()
        table = Table(table.log(), status.name)
        if not len(table):
            raise KujiError(f"{status.name!r} has no decisions yet")
        if not (declared_fields := list_declared_fields(table)):
            raise KujiError(f"{status.name!r} has no context to target on: join fields to its exported log")
        field_names = declared_fields if field_names is None else field_names
        if isinstance(status.context, Mapping):
            for name, kind in status.context.items():
                field_types[name] = field_types.get(name) or (str if kind == "category" else float)
        live_arms = [str(each.name) for each in status.arms if each.live and not each.stopped]
        if reward is None or (reward := table.resolve_column(reward)) == "reward":
            amounts = status.reward == "amount"
        elif metric := status.metrics.get(reward):
            amounts, minimize = metric.type == "amount", metric.minimize if minimize is None else minimize

    options = OutcomeOptions(
        arm=arm,
        reward=reward,
        count=count,
        unit=unit,
        period=period,
        probability=probability,
        context=field_names,
        is_binary=None if amounts is None else not amounts,
        is_cumulative=cumulative,
    )
    outcomes = read_outcomes(read_for_analysis(table, options.list_named_columns(), **read_options), options)
    outcomes = select_outcomes(outcomes)
    sample = read_sample(outcomes, field_types, fixed_split=fixed_split)
    return _learn_rules(
        find_overlap(sample, outcomes.live_arms if live_arms is None else live_arms),
        source_outcome_count=len(sample),
        amounts=not outcomes.is_binary,
        minimize=resolve_minimize(outcomes, minimize),
        max_depth=max_depth,
        seed=seed,
        reading=outcomes.format_reading(outcomes.fields),
    )


def _learn_rules(
    overlap: Overlap,
    *,
    source_outcome_count: int,
    amounts: bool,
    minimize: bool,
    max_depth: int,
    seed: int,
    reading: str,
) -> Targeting:
    sample, fields = overlap.sample, overlap.sample.fields
    arm_names = [sample.arm_names[arm] for arm in np.flatnonzero(overlap.is_candidate)]
    scores = Scores.from_sample(sample, overlap.is_candidate, minimize=minimize)
    training_scores = scores.clip_outliers()
    estimate = estimate_gain(scores, select_arms_out_of_fold(fields, training_scores, max_depth, seed))
    rule_set, importances = RuleSet([], estimate.best_arm), np.zeros(len(fields))
    if estimate.over_best_arm.low > 0:
        learned_rules, impurity_decreases = PolicyTree.from_scores(
            fields, training_scores, max_depth
        ).extract_rules()
        if learned_rules.rules:
            rule_set, importances = learned_rules, impurity_decreases / impurity_decreases.sum()

    conditions = [rule.format_condition(fields) for rule in rule_set.rules]
    rules = {
        "condition": [*conditions, "everyone else" if conditions else "everyone"],
        "arm": [arm_names[arm] for arm in rule_set.list_arms()],
        "share": np.bincount(rule_set.match_rows(sample.codes, len(sample))) / len(sample),
    }
    arms = {
        "arm": arm_names,
        "mean": (scores.baseline_mean + scores.arm_means) * (-1 if minimize else 1),
        **dict(zip(("gain", "gain_low", "gain_high"), np.array(estimate.by_arm).T, strict=True)),
    }
    importance_frame = pl.DataFrame({"field": [field.name for field in fields], "importance": importances})
    return Targeting(
        rules=pl.DataFrame(rules),
        gain=estimate.over_best_arm.value,
        gain_low=estimate.over_best_arm.low,
        gain_high=estimate.over_best_arm.high,
        best_arm=arm_names[estimate.best_arm],
        arms=pl.DataFrame(arms),
        importances=importance_frame.sort("importance", descending=True, maintain_order=True),
        excluded_arms=overlap.exclusion_reasons,
        outcome_count=len(sample),
        skipped_count=source_outcome_count - len(sample),
        amounts=amounts,
        minimize=minimize,
        has_logged_probabilities=sample.has_logged_propensities,
        reading=reading,
        _fields=fields,
        _rule_set=rule_set,
    )
