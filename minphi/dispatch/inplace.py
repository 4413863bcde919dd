"""Runs a plan so that its result lands in one of its inputs."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.kernel import Launch
from minphi.core.meta import Shape, TensorMeta
from minphi.core.opdef import OpDef
from minphi.dispatch.bind import Run, bind, bind_kernel
from minphi.dispatch.prepare import Plan
from minphi.dispatch.transforms import copier


def check_inplace(plan: Plan) -> int:
    """The target's position among the inputs."""
    position = plan.op.inputs.index(plan.op.inplace)
    target, result = plan.inputs[position], plan.outputs[0]
    assert target and result
    check_target_shape(plan.op, target, result.shape)
    return position


def check_target_shape(op: OpDef, target: TensorMeta, result: Shape) -> None:
    if target.shape != result:
        raise ValueError(
            f"{op.name}_: the result has shape {result} but {op.inplace} has {target.shape}; "
            f"use {op.name} instead"
        )
    if overlaps_itself(target.shape, target.strides, 1):
        raise self_overlap_error(op.name, op.inplace, target.shape)


def writes_directly(plan: Plan) -> bool:
    """Whether the kernel can write into the target, with no temporary between."""
    target = plan.inputs[plan.op.inputs.index(plan.op.inplace)]
    assert target
    return plan.kernel.is_elementwise and target.device == plan.kernel_device == plan.device


def bind_inplace(plan: Plan) -> Run:
    position = check_inplace(plan)
    target, result = plan.inputs[position], plan.outputs[0]
    assert target and result

    @cache
    def detour() -> tuple[Run, Launch]:
        return bind(plan), copier(result, target)

    def through_temporary(buffers: Sequence[Buffer]) -> None:
        run, copy = detour()
        copy(run(buffers), buffers[position])

    if not writes_directly(plan):
        return through_temporary

    launch = bind_kernel(plan, (target,))
    overlaps = overlap_test(plan, position, get_backend(target.device).address)

    def run(buffers: Sequence[Buffer]) -> None:
        if overlaps(buffers):
            through_temporary(buffers)
        else:
            launch(*buffers, buffers[position])

    return run


def overlap_test(
    plan: Plan, position: int, address: Callable[[Any], int]
) -> Callable[[Sequence[Any]], bool]:
    """Whether writing the operand at `position` could change another before it is read."""
    target = plan.inputs[position]
    assert target
    low, high = target.byte_span()
    # An operand with the target's own address and strides is read just before it is overwritten.
    others = [
        (index, *meta.byte_span(), meta == target)
        for index, meta in enumerate(plan.inputs)
        if index != position and meta and meta.device == target.device
    ]

    def overlaps(operands: Sequence[Any]) -> bool:
        for index, other_low, other_high, alike in others:
            gap = address(operands[index]) - address(operands[position])
            if gap + other_low < high and low < gap + other_high and not (alike and gap == 0):
                return True
        return False

    return overlaps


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


def self_overlap_error(op: str, name: str | None, shape: Shape) -> ValueError:
    return ValueError(
        f"{op}_: elements of {name}, of shape {shape}, share memory; copy it, or use {op}"
    )
