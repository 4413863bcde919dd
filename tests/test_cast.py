import numpy as np
import pytest

from minphi.core.dtypes import BFLOAT16, DTYPES
from tests.support import FLOATS, assert_same, run, run_python

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTEGERS = [name for name in DTYPES if "int" in name]


@pytest.mark.parametrize("other", DTYPES)
def test_to_and_from_every_dtype(other, device):
    for dtype in ("float32", "int64"):
        x = np.array([0, 1, 2, 100, 127] * 7, dtype)
        (there,) = run("cast", device, x, other)
        assert_same(there, x.astype(DTYPES[other]))
        assert_same(run("cast_grad", device, x, there)[0], there.astype(dtype))


@pytest.mark.parametrize(
    ("source", "target"), [(FLOATS[i % 4], name) for i, name in enumerate(INTEGERS + INTEGERS[1:4])]
)
def test_float_to_integer_saturates(source, target, device):
    limits = np.iinfo(target)
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.75, -2.75, limits.max + 1.0])
    want = [0, limits.max, limits.min, limits.max, limits.min, 2, max(-2, limits.min), limits.max]
    assert_same(run("cast", device, x.astype(DTYPES[source]), target)[0], np.array(want, target))


def test_to_bool(device):
    x = np.array([0, -0.0, np.nan, 0.25, 256], np.float32)
    assert_same(run("cast", device, x, bool)[0], x.astype(bool))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_every_half_value_and_every_midpoint(half, device):
    values = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[half])
    wide = values.astype(np.float32)
    assert_same(run("cast", device, values, "float32")[0], wide)
    midpoints = wide[:-1] / 2 + wide[1:] / 2
    x = np.concatenate(
        [midpoints, np.nextafter(midpoints, np.inf), np.nextafter(midpoints, -np.inf)]
    )
    assert_same(run("cast", device, x, half)[0], x.astype(DTYPES[half]))


def test_float64_to_half_rounds_once(device):
    x = np.array([1 + 2.0**-11 + 2.0**-40, -1 - 3 * 2.0**-11 + 2.0**-40, 1e300, 1e-300, np.nan])
    assert_same(run("cast", device, x, "float16")[0], x.astype(np.float16))
    x = np.array([1 + 2.0**-8 + 2.0**-40])
    assert_same(run("cast", device, x, "bfloat16")[0], np.array([1 + 2.0**-7], BFLOAT16))


def test_a_cpu_without_avx_or_half_instructions():
    code = """
        import numpy as np, minphi as mp
        np.seterr(all="ignore")
        halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
        wide = halves.astype(np.float32)
        np.testing.assert_array_equal(mp.cast(halves, "float32"), wide)
        middle = wide[:-1] / 2 + wide[1:] / 2
        x = np.concatenate([wide, middle, np.nextafter(middle, 0), middle * 1.00001, wide * 2])
        np.testing.assert_array_equal(mp.cast(x, "float16"), x.astype(np.float16))
        rows = np.random.default_rng(0).integers(-300, 300, (3, 1001)).astype(np.float32)
        np.testing.assert_allclose(mp.elementwise_pow(np.abs(rows), 1.5), np.abs(rows) ** 1.5, 1e-6)
        short = rows[:, :999].reshape(-1, 3).astype(np.float16)
        np.testing.assert_array_equal(mp.add(short, short[:, :1]), short + short[:, :1])
        print(all(mp.kthvalue(rows, 400)[1] == np.argsort(rows, kind="stable")[:, 399]))
    """
    assert run_python(code, NUMBA_CPU_NAME="generic") == "True"
