import os
import shutil
import tempfile
import textwrap
from contextlib import suppress

import hypothesis
import numpy as np
import pytest

import minphi as mp
from minphi.backends.pool import Pool
from minphi.cli.main import main
from minphi.core import tuned
from minphi.core.devices import as_device, get_backend
from minphi.dispatch import fallback
from minphi.infermeta import RULES

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--exact-allocations",
        action="store_true",
        help="no pooling and no rounding, so that compute-sanitizer sees every tensor's bounds",
    )


def pytest_configure(config):
    if "MINPHI_CACHE_DIR" not in os.environ:
        directory = os.environ["MINPHI_CACHE_DIR"] = tempfile.mkdtemp(prefix="minphi-test-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    os.environ.pop("MINPHI_FALLBACK", None)
    os.environ.pop("MINPHI_TUNING", None)
    if config.getoption("--exact-allocations"):
        os.environ["MINPHI_POOL_MB"] = "0"
        Pool.size_class = lambda self, nbytes: max(nbytes, 1)


@pytest.fixture(autouse=True)
def gpu_tests_need_a_gpu_and_never_fall_back(request):
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    if as_device("auto", "tests") != "gpu":
        pytest.skip("no usable GPU")
    with mp.fallback("error"):
        yield


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Outputs start as NaN bits, so that a reused block cannot hide an unwritten element."""
    backend = get_backend(request.param)
    allocator = backend.allocator

    def poisoning_allocator(meta):
        allocate, nbytes = allocator(meta), meta.nbytes

        def poisoned():
            buffer = allocate()
            if nbytes:
                backend.copy_to_device(backend.address(buffer), np.full(nbytes, 0xFF, np.uint8))
            return buffer

        return poisoned

    monkeypatch.setattr(backend, "allocator", poisoning_allocator)
    mp.KernelFactory.invalidate()
    yield request.param
    mp.KernelFactory.invalidate()


@pytest.fixture
def mock():
    fallback._warned.clear()
    return mp.register_backend(mp.testing.MockBackend("MOCK"))


@pytest.fixture(autouse=True)
def registry_is_restored(monkeypatch):
    monkeypatch.setattr(tuned, "_table", {})
    rules = dict(RULES)
    with suppress(InterruptedError), mp.KernelFactory.undone_on_error():
        yield
        raise InterruptedError
    RULES.clear()
    RULES.update(rules)


@pytest.fixture
def load(tmp_path):
    """`mp.load_ops` on text."""

    def load(text, name="my.yaml", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return mp.load_ops(path, **options)

    return load


@pytest.fixture
def command(capsys):
    def command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return command


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda_or_cpu(request):
    """A device of torch's."""
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    return request.param
