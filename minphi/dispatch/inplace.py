"""Runs a plan so that its result lands in one of its inputs."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.kernel import Launch
from minphi.core.meta import Shape
from minphi.dispatch.bind import Run, bind, bind_kernel
from minphi.dispatch.prepare import Plan
from minphi.dispatch.transforms import copier


def check_inplace(plan: Plan) -> int:
    """The target's position among the inputs."""
    op, name = plan.op, plan.op.inplace
    position = op.inputs.index(name)
    target, result = plan.inputs[position], plan.outputs[0]
    assert target and result
    if target.shape != result.shape:
        raise ValueError(
            f"{op.name}_: the result has shape {result.shape} but {name} has {target.shape}; "
            f"use {op.name} instead"
        )
    if overlaps_itself(target.shape, target.strides, 1):
        raise self_overlap_error(op.name, name, target.shape)
    return position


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

    launch, address = bind_kernel(plan, (target,)), get_backend(target.device).address
    low, high = target.byte_span()
    # An operand with the target's own address and strides is read just before it is overwritten.
    others = [
        (index, *meta.byte_span(), meta == target)
        for index, meta in enumerate(plan.inputs)
        if index != position and meta and meta.device == target.device
    ]

    def run(buffers: Sequence[Buffer]) -> None:
        for index, other_low, other_high, alike in others:
            gap = address(buffers[index]) - address(buffers[position])
            if gap + other_low < high and low < gap + other_high and not (alike and gap == 0):
                through_temporary(buffers)
                return
        launch(*buffers, buffers[position])

    return run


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
