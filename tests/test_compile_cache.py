import os

import numpy as np
import pytest

import minphi as mp
from minphi.kernels.compile.cache import cached_code
from minphi.kernels.compile.cpu import load_kernel
from tests.support import run_python


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINPHI_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_needs_no_numba(directory):
    code = "import sys, minphi as mp; print(mp.lerp([0.0], [8.0], 0.25), 'numba' in sys.modules)"
    assert [run_python(code), run_python(code)] == ["[2.] True", "[2.] False"]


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
