"""An op under JAX's transforms, by the batching rule and the gradient recipe that torch uses."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from minphi.core.attributes import Attributes
from minphi.core.derived import gradient_ops
from minphi.core.dtypes import FLOATS
from minphi.core.modes import Mode, current_mode, using
from minphi.core.op import Array, Arrays, Function, Op, Run
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.batching import as_one_call, sample_plan
from minphi.dispatch.gradient import GradientRecipe
from minphi.dispatch.libraries import plain_operand
from minphi.interop.jax.callback import call_back, operand_metas
from minphi.interop.jax.tracers import varying_with


def as_operand(value: Array, where: str) -> Array:
    """A JAX array, a Python number or None."""
    if isinstance(value, jax.Array):
        return value
    plain = plain_operand(value, where)
    return plain if isinstance(plain, int | float | None) else jnp.asarray(plain)


def apply(op: Op, operands: Arrays, attributes: Attributes, options: Options) -> Array:
    """As `dispatch`. Numbers and attributes are constants of the function that JAX compiles."""
    numbers = tuple([None if isinstance(one, jax.Array) else one for one in operands])
    key = "jax", repr((numbers, attributes)), options, current_mode()  # by text, so 0.0 is not -0.0
    calls = op.calls
    run = calls.get(key) or calls.add(key, _bind(Call(op, numbers, attributes, options)))
    return run(varying_with(operands, operands), attributes)  # so JAX adds up a shared gradient


def _bind(form: Call) -> Run:
    """`form` has only the numbers among its operands. The functions here take only the arrays."""
    op, mode = form.op, current_mode()

    def call_on(arrays: Sequence[Array]) -> Call:
        pairs = zip(arrays, form.operands, strict=True)
        return form._replace(operands=tuple([n if a is None else a for a, n in pairs]))

    batchable = custom_vmap(lambda *arrays: call_back(call_on(arrays), mode))

    @batchable.def_vmap  # type: ignore[untyped-decorator]
    def _(size: int, is_batched: Sequence[bool | None], *arrays: Array) -> tuple[Arrays, Arrays]:
        with using(mode):
            outputs = _batch(call_on(arrays), list(map(bool, is_batched)))
        return outputs, jax.tree.map(lambda _: True, outputs)

    function = jax.custom_vjp(lambda *arrays: batchable(*arrays))

    def forward(*primals: Array) -> tuple[Arrays, Function]:
        arrays = [one and one.value for one in primals]
        outputs = function(*arrays)  # which an outer `grad` differentiates in turn
        needed = [bool(one and one.perturbed and one.value.dtype in FLOATS) for one in primals]
        return outputs, _pullback(call_on(arrays), outputs, needed, mode)

    function.defvjp(forward, lambda pullback, given: pullback(given), symbolic_zeros=True)
    compiled = jax.jit(lambda *arrays: function(*arrays), inline=True)
    return lambda operands, _: op.result(
        compiled(*[one if isinstance(one, jax.Array) else None for one in operands])
    )


def _batch(call: Call, is_batched: list[bool]) -> Arrays:
    op, operands, attributes, options = call
    sample = sample_plan(op, operand_metas(call), attributes, options, is_batched)

    def one(mapped: dict[int, Array]) -> Arrays:
        row = tuple([mapped.get(at, operand) for at, operand in enumerate(operands)])
        return tuple(op.outputs_of(apply(op, row, attributes, options)))

    mapped = {at: operand for at, operand in enumerate(operands) if is_batched[at]}
    return as_one_call(sample, call, is_batched, jnp, apply) or jax.lax.map(one, mapped)


def _pullback(call: Call, outputs: Arrays, needed: list[bool], mode: Mode | None) -> Function:
    """A function of the outputs' gradients. To JAX it is a tree of the arrays that it saves.

    JAX keeps only the last such tree of a traced call, whichever inputs were `needed` for it. So
    the tree is the same for any of them, and they are told by an empty array's shape.
    """
    op, values, count = call.op, (*call.operands, *outputs), len(needed)
    types = {at: (v.shape, v.dtype) for at, v in enumerate(values) if isinstance(v, jax.Array)}
    numbers = [None if at in types else value for at, value in enumerate(values)]
    zeros = {at: partial(jnp.zeros, *kind) for at, kind in types.items()}
    floats = [at in types and types[at][1] in FLOATS for at in range(count)]
    reads = GradientRecipe(call, floats).reads
    form, revisions = call._replace(operands=()), _revisions(op)

    def backward(saved: dict[int, Array], flags: Array, given: Arrays) -> Arrays:
        given = tuple(
            None if g is None or isinstance(g, SymbolicZero) or g.dtype not in FLOATS else g
            for g in given
        )
        if all(gradient is None for gradient in given):
            return (None,) * count
        if _revisions(op) != revisions:
            raise op.redefined("the forward call")
        wanted, order = list(map(bool, flags.shape[1:])), range(len(numbers))
        kept = [saved[i] if i in saved else zeros[i]() if i in types else numbers[i] for i in order]
        recipe = GradientRecipe(form._replace(operands=tuple(kept[:count])), wanted)
        pullback = recipe.bind(order, apply, lambda output: zeros[count + output]())
        with using(mode):
            found = enumerate(pullback(tuple(kept), form.attributes, None, given))
        return tuple(
            one.astype(types[at][1]) if wanted[at] and one is not None else None
            for at, one in found
        )

    saved = {at: values[at] for at in reads if at in types}
    flags = jnp.zeros((0, *map(int, needed)), bool)
    return jax.tree_util.Partial(backward, saved, flags)  # type: ignore[no-any-return]


def _revisions(op: Op) -> list[str]:
    return [one.revision for one in gradient_ops(op)]
