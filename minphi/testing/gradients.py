"""A backward op's arguments from its forward op's, and its check by finite differences."""

import numpy as np

from minphi.core.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, FLOATS
from minphi.core.kernel import Kernel
from minphi.core.op import Op
from minphi.testing.cases import BEHIND, arrays_of, random_array, with_dtype
from minphi.testing.harness import Fault, HostArray, Values, call_of, run_kernel
from minphi.testing.reference import TOLERANCES, Reference, mean_size

# For the coarsest dtype in the forward op: the relative step, and the tolerance.
_STEPS = {FLOAT64: (1e-6, 1e-5), FLOAT32: (1e-3, 3e-3), FLOAT16: (3e-2, 5e-2), BFLOAT16: (0.1, 0.2)}
_MOST_ELEMENTS = 24  # of one input, chosen at random


def forward_values(forward: Op, backward: Op, values: Values) -> Values | None:
    """The forward call behind a backward one, if the backward op takes all of its arguments."""
    known = {backward.source_of(name): value for name, value in values.items()}
    if all((name, False) in known for name in forward.arguments):
        return {name: known[name, False] for name in forward.arguments}
    return None


def backward_values(forward: Op, backward: Op, values: Values, reference: Reference) -> Values:
    values = with_dtype(forward, values, reference.dtype)
    known: Values = dict.fromkeys(forward.outputs) | values | reference.compute(values)
    result = {attribute.name: attribute.default for attribute in backward.attributes}
    for name in backward.arguments:
        source, is_gradient = backward.source_of(name)
        if source:
            value = known[source]
            result[name] = random_array(value.shape, len(result) + 100) if is_gradient else value
    return result | {BEHIND: values}


def check_by_differences(
    forward: Op, backward: Op, kernel: Kernel, values: Values, reference: Reference
) -> None:
    """`kernel` is the backward op's; `values` and `reference` are for the forward op."""
    dtype = DTYPES[kernel.key.dtype]
    results = call_of(forward, with_dtype(forward, values, reference.dtype)).results
    involved = [reference.dtype, *(r[1] for r in results if r and r[1] in FLOATS)]
    coarsest = min(involved, key=lambda one: -TOLERANCES.get(one.name, 1))
    if coarsest not in _STEPS or dtype not in FLOATS:
        return
    step, tolerance = _STEPS[coarsest]
    tolerance = max(tolerance, 4 * TOLERANCES[dtype.name])
    values = with_dtype(forward, _off_ties(forward, values), dtype)
    arguments = with_dtype(backward, backward_values(forward, backward, values, reference), dtype)
    values = with_dtype(forward, values, reference.dtype)
    centre = reference.compute(values)
    for name in backward.inputs:  # a result that is not finite shows no slope, so gets no weight
        source, is_gradient = backward.source_of(name)
        if is_gradient and source in centre:
            arguments[name][~np.isfinite(centre[source])] = 0
    weights = {backward.source_of(name): arguments[name] for name in backward.inputs}
    # Outside the function's domain, a slope reads 0, and any gradient will do.
    is_defined = all(np.isfinite(output).all() for output in centre.values())
    # The outputs' own rounding, over the step, blurs each slope.
    blur = 8 * float(np.spacing(coarsest.type(1))) / step * max(map(mean_size, centre.values()))

    def slope(name: str, at: tuple[int, ...], direction: int) -> float:
        moved = values[name].copy()
        moved[at] += direction * step * (abs(float(moved[at])) or 1)
        change = sum(
            np.sum(_difference(new, centre[out]) * weights[out, True].astype(FLOAT64))
            for out, new in reference.compute(values | {name: moved}).items()
            if (out, True) in weights and new.dtype in FLOATS
        )
        return float(change / (np.float64(moved[at]) - np.float64(values[name][at])))

    for output, gradient in run_kernel(backward, kernel, arguments).items():
        name = backward.source_of(output)[0]
        if name not in arrays_of(forward, values) or values[name].dtype not in FLOATS:
            continue
        chosen = np.random.default_rng(0).permutation(gradient.size)[:_MOST_ELEMENTS]
        places = [tuple(map(int, np.unravel_index(i, gradient.shape))) for i in sorted(chosen)]
        slopes = np.array([[slope(name, at, way) for way in (1, -1)] for at in places])
        scale = mean_size(slopes)
        for at, (right, left) in zip(places, slopes, strict=True):
            want, got = (right + left) / 2, float(gradient[at])
            # At a kink the two sides differ, and anything between them will do.
            bound = tolerance * (abs(want) + scale) + abs(right - left)
            bound += blur / (abs(float(values[name][at])) or 1)
            is_known = np.isfinite(want) and (is_defined or (want != 0 and np.isfinite(got)))
            if is_known and not abs(got - want) <= bound:
                raise Fault(
                    f"disagrees with finite differences of {forward.name}: "
                    f"{output}{list(at)} is {got:.6g}, not {want:.6g}"
                )


def _off_ties(op: Op, values: Values) -> Values:
    random, moved = np.random.default_rng(0), {}
    for name, array in arrays_of(op, with_dtype(op, values, FLOAT64)).items():
        if array.dtype == FLOAT64:
            shift = random.uniform(0.001, 0.01, array.shape)
            moved[name] = np.asarray(np.where(array == 0, shift, array * (1 - shift)))
    return values | moved


def _difference(new: HostArray, old: HostArray) -> HostArray:
    """Zero where an infinity or a NaN stays as it was."""
    is_same = (new == old) | (np.isnan(new) & np.isnan(old))
    return np.where(is_same, 0, new.astype(FLOAT64) - old.astype(FLOAT64))
