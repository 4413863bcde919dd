"""Calling a user's kernel: a function of (context, arguments..., outputs...)."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minphi.core.attributes import Attributes
from minphi.core.backend import Backend, Buffer
from minphi.core.devices import get_backend
from minphi.core.dtypes import as_dtype
from minphi.core.kernel import source_line
from minphi.core.meta import TensorMeta, dense_meta
from minphi.core.op import Array, Op, Run
from minphi.dispatch.prepare import Plan

_Operands = tuple[Sequence[Buffer], Attributes]


class KernelContext:
    """The first argument of a plain kernel."""

    __slots__ = ("_backend", "_call", "_hand_over", "_op")

    def __init__(self, op: str, backend: Backend, hand_over: Run, call: _Operands | None) -> None:
        self._op, self._backend, self._hand_over, self._call = op, backend, hand_over, call

    def next(self) -> None:
        """Runs the kernel that would have been selected without this one, into the same outputs."""
        if self._call is None:
            raise RuntimeError(f"{self._op}: its kernel has returned; call ctx.next() inside it")
        self._hand_over(*self._call)

    @property
    def stream(self) -> Any:
        """On the GPU, the stream for `kernel[grid, block, ctx.stream]`. None on the CPU."""
        return self._backend.kernel_stream()

    def scratch(self, shape: int | Sequence[int], dtype: object) -> Array:
        """Uninitialised temporary memory on the kernel's device."""
        sizes = tuple(int(size) for size in np.atleast_1d(shape))
        if any(size < 0 for size in sizes):
            raise ValueError(f"{self._op}: scratch shape {shape} is negative; use sizes from 0")
        meta = dense_meta(sizes, as_dtype(dtype, self._op), self._backend.device)
        return self._backend.expose(self._backend.allocator(meta)(), meta)


def check_plain_kernel(op: Op, function: object) -> None:
    names = ("ctx", *op.kernel_arguments, *op.outputs)
    remedy = f"give it the parameters ({', '.join(names)})"
    if not callable(function):
        raise TypeError(f"{op.name}: {function!r} is not a function; write one and {remedy}")
    if hasattr(function, "forall"):
        raise TypeError(
            f"{op.name}: {source_line(function)} is a cuda.jit kernel, which has no grid; register "
            f"a function ({', '.join(names)}) that launches it as kernel[grid, block, ctx.stream]"
        )
    signature = inspect.signature(getattr(function, "py_func", function))  # behind Numba's jit
    try:
        given = signature.bind(*names).arguments
    except TypeError:
        given = None
    # Parameters may have any names, but one of the spec's in another's place is surely a slip.
    if given is None or any(name in names and name != meant for name, meant in given.items()):
        raise TypeError(f"{op.name}: {source_line(function)} takes {signature}; {remedy}")


def bind_plain(
    code: Callable[..., object], plan: Plan, bind_following: Callable[[Plan], Run]
) -> Run:
    """A function of a buffer for each of the kernel's inputs and outputs, and the attributes."""
    op, kernel, backend = plan.op, plan.kernel, get_backend(plan.kernel_device)
    if kernel.function is None:  # one from a spec has only now been imported
        check_plain_kernel(op, code)
    is_jitted = hasattr(code, "py_func")  # Numba could not take the context
    following: Run | None = None
    inputs = zip(op.inputs, plan.kernel_inputs, strict=True)
    metas = [None if name in plan.unread else m for name, m in inputs] + [*plan.kernel_outputs]
    count, expose = len(op.inputs), backend.expose
    places = [*range(count), *range(len(metas), len(metas) + len(op.attributes))]
    passed = [places[op.arguments.index(name)] for name in op.kernel_arguments]
    passed += range(count, len(metas))

    def blank(meta: TensorMeta) -> Buffer:
        """A gradient keeps no data for a `no_need_buffer` input, but the kernel wants a tensor."""
        return backend.allocator(meta)()

    def hand_over(buffers: Sequence[Buffer], attributes: Attributes) -> None:
        nonlocal following
        following = following or bind_following(plan)
        following(buffers, attributes)

    def run(buffers: Sequence[Buffer], attributes: Attributes) -> None:
        pairs = zip(buffers, metas, strict=True)
        values = [m and expose(blank(m) if buffer is None else buffer, m) for buffer, m in pairs]
        values += attributes
        context = KernelContext(op.name, backend, hand_over, (buffers, attributes))
        try:
            with backend.activated():
                returned = code(None if is_jitted else context, *[values[i] for i in passed])
        except Exception as error:
            error.add_note(f"{op.name}: raised by the kernel {kernel.source} for {kernel.key}")
            raise
        finally:
            context._call = None
        if returned is NotImplemented:
            hand_over(buffers, attributes)
        elif returned is not None and _was_not_stored(returned, values[count]):
            raise TypeError(
                f"{op.name}: {kernel.source} returned its result; "
                f"store it instead, as in {op.outputs[0]}[...] = result"
            )

    return run


def _was_not_stored(returned: object, out: object) -> bool:
    """The commonest slip in a first kernel, which would leave its output uninitialised."""
    if not (isinstance(returned, np.ndarray | np.generic) and isinstance(out, np.ndarray)):
        return False
    if returned.shape != out.shape or np.may_share_memory(returned, out):
        return False
    return returned.astype(out.dtype).tobytes() != out.tobytes()
