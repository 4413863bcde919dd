"""An op: its definition, its kernels, and its links to its gradients. It needs no registry."""

import itertools
import weakref
from collections import namedtuple
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeAlias, cast

from minphi.core.attributes import Attribute, Attributes
from minphi.core.cache import Cache
from minphi.core.dtypes import DTYPES, FLOATS
from minphi.core.kernel import Kernel, PlannedKernel, by_key
from minphi.core.keys import KernelKey
from minphi.core.released import RESERVED_NAMES
from minphi.core.selection import Selection

# An op takes and returns its caller's kind of array, which no annotation can follow.
Array: TypeAlias = Any
Arrays: TypeAlias = tuple[Array, ...]
Function: TypeAlias = Callable[..., Array]
# A call that is bound to one signature: from its operands and attributes to its results.
Run: TypeAlias = Callable[[Sequence[Array], Attributes], Array]

MOST_BOUND_CALLS = 2048  # for each op
_MOST_SELECTIONS = 256
_revisions = itertools.count()
_every_op: "weakref.WeakValueDictionary[str, Op]" = weakref.WeakValueDictionary()


class Origin(NamedTuple):
    """Where an op was defined. Only the same file or module may define its name again."""

    file: str
    line: int = 0
    module: str | None = None
    prefix: str = ""  # a spec that is loaded under two prefixes counts as two files

    @property
    def source(self) -> tuple[str, str]:
        return self.file, self.prefix

    def matches(self, other: "Origin") -> bool:
        is_same_module = self.module is not None and self.module == other.module
        return self.source == other.source or is_same_module

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


BUILT_IN = Origin("the built-in ops.yaml")


class Traits(NamedTuple):
    """What follows from an op's shape rule."""

    rule: Callable[..., Any]
    is_elementwise: bool  # it broadcasts and promotes its tensors, or is the gradient of such an op
    promoted: frozenset[str]  # the tensors that decide the kernel's dtype, and are cast to it
    read: frozenset[str]  # the arguments whose values the rule may read


@dataclass(kw_only=True, eq=False)
class Op:
    """The fields are the spec's entry. Two ops of one name are different ops."""

    name: str
    inputs: tuple[str, ...]
    attributes: tuple[Attribute, ...] = ()
    outputs: tuple[str, ...]
    infer_meta: str
    infer_meta_params: tuple[str, ...]
    dtype_from: tuple[str, ...]
    kernel_params: tuple[str, ...] | None = None  # what a plain kernel receives; by default, all
    forward: str | None = None
    # A backward op's own name for an argument or output of its forward op -> the forward op's name.
    forward_names: tuple[tuple[str, str], ...] = ()
    backward: tuple[str, ...] = ()
    inplace: str | None = None
    optional: tuple[str, ...] = ()
    no_need_buffer: tuple[str, ...] = ()
    result_fields: tuple[str, ...] = ()  # of the named tuple; by default, `outputs`
    intermediate: tuple[str, ...] = ()  # outputs that only the backward ops see
    backend_from: tuple[str, ...] = ()  # if any, the tensors on whose device it must run
    cast_inputs: tuple[str, ...] = ()  # cast to the kernel's dtype, which they do not decide
    shape_inputs: tuple[str, ...] = ()  # not in the entry: they give a gradient its shape
    uncast_inputs: tuple[str, ...] = ()  # which an elementwise op does not promote
    defaults: tuple[tuple[str, float], ...] = ()  # numbers for the inputs that a call leaves out
    output_dtypes: tuple[str | None, ...] = ()  # of an elementwise op; None is the key's
    # (input, output) for an in-place form that reserves no name, as one from `inplace` does.
    inplace_pairs: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        self.arguments = self.inputs + tuple(attribute.name for attribute in self.attributes)
        self.kernel_arguments = self.arguments if self.kernel_params is None else self.kernel_params
        self.inputs_read = {*self.inputs} & {*self.kernel_arguments} - {*self.no_need_buffer}
        self.has_float_attributes = any(attribute.is_float for attribute in self.attributes)
        is_several = len(self.outputs) > 1
        outs = [f"out[{i}]" for i in range(len(self.outputs))] if is_several else ["out"]
        self.operand_names = (*self.inputs, *outs)
        self.labels = tuple(f"{self.name}: {name}" for name in self.operand_names)  # for errors
        self.result_type = RESULT_TYPES[self.result_fields or self.outputs] if is_several else None
        self.visible = [i for i, name in enumerate(self.outputs) if name not in self.intermediate]
        shown = tuple((self.result_fields or self.outputs)[i] for i in self.visible)
        self.visible_type = RESULT_TYPES[shown] if len(shown) > 1 else None
        pairs = [(self.inplace, self.outputs[0])] if self.inplace else self.inplace_pairs
        # For each output that the in-place form writes: its position, and that of its input.
        self.written = [(self.outputs.index(out), self.inputs.index(x)) for x, out in pairs]
        self.origin = BUILT_IN
        # Oldest first, overridden ones included. Replaced whole, so readers need no lock.
        self.kernels: tuple[Kernel, ...] = ()
        self.forward_op: Op | None = None
        self.gradient_ops: tuple[Op, ...] = ()
        self.derived: Op | None = None  # see `derived_gradient`
        self.is_derived = self.is_formula = False  # the latter if a formula decorator made it
        self.functions: dict[str, Callable[..., Array]] = {}  # by name, if they pickle by value
        self.packed: bytes | None = None  # the pickle that it came from
        self.retirement: str | None = None  # why it may no longer be called
        self.revise()

    def revise(self) -> None:
        """Marks a change of meaning, which work that was put off must notice."""
        self.revision = str(next(_revisions))  # text, which torch.compile never makes symbolic
        _every_op[self.revision] = self
        self.invalidate()

    def invalidate(self) -> None:
        """A thread that is planning meanwhile stores its stale result in the abandoned cache."""
        self.traits: Traits | None = None
        self.deciding: frozenset[str] | None = None  # the arguments whose values choose a plan
        self.selections = Cache[Hashable, Selection](_MOST_SELECTIONS)
        self.calls = Cache[Hashable, Run](MOST_BOUND_CALLS)
        self.lists: object = None  # where `foreach` keeps what it has bound

    def check_callable(self) -> None:
        if self.retirement:
            raise TypeError(
                f"{self.name}: the op was {self.retirement}; call it through its new function, "
                "or give each definition its own __name__"
            )

    def redefined(self, since: str) -> RuntimeError:
        """For work that was put off, and finds another revision."""
        return RuntimeError(
            f"{self.name}: the op was redefined after {since}; "
            "make the call again, or give each definition its own name"
        )

    @property
    def kernel_table(self) -> dict[KernelKey, Kernel]:
        return by_key(self.kernels)

    @property
    def code(self) -> PlannedKernel | None:
        """That of its oldest kernel of ours, which says what it computes."""
        codes = (kernel.load() for kernel in self.kernels if kernel.is_ours)
        return next((code for code in codes if isinstance(code, PlannedKernel)), None)

    @property
    def derivable(self) -> PlannedKernel | None:
        """The code whose derivative is the op's. A user's formula has the last word."""
        for kernel in reversed(self.kernels):
            if kernel.is_users_formula:
                return cast(PlannedKernel, kernel.function)
        # A plain kernel in the place of a derived one may give another gradient on purpose.
        code, has_plain = self.code, any(not (k.is_ours or k.name) for k in self.kernels)
        return None if code and code.is_derived and code.is_users and has_plain else code

    @property
    def is_filled(self) -> bool:
        """Of a backward op: whether it has only derived kernels, as have any after it."""
        later = [op.is_filled for op in self.gradient_ops if op.kernels]
        return bool(self.kernels) and all([k.is_derived for k in self.kernels] + later)

    @property
    def formula(self) -> PlannedKernel | None:
        """The code that defines it, if no spec does."""
        return self.code if self.is_formula or self.is_derived else None

    @property
    def float_outputs(self) -> list[str]:
        """All but those that it declares to be bools or integers."""
        pairs = zip(self.outputs, self.output_dtypes or [None] * len(self.outputs), strict=True)
        return [name for name, dtype in pairs if not dtype or DTYPES[dtype] in FLOATS]

    @property
    def root(self) -> "Op":
        return self.forward_op.root if self.forward_op else self

    @property
    def yields(self) -> bool:
        """Whether a user's op may take its name."""
        return self.origin == BUILT_IN and self.name not in RESERVED_NAMES

    @property
    def saves_only_reads(self) -> bool:
        """Whether autodiff may ask the kernel, and not the spec, which inputs it needs."""
        is_plain = self.is_derived and all(kernel.is_derived for kernel in self.kernels)
        return is_plain and (self.derived is None or self.derived.saves_only_reads)

    def identity(self) -> tuple[object, ...]:
        """Equal for two definitions of what is the same op: its signature, and its formula."""
        types, formula = [attribute.type for attribute in self.attributes], self.formula
        signature = self.inputs, self.kernel_arguments, types, self.outputs, *self.intermediate
        formulas = (*self.output_dtypes, *self.result_fields) if formula else ()
        return *signature, *formulas, formula and formula.fingerprint()

    def entry(self) -> dict[str, Any]:
        """The fields, with each attribute as its name and type."""
        entry = {field.name: getattr(self, field.name) for field in fields(self)}
        return entry | {"attributes": [(a.name, a.type) for a in self.attributes]}

    def source_of(self, name: str) -> tuple[str, bool]:
        """For a name of this backward op: the forward op's name, and whether it is its gradient.

        An attribute that the forward op lacks has the empty name.
        """
        forward = self.forward_op
        assert forward
        names = dict(self.forward_names) or {n: n for n in forward.arguments + forward.outputs}
        if name in names and name not in self.outputs:
            return names[name], False
        return names.get(name.removesuffix("_grad"), ""), True

    def is_result_of_root(self, name: str) -> bool:
        """Whether this tensor is an output of the first forward op, or a gradient of one."""
        if self.forward_op:
            return self.forward_op.is_result_of_root(self.source_of(name)[0])
        return name in self.outputs

    def named_attributes(self, values: Attributes) -> dict[str, Any]:
        return dict(zip(self.arguments[len(self.inputs) :], values, strict=True))

    def check_attributes(self, values: Attributes) -> Attributes:
        pairs = zip(self.attributes, values, strict=True)
        return tuple([attribute.check(self.name, value) for attribute, value in pairs])

    def result(self, outputs: Sequence[Array]) -> Array:
        """What a call returns."""
        return tuple.__new__(self.result_type, outputs) if self.result_type else outputs[0]

    def outputs_of(self, result: Array) -> Arrays:
        return result if self.result_type else (result,)


class ResultTypes(dict[tuple[str, ...], type[Arrays]]):
    """The named tuple for each set of outputs. Results refer to them, so none is dropped."""

    on_new: Callable[[type[Arrays]], None] | None = None

    def __missing__(self, names: tuple[str, ...]) -> type[Arrays]:
        kind = cast(Any, namedtuple)("Result", names, rename=True)
        # The class cannot be imported, so a pickle holds its fields.
        kind.__reduce__ = lambda self: (restore_result, (names, tuple(self)))
        if self.on_new:
            self.on_new(kind)
        return self.setdefault(names, kind)


RESULT_TYPES = ResultTypes()


def restore_result(names: tuple[str, ...], values: Arrays) -> Arrays:
    """Stored pickles name this function."""
    return tuple.__new__(RESULT_TYPES[names], values)


def link(family: Iterable[Op]) -> None:
    """Joins ops to the forward and backward ops that they name."""
    ops = {op.name: op for op in family}
    for op in ops.values():
        op.forward_op = ops.get(op.forward or "", op.forward_op)
        op.gradient_ops = tuple(ops[name] for name in op.backward)


def op_at(revision: str, name: str = "an op") -> Op:
    if op := _every_op.get(revision):
        return op
    raise RuntimeError(f"{name}: the op was redefined and is gone; make the call again")


def invalidate_every_op() -> None:
    for reference in _every_op.valuerefs():
        if op := reference():
            op.invalidate()


def origin_of(function: Callable[..., object]) -> Origin:
    code = function.__code__
    return Origin(code.co_filename, code.co_firstlineno, function.__module__)
