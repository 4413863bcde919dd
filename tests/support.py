import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import minphi as mp
from minphi.core.backend import Memory
from minphi.core.dtypes import DTYPES
from minphi.dispatch.host_arrays import host_meta

ROOT = Path(__file__).parents[1]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NUMBERS = [*FLOATS, "int32", "int64"]
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


def random(shape, dtype, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape)
    return np.asarray(values if dtype in FLOATS else values * 100).astype(DTYPES[dtype])


def view_on(tensor, base, view):
    """The view of `tensor`, a device copy of `base`, that `view` is of `base`."""
    if tensor.device == "cpu":
        return mp.to_tensor(view)
    pointer = tensor._buffer.pointer + view.ctypes.data - base.ctypes.data
    meta = host_meta(view, "tests")._replace(device=tensor.device)
    return mp.Tensor(meta, Memory(pointer, tensor))


def place(array, device):
    """`array` on a device, with the same strides and the same offset into its base."""
    if not isinstance(array, np.ndarray) or device == "cpu":
        return array
    base = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    if not array.size:
        return mp.to_tensor(array, device)
    return view_on(mp.to_tensor(base.ravel("K"), device), base, array)


def run(op, device, *args, **kwargs):
    """The op's results, as a list of NumPy arrays."""
    results = getattr(mp, op)(*(place(arg, device) for arg in args), **kwargs)
    results = results if isinstance(results, tuple) else (results,)
    assert all(getattr(r, "device", "cpu") == device for r in results if r is not None)
    return [None if result is None else np.asarray(result) for result in results]


def spaced(array):
    """Equal values, with gaps, in reversed axis order, running backwards."""
    if not array.ndim:
        return np.stack([array, array])[1, ...]
    base = np.zeros([2 * n + 1 for n in reversed(array.shape)], array.dtype)
    view = base.T[(slice(-2, None, -2),) * array.ndim]
    view[...] = array
    return view


def shifted(array, by=1):
    """Equal values, contiguous, `by` elements past an aligned address."""
    view = np.zeros(array.size + by, array.dtype)[by:].reshape(array.shape)
    view[...] = array
    return view


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def assert_same(got, want):
    """Equal shape, dtype and values, with NaN equal to NaN."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if got.dtype.name in FLOATS:
        got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_array_equal(got, want)


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


AXPY = """
- op : axpy
  args : (Tensor x, Tensor y, float alpha = 1.0)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta, param : [x, y]}
  kernel : {func : axpy, data_type : x}
"""
