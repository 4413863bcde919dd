import math
import pickle
from collections import deque
from functools import partial

import numpy as np
import pytest

import minphi as mp
from tests.support import AXPY, FLOATS, assert_same, place, random, shifted, spaced, view_on

SHAPES = [(), (1,), (0, 3), (5,), (3, 7), (4099,), (33, 65), (2, 3, 4, 5), (70_001,)]


def tensors(device, dtype="float32", seed=0, shapes=SHAPES):
    return [place(random(shape, dtype, seed + i), device) for i, shape in enumerate(shapes)]


def assert_all_same(got, want):
    assert len(got) == len(want)
    for one, other in zip(got, want, strict=True):
        assert type(one) is type(other)
        assert_same(one, other)


def launches(*arguments, **named):
    with mp.profile() as profile:
        mp.foreach(*arguments, **named)
    return len(profile.events)


@pytest.mark.parametrize("dtype", FLOATS)
def test_it_has_the_bits_of_a_loop(device, dtype):
    xs, ys = tensors(device, dtype), tensors(device, dtype, 50)
    want = [mp.lerp(x, y, 0.3) for x, y in zip(xs, ys, strict=True)]
    for _ in range(2):
        assert_all_same(mp.foreach(mp.lerp, xs, tuple(ys), 0.3), want)
    returned = mp.foreach(mp.lerp_, xs, ys, weight=0.3)
    assert type(returned) is list and list(map(id, returned)) == list(map(id, xs))
    assert_all_same(xs, want)


def test_a_list_takes_a_few_launches(device):
    xs = tensors(device, shapes=[(n, 3) for n in range(1, 300)])
    want = [np.asarray(x) * 2 for x in xs]
    assert launches(mp.multiply_, xs, 2.0) == 1
    for x, expected in zip(xs, want, strict=True):
        assert_same(x, expected)
    with mp.profile() as profile:
        mp.foreach(mp.multiply_, xs, 2.0)
    assert "multiply_" in str(profile) and "foreach of 299" in str(profile)


def test_lists_may_mix_dtypes_strides_and_broadcasts(device):
    rng, xs, ys = np.random.default_rng(0), [], []
    views = [lambda a: a, shifted, spaced, lambda a: a.T.copy().T]
    for i in range(120):
        shape = tuple(rng.integers(1, 40, rng.integers(1, 4)))
        dtype = ["float32", "bfloat16", "int32"][i % 3]
        xs.append(place(views[i % 4](random(shape, dtype, i)), device))
        other = [shape, shape[-1:], (), shape, None][i % 5]
        ys.append(3 if other is None else place(views[i // 4 % 4](random(other, dtype)), device))
    want = list(map(mp.multiply, xs, ys))
    assert_all_same(mp.foreach(mp.multiply, xs, ys), want)
    assert launches(mp.multiply_, xs, ys) < 30
    assert_all_same(xs, want)


def test_large_strided_items(device):
    bases = [random((2100, 2001), "float32"), random((300, 1100), "float32"), random(9, "float32")]
    xs = [place(base.T, device) for base in bases]
    assert_all_same(mp.foreach(mp.add, xs, 1.5), [mp.add(x, 1.5) for x in xs])


def test_lists_may_mix_devices(device, mock):
    xs = [*tensors(device), *tensors("cpu"), mp.to_tensor([1.0, 2.0], "MOCK")]
    with mp.fallback("allow"):
        assert_all_same(mp.foreach(mp.tanh, xs), list(map(mp.tanh, xs)))


def test_several_outputs_and_values_for_each_item(device):
    def state():
        return [tensors(device, seed=seed) for seed in (0, 20, 40)] + [
            list(map(mp.abs, tensors(device, seed=60)))
        ]

    count, ours, theirs = len(SHAPES), state(), state()
    steps = [np.array(i + 1.0, np.float32) for i in range(count)]  # as torch's optimizers keep them
    for step, lr, decay in (
        (3, 0.01, 0.1),
        (steps, np.float32(0.02), [i % 3 / 10 for i in range(count)]),
        (list(range(1, count + 1)), [1 / (9 + i) for i in range(count)], 0.0),
    ):
        result = mp.foreach(mp.adamw_, *ours, step, lr, beta1=0.8, weight_decay=decay)
        for i, item in enumerate(zip(*theirs, strict=True)):
            own = [v[i] if isinstance(v, list) else v for v in (step, lr, decay)]
            mp.adamw_(*item, *own[:2], beta1=0.8, weight_decay=own[2])
        assert result._fields == ("param", "moment1", "moment2")
        assert result.moment2[3] is ours[3][3]
        for got, want in zip(ours, theirs, strict=True):
            assert_all_same(got, want)
    assert launches(mp.adamw_, *ours, steps, lr, weight_decay=[0.1] * count) <= 3


def test_a_users_formula(device):
    @mp.elementwise(outputs={"p": None, "moved": "bool"})
    def nudge(p, g, mask=None, lr=0.5):
        step = lr * math.tanh(g) if mask is None or mask else 0.0
        return p - step, step != 0

    ps, gs = tensors(device), tensors(device, seed=9)
    masks = [None if i % 2 else place(np.asarray(g) > 0, device) for i, g in enumerate(gs)]
    masks[0] = None
    want = list(map(nudge, ps, gs, masks))
    for op in (nudge, pickle.loads(pickle.dumps(nudge)), "nudge", nudge.inplace):
        got = mp.foreach(op, ps, gs, masks)
        assert_all_same(got.p, [one.p for one in want])
        assert_all_same(got.moved, [one.moved for one in want])
    assert_all_same(ps, got.p)


def test_an_opaque_formula(device):
    @mp.elementwise
    def halve_below_one(x):
        while abs(x) > 1:
            x /= 2
        return x

    xs = tensors(device)
    assert_all_same(mp.foreach(halve_below_one, xs), list(map(halve_below_one, xs)))


def test_keywords_casts_and_gradient_ops(device):
    xs = tensors(device)
    outs = [None if i % 2 else mp.abs(x) for i, x in enumerate(xs)]
    got = mp.foreach(partial(mp.clip, min=-0.5), xs, out=outs)
    assert_all_same(got, [mp.clip(x, -0.5) for x in xs])
    assert all(out is None or out is one for out, one in zip(outs, got, strict=True))
    assert_all_same(mp.foreach(mp.cast, xs, "bfloat16"), [mp.cast(x, "bfloat16") for x in xs])
    flags = [bool(i % 2) for i in range(len(xs))]
    assert_all_same(mp.foreach(mp.gelu, xs, flags), list(map(mp.gelu, xs, flags)))
    assert_all_same(mp.foreach(mp.gelu, xs[4], flags), [mp.gelu(xs[4], flag) for flag in flags])
    scale = place(random((), "float32"), device)
    x_grads, y_grads = mp.foreach(mp.multiply_grad, xs, scale, xs, wanted=(False, True))
    assert x_grads == [None] * len(xs)
    assert_all_same(y_grads, [mp.multiply_grad(x, scale, x, wanted=(False, True))[1] for x in xs])


def test_out_for_several_outputs():
    @mp.elementwise(outputs=("total", "gap"))
    def both(x, y):
        return x + y, x - y

    xs = [np.float32([10]), np.float32([20])]
    totals, gaps = result = mp.foreach(both, xs, 1.0)
    for y, out in (2, result), (3, list(zip(totals, gaps, strict=True))), (4, (totals, None)):
        mp.foreach(both, xs, y, out=out)
        assert np.ravel(result).tolist() == [10 + y, 20 + y, 10 - min(y, 3), 20 - min(y, 3)]


def test_empty_lists():
    assert mp.foreach(mp.add_, [], 1.0) == []
    assert mp.foreach(mp.adamw, [], [], [], [], 1) == ([], [], [])


@pytest.mark.parametrize("seed", range(12))
def test_aliased_items_run_in_a_loops_order(device, seed):
    rng, base = np.random.default_rng(seed), random(60 if seed % 2 else 600, "float32")

    def run(apply):
        memory = base.copy()
        tensor = mp.to_tensor(memory, device)
        for starts in rounds:  # the same signature each time, at other addresses
            columns = [
                [view_on(tensor, memory, memory[at::step][:8]) for at in row] for row in starts
            ]
            apply(*columns)
        return np.asarray(tensor)

    step, grid = 1 + seed % 3 // 2, 8 if seed % 4 else 1
    rounds = rng.integers(0, (len(base) - 16) // grid, (3, 2, 25)) * grid
    got = run(lambda xs, ys: mp.foreach(mp.lerp_, xs, ys, 0.25))
    assert_same(got, run(lambda xs, ys: list(map(partial(mp.lerp_, weight=0.25), xs, ys))))


def test_one_target_may_serve_every_item(device):
    total, parts = place(np.zeros(5, np.float32), device), tensors(device, shapes=[(5,)] * 7)
    assert all(one is total for one in mp.foreach(mp.add_, total, parts))
    assert_same(total, sum(map(np.asarray, parts)))


def test_a_list_that_repeats_takes_a_launch_for_each_round(device):
    xs = [place(np.zeros(n, np.float32), device) for n in range(1, 40)]
    assert launches(mp.add_, xs * 3, 1.0) == 3
    assert all((np.asarray(x) == 3).all() for x in xs)


def read_only(size):
    array = np.zeros(size, np.float32)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (np.zeros(3, np.float32), np.ones(4, np.float32), ValueError, "broadcast"),
        (np.zeros(3, np.float32), np.ones((2, 3), np.float32), ValueError, "has shape"),
        (read_only(3), np.ones(3, np.float32), ValueError, "read-only"),
        (np.zeros(3, np.int32), np.ones(3, np.float32), TypeError, "cast it"),
        (np.zeros(3, np.int32), 2**40, ValueError, "does not fit"),
        (np.zeros(3, np.float32), "one", TypeError, "not numeric"),
        (np.zeros(3, np.float32), None, TypeError, "is None"),
        (1.0, 1.0, TypeError, "cannot be written"),
    ],
)
def test_a_faulty_item_raises_before_anything_is_written(x, y, error, message, is_imported):
    first, other = np.zeros(3, np.float32), [1, 1, 1] if is_imported else np.ones(3, np.float32)
    mp.foreach(mp.add_, [first.copy(), first.copy()], [other, other])
    mp.foreach(mp.add_, [first.copy(), np.zeros(3, np.int32)], [other, 1])
    with pytest.raises(error, match=f"foreach: item 1: add.*{message}"):
        mp.foreach(mp.add_, [first, x], [other, y])
    assert not first.any()


def test_targets_that_share_memory_are_refused_first():
    p, g, m, v = ([np.ones(3, np.float32) for _ in range(2)] for _ in range(4))
    with pytest.raises(ValueError, match=r"item 1: .*shares memory"):
        mp.foreach(mp.adamw_, p, g, m, [v[0], m[1]], 1)
    assert (p[0] == 1).all()


def test_bad_arguments():
    xs = [np.zeros(2, np.float32)] * 2
    with pytest.raises(ValueError, match="argument 1 has 2, y has 3"):
        mp.foreach(mp.add_, xs, y=[1.0] * 3)
    with pytest.raises(TypeError, match="no argument is a list"):
        mp.foreach(mp.abs, xs[0])
    for container in iter(xs), deque(xs), dict(enumerate(xs)).values():
        with pytest.raises(TypeError, match=r"argument 2 is a \w+; pass list\(\) of it"):
            mp.foreach(mp.add_, xs, container)
    with pytest.raises(TypeError, match="is not an op"):
        mp.foreach(lambda x: mp.abs(x) + 1, xs)
    for op in (mp.softmax, mp.sum):
        with pytest.raises(TypeError, match="not an elementwise op"):
            mp.foreach(op, xs)
    with pytest.raises(TypeError, match=r"item 1: gelu.*approximate"):
        mp.foreach(mp.gelu, xs, [True, "tanh"])
    with pytest.raises(TypeError, match="weight"):
        mp.foreach(mp.lerp, xs, xs)
    assert not xs[0].any()


def test_a_users_kernel_takes_its_items(load):
    ops, seen = load(AXPY), []

    @mp.register_kernel("axpy", dtypes=["float32"])
    def axpy(ctx, x, y, alpha, out):
        out[...] = alpha * x + y

    xs = tensors("cpu")
    assert_all_same(mp.foreach(ops.axpy, xs, xs, 2.0), [ops.axpy(x, x, 2.0) for x in xs])
    want = mp.foreach(mp.add, xs, xs)

    @mp.register_kernel("add", dtypes=["float32"], when=lambda x: x.ndim == 2)
    def matrices(ctx, x, y, out):
        seen.append(x.shape)
        np.add(x, y, out=out)

    assert_all_same(mp.foreach(mp.add, xs, xs), want)
    assert seen == [shape for shape in SHAPES if len(shape) == 2]


def test_check_numerics_names_the_item():
    xs = [np.ones(2, np.float32), np.zeros(2, np.float32)]
    mp.foreach(mp.log, xs)
    with mp.check_numerics(), pytest.raises(FloatingPointError, match="item 1: log"):
        mp.foreach(mp.log, xs)


def test_under_grad_and_build(device):
    def f(xs):
        return mp.sum(mp.add(*mp.foreach(mp.multiply, xs, [xs[0], 3.0])))

    xs = tensors(device, shapes=[(4,), (4,)])
    for gradient in (mp.grad(f), mp.build(mp.grad(f), xs)):
        first, second = gradient(xs)
        assert_same(first, 2 * np.asarray(xs[0]))
        assert_same(second, np.full(4, 3, np.float32))


def test_a_pending_gradient_notices_a_write():
    x, y = np.ones(3, np.float32), np.ones(3, np.float32)
    _, pullback = mp.vjp(lambda x: x * y, x)
    mp.foreach(mp.add_, [y.copy(), y], 1.0)
    with pytest.raises(RuntimeError, match="add_ has overwritten"):
        pullback(x)


def test_100_000_tensors(device):
    memory = np.arange(300_000, dtype=np.float32)
    tensor = mp.to_tensor(memory.copy(), device)
    base = np.asarray(tensor) if device == "cpu" else memory
    xs = [view_on(tensor, base, row) for row in base.reshape(-1, 3)]
    assert launches(mp.add_, xs, 1.0) == 1
    assert_same(tensor, memory + 1)
