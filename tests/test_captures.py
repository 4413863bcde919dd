"""What formulas take from outside: tables of any size, and values that later change."""

import types

import numba
import numpy as np
import pytest

import minphi as mp
from tests.support import place, run_python
from tests.test_pickling import in_a_fresh_process

TABLES = """
import types, numpy as np, minphi as mp
N = 140_000
PAIR, tables = (np.arange(N) * 1.0, np.arange(2.0 * N)[::-2]), types.ModuleType("tables")
tables.cube = np.arange(24, dtype=">i4").reshape(2, 3, 4).transpose(1, 0, 2)
tables.big = np.arange(N) * 3
def helper(i): return tables.big[i] + tables.cube[2, 1, i % 4]
@mp.elementwise
def look(x): return PAIR[0][int(x)] + 2 * PAIR[1][int(x)] + helper(int(x))
x = np.array([0.0, 5, N - 1])
got = np.asarray(look(mp.to_tensor(x, DEVICE)))
print(got.tolist() == [look.formula(one) for one in x])
"""


def test_large_tables_are_part_of_the_cached_code(device, tmp_path):
    for _ in range(2):
        printed = run_python(f"DEVICE = {device!r}{TABLES}", MINPHI_CACHE_DIR=str(tmp_path))
        assert printed == "True" and any(tmp_path.iterdir())


@pytest.mark.parametrize("decorate", [numba.cfunc("f8(f8)"), numba.vectorize])
def test_a_function_that_numba_compiled_is_taken_by_its_source(decorate):
    for factor in (2.0, 3.0):
        helper = decorate(lambda x: x * factor)  # noqa: B023

        @mp.elementwise
        def through(x):
            return helper(x)  # noqa: B023

        assert through(1.0) == factor


def test_a_table_with_masked_elements_is_refused():
    table = np.ma.array([1.0, 2.0], mask=[True, False])

    @mp.elementwise
    def masked(x):
        return table[int(x)]

    with pytest.raises(TypeError, match=r"masked: .*table.filled"):
        masked(0.0)


SQUARE = """
def make(cell):
    def helper(): return G
    @mp.elementwise
    def square(x): return G * module.value * table[0] * cell * x * x
    def gradient(x, out_grad): return 2 * helper() * module.value * table[0] * cell * x * out_grad
    def change():
        nonlocal cell
        global G
        G = module.value = table[0] = cell = 10.0
    return square, gradient, change
"""


def make_square():
    scope = {"mp": mp, "G": 2.0, "module": types.ModuleType("module"), "table": np.array([5.0])}
    scope["module"].value = 3.0
    exec(SQUARE, scope)
    return scope["make"](7.0)


@pytest.mark.parametrize("first", ["formula", "gradient", "formula, before the gradient exists"])
def test_a_formula_and_its_gradient_see_the_same_values(first, device, tmp_path):
    square, gradient, change = make_square()
    x = place(np.ones(1), device)
    if first != "formula, before the gradient exists":
        gradient = square.gradient(gradient)
    gradient(x, x) if first == "gradient" else square(x)
    change()
    if first == "formula, before the gradient exists":
        gradient = square.gradient(gradient)
    assert in_a_fresh_process(square, "value(1.0), mp.grad(value)(1.0)", tmp_path) == "210.0 420.0"
    assert [np.asarray(y).item() for y in (square(x), gradient(x, x))] == [210, 420]


def test_what_only_a_gradient_reads_is_fixed_until_it_is_defined_again():
    slope = 1.0

    @mp.elementwise
    def line(x):
        return x

    gradient = line.gradient(formula := lambda out_grad: slope * out_grad)
    line(1.0)
    slope = 2.0
    assert gradient(1.0, 1.0) == 1
    assert line.gradient(formula)(1.0, 1.0) == 2


def test_an_op_keeps_its_values_inside_another():
    square, _, change = make_square()
    square(1.0)
    change()

    @mp.elementwise
    def outer(x):
        return square(x)

    assert outer(1.0) == 210
