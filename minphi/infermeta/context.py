"""What a shape rule is given, and what it gives."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from minphi.core.dtypes import FLOATS, DType
from minphi.core.meta import Shape, TensorMeta
from minphi.core.op import Op

Output: TypeAlias = tuple[Shape, DType] | None
Outputs: TypeAlias = list[Output]


@dataclass(slots=True)
class InferContext:
    """The first argument of a rule."""

    op: str
    dtype: DType  # the kernel's
    tensors: dict[str, TensorMeta]
    definition: Op

    def gradient_of(self, x: TensorMeta | None) -> Output:
        """A gradient has its input's shape and dtype; a number or an integer has no float dtype."""
        return x and (x.shape, x.dtype if x.dtype in FLOATS and not x.is_number else self.dtype)

    def broadcast(self, names: Iterable[str]) -> Shape:
        shapes = {name: self.tensors[name].shape for name in names}
        result = [1] * max(map(len, shapes.values()))
        for shape in shapes.values():
            for axis, size in enumerate(shape, -len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1 and size != result[axis]:
                    given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
                    raise ValueError(
                        f"{self.op}: cannot broadcast {given}; "
                        f"make the sizes on axis {axis} equal or 1"
                    )
        return tuple(result)

    def axis(self, axis: int, shape: Shape) -> int:
        rank = max(len(shape), 1)
        if not -rank <= axis < rank:
            raise IndexError(
                f"{self.op}: axis={axis} is out of range for shape {shape}; use {-rank}..{rank - 1}"
            )
        return int(axis) % rank

    def misfit(self, remedy: str) -> ValueError:
        given = ", ".join(f"{name} {meta.shape}" for name, meta in self.tensors.items())
        return ValueError(f"{self.op}: the shapes do not fit: {given}; {remedy}")
