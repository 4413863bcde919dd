"""What a formula takes from outside itself: constants, helpers and modules."""

import builtins
import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from minphi import row
from minphi.core.factory import KernelFactory

_LIBRARIES = ("builtins", "math", "cmath", "operator", "_operator", "numpy", "numba")
_ABSENT, _GRADIENT, _COPY = object(), "minphi_gradient", "frozen copy"
# What has been read, by its owner's id and its name. The owner is kept, so that the id stays its.
Snapshot: TypeAlias = dict[tuple[int, str], tuple[object, Any]]


class FormulaError(TypeError):
    """A formula cannot be compiled. It is raised without the op's name, which the caller adds."""

    def __init__(self, reason: str, place: tuple[str, int] | None = None) -> None:
        """`place` is a file and line. Without one, the fault is the formula's as a whole."""
        super().__init__(reason)
        self.place = place


class Gradient(NamedTuple):
    """The hand-written gradient of a helper that is itself an op."""

    function: FunctionType | str  # or why it cannot be used
    positions: tuple[int, ...]  # of its arguments, among the inputs, outputs and their gradients


def gradient_of(helper: FunctionType) -> Gradient | None:
    found = vars(helper).get(_GRADIENT)  # a plain tuple, since pickles hold it
    return Gradient(*found) if found else None


def is_helper(value: object) -> TypeGuard[FunctionType]:
    """A function to compile along with the formula, as opposed to one that Numba knows."""
    return isinstance(value, FunctionType) and not _is_from_library(value)


def undecorated(value: Any) -> Any:
    """The function behind Numba's decorators, or behind an op that is only a formula."""
    if _is_built_in_op(value):
        op = KernelFactory.built_in.get(value.__name__)
        return getattr(op.code, "source", value) if op and not op.backward else value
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
    attributes = {step.argval for step in instructions(code) if step.opname.startswith("LOAD_")}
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

    names = {step.argval for step in instructions(code) if step.opname == "LOAD_GLOBAL"}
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
        if (key := (id(value), _COPY)) not in snapshot:
            if isinstance(made := copy(value, name), Unusable):
                return made
            snapshot[key] = value, made
        return snapshot[key][1]

    def copy(value: Any, name: str) -> object:
        if _is_built_in_op(source := undecorated(value)):  # `mp.row.sum` names `mp.sum` too
            return Unusable(f"{name} is an op on whole arrays")
        if is_helper(source):
            if gradient_of(source):  # from a pickle, and so frozen already
                return source
            kernel: Any = getattr(getattr(value, "op", None), "formula", None)
            fixed = getattr(kernel, "fixed", None)  # an op that has run keeps its own values
            helper = fixed or frozen(source, snapshot, (*callers, function))
            return with_gradient(helper, value, kernel) if kernel and kernel.gradient else helper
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

    def with_gradient(helper: FunctionType, value: object, kernel: Any) -> FunctionType:
        parts = helper.__code__, helper.__globals__, None, helper.__defaults__, helper.__closure__
        snapshot[id(value), _COPY] = value, (marked := FunctionType(*parts))  # it may call its op
        gradient = kernel.gradient
        seen = snapshot | kernel.seen | gradient.seen if kernel.fixed else snapshot
        try:
            found = gradient.fixed or frozen(gradient.source, seen)
        except FormulaError as error:
            found = str(error)
        vars(marked)[_GRADIENT] = found, gradient.positions
        return marked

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


def calls_rows(formula: FunctionType) -> bool:
    """Whether a frozen formula names a row function, itself or through its helpers."""
    found: list[object] = []
    with_captures(formula, lambda value, _: found.append(value))
    return any(
        calls_rows(value) if is_helper(value) else getattr(value, "__module__", "") == row.__name__
        for value in found
    )


def map_tuple(values: tuple[object, ...], convert: Callable[[Any], object]) -> object:
    return getattr(values, "_make", tuple)(map(convert, values))


class Unusable(str):
    """Why a formula cannot take some value. It is a fault only if the value is really read."""


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _is_built_in_op(value: object) -> TypeGuard[FunctionType]:
    return isinstance(value, FunctionType) and value.__globals__.get("__name__") == "minphi.api"


def _is_from_library(value: object) -> bool:
    module = getattr(value, "__module__", None) or ""
    if isinstance(value, FunctionType):  # `functools.wraps` may have lent it a library's module
        module = value.__globals__.get("__name__") or ""
    is_compiled = inspect.isbuiltin(value) or isinstance(value, np.ufunc)
    return is_compiled or module == row.__name__ or module.partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=256)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """With those of the functions that it defines."""
    inner = [instructions(one) for one in code.co_consts if isinstance(one, CodeType)]
    return sum(inner, tuple(dis.get_instructions(code)))
