"""Compiles a GPU kernel to a cubin, through the disk cache."""

import pkgutil
from collections.abc import Hashable
from functools import cache, partial

from minphi.kernels.compile import settings
from minphi.kernels.compile.aliases import Capability
from minphi.kernels.compile.cache import Transient, cached_code, compile_lock


@cache  # one entry for each variant, for good, like the modules that the driver loads from them
def load_cubin(
    builder: str, variant: Hashable, capability: Capability, what: str = "a GPU kernel"
) -> bytes:
    """`builder` is the import path of a function from `variant` to a `Source`."""

    def compile_cubin() -> bytes:
        text = ptx(builder, variant, capability)
        from minphi.kernels.compile.cuda_toolchain import assemble

        cubin = assemble(text, capability)
        return cubin if settings.is_portable() else Transient(cubin)

    return cached_code((builder, variant, capability, settings.toolkits()), compile_cubin, what)


def ptx(builder: str, variant: Hashable, capability: Capability) -> str:
    if settings.numba_settings().get("NUMBA_ENABLE_CUDASIM", "0") not in ("0", "False"):
        raise RuntimeError("GPU kernels cannot compile under NUMBA_ENABLE_CUDASIM; unset it")
    with compile_lock, settings.compiling():
        from minphi.kernels.compile.cuda_toolchain import compile_ptx

        return compile_ptx(partial(pkgutil.resolve_name(builder), variant), capability)
