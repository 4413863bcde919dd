"""The CPU's elementwise kernels, on inputs and outputs of any strides."""

import numpy as np
import pytest

from minphi.backends.cpu import CpuBackend
from minphi.core.dtypes import DTYPES
from minphi.core.kernel import Signature
from minphi.core.meta import TensorMeta
from minphi.kernels import formulas
from minphi.kernels.cpu.map.schedule import plan_tiles
from tests.support import assert_same

VIEWS = {
    "dense": lambda make, rows, columns: make((rows, columns)),
    "transposed": lambda make, rows, columns: make((columns, rows)).T,
    "transposed with gaps": lambda make, rows, columns: make((columns, rows + 5))[::-1, 3:-2].T,
    "reversed": lambda make, rows, columns: make((rows, columns))[::-1, ::-1],
    "reversed and transposed": lambda make, rows, columns: make((columns, rows))[:, ::-1].T,
    "gapped": lambda make, rows, columns: make((rows, 2 * columns + 1))[:, 1::2],
    "padded": lambda make, rows, columns: make((rows, columns + 3))[::-1, :columns],
}


def values(shape, dtype="float32"):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(DTYPES[dtype])


def signature(inputs, outputs):
    def meta(array):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return TensorMeta(array.shape, strides, array.dtype, "cpu")

    metas = {name: meta(array) for name, array in inputs.items()}
    return Signature(CpuBackend(), outputs[0].dtype, metas, {}, tuple(map(meta, outputs)))


def loops(kernel, *outputs, **inputs):
    call = signature(inputs, outputs)
    return kernel.loops(kernel.form(call), call, "CPU")


def run(kernel, *outputs, **inputs):
    launch = kernel.plan(signature(inputs, outputs))
    launch.run(*[array.ctypes.data for array in (*inputs.values(), *outputs)])


@pytest.mark.parametrize("out_view", VIEWS)
@pytest.mark.parametrize("x_view", VIEWS)
def test_any_input_into_any_output(x_view, out_view):
    for shape in [(5, 3), (40, 3), (37, 45), (130, 9), (523, 601)]:
        x, y = VIEWS[x_view](values, *shape), values(shape)[::-1].copy()
        out, expected = (VIEWS[out_view](values, *shape) for _ in range(2))
        expected[...] = x - y
        run(formulas.subtract, out, x=x, y=y)
        # The gaps are compared too.
        assert_same(*(one if one.base is None else one.base for one in (out, expected)))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_tiles_with_every_kind_of_remainder(dtype):
    for rows in (8, 9, 127, 128, 135, 136, 263):
        for columns in (8, 9, 63, 64, 71, 72, 80, 199):
            x, out = values((columns, rows), dtype).T, np.zeros((rows, columns), DTYPES[dtype])
            assert plan_tiles(*loops(formulas.cast, out, x=x))
            run(formulas.cast, out, x=x)
            assert_same(out, x)


def test_tiles_of_mixed_dtypes_with_outer_axes_and_two_outputs():
    x, y = values((2, 140, 3, 150), "float16").transpose(0, 3, 2, 1), values((2, 150, 3, 140))
    out_grad = np.broadcast_to(values((140, 1, 150), "float64").T, y.shape)
    x_grad, y_grad = np.zeros_like(y), np.zeros_like(y)
    run(formulas.multiply_grad, x_grad, y_grad, x=x, y=y, out_grad=out_grad)
    assert_same(x_grad, (out_grad * y).astype("float32"))
    assert_same(y_grad, (out_grad * x).astype("float32"))


@pytest.mark.parametrize("shape", [(300, 200), (300, 1), (200,)])
def test_tiles_in_place_and_with_a_broadcast_input(shape):
    x, y, weight = values((300, 200)), values((200, 300)).T, values(shape) % 2
    expected = np.where(weight, y, x)
    run(formulas.lerp, x, x=x, y=y, weight=weight)
    assert_same(x, expected)


def test_operands_in_one_permuted_order_are_one_flat_loop():
    x = values((4, 5, 6)).transpose(2, 0, 1)
    (loop,) = loops(formulas.add, np.empty_like(x), x=x, y=x)
    assert loop.swept == ((120, (1, 1, 1)),)
