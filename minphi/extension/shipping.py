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
from minphi.core.derived import derived_gradient, descendants, fill_gradients
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, PlannedKernel
from minphi.core.keys import KernelKey
from minphi.core.locks import module_lock
from minphi.core.op import BUILT_IN, Op, Origin, link
from minphi.infermeta import RULES, is_built_in
from minphi.kernels.functions import UserFormulaKernel

_FORMAT = 2  # which adds named kernels, derived gradients and more of an op's fields
Entry: TypeAlias = dict[str, Any]  # one op, as it is pickled
Row: TypeAlias = tuple[Any, ...]  # one kernel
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
        Pickler(file := io.BytesIO(), protocol=5).dump(list(map(_entry, family)))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise pickle.PicklingError(
            f"{name}: one of its kernels or rules cannot be pickled ({error}); "
            "define that at the top level of a module that the workers can import"
        ) from error
    finally:
        _packing.names = outer
    return bytes([_FORMAT]) + file.getvalue()


def unpack(name: str, packed: bytes) -> Op:
    """The packed op, which takes its name here. An op that held the name keeps its functions."""
    if packed[0] > _FORMAT:
        raise ValueError(f"{name}: this op was pickled in format {packed[0]}; upgrade minphi")
    if not (family := _current(packed)):
        entries = pickle.loads(packed[1:])  # outside the lock, since it may import users' modules
        with _lock:
            family = _current(packed) or _adopt(entries, packed)
    return _member(name, {op.name: op for op in family})


def _member(name: str, family: dict[str, Op]) -> Op:
    op = family.get(name) or derived_gradient(_member(name.removesuffix("_grad"), family))
    assert op
    return op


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
        if op.origin == BUILT_IN:
            holder = KernelFactory.built_in[op.name]
        elif holder and holder.origin == BUILT_IN:
            KernelFactory.check_name(op)
        if holder and (holder.entry(), holder.identity()) == (op.entry(), op.identity()):
            op.kernels = _beneath(_local_kernels(holder, op.code), op.kernels)
            alike += [] if holder.packed else [holder]
    if is_defined_here := len(alike) == len(ops):  # so this process's functions get the kernels too
        for op, holder in zip(ops, alike, strict=True):
            KernelFactory.set_kernels(holder, op.kernels)
        ops = alike
    for op in ops:
        op.packed = None if is_defined_here else packed
    link(ops)
    _derive(dict(zip(ops, entries, strict=True)))
    RULES.update(rule for entry in entries for rule in entry["rules"].items())
    KernelFactory.publish(ops)
    KernelFactory.invalidate()
    return list(_unpacked.add(packed, {op: op.kernels for op in ops}))


def _local_kernels(holder: Op, packed: PlannedKernel | None) -> list[Kernel]:
    """The oldest formula defines the op, so one that differs from the packed must go."""
    kernels, own = [k for k in holder.kernels if not k.replaceable], holder.code
    if not (own and packed and own.is_users):
        return kernels
    if own.fingerprint() != packed.fingerprint():
        return [kernel for kernel in kernels if not kernel.is_users_formula]
    own.keep_values()  # which are the packed ones now, and must stay so
    return kernels


def _derive(entries: dict[Op, Entry]) -> None:
    """Derived ops and kernels are not packed. Users' kernels for those ops are."""
    filled = [op for op, entry in entries.items() if entry.get("is_filled")]
    if any(not any(kernel.is_derived for kernel in op.kernels) for op in filled):
        fill_gradients(filled[0].root, filled)
    for op, entry in entries.items():
        for rows in entry.get("derived", ()):
            if derived := derived_gradient(op):
                local = [kernel for kernel in derived.kernels if not kernel.replaceable]
                KernelFactory.set_kernels(op := derived, _beneath(local, _kernels(derived, rows)))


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
    derived = list(map(_rows, descendants(op)))
    while derived and not derived[-1]:  # so that the bytes do not depend on what has been derived
        derived.pop()
    return {
        "op": {"name": op.name} if origin == BUILT_IN else asdict(op),
        "origin": tuple(origin),
        "rules": {op.infer_meta: rule} if rule and not is_built_in(rule) else {},
        "kernels": _rows(op),
        "is_formula": op.is_formula,
        "is_filled": any(kernel.is_derived for kernel in op.kernels),
        "derived": derived,
    }


def _rows(op: Op) -> list[Row]:
    rows: list[Row] = []
    parts_of = cache(lambda code: (code.function(), code.names, *[True] * code.along_rows))
    for kernel in op.kernels:
        code, key = kernel.function, kernel.key
        if (op.origin != BUILT_IN or code) and not kernel.is_derived:
            parts = parts_of(code) if isinstance(code, UserFormulaKernel) else code
            names = key.backend, key.layout.value, key.dtype
            named = kernel.name, *[c and c.function for c in (kernel.when, kernel.default_when)]
            rows.append(
                (names, kernel.source, parts, kernel.capturable, *named * bool(kernel.name))
            )
    return rows


def _op(entry: Entry) -> Op:
    fields = entry["op"]
    # In format 1 only `elementwise` made formulas, and those had no in-place form.
    is_formula = entry.get("is_formula", any(type(row[2]) is tuple for row in entry["kernels"]))
    if is_formula and not fields["forward"]:
        fields = {"inplace_pairs": ((fields["inputs"][0], "out"),)} | fields
    if "attributes" in fields:
        op = Op(**fields | {"attributes": tuple(Attribute(**a) for a in fields["attributes"])})
    else:
        op = replace(KernelFactory.built_in[fields["name"]])
    op.origin, op.is_formula = Origin(*entry["origin"]), is_formula
    op.kernels = _kernels(op, entry["kernels"])
    return op


def _kernels(op: Op, rows: list[Row]) -> tuple[Kernel, ...]:
    kernels, formulas = [], dict[str, UserFormulaKernel]()
    for key, source, code, capturable, *named in rows:
        if isinstance(code, tuple):
            formula = UserFormulaKernel(op.name, code[0], code[1], bool(op.forward), *code[2:])
            code = formulas.setdefault(source, formula)
        name, *functions = named or ["", None, None]
        when, default_when = [function and Condition(function) for function in functions]
        kernels.append(
            Kernel(
                op.name, KernelKey(*key), source, code, capturable, True, name, when, default_when
            )
        )
    return tuple(kernels)
