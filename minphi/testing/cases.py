"""The inputs that `check_op` tries: an example, and the awkward forms of it."""

from collections.abc import Callable, Iterator

import numpy as np

from minphi.core.attributes import REQUIRED
from minphi.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from minphi.core.op import Op
from minphi.infermeta import is_elementwise
from minphi.infermeta.rows import CROSS_ENTROPY_RULE
from minphi.testing.harness import Arrays, HostArray, Values, call_of

EXAMPLE = "the example"
_EMPTY = "empty input"
BEHIND = "the forward call"  # among a backward op's values, those of its forward op
SHAPE = (3, 4, 5)
_ATTRIBUTES: dict[str, object] = {
    **dict.fromkeys(("int", "int64_t"), 2),
    **dict.fromkeys(("float", "double", "Scalar", "FloatArray"), 0.75),
    **dict.fromkeys(("int[]", "IntArray"), (0,)),
    **{"bool": False, "DataType": FLOAT32, "float[]": (0.75,)},
}
_LARGEST_INTEGER = 9  # products of two still fit int8


class NeedsExampleError(ValueError):
    """No example was given, and none could be made up."""


def random_array(shape: tuple[int, ...], seed: int) -> HostArray:
    """Mostly positive, and away from 0, to suit most functions."""
    random = np.random.default_rng(seed)
    return np.asarray(random.uniform(0.5, 2, shape) * random.choice([1, 1, 1, -1], shape))


def made_up_attributes(op: Op) -> Values:
    return {
        a.name: _ATTRIBUTES.get(a.type) if a.default is REQUIRED else a.default
        for a in op.attributes
    }


def made_up_inputs(op: Op) -> Values:
    values = {name: random_array(SHAPE, seed) for seed, name in enumerate(op.inputs)}
    if op.infer_meta == CROSS_ENTROPY_RULE:
        values[op.inputs[1]] = np.random.default_rng(0).integers(SHAPE[-1], size=SHAPE[:-1])
    return values


def made_up_example(op: Op) -> Values:
    values = made_up_inputs(op)
    try:
        attributes = made_up_attributes(op)
        values |= zip(attributes, op.check_attributes(tuple(attributes.values())), strict=True)
        call_of(op, values)
    except (ValueError, TypeError, IndexError) as error:
        raise NeedsExampleError(
            f"{op.name}: made-up arguments do not fit ({error}); give some"
        ) from None
    return values


def shape_cases(op: Op, example: Values) -> dict[str, Values]:
    """The example, and each other shape of it that the op's rule accepts."""
    cases = {EXAMPLE: example}
    for label, changes in _reshaped(op, arrays_of(op, example)):
        try:
            results = call_of(op, example | changes).results
        except Exception:  # however the rule refuses them
            continue
        # One empty tensor among others, as a table beside its indices, may have no answer.
        is_partly_empty = label == _EMPTY and len(changes) < len(arrays_of(op, example))
        if not is_partly_empty or any(result and 0 in result[0] for result in results):
            cases[label] = example | changes
    if numbers := {n: np.asarray(example[n]) for n in op.inputs if type(example[n]) is float}:
        cases["0-d input in a number's place"] = example | numbers
    return cases


def _reshaped(op: Op, arrays: Arrays) -> Iterator[tuple[str, Arrays]]:
    full = max((array.shape for array in arrays.values()), key=np.prod)
    if is_elementwise(op):
        alike = [name for name in op.infer_meta_params if name in arrays]
        full = np.broadcast_shapes(*(arrays[name].shape for name in alike))
    else:
        alike = [name for name, array in arrays.items() if array.shape == full]
    if 0 in full or not alike:
        return
    # An example of one element says too little, so it is repeated with slight changes.
    shape = full if np.prod(full) > 1 or len(alike) < len(arrays) else (*full[:-2], 2, 3)
    whole = {name: _grown(arrays[name], shape) for name in alike}

    if is_elementwise(op) and len(alike) > 1:
        stacked = {
            n: _grown(a, (2 + (a.size == 2), *a.shape)) if a.ndim < 2 else a
            for n, a in whole.items()
        }
        for name, array in stacked.items():
            yield f"{name} broadcast over the first axis", stacked | {name: array[0]}
            yield f"{name} broadcast over the last axis", stacked | {name: array[..., :1]}
        column, columns = list(stacked.items())[1]
        rows = {name: array[:1] for name, array in stacked.items()}
        yield "input broadcast both ways", rows | {column: columns[..., :1]}
    if shape != full:
        yield "larger input", whole
    if len(shape) < 4:
        leading = (2, 3, 2, 2)[: 4 - len(shape)]
        yield "rank-4 input", {name: _grown(a, leading + shape) for name, a in whole.items()}
    yield _EMPTY, {name: array[:0] for name, array in whole.items() if array.ndim}
    if len(alike) == len(arrays):
        yield "0-d input", {name: np.asarray(array.flat[0]) for name, array in whole.items()}


def _grown(array: HostArray, shape: tuple[int, ...]) -> HostArray:
    """Broadcast to `shape`, but with floats shrunk a little, so that the copies differ."""
    grown = np.broadcast_to(array, shape).copy()
    if array.dtype in FLOATS and array.shape != shape:
        grown = (grown * np.random.default_rng(0).uniform(0.7, 1, shape)).astype(array.dtype)
    return grown


def _spaced(array: HostArray) -> HostArray:
    doubled = np.zeros([2 * size for size in array.shape], array.dtype, order="F")
    spaced = doubled[(slice(None, None, 2),) * array.ndim] if array.ndim else doubled
    spaced[...] = array
    return spaced


def _reversed(array: HostArray) -> HostArray:
    return np.flip(np.flip(array).copy()) if array.ndim else array


def _repeated(array: HostArray) -> HostArray:
    return np.broadcast_to(array[:1], array.shape) if array.ndim > 1 else array


def _channels_last(array: HostArray) -> HostArray:
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if array.ndim == 4 else array


# The forms in memory that only a STRIDED kernel sees.
ARRANGEMENTS: dict[str, Callable[[HostArray], HostArray]] = {
    "strided input": _spaced,
    "input with negative strides": _reversed,
    "input with stride 0": _repeated,
    "channels-last input": _channels_last,
}


def arrays_of(op: Op, values: Values) -> Arrays:
    return {name: values[name] for name in op.inputs if isinstance(values[name], np.ndarray)}


def with_dtype(op: Op, values: Values, dtype: DType) -> Values:
    """The values for a kernel of `dtype`, C-contiguous. A tensor of indices keeps its own."""
    promoted, changes = call_of(op, values).promoted, dict[str, object]()
    given = _forward_dtypes(op, values, dtype)
    for name in op.inputs:
        value = values[name]
        if isinstance(value, np.ndarray):
            follows = name in promoted or (dtype in FLOATS and value.dtype in FLOATS)
            own = dtype if name in promoted else given.get(name, dtype if follows else value.dtype)
            changes[name] = _converted(value, own) if own == dtype else value.astype(own, order="C")
        elif name in promoted and dtype not in FLOATS:
            changes[name] = int(_converted(np.asarray(value), dtype))
    return values | changes


def _forward_dtypes(op: Op, values: Values, dtype: DType) -> dict[str, DType]:
    """Of the outputs and their gradients that a backward op takes, after a call in `dtype`."""
    forward = op.forward_op
    if forward is None or BEHIND not in values:
        return {}
    try:
        results = call_of(forward, with_dtype(forward, values[BEHIND], dtype)).results
    except (ValueError, TypeError):  # its rule refuses that dtype
        return {}
    dtypes = {name: one[1] for name, one in zip(forward.outputs, results, strict=True) if one}
    return {
        name: dtypes[source] for name in op.inputs if (source := op.source_of(name)[0]) in dtypes
    }


def _converted(array: HostArray, dtype: DType) -> HostArray:
    if dtype not in FLOATS and array.dtype in FLOATS and array.size:
        wide = np.nan_to_num(array.astype(FLOAT64), posinf=1, neginf=-1)
        array = np.round(wide * (_LARGEST_INTEGER / (np.abs(wide).max() or 1))).astype(np.int64)
    return np.array(np.abs(array) if dtype.kind == "u" else array).astype(dtype, order="C")
