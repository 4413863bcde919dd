"""Users' specs. They pass through the same parser and emitter as the built-in one."""

import os
from collections.abc import Sequence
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

if TYPE_CHECKING:
    from minphi.codegen.spec import OpSpec

SpecPath = str | os.PathLike[str]


def load_ops(path: SpecPath, *more_paths: SpecPath) -> ModuleType:
    """Registers every op of a spec, or none, and returns a module of their functions.

    Several files are read as one spec. Loading a file again replaces its ops.
    """
    from minphi.codegen.emit import variable_of

    specs, module = _checked([path, *more_paths])
    for op, spec in zip(module._OPS, specs, strict=True):
        op.origin = Origin(os.path.realpath(spec.file), spec.lines[""])
    try:
        ops = KernelFactory.define(module._OPS, kernels_of(module._KERNELS), whole_files=True)
    except ValueError as error:
        raise SpecError(str(error)) from None
    functions: dict[str, OpFunction] = {}
    for op, spec in zip(ops, specs, strict=True):
        setattr(module, variable_of(spec), op)
        functions |= {name: OpFunction.of(op, getattr(module, name)) for name in spec.functions}
    return restore_module(Path(path).stem, dict(sorted(functions.items())))


def generate_module(paths: Sequence[SpecPath]) -> str:
    """The source of a module that registers the spec's ops when it is imported."""
    from minphi.codegen.emit import emit_module

    return emit_module(_checked(paths)[0])


def _checked(paths: Sequence[SpecPath]) -> tuple[Sequence["OpSpec"], ModuleType]:
    # Imported late, so that programs with no spec of their own do not load PyYAML.
    from minphi.codegen.document import read_text
    from minphi.codegen.emit import emit_module
    from minphi.codegen.links import link
    from minphi.codegen.spec import parse_entries

    for path in paths:
        if not isinstance(path, str | os.PathLike) or "\n" in str(path):
            raise TypeError(f"load_ops: got {path!r:.60}; pass the path of a YAML file")
    specs = link(op for path in paths for op in parse_entries(read_text(Path(path)), str(path)))
    module = ModuleType("")
    del module.__name__  # or torch.compile would try to import it
    exec(compile(emit_module(specs, registers=False), f"<{paths[0]}>", "exec"), vars(module))
    for spec, op in zip(specs, module._OPS, strict=True):
        _check_names(spec, op)
    return specs, module


def _check_names(spec: "OpSpec", op: Op) -> None:
    """Rules, backends, layouts and dtypes, of which the parser knows nothing."""
    where: str | int = "infer_meta"
    try:
        check_rule(op)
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


def _check_distinct(kernels: Sequence[Kernel]) -> None:
    holders: dict[object, Kernel] = {}
    for kernel in kernels:
        if (holder := holders.setdefault((kernel.key.slot, kernel.name), kernel)) is not kernel:
            raise ValueError(
                f"{holder.source} and {kernel.source} both serve {kernel.key}; keep one"
            )
