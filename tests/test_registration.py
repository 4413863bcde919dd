import numpy as np
import pytest

import minphi as mp
from tests.support import FLOATS, assert_same, random, run_python


def test_a_kernel_for_a_new_dtype():
    x = np.array([[9, 2, 5]], np.uint8)

    @mp.register_kernel("kthvalue", backend="cpu", dtypes=["uint8"])
    def kthvalue_u8(ctx, x, k, axis, keepdim, out, indices):
        assert (ctx.stream, ctx.scratch(3, "int64").shape) == (None, (3,))
        indices[...] = np.argsort(x, axis, kind="stable").take(k - 1, axis)
        out[...] = np.sort(x, axis).take(k - 1, axis)

    try:
        assert [out.tolist() for out in mp.kthvalue(x, 2)] == [[5], [2]]
        record = mp.explain("kthvalue", x, 2).kernel
        assert record in mp.list_kernels("kthvalue", dtype="uint8")
        assert (record.backend, record.layout) == ("CPU", "ALL_LAYOUT")
        assert "test_registration.py:" in record.source
    finally:
        mp.unregister_kernel(kthvalue_u8)
    assert mp.explain("kthvalue", x, 2).kernel.source.startswith("minphi.kernels")
    with pytest.raises(ValueError, match="is not registered"):
        mp.unregister_kernel(kthvalue_u8)


def test_overrides_stack_and_unwind_in_any_order():
    def filling(value):
        return mp.register_kernel("add", dtypes="float32", override=True)(
            lambda _, x, y, out: out.fill(value)
        )

    def result():
        return float(mp.add(np.float32(1), 1))

    assert result() == 2
    first, second = filling(10), filling(20)
    assert (result(), len(mp.list_kernels("add", "CPU", dtype="float32"))) == (20, 1)
    mp.unregister_kernel(first)
    assert result() == 20
    mp.unregister_kernel(second)
    assert result() == 2


def test_a_taken_key_names_both_sources_and_registers_nothing():
    with pytest.raises(ValueError, match=r"test_registration.py:\d+.*formulas:add.*override=True"):
        mp.register_kernel("add", dtypes=["int8", "float32"])(lambda ctx, x, y, out: None)
    assert not mp.list_kernels("add", dtype="int8")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"op": "ad"}, ValueError, "did you mean 'add'"),
        ({"backend": "TPU"}, ValueError, "unknown backend 'TPU'"),
        ({"layout": "NWHC"}, ValueError, "unknown layout"),
        ({"dtypes": []}, ValueError, "is empty"),
        ({"dtypes": ["int9"]}, TypeError, "not supported"),
        ({}, TypeError, r"parameters \(ctx, x, y, out\)"),
    ],
)
def test_bad_registrations(arguments, error, message):
    with pytest.raises(error, match=message):
        mp.register_kernel(**{"op": "add", "dtypes": ["int8"]} | arguments)(lambda ctx, x: None)


def test_a_plain_kernel_gets_promoted_inputs_and_none_for_unwanted_outputs():
    @mp.register_kernel("multiply_grad", dtypes="float32", override=True)
    def kernel(ctx, x, y, out_grad, x_grad, y_grad):
        assert [(a.dtype, a.shape) for a in (x, y, x_grad)] == [
            ("f4", (2,)),
            ("f4", ()),
            ("f4", (2,)),
        ]
        assert y_grad is None
        x_grad[...] = out_grad * y

    x_grad, _ = mp.multiply_grad(np.ones(2, "f2"), 3, np.ones(2, "f4"), wanted=(True, False))
    assert_same(x_grad, np.full(2, 3, "f2"))


def test_a_plain_kernel_in_place_aliases_nothing_and_may_fail_harmlessly():
    @mp.register_kernel("add", dtypes="int8")
    def kernel(ctx, x, y, out):
        out.fill(0)
        if y < 0:
            raise RuntimeError("negative")
        out += x + y

    x = np.array([1, 2], np.int8)
    with pytest.raises(RuntimeError):
        mp.add_(x, -1)
    assert mp.add_(x, 1).tolist() == [2, 3]


def test_importing_and_listing_load_neither_numba_nor_cuda():
    code = """
        import sys, threading, minphi as mp
        assert mp.list_kernels("lerp", backend="gpu")
        loaded = {name.partition(".")[0] for name in sys.modules}
        heavy = {"numba", "llvmlite", "cuda", "torch", "rich", "yaml"}
        print(loaded & heavy, threading.active_count())
    """
    assert run_python(code) == "set() 1"


def test_an_njit_kernel():
    import numba

    @mp.register_kernel("abs", dtypes="int8")
    @numba.njit
    def kernel(ctx, x, out):
        out[:] = np.abs(x)

    assert mp.abs(np.array([-2], np.int8)).tolist() == [2]


def test_a_half_kernel_gets_an_unrounded_number():
    mp.register_kernel("multiply", dtypes="float16", override=True)(
        lambda _, x, y, out: np.multiply(x, y, out=out)
    )
    assert mp.multiply(np.full(1, 2.0**-10, "f2"), 2.0**17).tolist() == [128]


def test_parameters_out_of_order_are_refused():
    with pytest.raises(TypeError, match=r"parameters \(ctx, x, y, out\)"):
        mp.register_kernel("add", dtypes="int8")(lambda ctx, out, x, y: None)


def test_a_bound_method_can_be_unregistered():
    class Kernels:
        def absolute(self, ctx, x, out): ...

    kernels = Kernels()
    mp.register_kernel("abs", dtypes="int8")(kernels.absolute)
    mp.unregister_kernel(kernels.absolute)
    assert not mp.list_kernels("abs", dtype="int8")


def test_a_kernel_that_returns_its_result_is_told_to_store_it():
    mp.register_kernel("abs", dtypes="int16")(lambda ctx, x, out: np.abs(x))
    with pytest.raises(TypeError, match=r"abs: .* out\[\.\.\.\] = result"):
        mp.abs(np.arange(-50, 50, dtype=np.int16))


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_njit_kernel_serves_every_float_dtype(dtype):
    import numba

    from minphi import half

    @numba.njit
    def add(x, y, out):
        for i in range(out.shape[0]):
            half.store(out, (i, 0), half.load(x, (i, 0)) + half.load(y, (i, 0)))

    @mp.register_kernel("add", dtypes=dtype, override=True)
    def kernel(ctx, x, y, out):
        add(*map(half.view, (x, y, out)))

    x, y = random((99, 1), dtype), random((99, 1), dtype, 1)
    assert_same(mp.add(x, y), x + y)


def test_an_njit_kernel_for_a_half_type_is_pointed_to_the_helpers():
    import numba

    with pytest.raises(TypeError, match=r"abs: .*minphi\.half\.view"):
        mp.register_kernel("abs", dtypes="float16")(numba.njit(lambda ctx, x, out: None))
