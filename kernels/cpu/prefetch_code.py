"""Asks the CPU to read memory ahead."""

from minphi.kernels.compile.builder_code import I8, I32, VOID, Expr, Function

_LINE_BYTES = 64
L1, L2 = 3, 2  # as llvm.prefetch numbers them


def prefetch(f: Function, address: Expr, cache: int = L1) -> None:
    hints = [f.constant(hint, I32) for hint in (0, cache, 1)]  # to read, and as data
    f.call("llvm.prefetch.p0", VOID, address.pointer_to(I8), *hints)


def prefetch_run(f: Function, first: Expr, nbytes: int, cache: int = L1) -> None:
    for offset in range(0, nbytes, _LINE_BYTES):
        prefetch(f, first + offset, cache)
