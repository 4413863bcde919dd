"""What all other libraries' arrays share: they are imported as Tensors over the same memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import is_writeable
from minphi.core.errors import DeviceError
from minphi.core.meta import HOST, Shape, TensorMeta
from minphi.core.op import Array
from minphi.dispatch.libraries import ArrayLibrary, ExternalArray, Imported
from minphi.dispatch.streams import StreamScope
from minphi.eager.tensor import Tensor


class ForeignLibrary(ArrayLibrary):
    is_foreign = True

    def wrap(self, tensor: Tensor) -> Array:
        """The library's own array over the tensor's memory."""
        raise NotImplementedError

    def imported(self, array: Array, where: str) -> Imported:
        meta = self.describe(array, where)
        tensor = Tensor(meta, self.buffer_reader(meta)(array))
        tensor._view_of(ExternalArray(self, array))
        current = None if meta.device == HOST else self.stream(meta.device)
        return Imported(tensor, current() if current else None)

    def plain(self, array: Array, where: str) -> Tensor:
        """Our stream first waits for the work that the owner has queued."""
        imported = self.imported(array, where)
        tensor: Tensor = imported.operand
        stream = imported.stream
        if stream is None or (backend := gpu_backend(tensor.device)).is_current(stream):
            return tensor
        if backend.stream(stream).is_capturing():
            raise DeviceError(
                f"{where} is on a stream under graph capture; call ops on it directly"
            )
        backend.follow(stream)
        tensor._share()
        return tensor


def strided_as(meta: TensorMeta, pointer: int, byte_strides: Shape, where: str) -> TensorMeta:
    itemsize = meta.dtype.itemsize
    if any(step % itemsize for step in (pointer, *byte_strides)):
        raise TypeError(f"{where} has {meta.dtype} elements at unaligned addresses; pass a copy")
    return meta._replace(strides=tuple(step // itemsize for step in byte_strides))


class FunctionScope(StreamScope):
    """For a whole function of Tensors, whose results go back as its arguments' kind of array."""

    def __init__(
        self, given: Sequence[Array], names: Iterable[str], earlier: "FunctionScope | None" = None
    ) -> None:
        """The function may also use Tensors that it captured, or that an `earlier` one left."""
        super().__init__(given, names)
        self.libraries |= earlier.libraries if earlier else {}
        for device in self.libraries:
            self.include(device, None)
        # A stream that only the earlier scope used may be destroyed by now, so its handle is never
        # given to the driver. The host waits for the device instead.
        self._must_wait: list[str] = []
        for device, streams in earlier.streams.items() if earlier else ():
            if current := self.libraries[device].stream(device):
                self.include(device, current())
            if streams - self.streams[device]:
                self._must_wait.append(device)
        self.must_finish |= {*self._must_wait, *(earlier.must_finish if earlier else ())}

    def __enter__(self) -> Self:
        super().__enter__()
        for backend in map(gpu_backend, self._must_wait):
            if not backend.is_capturing():
                backend.synchronize()
        return self

    def as_kind(self, result: Array, library: ArrayLibrary | None) -> Array:
        if type(result) is not Tensor:
            return result
        if isinstance(library, ForeignLibrary) and library.array_type is not Tensor:
            is_locked = not is_writeable(result._buffer)  # which the library's arrays cannot be
            return library.wrap(result._as(result.device, result.dtype, copy=is_locked))
        if result.device in self.streams and self.libraries[result.device].stream(result.device):
            result._share()  # since its memory is from that library's stream
        return result

    def restorer(self, given: Iterable[Array]) -> Callable[[Array], Array]:
        """A function that makes a result the caller's: one of `given`, or its device's kind."""
        own = dict(zip(map(id, self.operands), given, strict=True))

        def restore(result: Array) -> Array:
            library = self.libraries.get(getattr(result, "device", ""))
            return own[id(result)] if id(result) in own else self.as_kind(result, library)

        return restore

    def forget_arrays(self) -> None:
        """So that it can be kept as an `earlier` scope."""
        self.operands = []
