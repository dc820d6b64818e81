"""Interprets the `target` argument of `evaluate`: the number of targets, their types and their names."""

import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kuji.analysis.evaluate import targets
from kuji.analysis.evaluate.log import Log
from kuji.analysis.evaluate.targets import StaticTarget
from kuji.errors import KujiError
from kuji.tables import read_table
lazy from kuji.analysis.evaluate.runtimes import build_bandit_target
lazy from kuji.bandit.bandit import Bandit
lazy from kuji.policies import Policy, Random, parse_policy

_MAX_ARMS_IN_NAME = 4
_MIN_TABLE_ROWS = 5  # a shorter list of dicts is a list of targets
_MAX_TARGETS = 1_000  # a longer list is a table's rows

type Target = StaticTarget | Policy  # a `Policy` only if it learns


class _NamedTarget(NamedTuple):
    name: str
    target: Target


def parse_targets(
    log: Log, argument: Any, target_columns: list[str], arms: list[Any] | None
) -> dict[str, Target]:
    """Return the targets by unique name, followed by one for each of `target_columns`."""
    if (
        isinstance(argument, Mapping)
        and argument
        and not (_is_dict_of_shares(argument) or _is_dict_of_columns(argument))
    ):
        named_targets = [
            _NamedTarget(str(name), _parse_target(log, value, arms).target)
            for name, value in argument.items()
        ]
    elif isinstance(argument, list | tuple) and not _is_list_of_rows(log, argument):
        named_targets = [_parse_target(log, value, arms) for value in argument]
    else:
        named_targets = [] if argument is None else [_parse_target(log, argument, arms)]
    named_targets += [
        _NamedTarget(column, targets.build_column_target(log, column)) for column in target_columns
    ]
    if not named_targets:
        raise KujiError("give a target: a policy such as 'random', shares, or a column of its probabilities")
    targets_by_name: dict[str, Target] = {}
    for position, (name, target) in enumerate(named_targets, 1):
        targets_by_name[f"{name} ({position})" if name in targets_by_name else name] = target
    return targets_by_name


def is_independent_of_columns(argument: Any) -> bool:
    """Whether every target is a policy's text or fixed shares. A table of shares may join on any column."""
    if isinstance(argument, Mapping):
        return _is_dict_of_shares(argument) or all(map(is_independent_of_columns, argument.values()))
    if isinstance(argument, list | tuple):
        return len(argument) <= _MAX_TARGETS and all(map(is_independent_of_columns, argument))
    return argument is None or (isinstance(argument, str) and not Path(argument).is_file())


def _is_dict_of_shares(mapping: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, Real) for value in mapping.values())


def _is_dict_of_columns(mapping: Mapping[Any, Any]) -> bool:
    return all(isinstance(value, list | tuple) or np.ndim(value) == 1 for value in mapping.values())


def _is_list_of_rows(log: Log, values: Any) -> bool:
    has_log_length = len(values) == log.source_row_count >= _MIN_TABLE_ROWS
    return has_log_length and all(isinstance(row, Mapping) for row in values)


def _parse_target(log: Log, value: Any, arms: list[Any] | None) -> _NamedTarget:
    # The first three cases precede any use of the lazy imports, which load Numba.
    if isinstance(value, str) and value == "random":
        return _NamedTarget(value, targets.build_uniform_target(log))
    if isinstance(value, Mapping) and not (value and _is_dict_of_columns(value)):
        target = targets.build_fixed_target(log, value)
        return _NamedTarget(_format_shares_name(value), target)
    if isinstance(value, np.ndarray):
        table = read_table(_name_array_columns(log, value, arms))
        return _NamedTarget("shares", targets.build_table_target(log, table))
    if isinstance(value, Bandit):
        return _NamedTarget("bandit", build_bandit_target(log, value))
    if isinstance(value, os.PathLike) or (isinstance(value, str) and Path(value).is_file() and "." in value):
        return _NamedTarget(Path(value).name, targets.build_table_target(log, read_table(value)))
    if isinstance(value, str | Policy | type):
        policy = parse_policy(value)
        return _NamedTarget(
            str(policy), targets.build_uniform_target(log) if isinstance(policy, Random) else policy
        )
    return _NamedTarget("shares", targets.build_table_target(log, read_table(value)))


def _format_shares_name(shares: Mapping[Any, Any]) -> str:
    positive_shares = {name: share for name, share in shares.items() if share}
    if len(positive_shares) == 1:
        return f"always {next(iter(positive_shares))}"
    if len(positive_shares) > _MAX_ARMS_IN_NAME:
        return "shares"
    return ", ".join(f"{name} {share:.0%}" for name, share in positive_shares.items())


def _name_array_columns(log: Log, matrix: np.ndarray, arms: list[Any] | None) -> dict[str, np.ndarray]:
    if matrix.ndim != 2:
        raise KujiError("an array of shares needs a row for each logged row, and a column an arm")
    names = list(map(str, range(matrix.shape[1]) if arms is None else arms))
    if len(names) != matrix.shape[1] or (arms is None and not set(log.arm_names) <= set(names)):
        raise KujiError("say which arm each column of the array is for, as in arms=['a', 'b']")
    return dict(zip(names, matrix.T, strict=True))
