"""Tests every usable kernel of an op."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.core.devices import known_backend, unusable_reason
from minphi.core.dtypes import DTYPES, FLOATS
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, KernelRecord
from minphi.core.keys import Layout
from minphi.core.listing import list_kernels
from minphi.core.op import Op
from minphi.dispatch.libraries import plain_operand
from minphi.eager.by_name import bind_arguments, op_named
from minphi.eager.tensor import Tensor
from minphi.infermeta import is_elementwise
from minphi.testing import cases, gradients
from minphi.testing.harness import Fault, Values, call_of, run_kernel
from minphi.testing.reference import (
    Reference,
    ReferenceFailed,
    compare,
    function_reference,
    is_ours,
    kernel_reference,
    mean_size,
)

Cases = dict[str, Values]


def check_op(
    name: str,
    /,
    *example_args: Any,
    reference: Callable[..., Any] | None = None,
    backend: object = None,
    **attrs: Any,
) -> list[KernelRecord]:
    """Raises AssertionError for faults in the kernels of an op and its gradient ops.

    `reference` computes the op from NumPy arrays; by default, the CPU float64 kernel does.
    With no example, one is made up. Returns the kernels that passed.
    """
    name = getattr(name, "__name__", name)  # the op's function will do
    op = op_named(name)[0]
    if attrs and not example_args and not attrs.keys() & {*op.inputs}:
        example_args = tuple(
            cases.random_array(cases.SHAPE, seed) for seed in range(len(op.inputs))
        )
    example = _example(op, example_args, attrs) if example_args or attrs else None
    if reference is not None and not callable(reference):
        raise TypeError(f"check_op: reference={reference!r} is not a function; pass one, or None")
    given = reference and function_reference(op, _called_like(reference, op, example_args, attrs))
    checker = _Checker(None if backend is None else known_backend(backend, "check_op"))
    if not checker.kernels(op):
        where = "" if backend is None else f" for {checker.backend}"
        raise AssertionError(f"{op.name}: no usable kernel{where} to check; register one")
    with np.errstate(all="ignore"):
        checker.check(op, example, given)
    if checker.faults:
        raise AssertionError("\n".join(checker.faults.values()))
    return [k.record for k in checker.tried if checker.backend in (None, k.key.backend)]


def _example(op: Op, args: tuple[Any, ...], attrs: dict[str, Any]) -> Values:
    _, operands, attributes, *_ = bind_arguments(op, False, args, attrs)
    values = dict(zip(op.arguments, (*operands, *op.check_attributes(attributes)), strict=True))
    for name in op.inputs:
        value = plain_operand(values[name], f"{op.name}: {name}")
        values[name] = value.numpy() if isinstance(value, Tensor) else value
    call_of(op, values)
    if not cases.arrays_of(op, values):  # numbers alone would never reach a device
        values |= {name: np.asarray(values[name]) for name in op.inputs if values[name] is not None}
    return values


def _called_like(
    function: Callable[..., Any], op: Op, args: tuple[Any, ...], attrs: dict[str, Any]
) -> Callable[[Values], Any]:
    """It gets the arguments that the example gives, or all of them if it insists."""
    positional = op.arguments[: len(args)] if args or attrs else op.inputs
    named = tuple(attrs)
    try:
        inspect.signature(function).bind(*positional, **attrs)
    except TypeError:
        positional, named = op.arguments, ()
    except ValueError:  # a compiled function may have no signature
        pass
    return lambda values: function(
        *(values[n] for n in positional), **{n: values[n] for n in named}
    )


class _Checker:
    def __init__(self, backend: str | None) -> None:
        self.backend = backend
        self.tried: dict[Kernel, None] = {}
        self.faults: dict[Kernel, str] = {}  # the first of each

    def kernels(self, op: Op, any_backend: bool = False) -> list[Kernel]:
        records = list_kernels(op.name, None if any_backend else self.backend)
        usable = {name for name in {r.backend for r in records} if not unusable_reason(name)}
        return [k for k in op.kernel_table.values() if k.key.backend in usable]

    def check(self, op: Op, example: Values | None, given: Reference | None) -> None:
        if not op.forward:
            shapes = cases.shape_cases(op, example or cases.made_up_example(op))
            self._check_kernels(op, shapes, given)
            for name in () if self.faults else op.backward:
                self._check_gradient(KernelFactory.op(name), shapes, given)
            return
        forward = KernelFactory.op(op.forward)
        if example:
            self._check_kernels(op, {cases.EXAMPLE: example}, given)
        behind = gradients.forward_values(op, example) if example else None
        if behind is None or not cases.arrays_of(forward, behind):
            try:
                behind = cases.made_up_example(forward)
            except cases.NeedsExampleError:
                if example:
                    return
                raise
        self._check_gradient(op, cases.shape_cases(forward, behind), None, given)

    def _check_gradient(
        self,
        op: Op,
        forward_cases: Cases,
        truth: Reference | None,
        given: Reference | None = None,
    ) -> None:
        """`truth` is the user's reference for the forward op, and `given` theirs for this one."""
        kernels = self.kernels(KernelFactory.op(op.forward or ""), any_backend=True)
        truth = truth or (kernel_reference(max(kernels, key=_precision)) if kernels else None)
        if truth is None:
            return
        derived = {}
        for label, values in forward_cases.items():
            with suppress(Fault, ReferenceFailed):  # the forward op's own check reports these
                derived[label] = gradients.backward_values(op, values, truth)
        # The others agree with these, or have a fault already.
        for kernel in dict.fromkeys(kernel_reference(k).kernel for k in self.kernels(op)):
            for label, values in derived.items():
                if kernel and _fits(kernel, values):
                    with self._watching(kernel, label, values):
                        gradients.check_by_differences(kernel, forward_cases[label], truth)
                    if kernel in self.faults:
                        return
        self._check_kernels(op, derived, given)

    def _check_kernels(self, op: Op, shapes: Cases, given: Reference | None) -> None:
        for kernel in self.kernels(op):
            scales: dict[str, float] = {}
            for label, values, wanted in _trials(op, kernel, shapes):
                with self._watching(kernel, label, values):
                    _try(kernel, values, wanted, given or kernel_reference(kernel), scales)
                if kernel in self.faults:
                    break

    @contextmanager
    def _watching(self, kernel: Kernel, label: str, values: Values) -> Iterator[None]:
        self.tried[kernel] = None
        try:
            yield
        except (Fault, ReferenceFailed) as fault:
            if isinstance(fault, ReferenceFailed) and label != cases.EXAMPLE:
                return
            arrays = cases.arrays_of(KernelFactory.op(kernel.op), values)
            shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            problem = fault if isinstance(fault, Fault) else f"cannot be checked: {fault}"
            self.faults.setdefault(
                kernel,
                f"{kernel.op} {kernel.key} at {kernel.source}\n"
                f"  on {label} ({shapes})\n  {problem}",
            )


def _precision(kernel: Kernel) -> tuple[bool, bool, int]:
    dtype = DTYPES[kernel.key.dtype]
    return kernel.key.layout != Layout.NHWC, dtype in FLOATS, dtype.itemsize


def _try(
    kernel: Kernel,
    values: Values,
    wanted: tuple[bool, ...] | None,
    reference: Reference,
    scales: dict[str, float],
) -> None:
    op, results = KernelFactory.op(kernel.op), run_kernel(kernel, values, wanted)
    for name, got, want in zip(op.outputs, results, reference.compute(values), strict=False):
        if got is not None and want is not None:
            if name not in scales:
                scales[name] = _scale(op, values, want)
            compare(name, got, want, DTYPES[kernel.key.dtype], scales[name], reference.name)


def _scale(op: Op, values: Values, want: NDArray[Any]) -> float:
    """The first result's size; or the inputs' if they may be summed, and cancel."""
    if want.size and np.isnan(want.astype(np.float64)).all() and not op.forward:
        raise Fault("cannot be checked: every result is NaN; give an example in the op's domain")
    floats = [a for a in cases.arrays_of(op, values).values() if a.dtype in FLOATS]
    return max(map(mean_size, [want] if is_elementwise(op) else [want, *floats]))


def _fits(kernel: Kernel, values: Values) -> bool:
    arrays = cases.arrays_of(KernelFactory.op(kernel.op), values).values()
    return kernel.key.layout != Layout.NHWC or any(array.ndim == 4 for array in arrays)


def _trials(
    op: Op, kernel: Kernel, shapes: Cases
) -> Iterator[tuple[str, Values, tuple[bool, ...] | None]]:
    dtype = DTYPES[kernel.key.dtype]
    fitting = {n: cases.with_dtype(op, v, dtype) for n, v in shapes.items() if _fits(kernel, v)}
    if not fitting:
        return
    first = next(iter(fitting))
    # The engine's dtypes share their indexing, and each form of input would cost a compilation.
    if is_ours(kernel) and kernel.is_elementwise and dtype.name != "float32":
        yield first, fitting[first], None
        return
    yield from ((label, values, None) for label, values in fitting.items())
    if kernel.key.layout == Layout.STRIDED:
        # Rank 4 has every form, where an example of rank 1 has few.
        values = fitting.get("rank-4 input", fitting[first])
        for label, arrange in cases.ARRANGEMENTS.items():
            yield (
                label,
                values | {n: arrange(a) for n, a in cases.arrays_of(op, values).items()},
                None,
            )
    for name in op.outputs if op.forward and len(op.outputs) > 1 else ():
        yield f"only {name} wanted", fitting[first], tuple(name == n for n in op.outputs)
