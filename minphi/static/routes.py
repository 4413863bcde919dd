"""The quick way into a program, for arguments that are laid out just as the examples were."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np

from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Buffer
from minphi.core.devices import backend_name
from minphi.core.meta import HOST
from minphi.core.op import Array
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.libraries import ArrayLibrary, describe, evaluate, library_of
from minphi.dispatch.transforms import same_bytes
from minphi.eager.tensor import Tensor
from minphi.static.arguments import Parameter
from minphi.static.fixed import ATOMS
from minphi.static.recorder import Returned
from minphi.static.replay import Libraries, Replay
from minphi.static.steps import Role, Value

# From the arguments and the outputs' buffers, to the function's results.
Finish = Callable[[Sequence[Array], list[Buffer]], Array]
# One for each stream in use. None is dropped, since a caller's graph may hold its buffers.
Replays = dict[tuple[object, ...], Replay]


class Route(NamedTuple):
    """It serves one type for each argument."""

    # The arguments' buffers and addresses; None if one needs a closer look.
    read: Callable[[Sequence[Array]], tuple[list[Buffer], list[Buffer]] | None]
    finish: Finish
    replays: Replays
    libraries: Libraries  # of the values that stay another library's arrays throughout
    leaders: Sequence[int]  # the first argument of each library on each device, if streams matter
    quick_scope: Callable[[], AbstractContextManager[object] | None]  # None if streams must meet


def reader_for(parameters: Sequence[Parameter], given: Sequence[Array]) -> Callable[..., Array]:
    """A route's `read`, as source: a loop over the arguments would cost as much as eager ops."""
    known: list[object] = []
    tests, buffers, addresses = [], [], []

    def name(constant: object) -> str:
        known.append(constant)
        return f"known[{len(known) - 1}]"

    for at, (parameter, argument) in enumerate(zip(parameters, given, strict=True)):
        kind, library = type(argument), library_of(argument)
        x = buffer = address = f"x{at}"
        if not parameter.value:
            test = f"{x} == {name(argument)}" if kind in ATOMS else ""
            tests.append(test or f"not {name(parameter.check)}({x})")
            address = "None"
        elif kind is int:
            tests.append(f"abs({x}) <= {name(sys.float_info.max)}")
            buffer = address = f"float({x})"
        elif not (meta := parameter.value.meta).is_number:
            if kind is Tensor:
                view = f"{x}._key == {name((argument._meta,))} and {x}._external.is_alive()"
                tests.append(f"{x}._key == {name(argument._meta)} or {view}")
                buffer = f"{x}._buffer"
            else:
                key = library.keys[kind]
                tests.append(f"{name(key)}({x}) == {name(key(argument))}")
            if parameter.is_written and not library.is_foreign:
                tests.append(f"{buffer}{'.flags' * (meta.device == HOST)}.writeable")
            address = library.address(meta).format(x)
        buffers.append(buffer)
        addresses.append(address)
    names = ", ".join(f"x{at}" for at in range(len(given)))
    lines = ["def function(known, given):", f"[{names}] = given"]
    lines += [f"if not ({test}): return None" for test in tests]
    lines.append(f"return [{', '.join(buffers)}], [{', '.join(addresses)}]")
    return partial(evaluate("\n    ".join(lines)), known)


def fits(parameter: Parameter, argument: Array) -> bool:
    """Whether a kernel can take it as it is. It raises if the program cannot take it at all."""
    parameter.check(argument)
    if not parameter.value or parameter.value.meta.is_number:
        return not parameter.value or type(argument) in (float, int)
    library = library_of(argument)
    is_array = library.is_foreign or type(argument) in (np.ndarray, Tensor)
    if not is_array or not library.is_plain(argument):
        return False
    return same_bytes(library.describe(argument, parameter.where), parameter.value.meta)


def foreign_values(
    parameters: Sequence[Parameter], given: Sequence[Array], results: Sequence[object]
) -> tuple[Libraries, list[int]] | None:
    """A route's `libraries` and `leaders`; None if a result would have to be converted."""
    libraries: dict[Value | None, ArrayLibrary] = {}
    homes: dict[str, ArrayLibrary] = {}
    leaders: dict[tuple[ArrayLibrary, str], int] = {}
    tensors = 0
    for at, (parameter, argument) in enumerate(zip(parameters, given, strict=True)):
        if (value := parameter.value) and (library := library_of(argument)) is not BUFFERS:
            if library.is_foreign:
                libraries[value] = library
            tensors |= 1 << at
            homes.setdefault(value.meta.device, library)
            leaders.setdefault((library, value.meta.device), at)
    if not libraries:
        return {}, []
    for result in results:
        if isinstance(result, Returned) and not result.value.meta.is_number:
            value, home = result.value, homes.get(result.value.meta.device)
            if value.role is Role.ARGUMENT:
                is_kept = value in libraries or not result.kind.is_tensor
            else:
                is_kept = value.role is Role.COMPUTED and result.is_tensor(tensors)
                if is_kept := is_kept and home is not None and home.is_foreign:
                    libraries[value] = homes[value.meta.device]
            if not is_kept:
                return None
    return libraries, [at for (_, device), at in leaders.items() if device != HOST]


def quick_scope(leaders: Sequence[Array]) -> Callable[[], AbstractContextManager[object] | None]:
    """Where one library has all the arguments and is on our stream, only the allocator changes."""
    if len(leaders) != 1 or backend_name(device := describe(leaders[0]).device) != "GPU":
        return lambda: None
    library, backend = library_of(leaders[0]), gpu_backend(device)
    current = library.stream(device)

    def scope() -> AbstractContextManager[object] | None:
        if current and backend.is_current(handle := current()):
            return backend.using(backend.external_stream(handle, library.scratch))
        return None

    return scope
