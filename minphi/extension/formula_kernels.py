"""A user's formula as the kernels of an op."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import TypeVar

import numpy as np

from minphi.core.dtypes import FLOATS
from minphi.core.errors import suggest
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, source_line
from minphi.core.keys import KernelKey, Layout
from minphi.core.op import Op
from minphi.infermeta import is_elementwise, is_rowwise
from minphi.kernels.compile.captures import FormulaError, calls_rows, frozen, undecorated
from minphi.kernels.engines import BACKENDS
from minphi.kernels.functions import UserFormulaKernel

Formula = Callable[..., object]
F = TypeVar("F", bound=Formula)
_NUMERIC = ("int", "int64_t", "float", "double", "Scalar", "bool")


def register_formula(op: str, *, override: bool = False) -> Callable[[F], F]:
    """Decorates a function of scalars as an op's kernels, on the CPU and GPU for the float dtypes.

    Its parameters name any of the op's tensors and numeric attributes. Kernels are derived from it
    for the op's backward entries that have none.
    """
    if not isinstance(op, str):
        raise TypeError(f"register_formula: got {op!r:.60}; write @register_formula('<op name>')")
    KernelFactory.op(op)

    def register(formula: F) -> F:
        definition = KernelFactory.op(op)
        function, names, _ = unwrapped(formula, op)
        _check_parameters(definition, function, names)
        along_rows = is_rowwise(definition) or _calls_rows(function)
        if along_rows:
            _check_row_op(definition)
        code = UserFormulaKernel(op, function, names, bool(definition.forward), along_rows)
        KernelFactory.add_formula(definition, kernels_for(definition, code), override)
        partner = definition.forward_op and definition.forward_op.code
        if isinstance(partner, UserFormulaKernel) and not definition.is_derived:
            code.forward, partner.gradient = partner, code
        return formula

    return register


def _calls_rows(function: FunctionType) -> bool:
    with suppress(FormulaError):  # which its first call reports
        return calls_rows(frozen(function))
    return False


def _check_row_op(op: Op) -> None:
    if is_elementwise(op):  # so Dask would cut its rows, and a program would overwrite them
        raise TypeError(f"{op.name}: its rule is {op.infer_meta}; a row formula needs RowInferMeta")
    for attribute in op.attributes:
        if attribute.name == "axis" and (
            attribute.type not in _NUMERIC[:2] or attribute.default is None
        ):
            raise TypeError(f"{op.name}: a row formula has one axis; make `axis` a plain int")


def _check_parameters(op: Op, function: FunctionType, names: tuple[str, ...]) -> None:
    where, types = f"{op.name}: {source_line(function)}", {a.name: a.type for a in op.attributes}
    for name in names:
        if name not in op.arguments:
            raise TypeError(
                f"{where} takes {name}, but the op does not; {suggest(name, op.arguments)}"
            )
        if types.get(name, "int") not in _NUMERIC:
            raise TypeError(f"{where} takes {name}, a {types[name]}; take only tensors and numbers")
        if name not in types and name not in op.inputs_read:
            raise TypeError(
                f"{where} takes {name}, whose values the spec keeps from the kernel; "
                "add it to the kernel's `param`, and remove it from `no_need_buffer`"
            )
    if types.keys() >= {*names}:
        raise TypeError(f"{where} takes no tensor; give it at least one of {', '.join(op.inputs)}")


def kernels_for(op: Op, code: UserFormulaKernel) -> list[Kernel]:
    keys = [KernelKey(backend, Layout.STRIDED, dtype) for backend in BACKENDS for dtype in FLOATS]
    return [Kernel(op.name, key, source_line(code.source), code) for key in keys]


def unwrapped(
    formula: object, where: str
) -> tuple[FunctionType, tuple[str, ...], dict[str, float | None]]:
    """The function behind any decorators, its parameters, and their defaults."""
    function = undecorated(formula)
    if not isinstance(function, FunctionType):
        raise TypeError(f"{where}: got {formula!r}; decorate a Python function of scalars")
    signature = inspect.signature(function, follow_wrapped=False)
    parameters = signature.parameters.values()
    if not parameters or any(one.kind > one.POSITIONAL_OR_KEYWORD for one in parameters):
        raise TypeError(
            f"{where}: {source_line(function)} takes {signature}; give it one plain parameter for "
            "each operand"
        )
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    for name, value in defaults.items():
        defaults[name] = value.item() if isinstance(value, np.generic) else value
        if not isinstance(defaults[name], int | float | None):
            raise TypeError(
                f"{where}: {source_line(function)} has the default {name}={value!r:.60}; "
                "make it a number or None"
            )
    return function, tuple(signature.parameters), defaults
