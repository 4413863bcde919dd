"""A tensor described but not made."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

from minphi.core.backend import Memory
from minphi.core.devices import as_device
from minphi.core.dtypes import DType, as_dtype
from minphi.core.keys import Layout, as_layout
from minphi.core.meta import HOST, Shape, TensorMeta, dense_meta
from minphi.dispatch.arguments import Call
from minphi.eager.tensor import Tensor


@dataclass(frozen=True, init=False)
class TensorSpec:
    """Stands for an array where only its description matters. Its device need not be present."""

    shape: Shape
    dtype: DType
    device: str
    layout: Layout

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: object,
        device: object = HOST,
        layout: object = "NCHW",
    ) -> None:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise TypeError(f"TensorSpec: shape={shape!r} is not valid; pass integers") from None
        if any(size < 0 for size in sizes):
            raise ValueError(f"TensorSpec: shape={shape!r} is negative; use sizes from 0")
        order = as_layout(layout, "TensorSpec")
        if order != Layout.NCHW and (order != Layout.NHWC or len(sizes) != 4):
            raise ValueError(
                f"TensorSpec: layout={layout!r} fixes no order; use NCHW, or NHWC at rank 4"
            )
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype, "TensorSpec"))
        object.__setattr__(self, "device", as_device(device, "TensorSpec"))
        object.__setattr__(self, "layout", order)

    @property
    def _meta(self) -> TensorMeta:
        return dense_meta(self.shape, self.dtype, self.device, self.layout)


def with_stand_ins(call: Call) -> Call:
    """With a tensor that has no memory for each TensorSpec, so that the call can be described."""
    operands = [
        Tensor(o._meta, Memory(0)) if isinstance(o, TensorSpec) else o for o in call.operands
    ]
    return call._replace(operands=tuple(operands))
