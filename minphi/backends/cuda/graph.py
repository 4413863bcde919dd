"""A CUDA graph whose kernels can be pointed at other memory between launches.

To update a step, it is simply run again: on a `_Recorder`, a launch rewrites the graph's node.
"""

import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.driver import DriverFunction, checked, cu
from minphi.backends.cuda.stream import Stream
from minphi.backends.pool import Pool
from minphi.core.backend import Memory
from minphi.core.errors import DeviceError


class _Recorder(Stream):
    """Captures for `home`, the stream that will run the graph."""

    def __init__(self, backend: CudaBackend, home: Stream) -> None:
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        super().__init__(backend.context, int(backend.context.call(cu.cuStreamCreate, flags)))
        scratch: list[Memory] = []  # which the graph's kernels use at every launch

        def acquire(size: int) -> int:
            scratch.append(home.pool.take(home.pool.size_class(size)))
            return scratch[-1].pointer

        self.pool = Pool(acquire, lambda pointer: None, precision=7)
        self.pool.limit = sys.maxsize  # a block that it let go would be acquired again


class Graph:
    def __init__(
        self, backend: CudaBackend, names: Sequence[str], steps: Sequence[Callable[[], object]]
    ) -> None:
        """The steps are captured at the first launch."""
        self._backend, self._names, self._steps = backend, names, steps
        self._executable: cu.CUgraphExec | None = None
        self._nodes: list[list[cu.CUgraphNode]] = []  # for each step, those of our own launches
        # One for each of the steps' launches and each thread that has rewritten it.
        self._parameters: dict[tuple[int, int, int], cu.CUDA_KERNEL_NODE_PARAMS] = {}

    def launch(self, moved: Collection[int]) -> None:
        """`moved` are the steps whose operands are not where they were at the last launch."""
        context = self._backend.context
        # Unlike a kernel, a graph would launch without complaint on another context's stream 0.
        if not context.is_current():
            with context.current():
                return self.launch(moved)
        if self._executable is None:
            self._capture()
        if moved:
            self._run(moved, self._rewrite_node)
        checked(cu.cuGraphLaunch, self._executable, self._recorder.handle)

    def launch_singly(self) -> None:
        """For a stream that is itself being captured. The program must outlive that capture."""
        if self._executable is None:
            for step in self._steps:
                step()
        else:
            self._run(range(len(self._steps)), cu.cuLaunchKernelEx)

    def _run(self, positions: Iterable[int], launch: DriverFunction) -> None:
        thread, recorder = self._backend.thread, self._recorder
        previous, thread.stream, recorder.launch = thread.stream, recorder, launch
        try:
            for position in positions:
                self._pending = iter(self._nodes[position])
                self._steps[position]()
        finally:
            thread.stream, recorder.launch = previous, cu.cuLaunchKernelEx

    def _capture(self) -> None:
        thread, call = self._backend.thread, self._backend.context.call
        home = thread.stream
        recorder = _Recorder(self._backend, home)
        self._recorder: _Recorder = recorder
        recorder.launch, self._nodes = self._add_node, []
        # Relaxed, so that a kernel may compile and load, and other threads may go on as usual.
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(cu.cuStreamBeginCapture, recorder.handle, mode)
        try:
            thread.stream = recorder
            for name, step in zip(self._names, self._steps, strict=True):
                self._nodes.append([])
                self._capture_step(name, step)
        except BaseException:
            with suppress(DeviceError):
                call(cu.cuGraphDestroy, call(cu.cuStreamEndCapture, recorder.handle))
            raise
        else:
            graph = call(cu.cuStreamEndCapture, recorder.handle)
        finally:
            thread.stream, recorder.launch = home, cu.cuLaunchKernelEx
            call(cu.cuStreamDestroy, recorder.handle)
            recorder.handle = home.handle
            vars(recorder).pop("for_numba", None)
        weakref.finalize(self, cu.cuGraphDestroy, graph).atexit = False
        self._executable = call(cu.cuGraphInstantiate, graph, 0)
        weakref.finalize(self, cu.cuGraphExecDestroy, self._executable).atexit = False

    def _capture_step(self, name: str, step: Callable[[], object]) -> None:
        try:
            step()
        finally:
            status = self._backend.context.call(cu.cuStreamIsCapturing, self._recorder.handle)
            if status != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
                raise DeviceError(
                    f"{name}: its kernel did something that a CUDA graph cannot hold; "
                    "register it without capturable=True"
                )

    def _add_node(self, *launch: object) -> tuple[int]:
        checked(cu.cuLaunchKernelEx, *launch)
        dependencies = cu.cuStreamGetCaptureInfo(self._recorder.handle)[4]
        self._nodes[-1].append(cu.CUgraphNode(int(dependencies[0])))
        return (0,)

    def _rewrite_node(self, config: object, function: object, _: int, extra: int) -> tuple[int]:
        key = id(config), id(function), extra
        if (parameters := self._parameters.get(key)) is None:
            parameters = self._parameters[key] = cu.CUDA_KERNEL_NODE_PARAMS()
            parameters.func, parameters.extra = function, extra
            for field in (f"{shape}Dim{axis}" for shape in ("grid", "block") for axis in "XYZ"):
                setattr(parameters, field, getattr(config, field))
        node = next(self._pending)
        checked(cu.cuGraphExecKernelNodeSetParams, self._executable, node, parameters)
        return (0,)
