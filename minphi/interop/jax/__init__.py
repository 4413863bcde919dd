"""JAX: ops as functions that it can trace. Importing this does not import JAX."""

from collections.abc import Callable
from functools import partial, update_wrapper

from minphi.core.op import Array, Function
from minphi.dispatch.arguments import checked_call
from minphi.dispatch.call import check_operands
from minphi.eager import by_name
from minphi.eager.apply import arguments_of
from minphi.extension.portable import check_op_function


def for_jax(op: Function | str) -> Callable[..., Array]:
    """An op as a function of JAX arrays, which works eagerly and under jit, grad and vmap."""
    check_op_function("for_jax", op)
    function = partial(by_name.call, op) if isinstance(op, str) else op
    from minphi.interop.jax.transforms import apply, as_operand

    def for_jax(*args: Array, **kwargs: Array) -> Array:
        call = checked_call(*arguments_of(function, args, kwargs))
        found, operands, attributes, options = call
        if options.inplace or len(operands) > len(found.inputs):
            raise TypeError(
                f"{found.name}{'_' * options.inplace}: JAX arrays cannot be written to; "
                f"use the result of for_jax({found.name}), with no out="
            )
        check_operands(call)
        operands = tuple(map(as_operand, operands, found.labels))
        outputs = found.outputs_of(apply(found, operands, attributes, options._replace(order=None)))
        visible = [outputs[i] for i in found.visible]
        return found.visible_type(*visible) if found.visible_type else visible[0]

    return update_wrapper(for_jax, function, updated=())
