"""What a policy needs to know about the problem to build its model."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kuji.engine.models.argmax_monte_carlo import ArgmaxMonteCarlo
from kuji.engine.models.argmax_quadrature import ArgmaxQuadrature
from kuji.engine.models.design import Design
from kuji.engine.models.effects import LevelEffects
from kuji.engine.models.expansion import BasisExpansion
from kuji.engine.models.history import History
from kuji.engine.models.moments import RewardMoments
from kuji.engine.models.newton import NewtonSolver
from kuji.engine.models.regression import Regression
from kuji.engine.models.scaling import RobustScaler
from kuji.engine.models.score_test import ScoreTest
from kuji.engine.models.selection import TermSelector
from kuji.features.attributes import ArmName, Attributes, AttributeScales
from kuji.features.context import NUMBER, FieldKind
from kuji.features.schema import Schema, flatten_schema


@dataclass(frozen=True)
class Problem:
    arms: dict[ArmName, Attributes]
    context: Schema | int
    terms: tuple[str, ...] | None
    is_binary: bool
    max_contexts: float = math.inf
    max_outcomes: float = math.inf
    schema: Schema | None = None  # of the attributes; only a problem for the factorized model has one

    @cached_property
    def fields(self) -> dict[str, FieldKind]:
        """The context's categories and numbers. Those of a context that is one vector are x0, x1, ..."""
        if isinstance(self.context, int):
            return {f"x{index}": NUMBER for index in range(self.context)}
        return flatten_schema(self.context)

    @cached_property
    def attributes(self) -> AttributeScales:
        return AttributeScales.from_arms(self.arms)

    def create_moments(self) -> RewardMoments:
        return RewardMoments(is_binary=self.is_binary)

    def create_regression[M: Regression](self, model_class: type[M], **settings: Any) -> M:
        """Return a regression with empty arrays, which its layout resizes."""
        return model_class(
            design=Design(
                scaler=RobustScaler(), expansion=BasisExpansion(), is_disjoint=not self.attributes.scales
            ),
            history=History.create_empty(1, 0),
            rewards=self.create_moments(),
            effects=LevelEffects(),
            selector=TermSelector(score_test=ScoreTest()),
            solver=NewtonSolver(),
            quadrature=ArgmaxQuadrature(),
            monte_carlo=ArgmaxMonteCarlo.create_empty(),
            **settings,
        )
