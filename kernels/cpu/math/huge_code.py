"""Leaves the sine, cosine or tangent of a huge angle to the C library, in a loop that vectorises.

Reducing such an angle takes over a thousand bits of pi, which is too slow for every element, and a
branch would keep the loop scalar. So the branch is in a function that has a form for each width of
vector. LLVM's vectoriser calls the form that it needs, which tests all lanes at once.
"""

from minphi.kernels.compile.builder_code import Expr, call_function
from minphi.kernels.cpu.math.real_code import limits

_WIDTHS = (2, 4, 8, 16)
# Speculatable, or a call under a condition would need forms with a mask.
_PURE = "nounwind willreturn speculatable memory(none)"


def unless_huge(name: str, x: Expr, result: Expr) -> Expr:
    callee = f"minphi.huge.{name}.f{limits(x).bits}"
    return Expr(x.builder, call_function(x.builder, callee, x.type, x.value, result.value))


def definitions(name: str, bits: int) -> str:
    """The text of what `unless_huge` calls."""
    callee = f"minphi.huge.{name}.f{bits}"
    kind, limit = ("double", 2.0**49) if bits == 64 else ("float", 2.0**20)
    widen, narrow = ("bitcast", "bitcast") if bits == 64 else ("fpext", "fptrunc")
    variants = ",".join(f"_ZGV_LLVM_N{n}vv_{callee}({callee}.{n})" for n in _WIDTHS)
    kept = ", ".join([f"ptr @{callee}", *(f"ptr @{callee}.{n}" for n in _WIDTHS)])
    text = f"""
@llvm.compiler.used = appending global [{len(_WIDTHS) + 1} x ptr] [{kept}], section "llvm.metadata"
declare double @{name}(double) {_PURE}
define linkonce_odr {kind} @{callee}({kind} %x, {kind} %result) noinline {_PURE}
    "vector-function-abi-variant"="{variants}" {{
  %size = call {kind} @llvm.fabs.f{bits}({kind} %x)
  %is_huge = fcmp ogt {kind} %size, {limit}
  br i1 %is_huge, label %huge, label %usual
usual:
  ret {kind} %result
huge:
  %wide = {widen} {kind} %x to double
  %exact = call double @{name}(double %wide) nobuiltin
  %narrow = {narrow} double %exact to {kind}
  ret {kind} %narrow
}}"""
    for n in _WIDTHS:
        vector = f"<{n} x {kind}>"
        text += f"""
define linkonce_odr {vector} @{callee}.{n}({vector} %x, {vector} %result) {_PURE} {{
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
  %mended = call {kind} @{callee}({kind} %x_i, {kind} %result_i)
  %after = insertelement {vector} %before, {kind} %mended, i32 %i
  %next = add i32 %i, 1
  %is_last = icmp eq i32 %next, {n}
  br i1 %is_last, label %done, label %lane, !llvm.loop !0
done:
  ret {vector} %after
}}"""
    return text + '\n!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}\n'
