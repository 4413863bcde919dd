"""`build`: from a function and its examples to a program."""

import inspect
from collections.abc import Callable, Iterator

import numpy as np

from minphi.core.meta import dense_meta
from minphi.core.op import Array
from minphi.core.trees import leaves, nesting_of, rebuilt
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.inplace import overlaps_itself
from minphi.dispatch.libraries import describe, is_foreign, is_operand, plain_operand
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import Tensor
from minphi.eager.traced import check_function
from minphi.static import passes
from minphi.static.arguments import Parameter
from minphi.static.program import Program, Returned, values_of
from minphi.static.recorder import Kind, Recorder, Symbol, kind_of
from minphi.static.steps import Role, Value


def build(f: Callable[..., Array], *examples: Array, reuse_outputs: bool = False) -> Program:
    """Traces `f` once, on arrays or TensorSpecs, and plans its kernels and memory. Nothing runs.

    With `reuse_outputs`, each call writes its results where the last one did.
    """
    check_function("build", f)
    parameters = list(_parameters(f, examples))
    recorder = Recorder()
    nesting, results = _trace(recorder, f, examples, parameters)
    steps, copies = recorder.finish(values_of(results))
    results = [
        Returned(copies.get(r.value, r.value), r.kind) if isinstance(r, Returned) else r
        for r in results
    ]
    steps = passes.without_dead_steps(steps, values_of(results))
    for step in steps:
        if step.plan and step.fallback:
            permit_fallback(step.plan.selection)
    return Program(
        f,
        nesting_of(examples),
        parameters,
        steps,
        nesting,
        results,
        reuse_outputs,
        recorder.externals,
    )


def _parameters(f: Callable[..., Array], examples: tuple[Array, ...]) -> Iterator[Parameter]:
    """Arrays and Python floats may change between calls. All else is fixed."""
    try:
        signature = inspect.signature(f).parameters.values()
        names = [p.name for p in signature if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    for position, example in enumerate(examples):
        stem, parts = (
            names[position] if position < len(names) else f"arg{position}",
            leaves(example),
        )
        for number, leaf in enumerate(parts):
            name = stem if leaf is example else f"{stem}[{number}]"
            if isinstance(leaf, TensorSpec):
                yield Parameter(name, Value(leaf._meta, Role.ARGUMENT))
            elif is_operand(leaf) and not isinstance(leaf, int):
                meta = describe(leaf, f"build: {name}")
                if overlaps_itself(meta.shape, meta.strides, 1):  # it could hold no other argument
                    meta = dense_meta(meta.shape, meta.dtype, meta.device)
                yield Parameter(name, Value(meta, Role.ARGUMENT))
            else:
                yield Parameter(name, None, leaf)


def _trace(
    recorder: Recorder, f: Callable[..., Array], examples: Array, parameters: list[Parameter]
) -> tuple[Array, list[Array]]:
    """How the results are nested, and a `Returned` or a constant for each."""
    symbols = [
        Symbol(recorder, p.value, Kind(arguments=frozenset([i]))) if p.value else p.example
        for i, p in enumerate(parameters)
    ]

    def result(leaf: Array) -> Array:
        if not isinstance(leaf, Tensor | np.ndarray) and not is_foreign(leaf):
            return leaf
        value = recorder.value_of(operand := plain_operand(leaf, "build"))
        return Returned(value, kind_of([operand])) if value else leaf

    try:
        with recorder.catching_every_op():
            returned = f(*rebuilt(examples, symbols))
        recorder.check_results(returned)
    finally:
        recorder.is_open = False
    return nesting_of(returned), list(map(result, leaves(returned)))
