"""Names for the values of Numba and llvmlite, which have no types that mypy could check."""

from typing import Any, TypeAlias

Capability: TypeAlias = tuple[int, int]  # of a GPU

# While code is emitted.
Builder: TypeAlias = Any  # llvmlite's IRBuilder
Value: TypeAlias = Any  # an llvmlite value
IrType: TypeAlias = Any  # its type
Context: TypeAlias = Any  # Numba's typing or target context
NumbaType: TypeAlias = Any  # a Numba type or signature
Typed: TypeAlias = Any  # what an intrinsic returns: its signature, and the function that emits it
Node: TypeAlias = Any  # a part of Numba's own IR

# Inside a kernel.
Jitted: TypeAlias = Any  # a function or intrinsic that it can call
