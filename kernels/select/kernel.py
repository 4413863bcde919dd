"""A method of selection as a kernel of kthvalue, topk, the medians and the quantiles."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from minphi.core.backend import Backend
from minphi.core.dtypes import FLOAT64, FLOATS, DType
from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.core.meta import Axes, TensorMeta, number_meta
from minphi.kernels.formulas import cast
from minphi.kernels.plan.rows import in_memory_order, plan_rows, row_step, with_dense_rows
from minphi.kernels.select.jobs import KTH, QUANTILE, TOP, Job, Variant

Bind = Callable[[Job, Backend], Launch]
Staged = tuple[TensorMeta, Callable[[int], tuple[int, object]]]


class SelectionKernel(PlannedKernel):
    """It tells the ops apart by their attributes. `skipping_nan` is its twin for the nan forms."""

    def __init__(
        self,
        bind: Bind,
        when: Callable[..., bool] | None = None,
        default_when: Callable[..., bool] | None = None,
        should_copy: Callable[[TensorMeta, Axes], bool] = lambda x, axis: False,
        skips_nan: bool = False,
    ) -> None:
        self.bind, self.when, self.default_when = bind, when, default_when
        self.should_copy, self._skips_nan = should_copy, skips_nan
        if not skips_nan:
            self.skipping_nan = SelectionKernel(bind, when, default_when, should_copy, True)

    def plan(self, signature: Signature) -> Launch:
        x, (out, *indices), given = signature.inputs["x"], signature.outputs, signature.attributes
        backend, axis = signature.backend, given["axis"]
        assert x and out
        if not out.size:
            return Launch(lambda *_: None)
        if not x.size:
            fill = copier(number_meta(FLOAT64), out, backend)
            return Launch(lambda _, out: fill(math.nan, out))
        x = x if "k" in given else in_memory_order(x, axis)
        rows, stage = self.staged(x, axis, backend)
        if "k" in given:
            variant = Variant(TOP if "largest" in given else KTH, x.dtype)
            order = given.get("largest", False), given.get("sorted", False)
            job = Job(variant, plan_rows(axis, rows, out, *indices), given["k"] - 1, *order)
            if rows is x:
                return self.bind(job, backend)
        else:
            planned = plan_rows(axis, rows, out, None, leading=has_several(given))
            job = quantile_job(Job(Variant(QUANTILE, x.dtype), planned), given, self._skips_nan)
        run = self.bind(job, backend).run

        def launch(x: int, out: int, indices: int = 0) -> None:
            x, _held = stage(x)
            run(x, out, indices)

        return Launch(launch)

    def staged(self, x: TensorMeta, axis: Axes, backend: Backend) -> Staged:
        return staged(x, axis, backend, dtype=x.dtype if self.should_copy(x, axis) else None)


class KthvalueKernel(SelectionKernel):
    """For a user's spec, whose other attributes may have any names."""

    def plan(self, signature: Signature) -> Launch:
        own = {name: signature.attributes[name] for name in ("k", "axis")}
        return super().plan(replace(signature, attributes=own))


def has_several(attributes: Mapping[str, Any]) -> bool:
    """Whether the results have an axis of quantiles."""
    return isinstance(attributes.get("q"), tuple)


def quantile_job(job: Job, attributes: Mapping[str, Any], skips_nan: bool) -> Job:
    q, method = attributes.get("q", 0.5), attributes.get("method", job.method)
    skips_nan = skips_nan and job.variant.dtype in FLOATS
    return job._replace(
        quantiles=q if has_several(attributes) else (q,), method=method, skips_nan=skips_nan
    )


def copier(source: TensorMeta, target: TensorMeta, backend: Backend) -> Callable[..., None]:
    dtype = target.dtype if source.is_number else source.dtype
    return cast.plan(Signature(backend, dtype, {"x": source}, {}, (target,))).run


def staged(
    meta: TensorMeta,
    axis: Axes,
    backend: Backend,
    is_read: bool = True,
    dtype: DType | None = None,
) -> Staged:
    """The tensor, and its address and owner. A copy, for uneven rows or a given `dtype`."""
    if dtype is None and row_step(meta, axis) is not None:
        return meta, lambda address: (address, None)
    dense = with_dense_rows(meta, axis)._replace(dtype=meta.dtype if dtype is None else dtype)
    copy = copier(meta, dense, backend) if is_read else None

    def stage(address: int) -> tuple[int, object]:
        memory = backend.allocate(dense.nbytes)
        if copy:
            copy(address, memory.pointer)
        return memory.pointer, memory

    return dense, stage
