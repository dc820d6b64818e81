"""`State`: a record of numbers, arrays and other states, shared by Python and compiled code.

Compiled code receives a state as one pointer, so a call costs the same however much the state holds.
Arrays name their dimensions, so resizing, copying and saving are implemented once, here.
"""

import annotationlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from kuji.arrays import Floats, Ints

type Statistics = Mapping[str, NDArray[Any]]
"""The arrays of a saved bandit, by stored name. A scalar is an array of length 1."""


@dataclass(frozen=True)
class ArrayType:
    dtype: type[np.generic]
    dimensions: tuple[str | int, ...]
    is_scratch: bool


@dataclass(frozen=True)
class Field:
    kind: type | ArrayType | None = None  # int, float, bool, State or an array; None until it is annotated
    default: float = 0  # a scalar's initial value, or an array's fill value
    stored_as: str | None = None
    offset: int = 0  # in words: a scalar or a state takes one, an array one for its address and one per axis


def array(
    *dimensions: str | int,
    dtype: type[np.generic] = np.float64,
    fill: float = 0,
    scratch: bool = False,
    stored_as: str | None = None,
) -> Any:
    """Declare an array field.

    Args:
        dimensions: For each axis, a fixed length, or a name whose length `State.resize` sets.
        dtype: The element type.
        fill: The value of new elements.
        scratch: Whether the contents are meaningless between calls, so that `copy_state` can skip them.
        stored_as: The array's name in a saved bandit. Without one, it is not saved.
    """
    return Field(ArrayType(dtype, dimensions, scratch), fill, stored_as)


def stored_as(name: str, default: float = 0) -> Any:
    """Declare a scalar field's name in a saved bandit, or a prefix for the names in a nested state."""
    return Field(None, default, name)


def read_statistic(statistics: Statistics, name: str, dtype: Any, shape: tuple[int | None, ...]) -> Any:
    """Return a stored array, checked against `dtype` and `shape`, in which None matches any length.

    Raises:
        KeyError: `name` is missing.
        ValueError: The array has another type or shape.
    """
    values = statistics[name]
    lengths = zip(shape, values.shape, strict=True)
    if any(expected not in (None, actual) for expected, actual in lengths) or values.dtype != dtype:
        raise ValueError(f"{name} has shape {values.shape} and type {values.dtype}, expected {shape}")
    return values


def _create_scalar_getter(kind: object, offset: int) -> property:
    """A float is NumPy's, so that a division by zero gives what it does in machine code."""
    if kind is float:
        return property(lambda state: state._reals[offset])
    if kind is bool:
        return property(lambda state: state._words.item(offset) != 0)
    return property(lambda state: state._words.item(offset))


@dataclass_transform(kw_only_default=True)
class State:
    """Subclasses declare fields as dataclasses do. `jit.bind` compiles their methods."""

    fields: ClassVar[dict[str, Field]] = {}
    word_count: ClassVar[int] = 0
    nested_names: ClassVar[list[str]] = []
    _axes: ClassVar[dict[Any, list[tuple[str, int]]]] = {}  # the arrays and axes that have each dimension
    if TYPE_CHECKING:
        address: int
        _words: Ints
        _reals: Floats

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.fields = dict(cls.fields)
        for name, annotation in annotationlib.get_annotations(cls).items():
            declared = vars(cls).get(name, 0)
            if name in vars(cls):
                delattr(cls, name)
            field = declared if isinstance(declared, Field) else Field(default=declared)
            kind = field.kind or (annotation if annotation in (int, float, bool) else State)
            cls.fields[name] = replace(field, kind=kind, offset=cls.word_count)
            if kind in (int, float, bool):
                setattr(cls, name, _create_scalar_getter(kind, cls.word_count))
            cls.word_count += 1 + (len(kind.dimensions) if isinstance(kind, ArrayType) else 0)
        cls.nested_names, cls._axes = [name for name, field in cls.fields.items() if field.kind is State], {}
        for name, field in cls.fields.items():
            for axis, dimension in enumerate(getattr(field.kind, "dimensions", ())):
                cls._axes.setdefault(dimension, []).append((name, axis))

    def __init__(self, **values: Any) -> None:
        words = np.zeros(self.word_count + 1, np.int64)
        vars(self).update(_words=words, _reals=words.view(np.float64), address=words.ctypes.data)
        for name, field in self.fields.items():
            if name in values or field.kind is State:
                setattr(self, name, values.pop(name))
            elif isinstance(field.kind, ArrayType):
                shape = [0 if isinstance(size, str) else size for size in field.kind.dimensions]
                setattr(self, name, _allocate_array(shape, field))
            else:
                setattr(self, name, field.default)
        if values:
            raise TypeError(f"{type(self).__name__} has no field {next(iter(values))!r}")

    if not TYPE_CHECKING:  # hidden, so that mypy still reports misspelt fields

        def __setattr__(self, name, value):
            field = self.fields[name]
            if isinstance(field.kind, ArrayType):
                value = vars(self)[name] = np.ascontiguousarray(value, field.kind.dtype)
                end = field.offset + 1 + len(field.kind.dimensions)
                self._words[field.offset : end] = (value.ctypes.data, *value.shape)
            elif field.kind is State:
                vars(self)[name] = value
                self._words[field.offset] = value.address
            else:
                (self._reals if field.kind is float else self._words)[field.offset] = value

    def estimate_operation_count(self, *arguments: float) -> float:
        """Return a rough bound on the work of calling an entry point with `arguments`, or infinity."""
        return math.inf

    def get_view(self, name: str) -> NDArray[Any]:
        """Return a writable view of an array field, or of a scalar field as an array of length 1."""
        field = self.fields[name]
        if isinstance(field.kind, ArrayType):
            return np.asarray(vars(self)[name])
        return (self._reals if field.kind is float else self._words)[field.offset : field.offset + 1]

    def resize(self, **sizes: int) -> Self:
        """Set the named dimensions, here and in all nested states. Elements that still fit are preserved."""
        values = vars(self)
        for name in self.nested_names:
            values[name].resize(**sizes)
        for dimension in sizes.keys() & self._axes.keys():
            for name, axis in self._axes[dimension]:
                if values[name].shape[axis] != sizes[dimension]:
                    self._resize_array(name, sizes)
        return self

    def clone(self) -> Self:
        """Return a deep copy."""
        values = {name: getattr(self, name) for name in self.fields}
        for name, value in values.items():
            if isinstance(value, State | np.ndarray):
                values[name] = value.clone() if isinstance(value, State) else value.copy()
        return type(self)(**values)

    def export_statistics(self, prefix: str = "") -> dict[str, NDArray[Any]]:
        """Return the fields that declare a stored name, here and in nested states, as views.

        A state with a variable number of rows extends this method and `import_statistics`.
        """
        statistics: dict[str, NDArray[Any]] = {}
        for name, field in self.fields.items():
            if field.kind is State:
                statistics |= getattr(self, name).export_statistics(prefix + (field.stored_as or ""))
            elif field.stored_as:
                statistics[prefix + field.stored_as] = self.get_view(name)
        return statistics

    def import_statistics(self, statistics: Statistics, prefix: str = "") -> None:
        """Copy the result of `export_statistics` into a state that has the same dimensions.

        Raises:
            KeyError: A stored name is missing.
            ValueError: An array has another type or shape, or an invalid value.
        """
        for name, field in self.fields.items():
            if field.kind is State:
                getattr(self, name).import_statistics(statistics, prefix + (field.stored_as or ""))
            elif field.stored_as:
                target = self.get_view(name)
                values = read_statistic(statistics, prefix + field.stored_as, target.dtype, target.shape)
                if not np.isclose(values[~np.isfinite(values)], field.default, equal_nan=True).all():
                    raise ValueError(f"{field.stored_as} is not finite")
                target[...] = values

    def _resize_array(self, name: str, sizes: Mapping[Any, int]) -> None:
        field, old = self.fields[name], vars(self)[name]
        assert isinstance(field.kind, ArrayType)
        shape = tuple(map(sizes.get, field.kind.dimensions, old.shape, strict=True))
        new = _allocate_array(shape, field)
        if old.size:
            overlap = tuple(map(slice, map(min, shape, old.shape, strict=True)))
            new[overlap] = old[overlap]
        setattr(self, name, new)


def _allocate_array(shape: Sequence[int], field: Field) -> NDArray[Any]:
    assert isinstance(field.kind, ArrayType)
    values = np.zeros(shape, field.kind.dtype)  # it maps its pages on first use, unlike `full`
    if field.default:
        values.fill(field.default)
    return values
