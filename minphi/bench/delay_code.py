"""A kernel that holds its stream for a given time."""

from typing import Any

from minphi.kernels.compile.cuda_toolchain import Source, intrinsic, types
from minphi.kernels.compile.scalar_code import I64
from minphi.kernels.cuda.primitives_code import asm, wait_for_previous_kernel


def _nanoseconds(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return asm(builder, I64, "mov.u64 $0, %globaltimer;", "=l,~{memory}")

    return types.int64(), emit


def build(_: None) -> Source:
    now = intrinsic(_nanoseconds)

    def kernel(nanoseconds: int) -> None:
        wait_for_previous_kernel()
        end = now() + nanoseconds
        while now() < end:
            pass

    return Source(kernel, (types.int64,), 1)
