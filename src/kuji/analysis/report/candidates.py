"""Which arms can win, and which arms a winner must beat."""

from dataclasses import dataclass
from typing import Self

from kuji.arrays import Flags


@dataclass(frozen=True)
class CandidateArms:
    is_live: Flags  # can win
    is_contender: Flags  # must be beaten

    @classmethod
    def from_flags(cls, is_live: Flags, has_outcomes: Flags) -> Self:
        """A last live arm must beat the retired ones, or retiring its rivals would make any arm a winner."""
        return cls(is_live, is_live if is_live.sum() > 1 else is_live | has_outcomes)
