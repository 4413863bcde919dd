"""Users' own GPU kernels, in `cuda.jit` and CuPy."""

import numpy as np
import pytest

import minphi as mp
from minphi.core.devices import get_backend
from tests.support import FLOATS, assert_same, place, random

cuda = pytest.importorskip("numba.cuda") if pytest.importorskip("numba_cuda") else None
pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size")


def register_abs(dtypes, **options):
    @cuda.jit
    def absolute(x, out):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = -x[i] if x[i] < 0 else x[i]

    @mp.register_kernel("abs", backend="GPU", dtypes=dtypes, override=True, **options)
    def launch(ctx, x, out):
        assert ctx.scratch((2, 3), "float32").shape == (2, 3)
        flat = (x, out) if x.ndim == 1 else (x.ravel(), out.reshape(-1))
        if x.size:
            absolute[(x.size + 255) // 256, 256, ctx.stream](*flat)

    return absolute


def register_cupy_abs():
    cupy = pytest.importorskip("cupy")

    @mp.register_kernel("abs", backend="GPU", dtypes="float32", override=True)
    def absolute(ctx, x, out):
        assert cupy.cuda.get_current_stream().ptr == int(ctx.stream)
        cupy.abs(cupy.asarray(x), out=cupy.asarray(out))


def test_a_cuda_jit_kernel_needs_a_function_that_launches_it():
    with pytest.raises(TypeError, match=r"abs: .*kernel\[grid, block, ctx.stream\]"):
        mp.register_kernel("abs", "GPU", dtypes="int8")(cuda.jit(lambda ctx, x, out: None))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "register", [lambda: register_abs(["float32", "int16"]), register_cupy_abs]
)
def test_a_kernel_passes_the_check_and_follows_the_stream(register):
    from minphi.backends.cuda.driver import cu

    register()
    assert mp.testing.check_op("abs", backend="gpu")
    gpu, x = get_backend("gpu"), random((1 << 24,), "float32")
    stream = int(gpu.context.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    with gpu.use_stream(stream):
        tensor = mp.to_tensor(x, "gpu")
        for _ in range(20):
            tensor = mp.abs(tensor * -2)
        assert_same(tensor, np.abs(x) * 2**20)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [2, 8])
def test_a_strided_kernel_sees_the_strides(step):
    register_abs("float32", layout="STRIDED")
    x = random((640,), "float32")[::step]
    assert_same(mp.abs(place(x, "gpu")), np.abs(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_one_kernel_serves_every_float_dtype(dtype):
    from minphi import half

    @cuda.jit
    def add(x, y, out):
        i = cuda.grid(1)
        if i < out.size:
            half.store(out, i, half.load(x, i) + half.load(y, i))

    @mp.register_kernel("add", "GPU", dtypes=dtype, override=True)
    def launch(ctx, x, y, out):
        add[1, 128, ctx.stream](*map(half.view, (x, y, out)))

    x, y = random((99,), dtype), random((99,), dtype, 1)
    assert_same(mp.add(place(x, "gpu"), y), x + y)


@pytest.mark.gpu
def test_the_check_catches_a_missing_bounds_test():
    @cuda.jit
    def absolute(x, out):
        out[cuda.grid(1)] = abs(x[cuda.grid(1)])

    mp.register_kernel("abs", "GPU", dtypes="int8")(lambda c, x, out: absolute[1, 32](x, out))
    with pytest.raises(AssertionError, match="writes past the end of out"):
        mp.testing.check_op("abs", np.ones(5, np.int8), backend="gpu")
