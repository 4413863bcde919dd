"""Leaves the sine, cosine or tangent of a huge angle to the C library, in a loop that vectorises.

Reducing such an angle takes up to a thousand bits of pi, which is too slow for every element, and a
branch would keep the loop scalar. So the branch is in a function that also has vector forms. LLVM's
vectoriser calls the one of its width, which tests all lanes at once.
"""

from llvmlite import ir

from minphi.kernels.compile.builder_code import F64, Expr, call_function
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.cpu.math.real_code import limits

PREFIX = "minphi.huge.f"
# Speculatable, or a call under a condition would need forms with a mask.
_PURE = "nounwind willreturn speculatable memory(none)"


def unless_huge(name: str, x: Expr, result: Expr) -> Expr:
    """The C function is an argument, so that a kernel compiles one set of forms for all three."""
    exact = ir.Function(x.builder.module, ir.FunctionType(F64, [F64]), name)
    callee = f"{PREFIX}{limits(x).bits}"
    return Expr(x.builder, call_function(x.builder, callee, x.type, x.value, result.value, exact))


def _widths(bits: int) -> list[int]:
    """A whole register, and the half that some CPUs prefer. Each form costs time to compile."""
    register = 512 if has_feature("avx512f") else 256 if has_feature("avx") else 128
    return [size // bits for size in (register, register // 2) if size > bits]


def definitions(bits: int) -> str:
    """The text of what `unless_huge` calls."""
    callee, widths = f"{PREFIX}{bits}", _widths(bits)
    kind, limit = ("double", 2.0**49) if bits == 64 else ("float", 2.0**20)
    widen, narrow = ("bitcast", "bitcast") if bits == 64 else ("fpext", "fptrunc")
    forms = ",".join(f"_ZGV_LLVM_N{n}vvu_{callee}({callee}.{n})" for n in widths)
    kept = ", ".join([f"ptr @{callee}", *(f"ptr @{callee}.{n}" for n in widths)])
    text = f"""
@llvm.compiler.used = appending global [{len(widths) + 1} x ptr] [{kept}], section "llvm.metadata"
define linkonce_odr {kind} @{callee}({kind} %x, {kind} %result, ptr %exact) noinline {_PURE}
    "vector-function-abi-variant"="{forms}" {{
  %size = call {kind} @llvm.fabs.f{bits}({kind} %x)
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
define linkonce_odr {vector} @{callee}.{n}({vector} %x, {vector} %result, ptr %exact) {_PURE} {{
start:
  %size = call {vector} @llvm.fabs.v{n}f{bits}({vector} %x)
  %is_huge = fcmp ogt {vector} %size, splat ({kind} {limit})
  %any = call i1 @llvm.vector.reduce.or.v{n}i1(<{n} x i1> %is_huge)
  br i1 %any, label %lane, label %usual
usual:
  ret {vector} %result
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
