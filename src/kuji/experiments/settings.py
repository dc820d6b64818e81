"""An experiment's immutable `Settings` and history, and its mutable `ExperimentState`.

They are stored as JSON under the declared names. Only the fields of optional features have defaults, and
are omitted while they have them. Any other missing field is an error.
"""

import re
import reprlib
from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal, Self

import msgspec
from msgspec import field
from msgspec.structs import replace

from kuji.errors import ConflictError, KujiError, build_unknown_name_error
from kuji.experiments import times
from kuji.experiments.holdout import Holdout, HoldoutLike, read_holdout
from kuji.experiments.metrics import Metric, MetricsLike, read_metrics
from kuji.features.attributes import ArmName, read_arm_name
from kuji.features.candidates import CandidateReader
from kuji.features.context import FieldKind
from kuji.policies import parse_policy
from kuji.spec import MAX_ARMS, Arm, Spec, is_new_arm
from kuji.validation import Seed, convert_value
lazy from kuji.experiments.db.probabilities import MAX_DISTRIBUTION_SIZE
lazy from kuji.tables.logs import ATTRIBUTE_PREFIX, RESERVED_COLUMNS

Phase = Literal["running", "paused", "finished"]
_EXPERIMENT_NAME = re.compile(r"\w(?:[\w. -]{0,98}\w)?")
_POLARS_SELECTOR = re.compile(r"\*|\^.*\$", re.DOTALL)  # Polars treats these column names as patterns


class Settings(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """The settings at creation. `ExperimentState` has the present policy, guardrails, holdout and arms."""

    spec: Spec = field(name="spec")
    window: int = field(name="window")  # in microseconds
    sticky: bool | int = field(name="sticky")  # an integer is a duration in microseconds
    seed: int | None = field(name="seed")
    metrics: dict[str, Metric] = field(name="metrics", default_factory=dict)
    holdout: Holdout | None = field(name="holdout", default=None)

    @classmethod
    def create(
        cls,
        spec: Spec,
        window: times.Duration,
        sticky: bool | times.Duration,
        seed: Any,
        metrics: MetricsLike = None,
        holdout: HoldoutLike = None,
    ) -> Self:
        """Validate the arguments of `Experiment.create`. Raises `KujiError` for an invalid one."""
        fields = spec.build_problem().fields
        for name in fields:
            _check_field_name(name, ["minimize"] if spec.minimize else [])
            if spec.has_candidates and name.startswith(ATTRIBUTE_PREFIX):
                raise KujiError(f"context field {name!r} is named like a candidate's attribute in the log")
        arm_names = None if spec.has_candidates else [arm.name for arm in spec.arms]
        settings = cls(
            spec=spec,
            sticky=sticky if isinstance(sticky, bool) else times.read_duration(sticky, "sticky"),
            window=times.read_duration(window, "window"),
            seed=convert_value(seed, Seed | None, "seed"),
            metrics=read_metrics(metrics, fields),
            holdout=None if holdout is None else read_holdout(holdout, arm_names),
        )
        ExperimentState.from_settings(settings).check_consistency(settings)
        return settings

    @cached_property
    def fields(self) -> dict[str, FieldKind]:
        """The context fields, in the order of a stored context."""
        return self.spec.build_problem().fields

    @cached_property
    def scalar_attributes(self) -> dict[str, FieldKind]:
        """The candidates' attributes that are not vectors."""
        return {
            name: kind for name, kind in (self.spec.attributes or {}).items() if not isinstance(kind, int)
        }

    @cached_property
    def candidate_reader(self) -> CandidateReader:
        return CandidateReader(self.spec.attributes or {})

    @property
    def is_binary(self) -> bool:
        return self.spec.is_binary

    def is_metric_binary(self, metric: object) -> bool:
        """Return whether a metric, or for None the objective, is binary. Raises `KujiError` if unknown."""
        if metric is None:
            return self.is_binary
        if not isinstance(metric, str) or metric not in self.metrics:
            raise build_unknown_name_error("metric", metric, self.metrics)
        return self.metrics[metric].is_binary


class HistoryRow(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Outcomes from before the experiment. It is stored as an array, so the field order is the format."""

    context: str | None
    arm: int
    count: float
    total: float
    squares: float


class ItemHistoryRow(HistoryRow, frozen=True):
    """With candidates, `arm` numbers the items, and each one's first row has its id and packed attributes."""

    item: tuple[str, bytes] | None = None


class Stop(msgspec.Struct, frozen=True):
    """The evidence on which a guardrail stopped an arm."""

    metric: str = field(name="metric")
    is_binary: bool = field(name="binary")
    bound: float = field(name="bound")
    mean: float = field(name="mean")
    outcome_count: int = field(name="count")
    last_closed_key: int = field(name="closed")

    def format_reason(self) -> str:
        mean, bound = (
            f"{100 * value:.3g}%" if self.is_binary else f"{value:,.6g}" for value in (self.mean, self.bound)
        )
        side = "above" if self.mean > self.bound else "below"
        return (
            f"its {self.metric} {'rate' if self.is_binary else 'mean'} was {mean} over "
            f"{self.outcome_count:,} decisions, {side} the guardrail of {bound}"
        )


class ArmState(Arm, frozen=True, omit_defaults=True):
    is_live: bool = field(name="live")
    is_added_after_start: bool = field(name="late")
    stop: Stop | None = field(name="stop", default=None)
    resumed_key: int = field(name="resumed", default=0)  # guardrails test only the decisions after it

    @classmethod
    def from_arm(cls, arm: Arm, *, is_added_after_start: bool) -> Self:
        return cls(arm.name, arm.attributes, arm.cap, is_live=True, is_added_after_start=is_added_after_start)


class ExperimentState(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """What can change. The log refers to an arm by its index in `arms`, so none is ever removed.

    With candidates, `arms` lists only those that were ever capped, retired, stopped or the holdout's.
    """

    arms: tuple[ArmState, ...] = field(name="arms")
    phase: Phase = field(name="state")
    final_arm_index: int | None = field(name="final")  # None unless the phase is "finished"
    policy: str | None = field(name="policy", default=None)  # None if it has never changed
    metrics: dict[str, Metric] = field(name="metrics", default_factory=dict)
    holdout: Holdout | None = field(name="holdout", default=None)
    has_candidates: bool = field(name="candidates", default=False)
    has_rankings: bool = field(name="rankings", default=False)  # whether the log has any

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        spec = settings.spec
        arms = spec.arms or [Arm(name, {}, cap) for name, cap in spec.candidate_caps.items()]
        return cls(
            arms=tuple(ArmState.from_arm(arm, is_added_after_start=False) for arm in arms),
            phase="running",
            final_arm_index=None,
            metrics=settings.metrics,
            has_candidates=spec.has_candidates,
        ).with_holdout(settings.holdout)

    def get_policy(self, settings: Settings) -> str:
        return self.policy or settings.spec.policy

    def apply_to_settings(self, settings: Settings) -> Settings:
        """Return `settings` with the present policy, guardrails, holdout and initial arms' attributes."""
        arm_pairs = zip(settings.spec.arms, self.arms, strict=False)
        arms = tuple(replace(initial, attributes=current.attributes) for initial, current in arm_pairs)
        spec = replace(settings.spec, arms=arms, policy=self.get_policy(settings))
        return replace(settings, spec=spec, metrics=self.metrics, holdout=self.holdout)

    def has_same_model(self, other: Self, settings: Settings) -> bool:
        """Return whether both states have the same policy, and their arms the same attributes."""
        arm_pairs = () if self.has_candidates else zip(self.arms, other.arms, strict=True)
        return self.get_policy(settings) == other.get_policy(settings) and all(
            arm.attributes == other_arm.attributes for arm, other_arm in arm_pairs
        )

    def check_consistency(self, settings: Settings) -> None:
        """Raise `KujiError` if the holdout or the guardrails conflict with the other settings."""
        holdout = self.holdout if self.holdout and self.holdout.share else None
        if (
            (holdout or self.guardrails)
            and len(self.arms) > MAX_DISTRIBUTION_SIZE
            and not self.has_candidates
        ):
            raise KujiError(
                f"a holdout or a guardrail allows at most {MAX_DISTRIBUTION_SIZE} arms, retired ones "
                f"included, not {len(self.arms):,}"
            )
        if holdout and "holdout" in settings.fields:
            raise KujiError(
                "a holdout adds the column 'holdout' to the log, and a context field has that name"
            )
        if holdout and holdout.arm is not None:
            if not self.arms[self.get_arm_index(holdout.arm)].is_live:
                raise ConflictError(
                    f"the holdout's arm {holdout.arm!r} cannot be retired while its share is above 0"
                )
            if parse_policy(policy := self.get_policy(settings)).learns_from_even_split_only:
                raise KujiError(f"{policy} learns only from an even split, so its holdout cannot have an arm")

    @cached_property
    def guardrails(self) -> dict[str, float]:
        """The bound of each metric that has one."""
        return {name: each.guardrail for name, each in self.metrics.items() if each.guardrail is not None}

    @cached_property
    def stop_reasons(self) -> dict[str, str]:
        """Why each stopped arm was stopped, by its name as text. Retired arms are omitted."""
        return {str(arm.name): arm.stop.format_reason() for arm in self.arms if arm.stop and arm.is_live}

    @property
    def active_holdout(self) -> Holdout | None:
        """The holdout, unless it has ended or the experiment is finished."""
        return self.holdout if self.holdout and self.holdout.share and self.phase != "finished" else None

    @cached_property
    def arm_names(self) -> list[ArmName]:
        return [arm.name for arm in self.arms]

    @property
    def final_arm_name(self) -> ArmName | None:
        return None if self.final_arm_index is None else self.arm_names[self.final_arm_index]

    @cached_property
    def arm_indices(self) -> dict[str, int]:
        """Each arm's index, by its name as text."""
        return {str(name): index for index, name in enumerate(self.arm_names)}

    def get_arm_index(self, name: object) -> int:
        """Match names as text, since a URL or a file gives arm 7 as "7". Raises `KujiError` if none does."""
        if (index := self.arm_indices.get(str(name))) is None:
            raise build_unknown_name_error("arm", name, self.arm_names)
        return index

    def with_added_arm(self, arm: Arm, *, is_added_after_start: bool) -> Self:
        """Return a copy in which `arm` is appended, or is live again if it was retired."""
        if self.has_candidates:
            index = self.arm_indices.get(str(arm.name))
            if arm.attributes or index is None or self.arms[index].is_live:
                raise KujiError(f"this experiment has no declared arms: give {arm.name!r} in candidates")
            arm = replace(arm, name=str(arm.name))
        attributes_by_name = {each.name: each.attributes for each in self.arms}
        if is_new_arm(arm, attributes_by_name, lambda name: self.arms[self.get_arm_index(name)].is_live):
            new_arm = ArmState.from_arm(arm, is_added_after_start=is_added_after_start)
            return replace(self, arms=(*self.arms, new_arm))
        cap_change = {} if arm.cap is None else {"cap": arm.cap}
        return self.with_updated_arm(arm.name, is_live=True, **cap_change)

    def with_updated_arm(self, name: object, **changes: Any) -> Self:
        """Return a copy in which `changes` replace fields of the arm `name`."""
        if self.has_candidates and (text := str(read_arm_name(name))) not in self.arm_indices:
            if len(self.arms) >= MAX_ARMS:
                raise KujiError(f"at most {MAX_ARMS:,} candidates can be capped, retired or stopped")
            new_arm = ArmState.from_arm(Arm(text, {}, None), is_added_after_start=False)
            return replace(self, arms=(*self.arms, replace(new_arm, **changes)))
        index = self.get_arm_index(name)
        updated_arm = replace(self.arms[index], **changes)
        if index == self.final_arm_index and not updated_arm.is_live:
            raise ConflictError(
                f"the experiment is finished on {name!r}: finish on another arm, or resume it"
            )
        return replace(self, arms=(*self.arms[:index], updated_arm, *self.arms[index + 1 :]))

    def with_holdout(self, holdout: Holdout | None) -> Self:
        has_candidate = self.has_candidates and holdout and holdout.arm is not None
        return replace(
            self.with_updated_arm(holdout.arm) if holdout and has_candidate else self, holdout=holdout
        )

    def with_resumed_arm(self, name: object, last_key: int) -> Self:
        """Return a copy in which the arm `name` is not stopped, and is tested only after `last_key`."""
        is_unlisted = self.has_candidates and str(name) not in self.arm_indices
        if is_unlisted or self.arms[self.get_arm_index(name)].stop is None:
            raise ConflictError(f"arm {name!r} is not stopped by a guardrail")
        return self.with_updated_arm(name, stop=None, resumed_key=last_key)

    def without_stops(self, metric_names: Collection[str | None]) -> Self:
        """Return a copy without the stops that these metrics caused, so that they are tested again."""
        arms = (
            replace(arm, stop=None) if arm.stop and arm.stop.metric in metric_names else arm
            for arm in self.arms
        )
        return replace(self, arms=tuple(arms))

    def with_phase(self, phase: Phase, final_arm_name: object = None) -> Self:
        if phase == "finished" and self.has_candidates:
            raise ConflictError("an experiment with candidates has no declared arm to finish on: pause it")
        index = self.get_arm_index(final_arm_name) if phase == "finished" else None
        if index is not None and not self.arms[index].is_live:
            raise ConflictError(f"arm {final_arm_name!r} is retired: add it again first")
        if index is not None and (stop := self.arms[index].stop):
            raise ConflictError(
                f"arm {final_arm_name!r} is stopped, as {stop.format_reason()}: resume it first"
            )
        return replace(self, phase=phase, final_arm_index=index)


def read_name(name: object) -> str:
    """Validate an experiment's name."""
    if not isinstance(name, str) or not _EXPERIMENT_NAME.fullmatch(name):
        raise KujiError(
            f"name must be up to 100 letters or digits, with - _ . or spaces inside, not {reprlib.repr(name)}"
        )
    return name


def _check_field_name(name: str, optional_columns: Collection[str]) -> None:
    if name in RESERVED_COLUMNS or name in optional_columns:
        raise KujiError(f"context field {name!r} is also a column of the log: give it another name")
    if _POLARS_SELECTOR.fullmatch(name):
        raise KujiError(f"context field {name!r} cannot name a column of the log: give it another name")
