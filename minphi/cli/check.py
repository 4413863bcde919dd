"""`minphi check`."""

import textwrap
from argparse import Namespace

import numpy as np

from minphi.cli.inputs import call_arguments
from minphi.core.devices import backend_names, get_backend, known_backend, unusable_reason
from minphi.core.dtypes import FLOATS
from minphi.core.factory import KernelFactory
from minphi.core.listing import list_kernels
from minphi.core.text import printable
from minphi.eager.by_name import op_named
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import to_tensor
from minphi.testing.cases import NeedsExampleError, random_array
from minphi.testing.check import check_op
from minphi.testing.harness import Values

_COPY_SIZES = (1, 1000, (1 << 20) + 3)


def run(options: Namespace) -> int:
    backend = options.backend and known_backend(options.backend, "--backend")
    if backend:
        get_backend(backend.lower())
    reasons = {name: unusable_reason(name) for name in ([backend] if backend else backend_names())}
    for name, reason in reasons.items():
        if reason:
            _report("skipped", name, reason)
    if options.op:
        op = op_named(options.op)[0]
        positional, named = call_arguments(op, options.arguments, "cpu", "float64")
        args = [_filled(value, seed) for seed, value in enumerate(positional)]
        attrs = {name: _filled(value, seed) for seed, (name, value) in enumerate(named.items(), 50)}
        return int(not _check(options.op, backend, args, attrs))

    usable = [name for name, reason in reasons.items() if not reason]
    passed = [_check_copies(name) for name in usable]
    served = {record.op for name in usable for record in list_kernels(backend=name)}
    covered = {gradient for name in served for gradient in KernelFactory.op(name).backward}
    for name in KernelFactory:
        if name in served - covered:
            try:
                passed.append(_check(name, backend, [], {}))
            except NeedsExampleError as error:
                _report("skipped", name, str(error))
    if others := len(KernelFactory) - len(served):
        print(f"{others} ops have no kernel here; see `minphi kernels --matrix`")
    return int(not all(passed))


def _check(op: str, backend: str | None, args: list[object], attrs: Values) -> bool:
    try:
        records = check_op(op, *args, backend=backend, **attrs)
    except AssertionError as error:
        return _report("FAILED", op, "\n" + textwrap.indent(str(error), "    "))
    ops = ", ".join(dict.fromkeys(record.op for record in records))
    return _report("ok", op, f"{len(records)} kernels of {ops}")


def _check_copies(backend: str) -> bool:
    """Fallback needs no more of a backend than this."""
    random = np.random.default_rng(0)
    sent = [random.integers(256, size=size, dtype=np.uint8) for size in _COPY_SIZES]
    try:
        tensors = [to_tensor(array.copy(), backend) for array in sent]
        intact = all(map(np.array_equal, (tensor.numpy() for tensor in tensors), sent))
    except Exception as error:
        return _report("FAILED", backend, f"a copy raises {error!r}")
    if intact:
        return _report("ok", backend, "copies to the device and back")
    return _report("FAILED", backend, "bytes copied to the device and back have changed")


def _filled(value: object, seed: int) -> object:
    if not isinstance(value, TensorSpec):
        return value
    array = random_array(value.shape, seed)
    values = array if value.dtype in FLOATS else np.abs(array * 2) - 1
    return np.asarray(values).astype(value.dtype)


def _report(verdict: str, subject: str, detail: str) -> bool:
    print("\n".join(map(printable, f"{verdict:8}{subject}: {detail}".split("\n"))), flush=True)
    return verdict != "FAILED"
