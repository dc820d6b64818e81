"""`ReportOptions`: the settings of a report."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from kuji.analysis.report.criterion import Criterion
from kuji.arrays import Flags
from kuji.errors import build_unknown_name_error
from kuji.tables.names import match_names


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """They mean what the arguments of `judge` do."""

    criterion: Criterion
    amounts: bool
    control: str | None = None
    fixed_split: bool = False
    hidden_context: bool = False
    moved_split: bool = False
    retired: Collection[str] = ()
    stopped: Mapping[str, str] = field(default_factory=dict)
    beyond_guardrail: Collection[str] = ()
    infer_outliers: bool = True

    def resolve_control(self, arm_names: list[str]) -> Self:
        """Spell `control` as `arm_names` does. Raises `KujiError` if it is not among them."""
        if self.control is None:
            return self
        (control,) = match_names([self.control], arm_names)
        if control not in arm_names:
            raise build_unknown_name_error("control arm", control, arm_names)
        return replace(self, control=control)

    def flag_live_arms(self, arm_names: list[str]) -> Flags:
        inactive_names = {*self.retired, *self.stopped}
        return np.array([name not in inactive_names for name in arm_names])
