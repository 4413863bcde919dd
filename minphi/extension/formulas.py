"""Users' scalar formulas as ops, on the engine of the built-in elementwise ones."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, Protocol, cast

from minphi.core.dtypes import FLOATS
from minphi.core.factory import KernelFactory, origin_of
from minphi.core.kernel import Kernel, source_line
from minphi.core.keys import KernelKey, Layout
from minphi.core.opdef import OpDef
from minphi.eager.apply import apply
from minphi.eager.by_name import call
from minphi.eager.tensor import Array
from minphi.extension.portable import OpFunction
from minphi.kernels.compile.captures import undecorated
from minphi.kernels.elementwise import ENGINES, UserFormulaKernel

Formula = Callable[..., Any]
_latest: dict[str, Any] = {}


class ElementwiseOp(Protocol):
    def __call__(self, *operands: Any, **named: Any) -> Array: ...

    def gradient(self, formula: Formula) -> Callable[..., Array]:
        """Decorates a function of the inputs and `out_grad` that gives each input's gradient."""


class _FormulaFunction(OpFunction):
    def __reduce__(self) -> tuple[Any, ...]:
        _check_not_retired(self.func)
        return super().__reduce__()


def elementwise(formula: Formula) -> ElementwiseOp:
    """Makes a function of scalars a broadcasting op on the CPU and GPU, for the float dtypes."""
    function, inputs = _unwrapped(formula, "elementwise")
    name = function.__name__
    if not name.isidentifier():
        raise TypeError(f"elementwise: {source_line(function)} has no name; write it with def")
    for taken in {"out", "wanted", *(f"{n}_grad" for n in (*inputs, "out"))} & {*inputs}:
        raise TypeError(f"{name}: the parameter name {taken!r} is reserved; choose another")
    op = OpDef(
        name=name,
        inputs=inputs,
        outputs=("out",),
        infer_meta="ElementwiseInferMeta",
        infer_meta_params=inputs,
        dtype_from=inputs[:1],
    )
    _define(op, function, inputs)
    caller: Any = _FormulaFunction.of(_caller(op), like=function)
    _retire_twin(caller, function)
    caller.formula, caller.gradient = function, functools.partial(_gradient, name)
    return cast(ElementwiseOp, caller)


def _gradient(forward_name: str, formula: Formula) -> Callable[..., Array]:
    forward, name = KernelFactory.op(forward_name), f"{forward_name}_grad"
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
    op = OpDef(
        name=name,
        inputs=inputs,
        outputs=tuple(f"{one}_grad" for one in forward.inputs),
        infer_meta="GeneralBinaryGradInferMeta",  # which takes any number of inputs
        infer_meta_params=forward.inputs,
        dtype_from=("out_grad",),
        forward=forward_name,
        no_need_buffer=tuple(one for one in inputs if one not in reads),
    )
    _define(op, function, reads)
    KernelFactory.link_gradient(forward_name, name)
    return _FormulaFunction.of(_caller(op))


def _unwrapped(formula: Any, where: str) -> tuple[FunctionType, tuple[str, ...]]:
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


def _define(op: OpDef, function: FunctionType, reads: Sequence[str]) -> None:
    code, source = UserFormulaKernel(op.name, function, reads), source_line(function)
    keys = [KernelKey(backend, Layout.STRIDED, dtype) for backend in ENGINES for dtype in FLOATS]
    kernels = [Kernel(op.name, key, source, code) for key in keys]
    KernelFactory.define({op: origin_of(function)}, kernels)


def _retire_twin(caller: Any, function: FunctionType) -> None:
    """A factory's ops share a name, so its earlier one would silently run the later formula."""
    earlier = _latest.get(function.__name__)
    if earlier and earlier.formula.__code__ is function.__code__ and function.__closure__:
        try:
            is_same = earlier.formula.__closure__ == function.__closure__
        except ValueError:  # arrays
            is_same = False
        if not is_same:
            earlier.func.is_retired = True
    _latest[function.__name__] = caller


def _caller(op: OpDef) -> Callable[..., Array]:
    name, count = op.name, len(op.inputs)

    def function(*operands: Any, **named: Any) -> Array:
        if named or len(operands) != count or function.is_retired:  # type: ignore[attr-defined]
            _check_not_retired(function)
            return call(name, *operands, **named)
        return apply(name, operands, ())

    function.__name__ = function.__qualname__ = name
    vars(function)["is_retired"] = False
    return function


def _check_not_retired(function: Any) -> None:
    if function.is_retired:
        raise TypeError(
            f"{function.__name__}: this op was replaced by one from the same def with other "
            "captured values; give each its own __name__ before minphi.elementwise"
        )
