"""`ColumnRoles`: the role that each column has so far, and a sample of rows from which to infer others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from kuji.errors import KujiError
from kuji.tables.logs import RESERVED_COLUMNS, is_kuji_log
from kuji.tables.numbers import flag_numbers
from kuji.tables.outcomes.options import OutcomeOptions
from kuji.tables.outcomes.vocabulary import has_own_name
from kuji.tables.roles import infer_role
from kuji.tables.table import Table

_SAMPLE_ROWS = 5_000
_MAX_LISTED_COLUMNS = 12


@dataclass
class ColumnRoles:
    """`fields` are the context columns, which get no other role unless the caller names them."""

    table: Table
    options: OutcomeOptions
    fields: Sequence[str] = ()
    roles_by_column: dict[str, str] = field(default_factory=dict)

    def assign_role(self, role: str, name: str) -> str:
        """Return the column's exact name. Raises `KujiError` if it is unknown or has another role."""
        column = self.table.resolve_column(name)
        self.check_conflicts(role, [column], compatible_role=role)
        self.roles_by_column[column] = role
        return column

    def check_conflicts(self, role: str, columns: Iterable[str], compatible_role: str) -> None:
        """Raise `KujiError` if one of `columns` already has a role other than `compatible_role`."""
        for column in columns:
            if (other_role := self.roles_by_column.get(column, compatible_role)) != compatible_role:
                raise self.build_error(f"column {column!r} cannot be both the {other_role} and the {role}")

    def get_column(self, role: str) -> str | None:
        return next((column for column, each in self.roles_by_column.items() if each == role), None)

    def list_free_columns(self) -> list[str]:
        """Return the scalar columns that have no role and are not context."""
        return [
            name
            for name, dtype in self.table.frame.schema.items()
            if name not in self.roles_by_column and name not in self.fields and has_text_form(dtype)
        ]

    def list_unknown_columns(self) -> list[str]:
        """Return the free columns, except those that a kuji log defines."""
        reserved_names = RESERVED_COLUMNS if is_kuji_log(self.table) else ()
        return [name for name in self.list_free_columns() if name not in reserved_names]

    def list_usual_columns(self, role: str) -> list[str]:
        """Return the column with the role's own name, or else all with a usual name.

        A column that was named as the period or the probability is included, so that it conflicts.
        """
        columns = [
            name
            for name in self.table.columns
            if infer_role(name) == role
            and name not in self.fields
            and self.roles_by_column.get(name) in (None, "period", "probability")
        ]
        if role in columns:
            return [role]
        return [name for name in columns if has_own_name(name, role)] or columns

    @cached_property
    def has_probabilities(self) -> bool:
        return bool(self.options.probability or self.list_usual_columns("probability"))

    @cached_property
    def sample(self) -> Table:
        """The whole table, or for a long one, the same random rows on every run."""
        if len(self.table) <= _SAMPLE_ROWS:
            return self.table
        indices = np.sort(np.random.default_rng(0).choice(len(self.table), _SAMPLE_ROWS, replace=False))
        return self.table.select_rows(pl.Series(indices))

    def read_sample_numbers(self, column: str, *, expect_integers: bool = True) -> pl.Series:
        """Return the sampled cells as numbers, with null for each cell that is none."""
        sample = self.sample
        if sample.frame[column].dtype in (pl.String, pl.Categorical, pl.Enum):
            cells = sample.text(column)
            if cells.cast(pl.Float64, strict=False).count() < cells.count():
                sample = sample.with_columns(cells.set(~flag_numbers(cells), None))
        try:
            return sample.numbers(column, missing=True, expect_integers=expect_integers)
        except KujiError:  # it is raised again if the column is used
            digits = sample.text(column).str.replace_all(r"\D", "")
            return (
                digits.cast(pl.Float64, strict=False)
                if sample.is_numeric(column)
                else _create_null_numbers(len(sample))
            )

    def count_sample_values(self, *columns: str) -> int:
        return pl.DataFrame([self.sample.frame[name] for name in dict.fromkeys(columns)]).n_unique()

    def format_option(self, option: str, *, is_negated: bool = False) -> str:
        return self.options.format_option(option, is_negated=is_negated)

    def build_error(self, problem: str) -> KujiError:
        return KujiError(f"{self.table.source}: {problem}")

    def build_ambiguity_error(self, role: str, candidates: Sequence[str], suffix: str = "") -> KujiError:
        return self.build_error(
            f"{format_names(candidates)} could each be the {role} column: "
            f"name one with {self.format_option(role)}{suffix}"
        )

    def build_missing_error(self, role: str) -> KujiError:
        for name in self.roles_by_column:
            if infer_role(name) == role:
                self.check_conflicts(role, [name], compatible_role=role)
        names = format_names(self.table.columns) or "no columns"
        return self.build_error(
            f"no {role} column among {names}: name one with {self.format_option(role)}, or call it {role!r}"
        )


def format_names(names: Sequence[str]) -> str:
    """Format them as in 'a', 'b' and 'c'."""
    items = list(map(repr, names[:_MAX_LISTED_COLUMNS]))
    if len(names) > _MAX_LISTED_COLUMNS:
        items.append(f"{len(names) - _MAX_LISTED_COLUMNS:,} more")
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def has_text_form(dtype: pl.DataType) -> bool:
    return not (dtype.is_nested() or dtype in (pl.Duration, pl.Binary, pl.Object))


def is_zero_or_one(numbers: pl.Series) -> bool:
    """Nulls are ignored."""
    return bool(((numbers == 0) | (numbers == 1)).all())


def _create_null_numbers(length: int) -> pl.Series:
    return pl.repeat(None, length, dtype=pl.Float64, eager=True)
