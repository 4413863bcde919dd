"""Users' scalar formulas as ops, on the engine of the built-in elementwise ones."""

import functools
import keyword
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Protocol, cast, overload

from numpy.typing import DTypeLike

from minphi.core.attributes import Attribute
from minphi.core.derived import fresh_name
from minphi.core.dtypes import as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.kernel import source_line
from minphi.core.op import Array, Function, Op, link, origin_of
from minphi.eager.apply import apply, is_compiling
from minphi.eager.by_name import bind_arguments
from minphi.extension.formula_kernels import Formula, kernels_for, unwrapped
from minphi.extension.portable import OpFunction
from minphi.infermeta import is_rowwise
from minphi.infermeta.rows import ROW_RULE
from minphi.kernels.functions import UserFormulaKernel

Outputs = str | Sequence[str] | Mapping[str, DTypeLike | None]


class ElementwiseOp(Protocol):
    def __call__(self, *operands: Array, **named: Array) -> Array: ...

    def inplace(self, *operands: Array, **named: Array) -> Array:
        """Writes each output into the input of its name, or a lone one into the first input."""

    def gradient(self, formula: Formula) -> Function:
        """Decorates a function of the inputs and `out_grad` that gives each input's gradient."""


@overload
def elementwise(formula: Formula, *, outputs: Outputs = ...) -> ElementwiseOp: ...
@overload
def elementwise(*, outputs: Outputs = ...) -> Callable[[Formula], ElementwiseOp]: ...
def elementwise(formula: object = ..., *, outputs: Outputs = "out") -> object:
    """Makes a function of scalars a broadcasting op on the CPU and GPU, with derived gradients.

    `outputs` names what it returns. A dict also gives each a dtype, or None for the float one.
    """
    if formula is ...:
        return functools.partial(elementwise, outputs=outputs)
    return _formula_op("elementwise", formula, outputs)


@overload
def rowwise(formula: Formula, *, outputs: Outputs = ...) -> ElementwiseOp: ...
@overload
def rowwise(*, outputs: Outputs = ...) -> Callable[[Formula], ElementwiseOp]: ...
def rowwise(formula: object = ..., *, outputs: Outputs = "out") -> object:
    """As `elementwise`, for a formula that may also call `minphi.row`. The op takes `axis=`."""
    if formula is ...:
        return functools.partial(rowwise, outputs=outputs)
    return _formula_op("rowwise", formula, outputs)


def _formula_op(decorator: str, formula: object, outputs: Outputs) -> OpFunction:
    function, inputs, defaults = unwrapped(formula, decorator)
    along_rows = decorator == "rowwise"
    attributes = (Attribute("axis", "int", -1),) * along_rows
    arguments = (*inputs, *[attribute.name for attribute in attributes])
    name = function.__name__
    if not name.isidentifier():
        raise TypeError(f"{decorator}: {source_line(function)} has no name; write it with def")
    dtypes = _output_dtypes(name, outputs)
    # An output may be named like an input, so it gets a second name for use within the op.
    own = [fresh_name(f"{n}_out", [*inputs, *dtypes]) if n in inputs else n for n in dtypes]
    gradients = {f"{one}_grad" for one in (*inputs, *own, "out")}
    for taken in sorted(
        {"out", "wanted", *arguments[len(inputs) :]} & {*inputs} | gradients & {*inputs, *own}
    ):
        raise TypeError(f"{name}: the parameter name {taken!r} is reserved; choose another")
    pairs = tuple([pair for pair in zip(dtypes, own, strict=True) if pair[0] in inputs])
    op = Op(
        name=name,
        inputs=inputs,
        outputs=tuple(own),
        attributes=attributes,
        infer_meta=ROW_RULE if along_rows else "ElementwiseInferMeta",
        infer_meta_params=arguments,
        dtype_from=inputs[:1],
        optional=tuple([one for one, value in defaults.items() if value is None]),
        defaults=tuple([(one, value) for one, value in defaults.items() if value is not None]),
        result_fields=tuple(dtypes) if pairs else (),
        output_dtypes=tuple(dtypes.values()) if any(dtypes.values()) else (),
        inplace_pairs=pairs or ((inputs[0], own[0]),) * (len(own) == 1),
    )
    op = _define(op, function, UserFormulaKernel(name, function, inputs, along_rows=along_rows))
    caller, inplace = _FormulaFunction(op, like=function), _FormulaFunction(op, inplace=True)
    gradient = functools.partial(_gradient, op)
    vars(caller).update(formula=function, gradient=gradient, inplace=inplace)
    return caller


def _output_dtypes(op: str, outputs: Outputs) -> dict[str, str | None]:
    names = list(outputs) if isinstance(outputs, tuple | list | Mapping) else [outputs]
    is_valid = [isinstance(n, str) and n.isidentifier() and n[0] != "_" for n in names]
    if not (names and all(is_valid) and len({*names} - {*keyword.kwlist}) == len(names)):
        raise TypeError(
            f"{op}: outputs={outputs!r:.80} is not valid; give each output its own name, "
            'as in ("mean", "gap") or {"keep": "bool"}'
        )
    given = outputs if isinstance(outputs, Mapping) else dict.fromkeys(map(str, names))
    return {name: None if one is None else as_dtype(one, op).name for name, one in given.items()}


def _gradient(forward: Op, formula: Formula) -> Function:
    forward.check_callable()
    name = f"{forward.name}_grad"
    if not forward.float_outputs:
        raise TypeError(f"{name}: {forward.name} has no float output; remove the gradient")
    function, parameters, _ = unwrapped(formula, name)
    out_grads = [f"{output}_grad" for output in forward.float_outputs]
    fields = zip(forward.result_fields, forward.outputs, strict=False)
    aliases = {f"{field}_grad": f"{output}_grad" for field, output in fields}
    if len(forward.outputs) == 1:
        aliases |= {"out": forward.outputs[0], "out_grad": out_grads[0]}
    reads = tuple([aliases.get(parameter, parameter) for parameter in parameters])
    inputs = (*forward.inputs, *[one for one in forward.outputs if one in reads], *out_grads)
    if not ({*out_grads} & {*reads} and {*reads} <= {*inputs}):
        # Parameters may have other names if they are all there, and none is in another's place.
        pairs = zip(reads, inputs, strict=False)
        if len(reads) != len(inputs) or any(n in inputs and n != meant for n, meant in pairs):
            raise TypeError(
                f"{name}: {source_line(function)} takes ({', '.join(parameters)}); "
                f"give it the parameters ({', '.join(inputs)})"
            )
        reads = inputs
    op = Op(
        name=name,
        inputs=inputs,
        attributes=forward.attributes,
        outputs=tuple(f"{one}_grad" for one in forward.inputs),
        infer_meta="GeneralBinaryGradInferMeta",  # which takes any number of inputs
        infer_meta_params=forward.inputs,
        dtype_from=tuple(out_grads[:1]),
        forward=forward.name,
        optional=forward.optional,
        no_need_buffer=tuple(one for one in inputs if one not in reads and one not in out_grads),
    )
    code = UserFormulaKernel(name, function, reads, True, is_rowwise(forward))
    code.forward = partner = cast(UserFormulaKernel, forward.formula)
    known = [*forward.inputs, *forward.outputs, *[f"{one}_grad" for one in forward.outputs]]
    code.positions = tuple(map(known.index, reads))
    op = _define(op, function, code)
    partner.gradient = code
    forward.backward = (name,)
    link([forward, op])
    forward.invalidate()
    return _FormulaFunction(op)


def _define(op: Op, function: FunctionType, code: UserFormulaKernel) -> Op:
    op.origin, op.is_formula = origin_of(function), True
    return KernelFactory.define([op], kernels_for(op, code), whole_files=False)[0]


class _FormulaFunction(OpFunction):
    # It wraps no function, since the second call would show in a small op's time.
    def __init__(self, op: Op, inplace: bool = False, like: Function | None = None) -> None:
        self.__name__ = self.__qualname__ = op.name + "_" * inplace
        if like:
            functools.update_wrapper(self, like)
        self._own, self._revision = cast(UserFormulaKernel, op.formula), op.revision
        self._defaults = tuple([attribute.default for attribute in op.attributes])
        self._inplace, self._count = inplace, len(op.inputs)
        self.attach_to(op)

    def __call__(self, /, *operands: Array, **named: Array) -> Array:
        op: Op = self.op  # type: ignore[assignment]
        if op.revision != self._revision and not is_compiling():
            self._check_unchanged(op)
        if named or self._inplace or len(operands) != self._count:
            return apply(*bind_arguments(op, self._inplace, operands, named))
        return apply(op, operands, self._defaults)

    def _check_unchanged(self, op: Op) -> None:
        """A definition can look the same when it is made, and then have its helper edited."""
        own, newer = self._own, cast(UserFormulaKernel, op.formula)
        if own.fixed and newer.fingerprint() != own.fingerprint():
            raise TypeError(
                f"{op.name}: the op was redefined, and what its formula captures has changed; "
                "call it through its new function"
            )
        if newer.fixed or not own.fixed:
            self._revision = op.revision
