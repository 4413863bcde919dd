"""What users have added to an op, as bytes from which another process can add the same."""

import io
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

from minphi.core.attributes import Attribute
from minphi.core.cache import Cache
from minphi.core.conditions import Condition
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, PlannedKernel
from minphi.core.keys import KernelKey
from minphi.core.locks import module_lock
from minphi.core.op import BUILT_IN, Op, Origin, link
from minphi.infermeta import RULES, is_built_in
from minphi.kernels.elementwise import UserFormulaKernel

_FORMAT = 2  # which adds named kernels. An op that has none is written as 1
Entry: TypeAlias = dict[str, Any]  # one op, as it is pickled
# The ops that some bytes gave, each with the kernels that it then had.
_unpacked = Cache[bytes, dict[Op, tuple[Kernel, ...]]](256)
_lock = module_lock()


class _Packing(threading.local):
    names: frozenset[str] = frozenset()  # since a kernel may refer to its own op


_packing = _Packing()


def pack(op: Op) -> bytes:
    """The op, its forward and backward ops, and their kernels and shape rules."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            # A formula's view of a module holds values that the module may no longer have.
            if type(value) is ModuleType and sys.modules.get(value.__name__) is not value:
                members = {k: v for k, v in vars(value).items() if k != "__builtins__"}
                return ModuleType, (value.__name__,), members
            return super().reducer_override(value)

    name, outer, family = op.name, _packing.names, list(_family(op))
    if name in outer:
        return b""
    _packing.names |= {member.name for member in family}
    try:
        Pickler(file := io.BytesIO(), protocol=5).dump(entries := list(map(_entry, family)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise pickle.PicklingError(
            f"{name}: one of its kernels or rules cannot be pickled ({error}); "
            "define that at the top level of a module that the workers can import"
        ) from error
    finally:
        _packing.names = outer
    has_names = any(len(kernel) > 4 for entry in entries for kernel in entry["kernels"])
    return bytes([_FORMAT if has_names else 1]) + file.getvalue()


def unpack(name: str, packed: bytes) -> Op:
    """The packed op, which takes its name here. An op that held the name keeps its functions."""
    if packed[0] > _FORMAT:
        raise ValueError(f"{name}: this op was pickled in format {packed[0]}; upgrade minphi")
    if not (family := _current(packed)):
        entries = pickle.loads(packed[1:])  # outside the lock, since it may import users' modules
        with _lock:
            family = _current(packed) or _adopt(entries, packed)
    return next(op for op in family if op.name == name)


def _current(packed: bytes) -> list[Op]:
    family = _unpacked.get(packed, {})
    if any(op.kernels is not kernels or op.retirement for op, kernels in family.items()):
        return []
    KernelFactory.publish(family)
    return list(family)


def _adopt(entries: list[Entry], packed: bytes) -> list[Op]:
    """Kernels that were registered here for the same definition stay beneath the packed ones."""
    ops = list(map(_op, entries))
    alike = []
    for op in ops:
        holder = KernelFactory.op(op.name) if op.name in KernelFactory else None
        if holder and holder.origin == BUILT_IN:
            KernelFactory.check_name(op)
        if holder and (holder.entry(), holder.identity()) == (op.entry(), op.identity()):
            if isinstance(formula := holder.formula, UserFormulaKernel):
                formula.keep_values()  # which are the packed ones now, and must stay so
            op.kernels = _beneath([k for k in holder.kernels if not k.replaceable], op.kernels)
            alike += [] if holder.packed else [holder]
    if is_defined_here := len(alike) == len(ops):  # so this process's functions get the kernels too
        for op, holder in zip(ops, alike, strict=True):
            holder.kernels = op.kernels
        ops = alike
    for op in ops:
        op.packed = None if is_defined_here else packed
    link(ops)
    RULES.update(rule for entry in entries for rule in entry["rules"].items())
    KernelFactory.publish(ops)
    KernelFactory.invalidate()
    return list(_unpacked.add(packed, {op: op.kernels for op in ops}))


def _beneath(local: list[Kernel], packed: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    """A kernel that both have is kept once, or a hand-over would run it twice."""

    def identity(kernel: Kernel) -> object:
        # Without its directory, since that may differ between machines.
        return kernel.key.slot, kernel.name or os.path.basename(kernel.source), not kernel.function

    twins = {
        identity(kernel) for kernel in packed if not isinstance(kernel.function, PlannedKernel)
    }
    own = set(map(identity, local)) & twins
    packed = tuple(replace(kernel, replaceable=identity(kernel) not in own) for kernel in packed)
    return *[kernel for kernel in local if identity(kernel) not in twins], *packed


def _family(op: Op) -> Iterator[Op]:
    while op.forward_op:
        op = op.forward_op
    waiting = [op]
    while waiting:
        yield (op := waiting.pop())
        unlisted = [other for other in KernelFactory.ops() if other.forward_op is op]
        waiting += dict.fromkeys([*op.gradient_ops, *unlisted])


def _entry(op: Op) -> Entry:
    """Plain data and users' functions alone, so that a later release can read it."""
    origin, rule = op.origin, RULES.get(op.infer_meta)
    kernels, parts_of = [], cache(UserFormulaKernel.parts)
    for kernel in op.kernels:
        code, key = kernel.function, kernel.key
        if origin != BUILT_IN or code:
            parts = parts_of(code) if isinstance(code, UserFormulaKernel) else code
            names = key.backend, key.layout.value, key.dtype
            named = (
                kernel.name,
                *[one and one.function for one in (kernel.when, kernel.default_when)],
            )
            kernels.append(
                (names, kernel.source, parts, kernel.capturable, *named * bool(kernel.name))
            )
    return {
        "op": {"name": op.name} if origin == BUILT_IN else asdict(op),
        "origin": tuple(origin),
        "rules": {op.infer_meta: rule} if rule and not is_built_in(rule) else {},
        "kernels": kernels,
    }


def _op(entry: Entry) -> Op:
    fields = entry["op"]
    if "attributes" in fields:
        op = Op(**fields | {"attributes": tuple(Attribute(**a) for a in fields["attributes"])})
    else:  # a built-in one
        op = replace(KernelFactory.op(fields["name"]))
    op.origin, formulas = Origin(*entry["origin"]), dict[str, UserFormulaKernel]()
    for key, source, code, capturable, *named in entry["kernels"]:
        if isinstance(code, tuple):
            code = formulas.setdefault(source, UserFormulaKernel(op.name, *code))
        name, *functions = named or [""]
        conditions = [function and Condition(function) for function in functions]
        op.kernels += (
            Kernel(op.name, KernelKey(*key), source, code, capturable, True, name, *conditions),
        )
    return op
