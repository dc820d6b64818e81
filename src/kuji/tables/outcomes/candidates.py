"""Lists the columns that could have a role, by their names and by their values."""

import re

from kuji.tables.outcomes.roles import ColumnRoles
from kuji.tables.outcomes.vocabulary import (
    IDENTIFIER_NAME,
    matches_name,
    parse_metric,
)
from kuji.tables.roles import infer_role, strip_unit


def list_metric_columns(roles: ColumnRoles, role: str) -> list[str]:
    columns = {*roles.list_unknown_columns(), *roles.list_usual_columns(role)}
    return [
        name
        for name in roles.table.columns
        if name in columns and (metric := parse_metric(name)) and metric.role == role
    ]


def match_columns(roles: ColumnRoles, *patterns: re.Pattern[str]) -> list[str]:
    return [
        name for name in roles.list_unknown_columns() if any(matches_name(each, name) for each in patterns)
    ]


def list_numeric_columns(roles: ColumnRoles, columns: list[str]) -> list[str]:
    """A column called Sent may hold dates, and one called Recipients a list's name."""
    return [name for name in columns if roles.read_sample_numbers(name).count()]


def list_integer_columns(roles: ColumnRoles, columns: list[str]) -> list[str]:
    """Return the columns that could count outcomes, in descending order of their sums."""
    sums = {}
    for name in columns:
        numbers = roles.read_sample_numbers(name)
        is_count = (numbers > 1).any() and ((numbers >= 0) & (numbers % 1 == 0)).all()
        if is_count and infer_role(name) != "period" and not matches_name(IDENTIFIER_NAME, name):
            sums[name] = numbers.sum()
    return sorted(sums, key=sums.__getitem__, reverse=True)


def drop_redundant_columns(roles: ColumnRoles, columns: list[str]) -> list[str]:
    """Drop the copies of another column, and the columns of zeros unless they contradict a namesake."""
    if len(roles.sample) < len(roles.table):  # rare rewards may be missing from the sample
        return list_numeric_columns(roles, columns) or columns
    figures = {name: roles.read_sample_numbers(name).fill_null(0) for name in columns}
    names_with_figures = {strip_unit(name) for name, numbers in figures.items() if (numbers != 0).any()}
    retained: list[str] = []
    for name, numbers in figures.items():
        if strip_unit(name) in names_with_figures and not any(
            numbers.equals(figures[other]) for other in retained
        ):
            retained.append(name)
    return retained or columns[:1]
