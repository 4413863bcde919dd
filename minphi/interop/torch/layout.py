"""A tensor's shape, strides, dtype and device, in a form that is quick to make and hash."""

from collections.abc import Callable

import torch

from minphi.backends.dlpack import describer
from minphi.core.op import Array

# A view of a freed storage has its offset for an address, so only a low one needs a closer look.
LOW_ADDRESS = 1 << 40


def layout_reader(has_no_memory: Callable[[Array], bool]) -> Callable[[Array], object]:
    """It gives None for a tensor that a kernel cannot address."""

    def read(tensor: Array) -> object:
        try:
            if tensor.is_meta or (tensor.data_ptr() < LOW_ADDRESS and has_no_memory(tensor)):
                return None
            strides = tensor.is_contiguous() or tensor.stride()
            return tensor.shape, strides, tensor.dtype, tensor.get_device()
        except RuntimeError:  # it is sparse or nested
            return None

    if not (describe := describer(torch.Tensor)):  # before torch 2.11
        return read
    from minphi.kernels.cpu.entry import python_function  # or `import torch` would load LLVM

    # One native call takes the place of all those. It leaves to `read` what torch will
    # not describe, low addresses, and the byte-sized dtypes, of which several share a DLPack code.
    builder = "minphi.kernels.cpu.describe_code:build"
    return python_function(builder, LOW_ADDRESS, (describe, read))
