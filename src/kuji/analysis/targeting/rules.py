"""`RuleSet`: disjoint conditions on binned fields, each with an arm, and a default arm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kuji.analysis.numerics import IndexArray
from kuji.analysis.targeting.fields import Codes, Field
from kuji.arrays import Flags


class Rule(NamedTuple):
    included_bins: Mapping[int, Flags]  # by field index; a row must be in those of every field
    arm: int

    def format_condition(self, fields: Sequence[Field]) -> str:
        return " and ".join(
            fields[index].format_condition(bins) for index, bins in self.included_bins.items()
        )


@dataclass(frozen=True)
class RuleSet:
    rules: Sequence[Rule]
    default_arm: int  # for the rows that match no rule

    def list_used_fields(self) -> list[int]:
        return sorted({index for rule in self.rules for index in rule.included_bins})

    def match_rows(self, codes: Codes | Mapping[int, Codes], row_count: int) -> IndexArray:
        """Return the index of each row's rule, or `len(rules)`. `codes` has each row's bin by field index."""
        rule_indices = np.full(row_count, len(self.rules), np.intp)
        for rule_index, rule in enumerate(self.rules):
            matches = [bins[codes[index]] for index, bins in rule.included_bins.items()]
            rule_indices[np.logical_and.reduce(matches)] = rule_index
        return rule_indices

    def list_arms(self) -> list[int]:
        """Return each rule's arm, and then the default arm."""
        return [*(rule.arm for rule in self.rules), self.default_arm]

    def select_arms(self, codes: Codes | Mapping[int, Codes], row_count: int) -> IndexArray:
        return np.array(self.list_arms(), np.intp)[self.match_rows(codes, row_count)]
