"""The C function behind `interop.torch.layout`: an array's DLPack description, as bytes."""

from llvmlite import ir

from minphi.kernels.compile.builder_code import I8, I32, I64, VOID, Function
from minphi.kernels.compile.cpu import ENTRY, Source

# A DLTensor's words. The third holds the rank, and then the dtype's code, bits and lanes.
_DATA, _DEVICE, _RANK_AND_DTYPE, _SHAPE, _STRIDES, _OFFSET, _WORDS = range(7)


def build(low_address: int) -> Source:
    """Its `self` holds the address of the producer's function, and what to call for the rest."""
    pointer = I8.as_pointer()
    f = Function(ir.Module(), ENTRY, [pointer, pointer.as_pointer(), I64], pointer)
    self, arguments, _count = f.arguments
    address, fallback = (f.call("PyTuple_GetItem", pointer, self, f.constant(i)) for i in (0, 1))
    describe, tensor = f.call("PyLong_AsUnsignedLongLongMask", I64, address), f.array(I64, _WORDS)
    with f.when(f.call(describe, I32, arguments[0], tensor) == 0):
        rank, bits = tensor[_RANK_AND_DTYPE] & 0xFFFFFFFF, tensor[_RANK_AND_DTYPE] >> 40 & 0xFF
        with f.when((bits > 8) & (tensor[_DATA] + tensor[_OFFSET] >= low_address)):
            words = f.array(I64, 2 * rank + 2)
            words[0], words[1] = tensor[_DEVICE], tensor[_RANK_AND_DTYPE]
            with f.range(0, rank, hints=f.scalar_hints()) as axis:
                words[2 * axis + 2] = tensor[_SHAPE].pointer_to(I64)[axis]
                words[2 * axis + 3] = tensor[_STRIDES].pointer_to(I64)[axis]
            f.leave(f.call("PyBytes_FromStringAndSize", pointer, words, 16 * rank + 16))
    f.call("PyErr_Clear", VOID)
    f.leave(f.call("PyObject_CallOneArg", pointer, fallback, arguments[0]))
    return Source((str(f.module),))
