"""Several kernels for one key: conditions, handing over, and `prefer`."""

import asyncio
import pickle
import re
import threading

import numpy as np
import pytest

import minphi as mp
from minphi.core.factory import KernelFactory
from minphi.eager.apply import apply
from minphi.extension.shipping import pack, unpack
from tests.support import AXPY, ROOT, assert_same, channels_last, place, random, run_python

X = np.array([3, 1, 2], np.float32)


def marking(value, op="abs", **options):
    """Registers a kernel that fills its last output, so that a result shows which one ran."""

    def mark(ctx, *arguments):
        arguments[-1][...] = value

    return mp.register_kernel(op, **{"dtypes": "float32"} | options)(mark)


def passing(op, log, name, **options):
    def hand_over(ctx, *arguments):
        log.append(name)
        return ctx.next()

    return mp.register_kernel(op, name=name, **{"dtypes": "float32"} | options)(hand_over)


def test_the_newest_whose_condition_holds_runs():
    marking(7, name="long", when=lambda x: x.size > 2)
    short = marking(8, name="vector", when=lambda x: x.ndim == 1 and x.size < 4)
    assert [mp.abs(x).flat[0] for x in (X, X[None], X[None, :2])] == [8, 7, 3]
    mp.unregister_kernel(short)
    assert mp.abs(X)[0] == 7


def test_what_a_condition_sees_and_how_often():
    seen = []
    marking(0, "kthvalue", when=lambda x, k, device: seen.append((x, k, device)))
    x = np.ones((4, 6), np.float32)[:, ::2]
    for _ in range(2):
        mp.kthvalue(x, 2), mp.explain("kthvalue", x, 2), mp.build(lambda x: mp.kthvalue(x, 2), x)
        mp.kthvalue(mp.to_tensor(x), 2)
    ((info, k, device),) = seen
    assert (info.shape, info.strides, info.ndim, info.size, k) == ((4, 3), (6, 2), 2, 12, 2)
    assert info.dtype == "float32" and device.name and device.multiprocessors >= 1
    mp.kthvalue(x, 3)
    assert len(seen) == 2


def test_a_float_attribute_that_a_condition_reads_is_in_the_signature(load):
    axpy = load(AXPY).axpy
    marking(1, "axpy")
    assert axpy(X, X, 1.0)[0] == 1
    marking(2, "axpy", name="unit", when=lambda alpha: alpha == 1)
    assert [axpy(X, X, alpha)[0] for alpha in (1.0, 0.5, 1.0, np.nan)] == [2, 1, 2, 1]


def test_default_when(load):
    marking(7, name="shy", default_when=lambda x: x.size > 5)
    assert (mp.abs(X)[0], mp.abs(np.ones(9, "f4"))[0]) == (3, 7)
    with mp.prefer(abs="shy"):
        assert mp.abs(X)[0] == 7
    marking(9, dtypes="int8", default_when=lambda: False)
    assert mp.abs(X.astype("i1"))[0] == 9
    marking(5, dtypes="int8", name="shy", default_when=lambda: False)
    assert mp.abs(X.astype("i1"))[0] == 5
    assert "but so is every other's" in repr(mp.explain("abs", X.astype("i1")))


def test_a_cell_can_be_run_again():
    for value in (7, 8):
        marking(value, name="mine")
        marking(value + 2, when=lambda x: x.ndim == 2)
    assert (mp.abs(X)[0], mp.abs(X[None])[0, 0]) == (8, 10)
    names = [record.name for record in mp.list_kernels("abs", "cpu", dtype="float32")]
    assert names == ["built-in", "mine", "mark"]


def test_plain_kernels_keep_their_rules():
    marking(7, dtypes="int8", when=lambda x: x.ndim == 2)
    marking(8, dtypes="int8")  # which needs no override, and does not hide the fast path
    assert (mp.abs(X.astype("i1"))[0], mp.abs(X.astype("i1")[None])[0, 0]) == (8, 7)
    for op in ("abs", "kthvalue"):
        with pytest.raises(ValueError, match=f"{op}: cannot register.*override=True"):
            marking(9, op)
    marking(9, "kthvalue", override=True)
    assert mp.kthvalue(np.ones(1 << 17, "f4"), 5).indices == 9
    assert [r.name for r in mp.list_kernels("kthvalue", "cpu", dtype="float32")] == ["mark"]


def test_a_users_kernel_does_not_replace_a_built_in_of_its_name():
    passing("kthvalue", log := [], "quickselect")
    assert mp.kthvalue(X, 1).values == 1 and log == ["quickselect"]


@pytest.mark.parametrize("way", ["next", "NotImplemented"])
def test_handing_over_by_the_values(way):
    @mp.register_kernel("kthvalue", dtypes="float32", when=lambda x, k: k == 1 and x.ndim == 1)
    def smallest(ctx, x, k, axis, keepdim, out, indices):
        if np.isnan(x).any():
            return ctx.next() if way == "next" else NotImplemented
        indices[...], out[...] = x.argmin(), x.min()

    with_nan = np.array([np.nan, 5, 4], np.float32)
    program = mp.build(lambda x: mp.kthvalue(x, 1), X)
    with mp.profile() as p:
        for function in (program, lambda x: mp.kthvalue(x, 1)):
            assert [function(x)[1] for x in (X, with_nan, X)] == [1, 2, 1]
    handed = [(e.handed_from, e.kernel) for e in p.events if e.handed_from]
    assert handed == [("smallest", "quickselect")] * 2 and len(p.events) == 8
    assert re.search(r"kthvalue +quickselect +2 .* ms +smallest", p.table())
    assert re.search(r"kthvalue +smallest +6 ", p.table())


@pytest.mark.parametrize("layout", ["ALL_LAYOUT", "STRIDED", "NHWC"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_chain_of_hand_overs_gives_the_built_ins_bits(layout, dtype, device):
    x, y = channels_last(random((2, 3, 4, 5), dtype)), random((3, 1, 1), "float16", 1)

    def results():
        a, b = place(x.copy("K"), device), place(y, device)
        found = [mp.lerp(a, b, 0.1), *mp.multiply_grad(a, b, a)]
        found += [mp.multiply_grad(a, b, a, wanted=(False, True))[1], mp.lerp_(a, b, 0.1)]
        return list(map(np.asarray, found))

    wanted, log = results(), []
    for op in ("lerp", "multiply_grad"):
        passing(op, log, "first", backend=device, dtypes=dtype)
        passing(op, log, "second", backend=device, dtypes=dtype, layout=layout)
    for got, want in zip(results(), wanted, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, 2e-3 if got.shape == y.shape else 0)
    assert log == ["second", "first"] * 4


def test_a_number_is_not_rounded_to_half_on_its_way_down_a_chain():
    def note(ctx, x, y, out):
        out[...] = y.dtype.itemsize

    mp.register_kernel("add", dtypes="float16", name="last")(note)
    passing("add", [], "first", dtypes="float16")
    assert mp.add(X.astype("f2"), 0.1)[0] == 4


def test_an_override_can_wrap_the_built_in():
    kept = []

    @mp.register_kernel("abs", dtypes="float32", override=True)
    def doubled(ctx, x, out):
        ctx.next()
        out *= 2
        kept.append(ctx)

    assert mp.abs(-X).tolist() == [6, 2, 4]
    with pytest.raises(RuntimeError, match="abs: its kernel has returned"):
        kept[0].next()


def test_with_nothing_left_the_target_is_untouched():
    passing("add", [], "only", dtypes="int8")
    with pytest.raises(mp.KernelNotFoundError, match=r"add: no kernel.*only handed the call over"):
        mp.add_(x := X.astype("i1"), 1)
    assert x.tolist() == [3, 1, 2]
    marking(0, dtypes="int8", when=lambda: False)
    with pytest.raises(mp.KernelNotFoundError, match="the `when` of mark is false"):
        mp.abs(x)


def test_a_plug_ins_kernels_fall_back(mock):
    marking(7, backend="mock", when=lambda x, device: x.ndim == 2 and device.name == "MockBackend")
    passing("abs", log := [], "unsure", backend="mock", when=lambda x: x.ndim == 3)
    inputs = [mp.to_tensor(-X.reshape(shape), "mock") for shape in (3, (1, 3), (1, 1, 3))]
    with mp.fallback("allow"), mp.profile() as p:
        assert [mp.abs(x).numpy().flat[0] for x in inputs] == [3, 7, 3] and log == ["unsure"]
    assert sum(event.fallback for event in p.events) == 2
    with mp.fallback("error"), pytest.raises(mp.KernelNotFoundError, match="fallback: off"):
        mp.abs(inputs[2])
    with mp.fallback("error"), mp.prefer(abs="built-in"):  # which is no reason to fall back
        assert mp.abs(inputs[1]).numpy()[0, 0] == 7


def test_prefer_nests_and_stays_in_its_thread_or_task():
    marking(7, name="old"), marking(8, name="new"), marking(9, name="never", when=lambda: False)
    with mp.prefer(abs="old"):
        with mp.prefer(add="built-in"):
            assert mp.abs(X)[0] == 7
        with mp.prefer(abs="never"):
            assert mp.abs(X)[0] == 8
        program, found = mp.build(mp.abs, X), []
        (thread := threading.Thread(target=lambda: found.append(mp.abs(X)[0]))).start()
        thread.join()
    assert (found, mp.abs(X)[0], program(X)[0]) == ([8], 8, 7)

    async def task(name):
        with mp.prefer(abs=name):
            await asyncio.sleep(0)
            return mp.abs(X)[0]

    async def both():
        return await asyncio.gather(task("old"), task("built-in"))

    assert asyncio.run(both()) == [7, 3]


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: mp.prefer(kthvalue="blok"), ValueError, "no kernel named 'blok'.*block"),
        (lambda: mp.prefer(kthvalu="block"), Exception, "unknown op 'kthvalu'"),
        (lambda: marking(0, when=lambda y: True), TypeError, "abs: `when` takes 'y'"),
        (lambda: marking(0, when=lambda x, /: True), TypeError, "abs: `when` cannot be given x"),
        (lambda: marking(0, default_when=True), TypeError, "default_when=True is not a function"),
        (lambda: marking(0, name=""), TypeError, "abs: name='' is no name"),
    ],
)
def test_bad_arguments_change_nothing(act, error, message):
    before = mp.list_kernels()
    with pytest.raises(error, match=message):
        act()
    assert mp.list_kernels() == before


def test_a_condition_that_raises():
    marking(7, "add", name="wide", when=lambda x: x.shape[1] > 2)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"add: the `when` of the kernel wide at .*IndexError"):
            mp.add_(x := X.copy(), 1.0)
    assert x.tolist() == [3, 1, 2] and mp.add(X[None], 1.0)[0, 0] == 7


def test_explain_gives_each_candidates_reason():
    marking(0, name="older"), marking(0, name="shy", default_when=lambda: False)
    marking(0, name="wide", when=lambda x: x.ndim == 2), marking(0, name="new\nline")
    text = repr(explained := mp.explain("abs", X))
    assert (
        explained.kernel.name == "new\nline"
        and "runs (CPU, ALL_LAYOUT, float32) new\\nline" in text
    )
    rows = [" ".join(line.split()) for line in text.splitlines()]
    for reason in (
        "older lost: new\\nline is newer",
        "shy lost: its `default_when` is false",
        "wide lost: its `when` is false",
    ):
        assert any(reason in row for row in rows)
    with mp.prefer(abs="shy"):
        text = repr(mp.explain("abs", X))
    assert "chosen: it is preferred" in text and "lost: shy is preferred" in text


@pytest.mark.parametrize("shape", [(), (5, 1), (9, 20), (3, 1024), (2, 20000), (200, 17000)])
def test_every_algorithm_of_kthvalue_is_right_wherever_it_is_eligible(shape, device):
    x = np.round(random(shape, "float32"), 1)
    tensor = mp.to_tensor(x, device)
    names, ran = {r.name for r in mp.list_kernels("kthvalue", device)}, set()
    for k in {1, (n := shape[-1] if shape else 1), (n + 1) // 2}:
        want = np.argsort(np.atleast_1d(x), kind="stable")[..., k - 1]
        for name in names:
            with mp.prefer(kthvalue=name):
                ran.add(mp.explain("kthvalue", tensor, k).kernel.name)
                assert_same(mp.kthvalue(tensor, k).indices, want)
    limits = {"bracket": n >= 1024, "network": n <= 64, "shared": n > 8192}
    assert ran == {name for name in names if limits.get(name, True)}


def test_check_op_tries_a_kernel_only_where_its_condition_holds():
    @mp.register_kernel("abs", dtypes="float32", when=lambda x: x.shape == (7,))
    def seven(ctx, x, out):
        out[:7] = np.abs(x[:7]) + wrong

    wrong, example = 0, np.arange(-3.5, 3)
    assert "seven" in [r.name for r in mp.testing.check_op("abs", example, backend="cpu")]
    with pytest.warns(UserWarning, match="abs: seven was not checked"):
        assert "seven" not in [r.name for r in mp.testing.check_op("abs", X, backend="cpu")]
    wrong = 1
    with pytest.raises(AssertionError, match=r"abs \(CPU, ALL_LAYOUT, float32\) seven at"):
        mp.testing.check_op("abs", example, backend="cpu")


def test_backward_ops_under_torch(cuda_or_cpu):
    torch, backend, log = pytest.importorskip("torch"), cuda_or_cpu.replace("cuda", "gpu"), []
    passing("abs_grad", log, "shy", backend=backend, default_when=lambda: False)
    x = torch.tensor([-2.0, 3], device=cuda_or_cpu, requires_grad=True)
    compiled = torch.compile(mp.abs, backend="aot_eager", dynamic=True)
    for function in (mp.abs, compiled):
        function(x).sum().backward()
        loss, before = function(x).sum(), len(log)
        with mp.prefer(abs_grad="shy"):
            loss.backward()
        assert len(log) == before + 1
    assert x.grad.tolist() == [-4, 4] and len(log) == 2


def test_conditions_under_torch_compile_with_dynamic_shapes():
    torch = pytest.importorskip("torch")
    marking(7, when=lambda x: x.shape[0] % 4 == 0)
    compiled = torch.compile(
        lambda x: mp.abs(x) + 1, backend="aot_eager", dynamic=True, fullgraph=True
    )
    assert [compiled(-torch.ones(n))[0].item() for n in (4, 5, 8, 7)] == [8, 2, 8, 2]


def test_dask_keeps_the_preference_of_the_call():
    da = pytest.importorskip("dask.array")
    marking(7, name="shy", default_when=lambda: False)
    with mp.prefer(abs="shy"):
        lazy = mp.abs(da.from_array(X, 2))
    assert lazy.compute().tolist() == [7] * 3


def test_a_spec_loaded_again_keeps_named_kernels(load):
    load(AXPY), marking(1, "axpy"), marking(2, "axpy", name="unit", when=lambda alpha: alpha == 1)
    axpy = load(AXPY).axpy
    marking(3, "axpy")
    assert [axpy(X, X, alpha)[0] for alpha in (1.0, 2.0)] == [2, 3]
    assert len(KernelFactory.op("axpy").kernels) == 2


def test_conditions_travel_with_a_pickle(load, tmp_path):
    axpy, fill = load(AXPY).axpy, lambda value: lambda ctx, x, y, alpha, out: out.fill(value)
    mp.register_kernel("axpy", dtypes="float64")(fill(1))
    mp.register_kernel("axpy", dtypes="float64", name="unit", when=lambda alpha: alpha == 1)(
        fill(2)
    )
    (path := tmp_path / "op").write_bytes(pickle.dumps(axpy))
    code = f"import pickle; f = pickle.load(open({str(path)!r}, 'rb'))"
    code += "; print(f(0.0, 0.0, 1.0), f(0.0, 0.0, 3.0))"
    assert run_python(code) == "2.0 1.0"


@pytest.mark.parametrize("options", [{"name": "doubled"}, {"override": True}])
def test_a_wrapper_that_a_worker_has_too_runs_once(options):
    mp.register_kernel("abs", dtypes="float32", **options)(doubled)
    assert apply(unpack("abs", pack(KernelFactory.op("abs"))), (X,)).tolist() == [6, 2, 4]


def doubled(ctx, x, out):
    ctx.next()
    out *= 2


def test_a_format_2_pickle():
    ops = pickle.loads((ROOT / "tests/data/ops_format_2.pickle").read_bytes())
    assert [ops.stored_scale(np.ones(2), alpha).tolist() for alpha in (0.0, 3.0)] == [
        [7, 7],
        [3, 3],
    ]


def stored_scale(ctx, x, alpha, out):
    """The stored pickle names this kernel and the next two functions."""
    out[...] = alpha * x


def stored_sevens(ctx, x, alpha, out):
    out[...] = 7


def stored_condition(alpha):
    return alpha == 0
