"""The key under which a kernel is registered."""

from dataclasses import dataclass
from enum import StrEnum

from minphi.core.dtypes import as_dtype, name_of
from minphi.core.errors import suggest


class Layout(StrEnum):
    """A tensor's memory order, or the order that a kernel wants to be handed."""

    NCHW = "NCHW"  # C-contiguous, of any rank
    NHWC = "NHWC"  # rank 4, channels last
    STRIDED = "STRIDED"  # a tensor in any other order; a kernel that takes tensors as they are
    ALL_LAYOUT = "ALL_LAYOUT"  # a kernel that serves any call, and is handed C-contiguous tensors


GENERIC_LAYOUTS = (Layout.ALL_LAYOUT, Layout.STRIDED)


def as_layout(value: object, where: str) -> Layout:
    name = name_of(value).upper()
    if name not in Layout.__members__:
        raise ValueError(f"{where}: unknown layout {value!r}; {suggest(name, Layout.__members__)}")
    return Layout[name]


def as_backend_name(value: object) -> str:
    name = name_of(value).upper()
    return "GPU" if name == "CUDA" else name


@dataclass(frozen=True, init=False)
class KernelKey:
    """(backend, layout, dtype). Each is given as an enum or as a string in any letter case."""

    backend: str
    layout: Layout
    dtype: str

    def __init__(self, backend: object, layout: object, dtype: object) -> None:
        object.__setattr__(self, "backend", as_backend_name(backend))
        object.__setattr__(self, "layout", as_layout(layout, "KernelKey"))
        object.__setattr__(self, "dtype", as_dtype(dtype, "KernelKey").name)

    @property
    def slot(self) -> tuple[str, str, str]:
        """ALL_LAYOUT and STRIDED are two forms of one generic kernel, so they share a slot."""
        return self.backend, "" if self.layout in GENERIC_LAYOUTS else self.layout, self.dtype

    def __str__(self) -> str:
        return f"({self.backend}, {self.layout}, {self.dtype})"
