import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minphi as mp
from minphi.dispatch.fallback import current_policy


@pytest.fixture
def x(mock):
    return mp.to_tensor(np.array([3, -1, 2], np.float32), "mock")


def test_by_default_it_warns_once_at_the_callers_line(x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = x + x
        mp.add(x, 1.0)
    (warning,) = caught
    assert (warning.category, warning.filename) == (mp.FallbackWarning, __file__)
    assert "add: no kernel for (MOCK, NCHW, float32)" in str(warning.message)
    assert (out.device, out.numpy().tolist()) == ("mock", [6, -2, 4])


def test_the_policy_applies_to_a_call_that_is_already_planned(x, mock):
    with mp.fallback("allow"):
        mp.abs(x)
    copies = mock.downloads
    with mp.fallback("error"), pytest.raises(mp.KernelNotFoundError, match="fallback: off"):
        mp.abs(x)
    assert mock.downloads == copies


def test_only_what_the_kernel_reads_is_copied(x, mock):
    before = mock.uploads
    with mp.fallback("allow"):
        mp.add_grad(x, x, x, wanted=(True, False))
    assert (mock.downloads, mock.uploads - before) == (1, 1)


def test_a_kernel_of_the_devices_own_needs_no_fallback(x, mock):
    mp.register_kernel("add", backend="mock", dtypes="float32")(
        lambda ctx, x, y, out: np.add(x, y, out=out)
    )
    with mp.fallback("error"):
        out = mp.add(x, np.ones(3, np.float32)) + 1
    assert mock.downloads == 0
    assert out.numpy().tolist() == [5, 1, 4]


def test_selection_never_changes_the_dtype(mock):
    with pytest.raises(
        mp.KernelNotFoundError, match=r"\(MOCK, NCHW, uint8\).*\(CPU, NCHW, uint8\)"
    ):
        mp.abs(mp.to_tensor(np.ones(2, np.uint8), "mock"))


def test_the_policy_belongs_to_its_thread_and_task():
    async def within(policy):
        with mp.fallback(policy):
            await asyncio.sleep(0)
            return current_policy()

    async def both():
        return await asyncio.gather(within("allow"), within("error"))

    assert asyncio.run(both()) == ["allow", "error"]
    with mp.fallback("error"), ThreadPoolExecutor() as pool:
        assert pool.submit(current_policy).result() == "warn"


def test_the_environment_sets_the_default(x, monkeypatch):
    monkeypatch.setenv("MINPHI_FALLBACK", "error")
    with pytest.raises(mp.KernelNotFoundError):
        mp.abs(x)
    monkeypatch.setenv("MINPHI_FALLBACK", "never")
    with pytest.raises(ValueError, match="MINPHI_FALLBACK='never'"):
        mp.abs(x)
    with pytest.raises(ValueError, match="allow, warn, error"):
        mp.fallback("quiet")


def test_two_accelerators_are_an_error(x):
    mp.register_backend(mp.testing.MockBackend("OTHER"))
    with pytest.raises(ValueError, match="x is on mock and y is on other"):
        mp.add(x, x.to("other"))


@pytest.mark.parametrize("name", ["cpu", "GPU", "cuda", "auto", "a:b"])
def test_a_backend_cannot_take_a_reserved_name(name):
    with pytest.raises(ValueError, match="register_backend"):
        mp.register_backend(mp.testing.MockBackend(name))
