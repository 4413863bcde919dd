"""Each library's way to run a workload. A forward op and its gradient are always separate calls."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

import numpy as np

from minphi import api
from minphi.bench.expressions import parameters
from minphi.bench.workloads import HostArray, Workload, scatter
from minphi.core.backend import Memory
from minphi.core.devices import get_backend
from minphi.core.factory import KernelFactory
from minphi.core.meta import HOST, Shape, TensorMeta
from minphi.eager.tensor import Tensor, to_tensor
from minphi.extension.formulas import elementwise
from minphi.kernels.cpu.threads import thread_count
from minphi.static.replay import buffer_in
from minphi.testing.reference import sum_to

Step = Callable[..., Sequence[Any]]


class Peer(ABC):
    name: str
    xp: Any  # its module of array functions
    version = ""
    stream = 0  # the CUDA stream that its work goes to

    def __init__(self, device: str) -> None:
        self.device = device

    @abstractmethod
    def upload(self, array: HostArray) -> Any: ...

    @abstractmethod
    def selection(self, workload: Workload) -> Step | None: ...

    def download(self, array: Any) -> HostArray:
        return np.asarray(array)

    def wait(self, outputs: Any) -> None:  # noqa: B027
        """Blocks until work that the library runs in the background is done."""

    def use_stream(self, handle: int) -> AbstractContextManager[Any]:
        raise RuntimeError("it cannot be captured in a CUDA graph")

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def upload_as(self, workload: Workload, array: HostArray) -> Any:
        if workload.view == "dense":
            return self.upload(array)
        flat, strides, offset = workload.placed(array)
        return self.view(self.upload(flat), array.shape, strides, offset)

    def view(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        raise NotImplementedError("it has no strided views")

    def sum_to(self, array: Any, shape: Shape) -> Any:
        return sum_to(array, shape)

    def step(self, w: Workload) -> Step | None:
        """A function from the inputs to the outputs, or None if this peer sits the row out."""
        if w.op.startswith("kthvalue"):
            return self.selection(w)
        names = list(w.input_shapes)

        def function(op: str) -> Step:
            def evaluate(*inputs: Any) -> Sequence[Any]:
                return w.evaluate(op, self.xp, dict(zip(used, inputs, strict=True)), self.sum_to)

            used = [name for name in names if name in parameters(op)]
            return self.compiled(evaluate)

        calls = [
            (function(op), [i for i, n in enumerate(names) if n in parameters(op)])
            for op in w.steps
        ]
        return lambda *inputs: [out for f, used in calls for out in f(*[inputs[i] for i in used])]


class Minphi(Peer):
    name = "minphi"

    def upload(self, array: HostArray) -> Any:
        return to_tensor(array, self.device)

    def use_stream(self, handle: int) -> Any:
        backend: Any = get_backend(self.device)
        return backend.use_stream(handle)

    def selection(self, w: Workload) -> Step:
        if w.op == "kthvalue":
            return lambda x: api.kthvalue(x, w.k, w.axis)
        return lambda x, indices, g: (api.kthvalue_grad(x, indices, g, w.k, w.axis),)

    def view(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        meta, start = (
            TensorMeta(shape, strides, flat.dtype, self.device),
            offset * flat.dtype.itemsize,
        )
        memory = Memory(get_backend(self.device).address(flat._buffer) + start, flat)
        return Tensor(meta, buffer_in(memory, meta))

    def step(self, w: Workload) -> Step | None:
        if w.op.startswith("kthvalue"):
            return self.selection(w)
        names = list(w.input_shapes)
        # Only the shape of `out` matters to our gradients. The weight may be the number, put last.
        places = {"weight": -1} | {name: i for i, name in enumerate(names)}
        places["out"] = places.get("out_grad", 0)
        calls = [
            (getattr(api, op), itemgetter(*[places[name] for name in KernelFactory.op(op).inputs]))
            for op in w.steps
        ]

        def step(*inputs: Any) -> Sequence[Any]:
            results: tuple[Any, ...] = ()
            for function, pick in calls:
                result = function(*pick((*inputs, w.weight)))
                results += result if type(result) is tuple else (result,)
            return results

        return step


class Formula(Minphi):
    """A user's own copy of multiply, which should cost what the built-in one does."""

    name = "formula"

    def step(self, w: Workload) -> Step | None:
        if not w.op.startswith("multiply"):
            return None

        @elementwise
        def bench_multiply(x: float, y: float) -> float:
            return x * y

        gradient = bench_multiply.gradient(lambda x, y, out_grad: (out_grad * y, out_grad * x))
        return gradient if w.op == "multiply_grad" else lambda x, y: (bench_multiply(x, y),)


class Torch(Peer):
    """Gradients are the ops that autograd would run, without autograd's own host time."""

    name = "torch"

    def __init__(self, device: str) -> None:
        import torch

        if device != HOST and not torch.cuda.is_available():
            raise ImportError("this build of torch cannot use the GPU")
        super().__init__(device)
        self._device = device.replace("gpu", "cuda")
        torch.set_num_threads(thread_count())
        self.xp, self.version = torch, torch.__version__

    def upload(self, array: HostArray) -> Any:
        return self.xp.from_dlpack(to_tensor(array)).to(self._device, copy=True)

    def view(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        return flat.as_strided(shape, strides, offset)

    def download(self, array: Any) -> HostArray:
        return to_tensor(array.detach().cpu()).numpy()

    def use_stream(self, handle: int) -> Any:
        return self.xp.cuda.stream(self.xp.cuda.ExternalStream(handle, self._device))

    def sum_to(self, array: Any, shape: Shape) -> Any:
        return array.sum_to_size(shape)

    def selection(self, w: Workload) -> Step | None:
        torch, axis = self.xp, w.axis
        if w.op == "kthvalue":
            return lambda x: torch.kthvalue(x, w.k, axis)
        return lambda x, indices, g: (
            torch.zeros_like(x).scatter_(axis, indices.unsqueeze(axis), g.unsqueeze(axis)),
        )


class TorchCompile(Torch):
    name = "torch.compile"

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.xp.compiler.reset()  # or it would reach its recompile limit, and run eagerly
        return self.xp.compile(function, dynamic=False, fullgraph=True)  # type: ignore[no-any-return]

    def selection(self, w: Workload) -> None:
        return None


class TorchTopk(Torch):
    name = "torch.topk"

    def step(self, w: Workload) -> Step | None:
        def step(x: Any) -> Sequence[Any]:
            # Unsorted, then the largest of those, is far quicker than sorting a large k.
            values, indices = self.xp.topk(x, w.k, w.axis, largest=False, sorted=False)
            value, place = values.max(w.axis, keepdim=True)
            return value.squeeze(w.axis), indices.gather(w.axis, place).squeeze(w.axis)

        return step if w.op == "kthvalue" else None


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
            self._find_stream()

    def _find_stream(self) -> None:
        from jax.experimental.buffer_callback import buffer_callback

        def note(context: Any, *_: Any) -> None:
            self.stream = context.stream

        probe = self.upload(np.zeros(1, np.float32))
        result = self.jax.ShapeDtypeStruct(probe.shape, probe.dtype)
        self.wait(self.jax.jit(buffer_callback(note, result))(probe))

    def upload(self, array: HostArray) -> Any:
        return self.jax.device_put(array, self._device)

    def step(self, w: Workload) -> Step | None:
        return super().step(w) if w.view == "dense" else None  # it has no strided views

    def wait(self, outputs: Any) -> None:
        self.jax.block_until_ready(outputs)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.jax.jit(function)  # type: ignore[no-any-return]

    def selection(self, w: Workload) -> Step | None:
        def step(x: Any) -> Sequence[Any]:
            values, indices = self.jax.lax.top_k(-self.jax.numpy.moveaxis(x, w.axis, -1), w.k)
            return -values[..., -1], indices[..., -1]

        return self.compiled(step) if w.op == "kthvalue" else None


class NumPy(Peer):
    name, xp, version = "numpy", np, np.__version__

    def __init__(self, device: str) -> None:
        if device != HOST:
            raise ImportError("NumPy runs on the CPU only")
        super().__init__(device)

    def upload(self, array: HostArray) -> Any:
        return array

    def view(self, flat: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        return np.lib.stride_tricks.as_strided(
            flat[offset:], shape, [s * flat.itemsize for s in strides]
        )

    def sum_to(self, array: Any, shape: Shape) -> Any:
        return sum_to(array, shape, dtype=np.float32).astype(array.dtype, copy=False)

    def selection(self, w: Workload) -> Step:
        def step(x: HostArray) -> Sequence[Any]:
            index = np.argpartition(x, w.k - 1, w.axis).take([w.k - 1], w.axis)
            return np.take_along_axis(x, index, w.axis).squeeze(w.axis), index.squeeze(w.axis)

        return step if w.op == "kthvalue" else lambda x, i, g: (scatter(x, i, g, w.axis),)


PEERS: dict[str, Callable[[str], Peer]] = {
    peer.name: peer for peer in (Torch, TorchCompile, TorchTopk, Jax, NumPy, Formula)
}
