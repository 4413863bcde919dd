"""`build`: from a function and its examples to a program."""

from minphi.core.op import Array, Function
from minphi.eager.traced import check_function
from minphi.static.program import Program


def build(f: Function, *examples: Array, reuse_outputs: bool = False, fuse: bool = True) -> Program:
    """Traces `f` once, on arrays or TensorSpecs, and plans its kernels and memory. Nothing runs.

    With `reuse_outputs`, each call writes its results where the last one did. With `fuse`,
    neighbouring elementwise steps run as one kernel.
    """
    check_function("build", f)
    return Program(f, examples, reuse_outputs, fuse)
