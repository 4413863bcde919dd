"""Compiles a GPU kernel to a cubin, through the disk cache."""

import pkgutil
from collections.abc import Hashable
from functools import cache, partial

from minphi.kernels.compile import settings
from minphi.kernels.compile.aliases import Capability
from minphi.kernels.compile.cache import Transient, cached_code


@cache  # one entry for each variant, for good, like the modules that the driver loads from them
def load_cubin(
    builder: str, variant: Hashable, capability: Capability, what: str = "a GPU kernel"
) -> bytes:
    """`builder` is the import path of a function from `variant` to a `Source`."""

    def compile_cubin() -> bytes:
        if settings.numba_settings().get("NUMBA_ENABLE_CUDASIM", "0") not in ("0", "False"):
            raise RuntimeError("GPU kernels cannot compile under NUMBA_ENABLE_CUDASIM; unset it")
        with settings.compiling():
            from minphi.kernels.compile import cuda_toolchain

            build = partial(pkgutil.resolve_name(builder), variant)
            ptx = cuda_toolchain.compile_ptx(build, capability)
        cubin = cuda_toolchain.assemble(ptx, capability)
        return cubin if settings.is_portable() else Transient(cubin)

    return cached_code((builder, variant, capability, settings.toolkits()), compile_cubin, what)
