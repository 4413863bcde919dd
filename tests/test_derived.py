"""Gradients that are derived from formulas."""

import gc
import math
import random as python_random
import weakref
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest

import minphi as mp
from minphi.kernels.expr.folding import UNARY
from tests.support import EPSILON, FLOATS, assert_same, place, random
from tests.test_formula_ops import as_op

# Each stays smooth and bounded in slope for any operands.
TERMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / (2 + math.sin({})))", "(-{})", "({} ** 2)"),
    *("abs({})", "max({}, {})", "min({}, {})", "({} if {} > {} else 0.5)", "({} % 1.7)"),
    *("(math.log({0}) if {0} > 0.3 else {1})", "(math.sqrt({0}) if {0} > 0.2 and y < 1 else {1})"),
    *("math.tanh({})", "math.erf({})", "math.atan({})", "math.cos({})", "math.exp(math.sin({}))"),
    *("math.log1p({} ** 2)", "math.hypot({}, 1 + 0 * x)", "((1.5 + math.cos({})) ** math.sin({}))"),
    *("(1 / (1 + math.exp(math.atan({}))))", "math.log(2 + math.exp(math.tanh({})))"),
]


def random_source(seed):
    choose, names, lines = python_random.Random(seed).choice, ["x", "y", "x", "y", "0.75"], []

    def term(depth):
        if not depth:
            return choose(names[:4] + names[5:])
        return choose(TERMS).format(term(depth - 1), choose(names), term(depth - 1))

    for i in range(3):
        lines.append(f"t{i} = {term(2)} + x * y")
        if choose([True, False]):
            lines += [f"if t{i} < {choose(names)}:", f"    t{i} = {term(1)} - x * x * y"]
        names.append(f"t{i}")
    body = "".join(f"    {line}\n" for line in [*lines, "return t0 + t1 * t2"])
    return f"def generated(x, y):\n{body}"


def defined(source, library=math):
    scope = {"math": library}
    exec(source, scope)
    return scope["generated"]


def torch_math(torch):
    names = ["sin", "cos", "tanh", "erf", "atan", "exp", "log", "log1p", "sqrt", "hypot"]

    def wrapped(name):
        function = getattr(torch, name)
        return lambda *args: function(*[torch.as_tensor(a, dtype=torch.float64) for a in args])

    return SimpleNamespace(**{name: wrapped(name) for name in names})


def derivatives(op, *operands):
    """For each element: the value, the gradient, and the rows of the Hessian."""
    everything = tuple(range(len(operands)))
    first = mp.grad(lambda *a: mp.sum(op(*a)), everything)
    rows = [mp.grad(lambda *a, i=i: mp.sum(first(*a)[i]), everything) for i in everything]
    found = [op(*operands), *first(*operands), *[one for row in rows for one in row(*operands)]]
    return np.array([np.asarray(one).astype(np.float64) for one in found])


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_against_python_and_torch(seed, device):
    torch = pytest.importorskip("torch")
    source, (x, y) = random_source(seed), random((2, 40), "float64", seed)
    op = mp.elementwise(defined(source))
    got = derivatives(op, place(x, device), place(y, device))
    np.testing.assert_allclose(got[0], list(map(op.formula, x.tolist(), y.tolist())), 1e-11, 1e-12)
    on_torch = defined(source, torch_math(torch))
    for point, ours in zip(torch.tensor(np.c_[x, y]), got.T, strict=True):
        gradient = torch.autograd.functional.jacobian(lambda p: on_torch(*p), point)
        hessian = torch.autograd.functional.hessian(lambda p: on_torch(*p), point)
        np.testing.assert_allclose(
            ours[1:], [*gradient, *hessian.ravel()], 1e-9, 1e-9, True, source
        )


@pytest.mark.parametrize("name", sorted({*UNARY.split(), "sqrt"} - {"gamma", "lgamma"}))
def test_each_function_against_mpmath(name):
    others = {"exp2": lambda x: 2**x, "log2": lambda x: mpmath.log(x, 2)}
    exact, x = others.get(name) or getattr(mpmath, name), np.array([0.3, 0.8]) + (name == "acosh")
    want = [[float(mpmath.diff(exact, one, order)) for one in x] for order in range(3)]
    np.testing.assert_allclose(derivatives(as_op(getattr(math, name)), x), want, 1e-12)


def _gate(x):
    return 1 / (1 + mpmath.exp(-x))


TAILS = {
    "sigmoid": (mp.sigmoid, _gate),
    "silu": (mp.silu, lambda x: x * _gate(x)),
    "tanh": (mp.tanh, mpmath.tanh),
    "relu": (mp.relu, lambda x: max(x, 0)),
    "gelu": (mp.gelu, lambda x: x * mpmath.ncdf(x)),
    "tanh gelu": (lambda x: mp.gelu(x, approximate=True), lambda x: x * mpmath.ncdf(x)),
    "swiglu": (lambda x: mp.swiglu(x, 2.0), lambda x: 2 * x * _gate(x)),
    "own sigmoid": (lambda x: 1 / (1 + math.exp(-x)), _gate),
    "own silu": (lambda x: x / (1 + math.exp(-x)), lambda x: x * _gate(x)),
    "own softplus": (lambda x: math.log1p(math.exp(x)), lambda x: mpmath.log1p(mpmath.exp(x))),
    "own power": (lambda x: 1 / (1 + math.e**-x), _gate),
    "own square": (lambda x: 1 / (2 * (1 + math.exp(-x)) ** 2), lambda x: _gate(x) ** 2 / 2),
    "own difference": (
        lambda x: 1 / (3 - math.exp(-x) / 2 - x / 1e6 * 90),
        lambda x: 1 / (3 - mpmath.exp(-x) / 2 - x * 90 / 10**6),
    ),
    "own log": (lambda x: math.log(1 + math.exp(x)), lambda x: mpmath.log1p(mpmath.exp(x))),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", TAILS)
def test_gradients_far_from_zero(name, dtype, device):
    function, exact = TAILS[name]
    op = as_op(function) if name.startswith("own") else function
    x = np.array([-10_000, -100, 100, 10_000]).astype(random((), dtype).dtype)
    (got,) = mp.vjp(op, place(x, device))[1](1.0)
    least = 1e-7 if dtype == "float16" else 1e-36
    with mpmath.workprec(400):
        want = [float(mpmath.diff(exact, mpmath.mpf(float(one)))) for one in x]
    np.testing.assert_allclose(np.asarray(got).astype(float), want, 4 * EPSILON[dtype], least)


def test_a_small_gradient_keeps_its_digits():
    x = np.array([-60, -20, 20, 60], np.float32)
    want = np.exp(-abs(x.astype(float))) / (1 + np.exp(-abs(x.astype(float)))) ** 2
    np.testing.assert_allclose(mp.vjp(mp.sigmoid, x)[1](1.0)[0], want, 1e-6)


@pytest.mark.parametrize("x", [1e-4, 1e4])
def test_a_negative_power_keeps_its_range(x):
    assert mp.grad(as_op(lambda x: x**-6))(np.float32(x)) == pytest.approx(-6 * x**-7, 1e-5, 0)


def test_a_long_chain_of_branches():
    def chain(x):
        for i in range(300):
            x = max(1.01 * x, i / 1000)
        return x

    assert mp.grad(as_op(chain))(1.0) == pytest.approx(1.01**300)


def test_a_branch_that_is_not_taken_adds_nothing(device):
    @mp.elementwise
    def guarded(x):
        unsafe = math.sqrt(x) * math.log(x) + 1 / x
        return unsafe if x > 0 else 3 * x

    got = derivatives(guarded, place(np.array([-np.inf, -1, 0, 1]), device))
    assert got[1:].tolist() == [[3, 3, 3, 0], [0, 0, 0, 2]]


def test_ties_follow_the_built_in_ops(device):
    @mp.elementwise
    def extremes(x, y):
        return max(x, y) + 10 * min(x, y) + 100 * abs(x)

    def built_in(x, y):
        return mp.maximum(x, y) + 10 * mp.minimum(x, y) + 100 * mp.abs(x)

    x, y = place(np.array([0.0, 1, -2, 3]), device), place(np.array([0.0, 1, 5, 2]), device)
    assert_same(derivatives(extremes, x, y), derivatives(built_in, x, y))


def test_a_gradient_shares_its_terms_and_computes_only_what_is_wanted():
    def text(wanted):
        return mp.explain("swiglu_grad", 1.0, 1.0, 1.0, wanted=wanted).code("formula")

    assert text((True, True)).count("exp(") == text((True, True)).count("/") == 1
    assert text((False, True)).startswith("def swiglu_grad(x, out_grad):")
    assert mp.call("swiglu_grad", 0.0, 2.0, 1.0, wanted=(True, False)) == (1, None)


@pytest.mark.parametrize("library", ["tape", "torch"])
def test_an_input_that_the_gradient_does_not_read_is_not_saved(library):
    @mp.elementwise
    def modulate(x, scale, shift):
        return x * (1 + scale) + shift

    def f(x):
        shift = make(np.ones(4))
        kept.append(weakref.ref(shift))
        return modulate(x, 2.0, shift)

    kept = []
    if library == "tape":
        make = np.array
        pullback = mp.vjp(f, np.ones(4))[1]
    else:
        torch = pytest.importorskip("torch")
        make, x = torch.tensor, torch.ones(4, dtype=torch.float64, requires_grad=True)
        out = f(x)
        pullback = lambda _: torch.autograd.grad(out.sum(), x)  # noqa: E731
    gc.collect()
    assert kept[0]() is None and pullback(1.0)[0].tolist() == [3] * 4


def test_a_written_gradient_overrides_and_is_derived_in_turn(device):
    @mp.elementwise
    def product(x, y):
        return x * y

    product.gradient(lambda x, out_grad: (out_grad * x**3, None))
    x = place(np.array([2.0]), device)
    assert derivatives(product, x, x).ravel().tolist() == [4, 8, 0, 12, 0, 0, 0]


def test_a_helpers_written_gradient_is_used():
    @mp.elementwise
    def rounded(x):
        return math.floor(x + 0.5)

    rounded.gradient(lambda out_grad: out_grad)

    @mp.elementwise
    def quantize(x, step):
        return step * rounded(x / step)

    assert mp.grad(quantize, (0, 1))(0.3, 0.25) == (1, pytest.approx(1 - 0.3 / 0.25))


def test_a_formula_and_its_gradients_see_the_same_values():
    settings = type(math)("settings")
    settings.scale = 2.0

    @mp.elementwise
    def scaled(x):
        return settings.scale * x * x

    assert scaled(3.0) == 18
    settings.scale = 100.0
    assert derivatives(scaled, np.float32([3])).ravel().tolist() == [18, 12, 4]


def test_a_table_has_a_gradient_between_its_entries(device):
    table = np.array([0.0, 1, 4, 9])

    @mp.elementwise
    def interpolate(x):
        i = int(x)
        return table[i] + (x - i) * (table[i + 1] - table[i]) if 0 <= x < 3 else 0.0

    x = place(np.array([0.5, 2.25, 1e9]), device)
    assert derivatives(interpolate, x)[:2].tolist() == [[0.5, 5.25, 0], [1, 5, 0]]


def halving(x):
    while x > 1:
        x /= 2
    return x


def many_branches(x):
    total = x
    for i in range(40):
        if x > i:
            total += x
    return total


def long_loop(x):
    for _ in range(1_000_000):
        x = 0.5 * x + 1
    return x


def many_calls(x):
    for _ in range(400):
        x = math.cos(x)
    return x


def counted(x):
    total = 0.0
    for _ in range(int(x)):
        total += x
    return total


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (halving, "more than"),
        (many_branches, "more than"),
        (long_loop, "100,000 steps"),
        (many_calls, "5,000 instructions"),
        (counted, "a loop's length"),
        (lambda x: math.lgamma(x), "lgamma has no derivative"),
    ],
)
def test_a_formula_that_cannot_be_derived_runs_and_says_why(formula, reason):
    op = as_op(formula)
    assert op(5.5) == pytest.approx(formula(5.5))
    with pytest.raises(NotImplementedError, match=rf"wrapped: no gradient for x.*{reason}.*\.grad"):
        mp.grad(op)(5.5)
    op.gradient(lambda out_grad: 7 * out_grad)
    assert mp.grad(op)(5.5) == 7


def test_a_loop_that_never_ends_does_not_hang_tracing():
    def endless(x):
        while True:
            pass

    as_op(endless)
    assert "opaque, since tracing it takes more than" in mp.explain("wrapped", 1.0).code("formula")


def test_branches_in_helpers_add_up_and_do_not_multiply():
    def step(x, i):
        return x if x > i else 0.0

    def staircase(x):
        total = 0.0
        for i in range(40):
            total += step(x, i)
        return total

    assert mp.value_and_grad(as_op(staircase))(5.5) == (33, 6)


def test_the_code_of_a_call(command):
    x = mp.TensorSpec((8, 64), "float32")
    explained = mp.explain("silu", x)
    assert explained.code("formula") == "def silu(x):\n    return x / (1.0 + exp(-x))\n"
    assert "minphi_kernel:" in explained.code("asm")
    assert command("explain", "silu", "[4]", "--code", "formula").startswith("def silu(x)")
    with pytest.raises(ValueError, match=r"kind='sass' is not valid"):
        explained.code("sass")
    with pytest.raises(ValueError, match=r"kthvalue: .* is not a formula"):
        mp.explain("kthvalue", x, 1).code("formula")
    with pytest.raises(ValueError, match="no kernel"):
        mp.explain("abs", np.ones(2, np.uint8)).code("asm")
