"""Kernels whose formula is a Python function: the built-in ones, and users'."""

import inspect
import linecache
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any

from minphi.core.dtypes import DType, compute_dtype
from minphi.core.kernel import PlannedKernel, Signature, Usage, Wiring
from minphi.core.meta import number_meta
from minphi.kernels.compile.cache import compile_lock, fingerprint
from minphi.kernels.compile.captures import FormulaError, Snapshot, frozen
from minphi.kernels.derived import DerivedKernel
from minphi.kernels.expr.graph import host_function
from minphi.kernels.expr.nodes import Level, Node, cast
from minphi.kernels.expr.operations import Untraceable
from minphi.kernels.expr.tracing import trace
from minphi.kernels.formula_kernel import (
    Align,
    Arguments,
    Form,
    FormulaKernel,
    Results,
    result_dtypes,
)
from minphi.kernels.plan.body import Formula, Opaque


class FunctionKernel(FormulaKernel):
    """Its parameters name the op's arguments, and it returns one value for each output."""

    source: Any  # a FunctionType, which mypy would take for a method

    def __init__(
        self,
        source: Callable[..., object],
        align: Align | None = None,
        keeps_kinds: bool = False,
        names: Sequence[str] = (),
        along_rows: bool = False,
    ) -> None:
        """`names` are the arguments behind the parameters, where those have other names."""
        assert isinstance(source, FunctionType)
        code, annotations = source.__code__, source.__annotations__
        super().__init__(source.__name__, names or code.co_varnames[: code.co_argcount])
        self.source, self.align, self.keeps_kinds = source, align, keeps_kinds
        self.is_gradient, self.along_rows = self.name.endswith("_grad"), along_rows
        self.conditions = frozenset(name for name in annotations if annotations[name] is bool)

    def function(self) -> FunctionType:
        return self.source

    def derivative(self, wiring: Wiring) -> PlannedKernel | None:
        return DerivedKernel(self, wiring)

    def derived(self, name: str) -> FormulaKernel:
        """The kernel of a backward entry that takes the same inputs and `out_grad`."""
        same: dict[str, str | None] = {one: one for one in self.names}
        return DerivedKernel(
            self, Wiring(name, self.name, same, (None,), ("out_grad",), self.names)
        )

    def results(self, arguments: Arguments, dtype: DType, wanted: Sequence[bool]) -> Results:
        try:
            function = self.function()
        except FormulaError as error:
            raise Untraceable(str(error)) from None
        found = trace(function, [arguments[name] for name in self.names], dtype, self.along_rows)
        if len(found) != len(wanted) or (None in found and not self.is_gradient):
            raise Untraceable("it does not return one number for each output")
        return found

    def untraced(self, reason: str, signature: Signature, arguments: Arguments) -> Form:
        if self.along_rows:
            raise FormulaError(f"a row formula must be traced, but {reason}")
        computed, inputs = compute_dtype(signature.dtype), list(signature.inputs)
        nodes = {name: node for name in self.names if isinstance(node := arguments[name], Node)}
        numbers = [node for node in nodes.values() if node.level is Level.CALL]
        numbers = [cast(node, computed) if node.is_float else node for node in numbers]
        tensors = [name for name in nodes if name in inputs]
        order = [name for name in nodes if name not in inputs] + tensors
        places = [order.index(n) if n in nodes else arguments[n] for n in self.names]
        source = Opaque(self.function(), tuple(places), self.is_gradient)  # type: ignore[arg-type]
        dtypes = tuple([node.dtype for node in (*numbers, *map(nodes.__getitem__, tensors))])
        return Form(
            Formula(source, computed, dtypes, result_dtypes(signature)),
            (*range(len(numbers)), *[len(numbers) + inputs.index(name) for name in tensors]),
            Usage(frozenset(tensors), (True,) * len(signature.outputs)),
            lambda: f"# It runs opaque, since {reason}.\n{_source_text(self.source)}",
            tuple([number_meta(node.dtype) for node in numbers]),
            host_function(numbers, list(signature.attributes)),
        )


class CopyKernel(FunctionKernel):
    """It restates its calls in a way that a derivative could not follow."""

    def derivative(self, wiring: Wiring) -> PlannedKernel | None:
        return None


class UserFormulaKernel(FunctionKernel):
    """A formula that may not compile, and whose globals may change.

    The first call of either a formula or its gradient fixes the values for both.
    """

    is_users = True

    def __init__(
        self,
        op: str,
        source: FunctionType,
        names: Sequence[str],
        is_gradient: bool = False,
        along_rows: bool = False,
    ) -> None:
        super().__init__(source, keeps_kinds=True, names=names, along_rows=along_rows)
        self.name, self.is_gradient, self.conditions = op, is_gradient, frozenset()
        self.forward: UserFormulaKernel | None = None
        self.gradient: UserFormulaKernel | None = None
        self.positions: tuple[int, ...] = ()  # of a gradient, as `captures.Gradient` has them
        self.fixed: FunctionType | None = None
        self.seen: Snapshot = {}

    @property
    def is_fixed(self) -> bool:
        return self.fixed is not None

    def function(self) -> FunctionType:
        """A copy that computes what the formula would now."""
        return self.fixed or frozen(self.source, self._snapshots()[self])

    def keep_values(self) -> None:
        with compile_lock, suppress(FormulaError):  # which its own call reports
            if not self.fixed:
                self._fix()

    def _fix(self) -> None:
        snapshots = self._snapshots()
        self.fixed = frozen(self.source, snapshots[self])
        for kernel, seen in snapshots.items():
            kernel.seen = seen

    def _snapshots(self) -> dict["UserFormulaKernel", Snapshot]:
        """The gradient's extends the formula's, so that a newer gradient inherits only that."""
        seen: Snapshot = {}
        snapshots = {}
        for kernel in filter(None, (self.forward, self, self.gradient)):
            seen = snapshots[kernel] = seen | kernel.seen
            with suppress(FormulaError):  # which its own call reports
                frozen(kernel.source, seen)
        return snapshots

    def fingerprint(self) -> str:
        try:
            return fingerprint((self.function(), self.names))
        except FormulaError:  # it names something that is not yet defined
            return fingerprint(self.source.__code__)

    def usage(self, signature: Signature) -> Usage | None:
        with suppress(FormulaError):
            return super().usage(signature)
        return None

    def listing(self, signature: Signature, kind: str) -> str:
        with self._reporting("GPU" if kind == "ptx" else "CPU"):
            return super().listing(signature, kind)

    @contextmanager
    def planning(self, signature: Signature) -> Iterator[None]:
        with self._reporting(signature.backend.name):
            if self.fixed:
                yield
                return
            with compile_lock, self._first_call(signature):
                yield

    @contextmanager
    def _first_call(self, signature: Signature) -> Iterator[None]:
        """A call that fails, or compiles nothing, fixes nothing."""
        if self.fixed or not any(meta and meta.size for meta in signature.outputs):
            yield
            return
        before = {kernel: kernel.seen for kernel in (self.forward, self, self.gradient) if kernel}
        try:
            self._fix()
            yield
        except BaseException:
            self.fixed = None
            self._forms.clear()
            for kernel, seen in before.items():
                kernel.seen = seen
            raise

    @contextmanager
    def _reporting(self, backend: str) -> Iterator[None]:
        try:
            yield
        except FormulaError as error:
            code = self.source.__code__
            file, line = error.place or (code.co_filename, code.co_firstlineno)
            text = linecache.getline(file, line).strip()
            raise TypeError(
                f"{self.name}: {file}:{line}: cannot compile the formula for the "
                f"{backend}: {error}\n"
                + (f"    {text}\n" if text else "")
                + "  use arithmetic, math functions, numbers and helpers made of those"
            ) from None


def _source_text(function: FunctionType) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except OSError:  # as at a prompt
        return ""
