"""The public tensor."""

import operator
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minphi.backends import dlpack
from minphi.backends.cpu import array_over
from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Buffer, is_writeable
from minphi.core.devices import as_device, backend_name, get_backend
from minphi.core.dtypes import DType, as_dtype
from minphi.core.errors import DeviceError
from minphi.core.factory import KernelFactory
from minphi.core.keys import Layout
from minphi.core.meta import HOST, Shape, TensorMeta, dense_meta, device_index
from minphi.core.op import Array
from minphi.core.regions import region_at
from minphi.dispatch.arguments import Target
from minphi.dispatch.host_arrays import BUFFERS, check_nested, exact_integers, host_array, host_meta
from minphi.dispatch.libraries import ArrayLibrary, ExternalArray, Imported, describe, library_of
from minphi.dispatch.transforms import converted
from minphi.eager.apply import apply
from minphi.eager.tracing import catching_trace, trace_for

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend

_UFUNC_OPS = {getattr(np, name): name for name in ("add", "subtract", "multiply", "divide")}
_UFUNC_OPS[np.power] = "elementwise_pow"
_PICKLE_FORMAT = 1


def _operator(op: str, reflected: bool = False, inplace: bool = False) -> Callable[..., "Tensor"]:
    def method(self: "Tensor", other: "Operand") -> "Tensor":
        operands = (other, self) if reflected else (self, other)
        result: Tensor = apply(KernelFactory.op(op), operands, (), None, None, None, inplace)
        return result

    return method


def _comparison(test: Callable[[Array, Array], Array]) -> Any:
    return lambda self, other: self._compare(test, other)


class Tensor:
    """An array on a device. Make one with `to_tensor`."""

    __module__ = "minphi"  # pickles name the class, so it must not move with this file
    __slots__ = ("__weakref__", "_buffer", "_external", "_key", "_meta")
    _external: ExternalArray  # set only on a view of another library's array

    def __init__(self, meta: TensorMeta, buffer: Buffer) -> None:
        self._meta, self._buffer = meta, buffer
        self._key: object = meta

    def _view_of(self, external: ExternalArray) -> None:
        """Calls on a view whose memory can be freed are bound apart, and only they check it."""
        self._external = external
        self._key = (self._meta,) if external.is_alive else self._meta

    def _check_alive(self, where: str = "Tensor: it") -> None:
        if (external := external_of(self)) and external.is_alive and not external.is_alive():
            raise RuntimeError(
                f"{where} is a view of a {self._meta} array whose memory has since been moved or "
                "freed; make the view or the call again, or pass a copy"
            )

    @property
    def shape(self) -> Shape:
        return self._meta.shape

    @property
    def dtype(self) -> DType:
        return self._meta.dtype

    @property
    def device(self) -> str:
        return self._meta.device or HOST  # a traced number has none

    @property
    def layout(self) -> Layout:
        return self._meta.layout

    def numpy(self) -> NDArray[Any]:
        """The data as a NumPy array: shared on the CPU, copied from any other device."""
        self._check_alive()
        if catching_trace() and (trace := trace_for(())):
            trace.note_read(region_at(self._meta, self._buffer))
        array: NDArray[Any] = self._buffer
        if self.device != HOST:  # not by `to`, which a trace would only record
            meta = dense_meta(self.shape, self.dtype, HOST, self.layout)
            array = converted(self._buffer, self._meta, meta)
        return array.view()  # so that reshaping it in place leaves ours alone

    def to(self, device: object) -> "Tensor":
        """This tensor if it is already on `device`, or else a copy there."""
        return self._as(as_device(device, "Tensor.to"), self.dtype)

    def _as(self, device: str, dtype: DType, copy: bool = False) -> "Tensor":
        self._check_alive()
        if (device, dtype) == (self._meta.device, self.dtype) and not copy:
            return self
        result: Tensor = convert(self, dense_meta(self.shape, dtype, device, self.layout))
        return result

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("elementwise_pow"), _operator("elementwise_pow", reflected=True)
    __iadd__, __isub__ = _operator("add", inplace=True), _operator("subtract", inplace=True)
    __imul__, __itruediv__ = _operator("multiply", inplace=True), _operator("divide", inplace=True)

    def __neg__(self) -> "Tensor":
        return self * -1

    def __abs__(self) -> "Tensor":
        result: Tensor = apply(KernelFactory.op("abs"), (self,))
        return result

    def _compare(self, test: Callable[[Array, Array], Array], other: Array) -> Array:
        """Compares values on the host, and gives a NumPy array."""
        return test(self.numpy(), other)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = object.__hash__

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"len() of a {self._meta} Tensor, which has no axes; use its .shape")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self._item("bool"))

    def __int__(self) -> int:
        return int(self._item("int"))

    def __float__(self) -> float:
        return float(self._item("float"))

    def _item(self, kind: str) -> Any:
        if self._meta.size != 1:
            raise ValueError(f"a Tensor of shape {self.shape} is not one {kind}; use its .numpy()")
        return self.numpy().item()

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.device == HOST:
            return np.array(self.numpy(), dtype, copy=copy)
        if copy is False:
            raise ValueError(f"a Tensor on {self.device} cannot be shared with NumPy; allow a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """`array + tensor` is our op. The rest, `array += tensor` too, is NumPy's on the host."""
        if ufunc in _UFUNC_OPS and method == "__call__" and not options:
            return apply(KernelFactory.op(_UFUNC_OPS[ufunc]), inputs)
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(value, Tensor) for value in (*written, options.get("where"))):
            return NotImplemented
        arrays = [value.numpy() if isinstance(value, Tensor) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if backend_name(self.device) != "GPU":
            raise AttributeError(f"a Tensor on {self.device} has no __cuda_array_interface__")
        self._check_alive()
        backend = self._share()
        interface = backend.expose(self._buffer, self._meta).__cuda_array_interface__
        return {**interface, "stream": backend.current_stream() or dlpack.LEGACY_STREAM}

    def _share(self) -> "CudaBackend":
        """From now on, another stream may be using the memory when we let go of it."""
        backend = gpu_backend(self.device)
        self._buffer = backend.shared(self._buffer, self._meta.span)
        return backend

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device == HOST:
            return dlpack.CPU, 0
        if backend_name(self.device) != "GPU":
            raise BufferError(f"DLPack has no code for {self.device}; use .to('cpu') first")
        return dlpack.CUDA, device_index(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        device = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != device:
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"cannot export from {self.device} to {dl_device}; use .to()")
            return dlpack.capsule(self.to(HOST)._buffer, (dlpack.CPU, 0), max_version, True)
        tensor = self._as(self.device, self.dtype, bool(copy))
        if self.device == HOST:
            if stream is not None:
                raise ValueError(f"__dlpack__: stream={stream} means nothing on the CPU; pass None")
            return dlpack.capsule(tensor._buffer, device, max_version, bool(copy))
        backend = gpu_backend(self.device)
        if stream == -1:
            tensor._share()
        elif not backend.is_current(stream or 0):
            theirs = backend.stream(stream or 0)
            if theirs.is_capturing() and not backend.is_capturing():
                with backend.using(theirs):  # so that nothing waits, which would break the capture
                    tensor._share()
            else:
                tensor._share().precede(stream or 0)
        array = array_over(tensor._buffer, tensor._meta)
        return dlpack.capsule(array, device, max_version, bool(copy))

    def __getstate__(self) -> dict[str, Any]:
        bits = self.numpy().view(f"u{self.dtype.itemsize}")
        layout = Layout.NHWC if self.layout == Layout.NHWC else Layout.NCHW
        names = {"dtype": self.dtype.name, "layout": layout.value, "device": self.device}
        return {"format": _PICKLE_FORMAT, "bits": bits, **names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(f"this Tensor was pickled in format {state['format']}; upgrade minphi")
        try:
            device = get_backend(as_device(state["device"], "pickle")).device
        except (DeviceError, ValueError) as error:
            warnings.warn(f"loading a {state['device']} Tensor onto the CPU: {error}", stacklevel=2)
            device = HOST
        dtype = as_dtype(state["dtype"], "pickle")
        array = host_array(state["bits"], "pickle").view(dtype)
        self._key = self._meta = dense_meta(array.shape, dtype, device, Layout(state["layout"]))
        stored = host_meta(array, "pickle")
        self._buffer = array if stored == self._meta else converted(array, stored, self._meta)


class _Tensors(ArrayLibrary):
    array_type = Tensor
    keys = {Tensor: operator.attrgetter("_key")}  # noqa: RUF012

    def describe(self, array: Tensor, where: str) -> TensorMeta:
        return array._meta

    def address(self, meta: TensorMeta) -> str:
        return BUFFERS.address(meta).format("{}._buffer")

    def allocator(self, meta: TensorMeta) -> Callable[[], Tensor]:
        allocate, new = BUFFERS.allocator(meta), object.__new__

        def allocate_tensor() -> Tensor:
            tensor = new(Tensor)  # which saves each op the call of __init__
            tensor._key = tensor._meta = meta
            tensor._buffer = allocate()
            return tensor

        return allocate_tensor

    def buffer_reader(self, meta: TensorMeta) -> Callable[[Tensor], Buffer]:
        return operator.attrgetter("_buffer")

    def imported(self, array: Tensor, where: str) -> Imported:
        return Imported(array if type(array) is Tensor else Tensor(array._meta, array._buffer))

    def guard(self, array: Tensor) -> Callable[[Tensor, str], None] | None:
        return None if array._key is array._meta else Tensor._check_alive

    def check_target(self, array: Tensor, target: Target) -> None:
        if not is_writeable(array._buffer):
            raise target.error(ValueError, "is read-only", "copy it")

    def note_written(self, array: Tensor) -> None:
        if external := getattr(array, "_external", None):
            external.note_written()

    def version(self, array: Tensor) -> Callable[[], int]:
        external = external_of(array)
        return external.library.version(external.array) if external else super().version(array)


TENSORS = _Tensors()


def external_of(operand: object) -> ExternalArray | None:
    return getattr(operand, "_external", None)


def buffer_of(operand: Array) -> Buffer:
    """Of an untraced Tensor. A NumPy array or a number is its own."""
    return operand._buffer if isinstance(operand, Tensor) else operand


def convert(operand: Array, target: TensorMeta) -> Array:
    """A new Tensor, or number, as `target` describes. A number fills every element."""
    if isinstance(operand, Tensor):
        operand._check_alive()
    if trace := trace_for([operand]):
        return trace.convert(operand, target)
    result = converted(buffer_of(operand), describe(operand), target)
    return result if target.is_number else Tensor(target, result)


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Operand: TypeAlias = Tensor | ArrayLike | SupportsDLPack | SupportsCudaArrayInterface


def to_tensor(data: Operand, device: object = None, dtype: object = None) -> Tensor:
    """A Tensor of `data`, sharing its memory unless `device` or `dtype` calls for a copy.

    `device` is "cpu", "gpu", "gpu:1", a plug-in's name, or "auto": the first usable GPU.
    """
    dtype = None if dtype is None else as_dtype(dtype, "to_tensor")
    if dtype is not None and isinstance(data, list | tuple | int):
        check_nested(data, "to_tensor: data")
        data = exact_integers(data, dtype, "to_tensor")
    if (library := library_of(data)).is_foreign:
        data = library.plain(data, "to_tensor: data")
    if not isinstance(data, Tensor):
        array = host_array(data, "to_tensor: data").view()
        data = Tensor(host_meta(array, "to_tensor"), array)
    place = data.device if device is None else as_device(device, "to_tensor")
    return data._as(place, data.dtype if dtype is None else dtype)
