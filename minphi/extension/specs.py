"""Users' specs. They pass through the same parser and emitter as the built-in one."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from minphi.codegen.errors import SpecError
from minphi.core.devices import known_backend
from minphi.core.dtypes import as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, kernels_of
from minphi.core.keys import as_layout
from minphi.core.op import Op, Origin
from minphi.extension.portable import OpFunction, restore_module
from minphi.extension.rules import check_rule
from minphi.infermeta import elementwise
from minphi.infermeta.table import PROMOTES_FROM, rule_named

if TYPE_CHECKING:
    from minphi.codegen.spec import OpSpec

SpecPath = str | os.PathLike[str]


def load_ops(
    path: SpecPath, *more_paths: SpecPath, only: Iterable[str] | None = None, prefix: str = ""
) -> ModuleType:
    """Registers every op of a spec, or none, and returns a module of their functions.

    Several files are read as one spec. Loading a file again replaces its ops.
    `only` names the forward ops to take, with their backward ops. `prefix` goes before each name.
    """
    from minphi.codegen.emit import variable_of

    specs, module = _checked([path, *more_paths], only, prefix)
    for op, spec in zip(module._OPS, specs, strict=True):
        op.origin = Origin(os.path.realpath(spec.file), spec.lines[""], prefix=prefix)
    try:
        ops = KernelFactory.define(
            module._OPS, kernels_of(module._KERNELS), whole_files=only is None
        )
    except ValueError as error:
        raise SpecError(str(error)) from None
    functions: dict[str, OpFunction] = {}
    for op, spec in zip(ops, specs, strict=True):
        setattr(module, variable_of(spec), op)
        functions |= {name: OpFunction.of(op, getattr(module, name)) for name in spec.functions}
    return restore_module(Path(path).stem, dict(sorted(functions.items())))


def generate_module(
    paths: Sequence[SpecPath], only: Iterable[str] | None = None, prefix: str = ""
) -> str:
    """The source of a module that registers the spec's ops when it is imported."""
    from minphi.codegen.emit import emit_module

    return emit_module(_checked(paths, only, prefix)[0])


def _checked(
    paths: Sequence[SpecPath], only: Iterable[str] | None, prefix: str
) -> tuple[Sequence["OpSpec"], ModuleType]:
    # Imported late, so that programs with no spec of their own do not load PyYAML.
    from minphi.codegen.document import read_text
    from minphi.codegen.emit import emit_module
    from minphi.codegen.entries import read_spec

    for path in paths:
        if not isinstance(path, str | os.PathLike) or "\n" in str(path):
            raise TypeError(f"load_ops: got {path!r:.60}; pass the path of a YAML file")
    if not isinstance(prefix, str):
        raise TypeError(f"load_ops: prefix={prefix!r:.60} is not a string; pass one such as 'my_'")
    if not re.fullmatch(r"([A-Za-z][A-Za-z0-9_]*)?", prefix):
        raise SpecError(
            f"prefix={prefix!r:.60} cannot start a name; use a letter, then letters, digits or _"
        )
    names = None if only is None else _listed(only)
    specs = read_spec([(str(path), read_text(Path(path))) for path in paths], names, prefix)
    module = ModuleType("")
    del module.__name__  # or torch.compile would try to import it
    exec(compile(emit_module(specs, registers=False), f"<{paths[0]}>", "exec"), vars(module))
    for spec, op in zip(specs, module._OPS, strict=True):
        _check_names(spec, op)
    return specs, module


def _listed(only: Iterable[str]) -> list[str]:
    """One name may stand for a list of it, as one dtype does in `register_kernel`."""
    names = [only] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"load_ops: only={only!r:.60} is not names; pass a list such as ['relu']")
    if not names:
        raise SpecError("only is empty; name at least one op, or leave it out to take them all")
    return names


def _check_names(spec: "OpSpec", op: Op) -> None:
    """Rules, backends, layouts and dtypes, of which the parser knows nothing."""
    where: str | int = "infer_meta"
    try:
        check_rule(op)
        where = "data_transform"
        _check_uncast(spec, op)
        where = "args"
        for attribute in spec.attributes:
            if attribute.type == "DataType" and attribute.default is not None:
                as_dtype(attribute.default, attribute.name)
        rows = []
        for row in spec.registrations:
            where = row.line
            backend = known_backend(row.backend, "register")
            layout = as_layout(row.layout, "register")
            dtypes = [as_dtype(dtype, "register").name for dtype in row.dtypes]
            rows.append((op.name, backend, layout.value, dtypes, row.impl, row.name))
            _check_distinct(kernels_of(rows))
    except (ValueError, TypeError) as error:
        raise spec.error(where, str(error)) from None


def _check_uncast(spec: "OpSpec", op: Op) -> None:
    promoted = {*op.dtype_from}
    if any(rule_named(name or "") in PROMOTES_FROM for name in (op.infer_meta, spec.forward_rule)):
        promoted = {*op.inputs}
    if rule_named(op.infer_meta) is elementwise.elementwise:
        promoted = {*op.dtype_from, ""}  # even one that has the dtype to itself
    for name in spec.uncast_inputs:
        if name in op.cast_inputs or (name in promoted and len(promoted) > 1):
            raise ValueError(f"skip_transform has {name}, which this op casts; remove it")


def _check_distinct(kernels: Sequence[Kernel]) -> None:
    holders: dict[object, Kernel] = {}
    for kernel in kernels:
        if (holder := holders.setdefault((kernel.key.slot, kernel.name), kernel)) is not kernel:
            raise ValueError(
                f"{holder.source} and {kernel.source} both serve {kernel.key}; "
                "keep one, or name them"
            )
