"""A call's arguments, once they are checked."""

from contextlib import suppress
from typing import NamedTuple

from minphi.core.attributes import Attributes, as_bool
from minphi.core.op import Array, Op


class Options(NamedTuple):
    wanted: tuple[bool, ...] | None = None
    inplace: bool = False
    has_out: bool = False  # the operands then end with an array, or None, for each output
    order: str | None = None
    like: type | None = None  # the results' kind of array, where the operands are not to decide
    is_inner: bool = False  # the library has seen this call, and is not to intercept it again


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
    operands: tuple[Array, ...]
    attributes: Attributes = ()
    options: Options = DEFAULT

    @property
    def inputs(self) -> tuple[Array, ...]:
        return self.operands[: len(self.op.inputs)]

    @property
    def labels(self) -> list[str]:
        """How an error names each operand."""
        op, extra = self.op, len(self.operands) - len(self.op.inputs)
        outs = ["out"] * extra if extra < 2 else [f"out[{i}]" for i in range(extra)]
        return [f"{op.name}: {name}" for name in (*op.inputs, *outs)]

    @property
    def targets(self) -> list[Target]:
        op, count = self.op, len(self.op.inputs)
        if self.options.inplace:
            if not op.inplace:
                raise TypeError(f"{op.name}_: the op was redefined without it; use {op.name}")
            return [
                Target(0, op.inputs.index(op.inplace), f"{op.name}_", op.inplace, f"use {op.name}")
            ]
        return [
            Target(i, count + i, op.name, f"out[{i}]" if op.result_type else "out", "omit out=")
            for i, array in enumerate(self.operands[count:])
            if array is not None
        ]

    def out_of_place(self) -> "Call":
        options = self.options._replace(inplace=False, has_out=False)
        return Call(self.op, self.inputs, self.attributes, options)

    def with_targets(self, result: Array) -> Array:
        """`result`, with the caller's own array for each output that has a target."""
        outputs = list(self.op.outputs_of(result))
        for target in self.targets:
            outputs[target.output] = self.operands[target.position]
        return self.op.result(outputs)


def checked_call(
    op: Op,
    operands: tuple[Array, ...],
    attributes: Attributes = (),
    out: Array = None,
    order: object = None,
    wanted: object = None,
    inplace: bool = False,
) -> Call:
    """From the arguments of an op's function."""
    if not (order is None or (isinstance(order, str) and order in ("C", "K"))):
        raise ValueError(f'{op.name}: order={order!r} is not valid; use None, "C" or "K"')
    if out is not None:
        count = len(op.outputs)
        outs = tuple(out) if isinstance(out, (tuple, list) if count > 1 else tuple) else (out,)
        if len(outs) != count:
            raise TypeError(
                f"{op.name}: out= holds {len(outs)} arrays; "
                f"pass {count}, for {', '.join(op.result_fields or op.outputs)}"
            )
        if any(one is not None for one in outs):
            operands += outs
    flags = None if wanted is None else _checked_wanted(op, wanted)
    options = Options(flags, inplace, len(operands) > len(op.inputs), order)
    return Call(op, operands, op.check_attributes(attributes) if attributes else (), options)


def _checked_wanted(op: Op, wanted: Array) -> tuple[bool, ...]:
    kind: type[Exception]
    kind, problem = TypeError, "is not bools"
    with suppress(TypeError):
        if len(flags := tuple(map(as_bool, wanted))) == len(op.outputs):
            return flags
        kind, problem = ValueError, f"has length {len(flags)}"
    raise kind(
        f"{op.name}: wanted={wanted!r} {problem}; pass one bool for each of {', '.join(op.outputs)}"
    )
