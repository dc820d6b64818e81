"""Sparse effects for the values of a category that are beyond a regression's limit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Ints
from kuji.engine.arms import Arms
from kuji.engine.jit import math, noinline
from kuji.engine.models.effect_table import EffectTable, combine_keys, hash_key
from kuji.engine.models.likelihood import Likelihood
from kuji.engine.models.regression import Regression
from kuji.engine.state import State, Statistics, array, stored_as

HASH_RANGE = 2.0**48
_ARM_VARIANCE, _VALUE_VARIANCE, _INTERACTION_VARIANCE = 0.3, 0.1, 0.05


class RareValueEffects(State):
    """The code of such a value is its hash, divided by `HASH_RANGE`, so a regression reads it as the code 0.

    A small model of its own learns the outcomes of such contexts: an intercept, each arm's effect, and each
    value's effect alone and by arm. The last two are added to the regression's scores.
    """

    effects: EffectTable = stored_as("rare_values.")
    likelihood: Likelihood = stored_as("rare_values.likelihood.")
    is_allocated: bool = False
    first_column: int = 0  # of the categories
    hashes: Ints = array("rare_keys", dtype=np.int64)  # a constant, then those of the context's rare values
    columns: Ints = array("rare_keys", dtype=np.int64)  # 0 for the constant, and from 1 for the categories
    key_count: int = 0
    entries: Ints = array("rare_keys", 2, dtype=np.int64, scratch=True)
    one: Floats = array(1, fill=1.0)

    @noinline
    def extract_keys(self, context: Floats) -> None:
        """Read the rare values of a context, and replace their codes by 0."""
        self.key_count = 1
        for column in range(1, len(self.hashes)):
            code = context[self.first_column + column - 1]
            if 0 < code < 1:
                self.hashes[self.key_count] = hash_key(code * HASH_RANGE, column)
                self.columns[self.key_count], context[self.first_column + column - 1] = column, 0.0
                self.key_count += 1

    @noinline
    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        effects, score, variance = self.effects, 0.0, 0.0
        effects.ensure_capacity()
        for index in range(self.key_count):
            for is_by_arm in range(2):
                key = combine_keys(self.hashes[index], is_by_arm * (arm + 1), 0)
                group = 2 * self.columns[index] + is_by_arm
                entry = self.entries[index, is_by_arm] = effects.find_or_insert(key, 1, group, 0)
                effects.counts[entry] += count
                part = effects.get_posterior(entry, 0, group)
                score, variance = score + part[0], variance + part[1]
        score = self.likelihood.update_scales(effects, score, variance, count, total, squares)
        gradient, curvature = self.likelihood.compute_step(score, variance, count, total)
        for index in range(2 * self.key_count):
            effects.update_entry(
                self.entries[index // 2, index % 2], self.one, 1.0, (gradient, curvature, variance)
            )
        effects.finish_update(count)

    @noinline
    def correct_predictions(self, model: Regression, arms: Arms) -> None:
        effects, unit = self.effects, self.likelihood.unit
        variance_unit = (unit / model.get_noise_scale()) ** 2
        for index in range(1, self.key_count):
            group = 2 * self.columns[index]
            entry = effects.find_entry(combine_keys(self.hashes[index], 0, 0))
            shared_mean = effects.get_posterior(entry, 0, group)[0]
            learnability = effects.get_learnability(effects.predict_future_precision(entry), group + 1)
            for position in range(arms.eligible_count):
                arm = int(arms.eligible_arms[position])
                entry = effects.find_entry(combine_keys(self.hashes[index], arm + 1, 0))
                mean, variance = effects.get_posterior(entry, 0, group + 1)
                model.scores[arm] += unit * (shared_mean + mean)
                model.deviations[arm] = math.sqrt(
                    model.deviations[arm] ** 2 + variance_unit * variance * learnability
                )

    # The remaining methods run in Python.

    def allocate_effects(self) -> None:
        """Create the table. Most models never need one."""
        if not self.is_allocated:
            value_variances = [_VALUE_VARIANCE, _INTERACTION_VARIANCE] * (len(self.hashes) - 1)
            variances = [self.likelihood.get_intercept_variance(), _ARM_VARIANCE, *value_variances]
            self.effects, self.is_allocated = EffectTable.create_empty(np.array(variances)), True

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        return super().export_statistics(prefix) if self.is_allocated else {}

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        if f"{prefix}rare_values.keys" in statistics:
            self.allocate_effects()
            super().import_statistics(statistics, prefix)
