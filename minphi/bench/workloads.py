"""What is timed: shapes, input data, and the check that results must pass first."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minphi.core.meta import Shape
from minphi.testing.reference import sum_to

HostArray: TypeAlias = NDArray[Any]

# Inputs that defeat one selection algorithm or another, each made from random data.
PATTERNS: dict[str, Callable[[HostArray, int], HostArray]] = {
    "sorted": lambda x, axis: np.sort(x, axis),
    "reversed": lambda x, axis: np.flip(np.sort(x, axis), axis).copy(),
    "all equal": lambda x, axis: np.ones_like(x),
    "two values": lambda x, axis: (x > 0).astype(x.dtype),
    "all NaN": lambda x, axis: np.full_like(x, np.nan),
    "shared high bits": lambda x, axis: 1 + np.abs(x) * (8 * np.finfo(x.dtype).eps),
}


class WrongResultError(RuntimeError):
    pass


@dataclass(frozen=True)
class Workload:
    id: str
    op: str
    dtype: str
    x: Shape
    y: Shape = ()
    weight: float | Shape = 0.0
    k: int = 1
    axis: int = -1
    # Targets: torch eager's time over ours, and the fastest torch variant's over ours.
    gpu_vs_eager: float | None = None
    gpu_vs_best: float | None = None

    @property
    def result_shape(self) -> Shape:
        if self.op.startswith("kthvalue"):
            return tuple(np.delete(self.x, self.axis).tolist())
        weight = self.weight if isinstance(self.weight, tuple) else ()
        return np.broadcast_shapes(self.x, self.y, weight)

    @property
    def bytes_moved(self) -> int:
        """The least traffic needed: each op reads its inputs and writes its outputs once."""
        x, y, out = map(math.prod, (self.x, self.y, self.result_shape))
        weight = math.prod(self.weight) if isinstance(self.weight, tuple) else 0
        itemsize = np.dtype(self.dtype).itemsize
        if self.op.startswith("kthvalue"):
            return (x + out) * itemsize + out * 8
        if self.op == "multiply_grad":
            return (2 * (x + y) + out) * itemsize
        return (x + y + weight + out) * itemsize * (2 if self.op == "lerp+lerp_grad" else 1)

    def inputs(self) -> list[HostArray]:
        random = np.random.default_rng(0)

        def normal(shape: Shape) -> HostArray:
            return random.standard_normal(shape, np.float32).astype(self.dtype, copy=False)

        if self.op == "kthvalue":
            return [normal(self.x)]
        if self.op == "kthvalue_grad":
            indices = random.integers(self.x[self.axis], size=self.result_shape)
            return [normal(self.x), indices, normal(self.result_shape)]
        arrays = [normal(self.x), normal(self.y)]
        if isinstance(self.weight, tuple):
            arrays.append(random.random(self.weight).astype(self.dtype))
        return [*arrays, normal(self.result_shape)] if "grad" in self.op else arrays

    def scaled(self, factor: int, along_axis: bool) -> "Workload":
        """A selection with `factor` times the row length, or the rows."""
        shape, axis = list(self.x), self.axis % len(self.x)
        shape[axis if along_axis else axis - 1] *= factor
        return replace(self, x=tuple(shape), k=self.k * factor if along_axis else self.k)

    def checker(self, inputs: list[HostArray]) -> Callable[[Sequence[HostArray], bool], bool]:
        """A test of (outputs, whether ties must be broken as by a stable sort)."""
        if self.op == "kthvalue":
            return lambda outputs, stable: self._is_kth(inputs[0], outputs[0], outputs[1], stable)
        expected = self._reference(inputs)
        tolerance = 1e-2 if self.dtype == "float16" else 1e-4

        def is_close(got: HostArray, want: HostArray) -> bool:
            return got.shape == want.shape and bool(
                np.sum((got - want) ** 2) <= tolerance**2 * np.sum(want**2)
            )

        return lambda outputs, _: all(is_close(*p) for p in zip(outputs, expected, strict=True))

    def _reference(self, inputs: list[HostArray]) -> list[HostArray]:
        if self.op == "kthvalue_grad":
            return [scatter(inputs[0], inputs[1], inputs[2], self.axis)]
        x, y, *rest = (array.astype(np.float64) for array in inputs)
        if self.op == "add":
            return [x + y]
        if self.op == "multiply":
            return [x * y]
        if self.op == "multiply_grad":
            return [sum_to(rest[0] * y, self.x), sum_to(rest[0] * x, self.y)]
        weight: Any = rest.pop(0) if isinstance(self.weight, tuple) else self.weight
        gradients = [(g * (1 - weight), self.x) for g in rest] + [
            (g * weight, self.y) for g in rest
        ]
        return [x + weight * (y - x), *(sum_to(*pair) for pair in gradients)]

    def _is_kth(self, x: HostArray, values: HostArray, indices: HostArray, stable: bool) -> bool:
        """Checks by counting, which is quicker than sorting."""
        if values.shape != self.result_shape or indices.shape != self.result_shape:
            return False
        x = np.moveaxis(x, self.axis, -1).astype(np.float32, copy=False)
        value, index = values[..., None], indices[..., None]
        if not np.array_equal(np.take_along_axis(x, index, -1), value, equal_nan=True):
            return False
        equal = (x == value) | (np.isnan(x) & np.isnan(value))
        less = np.count_nonzero(~equal & ((x < value) | np.isnan(value)), -1)
        if stable:
            earlier = np.count_nonzero(equal & (np.arange(x.shape[-1]) < index), -1)
            return bool(np.all(less + earlier == self.k - 1))
        return bool(np.all((less < self.k) & (self.k <= less + np.count_nonzero(equal, -1))))


def load_workloads() -> list[Workload]:
    rows = json.loads(resources.files("minphi.bench").joinpath("workloads.json").read_text())
    fields: list[dict[str, Any]] = [
        {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
        for row in rows
    ]
    return [Workload(**row) for row in fields]


def scatter(x: HostArray, indices: HostArray, values: HostArray, axis: int) -> HostArray:
    result = np.zeros(x.shape, x.dtype)
    np.put_along_axis(result, np.expand_dims(indices, axis), np.expand_dims(values, axis), axis)
    return result
