"""Which kernel serves a call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from minphi.core.backend import DeviceModel
from minphi.core.conditions import Condition, DeviceInfo, is_symbolic
from minphi.core.errors import KernelNotFoundError
from minphi.core.kernel import Kernel, by_key, live
from minphi.core.keys import GENERIC_LAYOUTS, KernelKey, Layout
from minphi.core.meta import HOST


class Request(NamedTuple):
    """All that a selection depends on."""

    op: str
    kernels: tuple[Kernel, ...]  # oldest first
    key: KernelKey
    has_rank_four: bool
    device: str = ""
    model_of: Callable[[str], DeviceModel] = lambda device: DeviceModel("", 1)
    # With a meta for each tensor. Without them, only a built-in's condition is taken to hold.
    arguments: Mapping[str, object] | None = None
    preferred: str = ""
    tuned: str = ""


@dataclass(frozen=True)
class Selection:
    request: Request
    passed: tuple[Kernel, ...]  # which have handed the call over
    kernel: Kernel | None
    eligible: tuple[Kernel, ...] = ()  # those of its backend that could run, in order
    refused: tuple[Kernel, ...] = ()  # their `when` is false
    reluctant: tuple[Kernel, ...] = ()  # their `default_when` is

    @property
    def op(self) -> str:
        return self.request.op

    @property
    def key(self) -> KernelKey:
        return self.request.key

    @property
    def is_fallback(self) -> bool:
        return self.kernel is not None and self.kernel.key.backend != self.key.backend

    def forced(self, kernel: Kernel) -> "Selection":
        return replace(self, kernel=kernel)

    def following(self) -> "Selection":
        """What would have been selected without this one's kernel."""
        assert self.kernel
        return select(self.request, (*self.passed, self.kernel))

    def no_kernel(self) -> KernelNotFoundError:
        backend, dtype = self.key.backend, self.key.dtype
        note = "not needed on the CPU" if backend == "CPU" else "the CPU has no kernel either"
        remedy = "use minphi.cast to reach a registered dtype"
        if self.passed:
            remedy = f"{self.passed[-1].label} handed the call over, so make it handle the call"
        elif self.refused:
            remedy = f"the `when` of {self.refused[0].label} is false, so widen it"
        elif any(
            k.key.dtype == dtype and k.key.backend in (backend, "CPU") for k in self.request.kernels
        ):
            remedy = "give the NHWC kernel a rank-4 input"
        return self.not_found(note, f"{remedy}, or add a kernel with minphi.register_kernel")

    def not_found(self, fallback_note: str, remedy: str) -> KernelNotFoundError:
        registered: dict[str, dict[str, None]] = {}
        for key in by_key(self.request.kernels):
            registered.setdefault(key.backend, {})[key.dtype] = None
        listing = "; ".join(f"{name}: {', '.join(dtypes)}" for name, dtypes in registered.items())
        tried = [key for keys in _search_order(self.request) for key in keys]
        missed = tried[: tried.index(self.kernel.key)] if self.kernel else tried
        return KernelNotFoundError(
            f"{self.op}: no kernel for {self.key}; {remedy}\n"
            f"  tried: {', '.join(map(str, missed))}\n"
            f"  registered: {listing or 'nothing'}\n"
            f"  fallback: {fallback_note}"
        )


def select(request: Request, passed: tuple[Kernel, ...] = ()) -> Selection:
    """Of the kernels that can run: the preferred one, the tuned one, or the first that wants to."""
    refused: list[Kernel] = []
    alike = [k for k in reversed(request.kernels) if k.key.dtype == request.key.dtype]
    for keys in _search_order(request):
        slots = dict.fromkeys(key.slot for key in keys)
        found = [k for slot in slots for k in alike if k.key.slot == slot and k not in passed]
        refused += [k for k in found if not _holds(request, k, "when", k.conditions[0])]
        if eligible := [k for k in found if k not in refused]:
            rivals = eligible if len(eligible) > 1 else []  # a lone kernel runs, willing or not
            reluctant = [
                k for k in rivals if not _holds(request, k, "default_when", k.conditions[1])
            ]
            eligible.sort(key=reluctant.__contains__)
            # Tuning does not bring back a kernel that is overridden.
            tuned = [k for k in eligible if k.label == request.tuned and k in live(request.kernels)]
            preferred = [k for k in eligible if k.label == request.preferred]
            order = dict.fromkeys([*preferred[:1], *tuned[:1], *eligible])
            return Selection(
                request, passed, next(iter(order)), (*order,), (*refused,), (*reluctant,)
            )
    return Selection(request, passed, None, refused=tuple(refused))


def _search_order(request: Request) -> list[list[KernelKey]]:
    """The exact layout, the generic kernel, another layout's; then the same on the CPU."""
    key = request.key
    concrete = (Layout.NCHW, Layout.NHWC) if request.has_rank_four else (Layout.NCHW,)
    layouts = dict.fromkeys((key.layout, *GENERIC_LAYOUTS, *concrete))
    backends = dict.fromkeys((key.backend, "CPU"))
    return [[KernelKey(backend, layout, key.dtype) for layout in layouts] for backend in backends]


def _holds(request: Request, kernel: Kernel, role: str, condition: Condition | None) -> bool:
    if condition is None:
        return True
    # A built-in's results are all alike, so a trace need not be tied to the sizes that choose one.
    if request.arguments is None or (kernel.holds_key and is_symbolic(request.arguments)):
        return kernel.holds_key
    device = request.device if kernel.key.backend == request.key.backend else HOST
    try:
        return condition.holds(request.arguments, DeviceInfo(device, request.model_of))
    except Exception as error:
        raise ValueError(
            f"{request.op}: the `{role}` of the kernel {kernel.label} at {kernel.source} raised "
            f"{type(error).__name__}: {error}; make it give True or False for every call"
        ) from error
