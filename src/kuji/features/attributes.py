"""Encodes arms' attributes as the levels and values of a design."""

import reprlib
import statistics
from collections.abc import Mapping
from typing import Self, TypeGuard

import msgspec

from kuji.engine.models.scaling import MAX_STANDARD_SCORE
from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.terms import ARM
from kuji.validation import to_builtin

ArmName = str | int
Attributes = dict[str, str | int | float | bool | list[float] | None]


def read_arm_name(name: object, subject: str = "an arm's name") -> ArmName:
    """Return a name as text or an integer. Raises `KujiError`, naming `subject`, for anything else."""
    name = to_builtin(name)
    if isinstance(name, bool) or not isinstance(name, str | int) or name == "":
        raise KujiError(f"{subject} must be text or a whole number, not {reprlib.repr(name)}")
    if isinstance(name, str) and name.encode(errors="replace").decode() != name:
        raise KujiError(f"{subject} must be valid Unicode, but {name!r} has a lone surrogate")
    if isinstance(name, int) and abs(name) >= 2**63:
        raise KujiError(f"the arm {name} is too large a number: give it as text")
    return name


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


class AttributeScales(msgspec.Struct):
    """For each attribute: a number's mean and scale over the initial arms, or None for a category."""

    scales: dict[str, tuple[float, float] | None]

    @classmethod
    def from_arms(cls, arms: Mapping[ArmName, Attributes]) -> Self:
        scales: dict[str, tuple[float, float] | None] = {}
        for name in dict.fromkeys(name for attributes in arms.values() for name in attributes):
            values = [value for attributes in arms.values() if (value := attributes.get(name)) is not None]
            scales[name] = None
            if values and _is_number(values[0]):
                numbers = [float(value) for value in values if _is_number(value)]
                scales[name] = statistics.fmean(numbers), statistics.pstdev(numbers) or abs(numbers[0]) or 1.0
        return cls(scales)

    def check_arms(self, arms: Mapping[ArmName, Attributes]) -> None:
        """Raise `KujiError` if an arm has an unknown attribute, or a value of the other kind."""
        for arm, attributes in arms.items():
            for name, value in attributes.items():
                if name not in self.scales:
                    raise build_unknown_name_error(f"attribute of arm {arm!r},", name, self.scales)
                if value is not None and _is_number(value) != bool(self.scales[name]):
                    kind = "a number" if self.scales[name] else "a category"
                    raise KujiError(
                        f"{name} of arm {arm!r} is {value!r}, but for the other arms it is {kind}"
                    )

    def encode_factor(
        self, names: tuple[str, ...], arm: ArmName, attributes: Attributes
    ) -> tuple[str, float]:
        """Return the level's key and the value of a product of attributes. A missing number is the mean."""
        level, product = [], 1.0
        for name in names:
            value = attributes.get(name, arm if name == ARM and not self.scales.get(name) else None)
            if scale := self.scales.get(name):
                standard_score = (value - scale[0]) / scale[1] if _is_number(value) else 0.0
                product *= min(max(standard_score, -MAX_STANDARD_SCORE), MAX_STANDARD_SCORE)
            else:
                level.append(value)
        return msgspec.json.encode(level).decode(), product
