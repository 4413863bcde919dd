"""The CPU's own math functions, against mpmath and against wider floats."""

import itertools
import math
import re
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import pytest

import minphi as mp
from minphi.kernels.compile import cpu
from minphi.kernels.cpu.math.library_code import FUNCTIONS as NAMES
from tests.support import ROOT, assert_same

# The stated errors, in units in the last place, from the manual's table.
BOUNDS = {
    name: {"float32": float(single), "float64": float(double)}
    for names, single, double in re.findall(
        r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|$", Path(ROOT, "docs/math.md").read_text(), re.M
    )
    for name in re.findall(r"\w+", names)
}
BINARY = ("atan2", "hypot", "pow")
SATURATING = ("exp", "exp2", "expm1", "sinh", "cosh", "tanh", "erf", "erfc")
SPECIAL = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 1e-44, 1e30, 2.0**24 - 1, math.inf, math.nan]
# The float32 and the float64 that are nearest of all to a multiple of pi / 2.
NEAREST_TO_AN_AXIS = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]
each_function = pytest.mark.parametrize("name", sorted(NAMES))
pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "float64"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(not cpu.has_feature("fma"), reason="the functions are the C library's"),
]


def function_of(name):
    return np.exp2 if name == "exp2" else getattr(math, name)  # older Numba lacks math.exp2


@cache
def op(name):
    function = function_of(name)

    def unary(x):
        return function(x)

    def binary(x, y):
        return function(x, y)

    formula = binary if name in BINARY else unary
    formula.__name__ = f"math_{name}"
    return mp.elementwise(formula)


def special_values(dtype):
    info = np.finfo(dtype)
    values = np.array([*SPECIAL, info.max, info.tiny, info.smallest_subnormal], dtype)
    return np.concatenate([values, -values])


def arguments(name, dtype, count):
    """Every magnitude, and more where a method changes, cancels or leaves the range."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    least = info.minexp - info.nmant
    edges = [0.5, 1, 2**0.5, 2**0.5 - 1, 0.5**0.5, math.log(2) / 2, 2**20, 2**30, 2**49]
    edges += [
        end * unit for end in (info.maxexp, info.maxexp + 1, -least) for unit in (1, 0.693147)
    ]
    offsets = random.standard_normal(count) * 2.0 ** random.uniform(-info.nmant, -2, count)
    parts = [
        2.0 ** random.uniform(least, info.maxexp, count),
        2.0 ** random.uniform(-12, 52, count),
        *(random.uniform(0, end, count) for end in (1, 4, 30, -least)),
        random.choice(edges, count) * (1 + offsets),
    ]
    if name in ("sin", "cos", "tan"):
        turns = np.round(2.0 ** random.uniform(0, info.nmant + 4, count)).astype(np.longdouble)
        parts += [turns * np.arccos(np.longdouble(0)), NEAREST_TO_AN_AXIS, [1e38, 1e308]]
    x = np.concatenate(parts).astype(dtype)
    x = x[np.isfinite(x) & (x != 0)]
    x[random.random(len(x)) < (0.1 if "log" in name or name == "pow" else 0.5)] *= -1
    if name not in BINARY:
        return (x,)
    spread = random.uniform(-1.2, 1.2, len(x))
    if name == "pow":  # results of every magnitude
        y = spread * np.log(info.max) / np.log(np.abs(x).astype(float))
        y = np.where(x < 0, np.round(y), y)
    else:
        y = np.where(random.random(len(x)) < 0.5, random.permutation(x), x * spread)
    return x, np.nan_to_num(y.astype(dtype))


def by_mpmath(name, *values):
    if name in SATURATING:  # mpmath is slow to find how far out of range a result is
        values = [min(max(values[0], -1100), 1100)]
    others = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2), "pow": mpmath.power}
    result = (others.get(name) or getattr(mpmath, name))(*map(mpmath.mpf, values))
    return result if isinstance(result, mpmath.mpf) else mpmath.nan


def by_numpy(name, *arrays):
    """In a wider type, but for the error functions, which NumPy lacks."""
    if name in ("erf", "erfc"):
        return np.vectorize(getattr(math, name))(arrays[0].astype(float))
    wide = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    return getattr(np, name)(*(array.astype(wide) for array in arrays))


def assert_within(bound, got, rounded, errors):
    is_ordinary = np.isfinite(rounded)
    assert_same(got[~is_ordinary], rounded[~is_ordinary])
    assert_same(np.signbit(got[is_ordinary]), np.signbit(rounded[is_ordinary]))
    assert errors[is_ordinary].max() <= bound


def assert_near_numpy(name, *arrays):
    got, exact = op(name)(*arrays), by_numpy(name, *arrays)
    rounded = exact.astype(got.dtype)
    assert_same(got[exact == 0], rounded[exact == 0])
    errors = np.abs(got - exact) / unit_in_last_place(rounded)
    assert_within(BOUNDS[name][got.dtype.name], got, rounded, errors)


def unit_in_last_place(x):
    return np.spacing(np.minimum(np.abs(x), np.finfo(x.dtype).max * 0.75))


@each_function
def test_against_mpmath(name, dtype):
    arrays = arguments(name, dtype, 300)
    got = op(name)(*arrays)
    with mpmath.workprec(90):
        exact = [by_mpmath(name, *values) for values in np.transpose(arrays).tolist()]
        rounded = np.array([float(value) for value in exact]).astype(dtype)
        triples = zip(got.tolist(), exact, unit_in_last_place(rounded).tolist(), strict=True)
        errors = np.array([float(abs(a - b) / unit) for a, b, unit in triples])
    assert_within(BOUNDS[name][dtype], got, rounded, errors)


@each_function
def test_against_a_wider_type(name, dtype):
    if dtype == "float64" and ("erf" in name or np.finfo(np.longdouble).nmant < 63):
        pytest.skip("there is no wider function")
    assert_near_numpy(name, *arguments(name, dtype, 20_000))


@each_function
def test_special_values(name, dtype):
    values = itertools.product(special_values(dtype), repeat=1 + (name in BINARY))
    arrays = np.array(list(values)).T.copy()
    assert_near_numpy(name, *arrays)
    limits = arrays[:, (np.isinf(arrays) | (arrays == 0)).any(0)]
    assert_same(op(name)(*limits), by_numpy(name, *limits).astype(dtype))


@each_function
def test_a_result_does_not_depend_on_its_place(name, dtype):
    """Alone, an element runs in the scalar remainder. Shuffled, it has other neighbours."""
    arrays = [np.append(one, special_values(dtype)) for one in arguments(name, dtype, 40)]
    whole, order = op(name)(*arrays), np.random.default_rng(0).permutation(len(arrays[0]))
    assert_same(op(name)(*(one[order] for one in arrays)), whole[order])
    pairs = [op(name)(*(one[[i, i]] for one in arrays))[0] for i in range(len(whole))]
    assert_same(np.array(pairs), whole)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions(name, dtype):
    assert np.abs(op(name)(*arguments(name, dtype, 20_000))).max() == 1


def test_logarithms_that_have_an_exact_answer(dtype):
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(1.0, twos).astype(dtype)
    assert_same(op("log2")(powers), twos.astype(dtype))
    assert_same(op("exp2")(twos.astype(dtype)), powers)
    tens = np.arange(math.ceil(math.log10(info.tiny)), math.ceil(math.log10(info.max)))
    assert_same(op("log10")(np.array([f"1e{n}" for n in tens], dtype)), tens.astype(dtype))


def test_powers_that_have_an_exact_answer(dtype):
    x, y = np.arange(-15, 16)[:, None], np.arange(7 if dtype == "float32" else 14)
    assert_same(mp.elementwise_pow(x.astype(dtype), y.astype(dtype)), (x**y).astype(dtype))
    roots = np.arange(4000, dtype=dtype)
    assert_same(mp.elementwise_pow(roots * roots, 0.5), roots)


def test_a_logarithm_to_base_two_counts_bits(dtype):
    @mp.elementwise
    def top_bit(x):
        return math.floor(math.log(x, 2))

    assert_same(top_bit((2.0 ** np.arange(60)).astype(dtype)), np.arange(60, dtype=dtype))


@pytest.mark.parametrize("power", [math.pow, np.power, np.float_power, lambda x, y: x**y])
def test_a_constant_base_is_as_accurate_as_any(power, dtype):
    @mp.elementwise
    def of_eight(x):
        return power(8.0, x)

    x = np.linspace(-40, 40, 1001, dtype=dtype)
    assert_same(of_eight(x), op("pow")(np.full_like(x, 8), x))


def test_cube_roots(dtype):
    @mp.elementwise
    def root(x):
        return np.cbrt(x)

    got = root(np.array([-np.inf, 64, 1000, -0.0], dtype))
    assert got.tolist() == [-np.inf, 4, 10, 0] and np.signbit(got[3])


def test_a_table_that_spells_a_call_is_left_alone(dtype):
    text = np.frombuffer(b"@exp(@numba_gamma(", np.uint8)

    @mp.elementwise
    def letter(x):
        return text[int(x)] * math.exp(0 * x)

    assert_same(letter(np.arange(len(text), dtype=dtype)), text.astype(dtype))


def test_math_and_numpy_give_the_same_function(dtype):
    @mp.elementwise
    def difference(x):
        return (math.exp(x) - np.exp(x)) + (math.sin(x) - np.sin(x)) + (math.atan(x) - np.arctan(x))

    assert not difference(np.linspace(-9, 9, 1000, dtype=dtype)).any()


@pytest.mark.parametrize("names", np.reshape(sorted(NAMES - {*BINARY}), (-1, 7)).tolist())
def test_loops_vectorise(names, dtype, monkeypatch, tmp_path):
    """Even in a helper, under a condition. A scalar call would have to take the lanes apart."""
    a, b, c, d, e, f, g = map(function_of, names)

    def helper(x, y):
        return a(x) + b(x) + c(x) + d(x) + e(x) + f(x) + g(x) + math.atan2(x, y) + math.hypot(x, y)

    @mp.elementwise
    def conditional(x, y):
        return helper(x, y) if x > y else x**y

    def record(source):
        modules.append(optimise(source))
        return modules[-1]

    modules, optimise = [], cpu.optimised_module
    monkeypatch.setattr(cpu, "optimised_module", record)
    monkeypatch.setenv("MINPHI_CACHE_DIR", str(tmp_path))
    conditional(*np.ones((2, 1000), dtype))
    (text,) = [text for one in modules if "llvm.fma" in (text := str(one.get_function(cpu.ENTRY)))]
    assert re.search(r"store <\d+ x (float|double)>", text) and "@llvm.fma.v" in text
    assert not re.search(r"= extractelement <\d+ x (float|double)>", text)


def test_the_built_in_pow_is_the_same_function(dtype):
    x, y = arguments("pow", dtype, 1000)
    assert_same(mp.elementwise_pow(x, y), op("pow")(x, y))


def test_integer_arguments(dtype):
    def apply(function, value):
        return function(value)

    @mp.elementwise
    def mixed(x):
        return apply(math.exp, 0) * math.pow(*(x, 2)) + math.log(1)

    assert mixed(np.array(1.5, dtype)) == 2.25
