"""Building, replaying and differentiating do work in proportion to their size."""

import itertools
import sys

import numpy as np
import pytest

import minphi as mp
from minphi.core.regions import RegionIndex
from minphi.dispatch.libraries import region_of, watch

X = np.full(8, 0.5, "f4")


def work(function, *args):
    """The lines of Python that it runs."""
    lines, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        next(lines)
        return trace

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(previous)
    return next(lines)


def arrays(n):
    return [X.copy() for _ in range(n)]


def chain(n):
    def loss(x):
        for _ in range(n):
            x = mp.add_(mp.maximum(x * 1.0, 0.1) * 1.0, 0.001)
        return mp.sum(x)

    return mp.grad(loss)


def sgd(parameters, gradients):
    for parameter, gradient in zip(parameters, gradients, strict=True):
        mp.subtract_(parameter, mp.multiply(gradient, 0.1))


def doubled(xs):
    return [mp.add(x, x) for x in xs]


def captured(parameters, gradients):
    tensors = list(map(mp.to_tensor, gradients))
    return mp.build(lambda: ([t.numpy() for t in tensors], sgd(parameters, gradients))[1])()


def passed(*args, f=sgd, **options):
    program = mp.build(f, *args, **options)
    return program(*args), str(program)


def with_pending_gradients(n):
    pullbacks = [mp.vjp(mp.abs, x) for x in arrays(n)]
    return passed(arrays(n), arrays(n)), pullbacks


JOBS = {
    "eager gradient": lambda n: chain(n)(X),
    "built gradient": lambda n: mp.build(chain(n), X)(X),
    "many results": lambda n: mp.vjp(doubled, arrays(n))[1](arrays(n)),
    "captured": lambda n: captured(arrays(n), arrays(n)),
    "captured columns": lambda n: captured(list(np.ones((8, n), "f4").T), arrays(n)),
    "passed": lambda n: passed(arrays(n), arrays(n)),
    "passed columns": lambda n: passed(list(np.ones((8, n), "f4").T), [X] * n),
    "reused results": lambda n: passed(arrays(n), f=doubled, reuse_outputs=True),
    "pending gradients": with_pending_gradients,
}


@pytest.mark.parametrize("name", JOBS)
def test_work_is_linear(name):
    for n in 30, 240:
        JOBS[name](n)
    assert work(JOBS[name], 240) < 9 * work(JOBS[name], 30)


@pytest.mark.parametrize("kind", ["numpy", "Tensor", "torch"])
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_program_does_less_than_eager_ops(kind, is_captured):
    wrap = {"numpy": np.asarray, "Tensor": mp.to_tensor}.get(kind)
    wrap = wrap or pytest.importorskip("torch").from_numpy
    parameters, first, second = (list(map(wrap, arrays(200))) for _ in range(3))
    calls = [(), ()] if is_captured else [(parameters, first), (parameters, second)]
    program = mp.build(lambda p=parameters, g=first: sgd(p, g), *calls[0])
    program(*calls[0])
    sgd(parameters, first)
    assert work(program, *calls[1]) < work(sgd, parameters, first)
    np.testing.assert_allclose(np.asarray(parameters[-1]), 0.3, 1e-6)


def test_the_index_misses_no_overlap():
    generator, base = np.random.default_rng(0), np.zeros((6, 7, 8), "f4")

    def view():
        ends = np.sort([generator.choice(n + 1, 2, replace=False) for n in base.shape])
        part = base[tuple(slice(a, b, generator.integers(1, 4)) for a, b in ends)]
        return np.flip(part, generator.integers(3)).transpose(generator.permutation(3))

    views, index = [view() for _ in range(300)], RegionIndex()
    for number, one in enumerate(views):
        index.add(region_of(one), number)
    for one in views:
        overlapping = {i for i, other in enumerate(views) if np.shares_memory(one, other)}
        assert overlapping <= set(index.near(region_of(one)))


def test_a_write_reaches_just_its_own_among_many_watches():
    table = np.zeros((4, 50), "f4")
    watches = [watch(column) for column in table.T]
    for at in range(50):
        mp.add_(table[1:, at], 1.0)
        assert [i for i, one in enumerate(watches) if one.overwritten_by] == [at]
        watches[at] = watch(table[:, at])
    mp.add_(table[2], 1.0)
    assert all(one.overwritten_by for one in watches)
