"""A kernel that holds its stream for a given time."""

from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile.builder_code import I64, Expr, Function
from minphi.kernels.compile.cuda_toolchain import Source, new_module
from minphi.kernels.cuda.instructions_code import asm, wait_for_previous_kernel


def build(_: None) -> Source:
    def now() -> Expr:
        return Expr(f.builder, asm(f.builder, I64, "mov.u64 $0, %globaltimer;", "=l,~{memory}"))

    f = Function(new_module(), ENTRY, [I64])  # nanoseconds
    wait_for_previous_kernel(f.builder)
    end = now() + f.arguments[0]
    with f.repeat(lambda: now() < end):
        pass
    f.leave()
    return Source(f, (), 1)
