"""Users' scalar formulas as ops, on the engine of the built-in elementwise ones."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Protocol, cast

from minphi.core.dtypes import FLOATS
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, source_line
from minphi.core.keys import KernelKey, Layout
from minphi.core.op import Array, Function, Op, link, origin_of
from minphi.eager.apply import apply
from minphi.eager.by_name import bind_arguments
from minphi.extension.portable import OpFunction
from minphi.kernels.compile.captures import undecorated
from minphi.kernels.elementwise import ENGINES, UserFormulaKernel

Formula = Callable[..., object]


class ElementwiseOp(Protocol):
    def __call__(self, *operands: Array, **named: Array) -> Array: ...

    def gradient(self, formula: Formula) -> Function:
        """Decorates a function of the inputs and `out_grad` that gives each input's gradient."""


def elementwise(formula: Formula) -> ElementwiseOp:
    """Makes a function of scalars a broadcasting op on the CPU and GPU, for the float dtypes."""
    function, inputs = _unwrapped(formula, "elementwise")
    name = function.__name__
    if not name.isidentifier():
        raise TypeError(f"elementwise: {source_line(function)} has no name; write it with def")
    for taken in {"out", "wanted", *(f"{n}_grad" for n in (*inputs, "out"))} & {*inputs}:
        raise TypeError(f"{name}: the parameter name {taken!r} is reserved; choose another")
    op = Op(
        name=name,
        inputs=inputs,
        outputs=("out",),
        infer_meta="ElementwiseInferMeta",
        infer_meta_params=inputs,
        dtype_from=inputs[:1],
    )
    op = _define(op, function, UserFormulaKernel(name, function, inputs))
    caller = OpFunction.of(op, _caller(op), like=function)
    vars(caller).update(formula=function, gradient=functools.partial(_gradient, op))
    return cast(ElementwiseOp, caller)


def _gradient(forward: Op, formula: Formula) -> Function:
    forward.check_callable()
    name = f"{forward.name}_grad"
    function, reads = _unwrapped(formula, name)
    inputs = (*forward.inputs, *["out"] * ("out" in reads), "out_grad")
    if not {"out_grad"} <= set(reads) <= set(inputs):
        # Parameters may have other names if they are all there, and none is in another's place.
        pairs = zip(reads, inputs, strict=False)
        if len(reads) != len(inputs) or any(n in inputs and n != meant for n, meant in pairs):
            raise TypeError(
                f"{name}: {source_line(function)} takes ({', '.join(reads)}); "
                f"give it the parameters ({', '.join(inputs)})"
            )
        reads = inputs
    op = Op(
        name=name,
        inputs=inputs,
        outputs=tuple(f"{one}_grad" for one in forward.inputs),
        infer_meta="GeneralBinaryGradInferMeta",  # which takes any number of inputs
        infer_meta_params=forward.inputs,
        dtype_from=("out_grad",),
        forward=forward.name,
        no_need_buffer=tuple(one for one in inputs if one not in reads),
    )
    code = UserFormulaKernel(name, function, reads)
    code.forward = partner = cast(UserFormulaKernel, forward.formula)
    op = _define(op, function, code)
    partner.gradient = code
    forward.backward = (name,)
    link([forward, op])
    forward.invalidate()
    return OpFunction.of(op, _caller(op))


def _unwrapped(formula: object, where: str) -> tuple[FunctionType, tuple[str, ...]]:
    function = undecorated(formula)
    if not isinstance(function, FunctionType):
        raise TypeError(f"{where}: got {formula!r}; decorate a Python function of scalars")
    signature = inspect.signature(function, follow_wrapped=False)
    if not signature.parameters or any(
        parameter.default is not parameter.empty or parameter.kind > parameter.POSITIONAL_OR_KEYWORD
        for parameter in signature.parameters.values()
    ):
        raise TypeError(
            f"{where}: {source_line(function)} takes {signature}; give it one plain parameter for "
            "each operand, with no default, and pass constants as numbers in the call"
        )
    return function, tuple(signature.parameters)


def _define(op: Op, function: FunctionType, code: UserFormulaKernel) -> Op:
    source = source_line(function)
    keys = [KernelKey(backend, Layout.STRIDED, dtype) for backend in ENGINES for dtype in FLOATS]
    kernels = [Kernel(op.name, key, source, code) for key in keys]
    op.origin = origin_of(function)
    return KernelFactory.define([op], kernels, whole_files=False)[0]


def _caller(op: Op) -> Function:
    count = len(op.inputs)

    def function(*operands: Array, **named: Array) -> Array:
        if named or len(operands) != count:
            return apply(*bind_arguments(op, False, operands, named))
        return apply(op, operands)

    function.__name__ = function.__qualname__ = op.name
    return function
