"""The CPU's kernel for a list: it puts each item's words together, and calls its driver."""

from llvmlite import ir

from minphi.kernels.compile.builder_code import I8, I32, I64, VOID, Function
from minphi.kernels.compile.cpu import ENTRY, Source
from minphi.kernels.cpu.map.lists import Header, Unit
from minphi.kernels.cpu.words import COUNT, OPERANDS


def build(_: None) -> Source:
    f = Function(ir.Module(), ENTRY, [I64.as_pointer(), I32])
    header = Header(*[f.arguments[0][i] for i in range(len(Header._fields))])
    first = header.firsts.pointer_to(I64).at(f.arguments[1].cast("sext", I64))
    words = f.array(I64, OPERANDS + header.width + 1 + header.most_bytes // 8)
    scratch = words.at(OPERANDS + header.width)
    words[COUNT], scratch[0] = header.width, 0
    with f.range(first[0], first[1]) as number:
        row = header.units.pointer_to(I64).at(number * len(Unit._fields))
        unit = Unit(*[row[i] for i in range(len(Unit._fields))])
        operands = header.operands + unit.item * header.width * 8
        for target, source, nbytes in (
            (words.at(OPERANDS), operands, header.width * 8),
            (scratch.at(1), unit.constants, unit.nbytes),
        ):
            f.call("memcpy", I8.as_pointer(), target, source.pointer_to(I8), nbytes)
        f.call(unit.driver, VOID, words, unit.task.cast("trunc", I32))
    f.leave()
    return Source((str(f.module),))
