"""Seeded random functions give the same bits built and eager."""

import random as stdlib_random

import numpy as np
import pytest

import minphi as mp
from tests.support import channels_last, random

BINARY = ["add", "subtract", "multiply", "maximum"]


def random_function(seed, captured):
    """Of (a, b, c, rate). The same seed makes the same choices at every call."""

    def differentiable(choose, pool, rate):
        x, y = choose.choice(pool), choose.choice([*pool, captured, rate, 0.5])
        kind = choose.randrange(8)
        if kind == 0:
            return mp.lerp(x, y, rate)
        if kind == 1 and x.shape:
            return mp.kthvalue(x, (x.shape[-1] + 1) // 2, keepdim=True)[0]
        if kind == 2 and x.shape:
            return mp.sum(x, choose.randrange(len(x.shape)), True) * 0.25
        if kind == 3:
            return mp.cast(mp.cast(x, "float16"), "float32")
        return mp.call(choose.choice(BINARY), x, y)

    def function(a, b, c, rate):
        choose, pool = stdlib_random.Random(seed), [a, b, c]

        def loss(*parameters):
            inner = list(parameters)
            for _ in range(3):
                inner.append(differentiable(choose, inner, rate))
            return mp.sum(inner[-1])

        for _ in range(14):
            kind = choose.random()
            if kind < 0.25:
                target = choose.choice([*pool, captured])
                fitting = [
                    v for v in pool if np.broadcast_shapes(v.shape, target.shape) == target.shape
                ]
                operand = choose.choice([*fitting, 0.75, 1 - rate])
                mp.call(choose.choice(["add_", "multiply_"]), target, operand)
            elif kind < 0.35:
                pool += mp.grad(loss, (0, 1))(choose.choice(pool), choose.choice(pool))
            else:
                pool.append(differentiable(choose, pool, rate))
        return pool[-1], *choose.sample(pool, 2)

    return function


def bits(array):
    return type(array), getattr(array, "device", None), array.shape, np.asarray(array).tobytes()


@pytest.mark.parametrize("where", ["cpu", "mock", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(24))
def test_built_and_eager_agree(seed, where, mock):
    def arguments(turn):
        a, b, c = (random(s, "float32", turn + len(s)) for s in [(2, 3, 4, 8), (4, 8), (3, 1, 1)])
        a = channels_last(a) if seed % 4 == 0 else a
        # Some operands stay on the host.
        placed = mp.to_tensor(a, where), mp.to_tensor(b, where)
        return (*(placed if where != "cpu" or seed % 2 else (a, b)), c, 0.25 + turn / 8)

    if where == "mock" and seed % 2:  # so that native and fallback steps alternate
        mp.register_kernel("add", "mock", dtypes="float32")(
            lambda _, x, y, out: np.add(x, y, out=out)
        )
    ours, theirs = (mp.to_tensor(random((8,), "float32"), where) for _ in range(2))
    with mp.fallback("error" if where == "gpu" else "allow"), np.errstate(all="ignore"):
        program = mp.build(random_function(seed, ours), *arguments(0))
        calls = []
        for turn in range(3):
            built, eager = arguments(turn), arguments(turn)
            calls.append(
                (
                    (*program(*built), *built[:3]),
                    (*random_function(seed, theirs)(*eager), *eager[:3]),
                )
            )
    for got, want in calls:
        assert list(map(bits, got)) == list(map(bits, want)), program
    assert bits(ours) == bits(theirs)
