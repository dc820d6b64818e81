"""The Numba type of a `State`, and the code generation for its fields and methods."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import templates
from numba.extending import (
    NativeValue,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)

from kuji.engine.jit.entry_points import StateSignature
from kuji.engine.jit.native.compiler import create_method_dispatcher, set_alias_scope
from kuji.engine.state import ArrayType, Field, State

SCALAR_TYPES: dict[object, Any] = {int: types.int64, float: types.float64, bool: types.boolean}
WORD = ir.IntType(64)


class StateType(types.Type):  # type: ignore[misc]
    def __init__(self, signature: StateSignature) -> None:
        self.cls = cls = signature.cls
        self.nested_types = {name: StateType(nested) for name, nested in signature.nested}
        super().__init__(
            f"{cls.__module__}.{cls.__qualname__}[{','.join(map(str, self.nested_types.values()))}]"
        )

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return self.cls.__name__ + hashlib.sha256(self.name.encode()).hexdigest()[:8], ()

    def get_field_type(self, name: str) -> Any:
        kind = self.cls.fields[name].kind
        if isinstance(kind, ArrayType):
            return types.Array(numba.from_dtype(kind.dtype), len(kind.dimensions), "C")
        return self.nested_types[name] if kind is State else SCALAR_TYPES[kind]


register_model(StateType)(models.OpaqueModel)


@unbox(StateType)  # type: ignore[untyped-decorator]
def _unbox_address(state_type: StateType, address: Any, context: Any) -> Any:
    return NativeValue(context.pyapi.long_as_voidptr(address))


@templates.infer_getattr
class _StateAttributes(templates.AttributeTemplate):  # type: ignore[misc]
    key = StateType

    def generic_resolve(self, state_type: StateType, name: str) -> Any:
        if name in state_type.cls.fields:
            return state_type.get_field_type(name)
        method = getattr(state_type.cls, name, None)
        return types.BoundFunction(_create_method_template(method), state_type) if method else None


@functools.cache
def _create_method_template(method: Callable[..., Any]) -> type:
    dispatcher = create_method_dispatcher(method)
    function = types.Dispatcher(dispatcher)

    class MethodTemplate(templates.AbstractTemplate):  # type: ignore[misc]
        key = (StateType, method)
        keep_alive = dispatcher

        def generic(self, arguments: Any, keywords: Any) -> Any:
            # One compilation serves literals and every integer width.
            widened = [
                types.int64 if isinstance(each, types.Integer) else types.unliteral(each)
                for each in arguments
            ]
            return function.get_call_type(self.context, (self.this, *widened), keywords).as_method()

    @lower_builtin(MethodTemplate.key, StateType, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        implementation = context.get_function(function, signature)
        context.add_linking_libs(implementation.libs)
        return implementation(builder, arguments)

    return MethodTemplate


def _emit_word_pointer(builder: Any, state: Any, offset: int, value_type: Any = WORD) -> Any:
    pointer = builder.gep(builder.bitcast(state, WORD.as_pointer()), [WORD(offset)])
    return builder.bitcast(pointer, value_type.as_pointer())


def _emit_invariant_load(builder: Any, state: Any, offset: int, value_type: Any = WORD) -> Any:
    """Load an address or a length. Only Python changes those, so the load may be hoisted out of any loop."""
    value = builder.load(_emit_word_pointer(builder, state, offset, value_type))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _get_storage_type(field: Field) -> Any:
    return types.float64 if field.kind is float else types.int64


def emit_array_layout(builder: Any, state: Any, field: Field, item: Any) -> tuple[Any, list[Any], list[Any]]:
    """Return an array field's data pointer, shape and strides."""
    assert isinstance(field.kind, ArrayType)
    axes = range(len(field.kind.dimensions))
    shape = [_emit_invariant_load(builder, state, field.offset + 1 + axis) for axis in axes]
    strides = [WORD(np.dtype(field.kind.dtype).itemsize)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    return _emit_invariant_load(builder, state, field.offset, item.as_pointer()), shape, strides


def emit_field_read(context: Any, builder: Any, state_type: StateType, state: Any, name: str) -> Any:
    field, field_type = state_type.cls.fields[name], state_type.get_field_type(name)
    if field.kind is State:
        return _emit_invariant_load(builder, state, field.offset, cgutils.voidptr_t)
    if not isinstance(field.kind, ArrayType):
        storage_type = _get_storage_type(field)
        pointer = _emit_word_pointer(builder, state, field.offset, context.get_value_type(storage_type))
        value = set_alias_scope(builder.load(pointer), f".{name}")
        return context.cast(builder, value, storage_type, field_type)
    data, shape, strides = emit_array_layout(builder, state, field, context.get_data_type(field_type.dtype))
    model = context.data_model_manager[field_type]
    members = {"data": data, "itemsize": strides[-1], "nitems": functools.reduce(builder.mul, shape)}
    members |= {"shape": cgutils.pack_array(builder, shape), "strides": cgutils.pack_array(builder, strides)}
    result = model.get_value_type()(None)
    for member, value in members.items():
        result = model.set(builder, result, value, member)
    return result


def emit_field_write(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    field = signature.args[0].cls.fields[name]
    assert field.kind in SCALAR_TYPES, f"compiled code can assign only scalar fields, not {name}"
    value = context.cast(builder, arguments[1], signature.args[1], _get_storage_type(field))
    pointer = _emit_word_pointer(builder, arguments[0], field.offset, value.type)
    set_alias_scope(builder.store(value, pointer), f".{name}")


lower_getattr_generic(StateType)(emit_field_read)
lower_setattr_generic(StateType)(emit_field_write)
