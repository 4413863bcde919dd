"""The one call path: describe the operands, find the call bound to that signature, and run it."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext

import numpy as np

from minphi.core.attributes import Attributes
from minphi.core.devices import backend_name
from minphi.core.meta import BY_VALUE, HOST
from minphi.core.modes import checks_numerics, current_mode
from minphi.core.op import Array, Arrays, Op, Run
from minphi.dispatch.arguments import DEFAULT, Call, Options
from minphi.dispatch.bind import BoundCall, Libraries
from minphi.dispatch.host_arrays import is_addressable
from minphi.dispatch.inplace import bind_writing, check_targets
from minphi.dispatch.instruments import instrumented
from minphi.dispatch.labels import check_labels
from minphi.dispatch.libraries import KEYS, ArrayLibrary, deciding_library, library_of, metas_of
from minphi.dispatch.observers import profiler
from minphi.dispatch.prepare import Metas, deciding_arguments, prepare
from minphi.dispatch.streams import StreamScope, on_stream_of
from minphi.infermeta import is_elementwise, is_rowwise
from minphi.infermeta.rows import CROSS_ENTROPY_RULE


def dispatch(op: Op, operands: Arrays, attributes: Attributes, options: Options | None) -> Array:
    """The attributes must have been checked, or k=2.0 would find the call bound for k=2."""
    fixed = attribute_key(op, attributes) if op.has_float_attributes else attributes
    key: list[object] = [fixed, options, profiler.observer, current_mode()]
    try:
        for operand in operands:
            key.append(KEYS[type(operand)](operand))
    except KeyError:
        key[4:] = [library_of(operand).key(operand) for operand in operands]
    calls = op.calls
    try:
        run = calls.get(signature := tuple(key))
    except TypeError:  # an attribute is one of torch's symbolic sizes
        run, key[-1] = None, None
    try:
        if run is None:
            run = _bind(Call(op, operands, attributes, options or DEFAULT))
            if None not in key[4:]:
                calls.add(signature, run)
        return run(operands, attributes)
    except MemoryError as error:
        raise out_of_memory(op, error) from None


def out_of_memory(op: Op, error: MemoryError) -> MemoryError:
    if str(error).startswith(f"{op.name}:"):
        return error
    kind = type(error) if type(error).__module__.startswith("minphi") else MemoryError
    return kind(f"{op.name}: {error}; free some tensors, or split the call")


def attribute_key(op: Op, values: Attributes) -> Hashable:
    """A float counts only if a rule or a `when` reads it, and by its text, so 0.0 is not -0.0."""
    read, key = deciding_arguments(op), list(values)
    for i, attribute in enumerate(op.attributes):
        if attribute.is_float:
            key[i] = repr(key[i]) if attribute.name in read else key[i] is None
    return tuple(key)


def check_operands(call: Call) -> None:
    op = call.op
    op.check_callable()
    check_targets(call)
    if not KEYS.keys() >= {*map(type, call.operands)}:
        broadcasts = is_elementwise(op) or is_rowwise(op) or op.infer_meta == "BroadcastInferMeta"
        named = zip(op.operand_names, call.operands, strict=False)
        check_labels(op.name, named, broadcasts, op.root.infer_meta == CROSS_ENTROPY_RULE)


def _bind(call: Call) -> Run:
    """The result is kept, so it must not refer to this call's operands."""
    check_operands(call)
    home = deciding_library(call)
    return (not call.options.is_inner and home.intercept(call)) or bind_arrays(call, home)


def direct_metas(call: Call, libraries: Libraries, home: ArrayLibrary) -> Metas | None:
    """None if an operand must first be imported."""
    for library, operand in zip(libraries, call.operands, strict=True):
        if not library.is_plain(operand) or (library is not home and library.records_ops(operand)):
            return None
    metas = metas_of(call)
    for library, meta in zip(libraries, metas, strict=True):
        is_ordered = library is home or (call.options.is_inner and not library.is_foreign)
        if not is_ordered and meta and meta.device not in (HOST, BY_VALUE):
            return None
    return metas


def bind_arrays(call: Call, home: ArrayLibrary) -> Run:
    """Binds the kernel itself, with `home` allocating the results and choosing the stream."""
    libraries = list(map(library_of, call.operands))
    if (metas := direct_metas(call, libraries, home)) is None:
        return bind_importing(call, home)
    plan = prepare(call.op, metas, call.attributes, call.options)
    plan.is_checked = checks_numerics()
    if call.targets:
        run = bind_writing(call, plan, metas, home)
    else:
        run = BoundCall(plan).on(libraries, home, {})
    run = instrumented(run, call, plan, metas)
    for device in {meta.device for meta in metas if meta} - {HOST, BY_VALUE}:
        if backend_name(device) == "GPU":
            run = on_stream_of(home, device, run, plan.kernel.is_elementwise and plan.is_direct)
    return run


def bind_importing(call: Call, home: ArrayLibrary) -> Run:
    """For operands that a kernel cannot take as they are, or that lie on several streams."""
    op, labels, targets = call.op, call.labels, call.targets
    options = call.options._replace(like=home.array_type, is_inner=True)

    def run(operands: Sequence[Array], attributes: Attributes) -> Array:
        if targets:
            check_targets(given := Call(op, tuple(operands), attributes, options))
        scope = StreamScope(operands, labels, home)
        with scope if scope.streams else nullcontext():
            result = dispatch(op, tuple(scope.operands), attributes, options)
        for target in targets:
            array = operands[target.position]
            if isinstance(array, np.ndarray) and not is_addressable(array):
                array[...] = scope.operands[target.position]
        return given.with_targets(result) if targets else result

    return run
