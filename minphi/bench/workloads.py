"""What is timed: shapes, input data, and the check that results must pass first."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from types import ModuleType
from typing import TypeAlias

import numpy as np

from minphi.bench.expressions import (
    EXPRESSIONS,
    FORMULA_EXPRESSIONS,
    MATH,
    ArrayFunction,
    PeerArray,
    PeerArrays,
    parameters,
    through_autograd,
)
from minphi.bench.selection import HostArray as HostArray
from minphi.bench.selection import is_kth, is_quantile, is_top, quantile_bounds
from minphi.core.dtypes import DTYPES
from minphi.core.keys import Layout
from minphi.core.meta import HOST, Shape, TensorMeta, dense_strides
from minphi.testing.reference import sum_to

# A test of (outputs, whether they are ours).
Checker: TypeAlias = Callable[[Sequence[HostArray], bool], bool]

# Inputs that defeat one selection algorithm or another, each made from random data.
PATTERNS: dict[str, Callable[[HostArray, int], HostArray]] = {
    "sorted": lambda x, axis: np.sort(x, axis),
    "reversed": lambda x, axis: np.flip(np.sort(x, axis), axis).copy(),
    "all equal": lambda x, axis: np.ones_like(x),
    "two values": lambda x, axis: (x > 0).astype(x.dtype),
    "all NaN": lambda x, axis: np.full_like(x, np.nan),
    "shared high bits": lambda x, axis: 1 + np.abs(x) * (8 * np.spacing(x.dtype.type(1))),
}
_NAN_SHARE = 0.02
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
_POSITIVE = {"pow": "x", "log": "x", "divide": "y", "snake": "y"}  # by a part of the op's name


class WrongResultError(RuntimeError):
    pass


@dataclass(frozen=True)
class Workload:
    id: str
    op: str
    dtype: str
    x: Shape
    y: Shape = ()
    z: Shape = ()
    weight: float | Shape = 0.0
    k: int = 1
    q: float = 0.5
    sorted: bool = True  # of topk
    axis: int = -1
    view: str = "dense"  # or each input is misaligned, sliced, channels-last or transposed
    order: str | None = None  # passed to minphi's op
    peers: tuple[str, ...] | None = None  # the only ones that it is timed beside
    # Targets: the time of torch eager, the fastest torch variant and torch.compile, over ours.
    gpu_vs_eager: float | None = None
    gpu_vs_best: float | None = None
    gpu_vs_compile: float | None = None

    @property
    def result_shape(self) -> Shape:
        if self.op == "topk":
            return (*self.x[:-1], self.k)
        if self.is_selection:
            return tuple(np.delete(self.x, self.axis).tolist())
        if self.op.startswith("cross_entropy"):
            return (*self.x[:-1], 1)
        weight = self.weight if isinstance(self.weight, tuple) else ()
        return np.broadcast_shapes(self.x, self.y, self.z, weight)

    @property
    def steps(self) -> list[str]:
        """The ops of an elementwise row."""
        return self.op.split("+")

    @property
    def is_selection(self) -> bool:
        return self.op in ("kthvalue", "kthvalue_grad", "topk", "quantile", "nanmedian")

    @property
    def is_formula(self) -> bool:
        """A user's op, as opposed to a built-in one."""
        return self.steps[0] in FORMULA_EXPRESSIONS

    @property
    def uses_autograd(self) -> bool:
        """A user's op with its gradient, which every peer leaves to torch's autograd."""
        return self.is_formula and len(self.steps) > 1

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """Of an elementwise row. A Python number for the weight is no input."""
        shapes = {"x": self.x, "y": self.y, "z": self.z, "weight": self.weight}
        shapes |= dict.fromkeys(("label", "out", "out_grad"), self.result_shape)
        used = set(() if self.is_formula else ("x", "y")).union(*map(parameters, self.steps))
        return {n: shape for n, shape in shapes.items() if n in used and isinstance(shape, tuple)}

    @property
    def bytes_moved(self) -> int:
        """The least traffic needed: each op reads its inputs and writes its outputs once."""
        x, out = math.prod(self.x), math.prod(self.result_shape)
        itemsize = DTYPES[self.dtype].itemsize
        if self.is_selection:
            return (x + out) * itemsize + out * 8 * (self.op not in ("quantile", "nanmedian"))
        sizes = {name: math.prod(shape) for name, shape in self.input_shapes.items()} | {"out": 0}
        read = sum(sizes.get(name, 0) for op in self.steps for name in parameters(op))
        gradients = sum(sizes.get(name, 0) for name in "xyz")
        return (read + sum(gradients if "grad" in op else out for op in self.steps)) * itemsize

    def __str__(self) -> str:
        shapes = [self.x] if self.op == "kthvalue" else [self.x, self.y, self.weight]
        text = " ".join(str(list(s)).replace(" ", "") for s in shapes if isinstance(s, tuple))
        text += f" axis {self.axis}" * (self.op == "kthvalue")
        return f"{self.op} {self.dtype} {text} {self.view}"

    def sized_for(self, device: str) -> "Workload":
        """On the CPU, a row under autograd is float32, with a sixteenth of the leading axis."""

        def cut(shape: Shape) -> Shape:
            has_axis = len(shape) == len(self.result_shape)
            return (max(shape[0] // 16, 1), *shape[1:]) if has_axis else shape

        if device != HOST or not self.uses_autograd:
            return self
        return replace(self, dtype="float32", x=cut(self.x), y=cut(self.y), z=cut(self.z))

    def inputs(self) -> list[HostArray]:
        random, dtype = np.random.default_rng(0), DTYPES[self.dtype]

        def normal(shape: Shape) -> HostArray:
            return np.asarray(random.standard_normal(shape, np.float32), dtype)

        if self.op in ("kthvalue", "topk", "quantile"):
            return [normal(self.x)]
        if self.op == "nanmedian":
            return [np.where(random.random(self.x) < _NAN_SHARE, np.nan, normal(self.x))]
        if self.op == "kthvalue_grad":
            indices = random.integers(self.x[self.axis], size=self.result_shape)
            return [normal(self.x), indices, normal(self.result_shape)]
        positive = next((name for part, name in _POSITIVE.items() if part in self.op), "")
        arrays: dict[str, HostArray] = {}
        for name, shape in self.input_shapes.items():
            if name == "out":
                (out,) = self._reference(self.op.removesuffix("_grad"), arrays)
                arrays[name] = out.astype(dtype)
            elif name == "label":
                arrays[name] = random.integers(self.x[-1], size=shape)
            elif name in ("weight", positive):
                arrays[name] = np.asarray(random.random(shape) + (name == positive) / 2, dtype)
            else:
                arrays[name] = normal(shape)
        return list(arrays.values())

    def placed(self, array: HostArray) -> tuple[HostArray, Shape, int]:
        """Flat memory that holds `array` as this row's view, its strides and its offset."""
        shape, offset = array.shape, int(self.view in ("misaligned", "sliced"))
        strides = dense_strides(shape, Layout.NHWC if self.view == "channels-last" else Layout.NCHW)
        if self.view == "sliced" and shape:  # as by [..., 1:]
            strides = dense_strides((*shape[:-1], shape[-1] + 1))
        if self.view == "transposed":
            strides = dense_strides(shape[::-1])[::-1]
        meta = TensorMeta(shape, strides, array.dtype, HOST)
        flat = np.zeros(offset + meta.span // array.itemsize, array.dtype)
        strided_view(flat, shape, strides, offset)[...] = array
        return flat, strides, offset

    def evaluate(
        self, op: str, xp: ModuleType, named: dict[str, PeerArray], sum_to: Callable[..., PeerArray]
    ) -> PeerArrays:
        arguments = [named.get(name, self.weight) for name in parameters(op)]
        if self.is_formula:
            return self.expression(xp)(*arguments)
        results = EXPRESSIONS[op](xp, *arguments)
        return (sum_to(results[0], self.x), sum_to(results[1], self.y)) if "grad" in op else results

    def expression(self, xp: ModuleType) -> ArrayFunction:
        """A formula's forward, in the library's own ops."""
        expression = FORMULA_EXPRESSIONS[self.steps[0]]
        return lambda *inputs: expression(xp, *inputs)

    def checker(self, inputs: list[HostArray]) -> Checker:
        if self.op == "kthvalue":
            return partial(is_kth, inputs[0], self.k, self.axis)
        if self.op == "topk":
            order = np.argsort(-inputs[0].astype(np.float32), kind="stable")[..., : self.k]
            return partial(is_top, inputs[0], order, self.sorted)
        if self.op in ("quantile", "nanmedian"):
            return partial(is_quantile, quantile_bounds(inputs[0], self.q, self.axis))
        if self.op == "kthvalue_grad":
            expected = [scatter(inputs[0], inputs[1], inputs[2], self.axis).astype(np.float64)]
        elif self.uses_autograd:
            import torch

            wide = [
                torch.from_numpy(a.astype(int if a.dtype.kind == "i" else float)) for a in inputs
            ]
            step = through_autograd(torch, self.expression(torch))
            expected = [result.numpy() for result in step(*wide)]
        else:
            arrays = dict(zip(self.input_shapes, inputs, strict=True))
            expected = [result for op in self.steps for result in self._reference(op, arrays)]
        tolerance = _TOLERANCES.get(self.dtype, 1e-4)
        limits = [tolerance**2 * _sum_of_squares(want) for want in expected]

        def is_close(got: HostArray, want: HostArray, limit: float) -> bool:
            return got.shape == want.shape and _sum_of_squares(got - want) <= limit

        return lambda outputs, _: all(
            is_close(*each) for each in zip(outputs, expected, limits, strict=True)
        )

    def _reference(self, op: str, arrays: dict[str, HostArray]) -> list[HostArray]:
        wide = {name: array.astype(np.float64) for name, array in arrays.items()}
        return list(map(np.asarray, self.evaluate(op, np, wide, sum_to)))


def _sum_of_squares(array: HostArray) -> float:
    """With no temporary, and none of the threads that BLAS would leave spinning."""
    flat = np.ravel(array, "K")
    return float(np.einsum("i,i", flat, flat))


def load_workloads() -> list[Workload]:
    rows = json.loads(resources.files("minphi.bench").joinpath("workloads.json").read_text())
    for row in rows:
        row |= {key: tuple(value) for key, value in row.items() if isinstance(value, list)}
    return [Workload(**row) for row in rows]


def math_workloads(shape: Shape = (1 << 20,)) -> list[Workload]:
    rows = [(f"math-{op}", op, "float32") for op in (*MATH, "gelu") if op != "tanh"]
    rows += [(f"math-{op}-double", op, "float64") for op in ("tanh", "gelu")]
    return [Workload(*row, x=shape, y=shape, peers=("torch",)) for row in rows]


def strided_view(flat: HostArray, shape: Shape, strides: Shape, offset: int) -> HostArray:
    size = flat.itemsize
    return np.ndarray(shape, flat.dtype, flat, offset * size, [s * size for s in strides])


def scatter(x: HostArray, indices: HostArray, values: HostArray, axis: int) -> HostArray:
    result = np.zeros(x.shape, x.dtype)
    np.put_along_axis(result, np.expand_dims(indices, axis), np.expand_dims(values, axis), axis)
    return result
