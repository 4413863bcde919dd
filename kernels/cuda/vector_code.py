"""Loads and stores a pack of consecutive elements, up to 16 bytes, by vector accesses.

The hardware takes only aligned vectors. So a pack at any other address is loaded as the two vectors
that hold it, and shifted.
"""

from collections.abc import Callable
from itertools import pairwise

from llvmlite import ir

from minphi.kernels.compile.aliases import IrType
from minphi.kernels.compile.builder_code import I16, I32, VOID, Expr, Function, where
from minphi.kernels.cuda.instructions_code import (
    GLOBAL,
    asm,
    size_of,
)

Values = list[Expr]
# Gives the values of a load that has begun. Using them waits for it, so all loads begin first.
Loading = Callable[[], Values]


def load(pointer: Expr, width: int, condition: Expr | None = None) -> Loading:
    """A pack of four bytes or more may have a `condition`, without which its values are any."""
    kind = pointer.type.pointee
    if width * size_of(kind) < 4:
        pack = pointer.cast("bitcast", ir.VectorType(kind, width).as_pointer(GLOBAL)).load(width)
        return lambda: _lanes(pack)
    words = _load_words(pointer.address(), width * size_of(kind) // 4, condition)
    return lambda: recast(words, kind)


def store(pointer: Expr, values: Values) -> None:
    if len(values) * size_of(values[0].type) < 4:
        pack = _vector(values)
        pointer.cast("bitcast", pack.type.as_pointer(GLOBAL)).store(pack, len(values))
    else:
        _store_words(pointer.address(), recast(values, I32))


def load_shifted(f: Function, base: Expr, offset: Expr, width: int, span: Values) -> Loading:
    """Nothing is read outside the offsets of `span`: a pack at either end is read singly."""
    pointer, kind = base.at(offset), base.type.pointee
    size, count = size_of(kind), width * size_of(kind) // 4
    shift = pointer.address().cast("trunc", I32) & (4 * count - 1)
    start = offset - (shift // size).cast("zext", offset.type)
    stop = start + where(shift == 0, start.like(width), 2 * width)
    is_inside, aligned = (start >= span[0]) & (stop <= span[1]), pointer.address() & -4 * count
    words = _load_words(aligned, count, is_inside)
    words += _load_words(aligned + 4 * count, count, is_inside & (shift != 0))

    def values() -> Values:
        held = list(map(f.variable, recast(_shifted(f, words, shift, size), kind)))
        with f.when(~is_inside):
            for i, lane in enumerate(held):
                lane.set(pointer[i])
        return [lane.get() for lane in held]

    return values


def _shifted(f: Function, words: Values, shift: Expr, itemsize: int) -> Values:
    """Half of the words, from byte `shift` on. That is a whole number of elements."""
    count, step = len(words) // 2, len(words) // 4
    while 4 * step >= max(itemsize, 4):
        moves = shift & 4 * step != 0
        words = [
            where(moves, later, word) for word, later in zip(words, words[step:], strict=False)
        ]
        step //= 2
    if itemsize >= 4:
        return words[:count]
    b, bits = f.builder, (shift * 8).value
    text, pairs = "shf.r.wrap.b32 $0, $1, $2, $3;", pairwise(words[: count + 1])
    return [
        Expr(b, asm(b, I32, text, "=r,r,r,r", low.value, high.value, bits)) for low, high in pairs
    ]


def _operands(first: int, count: int) -> tuple[str, str]:
    """An access's type, and its registers."""
    names = ", ".join(f"${first + i}" for i in range(count))
    return (f"v{count}.b32", f"{{{names}}}") if count > 1 else ("b32", names)


def _load_words(address: Expr, count: int, condition: Expr | None = None) -> Values:
    """In PTX, since NVVM splits some vectors, and a branch would make the load be waited for."""
    b, (kind, names) = address.builder, _operands(0, count)
    text, arguments = f"ld.global.{kind} {names}, [${count}];", [address.value]
    if condition is not None:
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; @p {text} }}"
        arguments.append(condition.cast("zext", I32).value)
    constraints = "=r," * count + "l," + "r," * (len(arguments) - 1) + "~{memory}"
    returns = ir.LiteralStructType([I32] * count) if count > 1 else I32
    words = Expr(b, asm(b, returns, text, constraints, *arguments))
    return [words.field(i) for i in range(count)] if count > 1 else [words]


def _store_words(address: Expr, words: Values) -> None:
    text = "st.global.{} [$0], {};".format(*_operands(1, len(words)))
    arguments = [one.value for one in (address, *words)]
    asm(address.builder, VOID, text, "l," + "r," * len(words) + "~{memory}", *arguments)


def recast(values: Values, kind: IrType) -> Values:
    """The same bytes as values of another type."""
    if size_of(values[0].type) == size_of(kind):
        return [value.cast("bitcast", kind) for value in values]
    if kind == I16:  # as shifts, LLVM widens a bfloat16 by one instruction
        return [half.cast("trunc", I16) for word in values for half in (word, word >> 16)]
    count = len(values) * size_of(values[0].type) // size_of(kind)
    return _lanes(_vector(values).cast("bitcast", ir.VectorType(kind, count)))


def _vector(values: Values) -> Expr:
    b, vector = values[0].builder, ir.VectorType(values[0].type, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        vector = b.insert_element(vector, value.value, I32(lane))
    return Expr(b, vector)


def _lanes(vector: Expr) -> Values:
    b = vector.builder
    return [Expr(b, b.extract_element(vector.value, I32(i))) for i in range(vector.type.count)]
