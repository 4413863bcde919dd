"""The CPU's own pow, exp, log and tanh, against extended precision."""

import itertools
import math

import numpy as np
import pytest

import minphi as mp
from tests.support import assert_same

COUNT = 200_000
SPECIAL = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 1e-44, 1e30, 2.0**24 - 1, math.inf, math.nan]
SPECIAL += [-value for value in SPECIAL]
pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "float64"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def assert_within_an_ulp(got, exact):
    rounded = exact.astype(got.dtype)
    is_ordinary = np.isfinite(rounded) & (exact != 0)
    assert_same(got[~is_ordinary], rounded[~is_ordinary])
    assert_same(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
    errors = np.abs(got - exact) / np.spacing(np.abs(rounded))
    assert errors[is_ordinary].max() <= 1


def everywhere(dtype, random):
    """Positive values of every magnitude, subnormal ones included, and many near 1."""
    info = np.finfo(dtype)
    wide = 2.0 ** random.uniform(info.minexp - info.nmant, info.maxexp - 0.01, COUNT)
    near_one = 1 + random.standard_normal(COUNT) * 10.0 ** random.uniform(-6, -1, COUNT)
    return np.concatenate([wide, near_one, random.uniform(0.5, 2, COUNT)]).astype(dtype)


def test_pow(dtype):
    random = np.random.default_rng(0)
    x, limit = everywhere(dtype, random), np.log(np.finfo(dtype).max) * 1.2
    y = (random.uniform(-limit, limit, len(x)) / np.log(x.astype(float))).astype(dtype)
    x, y = np.concatenate([[x, y], np.array(list(itertools.product(SPECIAL, SPECIAL)), dtype).T], 1)
    assert_within_an_ulp(mp.elementwise_pow(x, y), x.astype(np.longdouble) ** y)


def test_powers_that_have_an_exact_answer(dtype):
    x, y = np.arange(-15, 16)[:, None], np.arange(7 if dtype == "float32" else 14)
    assert_same(mp.elementwise_pow(x.astype(dtype), y.astype(dtype)), (x**y).astype(dtype))
    roots = np.arange(4000, dtype=dtype)
    assert_same(mp.elementwise_pow(roots * roots, 0.5), roots)


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
def test_functions_in_a_formula(name, dtype):
    function = getattr(math, name)

    @mp.elementwise
    def applied(x):
        return function(x)

    if (name, dtype) == ("tanh", "float64"):  # the C library's, which promises less
        assert applied(0.5) == math.tanh(0.5)
        return
    random = np.random.default_rng(0)
    x = np.concatenate([everywhere(dtype, random), random.uniform(0, 760, COUNT)])
    x = np.concatenate([x, -x, SPECIAL]).astype(dtype)
    assert_within_an_ulp(applied(x), getattr(np, name)(x.astype(np.longdouble)))


def test_integer_arguments(dtype):
    def apply(function, value):
        return function(value)

    @mp.elementwise
    def mixed(x):
        return apply(math.exp, 0) * math.pow(*(x, 2)) + math.log(1)

    assert mixed(np.array(1.5, dtype)) == 2.25
