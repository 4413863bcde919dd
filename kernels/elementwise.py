"""A scalar formula as a kernel, on whichever backend the call is for."""

import importlib
import linecache
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from types import FunctionType

from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.kernels.compile.cache import compile_lock, fingerprint
from minphi.kernels.compile.captures import FormulaError, Snapshot, frozen
from minphi.kernels.plan.loops import Loop, Names, plan_loops

ENGINES = {"CPU": "minphi.kernels.cpu.map.launch", "GPU": "minphi.kernels.cuda.map.launch"}
_imported = lru_cache(maxsize=len(ENGINES))(importlib.import_module)


class ElementwiseKernel(PlannedKernel):
    elementwise = True

    def __init__(
        self, formula: Callable[..., object], align: Callable[[Signature], Signature] | None = None
    ) -> None:
        """`align` restates a call whose tensors do not line up by broadcasting alone."""
        assert isinstance(formula, FunctionType)
        self.formula, self._align = formula, align

    def plan(self, signature: Signature) -> Launch:
        aligned = self._align(signature) if self._align else signature
        return _bind(_plan(self.formula, aligned), signature)


class UserFormulaKernel(PlannedKernel):
    """A formula that may not compile, and whose globals may change.

    The first call of either a formula or its gradient fixes the values for both.
    """

    elementwise = True

    def __init__(self, op: str, formula: FunctionType, reads: Sequence[str]) -> None:
        self._op, self._formula, self._reads = op, formula, tuple(reads)
        self.forward: UserFormulaKernel | None = None
        self.gradient: UserFormulaKernel | None = None
        self.fixed: FunctionType | None = None
        self._seen: Snapshot = {}

    def parts(self) -> tuple[FunctionType, tuple[str, ...]]:
        """The arguments, after the op, of a kernel that computes what this one would now."""
        return self.fixed or frozen(self._formula, self._snapshots()[self]), self._reads

    def keep_values(self) -> None:
        """Fixes the captured values, as a first call would."""
        with compile_lock:
            for kernel, seen in self._snapshots().items():
                kernel._seen = seen

    def _snapshots(self) -> dict["UserFormulaKernel", Snapshot]:
        """The gradient's extends the formula's, so that a newer gradient inherits only that."""
        seen: Snapshot = {}
        snapshots = {}
        for kernel in filter(None, (self.forward, self, self.gradient)):
            seen = snapshots[kernel] = seen | kernel._seen
            with suppress(FormulaError):  # which its own call reports
                frozen(kernel._formula, seen)
        return snapshots

    def fingerprint(self) -> str:
        try:
            return fingerprint(self.parts())
        except FormulaError:  # it names something that is not yet defined
            return fingerprint(self._formula.__code__)

    def plan(self, signature: Signature) -> Launch:
        try:
            if self.fixed:
                return _bind(_plan(self.fixed, signature, self._reads), signature)
            with compile_lock:
                return self._plan_first(signature)
        except FormulaError as error:
            code = self._formula.__code__
            file, line = error.place or (code.co_filename, code.co_firstlineno)
            text = linecache.getline(file, line).strip()
            raise TypeError(
                f"{self._op}: {file}:{line}: cannot compile the formula for the "
                f"{signature.backend.name}: {error}\n"
                + (f"    {text}\n" if text else "")
                + "  use arithmetic, math functions, numbers and helpers made of those"
            ) from None

    def _plan_first(self, signature: Signature) -> Launch:
        """A call that fails, or compiles nothing, fixes nothing."""
        snapshots = self._snapshots()
        formula = self.fixed or frozen(self._formula, snapshots[self])
        launch = _bind(loops := _plan(formula, signature, self._reads), signature)
        if loops:
            self.fixed = formula
            for kernel, seen in snapshots.items():
                kernel._seen = seen
        return launch


def _plan(formula: FunctionType, signature: Signature, reads: Names = ()) -> list[Loop]:
    engine = _imported(ENGINES[signature.backend.name])
    return plan_loops(formula, signature, engine.piece_length, reads)


def _bind(loops: list[Loop], signature: Signature) -> Launch:
    backend, engine = signature.backend, _imported(ENGINES[signature.backend.name])
    launches: list[Launch] = [engine.bind_loop(loop, backend) for loop in loops]
    if len(launches) == 1:
        return launches[0]
    sizes = [size for loop in loops for size in loop.temporaries]

    def launch_all(*addresses: object) -> None:
        temporaries = list(map(backend.allocate, sizes))
        addresses += tuple([memory.pointer for memory in temporaries])
        for launch in launches:
            launch.run(*addresses)

    return Launch(launch_all)
