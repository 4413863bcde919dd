"""Each library's way to run a workload. A forward op and its gradient are always separate calls."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from minphi import api
from minphi.bench.workloads import HostArray, Workload, scatter
from minphi.core.devices import get_backend
from minphi.core.meta import HOST
from minphi.eager.tensor import to_tensor
from minphi.extension.formulas import elementwise
from minphi.kernels.cpu.threads import thread_count
from minphi.testing.reference import sum_to

Step = Callable[..., Sequence[Any]]


class Peer(ABC):
    """The defaults are array expressions that NumPy, torch and JAX all accept."""

    name: str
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

    def lerp(self, x: Any, y: Any, weight: Any) -> Any:
        return x + weight * (y - x)

    def sum_to(self, array: Any, shape: tuple[int, ...]) -> Any:
        return sum_to(array, shape)

    def step(self, w: Workload) -> Step | None:
        """A function from the inputs to the outputs, or None if this peer sits the row out."""
        if w.op.startswith("kthvalue"):
            return self.selection(w)
        if w.op == "add":
            return self.compiled(lambda x, y: (x + y,))
        if w.op == "multiply":
            return self.compiled(lambda x, y: (x * y,))
        if w.op == "multiply_grad":
            return self.compiled(lambda x, y, g: (self.sum_to(g * y, w.x), self.sum_to(g * x, w.y)))
        if isinstance(w.weight, tuple):
            return self.compiled(lambda x, y, weight: (self.lerp(x, y, weight),))
        weight = w.weight
        forward = self.compiled(lambda x, y: (self.lerp(x, y, weight),))
        backward = self.compiled(
            lambda g: (self.sum_to(g * (1 - weight), w.x), self.sum_to(g * weight, w.y))
        )
        return forward if w.op == "lerp" else lambda x, y, g: (*forward(x, y), *backward(g))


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

    def step(self, w: Workload) -> Step | None:
        weight = w.weight

        def lerp_and_gradient(x: Any, y: Any, g: Any) -> Sequence[Any]:
            out = api.lerp(x, y, weight)
            return (out, *api.lerp_grad(x, y, weight, out, g))

        steps: dict[str, Step] = {
            "add": lambda x, y: (api.add(x, y),),
            "lerp": lambda x, y, weight=weight: (api.lerp(x, y, weight),),
            "lerp+lerp_grad": lerp_and_gradient,
            "multiply": lambda x, y: (api.multiply(x, y),),
            "multiply_grad": api.multiply_grad,
        }
        return steps.get(w.op) or self.selection(w)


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
        self.torch, self.version = torch, torch.__version__
        self.lerp = torch.lerp  # type: ignore[method-assign]

    def upload(self, array: HostArray) -> Any:
        return self.torch.from_numpy(array).to(self._device, copy=True)

    def download(self, array: Any) -> HostArray:
        return np.asarray(array.detach().cpu())

    def use_stream(self, handle: int) -> Any:
        return self.torch.cuda.stream(self.torch.cuda.ExternalStream(handle, self._device))

    def sum_to(self, array: Any, shape: tuple[int, ...]) -> Any:
        return array.sum_to_size(shape)

    def selection(self, w: Workload) -> Step | None:
        torch, axis = self.torch, w.axis
        if w.op == "kthvalue":
            return lambda x: torch.kthvalue(x, w.k, axis)
        return lambda x, indices, g: (
            torch.zeros_like(x).scatter_(axis, indices.unsqueeze(axis), g.unsqueeze(axis)),
        )


class TorchCompile(Torch):
    name = "torch.compile"

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.torch.compiler.reset()  # or it would reach its recompile limit, and run eagerly
        return self.torch.compile(function, dynamic=False, fullgraph=True)  # type: ignore[no-any-return]

    def selection(self, w: Workload) -> None:
        return None


class TorchTopk(Torch):
    name = "torch.topk"

    def step(self, w: Workload) -> Step | None:
        def step(x: Any) -> Sequence[Any]:
            # Unsorted, then the largest of those, is far quicker than sorting a large k.
            values, indices = self.torch.topk(x, w.k, w.axis, largest=False, sorted=False)
            value, place = values.max(w.axis, keepdim=True)
            return value.squeeze(w.axis), indices.gather(w.axis, place).squeeze(w.axis)

        return step if w.op == "kthvalue" else None


class Jax(Peer):
    name = "jax"

    def __init__(self, device: str) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        super().__init__(device)
        self.jax, self.version = jax, jax.__version__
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
    name, version = "numpy", np.__version__

    def __init__(self, device: str) -> None:
        if device != HOST:
            raise ImportError("NumPy runs on the CPU only")
        super().__init__(device)

    def upload(self, array: HostArray) -> Any:
        return array

    def sum_to(self, array: Any, shape: tuple[int, ...]) -> Any:
        return sum_to(array, shape, dtype=np.float32).astype(array.dtype, copy=False)

    def selection(self, w: Workload) -> Step:
        def step(x: HostArray) -> Sequence[Any]:
            index = np.argpartition(x, w.k - 1, w.axis).take([w.k - 1], w.axis)
            return np.take_along_axis(x, index, w.axis).squeeze(w.axis), index.squeeze(w.axis)

        return step if w.op == "kthvalue" else lambda x, i, g: (scatter(x, i, g, w.axis),)


PEERS: dict[str, Callable[[str], Peer]] = {
    peer.name: peer for peer in (Torch, TorchCompile, TorchTopk, Jax, NumPy, Formula)
}
