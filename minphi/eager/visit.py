"""Other libraries' arrays as Tensors for the length of one call, with their streams in order."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from minphi.core.backend import is_writeable
from minphi.core.devices import backend_name, get_backend
from minphi.core.errors import DeviceError
from minphi.eager.foreign import Adapter, adapter_of, borrow, is_foreign
from minphi.eager.tensor import Tensor


class Visit:
    """On each GPU, the work inside goes to the stream and allocator of the first array there.

    That stream first waits for the other arrays' streams, and they wait for it afterwards.
    """

    def __init__(self, given: Sequence[Any], names: Iterable[str]) -> None:
        self._given, self.operands = given, list(given)
        self.adapters: dict[str, Adapter | None] = {}  # for each device; None means Tensors
        self._streams: dict[str, set[int]] = {}
        self._must_finish: set[str] = set()
        self._where = ""
        for position, (value, where) in enumerate(zip(given, names, strict=True)):
            tensor, stream = value, None
            if is_foreign(value):
                tensor, stream, has_unknown_writer = borrow(value, where)
                self.operands[position], self._where = tensor, where
                if has_unknown_writer:
                    self._must_finish.add(tensor.device)
            if isinstance(tensor, Tensor):
                self.adapters.setdefault(tensor.device, adapter_of(value))
                self._meet(tensor.device, stream)

    def of_function(self, earlier: "Visit | None" = None) -> Self:
        """A function may also use Tensors that it captured, or that an `earlier` visit left."""
        if earlier:
            self.adapters |= earlier.adapters
            for device, streams in earlier._streams.items():
                self._streams.setdefault(device, set()).update(streams)
            self._must_finish |= earlier._must_finish
        for device in self.adapters:
            self._meet(device, None)
        return self

    def _meet(self, device: str, stream: int | None) -> None:
        if backend_name(device) == "GPU":
            handle = get_backend(device).current_stream() if stream is None else stream
            self._streams.setdefault(device, set()).add(handle)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for device, streams in self._streams.items():
                backend: Any = get_backend(device)
                if adapter := self.adapters[device]:
                    stack.enter_context(
                        backend.using(backend.lent(adapter.stream(device), adapter.allocate))
                    )
                others = [stream for stream in streams if not backend.is_current(stream)]
                # Whoever replays a graph orders it against other streams.
                if (others or device in self._must_finish) and not backend.is_capturing():
                    self._join(backend, others, stack)
            self._leave = stack.pop_all()
        return self

    def _join(self, backend: Any, others: list[int], stack: ExitStack) -> None:
        if any(backend.stream(other).is_capturing() for other in others):
            raise DeviceError(
                f"{self._where} is on a stream under graph capture, but an earlier operand decides "
                "the call's stream; pass arrays of one library"
            )
        for other in others:
            backend.follow(other)
            stack.callback(backend.precede, other)
        if backend.device in self._must_finish:
            stack.callback(backend.thread.stream.synchronize)

    def __exit__(self, *_: object) -> None:
        self._leave.close()

    def handed_back(self, result: Any) -> Any:
        """A result as the caller's kind of array. Call it before the visit ends."""
        for given, operand in zip(self._given, self.operands, strict=True):
            if operand is result:
                return given
        return self.as_kind(result, self.adapters.get(getattr(result, "device", "")))

    def as_kind(self, result: Any, adapter: Adapter | None) -> Any:
        if type(result) is not Tensor:
            return result
        if adapter:  # whose arrays cannot be read-only
            return adapter.wrap(
                result._as(result.device, result.dtype, not is_writeable(result._buffer))
            )
        if result.device in self._streams and self.adapters[result.device]:
            result._share()  # since its memory is from that library's stream
        return result

    def forget_arrays(self) -> None:
        """So that it can be kept as an `earlier` visit."""
        self._given, self.operands = (), []
