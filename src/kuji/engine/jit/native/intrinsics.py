"""Code generation for the functions of `jit.intrinsics` and `jit.math`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable, typeof_impl

from kuji.engine.jit.intrinsics import (
    LANE_COUNT,
    call_function_pointer,
    copy_state,
    dot_singles,
    multiply_and_xor_halves,
    prefetch,
)
from kuji.engine.jit.math import TotalFunction
from kuji.engine.jit.native.state_type import (
    SCALAR_TYPES,
    WORD,
    StateType,
    emit_array_layout,
    emit_field_read,
    emit_field_write,
)
from kuji.engine.state import State

_SINGLES, _FLOATS = types.float32[::1], types.float64[::1]


@typeof_impl.register(TotalFunction)  # type: ignore[untyped-decorator]
def _get_function_type(total_function: TotalFunction, context: Any) -> Any:
    return cpu_target.typing_context.resolve_value_type(total_function.function)


def _emit_state_copy(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    state_type, (target, source) = signature.args[0], arguments
    for name, field in state_type.cls.fields.items():
        if field.kind in SCALAR_TYPES:
            value = emit_field_read(context, builder, state_type, source, name)
            setter = types.void(state_type, SCALAR_TYPES[field.kind])
            emit_field_write(context, builder, setter, (target, value), name)
        elif field.kind is State:
            nested = [emit_field_read(context, builder, state_type, state, name) for state in arguments]
            _emit_state_copy(context, builder, types.void(state_type.nested_types[name]), nested)
        elif not field.kind.is_scratch:
            origin, shape, strides = emit_array_layout(builder, source, field, WORD)
            destination = emit_array_layout(builder, target, field, WORD)[0]
            cgutils.raw_memcpy(builder, destination, origin, shape[0], strides[0])


def _emit_multiply_and_xor(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
    return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), WORD)


def _emit_indirect_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    function_type = ir.FunctionType(WORD, [WORD, ir.DoubleType()])
    return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])


def _emit_dot_singles(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    arrays = [context.make_array(_SINGLES)(context, builder, argument) for argument in arguments]
    length = builder.extract_value(arrays[0].shape, 0)
    end = builder.and_(length, WORD(-LANE_COUNT))

    def emit_sum(initial: Any, start: Any, stop: Any, step: int) -> Any:
        total = cgutils.alloca_once_value(builder, initial)
        with cgutils.for_range_slice(builder, start, stop, WORD(step)) as (index, _):
            pointers = (builder.bitcast(builder.gep(each.data, [index]), total.type) for each in arrays)
            product = builder.fmul(*(builder.load(pointer, align=4) for pointer in pointers))
            builder.store(builder.fadd(builder.load(total), product), total)
        return builder.load(total)

    lanes = emit_sum(ir.VectorType(ir.FloatType(), LANE_COUNT)(None), WORD(0), end, LANE_COUNT)
    while half := lanes.type.count // 2:
        masks = (ir.VectorType(ir.IntType(32), half)(list(range(start, start + half))) for start in (0, half))
        lanes = builder.fadd(*(builder.shuffle_vector(lanes, lanes, mask) for mask in masks))
    return emit_sum(builder.extract_element(lanes, WORD(0)), end, length, 1)


def _emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    pointer = builder.gep(context.make_array(_FLOATS)(context, builder, arguments[0]).data, arguments[1:])
    flags = list(map(ir.IntType(32), (0, 3, 1)))  # a read, into every level, of data
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *(flag.type for flag in flags)])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [pointer, *flags])


def _register_intrinsic(function: Any, typer: Callable[..., Any], emit: Any, *argument_types: Any) -> None:
    type_callable(function)(lambda context: typer)
    lower_builtin(function, *argument_types)(emit)


_register_intrinsic(copy_state, lambda target, source: types.void, _emit_state_copy, StateType, StateType)
_register_intrinsic(
    prefetch, lambda values, index: types.void(_FLOATS, types.int64), _emit_prefetch, _FLOATS, types.int64
)
_register_intrinsic(
    dot_singles, lambda left, right: types.float32(_SINGLES, _SINGLES), _emit_dot_singles, _SINGLES, _SINGLES
)
_register_intrinsic(
    multiply_and_xor_halves,
    lambda left, right: types.int64(types.uint64, types.uint64),
    _emit_multiply_and_xor,
    *[types.uint64] * 2,
)
_register_intrinsic(
    call_function_pointer,
    lambda address, int_argument, float_argument: types.int64(types.int64, types.int64, types.float64),
    _emit_indirect_call,
    *[types.int64, types.int64, types.float64],
)
