"""Which kernel serves a key."""

from collections.abc import Mapping
from dataclasses import dataclass

from minphi.core.errors import KernelNotFoundError
from minphi.core.kernel import Kernel
from minphi.core.keys import GENERIC_LAYOUTS, KernelKey, Layout


@dataclass(frozen=True)
class Selection:
    op: str
    key: KernelKey  # the call's
    registered: tuple[KernelKey, ...]
    missed: tuple[KernelKey, ...]  # keys tried in vain, in order
    kernel: Kernel | None

    @property
    def is_fallback(self) -> bool:
        return self.kernel is not None and self.kernel.key.backend != self.key.backend

    def no_kernel(self) -> KernelNotFoundError:
        backend, dtype = self.key.backend, self.key.dtype
        note = "not needed on the CPU" if backend == "CPU" else "the CPU has no kernel either"
        remedy = "use minphi.cast to reach a registered dtype"
        if any(k.dtype == dtype and k.backend in (backend, "CPU") for k in self.registered):
            remedy = "give the NHWC kernel a rank-4 input"
        return self.not_found(note, f"{remedy}, or add a kernel with minphi.register_kernel")

    def not_found(self, fallback_note: str, remedy: str) -> KernelNotFoundError:
        registered: dict[str, dict[str, None]] = {}
        for key in self.registered:
            registered.setdefault(key.backend, {})[key.dtype] = None
        listing = "; ".join(f"{name}: {', '.join(dtypes)}" for name, dtypes in registered.items())
        return KernelNotFoundError(
            f"{self.op}: no kernel for {self.key}; {remedy}\n"
            f"  tried: {', '.join(map(str, self.missed))}\n"
            f"  registered: {listing or 'nothing'}\n"
            f"  fallback: {fallback_note}"
        )


def select(
    op: str, kernels: Mapping[KernelKey, Kernel], key: KernelKey, has_rank_four: bool
) -> Selection:
    """The exact layout, the generic kernel, another layout's; then the same on the CPU."""
    concrete = (Layout.NCHW, Layout.NHWC) if has_rank_four else (Layout.NCHW,)
    layouts = dict.fromkeys((key.layout, *GENERIC_LAYOUTS, *concrete))
    missed: list[KernelKey] = []
    for backend in dict.fromkeys((key.backend, "CPU")):
        for layout in layouts:
            candidate = KernelKey(backend, layout, key.dtype)
            if candidate in kernels:
                return Selection(op, key, tuple(kernels), tuple(missed), kernels[candidate])
            missed.append(candidate)
    return Selection(op, key, tuple(kernels), tuple(missed), None)
