"""All that a module written by `minphi codegen` imports. These names must keep their meaning."""

from collections.abc import Iterable, Sequence

from minphi.core.attributes import Attribute
from minphi.core.factory import KernelFactory
from minphi.core.kernel import KernelRow, kernels_of
from minphi.core.op import Array, Origin
from minphi.core.op import Op as OpDef
from minphi.eager.apply import apply
from minphi.eager.by_name import apply_visible
from minphi.eager.tensor import Operand
from minphi.extension.rules import check_rule

__all__ = ["Array", "Attribute", "OpDef", "Operand", "apply", "apply_visible", "define"]


def define(ops: Sequence[OpDef], rows: Iterable[KernelRow], module: str, file: str) -> list[OpDef]:
    for op in ops:
        op.origin = Origin(file, module=module)
        try:
            check_rule(op)
        except ValueError as error:
            raise ValueError(f"{file}: {op.name}: {error}") from None
    return KernelFactory.define(ops, kernels_of(rows), whole_files=True)
