"""Every op as one `torch.library` operator, which is what PyTorch's tracers put in a graph.

One operator serves them all, so an op that is defined or redefined later needs no registration.
"""

import hashlib
import json
from contextlib import nullcontext
from functools import lru_cache, partial

import numpy as np
import torch

from minphi.core.cache import Cache
from minphi.core.dtypes import DTYPES, FLOATS
from minphi.core.errors import UnknownOpError
from minphi.core.factory import KernelFactory
from minphi.core.modes import in_use, using
from minphi.core.op import RESULT_TYPES, Array, Arrays, Function, Op, restore_result
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.call import dispatch
from minphi.dispatch.libraries import metas_of, plain_operand
from minphi.dispatch.prepare import Plan, prepare
from minphi.infermeta import is_elementwise
from minphi.interop.torch import private
from minphi.interop.torch.arrays import TORCH_DTYPES, needs_grad, with_plain_numbers

_traced = Cache[str, Op](4096)  # the op behind each digest that this process has put in a graph
_library = torch.library.Library("minphi", "DEF")
# `form` is JSON: the op, and its arguments, where {"tensor": n} and {"size": n} index the lists.
_library.define(
    "call(Tensor[] tensors, SymInt[] sizes, str form) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)


def call_operator(call: Call) -> Array:
    """Runs an out-of-place call by way of PyTorch's dispatcher."""
    op, options, tensors, sizes = call.op, call.options, list[Array](), list[Array]()
    call = call._replace(operands=tuple(map(_as_argument, call.operands, call.labels)))
    if any(isinstance(operand, torch.SymFloat) for operand in call.operands):
        call = call._replace(operands=_without_symbolic_floats(call))
    digest = _digest(op, op.revision)
    if (twin := _traced.get(digest, op)) is not op and not twin.retirement:  # as from two pickles
        digest += f"/{op.revision}"
    _traced.add(digest, op)
    # torch keys its compile cache by the form, which must therefore show what the rule gave.
    outputs = _plan(call).outputs
    layouts = [meta and (meta.dtype, str([*meta.shape, *meta.strides])) for meta in outputs]
    parts = op.name, call.operands, call.attributes, options.wanted, _unread(op)
    later = options.order, digest, tuple(layouts), options.dtype
    form = json.dumps(_encoded((*parts, *later), tensors, sizes))
    results = iter(torch.ops.minphi.call(tensors, sizes, form))
    return op.result([meta and next(results) for meta in outputs])


def _kernel(tensors: list[Array], sizes: list[Array], form: str) -> list[Array]:
    mode = private.callers_mode() if in_use else None
    with torch.no_grad(), using(mode) if mode else nullcontext():
        results = _present(dispatch(*_call_of(tensors, sizes, form, is_inner=True)))
    if (traced := _traced_dtypes(form)) and traced != [result.dtype for result in results]:
        raise _stale(_parsed(form)[0])
    return results


@lru_cache(maxsize=4096)
def _traced_dtypes(form: str) -> list[object]:
    """Compiled code checks a result's shape and strides itself, but not its dtype."""
    return [getattr(torch, layout[0]) for part in _parsed(form)[7:8] for layout in part if layout]


def _stale(name: str) -> RuntimeError:
    return RuntimeError(f"{name}: the op was redefined after it was traced; compile again")


def _with_autograd(tensors: list[Array], sizes: list[Array], form: str) -> list[Array]:
    if needs_grad(tensors):
        return _present(dispatch(*_call_of(tensors, sizes, form)))
    with private.below_autograd():  # AOTInductor passes an empty `sizes` as None
        results: list[Array] = torch.ops.minphi.call(tensors, sizes or [], form)
    return results


@lru_cache(maxsize=4096)
def _digest(op: Op, revision: str) -> str:
    """The same in every process, as torch's compile cache needs it to be."""
    text = repr((op.name, op.identity(), *["built-in"] * op.root.yields))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _unread(op: Op) -> tuple[str, ...]:
    """The inputs for which a graph may hold stand-ins. With "*", whichever the kernel omits."""
    return op.no_need_buffer + ("*",) * op.saves_only_reads


def _op_of(name: str, digest: str | None) -> Op:
    """A graph from another process knows its op by name. One from here runs no later op."""
    alike = (op for op in KernelFactory.known_as(name) if _digest(op, op.revision) == digest)
    if not (op := _traced.get(digest or "") or next(alike, None)):
        op = KernelFactory.op(name)
        if op.root.yields:
            raise UnknownOpError(
                f"{name}: the graph calls a user's op of this name; define it first"
            )
        if op.is_derived:  # from another formula, which may read what this graph did not save
            raise _stale(name)
    if op.retirement and name in KernelFactory:
        newer = KernelFactory.op(name)
        return newer if _digest(newer, newer.revision) == digest else op
    return op


def _as_argument(operand: Array, where: str) -> Array:
    if isinstance(operand, torch.Tensor | torch.SymInt | torch.SymFloat | None):
        return operand
    plain = plain_operand(operand, where)
    if isinstance(plain, np.ndarray):
        return torch.tensor(plain.tolist(), dtype=TORCH_DTYPES[plain.dtype]).reshape(plain.shape)
    if not isinstance(plain, int | float):
        raise TypeError(
            f"{where} is a {type(operand).__name__}, which torch cannot trace; pass a torch tensor"
        )
    return plain


def _without_symbolic_floats(call: Call) -> Arrays:
    """A 0-d tensor serves every value, where it computes the same. Otherwise the value is fixed."""
    plan = _plan(call)
    promoted = map(plan.call.tensors.__getitem__, plan.call.promoted)
    ranked = [meta for meta in promoted if meta.shape and meta.dtype in FLOATS]
    is_alike = plan.kernel.is_elementwise and is_elementwise(call.op) and ranked

    one = partial(torch.ones, (), dtype=torch.float64, device="cpu")
    fixed: Function = (lambda value: one() * value) if is_alike else float
    return tuple(fixed(v) if isinstance(v, torch.SymFloat) else v for v in call.operands)


def _encoded(value: Array, tensors: list[Array], sizes: list[Array]) -> Array:
    if isinstance(value, tuple):
        return [_encoded(item, tensors, sizes) for item in value]
    if isinstance(value, torch.Tensor | torch.SymInt):
        kind, items = ("tensor", tensors) if isinstance(value, torch.Tensor) else ("size", sizes)
        items.append(value)
        return {kind: len(items) - 1}
    return value.name if isinstance(value, np.dtype) else value


def _decoded(value: Array, tensors: list[Array], sizes: list[Array]) -> Array:
    if type(value) is list:
        return tuple([_decoded(item, tensors, sizes) for item in value])
    if type(value) is dict:
        return tensors[value["tensor"]] if "tensor" in value else sizes[value["size"]]
    return value


def _call_of(tensors: list[Array], sizes: list[Array], form: str, is_inner: bool = False) -> Call:
    # A form that was saved before the last four parts existed ends without them.
    parts = _decoded(_parsed(form), tensors, sizes or []) + (None,) * 4
    name, operands, attributes, wanted, unread, order, digest, _, dtype = parts[:9]
    op = _op_of(name, digest)
    counts = len(op.inputs), len(op.attributes)
    if op.retirement or unread != _unread(op) or (len(operands), len(attributes)) != counts:
        raise _stale(name)
    options = Options(wanted, False, order, torch.Tensor, is_inner, DTYPES.get(dtype))
    return Call(op, operands, op.check_attributes(attributes), options)


_parsed = lru_cache(maxsize=4096)(json.loads)


def _plan(call: Call) -> Plan:
    """By the op's own shape rule, which runs on symbolic sizes as it does on integers."""
    inputs = metas_of(with_plain_numbers(call))
    try:
        return prepare(call.op, inputs, call.attributes, call.options)
    except (
        TypeError,
        ValueError,
    ):  # a user's rule or `when` may need integers, and so fixed shapes
        inputs = tuple(meta and meta._replace(shape=tuple(map(int, meta.shape))) for meta in inputs)
        return prepare(call.op, inputs, call.attributes, call.options)


def _fake(tensors: list[Array], sizes: list[Array], form: str) -> list[Array]:
    home = max(tensors, key=lambda tensor: not tensor.is_cpu)
    metas = filter(None, _plan(_call_of(tensors, sizes, form)).outputs)
    return [home.new_empty_strided(m.shape, m.strides, dtype=TORCH_DTYPES[m.dtype]) for m in metas]


def _present(result: Array) -> list[Array]:
    return [one for one in result if one is not None] if isinstance(result, tuple) else [result]


_library.impl("call", _kernel, "CompositeExplicitAutograd")
_library.impl("call", _with_autograd, "Autograd")
torch.library.register_fake("minphi::call", _fake, lib=_library)
torch.serialization.add_safe_globals([restore_result])
RESULT_TYPES.on_new = private.name_result_type
for _kind in list(RESULT_TYPES.values()):
    private.name_result_type(_kind)
