"""`Targeting`: rules, and the evidence for them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import polars as pl
lazy from matplotlib.figure import Figure

from kuji.analysis.targeting import output
from kuji.analysis.targeting.fields import Field
from kuji.analysis.targeting.rules import RuleSet
from kuji.tables import ReadOptions, TableLike, read_table
lazy from kuji.plots.page import render_notebook_html, render_page


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Targeting:
    """The result of `kuji.learn_targeting`.

    Attributes:
        rules: A row for each rule: its `condition`, its `arm` and its `share` of the outcomes. No two
            conditions overlap, and the last row is for everyone else.
        gain: The reward that each decision gains over the best single arm, estimated out of sample. With
            `minimize` it is the decrease. Without `has_gain`, it is that of the rules that were rejected.
        gain_low: The lower bound of its 95% interval.
        gain_high: The upper bound.
        best_arm: The arm that is estimated to be best if shown to everyone.
        arms: For each `arm`, its `mean` reward if shown to everyone, and the `gain` of the rules over that,
            from `gain_low` to `gain_high`.
        importances: For each `field`, its `importance`: its share of the variation in the differences
            between the arms that the rules' splits explain. All are 0 without `has_gain`.
        excluded_arms: For each arm that was not considered, the reason.
        outcome_count: The number of outcomes that were used.
        skipped_count: The number of outcomes from before the last arm was added, which were not.
        amounts: Whether the rewards are amounts, not 0 or 1.
        minimize: Whether a lower reward is better.
        has_logged_probabilities: False if the arms were assumed to have been assigned at random.
        reading: One line on how the table was read.
    """

    rules: pl.DataFrame
    gain: float
    gain_low: float
    gain_high: float
    best_arm: str
    arms: pl.DataFrame
    importances: pl.DataFrame
    excluded_arms: Mapping[str, str]
    outcome_count: int
    skipped_count: int
    amounts: bool
    minimize: bool
    has_logged_probabilities: bool
    reading: str
    _fields: Sequence[Field]
    _rule_set: RuleSet

    @property
    def has_gain(self) -> bool:
        """Whether targeting is shown to beat every single arm. If not, the only rule is `best_arm`."""
        return len(self.rules) > 1

    @property
    def verdict(self) -> str:
        """Whether targeting gains and how much, as text."""
        return f"{output.format_headline(self)} {output.format_explanation(self)}"

    def assign_arms(self, table: TableLike, **read_options: Unpack[ReadOptions]) -> pl.Series:
        """Return the arm that the rules give each row. A row that meets no condition gets the last rule's.

        Args:
            table: A table with the fields that the rules use.
            read_options: `where`, `encoding`, `timezone` and `hidden_rows`, as for `read_table`.

        Returns:
            The name of each row's arm. Eligibility and caps play no part.

        Raises:
            KujiError: The table lacks such a field, or has text in a numeric one.
        """
        rows = read_table(table, **read_options)
        codes = {
            index: self._fields[index].encode_column(rows) for index in self._rule_set.list_used_fields()
        }
        return self.rules["arm"].gather(self._rule_set.match_rows(codes, len(rows)))

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes, `verdict` and explanatory `notes` as JSON-serializable data."""
        names = [attribute.name for attribute in dataclasses.fields(self) if attribute.name[0] != "_"]
        return {
            "has_gain": self.has_gain,
            "verdict": self.verdict,
            "notes": output.format_notes(self),
            **{name: getattr(self, name) for name in names},
            "rules": self.rules.to_dicts(),
            "arms": self.arms.to_dicts(),
            "importances": self.importances.to_dicts(),
        }

    def plot(self) -> Figure:
        """Draw the gain over each single arm, and the fields' importances, as a Matplotlib figure."""
        return output.draw_figure(self)

    def html(self, title: str = "Targeting") -> str:
        """Return a self-contained HTML page with the heading `title`, the rules and the figure."""
        return render_page(title, self.verdict, output.build_sections(self))

    def _repr_html_(self) -> str:
        return render_notebook_html(
            output.format_headline(self), output.format_explanation(self), output.build_sections(self)
        )

    def __repr__(self) -> str:
        return f"<Targeting: {self.verdict}>"
