"""Compiles a CPU kernel to object code, and loads it without Numba.

Every kernel is a C function. It runs without the GIL.
"""

import ctypes
import pkgutil
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import NamedTuple

import llvmlite.binding as llvm

from minphi.kernels.compile import settings
from minphi.kernels.compile.cache import Transient, cached_code, compile_lock

ENTRY = "minphi_kernel"  # the name of the function in every kernel's code


class Source(NamedTuple):
    modules: tuple[str, ...]  # of LLVM IR, to be linked


class NativeKernel(NamedTuple):
    address: int
    run: Callable[..., None]  # ctypes is faster when it has no argument types to check


@cache  # one entry for each variant, for good, since its machine code is never freed
def load_kernel(builder: str, variant: Hashable, what: str = "a CPU kernel") -> NativeKernel:
    """`builder` is the import path of a function from `variant` to a `Source`."""
    with compile_lock:
        key = (builder, variant, llvm.get_process_triple(), target())
        code = cached_code(key, lambda: _compile(pkgutil.resolve_name(builder)(variant)), what)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = engine.get_function_address(ENTRY)
        engine.detach()  # never freed: at exit, a worker thread may still be inside the code
    return NativeKernel(address, ctypes.CFUNCTYPE(None)(address))


@lru_cache(maxsize=1)
def target() -> tuple[str, str]:
    """The CPU model and features that Numba compiles for, its settings included."""
    name, features = map(settings.numba_settings().get, ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"))
    if features is None:
        try:
            features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
        except RuntimeError:
            features = ""
    return llvm.get_host_cpu_name() if name is None else name, features


def has_feature(name: str) -> bool:
    return f"+{name}" in target()[1].split(",")


def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = target()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=name, features=features, opt=3, codemodel="jitdefault", jit=True
    )


_compiler = lru_cache(maxsize=1)(_target_machine)  # an engine owns its machine, so has another


def optimised_module(source: Source) -> llvm.ModuleRef:
    machine, module = _compiler(), llvm.parse_assembly("")
    module.triple, module.data_layout = llvm.get_process_triple(), str(machine.target_data)
    for part in map(llvm.parse_assembly, source.modules):
        part.triple, part.data_layout = module.triple, module.data_layout
        module.link_in(part)
    for value in (*module.functions, *module.global_variables):
        if not (value.is_declaration or value.name == ENTRY or value.name.startswith("llvm.")):
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_interleaving = True
    options.loop_unrolling = False  # it doubles the code, and interleaving has done its job
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.add_always_inliner_pass()  # for the calls that the vectoriser has put in
    passes.run(module, builder)
    return module


def assembly(builder: str, variant: Hashable) -> str:
    """Of what `load_kernel` would load."""
    with compile_lock:
        module = optimised_module(pkgutil.resolve_name(builder)(variant))
        return str(_compiler().emit_assembly(module))


def _compile(source: Source) -> bytes:
    code = bytes(_compiler().emit_object(optimised_module(source)))
    return code if settings.is_portable(source.modules) else Transient(code)
