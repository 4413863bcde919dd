"""Python to PTX to cubin, with or without a GPU. Every use of numba-cuda's internals is here."""

from collections.abc import Callable, Hashable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from cuda.bindings import nvjitlink
from llvmlite.ir import Module
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.core import ir, rewrites
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvrtc, nvvm
from numba.cuda.extending import intrinsic
from numba.cuda.target import CUDATargetContext

from minphi.backends.cuda.install import restore_row_stack
from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile.aliases import Capability
from minphi.kernels.compile.builder_code import Function
from minphi.kernels.compile.formula_code import formula_compiler
from minphi.kernels.compile.settings import toolkits
from minphi.kernels.compile.tables_code import embedding
from minphi.kernels.plan.body import Formula

restore_row_stack()
_device = cuda.jit(device=True, forceinline=True)
_tables = partial(embedding, CUDATargetContext, global_compiler_lock, space=1)  # global memory
_compile_formula = formula_compiler(_device, intrinsic, ir, rewrites, _tables, {})
# Whether a multiply and an add fuse would differ between variants, and from the CPU.
_OPTIONS = {"fma": False}


class Source(NamedTuple):
    """A kernel as LLVM IR, in a `new_module`."""

    kernel: Function
    linked: tuple[str, ...]  # the text of more modules
    threads: int
    resident: int = 0  # the blocks that its registers must leave room for, if that matters


def new_module() -> Module:
    module = Module()
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    return module


def compile_formula(formula: Formula) -> tuple[str, ...]:
    entry, library = _compile_formula(formula)
    return entry, *library.llvm_strs


def target() -> Hashable:
    return target_capability(), toolkits()


def target_capability() -> Capability:
    """Valid while `compile_ptx` runs."""
    return dispatcher.get_current_device().compute_capability


def compile_ptx(build: Callable[[], Source], capability: Capability) -> str:
    with global_compiler_lock:
        # Device functions ask the current device for the target, and there may be none.
        ask_driver = dispatcher.get_current_device
        dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
        try:
            source = build()
        finally:
            dispatcher.get_current_device = ask_driver
    nvvm.set_cuda_kernel(source.kernel.definition)
    bounds = (source.threads, source.resident) if source.resident else source.threads
    nvvm.set_launch_bounds(source.kernel.definition, bounds)
    modules, arch = [str(source.kernel.module), *source.linked], nvrtc.get_arch_option(*capability)
    return str(nvvm.compile_ir(modules, arch=arch, **_OPTIONS).decode().strip("\0"))


def assemble(ptx: str, capability: Capability) -> bytes:
    """The driver could do this, but NVVM from PyPI may write newer PTX than the driver reads."""
    options = ["-arch=sm_{}{}".format(*capability)]
    options += ["-no-cache"] * (nvjitlink.version() >= (13, 0))  # the driver's would repeat ours
    linker = nvjitlink.create(len(options), options)
    try:
        text = ptx.encode() + b"\0"
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), ENTRY)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)
