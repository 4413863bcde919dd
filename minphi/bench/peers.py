"""Each library's way to run a workload. A forward op and its gradient are never fused."""

import importlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import metadata
from operator import itemgetter
from types import ModuleType
from typing import cast

import numpy as np

from minphi import api
from minphi.bench.expressions import (
    ArrayFunction,
    PeerArray,
    PeerArrays,
    parameters,
    through_autograd,
)
from minphi.bench.formulas import FORMULAS, define
from minphi.bench.workloads import HostArray, Workload, scatter, strided_view
from minphi.core.backend import Memory
from minphi.core.devices import get_backend
from minphi.core.dtypes import FLOAT32
from minphi.core.factory import KernelFactory
from minphi.core.meta import HOST, Shape, TensorMeta
from minphi.core.settings import thread_count
from minphi.eager.tensor import Tensor, to_tensor
from minphi.extension.formulas import elementwise
from minphi.static.replay import buffer_in
from minphi.testing.reference import sum_to


class Peer:
    """Its defaults suit NumPy."""

    name: str
    xp: ModuleType  # its module of array functions
    version = ""
    stream = 0  # the CUDA stream that its work goes to

    def __init__(self, device: str) -> None:
        self.device = device

    def upload(self, array: HostArray) -> PeerArray:
        return array

    def download(self, array: PeerArray) -> HostArray:
        return np.asarray(array)

    def wait(self, outputs: PeerArrays) -> None:
        """Blocks until work that the library runs in the background is done."""

    def use_stream(self, handle: int) -> AbstractContextManager[object]:
        raise RuntimeError("it cannot be captured in a CUDA graph; time it with --queued")

    def compiled(self, function: ArrayFunction) -> ArrayFunction:
        return function

    def upload_as(self, workload: Workload, array: HostArray) -> PeerArray:
        if workload.view == "dense":
            return self.upload(array)
        flat, strides, offset = workload.placed(array)
        return self.view(self.upload(flat), array.shape, strides, offset)

    def view(self, flat: PeerArray, shape: Shape, strides: Shape, offset: int) -> PeerArray:
        return strided_view(flat, shape, strides, offset)

    def sum_to(self, array: PeerArray, shape: Shape) -> PeerArray:
        return sum_to(array, shape)

    def function(self, w: Workload) -> ArrayFunction | None:
        """From the inputs to the outputs, or None if this peer sits the row out."""
        if w.is_selection:  # each library has its own way, if any
            return None

        def call(op: str) -> tuple[ArrayFunction, list[int]]:
            def evaluate(*inputs: PeerArray) -> PeerArrays:
                return w.evaluate(op, self.xp, dict(zip(used, inputs, strict=True)), self.sum_to)

            used = [name for name in w.input_shapes if name in parameters(op)]
            return self.compiled(evaluate), list(map(list(w.input_shapes).index, used))

        calls = list(map(call, w.steps))
        return lambda *inputs: [out for f, used in calls for out in f(*[inputs[i] for i in used])]


class Minphi(Peer):
    name = "minphi"

    def upload(self, array: HostArray) -> Tensor:
        return to_tensor(array, self.device)

    def use_stream(self, handle: int) -> AbstractContextManager[object]:
        return get_backend(self.device).use_stream(handle)  # type: ignore[attr-defined, no-any-return]

    def view(self, flat: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
        meta = TensorMeta(shape, strides, flat.dtype, self.device)
        start = get_backend(self.device).address(flat._buffer) + offset * flat.dtype.itemsize
        return Tensor(meta, buffer_in(Memory(start, flat), meta))

    def function(self, w: Workload) -> ArrayFunction | None:
        if w.op == "kthvalue":
            return lambda x: api.kthvalue(x, w.k, w.axis)
        if w.op == "topk":
            return lambda x: api.topk(x, w.k, sorted=w.sorted)
        if w.op == "quantile":
            return lambda x: (api.quantile(x, w.q, w.axis),)
        if w.op == "nanmedian":
            return lambda x: (api.nanmedian(x, w.axis),)
        if w.op == "kthvalue_grad":
            return lambda x, indices, g: (api.kthvalue_grad(x, indices, g, w.k, w.axis),)
        if w.is_formula:
            return define(w.op, FORMULAS[w.op])
        # Only the shape of `out` matters to our gradients. The weight may be the number, put last.
        places = {"weight": -1} | {name: i for i, name in enumerate(w.input_shapes)}
        places["out"] = places.get("out_grad", 0)
        calls = []
        for op in w.steps:
            function = partial(getattr(api, op), order=w.order) if w.order else getattr(api, op)
            calls.append((function, itemgetter(*[places[n] for n in KernelFactory.op(op).inputs])))

        def run(*inputs: Tensor) -> PeerArrays:
            results: tuple[Tensor, ...] = ()
            for function, pick in calls:
                result = function(*pick((*inputs, w.weight)))
                results += result if isinstance(result, tuple) else (result,)
            return results

        return run


def formula_multiply() -> tuple[Callable[..., PeerArray], Callable[..., PeerArray]]:
    """A user's own multiply and its gradient, which should cost what the built-in ones do."""

    @elementwise
    def bench_multiply(x: float, y: float) -> float:
        return x * y

    gradient = bench_multiply.gradient(lambda x, y, out_grad: (out_grad * y, out_grad * x))
    return bench_multiply, gradient


class UserFormula(Minphi):
    name = "formula"

    def function(self, w: Workload) -> ArrayFunction | None:
        if not w.op.startswith("multiply"):
            return None
        multiply, gradient = formula_multiply()
        return gradient if w.op == "multiply_grad" else lambda x, y: (multiply(x, y),)


class Torch(Peer):
    """A built-in op's gradient is the ops that autograd would run, without its host time."""

    name = "torch"

    def __init__(self, device: str) -> None:
        import torch

        if device != HOST and not torch.cuda.is_available():
            raise ImportError("this build of torch cannot use the GPU")
        super().__init__(device)
        self._device = device.replace("gpu", "cuda")
        torch.set_num_threads(thread_count())
        self.xp, self.version = torch, torch.__version__

    def upload(self, array: HostArray) -> PeerArray:
        return self.xp.from_dlpack(to_tensor(array)).to(self._device, copy=True)

    def view(self, flat: PeerArray, shape: Shape, strides: Shape, offset: int) -> PeerArray:
        return flat.as_strided(shape, strides, offset)

    def download(self, array: PeerArray) -> HostArray:
        return to_tensor(array.detach().cpu()).numpy()

    def use_stream(self, handle: int) -> AbstractContextManager[object]:
        stream = self.xp.cuda.ExternalStream(handle, self._device)
        return cast(AbstractContextManager[object], self.xp.cuda.stream(stream))

    def sum_to(self, array: PeerArray, shape: Shape) -> PeerArray:
        return array.sum_to_size(shape)

    def forward(self, w: Workload) -> ArrayFunction:
        """Of a row that autograd differentiates."""
        return self.compiled(w.expression(self.xp))

    def function(self, w: Workload) -> ArrayFunction | None:
        def gradient(x: PeerArray, indices: PeerArray, g: PeerArray) -> PeerArrays:
            return (torch.zeros_like(x).scatter_(axis, indices.unsqueeze(axis), g.unsqueeze(axis)),)

        torch, axis = self.xp, w.axis
        if w.op == "kthvalue":
            return lambda x: torch.kthvalue(x, w.k, axis)
        if w.op == "topk":
            return lambda x: torch.topk(x, w.k, sorted=w.sorted)
        if w.op == "quantile":
            return lambda x: (torch.quantile(x, w.q, axis),)
        if w.op == "nanmedian":
            return lambda x: torch.nanmedian(x, axis)
        if w.uses_autograd:
            return through_autograd(torch, self.forward(w))
        return gradient if w.op == "kthvalue_grad" else super().function(w)


class MinphiOnTorch(Torch):
    """A user's formula on torch's tensors, so that autograd runs its derived gradient."""

    name = "minphi"

    def forward(self, w: Workload) -> ArrayFunction:
        return define(w.steps[0], FORMULAS[w.steps[0]], w.axis)


class TorchCompile(Torch):
    name = "torch.compile"

    def compiled(self, function: ArrayFunction) -> ArrayFunction:
        self.xp.compiler.reset()  # or it would reach its recompile limit, and run eagerly
        return cast(ArrayFunction, self.xp.compile(function, dynamic=False, fullgraph=True))

    def function(self, w: Workload) -> ArrayFunction | None:
        return None if w.is_selection else super().function(w)


class TorchTopk(Torch):
    name = "torch.topk"

    def function(self, w: Workload) -> ArrayFunction | None:
        def select(x: PeerArray) -> PeerArrays:
            # Unsorted, then the largest of those, is far quicker than sorting a large k.
            values, indices = self.xp.topk(x, w.k, w.axis, largest=False, sorted=False)
            value, place = values.max(w.axis, keepdim=True)
            return value.squeeze(w.axis), indices.gather(w.axis, place).squeeze(w.axis)

        return select if w.op == "kthvalue" else None


class TorchContiguous(Torch):
    """torch keeps its inputs' order. This gives the result the layout that ours has."""

    name = "torch.contiguous"

    def function(self, w: Workload) -> ArrayFunction | None:
        is_reordered = w.op == "add" and w.view == "transposed" and not w.order
        return (lambda x, y: ((x + y).contiguous(),)) if is_reordered else None


class Liger(Torch):
    """Its backward writes over its inputs, so only a set's first call has the row's values."""

    name = "liger"

    def __init__(self, device: str) -> None:
        if device == HOST:
            raise ImportError("Liger runs on the GPU only")
        super().__init__(device)
        ops = importlib.import_module("liger_kernel.transformers.functional")
        self._forwards: dict[str, ArrayFunction] = {
            "swiglu": lambda x, y: (ops.liger_swiglu(x, y),),
            "rms_norm": lambda x, y: (ops.liger_rms_norm(x, y, 1e-6),),
            "layer_norm": lambda x, y, z: (ops.liger_layer_norm(x, y, z, 1e-5),),
            "softmax": lambda x: (ops.liger_softmax(x),),
            "cross_entropy": lambda x, label: (
                ops.liger_cross_entropy(x, label[:, 0], reduction="none")[:, None],
            ),
        }
        self.version = metadata.version("liger_kernel")

    def forward(self, w: Workload) -> ArrayFunction:
        return self._forwards[w.steps[0]]

    def function(self, w: Workload) -> ArrayFunction | None:
        return super().function(w) if w.steps[0] in self._forwards else None


class Jax(Peer):
    name = "jax"

    def __init__(self, device: str) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        super().__init__(device)
        self.jax, self.xp, self.version = jax, jax.numpy, jax.__version__
        kind, _, index = device.partition(":")
        self._device = jax.devices(kind)[int(index or 0)]
        if device != HOST:
            from jax.experimental.buffer_callback import buffer_callback

            probe = self.upload(np.zeros(1, np.float32))
            result = jax.ShapeDtypeStruct(probe.shape, probe.dtype)
            note = buffer_callback(lambda ctx, *_: setattr(self, "stream", ctx.stream), result)
            self.wait(jax.jit(note)(probe))

    def upload(self, array: HostArray) -> PeerArray:
        return self.jax.device_put(array, self._device)

    def wait(self, outputs: PeerArrays) -> None:
        self.jax.block_until_ready(outputs)

    def compiled(self, function: ArrayFunction) -> ArrayFunction:
        return cast(ArrayFunction, self.jax.jit(function))

    def function(self, w: Workload) -> ArrayFunction | None:
        def select(x: PeerArray) -> PeerArrays:
            values, indices = self.jax.lax.top_k(-self.xp.moveaxis(x, w.axis, -1), w.k)
            return -values[..., -1], indices[..., -1]

        if w.view != "dense":  # it has no strided views
            return None
        return self.compiled(select) if w.op == "kthvalue" else super().function(w)


class NumPy(Peer):
    name, xp, version = "numpy", np, np.__version__

    def __init__(self, device: str) -> None:
        if device != HOST:
            raise ImportError("it runs on the CPU only")
        super().__init__(device)

    def sum_to(self, array: PeerArray, shape: Shape) -> PeerArray:
        return sum_to(array, shape, FLOAT32).astype(array.dtype, copy=False)

    def function(self, w: Workload) -> ArrayFunction | None:
        def select(x: HostArray) -> PeerArrays:
            index = np.argpartition(x, w.k - 1, w.axis).take([w.k - 1], w.axis)
            return np.take_along_axis(x, index, w.axis).squeeze(w.axis), index.squeeze(w.axis)

        if w.op == "kthvalue_grad":
            return lambda x, indices, g: (scatter(x, indices, g, w.axis),)
        return select if w.op == "kthvalue" else super().function(w)


class Bottleneck(NumPy):
    name = "bottleneck"

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.xp, self.version = importlib.import_module(self.name), metadata.version(self.name)

    def function(self, w: Workload) -> ArrayFunction | None:
        return (lambda x: (self.xp.nanmedian(x, axis=w.axis),)) if w.op == "nanmedian" else None


class Numbagg(Bottleneck):
    name = "numbagg"


def first_line(error: Exception) -> str:
    """Why a peer is left out."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


_PEERS = (
    Torch,
    TorchCompile,
    TorchTopk,
    TorchContiguous,
    Liger,
    Jax,
    NumPy,
    Bottleneck,
    Numbagg,
    UserFormula,
)
PEERS: dict[str, Callable[[str], Peer]] = {peer.name: peer for peer in _PEERS}
