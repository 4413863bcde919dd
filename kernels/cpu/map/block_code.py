"""The only part of a CPU loop that is compiled for each formula: a block of rows.

LLVM vectorises the loop along a row. The driver calls the block by its address.
"""

from llvmlite import ir

from minphi.kernels.compile.aliases import Value
from minphi.kernels.compile.builder_code import I8, I32, I64, Expr, Function
from minphi.kernels.compile.cpu import ENTRY, Source, target
from minphi.kernels.compile.formulas import call_formula, formula_modules
from minphi.kernels.compile.scalar_code import from_word, storage_type
from minphi.kernels.cpu.convert_code import CpuConverter
from minphi.kernels.cpu.linking_code import DIALECT, link_math
from minphi.kernels.cpu.map.gathering import COLUMN_TILE
from minphi.kernels.cpu.map.schedule import ANY, NONE, CpuVariant

_WORDS = I64.as_pointer()
_MOST_INTERLEAVED_CALLS = 12  # more keep the processor busy by themselves, and are slow to compile


def build(variant: CpuVariant) -> Source:
    """A function of a cursor, its strides across and down, the rows, a range of columns, and sums.

    Sum k has a tile at sums[k * COLUMN_TILE:]. Column i's terms are added to its element i, or else
    row i's total is written there.
    """
    body, formula = variant.body, variant.body.formula
    compiler = "minphi.kernels.compile.cpu_toolchain:compile_formula"
    modules, definitions, calls = link_math(formula_modules(formula, DIALECT, compiler, target()))
    is_long = 0 < calls <= _MOST_INTERLEAVED_CALLS
    kind = storage_type(body.dtype)
    f = Function(ir.Module(), ENTRY, [_WORDS, _WORDS, _WORDS, I64, I64, I64, kind.as_pointer()])
    if calls:
        prefer_wide_vectors(f)
    rows, start, stop, sums = f.arguments[3:]
    addresses, across, down = (
        [one[n] for n in range(len(body.operands))] for one in f.arguments[:3]
    )
    tiles = {n: sums.at(k * COLUMN_TILE) for k, n in enumerate(body.sums)}
    along_rows = body.row_sums if variant.by_columns else body.sums
    convert, accesses = CpuConverter(f.builder), f.distinct_node()

    def pointer(n: int, row: Expr, column: Expr | None = None) -> Expr:
        stored, first = storage_type(body.operands[n].dtype), addresses[n] + row * down[n]
        if column is None:
            return first.pointer_to(stored)
        if variant.strides[n] is ANY:
            return first.pointer_to(I8).at(column * across[n]).cast("bitcast", stored.as_pointer())
        return first.pointer_to(stored).at(column)

    def read(n: int, row: Expr, column: Expr | None = None) -> Expr:
        operand = body.operands[n]
        if operand.by_value:
            value = from_word(addresses[n], operand.dtype)
        else:
            value = pointer(n, row, column).load(align=1, group=accesses)
        return convert(value, operand.dtype, formula.parameters[n])

    def write(n: int, value: Expr, row: Expr, column: Expr | None = None) -> None:
        operand = body.operands[n]
        value = convert(value, formula.results[operand.result], operand.dtype)
        pointer(n, row, column).store(value, align=1, group=accesses)

    with f.range(0, rows) as row:
        is_fixed = [body.operands[n].by_value or variant.strides[n] is NONE for n in body.inputs]
        fixed = {n: read(n, row) for n in body.inputs if is_fixed[n]}
        totals = {n: f.variable(f.constant(0, kind)) for n in along_rows}
        with f.range(start, stop, hints=simd_hints(f, accesses, 4 * is_long)) as i:
            values = [fixed[n] if is_fixed[n] else read(n, row, i) for n in body.inputs]
            results = call_formula(f, formula, values)
            for n in range(len(body.inputs), len(body.operands)):
                result = results[body.operands[n].result]
                if n in totals:
                    totals[n].set(add_in_any_order(totals[n], result))
                elif n in tiles:
                    total = tiles[n].at(i)
                    total.store(total.load(group=accesses) + result, group=accesses)
                else:
                    write(n, result, row, i)
        for n, row_total in totals.items():
            if n in tiles:
                tiles[n][row] = row_total
            else:
                write(n, row_total, row)
    f.leave()
    return Source((str(f.module), *modules, *definitions))


def prefer_wide_vectors(f: Function) -> None:
    """On Intel's CPUs, LLVM would use half of each vector register."""
    set.add(f.definition.attributes, '"prefer-vector-width"="512"')  # llvmlite has no such one


def add_in_any_order(total: Expr, term: Expr) -> Expr:
    """LLVM may spread the additions over SIMD lanes. Their order is fixed once compiled."""
    if not term.is_float:
        return total + term
    return Expr(term.builder, term.builder.fadd(total.value, term.value, flags=("reassoc", "nsz")))


def simd_hints(f: Function, accesses: Value, interleave: int) -> list[Value]:
    # Elements are independent. Unless LLVM is told so, it runs an in-place op without SIMD.
    hints = [["llvm.loop.parallel_accesses", accesses]]
    if interleave:  # several vectors at a time, or each step of a math function waits for the last
        hints.append(["llvm.loop.interleave.count", I32(interleave)])
    return list(map(f.module.add_metadata, hints))
