"""Raw pointers for Numba code: no bounds, no reference counts, and 16-bit float elements."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

Pointer = Any  # at run time a `types.CPointer`: supports p[i] and p + i
Lowering = tuple[Any, Callable[..., Any]] | None  # what an intrinsic returns: signature and emitter

INT32 = ir.IntType(32)

# For functions that only compiled code calls.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
subroutine = njit(**_OPTIONS)
inlined = njit(**_OPTIONS, forceinline=True)


class Half(types.Type):
    """A 16-bit float in memory; `simd.load` widens it."""


@register_model(Half)
class _HalfModel(models.PrimitiveModel):
    def __init__(self, manager: Any, half: Half) -> None:
        super().__init__(manager, half, ir.IntType(16))


FLOAT16 = Half("stored_float16")
BFLOAT16 = Half("stored_bfloat16")


def call_external(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def _advance(_: Any, pointer: Any, elements: Any) -> Lowering:
    return pointer(pointer, types.intp), lambda _c, builder, _s, values: builder.gep(values[0], [values[1]])


@overload(operator.add, strict=False)
def _add_to_pointer(pointer: Any, elements: Any) -> Callable[..., Pointer] | None:
    if isinstance(pointer, types.CPointer) and isinstance(elements, types.Integer):
        return lambda pointer, elements: _advance(pointer, elements)
    return None


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, count: Any) -> Lowering:
    """Uninitialised float32 scratch that lasts as long as the calling function."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, _values: Any) -> ir.Value:
        scratch = cgutils.alloca_once(builder, ir.FloatType(), size=count.literal_value)
        scratch.align = 64
        return scratch

    return types.CPointer(types.float32)(count), emit


@intrinsic
def is_int8(_: Any, pointer: Any) -> Lowering:
    """Known at compile time, so a branch on it costs nothing."""
    return types.boolean(pointer), lambda context, *_: context.get_constant(types.boolean, pointer.dtype == types.int8)


@intrinsic
def as_floats(_: Any, pointer: Any) -> Lowering:
    signature = types.CPointer(types.float32)(pointer)
    return signature, lambda _c, builder, _s, values: builder.bitcast(values[0], ir.FloatType().as_pointer())


@intrinsic
def at_address(_: Any, like: Any, address: Any) -> Lowering:
    """A pointer of the same type as `like`."""
    return like(like, types.int64), lambda _c, builder, _s, values: builder.inttoptr(values[1], values[0].type)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Lowering:
    """Start moving a cache line into L2. Any address is harmless."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        address = builder.bitcast(values[0], cgutils.voidptr_t)
        for_reading, into_l2, as_data = INT32(0), INT32(2), INT32(1)
        call_external(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_l2, as_data)

    return types.void(pointer), emit
