"""Compiles a GPU kernel to a cubin, through the disk cache."""

import pkgutil
from collections.abc import Hashable
from functools import cache, partial

from minphi.kernels.compile.aliases import Capability
from minphi.kernels.compile.cache import cached_code


@cache  # one entry for each variant, for good, like the modules that the driver loads from them
def load_cubin(builder: str, variant: Hashable, capability: Capability) -> bytes:
    """`builder` is the import path of a function from `variant` to a `Source`."""

    def compile_cubin() -> bytes:
        from minphi.kernels.compile import cuda_toolchain

        build = partial(pkgutil.resolve_name(builder), variant)
        return cuda_toolchain.assemble(cuda_toolchain.compile_ptx(build, capability), capability)

    return cached_code((builder, variant, capability), compile_cubin)
