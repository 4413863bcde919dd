"""A program whose arrays, arguments, streams or process are not as they were when it was built."""

import collections
import dataclasses
import functools
import logging
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minphi as mp
from minphi.static import program as program_module
from tests.support import assert_same, run_python, spaced

X = np.array([1.0, 2.0])


@dataclasses.dataclass
class Box:
    item: object


@dataclasses.dataclass(slots=True)
class Slotted:
    item: object


def counted(f):
    def function(*args):
        function.calls += 1
        return f(*args)

    function.calls = 0
    return function


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, spaced, lambda a: a[:, 1:]])
@pytest.mark.parametrize("is_restored", [False, True])
def test_one_changed_element_of_a_large_array_is_noticed(view, dtype, is_restored):
    def f(x):
        mask = view(np.zeros((300, 301), dtype))
        first = mp.multiply(x, mask)
        mask[-2, 1] = 1
        if is_restored:
            first = first + mp.multiply(x, mask)
            mask[-2, 1] = 0
        return first

    with pytest.raises(TypeError, match="NumPy changed"):
        mp.build(f, 1.0)


def test_a_change_between_a_views_elements_is_harmless():
    def f(x):
        table = np.zeros((2, 2))
        for i in range(2):
            table[:, i] = i + 1
            x = x * table[:, i] + np.broadcast_to(table[0, i], 2)
        return x + mp.sum(np.zeros((0, 3))[:, ::2])

    assert mp.build(f, X)(X).tolist() == [6, 8]


def test_torch_changes_or_frees_a_tensor_during_tracing():
    torch = pytest.importorskip("torch")

    def f(x, change):
        result = mp.multiply(x, mask := torch.ones(1 << 20))
        change(mask)
        return result

    with pytest.raises(TypeError, match="its library changed"):
        mp.build(f, 1.0, lambda mask: mask[7].zero_())
    with pytest.raises(RuntimeError, match="other memory"):
        mp.build(f, 1.0, lambda mask: mask.untyped_storage().resize_(0))


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: Box(2.0), lambda c: c.item, lambda c: setattr(c, "item", 3.0)),
        (lambda: Slotted(2), lambda c: c.item, lambda c: setattr(c, "item", 3)),
        (lambda: Box(Box([2])), lambda c: len(c.item.item), lambda c: c.item.item.append(1)),
        (lambda: Box({"a": 2}), lambda c: c.item["a"], lambda c: c.item.update(a=3)),
        (lambda: {1}, len, lambda c: c.add(2)),
        (lambda: bytearray(b"a"), lambda c: c[0], lambda c: c.__setitem__(0, 3)),
        (lambda: collections.deque([2]), lambda c: c[0], lambda c: c.appendleft(3)),
        (lambda: Box(np.ones(2)), lambda c: c.item * 2, lambda c: c.item.fill(3)),
        (lambda: Box(np.ones(9999)), lambda c: c.item.sum(), lambda c: c.item.put(5, 3)),
        (lambda: Box(np.ones(2)), lambda c: c.item, lambda c: setattr(c, "item", X)),
        (lambda: Box(np.float32(2)), lambda c: c.item, lambda c: setattr(c, "item", np.float32(3))),
        (lambda: functools.partial(max, [2]), lambda c: c(), lambda c: c.args[0].append(3)),
        (lambda: (lambda a: lambda: a)([2]), lambda c: c()[0], lambda c: c().insert(0, 3)),
    ],
)
def test_a_fixed_argument_that_has_changed(make, read, change):
    fixed = make()
    program = mp.build(lambda x, c: mp.multiply(x, read(c)), X, fixed)
    before = program(X, fixed)
    change(fixed)
    assert_same(program(X, fixed), X * read(fixed))
    assert (before != X * read(fixed)).any()


@pytest.mark.parametrize(("built", "given"), [(0.0, -0.0), (1, True), (1, 1.0), ((0.0,), (-0.0,))])
def test_a_fixed_argument_that_is_only_equal(built, given):
    program = mp.build(lambda x, c: mp.multiply(x, len(repr(c))), X, Box(built))
    assert_same(program(X, Box(given)), X * len(repr(Box(given))))


def test_a_function_that_changes_its_fixed_argument():
    def f(x, c):
        c.item += 1
        return mp.multiply(x, c.item)

    program = mp.build(f, X, box := Box(0))
    assert [program(X, box)[0] for _ in range(2)] == [2, 3]


def test_unchanged_objects_keep_the_program_and_their_arrays_stay_live():
    @counted
    def f(x, model, box, op):
        model.weights -= op(x) * box.item
        return mp.add(x, model.bias)

    weights, bias = np.zeros(2), np.zeros(1 << 15)[:2]
    model = types.SimpleNamespace(weights=mp.to_tensor(weights), bias=bias, table=np.ones(3))
    model.me, model.log, model.dtype = model, logging.getLogger("model"), np.dtype("f4")
    program = mp.build(f, X, model, Box(0.5), mp.abs)
    for step in range(1, 3):
        bias += 1
        mp.abs(np.ones(step + 10))
        assert_same(program(X, model, Box(0.5), mp.abs), X + step)
    assert (f.calls, weights.tolist()) == (1, [-1, -2])


AB, BA = collections.namedtuple("AB", "a b"), collections.namedtuple("BA", "b a")


@pytest.mark.parametrize(
    ("f", "built", "given"),
    [
        (lambda d: mp.subtract(*d.values()), {"a": X, "b": X}, {"b": 0 * X, "a": X}),
        (lambda d: mp.subtract(d["a"], d["b"]), {"a": X, "b": X}, {"b": 0 * X, "a": X}),
        (lambda d: mp.multiply(d[1], len(repr(*d))), {1: X}, {True: X}),
        (lambda t: mp.subtract(t[0].a, t[0].b), [AB(X, X)], [BA(0 * X, X)]),
        (lambda t: mp.multiply(t[0], 1 + isinstance(t, list)), (X,), [X]),
    ],
)
def test_other_containers(f, built, given):
    program = mp.build(traced := counted(f), built)
    for argument in given, built, given, given:
        assert_same(program(argument), f(argument))
    assert traced.calls == 2


def test_len_of_a_traced_tensor():
    def mean(x):
        return mp.sum(x) / len(x)

    assert mp.build(mean, X)(X) == 1.5
    assert mp.build(mp.grad(mean), X)(X).tolist() == mp.grad(mean)(X).tolist() == [0.5, 0.5]
    with pytest.raises(TypeError, match=r"build: len\(\) of .* no axes"):
        mp.build(lambda x: len(mp.sum(x)), X)


def test_overlap_is_checked_again_when_arguments_move():
    base = np.zeros(8)
    program = mp.build(lambda a, b, c: mp.add_(a, b + c + base[6:]), X, X, X)
    program(base[:2], X, X)
    for arguments in (base[:2], X, base[1:3]), (base[5:7], X, X), (base[:4:2], X, base[2:4]):
        with pytest.raises(ValueError, match="shares memory"):
            program(*arguments)
    assert base.tolist() == [2, 4, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    "move", [lambda t: t.share_memory_(), lambda t: t.untyped_storage().resize_(0)]
)
def test_a_view_of_a_torch_tensor_that_has_moved(move, is_captured):
    tensor = pytest.importorskip("torch").ones(4)
    view = mp.to_tensor(tensor)
    arguments = () if is_captured else (view,)
    program = mp.build(lambda x=view: x * 2, *arguments)
    assert_same(program(*arguments), np.full(4, 2, "f4"))
    move(tensor)
    with pytest.raises(RuntimeError, match="memory"):
        program(*arguments)


def test_torch_tensors_go_straight_to_every_kind_of_step():
    torch = pytest.importorskip("torch")

    @mp.register_kernel("abs", dtypes="float32", override=True)
    def plain(ctx, x, out):
        np.abs(x, out=out)

    def f(x, y, z, rate):
        return mp.add_(x, y), mp.abs(x), mp.cast(y, "float64"), mp.multiply(mp.add(z, x), rate), z

    z = np.ones(3, "f4")
    program = mp.build(f, torch.ones(3), torch.ones(3), z, 0.5)
    for y in torch.ones(3), -torch.arange(3.0), torch.arange(6.0)[::2], torch.ones(3) * 2:
        x = torch.zeros(3)
        got, want = program(x, y, z, 2), f(torch.zeros(3), y, z, 2.0)
        assert got[0] is x and got[4] is z and x._version
        torch.testing.assert_close(got[:4], want[:4])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_may_call_a_program_that_another_thread_was_running():
    code = """
        import os, signal, threading, numpy as np, minphi as mp
        parent, inside, leave = os.getpid(), threading.Event(), threading.Event()

        @mp.register_kernel("abs", dtypes="int8")
        def waiting(ctx, x, out):
            if os.getpid() == parent:
                inside.set()
                leave.wait()
            np.abs(x, out=out)

        x = np.full(1, -3, np.int8)
        program = mp.build(mp.abs, x)
        threading.Thread(target=program, args=(x,)).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(program(x)[0]))
        leave.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code) == "3"


def test_threads_on_their_own_default_streams_get_their_own_buffers(monkeypatch):
    gpu = types.SimpleNamespace(current_stream=lambda: 2, stream=lambda _: threading.get_ident())
    for name in "get_backend", "gpu_backend":
        monkeypatch.setattr(program_module, name, lambda device: gpu)
    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(program_module._stream_on, "gpu").result()
        assert theirs != program_module._stream_on("gpu")
