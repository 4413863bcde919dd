"""`@mp.elementwise` and `.gradient`."""

import math
import subprocess
import sys
import types
from math import pi

import numba
import numpy as np
import pytest

import minphi as mp
from tests.support import EPSILON, FLOATS, ROOT, assert_same, place, random, run_python

COUNT, SLOPE, COEFFICIENTS, TABLE, SETTINGS = 3, 0.1, (1, 0.5, 0.25), np.array([1.0, 2]), {"a": 1}


def sigmoid(x, top=1):
    return top / (1 + math.exp(-x))


@numba.njit
def halved(x):
    return x * 0.5


def series(x):
    total = 0
    for i in range(1, COUNT + 1):
        total += x**i / i
    for coefficient in COEFFICIENTS:
        total = total * x + coefficient
    return total


FORMULAS = {
    "gelu": lambda x: 0.5 * x * (1 + math.erf(x / math.sqrt(2))) + math.log(2) * pi,
    "branches": lambda x: (x if x > 0 else 0) + (1 - (x > 1)) * x * 100000 * (2 / COUNT),
    "helpers": lambda x: sigmoid(x) + sigmoid(x, 2) + halved(x) + TABLE[1],
    "loops": series,
    "built-ins": lambda x: max(x, 0, SLOPE) + min(1, x) + float(x > 0) + 2**x + x**-2 + x % 2,
    "numpy": lambda x: np.exp(x) + np.tanh(x) + np.where(x > 0, x, 0) + np.clip(x, -1, np.pi),
    "powers": lambda x: (
        x * 2**-COUNT + pow(10, -COUNT) + round(x) + round(2.5 + 0 * x) + round(x, 1)
    ),
    "special": lambda x: math.gamma(abs(x)) + math.floor(x),
}


def as_op(formula):
    def wrapped(x):
        return formula(x)

    return mp.elementwise(wrapped)


def make_softgate():
    @mp.elementwise
    def softgate(x, y):
        """y, gated by x."""
        return y / (1 + math.exp(-x))

    @softgate.gradient
    def _(x, y, out_grad):
        s = 1 / (1 + math.exp(-x))
        return out_grad * y * s * (1 - s), out_grad * s

    return softgate


@pytest.mark.parametrize("dtype", FLOATS)
def test_softgate_and_its_gradient(dtype, device):
    softgate = make_softgate()
    arrays = random((7, 1), dtype), random((7, 300), dtype, 1), random((7, 300), dtype, 2)
    x, y, g = (place(array, device) for array in arrays)
    results = softgate(x, y=y), *mp.call("softgate_grad", x, y, g)
    x, y, g = (array.astype(np.float64) for array in arrays)
    s = 1 / (1 + np.exp(-x))
    wanted = y * s, (g * y * s * (1 - s)).sum(1, keepdims=True), g * s
    for got, want in zip(results, wanted, strict=True):
        assert (got.dtype.name, got.shape) == (dtype, want.shape)
        bound = 8 * EPSILON[dtype]
        np.testing.assert_allclose(np.asarray(got).astype(np.float64), want, bound, 4 * bound)


def test_it_is_a_registered_op():
    assert make_softgate().__doc__ == "y, gated by x."
    records = mp.list_kernels("softgate_grad")
    assert {(r.backend, r.dtype) for r in records} == {
        (b, d) for b in ("CPU", "GPU") for d in FLOATS
    }
    assert "test_formula_ops.py:" in records[0].source
    assert mp.KernelFactory.op("softgate").backward == ("softgate_grad",)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_computes_what_python_does(name, device):
    x = np.array([-1.3, 0.4, 0.9, 2.2], np.float32)
    got = as_op(FORMULAS[name])(place(x, device))
    np.testing.assert_allclose(got, [FORMULAS[name](value) for value in x.tolist()], 1e-5)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: (x + 1) - 1,
        lambda x: (x + math.pi) - math.pi,
        lambda x: (x + COUNT * 100000) - 300000,
        lambda x: (x + math.sqrt(4)) - 2,
    ],
)
def test_constants_do_not_widen_float32(formula, device):
    assert float(as_op(formula)(place(np.array(1e-9, "f4"), device))) == 0


def test_float64_keeps_its_constants(device):
    assert float(as_op(lambda x: x * 0.1)(place(np.array(3.0), device))) == 3 * 0.1


def test_both_backends_treat_nan_and_bad_indices_alike(device):
    x = place(np.array([np.nan, 1, 1e30], "f4"), device)
    assert_same(as_op(lambda x: max(math.floor(x), 0))(x), np.asarray(x))
    lookup = as_op(lambda x: COEFFICIENTS[int(x)])
    assert_same(lookup(place(np.array([1.0, 7, 2]), device)), [0.5, np.nan, 0.25])


def test_a_gradient_may_read_the_output_or_rename_its_parameters():
    @mp.elementwise
    def grow(x):
        return math.exp(x)

    assert grow.gradient(lambda out, out_grad: out * out_grad)(0.0, 3.0, 2.0) == 6
    assert mp.KernelFactory.op("grow_grad").no_need_buffer == ("x",)
    assert grow.gradient(lambda a, g: math.exp(a) * g)(0.0, 2.0) == 2
    with pytest.raises(TypeError, match=r"grow_grad: .*parameters \(x, out_grad\)"):
        grow.gradient(lambda x: x)


def test_redefining_drops_the_old_gradient_and_kernels():
    old = make_softgate()
    mp.register_kernel("softgate", dtypes="int8")(lambda ctx, x, y, out: None)

    @mp.elementwise
    def softgate(x):
        return -x

    assert softgate(2.0) == -2
    assert "softgate_grad" not in mp.KernelFactory and not mp.list_kernels("softgate", dtype="int8")
    with pytest.raises(TypeError, match=r"redefined as softgate\(x\)"):
        old(1.0, 2.0)


def test_a_factorys_earlier_op_never_runs_the_later_formula():
    double, triple = as_op(lambda x: 2 * x), as_op(lambda x: 3 * x)
    assert triple(1.0) == 3
    with pytest.raises(TypeError, match=r"wrapped: .*its own __name__"):
        double(1.0)


def test_a_name_from_elsewhere_is_taken():
    def lerp(x):
        return x

    with pytest.raises(ValueError, match=r"test_formula_ops.py:\d+: lerp: .*built-in"):
        mp.elementwise(lerp)
    make_softgate()
    with pytest.raises(ValueError, match=r"softgate: the name is taken.*test_formula_ops"):
        exec("@mp.elementwise\ndef softgate(x): return x", {"mp": mp, "__name__": "other"})


def test_captured_values_are_fixed_by_the_first_call_and_key_the_cache():
    settings = types.ModuleType("settings")
    for value in (2.0, 3.0):
        settings.scale, table = value, np.full(2000, 1.0)
        table[1000] = value
        op = as_op(lambda x, table=table: x * settings.scale + table[1000])
        assert op(np.ones(1)) == 2 * value
        settings.scale = table[1000] = 100.0
        assert op(np.ones(4, "f4")[::2]).tolist() == [2 * value] * 2


def test_a_helper_may_follow_the_formula():
    @mp.elementwise
    def early(x):
        return late(x)

    with pytest.raises(TypeError, match=r"early: .*late"):
        early(1.0)

    def late(x):
        return x + 1

    assert early(1.0) == 2


def test_the_repl_has_no_source_text():
    lines = ["import minphi as mp"]
    for body in ("x * 2", "x.oops", "x * 3"):
        lines += ["@mp.elementwise", f"def f(x): return {body}", "", "print(f(1.0))"]
    result = subprocess.run(
        [sys.executable, "-i"],
        input="\n".join(lines) + "\n",
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["2.0", "3.0"]
    assert "cannot compile the formula for the CPU: Unknown attribute 'oops'" in result.stderr


def test_a_second_process_finds_the_formula_in_the_cache(tmp_path):
    code = """
        import math, sys, minphi as mp
        def helper(x): return math.exp(x) * SCALE
        @mp.elementwise
        def f(x):
            while x > 9: x -= 1  # so that Numba compiles it
            return helper(x)
        SCALE = %d
        print(f(0.0), "numba" in sys.modules)
    """
    runs = [run_python(code % scale, MINPHI_CACHE_DIR=str(tmp_path)) for scale in (2, 2, 3)]
    assert runs == ["2.0 True", "2.0 False", "3.0 True"]


def asserting(x):
    assert x > 0
    return x


@pytest.mark.parametrize(
    ("formula", "reason", "line"),
    [
        (lambda x: math.sigmoid(x), "math has no 'sigmoid'", "math.sigmoid(x)"),
        (lambda x: x * SETTINGS["a"], "SETTINGS is a dict", 'SETTINGS["a"]'),
        (lambda x: x + "a", r"add\(float64, .* is not supported", 'x + "a"'),
        (asserting, "cannot raise", "assert x > 0"),
        (lambda x: (x, x), "must return one real number", "def wrapped"),
        (lambda x: np.ones(3).sum() * x, "cannot allocate", "def wrapped"),
    ],
)
def test_a_formula_that_cannot_compile_gets_a_short_error(formula, reason, line):
    with pytest.raises(
        TypeError, match=rf"wrapped: .*test_formula_ops.py:\d+: .*{reason}"
    ) as caught:
        as_op(formula)([1.0])
    assert line in str(caught.value) and len(str(caught.value).splitlines()) == 3


def test_a_gradient_returns_one_value_for_each_input():
    gradient = make_softgate().gradient(lambda x, y, out_grad: out_grad)
    with pytest.raises(TypeError, match=r"softgate_grad: .*must return 2 real numbers"):
        gradient(1.0, 1.0, 1.0)


def with_default(x, slope="steep"): ...


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x, "write it with def"),
        (abs, "a Python function"),
        (with_default, "a number or None"),
    ],
)
def test_what_cannot_be_an_op(formula, message):
    with pytest.raises(TypeError, match=message):
        mp.elementwise(formula)


def nested_ranges(x):
    steps, total = range(3), 0.0
    for i in steps:
        for j in steps:
            total += x * i + j
    return total


def weighted(pairs, x):
    total = 0.0
    for i, weight in pairs:
        total += x * weight if x > i else 1.0
    return total


def inverted(x):
    flags = False
    if x > 0:
        flags = 3
    return ~flags


@pytest.mark.parametrize(
    ("formula", "x"),
    [
        (nested_ranges, 1.0),
        (lambda x: weighted(enumerate((2.0, 3.0, 4.0)), x), 0.5),
        (lambda x: int(x) ** 2, 5e9),
        (inverted, -1.0),
    ],
)
def test_what_one_path_could_get_wrong(formula, x):
    assert as_op(formula)(x) == float(formula(x))


def test_a_guarded_remainder_keeps_its_nan():
    assert np.isnan(as_op(lambda y: 1.0 if abs(y) > 0 else math.floor(y) % 1)(np.nan))
