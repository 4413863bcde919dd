"""What a formula takes from outside itself: constants, helpers and modules."""

import builtins
import dis
import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias, TypeGuard

import numpy as np

_LIBRARIES = ("builtins", "math", "cmath", "operator", "_operator", "numpy", "numba")
_ABSENT = object()
# What has been read, by its owner's id and its name. The owner is kept, so that the id stays its.
Snapshot: TypeAlias = dict[tuple[int, str], tuple[object, Any]]


class FormulaError(TypeError):
    """A formula cannot be compiled. It is raised without the op's name, which the caller adds."""

    def __init__(self, reason: str, place: tuple[str, int] | None = None) -> None:
        """`place` is a file and line. Without one, the fault is the formula's as a whole."""
        super().__init__(reason)
        self.place = place


def is_helper(value: object) -> TypeGuard[FunctionType]:
    """A function to compile along with the formula, as opposed to one that Numba knows."""
    return isinstance(value, FunctionType) and not _is_from_library(value)


def undecorated(value: Any) -> Any:
    """The function behind Numba's decorators, or behind an op that `elementwise` made."""
    if type(value).__name__ in ("CFunc", "DUFunc"):
        return value.__wrapped__
    return getattr(value, "py_func", None) or getattr(value, "formula", value)


def with_captures(
    function: FunctionType, convert: Callable[[object, str], object], seen: Snapshot | None = None
) -> FunctionType:
    """A copy that sees `convert(value, name)` for each outside value that `function` names.

    A module is replaced by one that holds only the attributes that are named, each converted.
    A name that is in `seen` has the value from there, and any other is added to it.
    """
    snapshot = {} if seen is None else seen
    code, scope = function.__code__, function.__globals__
    attributes = {step.argval for step in _instructions(code) if step.opname.startswith("LOAD_")}
    attributes = {name for name in attributes if isinstance(name, str)}

    def read(owner: object, name: str, value: object) -> object:
        if value is not _ABSENT:
            snapshot.setdefault((id(owner), name), (owner, value))
        return snapshot.get((id(owner), name), (owner, value))[1]

    def captured(value: object, name: str, parents: tuple[ModuleType, ...] = ()) -> object:
        if value is _ABSENT:
            raise FormulaError(f"{name} is not yet defined")
        if not isinstance(value, ModuleType):
            return convert(value, name)
        module, members = ModuleType(value.__name__), vars(value)
        for key in sorted(attributes):
            member = read(members, key, members.get(key, _ABSENT))
            if not any(member is other for other in (_ABSENT, *parents)):
                setattr(module, key, captured(member, f"{name}.{key}", (*parents, value)))
        return module

    names = {step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"}
    found = {n: read(scope, n, scope.get(n, vars(builtins).get(n, _ABSENT))) for n in sorted(names)}
    namespace = {n: captured(value, n) for n, value in found.items() if value is not _ABSENT}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(captured(read(cell, "", _contents(cell)), n)) for n, cell in cells)
    defaults = tuple(convert(value, "a default") for value in function.__defaults__ or ())
    namespace |= {"__name__": "formula", "__builtins__": builtins}
    return FunctionType(code, namespace, None, defaults or None, closure or None)


def frozen(
    function: FunctionType, seen: Snapshot | None = None, callers: tuple[FunctionType, ...] = ()
) -> FunctionType:
    """A copy that no later assignment can change. Copies that share `seen` see the same values."""
    if function in callers:
        raise FormulaError(f"{function.__name__} calls itself")
    snapshot = {} if seen is None else seen

    def freeze(value: object, name: str) -> object:
        if (key := (id(value), "frozen copy")) not in snapshot:
            if isinstance(made := copy(value, name), Unusable):
                return made
            snapshot[key] = value, made
        return snapshot[key][1]

    def copy(value: Any, name: str) -> object:
        if is_helper(source := undecorated(value)):
            kernel = getattr(getattr(value, "op", None), "formula", None)
            fixed = getattr(kernel, "fixed", None)  # an op that has run keeps its own values
            return fixed or frozen(source, snapshot, (*callers, function))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            if np.any(getattr(value, "mask", False)):
                return Unusable(f"{name} has masked elements; capture {name}.filled(...)")
            return np.array(value, value.dtype.newbyteorder("="), order="C")
        if isinstance(value, tuple):
            return map_tuple(value, lambda item: freeze(item, name))
        if value is None or isinstance(value, int | float | str | np.number | np.bool_):
            return value
        if callable(value) and _is_from_library(value):
            return value
        return Unusable(f"{name} is a {type(value).__name__}")

    return with_captures(function, freeze, snapshot)


@lru_cache(maxsize=256)
def functions_called(formula: FunctionType) -> tuple[str, ...]:
    """The names of the library functions that a formula uses, itself or through its helpers."""
    names: set[str] = set()

    def note(value: object, name: str) -> None:
        if is_helper(value):
            names.update(functions_called(value))
        elif callable(value):  # it may be imported under another name, or have two
            names.update((getattr(value, "__name__", name), name.rpartition(".")[2]))

    with_captures(formula, note)
    return tuple(sorted(names))


def map_tuple(values: tuple[object, ...], convert: Callable[[Any], object]) -> object:
    return getattr(values, "_make", tuple)(map(convert, values))


class Unusable(str):
    """Why a formula cannot take some value. It is a fault only if the value is really read."""


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _is_from_library(value: object) -> bool:
    module = getattr(value, "__module__", None) or ""
    if isinstance(value, FunctionType):  # `functools.wraps` may have lent it a library's module
        module = value.__globals__.get("__name__") or ""
    is_compiled = inspect.isbuiltin(value) or isinstance(value, np.ufunc)
    return is_compiled or module.partition(".")[0] in _LIBRARIES


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
