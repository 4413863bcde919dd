import math
import os
from functools import wraps

import numpy as np
import pytest

import minphi as mp
from minphi.kernels.compile.cache import cached_code, fingerprint
from minphi.kernels.compile.cpu import load_kernel
from tests.support import run_python


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINPHI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_needs_no_numba(directory):
    code = """
        import sys, minphi as mp
        @mp.elementwise
        def f(x):
            while x < 2: x *= 2  # so that Numba compiles it
            return x
        print(mp.kthvalue(f([3.0, 1.0]), 1)[0], 'numba' in sys.modules)
    """
    assert [run_python(code), run_python(code)] == ["2.0 True", "2.0 False"]


def test_a_traced_formula_needs_no_numba_even_at_first(directory):
    code = "import sys, minphi as mp; print(mp.lerp([0.0], [8.0], 0.25), 'numba' in sys.modules)"
    assert run_python(code) == "[2.] False"


def test_new_sizes_and_ranks_compile_nothing():
    def call(shape):
        x, y = np.ones(shape, np.float32), np.ones((*shape[:-1], 1), np.float32)
        mp.multiply_grad(x, y, mp.multiply(x, y))

    call((2, 3))
    before = load_kernel.cache_info().currsize
    for shape in [(7, 11), (5, 6, 129), (2, 300_000), (90_000, 2)]:
        call(shape)
    assert load_kernel.cache_info().currsize == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_or_unprotected_entry_is_replaced(damage, directory):
    cached_code("key", lambda: b"first")
    assert cached_code("key", lambda: b"unused") == b"first"
    damage(*directory.iterdir())
    assert cached_code("key", lambda: b"second") == b"second"
    assert (cached_code("key", lambda: b"unused"), len(os.listdir(directory))) == (b"second", 1)


def test_a_directory_that_cannot_be_made_costs_only_time(directory):
    directory.write_text("a file")
    assert cached_code("key", lambda: b"code") == b"code"


def test_the_key_follows_constants_and_helpers(directory):
    def formula(helper):
        return lambda x: helper(x)

    assert cached_code(formula(lambda x: x + 1), lambda: b"one") == b"one"
    assert cached_code(formula(lambda x: x + 2), lambda: b"two") == b"two"
    assert cached_code(formula(lambda x: x + 1), lambda: b"unused") == b"one"


def test_the_key_follows_numbas_settings(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cached_code("key", lambda: b"plain") == b"plain"
    for name in ("NUMBA_OPT", "NUMBA_LOOP_VECTORIZE", "NUMBA_CUDA_DEBUGINFO", "NUMBA_YET_TO_COME"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "0")
            assert cached_code("key", name.encode) == name.encode()
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert cached_code("key", lambda: b"unused") == b"plain"
    (tmp_path / ".numba_config.yaml").write_text("opt: 0")
    assert cached_code("key", lambda: b"unused") == b"NUMBA_OPT"


@pytest.mark.parametrize(
    ("level", "change"),
    [
        ("3", "import numba; numba.config.LOOP_VECTORIZE = 0"),
        ("2", "del os.environ['NUMBA_OPT']"),
        ("0", "pass"),  # unoptimised code holds its helpers' addresses
    ],
)
def test_code_that_is_for_one_process_is_not_kept(level, change, directory):
    code = f"""
        import os, minphi as mp
        def double(x): return 2 * x
        @mp.elementwise
        def f(x):
            while x < 2: x = double(x)  # so that Numba compiles it
            return x + 1
        @mp.elementwise
        def earlier(x):
            while x < 2: x += 1
            return x
        earlier([1.0])
        entries = os.listdir({str(directory)!r})
        {change}
        print(f([1.0]), os.listdir({str(directory)!r}) == entries)
    """
    assert run_python(code, NUMBA_OPT=level) == "[3.] True"


def test_values_that_print_alike_have_different_keys():
    values = [math.nan, -math.nan, 0.0, -0.0, 0, False, "0", np.float32(0), np.zeros((), "f4")]
    values += [np.float64(0.1), np.float64(0.1 + 1e-16), math.exp, wraps(math.exp)(lambda x: x)]
    with np.printoptions(legacy="1.13"):
        assert len(set(map(fingerprint, values))) == len(values)


def test_kernels_compile_with_the_jit_disabled(directory):
    code = """
        import math, numba, numpy as np, minphi as mp
        from minphi import half
        @numba.njit
        def double(x): x = half.view(x); half.store(x, 0, 2 * half.load(x, 0))
        @mp.elementwise
        def f(x): return round(math.exp(x)) % 2
        double(x := np.float16([1.5]))
        big = np.arange(300_000.0)
        print(x, f(1.0), mp.sum(big), mp.kthvalue(big, 3)[0], numba.config.DISABLE_JIT)
    """
    assert run_python(code, NUMBA_DISABLE_JIT="1") == "[3.] 1.0 44999850000.0 2.0 1"


def test_a_formula_is_compiled_again_under_new_settings(directory):
    code = """
        import os, numpy as np, minphi as mp
        TABLE = np.arange(4.0)
        @mp.elementwise
        def look_up(x): return TABLE[int(x)]
        look_up(np.ones(2))
        if %s:
            look_up(1.0)
            os.environ["NUMBA_BOUNDSCHECK"] = "1"
            print(look_up(np.array([1.0, 0, 4, 0])[::2]))
    """
    run_python(code % False)
    assert run_python(code % True) == "[ 1. nan]"
