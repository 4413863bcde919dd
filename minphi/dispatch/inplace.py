"""The rules for writing a result into the caller's array: in place, or by `out=`."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from minphi.backends.cpu import array_over
from minphi.core.attributes import Attributes
from minphi.core.backend import Memory
from minphi.core.dtypes import FLOATS
from minphi.core.meta import Shape
from minphi.core.op import Array, Arrays, Run
from minphi.core.regions import Region, address_space
from minphi.dispatch.arguments import Call, Target
from minphi.dispatch.bind import BoundCall, Libraries
from minphi.dispatch.libraries import ArrayLibrary, describe, library_of, region_of
from minphi.dispatch.prepare import Metas, Plan
from minphi.dispatch.transforms import same_bytes
from minphi.infermeta import traits


def check_targets(call: Call) -> None:
    """What can be told from the arrays alone."""
    for target in call.targets:
        array = call.operands[target.position]
        # In bytes, since a packed record's field has no strides in elements.
        if isinstance(array, np.ndarray):
            _check_no_self_overlap(target, array.shape, array.strides, array.itemsize)
        library_of(array).check_target(array, target)


def check_fit(call: Call, metas: Metas, results: Metas) -> None:
    """That each target, among the operands' `metas`, can hold its result."""
    for target in call.targets:
        given, result = metas[target.position], results[target.output]
        assert given
        if result is None:
            raise target.error(ValueError, "is for a result that is not computed", "pass None")
        if given.shape != result.shape:
            problem = f"the result has shape {result.shape} but {target.name} has {given.shape}"
            raise ValueError(f"{target.caller}: {problem}; {target.alternative} instead")
        if given.dtype != result.dtype and not call.options.inplace:
            problem = f"is {given.dtype} but the result is {result.dtype}"
            raise target.error(TypeError, problem, f"pass a {result.dtype} array")
        if given.dtype not in FLOATS and result.dtype in FLOATS and call.op.code:
            problem = f"is {given.dtype} but the result is {result.dtype}"
            raise target.error(TypeError, problem, "cast it first")
        _check_no_self_overlap(target, given.shape, given.strides, 1)


def check_apart(targets: Sequence[Target], arrays: Sequence[Array]) -> None:
    regions = list(map(_exact_region, arrays))
    for (first, a), (second, b) in itertools.combinations(zip(targets, regions, strict=True), 2):
        if a.overlaps(b):
            raise second.error(ValueError, f"shares memory with {first.name}", "pass another array")


def maps_elements(plan: Plan) -> bool:
    """Whether each element of the inputs is read just before its place in the output is written."""
    return plan.kernel.is_elementwise and traits(plan.op).is_elementwise and not plan.op.forward


def writes_directly(plan: Plan, targets: Sequence[Target], metas: Metas) -> bool:
    """Whether the kernel can write into the targets, with no temporary between.

    A user's kernel does not, so that one which raises leaves them as they were.
    """
    for target in targets:
        given, written = metas[target.position], plan.kernel_outputs[target.output]
        assert given and written
        # An integer result must first be narrowed to its own dtype.
        converts = maps_elements(plan) and (written.dtype in FLOATS or written.dtype == given.dtype)
        fits = converts or (plan.kernel.is_planned and same_bytes(given, written))
        if not (fits and given.device == plan.kernel_device == plan.device):
            return False
    return True


def into_targets(
    plan: Plan, targets: Sequence[Target], metas: Metas, is_buffered: bool = False
) -> Plan:
    """The plan with the targets for its outputs."""
    outputs, written = list(plan.outputs), list(plan.kernel_outputs)
    for output, position, *_ in targets:
        outputs[output] = metas[position]
        written[output] = written[output] if is_buffered else metas[position]
    return replace(
        plan, outputs=tuple(outputs), kernel_outputs=tuple(written), is_buffered=is_buffered
    )


def bind_writing(call: Call, plan: Plan, metas: Metas, home: ArrayLibrary) -> Run:
    check_fit(call, metas, plan.outputs)
    targets, libraries = call.targets, list(map(library_of, call.operands))
    places = {target.output: target.position for target in targets}

    def bound(is_buffered: bool) -> Run:
        into = into_targets(plan, targets, metas, is_buffered)
        return BoundCall(into).on(libraries, home, places)

    direct = bound(False) if writes_directly(plan, targets, metas) else None
    buffered = None if direct else bound(True)
    devices = {i: meta.device for i, meta in enumerate(metas) if meta}
    written = [(t, libraries[t.position], address_space(devices[t.position])) for t in targets]
    pairs = _overlap_tests(plan, places.values(), metas, libraries)

    def run(operands: Sequence[Array], attributes: Attributes) -> Array:
        nonlocal buffered
        for target, library, _ in written:
            library.check_target(operands[target.position], target)
        if len(written) > 1:
            check_apart(targets, [operands[target.position] for target in targets])
        chosen = direct
        for i, at, address, target_address, least, most, may_coincide in pairs:
            gap = address(operands[i]) - target_address(operands[at])
            if least < gap < most and not (may_coincide and gap == 0):
                chosen = None
        if not chosen:
            chosen = buffered = buffered or bound(True)
        result = chosen(operands, attributes)
        for target, library, space in written:
            library.note_written(array := operands[target.position])
            if space.watches:
                library.region(array).note_write(target.caller)
        return result

    return run


def _exact_region(array: Array) -> Region:
    """On a device too, a NumPy array that is never read tells apart views that interleave."""
    region = region_of(array)
    if isinstance(region.buffer, Memory):
        return region._replace(buffer=array_over(region.buffer, describe(array)))
    return region


def _overlap_tests(plan: Plan, places: Iterable[int], metas: Metas, libraries: Libraries) -> Arrays:
    """For each input that a write could change: the gaps to the target at which it would."""
    tests = []
    for at, (i, name) in itertools.product(places, enumerate(plan.op.inputs)):
        target, other = metas[at], None if i == at or name in plan.unread else metas[i]
        if target and other and other.device == target.device:
            (low, high), (other_low, other_high) = target.byte_span(), other.byte_span()
            readers = libraries[i].address_reader(other), libraries[at].address_reader(target)
            may_coincide = other == target and maps_elements(plan)
            tests.append((i, at, *readers, low - other_high, high - other_low, may_coincide))
    return tuple(tests)


def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """`strides` and `itemsize` are in one unit, elements or bytes."""
    axes = sorted((abs(step), size) for step, size in zip(strides, shape, strict=True) if size > 1)
    span, nested = itemsize, True
    for step, size in axes:
        nested &= step >= span
        span += step * (size - 1)
    if nested or 0 in shape:
        return False
    if math.prod(shape) * itemsize > span:
        return True
    # Axes that interleave may still miss each other; only the offsets can tell.
    offsets = sum(np.ix_(*(np.arange(size) * step for step, size in axes)), np.zeros(1, np.int64))
    return bool((np.diff(np.sort(offsets, axis=None)) < itemsize).any())


def _check_no_self_overlap(target: Target, shape: Shape, strides: Shape, itemsize: int) -> None:
    if overlaps_itself(shape, strides, itemsize):
        raise ValueError(
            f"{target.caller}: elements of {target.name}, of shape {shape}, share memory; "
            f"copy it, or {target.alternative}"
        )
