"""Backward ops and kernels that nobody wrote, since a kernel can give its own derivative."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache

from minphi.core.dtypes import DTYPES, FLOATS
from minphi.core.kernel import Kernel, PlannedKernel, Wiring
from minphi.core.op import Op


def gradient_ops(op: Op) -> tuple[Op, ...]:
    """The derived one, or else those that its definition names."""
    return (derived,) if (derived := derived_gradient(op)) else op.gradient_ops


def derived_gradient(op: Op) -> Op | None:
    """`<op>_grad`, which belongs to the op and holds no name in the registry.

    It also stands in for entries that are only filled, which may not take all that it needs.
    """
    if not (all(one.is_filled for one in op.gradient_ops) and op.derivable):
        return None
    if op.derived is None and (new := _backward_op(op)):
        new.kernels = _derived_kernels(new)
        op.derived = new if new.kernels else None
    return op.derived


def descendants(op: Op) -> Iterator[Op]:
    """The derived ops of every order that exist so far."""
    while derived := op.derived:
        yield (op := derived)


def fill_gradients(op: Op, also: Collection[Op] = ()) -> None:
    """Gives derived kernels to the backward entries that have no other, in place of older ones."""
    for gradient in op.gradient_ops:
        written = tuple(kernel for kernel in gradient.kernels if not kernel.is_derived)
        was_filled = len(written) < len(gradient.kernels)
        if was_filled or not written or gradient in also:
            derived = _derived_kernels(gradient) if (code := op.derivable) and code.is_users else ()
            if derived or was_filled:
                gradient.kernels, gradient.derived = derived + written, None
                gradient.revise()
        fill_gradients(gradient, also)


def _backward_op(op: Op) -> Op | None:
    """As in phi, it restates a forward op's `x_grad` as `grad_x`, so that no name repeats."""
    names: dict[str, str] = {}
    for name in op.arguments + op.outputs:
        own = f"grad_{name.removesuffix('_grad')}" if name.endswith("_grad") else name
        names[name] = fresh_name(own, names.values())
    out_grads = [f"{names[name]}_grad" for name in op.float_outputs]
    if not out_grads:
        return None
    inputs = [names[name] for name in op.inputs]
    varying = [names[name] for name in op.inputs if name not in op.no_need_buffer]
    derived = Op(
        name=f"{op.name}_grad",
        inputs=(*inputs, *out_grads),
        attributes=tuple([replace(one, name=names[one.name]) for one in op.attributes]),
        outputs=tuple([f"{name}_grad" for name in varying]),
        infer_meta="GeneralBinaryGradInferMeta",  # which takes any number of inputs
        infer_meta_params=tuple(varying),
        dtype_from=tuple([names[name] for name in op.dtype_from]),
        forward=op.name,
        forward_names=tuple([(own, name) for name, own in names.items()]),
        optional=(*map(names.__getitem__, op.optional), *out_grads * (len(op.outputs) > 1)),
        no_need_buffer=tuple([names[name] for name in op.no_need_buffer]),
        cast_inputs=tuple(out_grads),
        uncast_inputs=tuple([names[name] for name in op.uncast_inputs]),
    )
    derived.origin, derived.forward_op, derived.is_derived = op.origin, op, True
    return derived


def fresh_name(name: str, taken: Collection[str]) -> str:
    return next(one for n in range(len(taken) + 1) if (one := f"{name}{n or ''}") not in taken)


def _derived_kernels(op: Op) -> tuple[Kernel, ...]:
    """One for each float key, from the forward op's newest formula, or oldest kernel of ours."""
    forward = op.forward_op
    assert forward
    own = {op.source_of(name): name for name in op.arguments}
    wiring = Wiring(
        op.name,
        forward.name,
        {name: own.get((name, False)) for name in forward.arguments},
        tuple([own.get((name, False)) for name in forward.outputs]),
        tuple([own.get((name, True)) for name in forward.outputs]),
        tuple([op.source_of(name)[0] for name in op.outputs]),
        frozenset({*op.inputs} - op.inputs_read),
        frozenset(forward.optional),
    )
    derivative = cache(lambda code: isinstance(code, PlannedKernel) and code.derivative(wiring))
    kernels: dict[object, Kernel] = {}
    chosen = forward.derivable
    for kernel in sorted(forward.kernels, key=lambda kernel: kernel.function is not chosen):
        key = kernel.key
        if kernel.is_ours and DTYPES[key.dtype] in FLOATS and (code := derivative(kernel.load())):
            source = f"derived from {kernel.source.removeprefix('derived from ')}"
            kernels.setdefault(key.slot, Kernel(op.name, key, source, code, yields=True))
    return tuple(kernels.values())
