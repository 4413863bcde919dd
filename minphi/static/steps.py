"""A program's records: values, and the steps that read and write them."""

from dataclasses import dataclass, field
from enum import Enum, auto

from minphi.core.backend import Buffer
from minphi.core.devices import backend_name
from minphi.core.kernel import KernelRecord
from minphi.core.meta import HOST, TensorMeta
from minphi.core.regions import AddressSpace, Region, region_at
from minphi.dispatch.prepare import Plan


class Role(Enum):
    ARGUMENT = auto()
    CONSTANT = auto()  # an array that the function captured, or a number that it wrote
    COMPUTED = auto()


@dataclass(frozen=True, eq=False)
class Value:
    """A place for a tensor or a number. An in-place step writes one that already exists."""

    meta: TensorMeta
    role: Role = Role.COMPUTED
    data: Buffer = None  # a constant's buffer or number
    space: AddressSpace = field(default_factory=AddressSpace)  # while it has no memory

    @property
    def region(self) -> Region:
        if self.role is Role.CONSTANT:
            return region_at(self.meta, self.data)
        return Region(self.space, 0, self.meta.size)


@dataclass(frozen=True, eq=False)
class Step:
    """One kernel, with its operands just as it takes them; or, with no plan, one conversion."""

    inputs: tuple[Value | None, ...]  # None where absent, or where only the meta matters
    outputs: tuple[Value | None, ...]
    plan: Plan | None = None
    members: tuple["Step", ...] = ()  # of a fused step: those that it stands for
    position: int | None = None  # in the function's own order
    group: int = 0  # the steps of a group are one kernel. Groups run in the order of their numbers

    @property
    def reads(self) -> list[Value]:
        return [value for value in self.inputs if value]

    @property
    def writes(self) -> list[Value]:
        return [value for value in self.outputs if value]

    @property
    def operands(self) -> list[Value]:
        return self.reads + self.writes

    @property
    def op(self) -> str:
        """The op's name, or "transfer", "cast", "copy", "fill" or "read"."""
        if self.plan:
            return self.plan.op.name
        source, target = self.reads[0].meta, self.writes[0].meta
        if source.is_number or target.is_number:
            return "read" if target.is_number else "fill"
        if source.device != target.device:
            return "transfer"
        return "cast" if source.dtype != target.dtype else "copy"

    @property
    def kernel(self) -> KernelRecord | None:
        return self.plan.kernel.record if self.plan else None

    @property
    def fallback(self) -> bool:
        return self.plan is not None and self.plan.selection.is_fallback

    @property
    def device(self) -> str:
        """Where it runs. For a transfer, the end that is not the host."""
        if self.plan:
            return self.plan.kernel_device
        devices = (value.meta.device for value in self.writes + self.reads)
        return next((device for device in devices if device and device != HOST), HOST)

    @property
    def is_planned(self) -> bool:
        return self.plan is None or self.plan.kernel.is_planned

    @property
    def outside_graph(self) -> str | None:
        """Why a CUDA graph cannot hold it."""
        if self.fallback:
            return "falls back to the CPU"
        if self.op in ("transfer", "read") and not self.plan:
            return "passes through the host"
        if backend_name(self.device) != "GPU":
            return f"runs on {self.device}"
        if self.plan and not (self.is_planned or self.plan.kernel.capturable):
            return "not registered as capturable"
        return None
