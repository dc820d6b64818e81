"""`Outcomes`: a table's validated arms, counts and rewards, and a description of how they were read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from kuji.tables.outcomes.roles import ColumnRoles, format_count, format_names
from kuji.tables.table import Table, get_category_names

_DESCRIBED_ROLES = ("arm", "event", "reward", "count", "unit", "probability", "period", "slot")


@dataclass(frozen=True)
class Outcomes:
    """Every series has a value for each row of `table`.

    Attributes:
        table: The rows that are used. For a unit, that is its first row.
        roles: The columns' roles. An analysis adds those that only it needs.
        arms: An Enum of the arms, in first-seen order.
        counts: Each row's number of outcomes, or None where each row is one.
        rewards: The sum of each row's outcomes.
        reward_squares: The sum of their squares, if a table of summed amounts has it.
        is_binary: Whether each outcome is 0 or 1.
        row_kind: What the source's rows are, as in "running totals".
        has_arm_columns: Whether the source has columns for each arm, instead of a column of arms.
        source_row_count: The number of rows in the source, without its totals rows.
        period_columns: The column of periods, if any. There are several if it is ambiguous.
        fields: The context columns that the caller named, or else those of a kuji log.
        live_arms: For a kuji log that states them, the arms that are not retired.
    """

    table: Table
    roles: ColumnRoles
    arms: pl.Series
    counts: pl.Series | None
    rewards: pl.Series
    reward_squares: pl.Series | None
    is_binary: bool
    row_kind: str
    has_arm_columns: bool = False
    source_row_count: int = 0
    period_columns: Sequence[str] = ()
    fields: Sequence[str] = ()
    live_arms: Sequence[str] | None = None

    def assign_period_column(self) -> str | None:
        """Return the column of periods and record its role. Raises `KujiError` if it is ambiguous."""
        if len(self.period_columns) > 1:
            raise self.roles.build_ambiguity_error("period", self.period_columns)
        return self.roles.assign_role("period", self.period_columns[0]) if self.period_columns else None

    def assign_probability_column(self) -> str | None:
        """As `assign_period_column`, for the propensities."""
        named_column = self.roles.get_column("probability")
        columns = [named_column] if named_column else self.roles.list_usual_columns("probability")
        if len(columns) > 1:
            raise self.roles.build_ambiguity_error("probability", columns)
        return self.roles.assign_role("probability", columns[0]) if columns else None

    def compute_reward_squares(self) -> pl.Series:
        """Return each row's sum of squared rewards. Raises `KujiError` if the table does not determine it."""
        if self.is_binary:
            return self.rewards
        if self.counts is None or (self.counts <= 1).all():
            return self.rewards**2
        if self.reward_squares is None:
            raise self.roles.build_error(
                "sums of amounts do not show how much they vary: give a row for each outcome, or a column "
                "'reward_squares' with the sum of their squares"
            )
        return self.reward_squares

    def format_reading(self, context: Sequence[str] = ()) -> str:
        """Return one line on how the table was read. `context` has the columns that the analysis used."""
        columns = [
            f"{role} {column!r}" for role in _DESCRIBED_ROLES if (column := self.roles.get_column(role))
        ]
        if self.has_arm_columns:
            columns = [text for text in columns if text not in ("arm 'arm'", "reward 'reward'")]
            columns.insert(0, f"columns for the arms {format_names(get_category_names(self.arms))}")
        if context:
            columns.append(f"context {format_names(context)}")
        summary = (
            f"Read {format_count(self.source_row_count, 'row')} as {self.row_kind}: {', '.join(columns)}"
        )
        return "; ".join([summary, *dict.fromkeys(self.table.notes)]) + "."

    def select_rows(self, indices: pl.Series) -> Self:
        """Return a copy with the rows at `indices`, and without the arms that then have none."""
        counts, squares = (
            None if each is None else each[indices] for each in (self.counts, self.reward_squares)
        )
        arms = self.arms[indices]
        return replace(
            self,
            table=self.table.select_rows(indices),
            arms=Table(arms.to_frame()).read_categories(arms.name),
            counts=counts,
            rewards=self.rewards[indices],
            reward_squares=squares,
        )

    def drop_rows(self, mask: pl.Series) -> Self:
        return self.select_rows((~mask).arg_true()) if mask.any() else self

    def with_note(self, note: str) -> Self:
        return replace(self, table=self.table.with_note(note))
