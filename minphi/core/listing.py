"""The registry as a flat list."""

from minphi.core.devices import backend_names, import_plugin, known_backend
from minphi.core.dtypes import as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.kernel import KernelRecord, live
from minphi.core.keys import as_layout


def list_kernels(
    op: str | None = None, backend: object = None, layout: object = None, dtype: object = None
) -> list[KernelRecord]:
    """The registered kernels that match every given filter.

    It imports plug-ins, to learn their kernels, but opens no device and compiles nothing.
    """
    filters: dict[str, str] = {}
    if backend is not None:
        filters["backend"] = known_backend(backend, "list_kernels")
    if layout is not None:
        filters["layout"] = as_layout(layout, "list_kernels")
    if dtype is not None:
        filters["dtype"] = as_dtype(dtype, "list_kernels").name
    for name in [filters["backend"]] if backend is not None else backend_names():
        import_plugin(name)
    names = KernelFactory if op is None else [KernelFactory.op(op).name]
    kernels = [kernel for name in names for kernel in live(KernelFactory.op(name).kernels)]
    return [k.record for k in kernels if filters.items() <= vars(k.record).items()]
