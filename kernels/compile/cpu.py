"""Compiles a CPU kernel to object code, and loads it without Numba.

Every kernel is a C function of (pointer to 64-bit words, task number). It runs without the GIL.
"""

import pkgutil
import re
from collections.abc import Hashable
from functools import cache, lru_cache

import llvmlite.binding as llvm

from minphi.kernels.compile import cpu_entry, settings
from minphi.kernels.compile.cache import Transient, cached_code, compile_lock
from minphi.kernels.compile.captures import FormulaError
from minphi.kernels.compile.cpu_entry import NativeKernel


@cache  # one entry for each variant, for good, since its machine code is never freed
def load_kernel(builder: str, variant: Hashable, codes: str = "") -> NativeKernel:
    """`builder` is the import path of a function from `variant` to the kernel's Python source.

    `codes` are the operands' struct codes, for a kernel that is called as a built-in.
    """
    with compile_lock:
        key = (builder, variant, codes, llvm.get_process_triple(), target())
        code = cached_code(key, lambda: _compile(builder, variant, codes))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        kernel = NativeKernel(engine)
        engine.detach()  # never freed: at exit, a worker thread may still be inside the code
    return kernel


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


def _compile(builder: str, variant: Hashable, codes: str) -> bytes:
    from minphi.kernels.compile.cpu_toolchain import compile_ir

    with settings.compiling():
        text, name = compile_ir(pkgutil.resolve_name(builder)(variant))
    module = llvm.parse_assembly(text)
    module.get_function(name).name = "body"
    module.link_in(llvm.parse_assembly(cpu_entry.source(codes)))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in (cpu_entry.ENTRY, cpu_entry.METHOD):
            value.linkage = "internal"
    machine = _target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    for callee in module.functions:
        if wrapped := re.fullmatch(r"numba_((?:gamma|ldexp|frexp|nextafter)f?)", callee.name):
            callee.name = wrapped[1].replace("gamma", "tgamma")  # the C library's own
    # Loading code that needs a symbol from Numba's runtime would abort a process that lacks it.
    missing = [f.name for f in module.functions if f.name.startswith(("numba_", "NRT_"))]
    if missing:
        raise FormulaError(f"a kernel cannot allocate or use Python, but it calls {missing[0]}")
    # Numba marks the addresses that it embeds, such as those of functions that are taken as values.
    has_address = any(v.name.startswith("numba.dynamic.globals") for v in module.global_variables)
    code = bytes(machine.emit_object(module))
    return code if settings.describe_the_code() and not has_address else Transient(code)
