"""Contexts, streams and captures, on a model of the CUDA driver with several cards."""

import gc
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import minphi as mp
from minphi.core import devices
from minphi.core.devices import as_device, get_backend
from tests.test_dlpack_flags import flags_of

pytest.importorskip("numba_cuda")
cu = pytest.importorskip("cuda.bindings.driver")

SIDE = 0x5000


class Driver:
    """Card n has the context 100 + n, and the addresses from (n + 1) << 40."""

    def __init__(self):
        self.majors, self.busy, self.retained, self.current = [9, 9], set(), [], 0
        self.ids, self.capturing, self.log = {SIDE: 1}, set(), []
        self.addresses, self.queries_need_context = itertools.count(0, 1 << 30), False

    def functions(self):
        functions = {
            "cuInit": lambda flags: None,
            "cuDeviceGetCount": lambda: len(self.majors),
            "cuDeviceGet": lambda index: index,
            "cuDeviceGetName": lambda size, card: b"Card",
            "cuDeviceTotalMem": lambda card: 1 << 36,
            "cuDriverGetVersion": lambda: 13000,
            "cuDeviceGetAttribute": lambda what, n: self.majors[n] if "MAJOR" in what.name else 1,
            "cuDevicePrimaryCtxRetain": self.retain,
            "cuCtxGetCurrent": lambda: self.current,
            "cuCtxSetCurrent": lambda context: setattr(self, "current", context),
            "cuCtxSynchronize": lambda: self.on("wait"),
            "cuPointerGetAttributes": self.ordinal,
            "cuMemAllocAsync": lambda *_: ((self.current - 99) << 40) + next(self.addresses),
            "cuMemFreeAsync": lambda pointer, stream: self.on("free", stream),
            "cuMemsetD32Async": lambda *arguments: self.on("set", arguments[-1]),
            "cuMemcpyHtoDAsync": lambda *arguments: self.on("copy", arguments[-1]),
            "cuMemcpyDtoHAsync": lambda *arguments: self.on("copy", arguments[-1]),
            "cuStreamCreate": lambda flags: self.ids.setdefault(0x6000, 0x6000),
            "cuStreamDestroy": lambda stream: self.ids.pop(stream),
            "cuStreamGetId": lambda stream: self.on("id", stream) or self.ids[stream],
            "cuStreamSynchronize": lambda stream: self.on("wait for", stream),
            "cuStreamIsCapturing": lambda s: cu.CUstreamCaptureStatus(int(s in self.capturing)),
            "cuStreamBeginCapture": lambda stream, mode: self.capturing.add(stream),
            "cuStreamEndCapture": lambda stream: self.capturing.remove(stream) or 1,
            "cuStreamWaitEvent": lambda stream, *_: self.on("follow", stream),
            "cuGraphLaunch": lambda graph, stream: self.on("graph", stream),
        }
        trivial = "EventCreate EventRecord EventDestroy GraphInstantiate GraphDestroy"
        return functions | {f"cu{n}": lambda *_: 1 for n in [*trivial.split(), "GraphExecDestroy"]}

    def on(self, what, stream=0):
        assert self.current, f"{what} with no context"
        assert stream in (0, 1, *self.ids), f"{what} on a destroyed stream"
        assert stream not in self.capturing, f"{what} breaks the capture"
        assert not (what == "wait" and self.capturing), "a wait breaks the capture"
        self.log.append((what, self.current, stream))

    def retain(self, card):
        if card in self.busy:
            return cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE
        self.retained.append(card)
        return 100 + card

    def ordinal(self, count, attributes, pointer):
        if self.queries_need_context and not self.current:
            return cu.CUresult.CUDA_ERROR_INVALID_CONTEXT
        return [(pointer >> 40) - 1 if "ORDINAL" in attributes[0].name else 0]

    def waits(self):
        return sum(what == "wait" for what, *_ in self.log)


@pytest.fixture
def driver(monkeypatch):
    def bound(function):
        def call(*arguments):
            result = function(*arguments)
            return (result, None) if isinstance(result, cu.CUresult) else (0, result)

        return call

    fake, opened = Driver(), {}
    for name, function in fake.functions().items():
        monkeypatch.setattr(cu, name, bound(function))
    monkeypatch.setattr(devices, "_opened", opened)
    for library in ("torch", "cupy"):
        monkeypatch.delitem(sys.modules, library, raising=False)
    mp.KernelFactory.invalidate()
    yield fake
    opened.clear()
    mp.KernelFactory.invalidate()
    gc.collect()  # while the fake is still in place


class Producer:
    def __init__(self, card=0, size=4, stream=None):
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": ((card + 1) << 40, False),
            "shape": (size,),
            "typestr": "|u1",
            "stream": stream,
        }


@pytest.mark.parametrize("before", [0, 100, 77])
def test_a_second_card_leaves_the_first_and_the_thread_alone(driver, before):
    driver.current = before
    assert mp.to_tensor(np.ones(4), "gpu:1").device == "gpu:1"
    assert mp.to_tensor(Producer(card=1)).device == "gpu:1"
    mp.release_memory()
    assert (driver.retained, driver.current) == ([1], before)
    assert {context for _, context, _ in driver.log} == {101}


@pytest.mark.parametrize("fault", ["old", "busy"])
@pytest.mark.parametrize("queries_need_context", [False, True])
def test_an_unfit_first_card_spoils_no_other(driver, fault, queries_need_context):
    driver.queries_need_context = queries_need_context
    driver.majors[0], driver.busy = (6, set()) if fault == "old" else (9, {0})
    with pytest.raises(mp.DeviceError, match=r"gpu(:0)? is unusable"):
        get_backend("gpu")
    assert mp.to_tensor(Producer(card=1)).device == as_device("auto", "test") == "gpu:1"
    assert driver.retained == [1]


def test_with_no_fit_card_auto_is_the_cpu(driver):
    driver.majors = [6, 6]
    assert (as_device("auto", "test"), driver.retained) == ("cpu", [])
    with pytest.raises(mp.DeviceError, match="gpu:2 does not exist"):
        get_backend("gpu:2")


@pytest.mark.parametrize("other", [0, 100, 77])
def test_a_graph_launches_in_its_own_context(driver, other):
    from minphi.backends.cuda.graph import Graph

    seen = []
    graph = Graph(get_backend("gpu:1"), ["step"], [lambda: seen.append(driver.current)])
    driver.current = other
    for moved in ([], [0]):
        graph.launch(moved)
    assert [entry for entry in driver.log if entry[0] == "graph"] == [("graph", 101, 0)] * 2
    assert (seen, driver.current) == ([101, 101], other)


@pytest.mark.parametrize("owner", ["torch", "cupy", "ours", "producer", "consumer"])
def test_retired_memory_waits_until_a_capture_is_over(driver, monkeypatch, owner):
    from minphi.interop.producers import PRODUCERS

    gpu, tensor = get_backend("gpu"), mp.to_tensor(np.ones(4), "gpu")
    stream = SimpleNamespace(cuda_stream=SIDE, ptr=SIDE)
    cuda = SimpleNamespace(is_initialized=lambda: True)
    cuda.current_stream = cuda.get_current_stream = lambda index: stream
    if owner in ("torch", "cupy"):
        monkeypatch.setitem(sys.modules, owner, SimpleNamespace(cuda=cuda))
    mp.to_tensor(Producer(size=300 << 20))
    driver.capturing.add(SIDE)
    with gpu.use_stream(SIDE if owner == "ours" else 0):
        if owner == "consumer":
            tensor.__dlpack__(stream=SIDE)
        else:
            PRODUCERS.imported(Producer(stream=SIDE if owner == "producer" else None), "x")
    driver.capturing.clear()
    assert driver.waits() == 0
    mp.to_tensor(Producer())
    assert (driver.waits(), gpu.context.retired) == (1, [])


@pytest.mark.parametrize("limit", [0, 1 << 30])
def test_memory_outlives_its_stream(driver, limit):
    gpu = get_backend("gpu")
    with gpu.use_stream(SIDE):
        gpu.pool.limit = limit
        blocks = [gpu.allocate(1000) for _ in range(2)]
    del driver.ids[SIDE], blocks
    mp.release_memory()
    assert driver.log[-4:] == [(what, 100, 0) for what in ("wait", "free", "free", "wait")]


def test_a_live_stream_frees_what_its_pool_lets_go(driver):
    gpu = get_backend("gpu")
    with gpu.use_stream(SIDE):
        gpu.pool.limit = 0
        for _ in range(5):
            gpu.allocate(1000)
    assert (driver.log.count(("free", 100, SIDE)), driver.waits()) == (4, 0)


def test_a_reused_handle_first_waits_for_the_old_stream(driver):
    gpu = get_backend("gpu")
    stream = gpu.external_stream(SIDE, lambda device, nbytes: gpu.stream(0).pool.take(nbytes))
    for identity, waits in [(1, 0), (1, 0), (2, 1), (2, 1)]:
        driver.ids[SIDE] = identity
        with gpu.using(stream):
            pass
        assert driver.waits() == waits


def test_exports_from_a_gpu_say_whether_they_copied(driver):
    tensor = mp.to_tensor(np.ones(4), "gpu")
    assert flags_of(tensor) == flags_of(tensor, stream=SIDE) == flags_of(tensor, stream=-1) == 0
    assert flags_of(tensor, dl_device=(1, 0)) == flags_of(tensor, dl_device=(1, 0), copy=True) == 2
    assert driver.log.count(("follow", 100, SIDE)) == 1
