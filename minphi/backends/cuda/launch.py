"""Launches a compiled kernel for a tenth of the host time of Numba's `kernel[grid, block]`."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.driver import cu

ENTRY = "minphi_kernel"  # the name of the kernel in every cubin
MAX_PARAMETER_BYTES = 4096
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*
Launcher = Callable[[Sequence[object]], None]


class _ThreadParameters(threading.local):
    """A buffer for the packed arguments, and the address of the list that describes it.

    The driver reads the arguments without the GIL, so threads cannot share a block.
    """

    def __init__(self) -> None:
        buffer = (ctypes.c_uint64 * (1 + MAX_PARAMETER_BYTES // 8 + 5))()
        start = ctypes.addressof(buffer)
        # Each launch writes the arguments' size in the first word, and the arguments after it.
        buffer[-5:] = [_BUFFER_POINTER, start + 8, _BUFFER_SIZE, start, _END]
        self.block = buffer, start + ctypes.sizeof(buffer) - 5 * 8


_parameters = _ThreadParameters()


@cache  # never freed: a stream or a graph may still run the module
def load_function(backend: CudaBackend, cubin: bytes) -> "cu.CUfunction":
    module = backend.context.call(cu.cuModuleLoadData, cubin)
    return backend.context.call(cu.cuModuleGetFunction, module, ENTRY.encode())


def launcher(
    backend: CudaBackend,
    cubin: bytes,
    grid: tuple[int, int],
    threads: int,
    varying: str,
    constants: bytes,
) -> Launcher:
    """A function of the kernel's leading arguments, whose struct codes are `varying`.

    The kernel must call `wait_for_previous_kernel` before it touches memory.
    """
    function = load_function(backend, cubin)
    layout = struct.Struct(f"<Q{varying}{len(constants)}s")
    pack, size, thread = layout.pack_into, layout.size - 8, backend.thread
    # One for each stream. None is ever dropped, because a graph knows them by identity.
    configs: dict[int, cu.CUlaunchConfig] = {}

    def launch(values: Sequence[object]) -> None:
        stream, (buffer, extra) = thread.stream, _parameters.block
        if (config := configs.get(handle := stream.handle)) is None:
            config = configs.setdefault(handle, _config(backend, grid, threads, handle))
        pack(buffer, 0, size, *values, constants)
        if stream.launch(config, function, 0, extra)[0]:
            # Most likely another context is current. A real fault recurs here, and raises.
            backend.context.call(stream.launch, config, function, 0, extra)

    return launch


def _config(
    backend: CudaBackend, grid: tuple[int, int], threads: int, stream: int
) -> "cu.CUlaunchConfig":
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream = cu.CUstream(stream)
    if backend.capability >= (9, 0):
        # Programmatic dependent launch: blocks are set up while the previous kernel drains.
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config
