"""Formulas against Python itself."""

import math
import operator  # noqa: F401 (the expressions use it)
import random

import numpy as np
import pytest

import minphi as mp
from tests.support import EPSILON, place

BYTES, WORDS = np.array([200, 7], np.uint8), np.array([2**40, 7, 2**63 + 5], np.uint64)
SIGNED, BITS, STEPS = np.array([-128, 100], np.int8), 64, (1, 100_000)
INF = math.inf
# Each is an expression, with the values of x to try it on.
EXACT = {
    "integers": [
        ("int(BYTES[1]) - int(BYTES[0]) + x", [0]),
        ("int(WORDS[1]) - int(WORDS[0]) + x", [0]),
        ("int(WORDS[2] % 7) + int(WORDS[2] > 5) + int(WORDS[2] >> 60) + x", [0]),
        ("-int(BYTES[0]) + abs(int(SIGNED[0])) + ~int(BYTES[1]) + x", [0]),
        ("operator.mul(300, 300) + operator.sub(int(BYTES[1]), 9) + x", [0]),
        ("(-1000 >> int(x)) + (1000 >> int(x)) * 2 + (0 << int(x))", [0, 3, 63, 64, 200]),
        ("int(x) // 7 * 10 + int(x) % -3 + divmod(int(x), 4)[1]", [-20.5, 20.5]),
        ("min(int(x), 5) + max(int(-x), -9)", [1e30, 2.5]),
        ("x / 2**BITS + STEPS[int(x > 0)] * 0", [3]),
    ],
    "remainders": [
        ("x % 3", [1e30, -1e30, -7.5, 6]),
        ("x % -0.75", [1e10, -2, 1.5]),
        ("x // 0.25", [7.3, -7.3, 0.1]),
        ("divmod(x, -2)[0] + np.mod(x, 5) + np.floor_divide(x, 2)", [7.5, -7.5]),
        ("math.fmod(x, 3) + np.fmod(x, 2)", [1e30, -7.5]),
        ("math.fmod(-7, 3) + x % math.inf", [1]),
    ],
    "limits": [
        ("min(x, float('inf')) + (x > float('-inf'))", [1, INF]),
        ("float('nan') if x > 0 else float('1.5')", [1, -1]),
        ("np.clip(x, math.nan, 1)", [0.5]),
        ("math.floor(math.log(x, 2))", [1, 8, 1024, 1000]),
        ("round(x)", [0.5, 1.5, -2.5, 8388609, 1e30]),
    ],
}
CLOSE = {
    "rounding": [
        ("round(x, 6)", [1e33, -3e38, INF, 0.1234567]),
        ("round(x, 2)", [2.675, 0.285, 1.005, 0.125, 0.375, -0.615, 1.115, 8.345]),
        ("round(x, ndigits=-2)", [250, 350, -1249.9, 1e30]),
        ("round(x, 14) + round(x, -400)", [1.234567e-12]),
        ("round(x, 400)", [0, 1.5]),
        ("np.round(x, 2)", [2.675, 0.285, 1.005, 1e33]),
    ],
    "powers": [
        ("x**1000", [1.0001, -0.999]),
        ("x ** int(x * 0 - 1001) + pow(x, 999)", [1.0001, -0.999]),
        ("x**33554433", [-1]),
        ("x**-2 * 1e30", [3, 2e19]),
        ("x**-3 + 3**12 % 7", [10]),
        ("math.log(x, 10) + math.log(100, x) + np.hypot(1, 2) + np.arctan2(1, 2)", [7]),
    ],
}


def packed(expressions):
    """One formula for many expressions, since each formula takes seconds to compile."""
    lines = [f"    if which == {n}: return float({text})" for n, text in enumerate(expressions)]
    scope = dict(globals())
    exec("\n".join(["def packed(which, x, y):", *lines, "    return x"]), scope)
    return scope["packed"]


def compare(expressions, rows, dtype, device, ulps):
    formula, rows = packed(expressions), np.array(rows, dtype)
    got = mp.elementwise(formula)(*(place(column.copy(), device) for column in rows.T))
    want = np.array([float(formula(*row)) for row in rows.tolist()]).astype(dtype)
    is_right = np.isclose(got := np.asarray(got), want, ulps * EPSILON[dtype], 0, equal_nan=True)
    cases = zip(rows[~is_right].tolist(), got[~is_right], want[~is_right], strict=True)
    assert not [(expressions[int(n)], x, y, got, want) for (n, x, y), got, want in cases]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("group", EXACT | CLOSE)
def test_where_numba_and_python_part(group, dtype, device):
    cases = (EXACT | CLOSE)[group]
    rows = [(n, x, 0) for n, (_, values) in enumerate(cases) for x in values]
    compare([text for text, _ in cases], rows, dtype, device, ulps=0 if group in EXACT else 8)


# On eighths and small integers these are exact in float32, so no tolerance hides a wrong branch.
REALS = """{r} + {r}; {r} - {i}; {i} * {r}; -{r}; abs({r}); {r} % {d}; {r} // {d}; {r} / 4
    math.fmod({r}, {d}); max({r}, {i}); min({r}, {r}, {r}); {r} if {b} else {i}; {r} or {r}
    math.floor({r}); math.ceil({r}); round({r}); round({r}, -1); float({i}); ({r} % 2) ** 2
    math.copysign({r}, {d}); np.sign({r}); np.clip({r}, -2, 3); divmod({r}, {d})[0]"""
INTEGERS = """int({r}); {i} + {i}; {i} - {i}; {i} * {b}; -{i}; ~{i}; abs({i}); {i} // -3; {i} % 5
    {i} & {i}; {i} ^ {i}; {i} << 2; {i} >> 1; max({i}, {i}); int(BYTES[{i} % 2]); {b} + {b}"""
TRUTHS = "{r} < {r}; {i} == {i}; {i} <= {r} < {r}; not {r}; {b} and {b}; {b} | {b}; {r} != {i}"
LEAVES = {
    "r": ["x", "y", "x", "y", "0.625", "-2.5"],
    "i": ["int(x)", "int(y)", "3", "-7", "int(BYTES[1])", "int(SIGNED[1])"],
    "b": ["(x > y)", "(y < 0)"],
    "d": ["3", "-2", "0.75", "-1.5"],
}
FORMS = {
    kind: [form.strip() for form in text.replace("\n", ";").split(";")]
    for kind, text in {"r": REALS, "i": INTEGERS, "b": TRUTHS}.items()
}


def random_expression(generator, kind, depth):
    if not depth or kind not in FORMS:
        return f"({generator.choice(LEAVES[kind])})"
    first, *parts = generator.choice(FORMS[kind]).split("{")
    parts = [random_expression(generator, part[0], depth - 1) + part[2:] for part in parts]
    return f"({first}{''.join(parts)})"


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(["float32", "float64"] * 2)))
def test_random_formulas(seed, dtype, device):
    generator = random.Random(seed)
    expressions = [random_expression(generator, kind, 3) for kind in "rri" * 5]
    rows = [
        (n, generator.randint(-80, 80) / 8, generator.randint(-20, 20) / 2)
        for n in range(len(expressions))
        for _ in range(100)
    ]
    compare(expressions, rows, dtype, device, ulps=0)


def test_narrow_integers_compute_in_64_bits(device):
    op = mp.elementwise(packed(["BYTES[1] - BYTES[0]", "-BYTES[1]", "abs(SIGNED[0])"]))
    assert np.asarray(op(place(np.arange(3.0), device), 0.0, 0.0)).tolist() == [-193, -7, 128]


def test_text_that_is_no_number_is_refused():
    with pytest.raises(TypeError, match=r"packed: .*'one' is not a number"):
        mp.elementwise(packed(["float('one')"]))(0.0, 0.0, 0.0)
