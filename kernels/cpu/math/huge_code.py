"""The sine, cosine or tangent of a huge angle, in a loop that still vectorises.

Reducing such an angle takes up to a thousand bits of pi, which is too slow for every element, and a
branch would keep the loop scalar. So the branch is in a function that also has vector forms. LLVM's
vectoriser calls the one of its width, which tests all lanes at once and is then inlined.
"""

from collections.abc import Callable
from typing import TypeAlias

from llvmlite import ir

from minphi.kernels.compile.builder_code import F64, I64, Expr, Function, call_function
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.cpu.math.real_code import (
    PI,
    bits,
    exact_product,
    exact_sum,
    fabs,
    fma,
    is_double,
    limits,
    words,
)

# Writes a function of x, given that |x| = n pi / 2 + r + low. It takes x, n's low bits, r and low.
Reduced: TypeAlias = Callable[[Expr, Expr, Expr, Expr], Expr]
PREFIX = "minphi.huge.f"
# Speculatable, or a call under a condition would need forms with a mask.
_PURE = "nounwind willreturn speculatable memory(none)"
_TWO_OVER_PI = int(  # times 2^1162, by mpmath
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e9"
    "09374b801924bba827464873f877ac72c4a69cfba208d7d4baed1213a671c09ad17df904e"
    "64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603fbcbc462d6829b47db4d9fb3c9f"
    "2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e35742158",
    16,
)


def _window(shift: Expr) -> Expr:
    """192 bits of 2 / pi, from a table. LLVM would take long to compile a shift of the whole."""
    b, kind = shift.builder, ir.ArrayType(I64, 19)
    table = ir.GlobalVariable(b.module, kind, "minphi.two_over_pi")
    table.initializer = kind([(_TWO_OVER_PI >> 64 * i) % 2**64 for i in range(kind.count)])
    table.linkage, table.global_constant = "linkonce_odr", True
    start = Expr(b, b.gep(table, [I64(0), (shift >> 6).value]))
    pairs = [(start[i + 1].value, start[i].value) for i in range(3)]
    parts = [Expr(b, call_function(b, "llvm.fshr.i64", I64, *two, shift.value)) for two in pairs]
    low, middle, high = (part.cast("zext", ir.IntType(192)) for part in parts)
    return low | middle << 64 | high << 128


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Payne and Hanek's way: only a window on 2 / pi bears on the quadrant and on r."""
    pattern = bits(fabs(x))
    window = _window(2047 - (pattern >> 52))
    turns = window * (pattern & (2**52 - 1) | 2**52).cast("zext", window.type)
    turns += 2**189  # two bits of whole quarter turns, now to the nearest, and 190 of a fraction
    first, second, third = (
        ((turns >> 190 - n).cast("trunc", I64) & (2**48 - 1)).cast("sitofp", F64) * 2.0**-n
        for n in (48, 96, 144)
    )
    (part, part_low), (right, right_low) = exact_sum(first - 0.5, second), words(x, PI / 2)
    r, low = exact_product(part, right)
    low = fma(part_low + third, right, fma(part, right_low, low))
    return (turns >> 190).cast("trunc", I64), *exact_sum(r + (x - x), low)  # NaN, for infinity


def unless_huge(name: str, x: Expr, result: Expr, write: Reduced) -> Expr:
    """A huge angle goes to a float64 function. As an argument, it lets all three share the forms.

    For float32 that is the C library's, which needs no compiling. For float64 it is ours, since
    glibc's loses four bits next to a multiple of pi / 2.
    """
    if is_double(x):
        function = Function(x.builder.module, f"minphi.huge.{name}", [F64], F64)
        (angle,), exact = function.arguments, function.definition
        function.leave(write(angle, *_reduced(angle)))
        exact.linkage = "linkonce_odr"
    else:
        exact = ir.Function(x.builder.module, ir.FunctionType(F64, [F64]), name)
    callee = f"{PREFIX}{limits(x).bits}"
    return Expr(x.builder, call_function(x.builder, callee, x.type, x.value, result.value, exact))


def _widths(size: int) -> list[int]:
    """A whole register, and the half that some CPUs prefer. Each form costs time to compile."""
    register = 512 if has_feature("avx512f") else 256 if has_feature("avx") else 128
    return [part // size for part in (register, register // 2) if part > size]


def definitions(size: int) -> str:
    """The text of what `unless_huge` calls."""
    callee, widths = f"{PREFIX}{size}", _widths(size)
    kind, limit = ("double", 2.0**49) if size == 64 else ("float", 2.0**20)
    widen, narrow = ("bitcast", "bitcast") if size == 64 else ("fpext", "fptrunc")
    forms = ",".join(f"_ZGV_LLVM_N{n}vvu_{callee}({callee}.{n})" for n in widths)
    kept = ", ".join([f"ptr @{callee}", *(f"ptr @{callee}.{n}" for n in widths)])
    text = f"""
@llvm.compiler.used = appending global [{len(widths) + 1} x ptr] [{kept}], section "llvm.metadata"
define linkonce_odr {kind} @{callee}({kind} %x, {kind} %result, ptr %exact) noinline {_PURE}
    "vector-function-abi-variant"="{forms}" {{
  %size = call {kind} @llvm.fabs.f{size}({kind} %x)
  %is_huge = fcmp ogt {kind} %size, {limit}
  br i1 %is_huge, label %huge, label %usual
usual:
  ret {kind} %result
huge:
  %wide = {widen} {kind} %x to double
  %answer = call double %exact(double %wide) nounwind willreturn memory(none)
  %narrow = {narrow} double %answer to {kind}
  ret {kind} %narrow
}}"""
    for n in widths:
        vector = f"<{n} x {kind}>"
        text += f"""
define linkonce_odr {vector} @{callee}.{n}({vector} %x, {vector} %result, ptr %exact)
    alwaysinline {_PURE} {{
start:
  %size = call {vector} @llvm.fabs.v{n}f{size}({vector} %x)
  %is_huge = fcmp ogt {vector} %size, splat ({kind} {limit})
  %any = call i1 @llvm.vector.reduce.or.v{n}i1(<{n} x i1> %is_huge)
  %is_rare = call i1 @llvm.expect.i1(i1 %any, i1 false)
  br i1 %is_rare, label %huge, label %usual
usual:
  ret {vector} %result
huge:
  %mended = call {vector} @{callee}.{n}.lanes({vector} %x, {vector} %result, ptr %exact)
  ret {vector} %mended
}}
define linkonce_odr {vector} @{callee}.{n}.lanes({vector} %x, {vector} %result, ptr %exact)
    noinline {_PURE} {{
start:
  br label %lane
lane:
  %i = phi i32 [0, %start], [%next, %lane]
  %before = phi {vector} [%result, %start], [%after, %lane]
  %x_i = extractelement {vector} %x, i32 %i
  %result_i = extractelement {vector} %result, i32 %i
  %mended = call {kind} @{callee}({kind} %x_i, {kind} %result_i, ptr %exact)
  %after = insertelement {vector} %before, {kind} %mended, i32 %i
  %next = add i32 %i, 1
  %is_last = icmp eq i32 %next, {n}
  br i1 %is_last, label %done, label %lane
done:
  ret {vector} %after
}}"""
    return text
