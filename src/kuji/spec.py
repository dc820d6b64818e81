"""One validated description of a bandit: its arms, context, reward, policy and caps."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from kuji.errors import ConflictError, KujiError, build_unknown_name_error
from kuji.features.attributes import ArmName, Attributes, read_arm_name
from kuji.features.context import CATEGORY, NUMBER, FieldKind
from kuji.features.factorized_layout import MAX_CATEGORY_FIELDS
from kuji.features.layout import MAX_FEATURES, MIN_CATEGORIES
from kuji.features.problem import Problem
from kuji.features.reading import read_number, read_vector
from kuji.features.schema import MAX_FIELDS, Schema, get_vector_lengths, read_schema
from kuji.policies import Auto, Policy, parse_policy
from kuji.validation import convert_value, to_builtin

MAX_ARMS = 100_000

RewardType = Literal["binary", "amount"]
ArmsLike = Iterable[ArmName] | Mapping[Any, Mapping[str, Any] | None]
SchemaLike = Mapping[str, type | str | int]
ContextLike = SchemaLike | int | None
Cap = Annotated[int, Meta(ge=0, le=2**53)]

_BOOL_TYPES = frozenset([bool, np.bool_])
_MAX_REGRESSION_NUMBERS = 256  # in a context; with more, `auto` uses the factorized model


class Arm(msgspec.Struct, frozen=True):
    name: ArmName = msgspec.field(name="name")
    attributes: Attributes = msgspec.field(name="attributes")
    cap: Cap | None = msgspec.field(name="cap")


class Spec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Saved bandits and databases store it as JSON, under the names that its fields and `Arm`'s declare."""

    arms: tuple[Arm, ...] = msgspec.field(name="arms")
    context: Schema | int = msgspec.field(name="context")
    reward: RewardType = msgspec.field(name="reward")
    policy: str = msgspec.field(name="policy")
    terms: tuple[str, ...] | None = msgspec.field(name="terms")
    minimize: bool = msgspec.field(name="minimize", default=False)
    # The attributes' kinds. Only a spec with candidates, vectors or very many features has them.
    attributes: Schema | None = msgspec.field(name="attributes", default=None)
    candidate_caps: dict[str, Cap] = msgspec.field(name="candidate_caps", default_factory=dict)

    @classmethod
    def create(
        cls,
        arms: ArmsLike | None,
        *,
        attributes: SchemaLike | None = None,
        context: ContextLike = None,
        reward: str = "binary",
        policy: str | Policy,
        caps: Mapping[Any, int] | None = None,
        terms: Iterable[str] | None = None,
        minimize: bool = False,
    ) -> Spec:
        """Validate the arguments of `Bandit`. Raises `KujiError` for an invalid one."""
        if reward not in ("binary", "amount"):
            raise build_unknown_name_error("reward", reward, ["binary", "amount"])
        if caps is not None and not isinstance(caps, Mapping):
            raise KujiError(f"caps must map arms to numbers, as in {{'a': 500}}, not {caps!r}")
        has_candidates = arms is None or (
            attributes is not None and isinstance(arms, Sized) and not len(arms)
        )
        spec = cls(
            arms=() if has_candidates else _read_arms(arms, caps),
            context=_read_context(context),
            reward="binary" if reward == "binary" else "amount",
            policy=str(parse_policy(policy)),
            terms=convert_value(terms, Annotated[tuple[str, ...], Meta(min_length=1)] | None, "terms"),
            minimize=convert_value(minimize, bool, "minimize"),
            candidate_caps={
                str(read_arm_name(name)): convert_value(cap, Cap, f"cap of candidate {name!r}")
                for name, cap in (caps or {}).items()
                if has_candidates
            },
        )
        if has_candidates or attributes is not None:
            schema = read_schema({} if attributes is None else attributes, "attributes", "attribute")
        elif not _needs_factorized_model(spec, schema := _infer_schema(spec.arms)):
            return spec
        return msgspec.structs.replace(spec, attributes=schema)

    @property
    def has_candidates(self) -> bool:
        """Whether each request gives its own candidates, in place of declared arms."""
        return not self.arms

    @property
    def is_factorized(self) -> bool:
        """Whether the model is the factorized one, which depends on the order of outcomes."""
        return self.attributes is not None

    @property
    def is_binary(self) -> bool:
        return self.reward == "binary"

    def build_problem(self, max_contexts: float = math.inf, max_outcomes: float = math.inf) -> Problem:
        """Return the input to a policy. Known bounds on distinct contexts and on outcomes save memory."""
        arms = {arm.name: arm.attributes for arm in self.arms}
        return Problem(
            arms, self.context, self.terms, self.is_binary, max_contexts, max_outcomes, self.attributes
        )


def combinations(**attributes: Iterable[Any]) -> dict[str, Attributes]:
    """Return an arm for each combination of the attributes' values, for the `arms` of a bandit.

    >>> combinations(design=["a", "b"], font=["x"])
    {'a/x': {'design': 'a', 'font': 'x'}, 'b/x': {'design': 'b', 'font': 'x'}}

    Args:
        attributes: Each attribute's values.

    Raises:
        KujiError: An attribute has no values, two arms get the same name, or there are too many arms.
    """
    if not attributes:
        raise KujiError("combinations needs at least one attribute, as in design=['a', 'b']")
    choices = {name: _read_list(values, name) for name, values in attributes.items()}
    _check_arm_count(math.prod(map(len, choices.values())))
    rows = list(itertools.product(*choices.values()))
    names = ["/".join(map(str, row)) for row in rows]
    _check_distinct(names)
    return {name: dict(zip(choices, row, strict=True)) for name, row in zip(names, rows, strict=True)}


def _read_arms(arms: ArmsLike | None, caps: Mapping[Any, int] | None) -> tuple[Arm, ...]:
    names = _read_list(arms, "arms")
    _check_arm_count(len(names))
    attribute_dicts = list(arms.values()) if isinstance(arms, Mapping) else [None] * len(names)
    caps = dict(caps or {})
    result = tuple(
        read_arm(name, attributes, caps.pop(name, None) if caps else None)
        for name, attributes in zip(map(read_arm_name, names), attribute_dicts, strict=True)
    )
    _check_distinct(names)
    if len({type(arm.name) for arm in result}) > 1:
        raise KujiError("arms: names must be all text or all whole numbers")
    if caps:
        raise build_unknown_name_error("arm in caps", next(iter(caps)), names)
    return result


def read_arm(name: object, attributes: Mapping[str, Any] | None, cap: int | None) -> Arm:
    """Validate one arm. Raises `KujiError` for an invalid name, attribute or cap."""
    validated: Attributes = {}
    if attributes is not None:
        for key, value in convert_value(attributes, dict[str, Any], f"attributes of arm {name!r}").items():
            if (
                isinstance(value, list | tuple | np.ndarray)
                and np.ndim(np.array(value, object))
                and len(value)
            ):
                validated[key] = read_vector(value, len(value), f"{key} of arm {name!r}").tolist()
                continue
            validated[key] = convert_value(value, str | int | float | bool | None, f"{key} of arm {name!r}")
            if isinstance(validated[key], int | float):
                read_number(value, f"{key} of arm {name!r}", 1e100)
    return Arm(
        read_arm_name(name),
        validated,
        None if cap is None else convert_value(cap, Cap, f"cap of arm {name!r}"),
    )


def is_new_arm(arm: Arm, known: Mapping[ArmName, Attributes], is_live: Callable[[ArmName], bool]) -> bool:
    """Validate an arm that is to be added. Return False if it restores a retired arm."""
    if type(arm.name) is not type(next(iter(known))):
        raise KujiError("arms: names must be all text or all whole numbers")
    if arm.name not in known:
        return True
    if is_live(arm.name):
        raise ConflictError(f"arm {arm.name!r} already exists")
    if arm.attributes not in ({}, known[arm.name]):
        raise ConflictError(
            f"arm {arm.name!r} was retired with other attributes: give the new one its own name"
        )
    return False


def read_eligible(eligible: Any) -> tuple[Any, ...]:
    if type(eligible) is not list and (isinstance(eligible, str) or not isinstance(eligible, Iterable)):
        raise KujiError(f"eligible must be a list of arms, not {eligible!r}")
    flags = eligible.values() if isinstance(eligible, dict) else ()
    names = tuple(eligible)
    if not _BOOL_TYPES.isdisjoint(map(type, (*names[:1], *flags))):  # True equals the arm name 1
        raise KujiError("eligible must list the arms' names, not True or False for each")
    return names


def _read_list(values: object, field: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise KujiError(f"{field} must be a list, as in ['a', 'b'], not {values!r}")
    items = [to_builtin(value) for value in itertools.islice(values, MAX_ARMS + 1)]
    if not items:
        raise KujiError(f"{field} is empty: give at least one")
    return sorted(items, key=str) if isinstance(values, set | frozenset) else items


def _check_arm_count(count: int) -> None:
    if count > MAX_ARMS:
        raise KujiError(f"arms: the limit is {MAX_ARMS:,}")


def _check_distinct(names: Iterable[ArmName]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise KujiError(f"arms: {name!r} is listed twice")
        seen.add(name)


def _read_context(context: ContextLike) -> Schema | int:
    context = to_builtin(context)
    if isinstance(context, int) and not isinstance(context, bool):
        length: int = convert_value(context, Annotated[int, Meta(ge=1, le=MAX_FIELDS)], "context")
        return length
    if not isinstance(context, Mapping | None):
        raise KujiError(f"context must be like {{'device': str, 'age': float}} or a length, not {context!r}")
    return read_schema(context or {}, "context", "context field")


def _infer_schema(arms: Sequence[Arm]) -> Schema:
    """Return the kinds of the declared arms' attributes, by each one's first value."""
    schema: Schema = {}
    for arm in arms:
        for name, value in arm.attributes.items():
            if value is not None and name not in schema:
                kind: FieldKind = CATEGORY if isinstance(value, str | bool) else NUMBER
                schema[name] = len(value) if isinstance(value, list) else kind
    return {name: schema.get(name, CATEGORY) for arm in arms for name in arm.attributes}


def _needs_factorized_model(spec: Spec, schema: Schema) -> bool:
    """Return whether declared arms have vectors, or more features than a regression can learn."""
    if get_vector_lengths(schema) or (isinstance(spec.context, dict) and get_vector_lengths(spec.context)):
        return True
    policy, kinds = parse_policy(spec.policy), list(spec.build_problem().fields.values())
    if not policy.uses_terms or spec.terms is not None or kinds.count(CATEGORY) > MAX_CATEGORY_FIELDS:
        return False
    if isinstance(policy, Auto) and kinds.count(NUMBER) > _MAX_REGRESSION_NUMBERS:
        return True
    level_count = 1 + sum(
        1 if kind == NUMBER else len({str(arm.attributes.get(name)) for arm in spec.arms})
        for name, kind in schema.items()
    )
    context_count = 1 + kinds.count(NUMBER) + MIN_CATEGORIES * kinds.count(CATEGORY)
    return bool(schema) and level_count * context_count > MAX_FEATURES
