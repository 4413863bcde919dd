"""Reading and writing float16 and bfloat16 tensors in `numba.njit` and `numba.cuda.jit` kernels.

One kernel serves all four float dtypes: pass it `view(tensor)`, and use `load` and `store` in it.
Importing this module imports Numba.
"""

import operator
from typing import Any

import numpy as np
from numba import config, types
from numba.extending import intrinsic

from minphi.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from minphi.kernels.compile.aliases import Builder, Context, NumbaType, Typed, Value
from minphi.kernels.compile.scalar_code import Converter

__all__ = ["load", "store", "view"]

# Numba has no half types, so the sign of a 16-bit integer type says which one its bits are.
_BITS = {FLOAT16: np.dtype(np.uint16), BFLOAT16: np.dtype(np.int16)}
_VIEWED = {bits: half for half, bits in _BITS.items()}
_HALVES = {types.uint16: FLOAT16, types.int16: BFLOAT16}


def view(tensor: Any) -> Any:
    """A half tensor as integers that Numba accepts. Any other tensor, or None, as it is."""
    is_half = tensor is not None and tensor.dtype in _BITS
    return tensor.view(_BITS[tensor.dtype]) if is_half else tensor


def _load(_: Context, array: NumbaType, index: NumbaType) -> Typed:
    """`array[index]` of a `view`; float32 for a half type."""
    half = _HALVES.get(array.dtype)
    get = array.dtype(array, types.unliteral(index))

    def emit(context: Context, builder: Builder, signature: NumbaType, args: list[Value]) -> Value:
        value = context.get_function(operator.getitem, get)(builder, args)
        return _converter(builder).convert(value, half, FLOAT32) if half else value

    return (types.float32 if half else array.dtype)(*get.args), emit


def _store(_: Context, array: NumbaType, index: NumbaType, value: NumbaType) -> Typed:
    """`array[index] = value` in a `view`, rounding once."""
    half = _HALVES.get(array.dtype)
    put = types.none(array, types.unliteral(index), array.dtype)
    wide = FLOAT32 if value == types.float32 else FLOAT64

    def emit(context: Context, builder: Builder, signature: NumbaType, args: list[Value]) -> Value:
        stored = _converter(builder).convert(args[2], wide, half) if half else args[2]
        context.get_function(operator.setitem, put)(builder, [*args[:2], stored])
        return context.get_dummy_value()

    return types.none(*put.args[:2], getattr(types, wide.name) if half else array.dtype), emit


def _converter(builder: Builder) -> Converter:
    if "nvptx" in builder.module.triple:
        from minphi.kernels.cuda.instructions_code import GpuConverter

        return GpuConverter(builder)
    from minphi.kernels.cpu.convert_code import CpuConverter

    return CpuConverter(builder)


def _load_in_python(array: Any, index: Any) -> Any:
    half = _VIEWED.get(array.dtype)
    return np.float32(array.view(half)[index]) if half else array[index]


def _store_in_python(array: Any, index: Any, value: Any) -> None:
    array.view(_VIEWED.get(array.dtype, array.dtype))[index] = value


load, store = intrinsic(_load), intrinsic(_store)
if config.DISABLE_JIT:  # Python then calls them, while `cuda.jit` still needs intrinsics
    for _function, _body in ((load, _load_in_python), (store, _store_in_python)):
        _members = {"__call__": staticmethod(_body)}
        _function.__class__ = type("Intrinsic", (type(_function),), _members)
