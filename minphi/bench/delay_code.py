"""A kernel that holds its stream for a given time."""

from minphi.kernels.compile.aliases import Builder, Value
from minphi.kernels.compile.builder_code import I64
from minphi.kernels.compile.cuda_toolchain import Source, primitive, types
from minphi.kernels.cuda.instructions_code import asm
from minphi.kernels.cuda.primitives_code import wait_for_previous_kernel


@primitive(types.int64())
def now(builder: Builder) -> Value:
    return asm(builder, I64, "mov.u64 $0, %globaltimer;", "=l,~{memory}")


def build(_: None) -> Source:
    def kernel(nanoseconds: int) -> None:
        wait_for_previous_kernel()
        end = now() + nanoseconds
        while now() < end:
            pass

    return Source(kernel, (types.int64,), 1)
