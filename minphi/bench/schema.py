"""A report, as it is stored in JSON. A key that is added to format 1 must be optional."""

from typing import NotRequired, TypedDict

REPORT_FORMAT = 1


class KernelRow(TypedDict):
    id: str
    op: str
    bytes: int
    device_us: dict[str, float]
    host_us: dict[str, float]
    speedup: dict[str, float]
    failed: dict[str, str]
    call: NotRequired[str]  # in the sweep
    bandwidth_share: NotRequired[float]  # outside the sweep
    stress: NotRequired[dict[str, float]]
    targets: NotRequired[dict[str, float | None]]  # on the GPU
    launches: NotRequired[int]  # this and the next, on the GPU and outside autograd
    extra_bytes: NotRequired[int]


class ProgramRow(TypedDict):
    id: str
    wall_us: dict[str, float]
    peak_buffers: NotRequired[float]


class CallRow(TypedDict):
    id: str
    host_us: dict[str, float]
    ratios: NotRequired[dict[str, float]]  # our time over the baseline's


class CompileRow(TypedDict):
    id: str
    seconds: dict[str, float]
    failed: dict[str, str]


class JobRow(TypedDict):
    id: str
    wall_us: dict[str, float]
    first_seconds: NotRequired[dict[str, float]]  # to build or compile it, and call it once


class BenchReport(TypedDict):
    format: int
    device: str
    hardware: str
    threads: int | None
    method: str
    versions: dict[str, str]
    skipped: dict[str, str]
    bandwidth_bytes_per_second: float
    rows: list[KernelRow]
    programs: list[ProgramRow]
    calls: list[CallRow]
    sweep: list[KernelRow]
    startup: dict[str, float]
    seed: NotRequired[int]  # of the sweep
    compiles: NotRequired[list[CompileRow]]
    jobs: NotRequired[list[JobRow]]
