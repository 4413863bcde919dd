"""What a call needs of an array library, and which library an array belongs to."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias, cast

from minphi.backends.cpu import DATA_FIELDS, array_over
from minphi.core.backend import Buffer, Memory
from minphi.core.dtypes import DTYPES
from minphi.core.meta import HOST, TensorMeta
from minphi.core.op import Array, Arrays, Run
from minphi.core.regions import Region, Watch, region_at
from minphi.dispatch.arguments import Call, Target

# An array's description in a form that is quick to make and hash; None if it needs converting.
Key: TypeAlias = Callable[[Array], object]
ListReader: TypeAlias = Callable[[Sequence[Array]], list[int] | None]
# From a call, and its outputs on the operands' local shards, to its own outputs.
Joiner: TypeAlias = Callable[[Call, Arrays], Arrays]


class Imported(NamedTuple):
    """An operand as a number, a NumPy array or a Tensor, which shares its memory if it can."""

    operand: Array
    stream: int | None = None  # on which its owner works, on a GPU
    needs_sync: bool = False  # its owner may write to it on a stream that it does not name


class ArrayLibrary(ABC):
    """To run ops, a library supplies `describe`, `address`, `allocator` and `stream`."""

    array_type: type  # of its results
    keys: Mapping[type, Key] = {}  # for the exact types that a kernel can take as they are
    priority = 1  # the highest among a call's operands gets the results
    is_foreign = False
    is_sharded = False  # each process holds a part of an array

    @abstractmethod
    def describe(self, array: Array, where: str) -> TensorMeta:
        """Nothing is computed."""

    def address(self, meta: TensorMeta) -> str:
        """Source for the address of the array `{}`, since a function call for each would show."""
        raise NotImplementedError

    def allocator(self, meta: TensorMeta) -> Callable[[], Array]:
        raise NotImplementedError

    def stream(self, device: str) -> Callable[[], int] | None:
        """A function that gives the library's current stream on a GPU. None means our own."""
        return None

    # These follow from the four above.

    def address_reader(self, meta: TensorMeta) -> Callable[[Array], int]:
        return _reader(self.address(meta))

    def buffer_reader(self, meta: TensorMeta) -> Callable[[Array], Buffer]:
        address = self.address_reader(meta)
        if meta.device == HOST:
            return lambda array: array_over(Memory(address(array), array), meta)
        return lambda array: Memory(address(array), array)

    def scratch(self, device: str, nbytes: int) -> Memory:
        meta = TensorMeta((nbytes,), (1,), DTYPES["uint8"], device)
        block = self.allocate(meta)
        return Memory(self.address_reader(meta)(block), block)

    def allocate(self, meta: TensorMeta) -> Array:
        """Raises MemoryError, where the quicker `allocator` may raise the library's own error."""
        return self.allocator(meta)()

    def region(self, array: Array) -> Region:
        meta = self.describe(array, "")
        return region_at(meta, self.buffer_reader(meta)(array))

    # The rest is for a library that converts, guards or follows its arrays.

    def imported(self, array: Array, where: str) -> Imported:
        return Imported(array)

    def plain(self, array: Array, where: str) -> Array:
        """The imported array, made safe to keep and to use on our own stream."""
        return self.imported(array, where).operand

    def key(self, array: Array) -> object:
        """For a type outside `keys`, all that decides how the call is routed; None if too much."""
        return key(array) if (key := self.keys.get(type(array))) else None

    def is_plain(self, array: Array) -> bool:
        return (key := self.keys.get(type(array))) is not None and key(array) is not None

    def is_on_host(self, array: Array) -> bool:
        return self.describe(array, "an operand").device == HOST

    def intercept(self, call: Call) -> Run | None:
        """What is to run in place of the bound kernel, for this call's signature."""
        return None

    def local(self, array: Array) -> Array:
        return array

    def joiner(self, call: Call) -> Joiner | None:
        """For this call's signature. None if the `local` parts of its operands are not enough."""
        return lambda call, outputs: outputs

    def records_ops(self, array: Array) -> bool:
        """Whether the library must see each op on the array, as autograd or a task graph does."""
        return False

    def check_target(self, array: Array, target: Target) -> None:  # noqa: B027
        """Raises if an op may not write to the array."""

    def check_ahead(self, call: Call) -> None:  # noqa: B027
        """Raises what it would on running a call that writes, since others are to run first."""

    def note_written(self, array: Array) -> None:  # noqa: B027
        """Told that a kernel wrote to the array."""

    def note_all_written(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            self.note_written(array)

    def list_reader(self, arrays: Sequence[Array]) -> ListReader | None:
        """A quick way to the addresses of arrays of these types, if they have these keys and pass
        `check_target` as these do. It may give None for any, and must for others."""
        return None

    def version(self, array: Array) -> Callable[[], int]:
        """A function that counts the writes to the array, if the library keeps such a count."""
        return int

    def placement(self, array: Array) -> object:
        """What changes when the array is given other memory."""
        return None

    def liveness(self, array: Array) -> Callable[[], bool] | None:
        """Whether the array's present memory still exists, if the library can free it early."""
        return None

    def guard(self, array: Array) -> Callable[[Array, str], None] | None:
        """A check that every call must make of an array with this one's key."""
        return None


class ExternalArray:
    """The array that a Tensor is a view of."""

    def __init__(self, library: ArrayLibrary, array: Array) -> None:
        self.library, self.array, self._placement = library, array, library.placement(array)
        self.is_alive = library.liveness(array)

    def has_moved(self) -> bool:
        is_freed = self.is_alive and not self.is_alive()
        return is_freed or self.library.placement(self.array) != self._placement

    def note_written(self) -> None:
        self.library.note_written(self.array)


@lru_cache(maxsize=64)
def _reader(expression: str) -> Callable[[Array], int]:
    return evaluate(f"def function(array): return {expression.format('array')}")


def evaluate(source: str) -> Callable[..., Array]:
    """The `function` that `source` defines. No text of a user's goes into it."""
    namespace = {"DATA_FIELDS": DATA_FIELDS, "__name__": __name__}
    exec(compile(source, "<minphi bound call>", "exec"), namespace)
    return cast(Callable[..., Array], namespace["function"])


# (package, class name) -> the import path of its library, which is loaded by its first array.
LIBRARY_PATHS: dict[tuple[str, str], str] = {}
ANY_PRODUCER = ("", "producer")
# Every loaded library's `keys`, in one table for the start of each call.
KEYS: dict[type, Key] = {}


def library_of(value: object) -> ArrayLibrary:
    if library := _library_for(type(value)):  # type: ignore[arg-type]
        return library
    is_producer = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return _load(LIBRARY_PATHS[ANY_PRODUCER if is_producer else ("numpy", "ndarray")])


@lru_cache(maxsize=256)
def _library_for(kind: type) -> ArrayLibrary | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next((_load(LIBRARY_PATHS[name]) for name in names if name in LIBRARY_PATHS), None)


@lru_cache(maxsize=64)
def _load(path: str) -> ArrayLibrary:
    library: ArrayLibrary = pkgutil.resolve_name(path)
    KEYS.update(library.keys)
    return library


def deciding_library(call: Call) -> ArrayLibrary:
    """That of the first operand on the result's device, NumPy aside."""
    if call.options.like and (chosen := _library_for(call.options.like)):
        return chosen
    pairs = [(library_of(operand), operand) for operand in call.operands]
    top = max([library.priority for library, _ in pairs])
    pairs = [pair for pair in pairs if pair[0].priority == top]
    if any(library is not pairs[0][0] for library, _ in pairs):
        pairs.sort(key=lambda pair: pair[0].is_on_host(pair[1]))
    return pairs[0][0]


def describe(operand: Array, where: str = "") -> TensorMeta:
    return library_of(operand).describe(operand, where)


def metas_of(call: Call) -> tuple[TensorMeta | None, ...]:
    pairs = zip(call.operands, call.labels, strict=True)
    return tuple([None if value is None else describe(value, where) for value, where in pairs])


def plain_operand(operand: Array, where: str) -> Array:
    return library_of(operand).plain(operand, where)


def is_foreign(value: object) -> bool:
    return library_of(value).is_foreign


def is_operand(value: object) -> bool:
    """Whether it is meant as an array or a number, as opposed to an option."""
    return isinstance(value, int | float | list) or hasattr(value, "__array__") or is_foreign(value)


def records_ops(value: object) -> bool:
    return library_of(value).records_ops(value)


def region_of(operand: Array) -> Region:
    return library_of(operand).region(operand)


def watch(operand: Array) -> Watch:
    library = library_of(operand)
    return Watch(library.region(operand), library.version(operand))
