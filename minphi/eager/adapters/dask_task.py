"""One block's call, as it is stored in a Dask graph and sent to a worker."""

import os
import uuid
from dataclasses import dataclass, field
from typing import Any

from minphi.core.dtypes import FLOAT32, HALVES
from minphi.core.factory import KernelFactory, Origin
from minphi.dispatch.fallback import current_policy, fallback
from minphi.eager.apply import apply
from minphi.eager.shipping import pack, unpack

_INTERPRETER = uuid.uuid4().hex


def _this_process() -> tuple[str, int]:
    return _INTERPRETER, os.getpid()


@dataclass
class BlockCall:
    name: str
    attributes: tuple[Any, ...]
    wanted: tuple[bool, ...] | None
    constants: dict[int, Any]  # the numbers and Nones among the operands, by position
    widens: bool  # half types are computed as float32, because partial sums will be added
    missing_axes: tuple[tuple[int, ...], ...]  # of each result, given back as axes of size 1
    origin: Origin | None  # which stays at home
    policy: str = field(default_factory=current_policy)
    home: tuple[str, int] = field(default_factory=_this_process)
    packed: bytes = b""
    # The op may be redefined, so two calls never share their results.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, *blocks: Any) -> tuple[Any, ...]:
        self._check_definition()
        if self.home != _this_process():
            unpack(self.name, self.packed)
        with fallback(self.policy):
            operands = [
                apply("cast", (block,), (FLOAT32,))
                if self.widens and block.dtype in HALVES
                else block
                for block in blocks
            ]
            for position, constant in self.constants.items():
                operands.insert(position, constant)
            result = apply(self.name, tuple(operands), self.attributes, self.wanted)
        results = result if isinstance(result, tuple) else (result,)
        return tuple(map(_with_axes, results, self.missing_axes))

    def __getstate__(self) -> dict[str, Any]:
        """The scheduler passes the bytes on unread."""
        self._check_definition()
        packed = pack(self.name) if self.home == _this_process() else self.packed
        return vars(self) | {"packed": packed, "origin": None}

    def _check_definition(self) -> None:
        if self.origin:
            KernelFactory.check_still_defined(self.name, self.origin, "its Dask graph was made")

    def __dask_tokenize__(self) -> str:
        return self.token


def _with_axes(result: Any, axes: tuple[int, ...]) -> Any:
    if result is None or not axes:
        return result
    return result[
        tuple(None if axis in axes else slice(None) for axis in range(result.ndim + len(axes)))
    ]
