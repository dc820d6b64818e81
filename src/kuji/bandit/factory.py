"""Builds the engine's learner and its layout from a spec, for the simulator and the runtime alike."""

import dataclasses
import math

import numpy as np

from kuji.engine.arms import Arms
from kuji.engine.learner import Learner
from kuji.engine.models.factorized import FactorizedModel
from kuji.engine.models.model import Model
from kuji.engine.models.regression import Regression
from kuji.engine.probability_cache import ProbabilityCache
from kuji.engine.random import Random
from kuji.engine.rules.rule import Rule
from kuji.errors import KujiError
from kuji.features.context import NUMBER
from kuji.features.factorized_layout import FactorizedLayout, create_factorized_model
from kuji.features.layout import Layout, RegressionLayout, TabularLayout
from kuji.features.problem import Problem
from kuji.features.terms import filter_fields
from kuji.policies import Components, Policy, Thompson, parse_policy
from kuji.spec import Spec


def build_learner(spec: Spec, problem: Problem) -> tuple[Learner, Layout]:
    """Return an untrained learner, and the layout that must resize it when categories or arms are added.

    Raises:
        KujiError: The policy does not support the problem, or the problem exceeds a size limit.
    """
    policy = parse_policy(spec.policy)
    if spec.minimize and isinstance(policy, Thompson) and policy.prior:
        policy = dataclasses.replace(
            policy, prior=(policy.prior[1], policy.prior[0])
        )  # the engine sees 1 - x
    model, rule = _build_components(problem, policy)
    layout = _create_layout(problem, policy, model)
    width = layout.encoder.width
    # Numbers seldom repeat, and for a disjoint model, probabilities cost little more than a lookup.
    is_cacheable = not isinstance(model, FactorizedModel) and (
        not layout.encoder.numbers or bool(problem.attributes.scales)
    )
    context_count = problem.max_contexts if width and is_cacheable else 1
    cache = ProbabilityCache.create_empty(context_count, width, len(spec.arms))
    cache.is_enabled = is_cacheable
    learner = assemble_learner(spec, model, rule, cache)
    learner.floor = policy.floor
    learner.half_life = getattr(policy, "half_life", None) or math.inf
    layout.resize_learner(learner)
    return learner, layout


def assemble_learner[M](spec: Spec, model: Model, rule: Rule[M], cache: ProbabilityCache) -> Learner:
    """Return a learner with these components, sized for the spec's arms."""
    arms = Arms(caps=np.array([math.inf if arm.cap is None else arm.cap for arm in spec.arms]))
    return Learner(model=model, rule=rule, arms=arms, rng=Random(), cache=cache).resize(arms=len(spec.arms))


def _build_components(problem: Problem, policy: Policy) -> Components:
    if problem.schema is None or (problem.arms and not policy.uses_context):
        return policy.build_components(problem)
    subject = "with vectors or very many features" if problem.arms else "with candidates"
    if (rule := policy.build_factorized_rule()) is None:
        raise KujiError(f"{policy.name} does not work {subject}: use auto, thompson or random")
    if problem.terms is not None:
        raise KujiError(f"terms cannot be given {subject}: the model then selects its own")
    for setting in ("prior", "prior_variance", "noise_variance"):
        if getattr(policy, setting, None):
            raise KujiError(
                f"{policy.name}: {setting} cannot be given {subject}: the model then estimates it"
            )
    return create_factorized_model(problem), rule


def _create_layout(problem: Problem, policy: Policy, model: Model) -> Layout:
    if isinstance(model, FactorizedModel):
        return FactorizedLayout(problem, model)
    if isinstance(model, Regression):
        return RegressionLayout(problem, model)
    if problem.terms is not None:
        raise KujiError(f"terms name a regression's features, and {policy.name} has none")
    if not policy.uses_context:
        return TabularLayout(problem, ())
    if numbers := filter_fields(NUMBER, problem.fields, problem.fields):
        raise KujiError(
            f"{policy.name} keeps a table for each combination of categories, so it cannot use the "
            f"numeric context field {numbers[0]!r}: use auto, linucb, linear-thompson or logistic-thompson"
        )
    return TabularLayout(problem, tuple(problem.fields))
