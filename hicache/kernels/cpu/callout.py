"""Calls Python from the middle of a recorded step."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from hicache.kernels.cpu.pointers import Lowering
from hicache.kernels.cpu.program import Grid
from hicache.kernels.cpu.recorder import Recorder, Rows

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)


def record_callback(recorder: Recorder, x: Rows, visit: Callable[[np.ndarray], None]) -> object:
    """In each step one thread calls `visit` on the rows, while the others wait. It must not raise.

    The caller keeps the result for as long as steps run.
    """
    rows, repeat = x.memory.numpy()[:, : x.width], x.repeat
    callback = _Callback(lambda extent: visit(rows[: extent * repeat]))
    recorder._record(call_out, Grid(x.axis, most=1), ctypes.cast(callback, ctypes.c_void_p).value or 0)
    return callback


def call_out(_first: int, _end: int, extent: int, address: int) -> None:
    _call(address, extent)


@intrinsic
def _call(_: Any, address: Any, argument: Any) -> Lowering:
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [values[1].type])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(types.int64, types.int64), emit
