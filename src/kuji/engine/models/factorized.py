"""A model for changing candidates, long vectors and many categories, at a cost linear in a request."""

import numpy as np

from kuji.arrays import Flags, Floats, Ints, Singles
from kuji.engine.algebra import copy_vector, dot, fill_vector
from kuji.engine.arms import Arms
from kuji.engine.jit import dot_singles, math, noinline, reduction
from kuji.engine.models.effect_table import ABSENT, EffectTable, combine_keys, hash_key
from kuji.engine.models.feature_space import FeatureSpace
from kuji.engine.models.likelihood import Likelihood
from kuji.engine.models.model import Z95, Model
from kuji.engine.state import array, stored_as

MAX_VALUE = 1e30  # values are float32
# What an entry's cells multiply. The codes are part of the stored keys, and those of dense features are odd.
_ONE, _ITEM_DENSE, _ITEM_RESIDUAL, _CONTEXT_DENSE, _CONTEXT_RESIDUAL = range(5)
_MIN_DENSE_OUTCOMES, _MIN_RESIDUAL_OUTCOMES = 2, 64  # of a key, before memory is spent on its vectors


@reduction
def _sum_quadratics(coefficients: Floats, values: Floats) -> float:
    total = 0.0
    for i in range(len(values)):
        total += coefficients[0, i] + values[i] * (coefficients[1, i] + values[i] * coefficients[2, i])
    return total


class FactorizedModel(Model):
    """A generalized linear model of the products of a context's features with an item's.

    Each side has keys (a constant, then hashed categories; an item's first category is its id), dense
    features and a residual: see `FeatureSpace`. Two keys have one effect. A key has a vector of effects on
    the other side's dense features, and one on its residual. Each dense context feature has the first too.

    An arm is a row of `items`. Predicting changes no statistic, so the model depends only on the sequence of
    outcomes.
    """

    contexts: FeatureSpace = stored_as("context_space.")
    items: FeatureSpace = stored_as("item_space.")
    effects: EffectTable = stored_as("effects.")
    likelihood: Likelihood = stored_as("likelihood.")
    has_fixed_items: bool
    registered_count: int = stored_as("registered_count")  # of fixed items
    is_stale: bool = True  # whether the context, the items or the effects changed since the last prediction
    is_predicted: Flags = array("arms", dtype=np.bool_)
    means: Floats = array("arms")  # of the scores
    variances: Floats = array("arms")
    learnable_variances: Floats = array("arms")  # the part that differs between arms and is worth exploring
    # The current context's part of every score.
    context_hashes: Ints = array("context_keys", dtype=np.int64)
    context_precisions: Floats = array("context_keys")
    dense_weights: Floats = array("item_dense")
    dense_variances: Floats = array(2, 3, "item_dense")  # total and learnable, by power of the feature
    residual_weights: Singles = array("item_vector", dtype=np.float32)
    residual_variance: float = 0.0
    shared_mean: float = 0.0
    shared_variance: float = 0.0
    # The entries in the score of one outcome.
    active_entries: Ints = array("active_entries", 2, dtype=np.int64, scratch=True)  # index and kind
    active_scales: Floats = array("active_entries", scratch=True)
    active_count: int = 0
    features: Floats = array(5, "widest_entry", scratch=True)  # by kind
    feature_counts: Ints = array(5, dtype=np.int64, scratch=True)

    def count_operations(self, round_count: float) -> float:
        items, contexts = self.items, self.contexts
        item_size = 300 * contexts.keys.size * items.keys.shape[1] + 5 * items.values.shape[1]
        sample_counts = (
            contexts.sample_count + round_count,
            items.sample_count + max(round_count, len(items.keys) * self.has_fixed_items),
        )
        refit = (
            100 * self.effects.entry_count
            + contexts.count_operations(sample_counts[0])
            + items.count_operations(sample_counts[1])
        )
        return float(round_count * (20 * contexts.values.size + len(self.means) * item_size) + refit)

    @noinline
    def set_context(self, context: Floats) -> None:
        values, keys, has_changed = self.contexts.values[0], self.contexts.keys[0], False
        for index in range(len(values)):
            number = context[index]
            value = np.float32(number if math.isnan(number) else min(max(number, -MAX_VALUE), MAX_VALUE))
            has_changed |= values[index] != value
            values[index] = value
        for index in range(1, len(keys)):
            has_changed |= keys[index] != context[len(values) + index - 1]
            keys[index] = context[len(values) + index - 1]
        self.is_stale |= has_changed

    @noinline
    def register_arms(self, arms: Arms) -> None:
        if self.has_fixed_items and self.registered_count < len(self.means):
            for arm in range(max(self.registered_count, 0), len(self.means)):
                self.items.add_sample(arm)
            self.registered_count = len(self.means)
            self.items.add_directions()
        self.is_stale = True

    @noinline
    def rebuild_derived_state(self) -> None:
        self.contexts.update_scales()
        self.items.update_scales()
        self.effects.rebuild_buckets()
        self.is_stale = True

    # Learning

    @noinline
    def add_outcomes(self, arm: int, count: float, total: float, squares: float) -> None:
        effects, likelihood = self.effects, self.likelihood
        if count > 0:
            self.contexts.add_sample(0)
            if not self.has_fixed_items:
                self.items.add_sample(arm)
        self._collect_features(arm)
        effects.ensure_capacity()
        self._activate_entries(arm, count)
        score, variance = self._predict_active_entries()
        score = likelihood.update_scales(effects, score, variance, count, total, squares)
        gradient, curvature = likelihood.compute_step(score, variance, count, total)
        for index in range(self.active_count):
            entry, kind = self.active_entries[index, 0], self.active_entries[index, 1]
            features = self.features[kind, : self.feature_counts[kind]]
            effects.update_entry(entry, features, self.active_scales[index], (gradient, curvature, variance))
        effects.finish_update(count)
        self.is_stale = True

    @noinline
    def apply_decay(self, factor: float) -> None:
        self.effects.apply_decay(factor)
        self.likelihood.apply_decay(factor)
        self.is_stale = True

    @noinline
    def _activate_entries(self, arm: int, count: float) -> None:
        """List the entries of an outcome's score, inserting those that are new, and count the outcome."""
        contexts, items, effects = self.contexts, self.items, self.effects
        self.active_count = 0
        for context_index in range(contexts.keys.shape[1]):
            context_hash = hash_key(contexts.keys[0, context_index], context_index)
            for item_index in range(items.keys.shape[1]):
                item_hash = hash_key(items.keys[arm, item_index], item_index)
                group = self._get_item_group(context_index, item_index)
                entry = self._activate_entry(context_hash, item_hash, _ONE, group, 1.0, count)
                is_intercept = context_index == 0 and item_index == 0
                outcome_count = math.inf if is_intercept else effects.counts[entry]
                for side in range(2):  # a key's own effect has counted its outcomes
                    if (context_index if side else item_index) > 0:
                        continue
                    space, kind = (contexts, _CONTEXT_DENSE) if side else (items, _ITEM_DENSE)
                    group = (
                        self._get_context_group(item_index)
                        if side
                        else self._get_item_group(context_index, items.keys.shape[1])
                    )
                    if space.get_dense_count() and outcome_count >= _MIN_DENSE_OUTCOMES:
                        self._activate_entry(context_hash, item_hash, kind, group, 1.0, count)
                    if len(space.residual) and outcome_count >= _MIN_RESIDUAL_OUTCOMES:
                        group += space.get_span() + 1
                        self._activate_entry(context_hash, item_hash, kind + 1, group, 1.0, count)
        for index in range(contexts.get_dense_count() if items.get_dense_count() else 0):
            context_hash, group = self._locate_dense_product(index)
            self._activate_entry(
                context_hash, hash_key(0.0, 0), _ITEM_DENSE, group, contexts.dense[index], count
            )

    @noinline
    def _activate_entry(
        self, context_hash: int, item_hash: int, kind: int, group: int, scale: float, count: float
    ) -> int:
        space = self.items if kind <= _ITEM_RESIDUAL else self.contexts
        is_dense = kind % 2 == 1
        width = len(space.dense) if is_dense else self.feature_counts[kind]
        key = combine_keys(context_hash, item_hash, kind)
        entry = self.effects.find_or_insert(key, width, group, space.get_span() if is_dense else 0)
        self.effects.counts[entry] += count
        self.active_entries[self.active_count, 0], self.active_entries[self.active_count, 1] = entry, kind
        self.active_scales[self.active_count] = scale
        self.active_count += 1
        return entry

    @noinline
    def _predict_active_entries(self) -> tuple[float, float]:
        score = variance = 0.0
        for index in range(self.active_count):
            kind, scale = self.active_entries[index, 1], self.active_scales[index]
            features = self.features[kind, : self.feature_counts[kind]]
            part = self.effects.predict_entry(self.active_entries[index, 0], features)
            score, variance = score + scale * part[0], variance + scale**2 * part[1]
        return score, variance

    def _collect_features(self, arm: int) -> None:
        """Write `features`, by kind of entry."""
        self.features[_ONE, 0], self.feature_counts[_ONE] = 1.0, 1
        for side in range(2):
            space, kind = (self.contexts, _CONTEXT_DENSE) if side else (self.items, _ITEM_DENSE)
            space.write_features(0 if side else arm)
            copy_vector(self.features[kind], space.dense)
            copy_vector(self.features[kind + 1], space.residual)
            self.feature_counts[kind], self.feature_counts[kind + 1] = (
                space.get_dense_count(),
                len(space.residual),
            )

    # The groups are a matrix by context and item feature, and then its transpose for the context's vectors.

    def _get_item_group(self, context_feature: int, item_feature: int) -> int:
        return context_feature * self.items.get_group_count() + item_feature

    def _get_context_group(self, item_key_index: int) -> int:
        """Return the group of an item key's effect on the first dense context feature."""
        contexts = self.contexts
        row = self.items.get_group_count() + item_key_index
        return int(row * contexts.get_group_count() + contexts.keys.shape[1])

    def _locate_dense_product(self, index: int) -> tuple[int, int]:
        """Return the hash and first group of a dense context feature's effects on an item's dense ones."""
        key_count = self.contexts.keys.shape[1]
        context_feature = key_count + min(index, self.contexts.get_span())
        return hash_key(float(index), key_count), self._get_item_group(
            context_feature, self.items.keys.shape[1]
        )

    # Prediction

    @noinline
    def predict_scores(self, arms: Arms) -> None:
        if self.is_stale:
            self._prepare_context()
        for index in range(arms.eligible_count):
            arm = int(arms.eligible_arms[index])
            if not self.is_predicted[arm]:
                self._predict_item(arm)

    def get_score(self, arm: int) -> float:
        return float(self.means[arm])

    def get_confidence_width(self, arm: int) -> float:
        return math.sqrt(self.learnable_variances[arm])

    def get_noise_scale(self) -> float:
        return 1.0

    def get_decision_count(self) -> float:
        return self.effects.update_count

    def get_estimate(self, arm: int) -> tuple[float, float, float]:
        likelihood, score, margin = self.likelihood, self.means[arm], Z95 * math.sqrt(self.variances[arm])
        low, high = likelihood.compute_mean(score - margin), likelihood.compute_mean(score + margin)
        return likelihood.compute_mean(score), low, high

    def get_outcome_count(self, arm: int) -> float:
        key = combine_keys(hash_key(0.0, 0), hash_key(self.items.keys[arm, 1], 1), _ONE)
        return self.effects.get_count(self.effects.find_entry(key))

    @noinline
    def _prepare_context(self) -> None:
        """Sum the context's effects into one vector of weights for all items."""
        contexts, items, effects = self.contexts, self.items, self.effects
        contexts.write_features(0)
        constant, item_key_count = hash_key(0.0, 0), items.keys.shape[1]
        fill_vector(self.dense_weights, 0.0)
        for row in range(6):
            fill_vector(self.dense_variances[row // 3, row % 3], 0.0)
        fill_vector(self.residual_weights, 0.0)
        self.residual_variance = 0.0
        self.shared_mean, self.shared_variance = self._predict_context_vectors(constant, 0)
        for index in range(contexts.keys.shape[1]):
            context_hash = hash_key(contexts.keys[0, index], index)
            entry = effects.find_entry(combine_keys(context_hash, constant, _ONE))
            mean, variance = effects.get_posterior(entry, 0, self._get_item_group(index, 0))
            self.shared_mean += mean
            self.shared_variance += variance
            self.context_hashes[index] = context_hash
            precision = self.context_precisions[index] = (
                effects.predict_future_precision(entry) if index else 1e30
            )
            group = self._get_item_group(index, item_key_count)
            self._add_dense_weights(context_hash, group, 1.0, precision)
            entry = effects.find_entry(combine_keys(context_hash, constant, _ITEM_RESIDUAL))
            if entry != ABSENT:
                self._add_residual_weights(entry, group + items.get_span() + 1, precision)
        for index in range(contexts.get_dense_count()):
            context_hash, group = self._locate_dense_product(index)
            self._add_dense_weights(context_hash, group, contexts.dense[index], 1e30)
        items.remove_directions(self.residual_weights)
        for arm in range(len(self.is_predicted)):
            self.is_predicted[arm] = False
        self.is_stale = False

    @noinline
    def _add_dense_weights(self, context_hash: int, group: int, scale: float, precision: float) -> None:
        entry = self.effects.find_entry(combine_keys(context_hash, hash_key(0.0, 0), _ITEM_DENSE))
        self.shared_mean += scale * self.effects.get_offset(entry)
        for index in range(self.items.get_dense_count()):
            cell_group, center = (
                group + min(index, self.items.get_span()),
                self.effects.get_center(entry, index),
            )
            mean, variance = self.effects.get_posterior(entry, index, cell_group)
            self.dense_weights[index] += scale * mean
            self.shared_mean -= scale * mean * center
            for row in range(2):
                part = (
                    scale**2
                    * variance
                    * (self.effects.get_learnability(precision, cell_group) if row else 1.0)
                )
                self.dense_variances[row, 0, index] += part * center**2
                self.dense_variances[row, 1, index] -= part * center * 2
                self.dense_variances[row, 2, index] += part

    def _add_residual_weights(self, entry: int, group: int, precision: float) -> None:
        weights, scale = self.residual_weights, self.items.get_residual_scale()
        offset, total_variance = self.effects.get_offset(entry), 0.0
        for index in range(len(weights)):
            mean, variance = self.effects.get_posterior(entry, index, group)
            weights[index] += scale * mean
            offset -= mean * self.effects.get_center(entry, index)
            total_variance += variance
        learnability = self.effects.get_learnability(precision / len(weights), group)
        self.shared_mean += offset
        self.residual_variance += total_variance / len(weights) * learnability

    @noinline
    def _predict_context_vectors(self, item_hash: int, item_key_index: int) -> tuple[float, float]:
        """Return the mean and variance of an item key's effects on the context's numbers and vector."""
        contexts, effects = self.contexts, self.effects
        constant, group = hash_key(0.0, 0), self._get_context_group(item_key_index)
        entry = effects.find_entry(combine_keys(constant, item_hash, _CONTEXT_DENSE))
        mean, variance = effects.get_offset(entry), 0.0
        for index in range(contexts.get_dense_count()):
            part = effects.get_posterior(entry, index, group + min(index, contexts.get_span()))
            feature = contexts.dense[index] - effects.get_center(entry, index)
            mean, variance = mean + feature * part[0], variance + feature**2 * part[1]
        entry = effects.find_entry(combine_keys(constant, item_hash, _CONTEXT_RESIDUAL))
        if entry != ABSENT:
            part = effects.predict_entry(entry, contexts.residual)
            mean, variance = mean + part[0], variance + part[1]
        return mean, variance

    @noinline
    def _predict_item(self, arm: int) -> None:
        items, effects = self.items, self.effects
        items.write_dense_features(arm)
        dense = items.dense[: items.get_dense_count()]
        mean = dot(dense, self.dense_weights) + dot_singles(
            self.residual_weights, items.scores[items.number_count :]
        )
        variance = self.residual_variance + _sum_quadratics(self.dense_variances[0], dense)
        learnable_variance = self.residual_variance + _sum_quadratics(self.dense_variances[1], dense)
        for item_index in range(1, items.keys.shape[1]):
            item_hash = hash_key(items.keys[arm, item_index], item_index)
            for index in range(len(self.context_hashes)):
                key = combine_keys(self.context_hashes[index], item_hash, _ONE)
                group = self._get_item_group(index, item_index)
                part = effects.get_posterior(effects.find_entry(key), 0, group)
                mean, variance = mean + part[0], variance + part[1]
                learnable_variance += part[1] * self.effects.get_learnability(
                    self.context_precisions[index], group
                )
            if len(self.contexts.scores):
                part = self._predict_context_vectors(item_hash, item_index)
                mean, variance = mean + part[0], variance + part[1]
                learnable_variance += part[1]
        self.means[arm], self.variances[arm] = self.shared_mean + mean, self.shared_variance + variance
        self.learnable_variances[arm], self.is_predicted[arm] = learnable_variance, True
