"""Tests every usable kernel of an op."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import numpy as np

from minphi.core.derived import gradient_ops
from minphi.core.devices import backend_names, import_plugin, known_backend, unusable_reason
from minphi.core.dtypes import DTYPES, FLOATS
from minphi.core.errors import KernelNotFoundError
from minphi.core.kernel import Kernel, KernelRecord, live
from minphi.core.keys import Layout
from minphi.core.op import Op
from minphi.dispatch.libraries import plain_operand
from minphi.dispatch.prepare import plan_call
from minphi.eager.by_name import bind_arguments, op_named
from minphi.eager.tensor import Tensor
from minphi.extension.portable import OpFunction
from minphi.infermeta import is_elementwise
from minphi.testing import cases
from minphi.testing.gradients import backward_values, check_by_differences, forward_values
from minphi.testing.harness import Fault, HostArray, Values, Wanted, call_of, can_run, run_kernel
from minphi.testing.reference import (
    Reference,
    ReferenceFailed,
    compare,
    function_reference,
    kernel_reference,
    mean_size,
    reference_kernel,
)

Cases = dict[str, Values]


def check_op(
    name: str | Callable[..., object],
    /,
    *example_args: object,
    reference: Callable[..., object] | None = None,
    backend: object = None,
    **attrs: object,
) -> list[KernelRecord]:
    """Raises AssertionError for faults in the kernels of an op and its gradient ops.

    `reference` computes the op from NumPy arrays; by default, the CPU float64 kernel does.
    With no example, one is made up. Returns the kernels that passed.
    """
    # The op's function will do, and may stand for another definition than the name now does.
    own = name.op if isinstance(name, OpFunction) else None
    op = own or op_named(cast(str, getattr(name, "__name__", name)))[0]
    op.check_callable()
    if attrs and not example_args and not attrs.keys() & {*op.inputs}:
        example_args = tuple(cases.made_up_inputs(op).values())
    example = _example(op, example_args, attrs) if example_args or attrs else None
    if reference is not None and not callable(reference):
        raise TypeError(f"check_op: reference={reference!r} is not a function; pass one, or None")
    given = reference and function_reference(op, _called_like(reference, op, example_args, attrs))
    checker = _Checker(None if backend is None else known_backend(backend, "check_op"))
    if not _usable_kernels(op, checker.backend):
        where = "" if backend is None else f" for {checker.backend}"
        raise AssertionError(f"{op.name}: no usable kernel{where} to check; register one")
    with np.errstate(all="ignore"):
        checker.check(op, example, given)
    if checker.faults:
        raise AssertionError("\n".join(checker.faults.values()))
    reached = {kernel.function for kernel in checker.tried}
    for op_name, label in {(k.op, k.label) for k in checker.unreached if k.function not in reached}:
        problem = f"{op_name}: {label} was not checked, since its `when` holds for no case"
        warnings.warn(f"{problem}; pass an example for which it does", stacklevel=2)
    return [k.record for k in checker.tried if checker.backend in (None, k.key.backend)]


def _example(op: Op, args: tuple[object, ...], attrs: dict[str, object]) -> Values:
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
    function: Callable[..., object], op: Op, args: tuple[object, ...], attrs: dict[str, object]
) -> Callable[[Values], object]:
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


def _usable_kernels(op: Op, backend: str | None = None) -> list[Kernel]:
    names = [backend] if backend else backend_names()
    for name in names:
        import_plugin(name)
    served = {key.backend for key in op.kernel_table}.intersection(names)
    usable = {name for name in served if not unusable_reason(name)}
    return [kernel for kernel in live(op.kernels) if kernel.key.backend in usable]


def _is_underivable(op: Op, values: Values) -> bool:
    try:
        with suppress(KernelNotFoundError):
            plan_call(call_of(op, values))
    except NotImplementedError:
        return True
    return False


class _Checker:
    def __init__(self, backend: str | None) -> None:
        self.backend = backend
        self.tried: dict[Kernel, None] = {}
        self.unreached: list[Kernel] = []  # their `when` held for no case
        self.faults: dict[Kernel, str] = {}  # the first of each

    def check(self, op: Op, example: Values | None, given: Reference | None) -> None:
        forward = op.forward_op
        if forward is None:
            shapes = cases.shape_cases(op, example or cases.made_up_example(op))
            self._check_kernels(op, shapes, given)
            for gradient in () if self.faults else op.gradient_ops or gradient_ops(op):
                self._check_gradient(op, gradient, shapes, given, None)
            return
        behind = forward_values(forward, op, example) if example else None
        if behind is None or not cases.arrays_of(forward, behind):
            try:
                behind = cases.made_up_example(forward)
            except cases.NeedsExampleError:
                if not example:
                    raise
                behind = None
        if example:
            known = {cases.BEHIND: behind} if behind else {}
            self._check_kernels(op, {cases.EXAMPLE: example | known}, given)
        if behind:
            self._check_gradient(forward, op, cases.shape_cases(forward, behind), None, given)

    def _check_gradient(
        self, forward: Op, op: Op, shapes: Cases, truth: Reference | None, given: Reference | None
    ) -> None:
        """`truth` is the user's reference for the forward op, and `given` theirs for this one."""
        finest = max(_usable_kernels(forward), key=_precision, default=None)
        truth = truth or (kernel_reference(forward, finest) if finest else None)
        if truth is None:
            return
        derived = {}
        for label, values in shapes.items():
            with suppress(Fault, ReferenceFailed):  # the forward op's own check reports these
                derived[label] = backward_values(forward, op, values, truth)
        if any(_is_underivable(op, values) for values in list(derived.values())[:1]):
            return  # which is no fault, and is reported to whoever asks for a gradient
        # The others agree with these, or have a fault already.
        references = [reference_kernel(op, k) for k in _usable_kernels(op, self.backend)]
        for kernel in dict.fromkeys(references):
            for label, values in _fitting(op, kernel, derived).items():
                if not can_run(op, kernel, values):
                    continue
                with self._watching(op, kernel, label, values):
                    check_by_differences(forward, op, kernel, shapes[label], truth)
                if kernel in self.faults:
                    return
        self._check_kernels(op, derived, given)

    def _check_kernels(self, op: Op, shapes: Cases, given: Reference | None) -> None:
        for kernel in _usable_kernels(op, self.backend):
            reference, dtype = given or kernel_reference(op, kernel), DTYPES[kernel.key.dtype]
            scales: dict[str, float] = {}
            trials = [one for one in _trials(op, kernel, shapes) if can_run(op, kernel, one[1])]
            if kernel.when and not trials:
                self.unreached.append(kernel)
            for label, values, wanted in trials:
                with self._watching(op, kernel, label, values):
                    got, want = run_kernel(op, kernel, values, wanted), reference.compute(values)
                    for name in (name for name in got if name in want):
                        if name not in scales:
                            scales[name] = _scale(op, values, want[name])
                        scale = max(scales[name], mean_size(want[name]))
                        compare(name, got[name], want[name], dtype, scale, reference.name)
                if kernel in self.faults:
                    break

    @contextmanager
    def _watching(self, op: Op, kernel: Kernel, label: str, values: Values) -> Iterator[None]:
        self.tried[kernel] = None
        try:
            yield
        except (Fault, ReferenceFailed) as fault:
            if isinstance(fault, ReferenceFailed) and label != cases.EXAMPLE:
                return
            arrays = cases.arrays_of(op, values)
            shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
            problem = fault if isinstance(fault, Fault) else f"cannot be checked: {fault}"
            self.faults.setdefault(
                kernel,
                f"{kernel.op} {kernel.title} at {kernel.source}\n"
                f"  on {label} ({shapes})\n  {problem}",
            )


def _precision(kernel: Kernel) -> tuple[bool, bool, int]:
    dtype = DTYPES[kernel.key.dtype]
    is_general = kernel.key.layout != Layout.NHWC and not kernel.conditions[0]
    return is_general, dtype in FLOATS, dtype.itemsize


def _scale(op: Op, values: Values, want: HostArray) -> float:
    """The first result's size; or the inputs' if they may be summed, and cancel."""
    if want.size and np.isnan(want.astype(np.float64)).all() and not op.forward:
        raise Fault("cannot be checked: every result is NaN; give an example in the op's domain")
    floats = [a for a in cases.arrays_of(op, values).values() if a.dtype in FLOATS]
    return max(map(mean_size, [want] if is_elementwise(op) else [want, *floats]))


def _fitting(op: Op, kernel: Kernel, shapes: Cases) -> Cases:
    def has_rank_four(values: Values) -> bool:
        return any(array.ndim == 4 for array in cases.arrays_of(op, values).values())

    return {n: v for n, v in shapes.items() if kernel.key.layout != Layout.NHWC or has_rank_four(v)}


def _trials(op: Op, kernel: Kernel, shapes: Cases) -> Iterator[tuple[str, Values, Wanted]]:
    dtype = DTYPES[kernel.key.dtype]
    fitting = {n: cases.with_dtype(op, v, dtype) for n, v in _fitting(op, kernel, shapes).items()}
    if not fitting:
        return
    first = next(iter(fitting))
    # The engine's dtypes share their indexing, and each form of input would cost a compilation.
    if kernel.is_ours and kernel.is_elementwise and dtype.name != "float32":
        yield first, fitting[first], None
        return
    yield from ((label, values, None) for label, values in fitting.items())
    if kernel.key.layout == Layout.STRIDED:
        # Rank 4 has every form, where an example of rank 1 has few.
        values = fitting.get("rank-4 input", fitting[first])
        for label, arrange in cases.ARRANGEMENTS.items():
            arranged = {name: arrange(a) for name, a in cases.arrays_of(op, values).items()}
            yield label, values | arranged, None
    for name in op.outputs if op.forward and len(op.outputs) > 1 else ():
        yield f"only {name} wanted", fitting[first], tuple(name == n for n in op.outputs)
