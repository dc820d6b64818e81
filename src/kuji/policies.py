"""Policies: named settings, each of which builds a model and a rule.

A policy's name and its fields' names are public, and are stored as part of its text form.
"""

import dataclasses
import math
import re
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from kuji.engine.models.amount_limits import AmountLimits
from kuji.engine.models.argmax_quadrature import ArgmaxQuadrature
from kuji.engine.models.beta import BetaModel
from kuji.engine.models.effect_table import EffectTable
from kuji.engine.models.gaussian import GaussianModel
from kuji.engine.models.hierarchical_prior import HierarchicalPrior
from kuji.engine.models.likelihood import Likelihood
from kuji.engine.models.linear import LinearRegression
from kuji.engine.models.logistic import LogisticRegression
from kuji.engine.models.model import Model
from kuji.engine.models.pooled import PooledLinearRegression, PooledLogisticRegression
from kuji.engine.models.rare_values import RareValueEffects
from kuji.engine.models.tabular import TabularModel
from kuji.engine.models.tracker import Tracker
from kuji.engine.rules.ab_test import ABTestRule
from kuji.engine.rules.epsilon_greedy import EpsilonGreedyRule
from kuji.engine.rules.finite_horizon import FiniteHorizonIndexRule
from kuji.engine.rules.rule import Rule
from kuji.engine.rules.thompson import ThompsonRule
from kuji.engine.rules.threshold import ThresholdRule
from kuji.engine.rules.top_two import TopTwoRule
from kuji.engine.rules.ucb import UCBRule
from kuji.engine.rules.uniform import UniformRule
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.problem import Problem
from kuji.validation import convert_value, to_int_if_exact

Probability = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e100)]
PriorCount = Annotated[float, Meta(ge=0.01, le=1e12)]
type Components = tuple[Model, Rule[Any]]

POLICIES: dict[str, type[Policy]] = {}
_MAX_TOP_TWO_ARMS = 1_000
_AUTO_TEMPERATURE, _AUTO_BONUS = 0.15, 2.4  # with the factorized model


@dataclass(frozen=True)
class Policy:
    """The base of all policies. `str(policy)` is its text form, which is accepted wherever a policy is.

    Attributes:
        floor: The fraction of traffic that is spread evenly over the eligible arms.

    Raises:
        KujiError: A setting has the wrong type or is out of range.
    """

    name: ClassVar[str]
    uses_context: ClassVar[bool] = True
    uses_terms: ClassVar[bool] = False
    learns_from_even_split_only: ClassVar[bool] = False
    _: KW_ONLY
    floor: Probability = 0.0

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            POLICIES[cls.name] = cls

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = convert_value(getattr(self, field.name), field.type, f"{self.name}: {field.name}")
            object.__setattr__(self, field.name, value)

    def build_components(self, problem: Problem) -> Components:
        """Return an untrained model and a rule. Raises `KujiError` if `problem` is unsupported."""
        raise NotImplementedError

    def build_factorized_rule(self) -> Rule[Any] | None:
        """Return the rule for candidates and vectors, whose model is shared, or None if there is none."""
        return None

    def __str__(self) -> str:
        return self.format_text()

    def format_text(self, omit: str = "") -> str:
        """Return the text that `parse_policy` reads, without default values and the setting `omit`."""
        fields = sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
        settings = [
            f"{field.name}={_format_setting(value)}"
            for field in fields
            if (value := getattr(self, field.name)) != field.default and field.name != omit
        ]
        return f"{self.name}:{','.join(settings)}" if settings else self.name


@dataclass(frozen=True)
class LearningPolicy(Policy):
    """The base of the policies that learn from outcomes.

    Attributes:
        half_life: The number of outcomes after which an earlier outcome has half its weight.
    """

    _: KW_ONLY
    half_life: Annotated[float, Meta(ge=1, le=1e100)] | None = None


@dataclass(frozen=True)
class Auto(LearningPolicy):
    """The default: an empirical Bayes regression that follows change, and a finite-horizon index.

    Attributes:
        horizon: The total number of decisions, if known. Exploration stops as the horizon approaches.
    """

    name = "auto"
    uses_terms = True
    horizon: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    _: KW_ONLY
    floor: Probability = 0.001

    def build_components(self, problem: Problem) -> Components:
        tracker = Tracker.create_empty(
            len(problem.arms), len(problem.fields), detects_changes=not self.half_life
        )
        model = problem.create_regression(
            PooledLogisticRegression if problem.is_binary else PooledLinearRegression,
            refit_growth=0.06,
            max_history_rows=2**15,
            has_arm_effects=True,
            admits_terms=True,
            prior=HierarchicalPrior(),
            tracker=tracker,
            rare_values=RareValueEffects(
                effects=EffectTable(), likelihood=Likelihood(is_binary=problem.is_binary)
            ),
            **({} if problem.is_binary else {"limits": AmountLimits()}),
        )
        return model, FiniteHorizonIndexRule(horizon=self.horizon or math.inf)

    def build_factorized_rule(self) -> Rule[Any]:
        return ThresholdRule(
            temperature=_AUTO_TEMPERATURE, bonus=_AUTO_BONUS, horizon=self.horizon or math.inf
        )


@dataclass(frozen=True)
class Random(Policy):
    """An even split over the eligible arms."""

    name = "random"
    uses_context = False

    def build_components(self, problem: Problem) -> Components:
        return TabularModel(rewards=problem.create_moments()), UniformRule()

    def build_factorized_rule(self) -> Rule[Any]:
        return UniformRule()


@dataclass(frozen=True)
class EpsilonGreedy(LearningPolicy):
    """The arm with the best sample mean, except when exploring.

    Attributes:
        epsilon: The probability of choosing uniformly among the eligible arms.
    """

    name = "epsilon-greedy"
    epsilon: Probability = 0.1

    def build_components(self, problem: Problem) -> Components:
        return TabularModel(rewards=problem.create_moments()), EpsilonGreedyRule(epsilon=self.epsilon)

    def build_factorized_rule(self) -> Rule[Any]:
        return EpsilonGreedyRule(epsilon=self.epsilon)


@dataclass(frozen=True)
class UCB(LearningPolicy):
    """The highest mean + sqrt(ln t / 2n). For amounts, the bonus is scaled by twice their deviation."""

    name = "ucb"

    def build_components(self, problem: Problem) -> Components:
        return TabularModel(rewards=problem.create_moments()), UCBRule(alpha=math.sqrt(2))

    def build_factorized_rule(self) -> Rule[Any]:
        return UCBRule(alpha=math.sqrt(2))


@dataclass(frozen=True)
class Thompson(LearningPolicy):
    """Thompson sampling: each arm with its posterior probability of being the best.

    Attributes:
        prior: The Beta prior's clicks and misses, for binary rewards. By default (1, 1).
    """

    name = "thompson"
    prior: tuple[PriorCount, PriorCount] | None = None

    def build_components(self, problem: Problem) -> Components:
        rewards, quadrature = problem.create_moments(), ArgmaxQuadrature()
        if problem.is_binary:
            clicks, misses = self.prior or (1.0, 1.0)
            model = BetaModel(
                rewards=rewards, quadrature=quadrature, prior_clicks=clicks, prior_misses=misses
            )
            return model, ThompsonRule()
        if self.prior:
            raise KujiError("thompson: prior counts clicks and misses, so it needs binary rewards")
        return GaussianModel(rewards=rewards, quadrature=quadrature), ThompsonRule()

    def build_factorized_rule(self) -> Rule[Any]:
        return ThresholdRule(temperature=1.0)


@dataclass(frozen=True)
class ABTest(LearningPolicy):
    """Explore-then-commit: an even split, and then only the leader.

    Attributes:
        explore: The number of decisions in the even split.
    """

    name = "ab-test"
    uses_context = False
    learns_from_even_split_only = True
    explore: Annotated[int, Meta(ge=1, le=2**53)]

    def build_components(self, problem: Problem) -> Components:
        return TabularModel(rewards=problem.create_moments()), ABTestRule(explore_count=self.explore)


@dataclass(frozen=True)
class TopTwo(LearningPolicy):
    """Best-arm identification: the leader and its closest challengers, for the earliest verdict."""

    name = "top-two"
    uses_context = False

    def build_components(self, problem: Problem) -> Components:
        if len(problem.arms) > _MAX_TOP_TWO_ARMS:
            raise KujiError(
                f"top-two compares every pair, so it takes at most {_MAX_TOP_TWO_ARMS:,} arms, "
                f"not {len(problem.arms):,}"
            )
        return Thompson().build_components(problem)[0], TopTwoRule()


@dataclass(frozen=True)
class LinUCB(LearningPolicy):
    """The highest x·m + alpha · sqrt(ln t) · sqrt(x'Sx), under Bayesian linear regression.

    Attributes:
        alpha: The multiplier of the exploration bonus.
        prior_variance: The prior variance of each weight. By default, the noise variance.
        noise_variance: The variance of one reward. By default it is estimated.
    """

    name = "linucb"
    uses_terms = True
    alpha: Annotated[float, Meta(ge=0, le=1e100)] = math.sqrt(2)
    prior_variance: Positive | None = None
    noise_variance: Positive | None = None

    def build_components(self, problem: Problem) -> Components:
        return _create_linear_model(problem, self.prior_variance, self.noise_variance), UCBRule(
            alpha=self.alpha
        )

    def build_factorized_rule(self) -> Rule[Any]:
        return UCBRule(alpha=self.alpha)


@dataclass(frozen=True)
class LinearThompson(LearningPolicy):
    """The highest x·w for one draw of w from the posterior of Bayesian linear regression.

    Attributes:
        prior_variance: The prior variance of each weight. By default, the noise variance.
        noise_variance: The variance of one reward. By default it is estimated.
    """

    name = "linear-thompson"
    uses_terms = True
    prior_variance: Positive | None = None
    noise_variance: Positive | None = None

    def build_components(self, problem: Problem) -> Components:
        return _create_linear_model(problem, self.prior_variance, self.noise_variance), ThompsonRule()

    def build_factorized_rule(self) -> Rule[Any]:
        return ThresholdRule(temperature=1.0)


@dataclass(frozen=True)
class LogisticThompson(LearningPolicy):
    """The highest x·w for one draw of w from the Laplace posterior of logistic regression.

    Attributes:
        prior_variance: The prior variance of each weight. By default 1, around the overall log odds.
    """

    name = "logistic-thompson"
    uses_terms = True
    prior_variance: Annotated[float, Meta(gt=0, le=1e6)] | None = None

    def build_components(self, problem: Problem) -> Components:
        if not problem.is_binary:
            raise KujiError("logistic-thompson needs binary rewards: for amounts, use linear-thompson")
        model = problem.create_regression(
            LogisticRegression,
            refit_growth=0.1,
            max_history_rows=2**15,
            prior_variance=self.prior_variance or math.nan,
        )
        return model, ThompsonRule()

    def build_factorized_rule(self) -> Rule[Any]:
        return ThresholdRule(temperature=1.0)


def _create_linear_model(
    problem: Problem, prior_variance: float | None, noise_variance: float | None
) -> Model:
    return problem.create_regression(
        LinearRegression,
        refit_growth=0.5,
        max_history_rows=2**12,
        prior_variance=prior_variance or math.nan,
        noise_variance=noise_variance or math.nan,
    )


def parse_policy(policy: str | Policy | type[Policy], **overrides: Any) -> Policy:
    """Return the policy for `name[:key=value,...]`, such as `thompson:prior=[1,99]`, with `overrides`.

    Raises:
        KujiError: The name or a setting is unknown, or a value is missing or invalid.
    """
    if isinstance(policy, Policy):
        return _create_policy(type(policy), dataclasses.asdict(policy) | overrides)
    if isinstance(policy, type) and issubclass(policy, Policy):
        return _create_policy(policy, overrides)
    if not isinstance(policy, str):
        raise KujiError(f"policy must be a name such as 'thompson' or a kuji policy, not {policy!r}")
    name, _, text = (part.strip() for part in policy.partition(":"))
    if (policy_class := POLICIES.get(name.lower().replace("_", "-"))) is None:
        raise build_unknown_name_error("policy", name, POLICIES)
    settings: dict[str, Any] = {}
    for setting in re.split(r",(?![^\[(]*[\])])", text) if text else []:
        key, equals, value = (part.strip() for part in setting.partition("="))
        key = key.lower().replace("-", "_")
        if not equals or key in settings:
            raise KujiError(f"policy {policy!r}: write each setting once, as key=value, not {setting!r}")
        settings[key] = parse_setting(value)
    return _create_policy(policy_class, settings | overrides)


def _create_policy(policy_class: type[Policy], settings: dict[str, Any]) -> Policy:
    name, fields = policy_class.name, {field.name: field for field in dataclasses.fields(policy_class)}
    for key in settings:
        if key not in fields:
            raise build_unknown_name_error(f"{name} setting", key, fields)
    for key, field in fields.items():
        if key not in settings and field.default is dataclasses.MISSING:
            raise KujiError(f"{name} needs {key}, as in {name}:{key}=1000")
    return policy_class(**settings)


def parse_setting(text: str) -> Any:
    """Return a number, a list of numbers or None. Other text is returned for the setting to reject."""
    if text[:1] in ("[", "("):
        return [parse_setting(part) for part in text[1:-1].split(",")]
    try:
        return to_int_if_exact(float(text))
    except ValueError:
        return None if text.lower() == "none" else text


def _format_setting(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_format_setting, value))}]"
    return repr(value).removesuffix(".0")
