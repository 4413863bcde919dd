"""The built-in names and keys of the first release. This list never grows.

A program written for that release may use any other name or key itself, so those yield to it.
"""

from minphi.core.keys import KernelKey

_WITH_GRADIENTS = """lerp kthvalue add subtract multiply divide elementwise_pow maximum minimum
    fmax fmin abs sum cast"""
RESERVED_NAMES = frozenset(
    ["lerp_weight_grad", *[n + end for n in _WITH_GRADIENTS.split() for end in ("", "_grad")]]
)
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def is_reserved_key(op: str, key: KernelKey) -> bool:
    """Of a built-in kernel."""
    return op in RESERVED_NAMES and (key.dtype in _DTYPES or op.startswith("cast"))
