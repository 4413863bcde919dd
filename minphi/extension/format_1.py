"""All that a module written by `minphi codegen` imports. These names must keep their meaning."""

from collections.abc import Iterable

from minphi.core.factory import KernelFactory, KernelRow, Origin, kernels_of
from minphi.core.opdef import Attribute, OpDef
from minphi.eager.apply import apply
from minphi.eager.tensor import Array, Operand
from minphi.extension.rules import check_rule

__all__ = ["Array", "Attribute", "OpDef", "Operand", "apply", "define"]


def define(ops: Iterable[OpDef], rows: Iterable[KernelRow], module: str, file: str) -> None:
    origin = Origin(file, module=module)
    origins = dict.fromkeys(ops, origin)
    for op in origins:
        try:
            check_rule(op)
        except ValueError as error:
            raise ValueError(f"{file}: {op.name}: {error}") from None
    KernelFactory.define(origins, kernels_of(rows), replacing=[origin])
