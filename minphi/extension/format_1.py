"""All that a module written by the first `minphi codegen` imports. The names keep their meaning."""

import sys
from collections.abc import Iterable, Sequence
from types import FunctionType

from minphi.core.attributes import Attribute, Attributes
from minphi.core.factory import KernelFactory
from minphi.core.kernel import KernelRow
from minphi.core.op import Arrays
from minphi.extension import format_2
from minphi.extension.format_2 import Array, OpDef, Operand

__all__ = ["Array", "Attribute", "OpDef", "Operand", "apply", "define"]


class _ByName(dict[str, OpDef]):
    def apply(
        self,
        name: str,
        operands: Arrays,
        attributes: Attributes,
        wanted: Sequence[bool] | None = None,
        inplace: bool = False,
    ) -> Array:
        op = self[name] if name in self else KernelFactory.op(name)
        return format_2.apply(op, operands, attributes, None, None, wanted, inplace)


apply = _ByName().apply


def define(ops: Iterable[OpDef], rows: Iterable[KernelRow], module: str, file: str) -> None:
    """The functions give `_apply` only a name, so each gets globals in which that knows its op."""
    own = _ByName({op.name: op for op in format_2.define(list(ops), rows, module, file)})
    if (namespace := sys._getframe(1).f_globals).get("_MINPHI_FORMAT") == 1:
        namespace["_apply"] = own.apply
        private = dict(namespace)  # which a reload of the module leaves alone
        for name in namespace["__all__"]:
            old = namespace[name]
            new = FunctionType(old.__code__, private, name, old.__defaults__)
            new.__kwdefaults__, new.__annotations__ = old.__kwdefaults__, old.__annotations__
            namespace[name] = new
