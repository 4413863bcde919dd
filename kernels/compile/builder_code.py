"""Writes LLVM IR with Python's operators and `with` blocks, for either backend.

Python runs once, while the code is written, so its loops unroll and its `if`s choose what to write.
This is much quicker than Numba, which must first infer the types of a whole function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NoReturn, TypeAlias

from llvmlite import ir

from minphi.kernels.compile.aliases import Builder, IrType, Value

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()
Term: TypeAlias = "Expr | float"  # a Python number takes the type of the other operand
Combine: TypeAlias = Callable[["Expr", "Expr"], "Expr"]
_Operator: TypeAlias = Callable[["Expr", Term], "Expr"]


def _operator(on_integers: str, on_floats: str = "", swap: bool = False) -> _Operator:
    def apply(self: "Expr", other: Term) -> "Expr":
        pair = self.value, self.like(other).value
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Expr(self.builder, emit(*(pair[::-1] if swap else pair)))

    return apply


def _comparison(test: str) -> _Operator:
    def apply(self: "Expr", other: Term) -> "Expr":
        b = self.builder
        on_floats = b.fcmp_unordered if test == "!=" else b.fcmp_ordered
        compare = on_floats if self.is_float else b.icmp_signed
        return Expr(b, compare(test, self.value, self.like(other).value))

    return apply


class Expr:
    """A number, a vector or a pointer in the code being written.

    Integers compare as signed. `//`, `%` and `>>` are for those that are not negative.
    """

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self._value, self.type = builder, value, value.type

    @property
    def value(self) -> Value:
        return self._value

    @property
    def is_float(self) -> bool:
        return isinstance(getattr(self.type, "element", self.type), ir.FloatType | ir.DoubleType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__, __rshift__ = _operator("udiv"), _operator("urem"), _operator("lshr")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))  # type: ignore[assignment]

    def __neg__(self) -> "Expr":
        return Expr(self.builder, self.builder.fneg(self.value)) if self.is_float else 0 - self

    def __invert__(self) -> "Expr":
        return self ^ -1

    def __bool__(self) -> NoReturn:
        raise TypeError("its value is not known yet; use `where` or `Function.when`")

    def __getitem__(self, index: Term) -> "Expr":
        return self.at(index).load()

    def __setitem__(self, index: Term, value: Term) -> None:
        self.at(index).store(value)

    def load(self, align: int | None = None, group: Value = None) -> "Expr":
        """`group` is metadata by which a loop's hints can name this access."""
        return Expr(self.builder, _grouped(self.builder.load(self.value, align=align), group))

    def store(self, value: Term, align: int | None = None, group: Value = None) -> None:
        stored = value.value if isinstance(value, Expr) else self.type.pointee(value)
        _grouped(self.builder.store(stored, self.value, align), group)

    def field(self, index: int) -> "Expr":
        return Expr(self.builder, self.builder.extract_value(self.value, index))

    def at(self, index: Term) -> "Expr":
        """This pointer, moved by some elements."""
        if not isinstance(index, Expr) and index == 0:
            return self
        steps = index.value if isinstance(index, Expr) else I64(index)
        return Expr(self.builder, self.builder.gep(self.value, [steps], inbounds=True))

    def like(self, other: Term) -> "Expr":
        return other if isinstance(other, Expr) else Expr(self.builder, self.type(other))

    def cast(self, instruction: str, kind: IrType) -> "Expr":
        """By an LLVM instruction, such as `sext`, `trunc`, `fpext` or `bitcast`."""
        return Expr(self.builder, getattr(self.builder, instruction)(self.value, kind))

    def pointer_to(self, kind: IrType, space: int = 0) -> "Expr":
        """This address as a pointer."""
        return self.cast("inttoptr", kind.as_pointer(space))

    def address(self) -> "Expr":
        return self.cast("ptrtoint", I64)


def _grouped(access: Value, group: Value) -> Value:
    if group is not None:
        access.set_metadata("llvm.access.group", group)
    return access


class _Distinct(ir.MDValue):  # type: ignore[misc]
    """llvmlite has no way to write a metadata node that is equal to no other."""

    def descr(self, text: list[str]) -> None:
        text.append("distinct ")
        super().descr(text)

    __eq__, __hash__ = object.__eq__, object.__hash__


class Variable(Expr):
    """Read afresh at each use. `+=` changes it in place."""

    def __init__(self, slot: Expr, first: Expr) -> None:
        self.builder, self._slot, self.type = slot.builder, slot, first.type
        self.set(first)

    @property
    def value(self) -> Value:
        return self._slot[0].value

    def get(self) -> Expr:
        return self._slot[0]

    def set(self, value: Term) -> None:
        self._slot[0] = value

    def __iadd__(self, step: Term) -> "Variable":
        self.set(self + step)
        return self


def where(condition: Expr, chosen: Term, otherwise: Term) -> Expr:
    """At least one of the two must be an `Expr`."""
    model, b = chosen if isinstance(chosen, Expr) else otherwise, condition.builder
    assert isinstance(model, Expr)
    return Expr(b, b.select(condition.value, model.like(chosen).value, model.like(otherwise).value))


def smaller(a: Expr, b: Term) -> Expr:
    return where(a < b, a, b)


def larger(a: Expr, b: Term) -> Expr:
    return where(a > b, a, b)


def pairwise(combine: Combine, values: Sequence[Expr]) -> Expr:
    if not (half := len(values) // 2):
        return values[0]
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:]))


def call_function(builder: Builder, name: str, returns: IrType, *args: Value) -> Value:
    """Calls an LLVM intrinsic or another function, and declares it if that is still to do."""
    module, kind = builder.module, ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(module.globals.get(name) or ir.Function(module, kind, name), args)


class Function:
    """A function that is being written into a module."""

    def __init__(
        self, module: ir.Module, name: str, parameters: Sequence[IrType], returns: IrType = VOID
    ) -> None:
        self.module = module
        self.definition = ir.Function(module, ir.FunctionType(returns, parameters), name)
        self._entry = ir.IRBuilder(self.definition.append_basic_block())
        self.builder = ir.IRBuilder(self.definition.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.arguments = [Expr(self.builder, argument) for argument in self.definition.args]

    def constant(self, number: float, kind: IrType = I64) -> Expr:
        return Expr(self.builder, kind(number))

    def array(self, kind: IrType, length: Expr | int) -> Expr:
        """On the stack until the function returns, so not for use inside a loop."""
        if isinstance(length, Expr):
            memory = self.builder.alloca(kind, length.value)
        else:
            memory = self._entry.alloca(kind, I32(length))
        memory.align = 64
        return Expr(self.builder, memory)

    def variable(self, first: Expr) -> Variable:
        return Variable(Expr(self.builder, self._entry.alloca(first.type)), first)

    def call(self, callee: str | Expr, returns: IrType, *args: Expr) -> Expr:
        """`callee` is a function's name or its address."""
        b, values = self.builder, [arg.value for arg in args]
        if isinstance(callee, str):
            return Expr(b, call_function(b, callee, returns, *values))
        pointer = callee.pointer_to(ir.FunctionType(returns, [value.type for value in values]))
        return Expr(b, b.call(pointer.value, values))

    def leave(self, result: Expr | None = None) -> None:
        self.builder.ret_void() if result is None else self.builder.ret(result.value)

    def distinct_node(self) -> Value:
        return _Distinct(self.module, [], str(len(self.module.metadata)))

    def scalar_hints(self, unroll: int = 1) -> list[Value]:
        """For a loop that is not to be vectorised."""
        counts = {"vectorize.width": 1, "interleave.count": 1, "unroll.count": unroll}
        return [self.module.add_metadata([f"llvm.loop.{k}", I32(n)]) for k, n in counts.items()]

    def rolled(self) -> list[Value]:
        """The hints for a loop that is not to be unrolled."""
        return [self.module.add_metadata(["llvm.loop.unroll.disable"])]

    @contextmanager
    def when(self, condition: Expr | None) -> Iterator[None]:
        """None stands for a condition that is known to hold."""
        with nullcontext() if condition is None else self.builder.if_then(condition.value):
            yield

    def branches(self, condition: Expr) -> Iterator[bool]:
        """A `for` over this writes the code for a true condition, then for a false one."""
        with self.builder.if_else(condition.value) as sides:
            for holds, side in zip((True, False), sides, strict=True):
                with side:
                    yield holds

    @contextmanager
    def repeat(self, test: Callable[[], Expr], hints: Sequence[Value] = ()) -> Iterator[None]:
        """A while loop. `hints` are LLVM's metadata for it."""
        b = self.builder
        head, body, end = (b.append_basic_block() for _ in range(3))
        b.branch(head)
        b.position_at_end(head)
        b.cbranch(test().value, body, end)
        b.position_at_end(body)
        yield
        back = b.branch(head)
        if hints:
            node = self.distinct_node()
            node.operands = (node, *hints)  # a loop's node begins with itself
            back.set_metadata("llvm.loop", node)
        b.position_at_end(end)

    @contextmanager
    def range(
        self, start: Term, stop: Expr, step: Term = 1, hints: Sequence[Value] = ()
    ) -> Iterator[Expr]:
        index = self.variable(stop.like(start))
        with self.repeat(lambda: index < stop, hints):
            yield index.get()
            index += step
