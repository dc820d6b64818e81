"""`OutcomeOptions`: what a caller states about a table. Everything else is inferred."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from kuji.validation import convert_value

type ColumnChoice = str | Literal[False] | None
"""A column's name, False if the table has no such column, or None to infer it."""


def format_flag(option: str, *, is_negated: bool = False) -> str:
    return f"--no-{option}" if is_negated else f"--{option}"


def format_keyword(option: str, *, is_negated: bool = False) -> str:
    if is_negated:
        return f"{option}=False"
    return "cumulative=True" if option == "cumulative" else f"{option}="


@dataclass(frozen=True, kw_only=True)
class OutcomeOptions:
    """The arguments of `read_outcomes`.

    Attributes:
        arm: The column of arm names.
        reward: The column of rewards or rates or, if the rows are events, the rewarded event.
        count: The column with each row's number of outcomes.
        unit: The column that identifies a person, whose rows make one outcome.
        period: The column of periods.
        probability: The column with the probability of each row's arm.
        slot: The column with each row's slot. An analysis that allows for slots infers it.
        context: The context columns. By default, the fields of a kuji log.
        is_binary: Whether each outcome is 0 or 1.
        is_cumulative: Whether the rows are running totals.
        is_history: Whether the rows are for an existing bandit, which declares its arms and context. Such
            a table may be a batch of any size.
        applies_sampling_weights: Whether the caller corrects for the rows that `pdrop` says were left out.
        format_option: Spells an option in error messages, as the caller's users write it.
    """

    arm: str | None = None
    reward: str | None = None
    count: ColumnChoice = None
    unit: ColumnChoice = None
    period: str | None = None
    probability: str | None = None
    slot: ColumnChoice = None
    context: Sequence[str] | None = None
    is_binary: bool | None = None
    is_cumulative: bool | None = None
    is_history: bool = False
    applies_sampling_weights: bool = False
    format_option: Callable[..., str] = format_flag

    def __post_init__(self) -> None:
        convert_value(self.is_cumulative, bool | None, "cumulative")

    def list_named_columns(self) -> list[str]:
        names = [self.arm, self.reward, self.count, self.unit, self.period, self.probability, self.slot]
        return [name for name in (*names, *(self.context or ())) if name]
