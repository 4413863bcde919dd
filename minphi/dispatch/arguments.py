"""A call's arguments, once they are checked."""

from typing import NamedTuple

from minphi.core.attributes import Attributes, as_bool
from minphi.core.dtypes import DType
from minphi.core.op import Array, Arrays, Op


class Options(NamedTuple):
    wanted: tuple[bool, ...] | None = None
    inplace: bool = False
    order: str | None = None
    like: type | None = None  # the results' kind of array, where the operands are not to decide
    is_inner: bool = False  # the library has seen this call, and is not to intercept it again
    dtype: DType | None = None  # the kernel's, for a batch that would promote unlike its samples


DEFAULT, INPLACE = Options(), Options(inplace=True)


class Target(NamedTuple):
    """An operand into which an output is written."""

    output: int
    position: int
    caller: str
    name: str
    alternative: str

    def error(self, kind: type[Exception], problem: str, remedy: str) -> Exception:
        return kind(f"{self.caller}: {self.name} {problem}; {remedy}, or {self.alternative}")


class Call(NamedTuple):
    """One call of an op, with checked attributes."""

    op: Op
    operands: Arrays  # the inputs; with `out=`, then an array or None for each output
    attributes: Attributes = ()
    options: Options = DEFAULT

    @property
    def inputs(self) -> Arrays:
        return self.operands[: len(self.op.inputs)]

    @property
    def labels(self) -> tuple[str, ...]:
        return self.op.labels[: len(self.operands)]

    @property
    def targets(self) -> list[Target]:
        op = self.op
        if not self.options.inplace:
            if len(self.operands) == len(op.inputs):
                return []
            outs = enumerate(range(len(op.inputs), len(self.operands)))
            given = [(i, at) for i, at in outs if self.operands[at] is not None]
            return [Target(i, at, op.name, op.operand_names[at], "omit out=") for i, at in given]
        if not op.written and op.is_formula:
            raise TypeError(f"{op.name}_: no output is named like an input; name them in outputs=")
        if not op.written:
            raise TypeError(f"{op.name}_: the op was redefined without it; use {op.name}")
        given = [(i, at) for i, at in op.written if self.operands[at] is not None]
        return [Target(i, at, f"{op.name}_", op.inputs[at], f"use {op.name}") for i, at in given]

    def with_targets(self, result: Array) -> Array:
        """`result`, with the caller's own array for each output that has a target."""
        outputs = list(self.op.outputs_of(result))
        for target in self.targets:
            outputs[target.output] = self.operands[target.position]
        return self.op.result(outputs)


def checked_call(op: Op, operands: Arrays, attributes: Attributes, *keywords: Array) -> Call:
    """From the arguments of `apply`."""
    out, order, wanted, inplace = keywords
    if not (order is None or (isinstance(order, str) and order in ("C", "K"))):
        raise ValueError(f'{op.name}: order={order!r} is not valid; use None, "C" or "K"')
    outs = () if out is None else outs_of(op, out)
    if any([one is not None for one in outs]):
        operands += outs
    flags = None if wanted is None else _checked_wanted(op, wanted)
    options = Options(flags, inplace, order)
    return Call(op, operands, op.check_attributes(attributes) if attributes else (), options)


def outs_of(op: Op, out: Array) -> Arrays:
    count = len(op.outputs)
    outs = tuple(out) if isinstance(out, (tuple, list) if count > 1 else tuple) else (out,)
    if len(outs) != count:
        raise TypeError(
            f"{op.name}: out= holds {len(outs)} arrays; "
            f"pass {count}, for {', '.join(op.result_fields or op.outputs)}"
        )
    return outs


def _checked_wanted(op: Op, wanted: Array) -> tuple[bool, ...]:
    remedy = f"pass one bool for each of {', '.join(op.outputs)}"
    try:
        flags = tuple(map(as_bool, wanted))
    except TypeError:
        raise TypeError(f"{op.name}: wanted={wanted!r} is not bools; {remedy}") from None
    if len(flags) != len(op.outputs):
        raise ValueError(f"{op.name}: wanted={wanted!r} has length {len(flags)}; {remedy}")
    return flags
