"""`evaluate`: from a log and targets to estimates."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Unpack

from kuji.analysis.direction import resolve_minimize
from kuji.analysis.evaluate.estimators import compute_estimates
from kuji.analysis.evaluate.intervals import Estimate
from kuji.analysis.evaluate.log import ContextColumns, Log, read_log
from kuji.analysis.evaluate.mismatch import describe_traffic_mismatch
from kuji.analysis.evaluate.rankings import compute_ranking_estimates
from kuji.analysis.evaluate.result import SCHEMA, Evaluation
from kuji.analysis.evaluate.reward_model import fit_reward_model
from kuji.analysis.evaluate.sums import ImportanceSums
from kuji.analysis.evaluate.target_parsing import is_independent_of_columns, parse_targets
from kuji.analysis.evaluate.targets import StaticTarget
from kuji.analysis.evaluate.terms import RowTerms, compute_row_terms
from kuji.errors import KujiError, build_unknown_name_error
from kuji.tables import ReadOptions, TableLike
from kuji.tables.long_logs import read_for_analysis
from kuji.tables.outcomes import ColumnChoice, OutcomeOptions, read_outcomes
from kuji.validation import Seed, convert_value, to_list
lazy from kuji.analysis.evaluate.replay import estimate_by_replay

ESTIMATORS = ("ips", "snips", "dm", "dr", "replay")


def evaluate(
    table: TableLike,
    target: Any = None,
    *,
    target_probability: str | Iterable[str] | None = None,
    estimators: str | Iterable[str] | None = None,
    arm: str | None = None,
    reward: str | None = None,
    count: ColumnChoice = None,
    unit: ColumnChoice = None,
    probability: str | None = None,
    period: str | None = None,
    slot: ColumnChoice = None,
    context: ContextColumns = None,
    arms: Iterable[Any] | None = None,
    amounts: bool | None = None,
    cumulative: bool | None = None,
    fixed_split: bool = False,
    minimize: bool | None = None,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
    on_read: Callable[[str], None] | None = None,
    **read_options: Unpack[ReadOptions],
) -> Evaluation:
    """Estimate the mean reward that other policies would have earned on a log.

    This is off-policy evaluation. A row's weight is the target's probability of the logged arm over its
    propensity. The estimators are:

    - "ips", inverse propensity scoring: the mean of weight times reward. It is unbiased, and the noisiest.
    - "snips", its self-normalized form: the weighted mean reward. It is a good first answer.
    - "dm", the direct method: a reward model's prediction. Its interval includes that of "dr".
    - "dr", doubly robust: that prediction, corrected by the model's weighted errors.
    - "replay": the only one for a policy that learns, from the rows in which it picks the logged arm.

    >>> log = {"arm": ["a", "b"] * 50, "reward": [1, 0] * 50, "probability": [0.5] * 100}
    >>> evaluate(log, {"a": 1.0}, estimators="snips")["value"].item()
    1.0

    Args:
        table: The log, with each row's arm, that arm's probability, and the reward. A randomised test
            needs no probabilities.
        target: A policy or its text form, a `Bandit`, a dict of shares by arm, or a table or array of
            shares. Several go in a list, or in a dict by name.
        target_probability: Columns that each hold a further target's probability of the logged arm.
        estimators: Some of "ips", "snips", "dm", "dr" and "replay". By default, all that apply to a target.
        arm: The column of arm names. By default, each column is found by its usual names.
        reward: The column of rewards or rates or, if the rows are events, the rewarded event.
        count: The column with each row's number of outcomes, or False if each row is one.
        unit: The column of people's ids, each of which counts once, or False to count every row.
        probability: The column with the logging policy's probability of each row's arm.
        period: The column that orders the rows for replay. By default, the table's order.
        slot: The column with each row's slot on the page, or False if there is none.
        context: The columns for the reward model and for replay, or a mapping from each to `str` or
            `float`. By default, the fields of a kuji log.
        arms: All arms, where the log does not show them all. They also name an array's columns.
        amounts: Whether the rewards are amounts, not 0 or 1. By default it is inferred.
        cumulative: Whether the rows are running totals. By default, rows that look so are an error.
        fixed_split: For a table without probabilities, whether its uneven split was random and never changed.
        minimize: Whether a policy that learns seeks the lowest reward. Values are still mean rewards.
            By default, only for the log of an experiment that minimizes.
        seed: The seed for replay and for the reward model's folds.
        progress: Called with the number of rows processed and the total, over all targets.
        on_read: Called with one line on how the table was read.
        read_options: `where`, `encoding`, `timezone`, `hidden_rows` and `percent`, as for `read_table`.

    Returns:
        A row for each `target` and `estimator`: the `value`, its 95% interval from `low` to `high`,
        `effective_rows` and a `note`. Where the log supports no estimate, `value` is null and `reason`
        explains why. It is a Polars frame that also has `plot()`.

    Raises:
        KujiError: The table, a target or an argument is invalid, or there is no target.
    """
    requested_estimators = _read_estimator_names(estimators)
    seed = convert_value(seed, Seed, "seed")
    arms = None if arms is None else to_list(arms)
    target_columns = to_list(target_probability or [])
    context = context if context is None or isinstance(context, Mapping) else to_list(context)
    options = OutcomeOptions(
        arm=arm,
        reward=reward,
        count=count,
        unit=unit,
        period=period,
        slot=slot,
        probability=probability,
        context=None if context is None else list(context),
        is_binary=None if amounts is None else not amounts,
        is_cumulative=cumulative,
        applies_sampling_weights=True,
    )
    named_columns = [*options.list_named_columns(), *target_columns]
    source = read_for_analysis(
        table, named_columns if is_independent_of_columns(target) else None, **read_options
    )
    outcomes = read_outcomes(source, options)
    minimize = resolve_minimize(outcomes, minimize)
    stated_types = context if isinstance(context, Mapping) else {}
    log = read_log(outcomes, stated_types, target_columns, arms, fixed_split=fixed_split)
    if on_read:
        on_read(replace(outcomes, table=log.table).format_reading(list(log.context)))
    period = period and log.table.resolve_column(period)
    targets = parse_targets(log, target, target_columns, arms)
    processed_rows = 0.0

    def advance_progress(row_count: float) -> None:
        nonlocal processed_rows
        processed_rows += row_count
        if progress:
            progress(round(processed_rows), len(log) * len(targets))

    static_targets = {name: target for name, target in targets.items() if isinstance(target, StaticTarget)}
    static_estimators = [name for name in requested_estimators or ESTIMATORS if name != "replay"]
    estimates = _evaluate_static_targets(log, static_targets, static_estimators, seed, advance_progress)
    for name, parsed_target in targets.items():
        if isinstance(parsed_target, StaticTarget):
            if "replay" in requested_estimators:
                estimates[name].append(Estimate("replay", reason="replay is for policies that learn"))
        elif "replay" in (requested_estimators or ESTIMATORS):
            estimates[name] = [
                estimate_by_replay(log, parsed_target, period, seed, advance_progress, minimize=minimize)
            ]
        else:
            reason = "a policy that learns needs replay"
            estimates[name] = [Estimate(estimator, reason=reason) for estimator in requested_estimators]
    rows = [{"target": name, **asdict(estimate)} for name in targets for estimate in estimates[name]]
    return Evaluation(rows, SCHEMA)


def _read_estimator_names(estimators: str | Iterable[str] | None) -> list[str]:
    """Return an empty list for the default."""
    if estimators is None:
        return []
    names = to_list(estimators)
    if not names:
        raise KujiError("estimators is empty: give at least one")
    for name in names:
        if name not in ESTIMATORS:
            raise build_unknown_name_error("estimator", name, ESTIMATORS)
    return names


def _evaluate_static_targets(
    log: Log,
    targets: dict[str, StaticTarget],
    estimators: list[str],
    seed: int,
    advance_progress: Callable[[float], None],
) -> dict[str, list[Estimate]]:
    has_distributions = any(target.compute_distributions for target in targets.values())
    predict_rewards = (
        fit_reward_model(log, seed) if has_distributions and {"dm", "dr"} & set(estimators) else None
    )
    sums = {name: ImportanceSums() for name in targets}
    chunks: dict[str, list[RowTerms]] = {name: [] for name in targets}
    for rows in log.iter_chunks():
        predictions = predict_rewards(rows) if predict_rewards else None
        row_weights = None if log.sampling_weights is None else log.sampling_weights[rows]
        for name, target in targets.items():
            terms = compute_row_terms(log, rows, target, predictions)
            if log.slots is None:
                sums[name].add_chunk(log, rows, terms, row_weights)
            else:  # a ranking may span chunks
                chunks[name].append(terms)
            advance_progress(rows.stop - rows.start)
    if log.slots is not None:
        return {
            name: compute_ranking_estimates(
                log, target, RowTerms.concatenate_chunks(chunks[name]), estimators
            )
            for name, target in targets.items()
        }
    mismatch = describe_traffic_mismatch(log) if targets else None
    return {
        name: compute_estimates(log, target, sums[name], estimators, mismatch)
        for name, target in targets.items()
    }
