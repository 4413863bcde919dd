import math
import random as stdlib_random
from collections import Counter

import numpy as np
import pytest

import minphi as mp
from minphi.static.fusion import MOST_ARRAYS, MOST_STEPS
from tests.support import FLOATS, assert_same, place, random


def groups(program):
    """Each one's ops, in the order in which they run."""
    found = {}
    for step in program.steps:
        found.setdefault(step.group, []).append(step.op)
    assert sorted(found) == list(range(len(found)))
    return [found[group] for group in sorted(found)]


def leaves(result):
    return [y for x in result for y in leaves(x)] if isinstance(result, tuple) else [result]


def assert_same_bits(got, want):
    for one, other in zip(leaves(got), leaves(want), strict=True):
        assert_same(one, other)
        one, other = (np.asarray(array).astype(np.float64) for array in (one, other))
        assert np.array_equal(np.signbit(one[one == 0]), np.signbit(other[one == 0]))


def chain(x, y):
    z = mp.sigmoid(x * y + 0.5) * x
    return mp.maximum(mp.tanh(z - y), mp.abs(x) / 3) * y


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_chain_and_its_gradient_are_one_kernel(device, dtype):
    def f(x, y, out_grad):
        out, pullback = mp.vjp(chain, x, y)
        return out, *pullback(out_grad)

    arguments = [place(random((37, 301), dtype, seed), device) for seed in range(3)]
    program, unfused = mp.build(f, *arguments), mp.build(f, *arguments, fuse=False)
    assert len(groups(program)) == 1 and len(groups(unfused)) == len(unfused.steps)
    assert groups(program)[0] == [step.op for step in unfused.steps if step.op != "copy"]
    assert sum(program.peak_bytes.values()) == 3 * np.asarray(arguments[0]).nbytes
    for _ in range(2):
        assert_same_bits(program(*arguments), f(*arguments))
    assert_same_bits(unfused(*arguments), f(*arguments))


def test_a_group_reaches_across_the_loss(device):
    f = mp.value_and_grad(lambda x, y: mp.sum(chain(x, y)), (0, 1))
    x, y = (place(random(50_000, "float32", seed), device) for seed in range(2))
    program = mp.build(f, x, y)
    fill, fused, loss = groups(program)
    assert (fill, loss) == (["fill"], ["sum"]) and "tanh_grad" in fused and "tanh" in fused
    assert [s.op for s in program.steps] == [s.op for s in mp.build(f, x, y, fuse=False).steps]
    assert_same_bits(program(x, y), f(x, y))


def test_a_step_that_sums_is_a_group_of_its_own(device):
    f = mp.grad(lambda x, b: mp.sum(mp.tanh(x * 2 + b) * x), (0, 1))
    x, b = place(random((300, 70), "float32"), device), place(random(70, "float32"), device)
    program = mp.build(f, x, b)
    assert ["add_grad"] in groups(program)
    assert_same_bits(program(x, b), f(x, b))


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 1), -1), ((2, 1, 3), 1), ((2, 3, 1), 2), ((1,), 0)]
)
def test_a_sum_over_one_element(device, shape, axis):
    def f(x):
        total, pullback = mp.vjp(lambda x: mp.tanh(mp.sum(x * x, axis)), x)
        return mp.sum(x * 2, axis), total, *pullback(total)

    x = place(random(shape, "float32"), device)
    assert_same_bits(mp.build(f, x)(x), f(x))


def test_the_listing_and_a_profile_show_the_groups():
    x = random(20_000, "float32")
    program = mp.build(lambda x: mp.sum(mp.exp(x * 2)), x)
    header, *rows = [line.split() for line in str(program).splitlines()[1:5]]
    assert header[:3] == ["step", "group", "op"]
    assert [row[1:3] for row in rows] == [["0", "multiply"], ["0", "exp"], ["1", "sum"]]
    assert rows[0][-1] == "fused"
    with mp.profile() as profile:
        program(x)
    assert [event.op for event in profile.events] == ["fused(multiply, exp)", "sum"]


def test_check_numerics_still_names_the_op():
    x = np.zeros(3, np.float32)
    program = mp.build(lambda x: mp.exp(mp.log(x)), x)
    assert_same(program(x), x)
    with mp.check_numerics(), pytest.raises(FloatingPointError, match=r"^log"):
        program(x)
    assert_same(program(x), x)


def test_a_users_kernel_is_never_fused_away():
    seen = []

    @mp.register_kernel("multiply", dtypes=["float32"], override=True)
    def counted(ctx, x, y, out):
        seen.append(x.shape)
        ctx.next()

    x = random(20_000, "float32")
    program = mp.build(lambda x: mp.abs(mp.exp(x + 1) * x - 1), x)
    assert groups(program) == [["add", "exp"], ["multiply"], ["subtract", "abs"]]
    program(x)
    assert seen == [x.shape]
    mp.register_formula("exp")(lambda x: 1 + x)
    assert groups(mp.build(lambda x: mp.exp(x + 1), x)) == [["add"], ["exp"]]


def test_users_formulas_fuse_unless_they_are_opaque(device):
    @mp.elementwise(outputs={"gap": None, "above": "bool", "level": "int8"})
    def compare(x, y):
        return x - y, x > y, x * 100

    @mp.elementwise
    def shrink(x):
        while abs(x) > 1:
            x /= 3
        return x

    def f(x, y):
        gap, above, level = compare(x * 2, y)
        return shrink(mp.where(above, gap, y) * level) + 1

    x, y = (place(random(20_000, "float16", seed), device) for seed in range(2))
    program = mp.build(f, x, y)
    assert groups(program) == [["multiply", "compare", "where", "multiply"], ["shrink"], ["add"]]
    assert_same_bits(program(x, y), f(x, y))


def test_building_does_not_fix_what_a_formula_captures():
    scale = 2.0

    @mp.elementwise
    def scaled(x):
        return scale * math.sqrt(x)

    x = np.full(2, 4, np.float32)
    program = mp.build(lambda x: scaled(x) + 1, x)
    scale = 3.0
    assert_same(program(x), np.full(2, 7, np.float32))
    scale = 4.0
    assert_same(scaled(x) + 1, program(x))


def test_updates_in_place_and_views_of_one_another(device):
    def run(wrap):
        memory = np.arange(12, dtype=np.float32)
        low, high = (memory[:8], memory[4:]) if device == "cpu" else (memory[:8], memory[4:].copy())
        low, high, x = (place(one, device) for one in (low, high, random(8, "float32")))

        def f(x):
            mp.multiply_(mp.add_(low, x), 2.0)
            return mp.add(mp.subtract_(x, mp.multiply(high, low)), low)

        f = wrap(f, x)
        return f(x), f(x), x, low, high

    assert_same_bits(run(mp.build), run(lambda f, _: f))


def test_groups_keep_within_their_caps():
    def long(x):
        for i in range(150):
            x = x * 0.5 + i
        return x

    x = random(20_000, "float32")
    program = mp.build(long, x)
    assert 20 < max(map(len, groups(program))) <= MOST_STEPS and len(groups(program)) < 16
    assert_same(program(x), long(x))

    def wide(xs):
        return tuple([x * 2 + 1 for x in xs])

    xs = [random(9, "float32", seed) for seed in range(30)]
    program = mp.build(wide, xs)
    assert {len(group) for group in groups(program)} == {MOST_ARRAYS}
    assert_same_bits(program(xs), wide(xs))


UNARY = ["abs", "exp", "tanh", "sigmoid", "relu", "silu", "gelu", "sqrt", "log"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "fmin", "swiglu", "elementwise_pow"]


@pytest.mark.parametrize("seed", range(16))
def test_random_formulas_of_mixed_dtypes_keep_their_bits(device, seed):
    def forward(*pool):
        choose, pool = stdlib_random.Random(seed), list(pool)
        for _ in range(9):
            x, kind = choose.choice(pool[-3:]), choose.random()
            if kind < 0.3:
                pool.append(mp.call(choose.choice(UNARY), x))
            elif kind < 0.45:
                pool.append(mp.cast(x, choose.choice(FLOATS)))
            elif kind < 0.55:
                pool.append(mp.where(mask, x, choose.choice(pool)))
            else:
                y = choose.choice([*pool, row, whole, 2, 0.1, -0.0])
                pool.append(mp.call(choose.choice(BINARY), x, y))
        return pool[-1] * pool[-2]

    def f(x, y):
        out, pullback = mp.vjp(forward, x, y)
        return out, *pullback(out), mp.cast(out, "int32") * whole - 1

    shape, dtypes = (5, 67), stdlib_random.Random(seed).choices(FLOATS, k=2)
    x, y = (place(random(shape, dtype, i), device) for i, dtype in enumerate(dtypes))
    row, whole = place(random(67, dtypes[0]), device), place(random(shape, "int32") // 50, device)
    mask = place(random(shape, "float32", 7) > 0, device)
    program = mp.build(f, x, y)
    assert max(Counter(step.group for step in program.steps).values()) > 3
    assert_same_bits(program(x, y), f(x, y))
