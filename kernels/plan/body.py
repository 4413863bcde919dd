"""What a loop does to one element. The machine code depends on this, and never on sizes."""

from enum import IntEnum
from functools import lru_cache
from types import FunctionType
from typing import NamedTuple

from minphi.core.dtypes import DType
from minphi.kernels.compile.captures import functions_called
from minphi.kernels.expr.graph import Graph
from minphi.kernels.expr.nodes import parameter

_NUMBER_CODES = {"f": "d", "i": "q", "u": "Q"}


class Opaque(NamedTuple):
    """A formula that could not be traced, which Numba compiles whole."""

    function: FunctionType
    arguments: tuple[int | bool | None, ...]  # each is a parameter's position, a bool or None
    is_gradient: bool = False  # which may return None for zero

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def calls(self) -> tuple[str, ...]:
        return functions_called(self.function)


class Formula(NamedTuple):
    """All that a loop knows of its formula, which it calls as `compile.formulas.call_formula`."""

    source: Graph | Opaque
    dtype: DType  # of its arithmetic
    parameters: tuple[DType, ...]
    results: tuple[DType, ...]


class Role(IntEnum):
    """A loop's operands come in this order."""

    INPUT = 0
    OUTPUT = 1
    ROW_SUM = 2  # in a loop that sums down columns: the sum of each piece of each row
    SUM = 3  # over the loop's swept space


INPUT, OUTPUT, ROW_SUM, SUM = Role


class Operand(NamedTuple):
    dtype: DType
    role: Role = INPUT
    result: int = 0  # which of the formula's results it takes, unless it is an input
    by_value: bool = False


class Body(NamedTuple):
    formula: Formula
    operands: tuple[Operand, ...]
    # The rest follow from those, and are kept because every plan needs them.
    inputs: range  # this and the next three are positions among the operands
    outputs: range
    row_sums: range
    sums: range
    calls: tuple[str, ...]  # the library functions behind the formula, which hint at its cost
    itemsizes: tuple[int, ...]
    struct_codes: str  # every operand travels as 8 bytes: an address, or a number

    @property
    def dtype(self) -> DType:
        return self.formula.dtype

    def describe(self, backend: str) -> str:
        return f"{self.formula.source.name} for the {backend} ({self.operands[-1].dtype})"


@lru_cache(maxsize=1024)
def body_of(formula: Formula, operands: tuple[Operand, ...]) -> Body:
    ends = [len([one for one in operands if one.role <= role]) for role in Role]
    inputs, outputs, row_sums, sums = map(range, [0, *ends], ends)
    codes = "".join(_NUMBER_CODES[one.dtype.kind] if one.by_value else "Q" for one in operands)
    calls, sizes = formula.source.calls, tuple(operand.dtype.itemsize for operand in operands)
    return Body(formula, operands, inputs, outputs, row_sums, sums, calls, sizes, codes)


@lru_cache(maxsize=256)
def adding_formula(dtype: DType, count: int) -> Formula:
    """For a loop that adds up partial sums, with an input for each of its outputs."""
    dtypes, partials = (dtype,) * count, [parameter(f"partial {i}", dtype) for i in range(count)]
    return Formula(Graph("a sum", partials, partials), dtype, dtypes, dtypes)


def adding_body(dtype: DType, outputs: tuple[Operand, ...]) -> Body:
    return body_of(adding_formula(dtype, len(outputs)), (Operand(dtype),) * len(outputs) + outputs)
