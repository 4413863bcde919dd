"""`vjp`, `jvp`, `grad` and `value_and_grad`."""

import functools
from collections.abc import Sequence

import numpy as np

from minphi.autodiff.forward import ForwardTape
from minphi.autodiff.tape import Node, Tape, Variable, dense
from minphi.core.dtypes import FLOATS
from minphi.core.op import Array, Arrays, Function
from minphi.core.trees import Tree, leaves, leaves_like, nesting_of, rebuilt, tree_map
from minphi.dispatch.host_arrays import is_addressable
from minphi.dispatch.labels import check_labels
from minphi.dispatch.libraries import (
    describe,
    is_foreign,
    is_operand,
    library_of,
    plain_operand,
    records_ops,
)
from minphi.eager.tensor import Tensor, convert
from minphi.eager.traced import Traced, check_function, with_kind_of
from minphi.interop.foreign import FunctionScope


def vjp(f: Function, *args: Array) -> tuple[Array, Function]:
    """`f(*args)`, and a function from that result's gradient to one gradient for each argument.

    An argument that is not of a float dtype gets None.
    """
    return _vjp("vjp", f, args)


def jvp(f: Function, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Array, Array]:
    """`f(*primals)`, and its derivative along `tangents`, which has one for each argument.

    A tangent of None is zero. A result that is not of a float dtype gets None.
    """
    check_function("jvp", f)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp: primals and tangents must be tuples; write jvp(f, (x,), (v,))")
    args, filled = tuple(primals), list(tangents)
    for i, (primal, tangent) in enumerate(zip(args, tangents, strict=False)):
        filled[i] = nesting_of(primal) if tangent is None else tangent
    if (given := leaves_like(nesting_of(args), tuple(filled))) is None:
        raise ValueError("jvp: tangents is not nested like primals; pass one, or None, for each")
    arrays = leaves(args)
    check_labels("jvp", ((f"array {i}", leaf) for i, leaf in enumerate(arrays + given)), False)
    if not any(map(is_foreign, arrays + given)):
        return _plain_jvp(f, args, given)
    with _scope("jvp", arrays + given) as scope:
        handed_back, plain = scope.restorer(arrays + given), list(scope.operands)
        out, tangent = _plain_jvp(f, rebuilt(args, plain[: len(arrays)]), plain[len(arrays) :])
        return tree_map(handed_back, out), tree_map(handed_back, tangent)


def value_and_grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """A function that gives `f`'s scalar result, and its gradient for the chosen arguments."""
    return _value_and_grad("value_and_grad", f, argnums)


def grad(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """A function that gives the gradient of `f`'s scalar result; a tuple if `argnums` is one."""
    both = _value_and_grad("grad", f, argnums)
    return functools.wraps(f)(lambda *args, **kwargs: both(*args, **kwargs)[1])


def _value_and_grad(name: str, f: Function, argnums: int | Sequence[int]) -> Function:
    check_function(name, f)
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not all(type(number) is int for number in numbers):
        raise TypeError(f"{name}: argnums={argnums!r} is not valid; pass one position or several")

    @functools.wraps(f)
    def differentiated(*args: Array, **kwargs: Array) -> tuple[Array, Array]:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ValueError(
                f"{name}: argnums={argnums} is out of range for {len(args)} positional arguments; "
                "pass by position each argument to differentiate"
            )
        chosen = {number % len(args): args[number] for number in numbers}
        for position, argument in chosen.items():
            for leaf in leaves(argument):
                if not _is_float(leaf, name):
                    raise TypeError(
                        f"{name}: argument {position} is {_described(leaf)}, which has no "
                        "gradient; pass floats, or change argnums"
                    )

        def of_chosen(*traced: Array) -> Array:
            replaced = dict(enumerate(args)) | dict(zip(chosen, traced, strict=True))
            return f(*replaced.values(), **kwargs)

        out, pullback = _vjp(name, of_chosen, tuple(chosen.values()))
        if not _is_float(out, name) or describe(out, name).size != 1:
            error = ValueError if _is_float(out, name) else TypeError
            raise error(
                f"{name}: the function returned {_described(out)}, not a float scalar; "
                "reduce it with minphi.sum, or use minphi.vjp"
            )
        gradients = dict(zip(chosen, pullback(1.0), strict=True))
        results = tuple(gradients[number % len(args)] for number in numbers)
        return out, results if isinstance(argnums, Sequence) else results[0]

    return differentiated


def _vjp(name: str, f: Function, args: Arrays) -> tuple[Array, Function]:
    check_function(name, f)
    check_labels(name, ((f"array {i}", leaf) for i, leaf in enumerate(leaves(args))), False)
    if not any(map(is_foreign, leaves(args))):
        return _plain_vjp(name, f, args)
    with _scope(name, args) as scope:
        handed_back = scope.restorer(leaves(args))
        out, plain_pullback = _plain_vjp(name, f, rebuilt(args, scope.operands))
        out = tree_map(handed_back, out)
    scope.forget_arrays()
    nesting, libraries = nesting_of(args), list(map(library_of, leaves(args)))

    def pullback(*out_grad: Array) -> Tree:
        with _scope(name, out_grad, scope) as again:
            gradients = leaves(plain_pullback(*rebuilt(out_grad, again.operands)))
            return rebuilt(nesting, map(again.as_kind, gradients, libraries))

    return out, pullback


def _scope(name: str, tree: Tree, earlier: FunctionScope | None = None) -> FunctionScope:
    given = leaves(tree)
    for array in filter(records_ops, given):
        raise TypeError(
            f"{name}: got a {type(array).__name__} whose own library follows its ops; use that "
            "library's gradients or the backward ops, or pass its .detach(), .compute() or "
            ".full_tensor()"
        )
    return FunctionScope(given, [f"{name}: an argument"] * len(given), earlier)


def _traced(tape: Tape, args: Arrays) -> Arrays:
    def traced(leaf: Array) -> Array:
        if not _is_float(leaf, tape.name):
            return leaf
        value = plain_operand(leaf, tape.name)
        if isinstance(leaf, np.ndarray) and not is_addressable(leaf):
            value.flags.writeable = False  # it is a copy, so a write to it would be lost
        return Variable(tape, value, is_argument=True)

    return tuple(tree_map(traced, args))


def _run(tape: Tape, f: Function, inputs: Arrays) -> tuple[Tree, Arrays, list[Node | None]]:
    """How the function's results are nested, their values, and the node of each."""
    try:
        result = f(*inputs)
        tape.check_results(result)
        found = leaves(result)
        return nesting_of(result), tuple(map(tape.value_of, found)), list(map(tape.node_of, found))
    finally:
        tape.is_open = False


def _plain_jvp(f: Function, args: Arrays, given: Sequence[Array]) -> tuple[Array, Array]:
    tape = ForwardTape("jvp")
    inputs = _traced(tape, args)
    for node, tangent in zip(map(tape.node_of, leaves(inputs)), given, strict=True):
        if node and tangent is not None:
            seed = _seed("jvp: a tangent", "its primal's", node, tangent)
            tape.tangents[node] = convert(seed, node.meta)  # a copy, which `f` cannot overwrite
    nesting, values, ends = _run(tape, f, inputs)

    def tangent_of(value: Array, node: Node | None) -> Array:
        if not _is_float(value, "jvp"):
            return None
        found = tape.tangents.get(node) if node else None
        zeros = functools.partial(convert, 0, dense(describe(value, "jvp")))
        return with_kind_of(zeros() if found is None else found, value)

    return rebuilt(nesting, values), rebuilt(nesting, map(tangent_of, values, ends))


def _plain_vjp(name: str, f: Function, args: Arrays) -> tuple[Array, Function]:
    tape = Tape(name)
    inputs = _traced(tape, args)
    # Taken now, since an in-place op gives its target a new node.
    starts = [(tape.node_of(leaf), _kind(tape.value_of(leaf))) for leaf in leaves(inputs)]
    out_nesting, values, ends = _run(tape, f, inputs)
    nesting, floats = nesting_of(args), [_is_float(value, name) for value in values]

    def pullback(*out_grad: Array) -> Tree:
        given = leaves_like(out_nesting, out_grad[0] if len(out_grad) == 1 else out_grad)
        if given is None and len(out_grad) == sum(floats) == 1:  # as for (values, indices)
            given = [out_grad[0] if is_float else None for is_float in floats]
        if given is None:
            raise ValueError(
                f"{name}: out_grad is not nested like the function's {len(ends)} results; "
                "pass one gradient, or None, for each"
            )
        pairs = zip(ends, given, strict=True)
        checked = functools.partial(_seed, f"{name}: out_grad", "the result's")
        seeds = [(node, checked(node, g)) for node, g in pairs if node and g is not None]
        totals, callers = tape.gradients(seeds), {id(seed) for _, seed in seeds}

        def finished(node: Node, kind: Array) -> Array:
            gradient = totals.get(node, 0)
            if node not in totals or id(gradient) in callers:
                gradient = convert(gradient, node.meta)  # zeros, or a copy of the caller's array
            return with_kind_of(gradient, kind)

        return rebuilt(nesting, (node and finished(node, kind) for node, kind in starts))

    return rebuilt(out_nesting, values), pullback


def _seed(where: str, whose: str, node: Node, given: Array) -> Array:
    seed = plain_operand(given, where)
    meta = describe(seed)
    if not meta.is_number and meta.shape != node.meta.shape:
        raise ValueError(f"{where} has shape {meta.shape}; give it {whose}, {node.meta.shape}")
    return seed


def _kind(value: Array) -> Array:
    """Stands for `value` in `with_kind_of`, without keeping its memory alive."""
    if isinstance(value, Traced):
        return value
    return Tensor(value._meta, None) if isinstance(value, Tensor) else None


def _is_float(leaf: Array, name: str) -> bool:
    return is_operand(leaf) and describe(leaf, name).dtype in FLOATS


def _described(leaf: Array) -> str:
    if is_operand(leaf) and not isinstance(leaf, int | float):
        return str(describe(leaf, ""))
    return f"a {type(leaf).__name__}"
