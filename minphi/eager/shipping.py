"""What users have added to an op, as bytes from which another process can add the same."""

import io
import pickle
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from types import ModuleType
from typing import Any

from minphi.core.factory import BUILT_IN, KernelFactory, Origin
from minphi.core.kernel import Kernel
from minphi.core.keys import KernelKey
from minphi.core.opdef import Attribute, OpDef
from minphi.infermeta import RULES
from minphi.kernels.elementwise import UserFormulaKernel

_FORMAT = 1
# For each op that came from bytes: those bytes, and the kernels that it then had.
_unpacked: dict[str, tuple[bytes, tuple[Kernel, ...]]] = {}
_lock = threading.RLock()


class _Packing(threading.local):
    names: frozenset[str] = frozenset()  # since a kernel may refer to its own op


_packing = _Packing()


def pack(name: str) -> bytes:
    """The op, its forward and backward ops, and their kernels and shape rules."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # A formula's view of a module holds values that the module may no longer have.
            if type(value) is ModuleType and sys.modules.get(value.__name__) is not value:
                return (
                    ModuleType,
                    (value.__name__,),
                    {k: v for k, v in vars(value).items() if k != "__builtins__"},
                )
            return super().reducer_override(value)

    outer, family = _packing.names, list(_family(name))
    if name in outer:
        return b""
    _packing.names |= {op.name for op in family}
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


def unpack(name: str, packed: bytes) -> None:
    """Makes this process's op the packed one. Kernels that were registered here stay beneath."""
    if not packed or _is_current(name, packed):
        return
    if packed[0] > _FORMAT:
        raise ValueError(f"{name}: this op was pickled in format {packed[0]}; upgrade minphi")
    entries = pickle.loads(packed[1:])  # outside the lock, since it may import users' modules
    with _lock:
        if _is_current(name, packed):
            return
        RULES.update(rule for entry in entries for rule in entry["rules"].items())
        ops = {_definition(entry): Origin(*entry["origin"]) for entry in entries}
        KernelFactory.adopt(ops, [kernel for entry in entries for kernel in _kernels(entry)])
        _unpacked.update({op.name: (packed, KernelFactory.history(op.name)) for op in ops})


def was_unpacked(name: str) -> bool:
    return name in _unpacked and _is_current(name, _unpacked[name][0])


def _is_current(name: str, packed: bytes) -> bool:
    return name in KernelFactory and _unpacked.get(name) == (packed, KernelFactory.history(name))


def _family(name: str) -> Iterator[OpDef]:
    op = KernelFactory.op(name)
    while op.forward:
        op = KernelFactory.op(op.forward)
    waiting = [op]
    while waiting:
        yield (op := waiting.pop())
        waiting += [
            KernelFactory.op(n) for n in KernelFactory if KernelFactory.op(n).forward == op.name
        ]


def _entry(op: OpDef) -> dict[str, Any]:
    """Plain data and users' functions alone, so that a later release can read it."""
    origin, rule = KernelFactory.origin(op.name), RULES.get(op.infer_meta)
    kernels, parts_of = [], cache(UserFormulaKernel.parts)
    for kernel in KernelFactory.history(op.name):
        code, key = kernel.function, kernel.key
        if origin != BUILT_IN or code:
            parts = parts_of(code) if isinstance(code, UserFormulaKernel) else code
            kernels.append(
                (
                    (key.backend, key.layout.value, key.dtype),
                    kernel.source,
                    parts,
                    kernel.capturable,
                )
            )
    return {
        "op": {"name": op.name} if origin == BUILT_IN else asdict(op),
        "origin": tuple(origin),
        "rules": {op.infer_meta: rule} if rule and rule.__module__ != "minphi.infermeta" else {},
        "kernels": kernels,
    }


def _definition(entry: dict[str, Any]) -> OpDef:
    fields = entry["op"]
    if "attributes" not in fields:
        return KernelFactory.op(fields["name"])
    return OpDef(**fields | {"attributes": tuple(Attribute(**a) for a in fields["attributes"])})


def _kernels(entry: dict[str, Any]) -> Iterator[Kernel]:
    name, formulas = entry["op"]["name"], dict[Any, UserFormulaKernel]()
    for key, source, code, capturable in entry["kernels"]:
        if isinstance(code, tuple):
            code = formulas.setdefault(source, UserFormulaKernel(name, *code))
        yield Kernel(name, KernelKey(*key), source, code, capturable, inherited=True)
