"""The stage that settles what a table of outcomes means: its kind of row, its unit and its columns' roles."""

from kuji.tables.outcomes.options import ColumnChoice, OutcomeOptions
from kuji.tables.outcomes.read import read_outcomes
from kuji.tables.outcomes.result import Outcomes

__all__ = ["ColumnChoice", "OutcomeOptions", "Outcomes", "read_outcomes"]
