"""One block's call, as it is stored in a Dask graph and sent to a worker."""

import os
import uuid
from dataclasses import dataclass, field

from minphi.core.attributes import Attributes
from minphi.core.dtypes import FLOAT32, HALVES
from minphi.core.modes import Mode, current_mode, using
from minphi.core.op import Array, Arrays, Op, op_at
from minphi.dispatch.arguments import Options
from minphi.dispatch.call import dispatch
from minphi.dispatch.fallback import current_policy, fallback
from minphi.eager.by_name import call
from minphi.extension.shipping import pack, unpack

_INTERPRETER = uuid.uuid4().hex


def _this_process() -> tuple[str, int]:
    return _INTERPRETER, os.getpid()


@dataclass
class BlockCall:
    name: str
    op: Op | None  # which stays in the process that made the graph; others get `packed`
    revision: str
    attributes: Attributes
    options: Options
    constants: dict[int, float | None]  # the numbers and Nones among the operands, by position
    widens: bool  # half types are computed as float32, because partial sums will be added
    missing_axes: tuple[tuple[int, ...], ...]  # of each result, given back as axes of size 1
    policy: str = field(default_factory=current_policy)
    mode: Mode | None = field(default_factory=current_mode)
    home: tuple[str, int] = field(default_factory=_this_process)
    packed: bytes = b""
    # The op may be redefined, so two calls never share their results.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, *blocks: Array) -> Arrays:
        op = self._own_op() or unpack(self.name, self.packed)
        with fallback(self.policy), using(self.mode or current_mode()):
            halves = HALVES if self.widens else ()
            operands = [call("cast", b, FLOAT32) if b.dtype in halves else b for b in blocks]
            for position, constant in self.constants.items():
                operands.insert(position, constant)
            result = dispatch(op, tuple(operands), self.attributes, self.options)
        return tuple(map(_with_axes, op.outputs_of(result), self.missing_axes))

    def __getstate__(self) -> dict[str, object]:
        """The scheduler passes the bytes on unread."""
        op = self._own_op()
        return vars(self) | {"op": None, "packed": pack(op) if op else self.packed}

    def _own_op(self) -> Op | None:
        if self.op is None and self.home != _this_process():
            return None
        op = self.op or op_at(self.revision, self.name)
        if op.revision != self.revision:
            raise op.redefined("its Dask graph was made")
        return op

    def __dask_tokenize__(self) -> str:
        return self.token


def _with_axes(result: Array, axes: tuple[int, ...]) -> Array:
    if result is None or not axes:
        return result
    rank = result.ndim + len(axes)
    return result[tuple(None if axis in axes else slice(None) for axis in range(rank))]
