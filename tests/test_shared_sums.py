"""Several gradients summed in one pass. The values are small integers, so every sum is exact."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minphi as mp
from minphi.core.dtypes import DTYPES
from minphi.core.meta import dense_meta
from minphi.kernels.functions import UserFormulaKernel
from minphi.testing.reference import sum_to
from tests.support import assert_same, place, random, shifted, spaced
from tests.test_planners import planned

# The shapes of x, s and b, and how often the big operands are read.
PATTERNS = {
    "columns": ([(6, 700, 136), (6, 1, 136), (6, 1, 136)], 1),
    "odd columns": ([(3, 301, 1027), (3, 1, 1027), (3, 1, 1027)], 1),
    "odd columns, joined": ([(2, 1024, 2051), (2, 1, 2051), (2, 1, 2051)], 1),
    "odd columns, joined with rows left": ([(2047, 2051), (2051,), (2051,)], 1),
    "few odd columns, joined": ([(1400003, 3), (3,), (3,)], 1),
    "few columns": ([(30000, 3), (3,), (3,)], 1),
    "rows": ([(37, 5000), (37, 1), (37, 1)], 1),
    "odd rows": ([(11, 6, 1023), (6, 1), (6, 1)], 1),
    "short rows": ([(3001, 12), (3001, 1), (3001, 1)], 1),
    "scalars": ([(300007,), (), (1,)], 1),
    "one within the other": ([(6, 700, 136), (6, 1, 136), (136,)], 1),
    "neither within the other": ([(6, 5, 400, 16), (6, 1, 1, 16), (5, 1, 1)], 1),
    "columns and a scalar": ([(900, 100), (100,), ()], 1),
    "columns and rows": ([(300, 2560), (2560,), (300, 1)], 1),
    "odd columns and rows": ([(301, 1155), (1155,), (301, 1)], 1),
    "columns and whole rows": ([(1001, 70), (70,), (1001, 1)], 1),
    "padded columns and rows": ([(3001, 3, 132), (3, 132), (3001, 3, 1)], 1),
    "no full output": ([(9, 1, 1, 128), (1, 12, 40, 1), (12, 1, 1)], 1),
    "rows too short to share": ([(500, 8), (8,), (500, 1)], 2),
    "columns too unlike to share": ([(5, 7, 64), (5, 1, 64), (7, 64)], 2),
    "empty": ([(0, 80), (80,), (1,)], 2),
}


def modulate(x, s, b):
    return x * (1 + s) + b


def modulate_grad(x, s, b, out_grad):
    return out_grad * (1 + s), out_grad * x, out_grad


def whole_numbers(shapes, dtype):
    generator = np.random.default_rng(0)
    shapes = [*shapes, np.broadcast_shapes(*shapes)]
    return [np.asarray(generator.integers(-3, 4, shape)).astype(DTYPES[dtype]) for shape in shapes]


def check(formula, gradient, arrays, device):
    results = mp.elementwise(formula).gradient(gradient)(*(place(a, device) for a in arrays))
    terms = gradient(*np.broadcast_arrays(*(array.astype(np.float64) for array in arrays)))
    for got, term, array in zip(results, terms, arrays[:-1], strict=True):
        assert_same(got, np.asarray(sum_to(term, array.shape)).astype(array.dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_sum_is_exact(pattern, dtype, device):
    check(modulate, modulate_grad, whole_numbers(PATTERNS[pattern][0], dtype), device)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_bits_do_not_depend_on_the_run_or_on_alignment(pattern, device):
    shapes = PATTERNS[pattern][0]
    arrays = [
        random(s, "float32", n) for n, s in enumerate([*shapes, np.broadcast_shapes(*shapes)])
    ]
    gradient = mp.elementwise(modulate).gradient(modulate_grad)
    first = gradient(*(place(array, device) for array in arrays))
    for view in (np.asarray, shifted):
        again = gradient(*(place(view(array), device) for array in arrays))
        for got, want in zip(again, first, strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_how_often_the_big_operands_are_read(pattern):
    shapes, passes = PATTERNS[pattern]
    metas = [
        dense_meta(s, DTYPES["float32"], "gpu") for s in (*shapes, np.broadcast_shapes(*shapes))
    ]
    inputs = dict(zip(("x", "s", "b", "out_grad"), metas, strict=True))
    kernel = UserFormulaKernel("f_grad", modulate_grad, list(inputs), is_gradient=True)
    loops = planned(kernel, inputs, metas[:3])
    assert [len(loop.body.inputs) for loop in loops].count(3) == passes
    assert sum(size for loop in loops for size in loop.temporaries) <= metas[3].nbytes // 16


def six(a, b, c, d, e, f):
    return a * b + c * d + e * f


def six_grad(a, b, c, d, e, f, out_grad):
    g = out_grad
    return g * b, g * a, g * d, g * c, g * f, g * e


@pytest.mark.parametrize("shape", [(90,), (40, 1), (300, 40, 1)])
@pytest.mark.parametrize("length", [9, 90])
def test_more_sums_than_a_pass_takes(shape, length, device):
    shape = (length,) if shape == (90,) else shape
    check(six, six_grad, whole_numbers([(300, 40, length), *[shape] * 5], "float64"), device)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@settings(max_examples=25)
@given(data=st.data())
def test_any_broadcast_and_strides(dtype, device, data):
    sizes = [data.draw(st.sampled_from(n)) for n in ([1, 2, 19], [3, 32, 45], [5, 64, 131, 1100])]
    shapes = [tuple(n if data.draw(st.booleans()) else 1 for n in sizes) for _ in range(3)]
    views = [np.asarray, np.asarray, shifted, spaced, np.asfortranarray]
    arrays = [data.draw(st.sampled_from(views))(array) for array in whole_numbers(shapes, dtype)]
    check(modulate, modulate_grad, arrays, device)
