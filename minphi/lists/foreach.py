"""`foreach`: from an op's function and lists of arguments, to a bound list or a plain loop."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import cast

import numpy as np

from minphi.core.op import Array, Arrays, Function, Op
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.libraries import KEYS, is_operand
from minphi.eager import by_name
from minphi.eager.apply import arguments_of, is_compiling
from minphi.eager.tracing import apply_checked, catching_trace
from minphi.extension.portable import check_op_function
from minphi.infermeta import is_pointwise
from minphi.lists.arguments import Each, ListCall, blaming, checked_list_call
from minphi.lists.batch import Results
from minphi.lists.bind import run_bound
from minphi.lists.items import check_items
from minphi.lists.shards import run_on_shards


def foreach(op: Function | str, /, *args: Array, **attrs: Array) -> Array:
    """Applies an elementwise op, or its in-place form, to each item of some lists.

    An argument that is not a list or tuple serves every item. It returns a list, or a named tuple
    of lists for several outputs, with the bits of a Python loop.
    """
    function = partial(by_name.call, op) if isinstance(op, str) else op
    if _is_list_for_each_output(out := attrs.get("out")):
        attrs["out"] = _by_item(out)
    given: list[tuple[int | str, Array]] = [*enumerate(args), *attrs.items()]
    lists = {key: value for key, value in given if _is_list(key, value)}
    if is_compiling():
        return _traced_loop(function, args, attrs, lists, _common_length(lists))
    for key, value in given:
        if key not in lists and type(value) not in KEYS and _is_container(value):
            name = type(value).__name__
            part = "its values()" if isinstance(value, Mapping) else "it"
            raise TypeError(f"foreach: {_named(key)} is a {name}; pass list() of {part}")
    length = _common_length(lists)
    check_op_function("foreach", op)
    args = tuple([Each(value) if at in lists else value for at, value in enumerate(args)])
    attrs = {name: Each(value) if name in lists else value for name, value in attrs.items()}
    call = checked_list_call(length, *arguments_of(function, args, attrs))
    _check_op(found := call.op)
    results = _loop(call) if catching_trace() or not length else _run(call)
    visible = list(map(results.__getitem__, found.visible))
    return found.visible_type(*visible) if found.visible_type else visible[0]


def _run(call: ListCall) -> Results:
    results = run_bound(call) or run_on_shards(call, _run)
    if results is None and (plain := _with_plain_scalars(call)):
        results = run_bound(plain)
    return results or _loop(call)


def _is_list(key: int | str, value: object) -> bool:
    return isinstance(value, (list, tuple)) and key != "wanted"


def _is_container(value: object) -> bool:
    """A call would stack it, and every item would then get the whole."""
    return isinstance(value, Iterable) and not (isinstance(value, str | tuple) or is_operand(value))


def _is_list_for_each_output(out: object) -> bool:
    """As `foreach` returns them."""
    is_columns = isinstance(out, tuple) and all(
        [one is None or isinstance(one, list) for one in out]
    )
    return is_columns and any([one is not None for one in cast(Arrays, out)])


def _by_item(columns: Array) -> list[Arrays]:
    length = _common_length({f"out[{i}]": c for i, c in enumerate(columns) if c is not None})
    return [tuple([column and column[i] for column in columns]) for i in range(length)]


def _named(key: int | str) -> str:
    return f"argument {key + 1}" if isinstance(key, int) else key


def _common_length(lists: dict[int | str, Array]) -> int:
    lengths = {len(value): key for key, value in reversed(list(lists.items()))}
    if not lengths:
        raise TypeError("foreach: no argument is a list or tuple; pass one, or call the op itself")
    if len(lengths) > 1:
        found = [f"{_named(key)} has {len(value)}" for key, value in lists.items()]
        raise ValueError(
            f"foreach: the lists differ in length ({', '.join(found)}); give each one value for "
            "every item, or pass a single value to serve them all"
        )
    return next(iter(lengths))


def _check_op(op: Op) -> None:
    op.check_callable()
    if not is_pointwise(op):
        raise TypeError(f"foreach: {op.name} is not an elementwise op; call it in a loop")


def _with_plain_scalars(call: ListCall) -> ListCall | None:
    """NumPy's scalars and bools as a call would import them. None if there are none."""

    def plain(value: Array) -> Array:
        if type(value) is Each:
            return Each(map(plain, value))
        is_scalar = isinstance(value, bool | np.number | np.bool_)
        if is_scalar:
            found.append(value)
        return BUFFERS.plain(value, f"{call.op.name}: an operand") if is_scalar else value

    found: list[object] = []
    op = call.op
    written = {at for _, at in op.written} if call.options.inplace else set()
    operands = [
        value if at in written or at >= len(op.inputs) else plain(value)
        for at, value in enumerate(call.operands)
    ]
    return call._replace(operands=tuple(operands)) if found else None


def _loop(call: ListCall) -> Results:
    """For operands that must be imported, or whose library or trace must see each op."""
    items = list(map(call.item, range(call.length)))
    check_items(items)
    results: Results = [[] for _ in call.op.outputs]
    for i, item in enumerate(items):
        with blaming(i):
            outputs = call.op.outputs_of(apply_checked(*item))
        for column, output in zip(results, outputs, strict=True):
            column.append(output)
    return results


def _traced_loop(
    function: Function,
    args: Arrays,
    attrs: dict[str, Array],
    lists: dict[int | str, Array],
    length: int,
) -> Array:
    """As `torch.compile` sees it."""
    results = [
        function(
            *[value[i] if at in lists else value for at, value in enumerate(args)],
            **{name: value[i] if name in lists else value for name, value in attrs.items()},
        )
        for i in range(length)
    ]
    if results and isinstance(results[0], tuple):
        return type(results[0])(*[list(column) for column in zip(*results, strict=True)])
    return results
