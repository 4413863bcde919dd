"""The host's time for a call on tiny arrays: plain, with something new, and under autograd."""

import tempfile
import timeit
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count, islice, repeat, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minphi import api
from minphi.bench.expressions import PeerArray, PeerArrays, lerp
from minphi.bench.peers import Minphi, Torch, formula_multiply
from minphi.bench.schema import CallRow
from minphi.bench.timing import Timing, medians
from minphi.bench.workloads import HostArray, WrongResultError
from minphi.core.devices import get_backend
from minphi.core.meta import HOST
from minphi.extension.kernels import register_kernel
from minphi.extension.specs import load_ops

Upload = Callable[[HostArray], PeerArray]
Feed = Callable[[Upload], Iterator[PeerArrays]]
_CHAIN = 20
_ONE = np.ones(1, np.float32)
# Every column draws on these, since another kind of array may leave a plan for the same call.
_NEW_LENGTHS, _NEW_NUMBERS = count(16), count(0.5, 2**-10)
# One for the process: only a spec from the same path may define its op again.
_spec_directory = lru_cache(maxsize=1)(lambda: tempfile.TemporaryDirectory())
_AXPY = """
- op : NAME
  args : (Tensor x, Tensor y, float alpha)
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta, param : [x, y]}
"""


class Column(NamedTuple):
    name: str
    function: Callable[..., PeerArray]
    arguments: Iterator[PeerArrays]  # of one call after another, without end
    baseline: str = ""  # the column that it is compared with


class CallWorkload(NamedTuple):
    id: str
    columns: Callable[[str, Torch | None], Iterator[Column]]
    reference: Callable[..., PeerArray] = partial(lerp, np)
    calls: int = 200  # in a batch: too few to fill the GPU's queue, which would stop the host
    ops: int = 1  # in a call


def measure_call(w: CallWorkload, device: str, torch: Torch | None, rounds: int) -> CallRow:
    def sample(column: Column) -> Timing:
        warm_up, batch = (list(islice(column.arguments, n)) for n in (w.calls // 10 or 1, w.calls))
        get_backend(device).synchronize()
        deque(starmap(column.function, warm_up), 1)
        total = timeit.timeit(lambda: deque(starmap(column.function, batch), 1), number=1)
        return Timing(seconds := total / w.calls / w.ops, seconds)

    columns = list(w.columns(device, torch))
    for column in columns:
        for arguments in islice(column.arguments, 4):  # which also compiles the kernels
            got, want = _download(column.function(*arguments)), w.reference(*_download(arguments))
            if np.shape(got) != np.shape(want) or not np.allclose(got, want, 1e-5, 0):
                raise WrongResultError(f"{column.name} gave a wrong result on {w.id}")
    _, us = medians({column.name: partial(sample, column) for column in columns}, 3 * rounds)
    ratios = {c.name: us[c.name] / us[c.baseline] for c in columns if c.baseline in us}
    return {"id": w.id, "host_us": us, "ratios": ratios}


def _download(value: PeerArray) -> PeerArray:
    if isinstance(value, tuple):
        return tuple(map(_download, value))
    return np.asarray(value.tolist() if hasattr(value, "tolist") else value)


def _array_kinds(device: str, torch: Torch | None) -> Iterator[tuple[str, Upload]]:
    yield "Tensor", Minphi(device).upload
    if device == HOST:
        yield "NumPy", np.array
    else:
        with suppress(ImportError):
            import cupy

            yield "CuPy", lambda array: cupy.from_dlpack(Minphi(device).upload(array))
    if torch:
        yield "torch", torch.upload


def _lerps(arguments: Feed, device: str, torch: Torch | None) -> Iterator[Column]:
    for kind, upload in _array_kinds(device, torch):
        yield Column(kind, api.lerp, arguments(upload), "torch.lerp")
    if torch:
        yield Column("torch.lerp", torch.xp.lerp, arguments(torch.upload))


def _same_arrays(upload: Upload, weight: bool = False) -> Iterator[PeerArrays]:
    return repeat((upload(_ONE), upload(3 * _ONE), upload(_ONE / 2) if weight else 0.5))


def _new_shapes(upload: Upload, row: bool = False) -> Iterator[PeerArrays]:
    """The size is new too. The last axis stays, and with it the kernel's variant."""
    for length in _NEW_LENGTHS:
        x = np.arange(4 * length, dtype=np.float32).reshape(length, 4)
        yield upload(x), upload((x[0] if row else x) + 2), 0.5


def _new_numbers(device: str, torch: Torch | None, axpy: bool = False) -> Iterator[Column]:
    function = _load_axpy(device) if axpy else api.lerp
    for kind, upload in _array_kinds(device, torch):
        x, y, constant = upload(_ONE), upload(3 * _ONE), f"{kind}, constant"
        yield Column(kind, function, zip(repeat(x), repeat(y), _NEW_NUMBERS), constant)
        yield Column(constant, function, zip(repeat(x), repeat(y), repeat(0.5)))


def _conditional(device: str, torch: Torch | None) -> Iterator[Column]:
    """One kernel, registered plainly for one op and with a `when` for another."""
    plain = _load_axpy(device)
    conditional = _load_axpy(device, "bench_axpy_when", lambda x, y: x.shape == y.shape)
    for kind, upload in _array_kinds(device, torch):
        arguments = repeat((upload(_ONE), upload(3 * _ONE), 0.5))
        yield Column(kind, conditional, arguments, f"{kind}, plain")
        yield Column(f"{kind}, plain", plain, arguments)


def _load_axpy(
    device: str, name: str = "bench_axpy", when: Callable[..., bool] | None = None
) -> Callable[..., PeerArray]:
    (path := Path(_spec_directory().name, f"{name}.yaml")).write_text(_AXPY.replace("NAME", name))
    axpy: Callable[..., PeerArray] = getattr(load_ops(path), name)
    register = register_kernel(name, device.partition(":")[0], dtypes="float32", when=when)
    if device == HOST:
        register(lambda ctx, x, y, alpha, out: np.add(alpha * x, y, out=out))
        return axpy
    from numba import cuda

    def kernel(x: PeerArray, y: PeerArray, alpha: float, out: PeerArray) -> None:
        i = cuda.grid(1)
        if i < out.size:
            out[i] = alpha * x[i] + y[i]

    jitted = cuda.jit(kernel)  # Numba warns of a launch with fewer than 128 blocks
    register(lambda ctx, x, y, alpha, out: jitted[128, 32, ctx.stream](x, y, alpha, out))
    return axpy


def _recorded(device: str, peer: Torch | None, backward: bool = False) -> Iterator[Column]:
    if not peer:
        return
    import torch

    class BareMultiply(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, x: PeerArray, y: PeerArray) -> PeerArray:
            ctx.save_for_backward(x, y)
            return torch.mul(x, y)

        @staticmethod
        def backward(ctx: Any, out_grad: PeerArray) -> PeerArrays:
            x, y = ctx.saved_tensors
            return out_grad * y, out_grad * x

    def chain(multiply: Callable[..., PeerArray], x: PeerArray, y: PeerArray) -> PeerArray:
        out = x
        for _ in range(_CHAIN):
            out = multiply(out, y)
        return torch.autograd.grad(out, (x, y), ones)

    x, y, ones = (peer.upload(np.linspace(a, 1, 64, dtype=np.float32)) for a in (2, 0.9, 1))
    arguments = repeat((x.requires_grad_(), y.requires_grad_()))
    ours = {"built-in": api.multiply, "formula": formula_multiply()[0]}
    for name, multiply in {**ours, "Function": BareMultiply.apply, "torch.mul": torch.mul}.items():
        if not multiply(x, y).requires_grad:
            raise WrongResultError(f"autograd did not record the {name} multiply")
        function = partial(chain, multiply) if backward else multiply
        yield Column(name, function, arguments, "Function" if name in ours else "")


def _gradients(x: HostArray, y: HostArray) -> PeerArrays:
    return y**_CHAIN, _CHAIN * x * y ** (_CHAIN - 1)


CALLS = (
    CallWorkload("call-lerp", partial(_lerps, _same_arrays)),
    CallWorkload("call-lerp-tensor-weight", partial(_lerps, partial(_same_arrays, weight=True))),
    # Short batches, so that the shapes stay small.
    CallWorkload("call-new-shape", partial(_lerps, _new_shapes), calls=4),
    CallWorkload("call-new-broadcast", partial(_lerps, partial(_new_shapes, row=True)), calls=4),
    CallWorkload("call-new-number", _new_numbers),
    CallWorkload("call-new-attribute", partial(_new_numbers, axpy=True), lambda x, y, a: a * x + y),
    CallWorkload("call-conditional", _conditional, lambda x, y, a: a * x + y),
    CallWorkload("call-autograd", _recorded, np.multiply),
    CallWorkload("call-autograd-chain", partial(_recorded, backward=True), _gradients, 5, _CHAIN),
)
