"""Which calls a backend serves itself, which fall back, and which fail."""

from minphi.core.devices import backend_names, import_plugin, known_backend
from minphi.core.dtypes import DTYPES, as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.keys import KernelKey, Layout
from minphi.core.selection import Request, select


def coverage(
    op: str | None = None, backend: object = None, dtype: object = None
) -> dict[str, dict[str, dict[str, str]]]:
    """Backend -> op -> dtype -> "native", "fallback" or "missing", whatever the shapes."""
    backends = backend_names() if backend is None else [known_backend(backend, "coverage")]
    broken = {name for name in backends if not import_plugin(name)}
    ops = list(KernelFactory) if op is None else [KernelFactory.op(op).name]
    dtypes = list(DTYPES) if dtype is None else [as_dtype(dtype, "coverage").name]
    return {
        b: {o: {d: "missing" if b in broken else _status(o, b, d) for d in dtypes} for o in ops}
        for b in backends
    }


def _status(op: str, backend: str, dtype: str) -> str:
    key = KernelKey(backend, Layout.NCHW, dtype)
    selection = select(Request(op, KernelFactory.op(op).kernels, key, has_rank_four=True))
    return "fallback" if selection.is_fallback else "native" if selection.kernel else "missing"
