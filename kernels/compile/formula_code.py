"""Compiles a scalar formula for either backend, keeping its arithmetic in one dtype.

Left alone, Numba would widen float32 to float64 at the first literal, loop counter or `math.pi`.
A rewrite of the formula's IR therefore retypes its constants and casts its operands. It is
the one user of that IR, of which each toolchain passes in its own copy.
"""

import math
import operator
import re
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from numba import types

from minphi.core.dtypes import FLOATS, DType
from minphi.kernels.compile import captures
from minphi.kernels.compile.aliases import Builder, Context, Jitted, Node, NumbaType, Typed, Value
from minphi.kernels.compile.captures import FormulaError, Unusable, map_tuple
from minphi.kernels.compile.scalar_code import arithmetic_dtype
from minphi.kernels.plan.loops import Body

CompiledFormula = Callable[[Builder, list[Value]], list[Value]]  # emits a call, in the one dtype
Substitutes = dict[object, Jitted]
_DTYPE = "minphi_dtype"  # the attribute that marks a function for the rewrite
_REAL = (types.Float, types.Integer, types.Boolean)


def _larger(a: float, b: float) -> float:
    return b if b > a else a


def _smaller(a: float, b: float) -> float:
    return b if b < a else a


def _clip(x: float, low: float, high: float) -> float:
    return min(max(x, low), high)


def _where(condition: bool, a: float, b: float) -> float:
    return a if condition else b


def _round(x: float, digits: int = 0) -> float:
    scale = 10.0**digits
    whole = math.floor(x * scale)
    rest = x * scale - whole
    return (whole + 1 if rest > 0.5 or (rest == 0.5 and whole % 2 != 0) else whole) / scale


def _sign(x: float) -> float:
    return 1.0 if x > 0.0 else -1.0 if x < 0.0 else x


# Functions that one backend lacks for scalars, or on whose NaN the two would differ.
_PORTABLE: Substitutes = {
    **{getattr(np, name): getattr(math, name) for name in ("exp", "expm1", "log1p", "sqrt")},
    **{getattr(np, name): getattr(math, name) for name in ("floor", "ceil", "trunc", "copysign")},
    **{getattr(np, name): getattr(math, name) for name in ("fabs", "isinf", "isfinite")},
    **{max: _larger, min: _smaller, np.clip: _clip, np.where: _where, np.sign: _sign},
    **{np.abs: abs, np.square: lambda x: x * x},
    **dict.fromkeys((pow, np.power, operator.pow), lambda x, y: x**y),
    **dict.fromkeys((round, np.round, np.rint), _round),
    float: lambda x: x * 1.0,
}


def formula_compiler(
    jit: Jitted, intrinsic: Jitted, ir: ModuleType, rewrites: ModuleType, swaps: Substitutes
) -> Callable[[Body], CompiledFormula]:
    """numba-cuda has its own copy of each part of Numba, so a backend passes in its own."""
    rewrites.register_rewrite("before-inference")(_rewrite(intrinsic, ir, rewrites, swaps))

    def jitted(function: Jitted, dtype: DType, files: set[str]) -> Jitted:
        def specialise(value: object, name: str) -> object:
            if callable(value):
                value = _PORTABLE.get(value, value)
                value = swaps.get(value, value)
            if captures.is_helper(value):
                return jitted(value, dtype, files)
            return _retyped(value, dtype) if dtype in FLOATS else value

        copy = captures.with_captures(function, specialise)
        if function.__code__.co_filename != __file__:
            files.add(function.__code__.co_filename)
        if dtype in FLOATS:
            setattr(copy, _DTYPE, dtype)
        return jit(copy)

    def compile_formula(body: Body) -> CompiledFormula:
        dtype, results = arithmetic_dtype(body.dtype), body.results
        arguments = (getattr(types, dtype.name),) * body.inputs
        files: set[str] = set()
        try:
            function = jitted(body.formula, dtype, files)
            # numba-cuda's `compile` would make it a kernel.
            getattr(function, "compile_device", function.compile)(arguments)
        except FormulaError:
            raise
        except Exception as error:  # Numba lets errors of every class through
            raise _shortened(error, files) from None
        returned = function.overloads[arguments].signature.return_type
        parts = tuple(returned) if isinstance(returned, types.BaseTuple) else (returned,)
        if len(parts) != results or not all(isinstance(part, _REAL) for part in parts):
            wanted = "one real number" if results == 1 else f"{results} real numbers, one an input"
            raise FormulaError(f"it returns {returned}, but every path must return {wanted}")
        return partial(_emit_call, function.overloads[arguments], getattr(types, dtype.name))

    return compile_formula


def _emit_call(compiled: Node, value_type: NumbaType, b: Builder, args: list[Value]) -> list[Value]:
    signature, context = compiled.signature, compiled.target_context
    context = context.subtarget(fndesc=compiled.fndesc)  # numba-cuda finds its convention there
    context.add_linking_libs([compiled.library])
    status, returned = context.call_internal_no_propagate(b, compiled.fndesc, signature, args)
    parts = [(returned, signature.return_type)]
    if isinstance(kinds := signature.return_type, types.BaseTuple):
        parts = [(b.extract_value(returned, i), kind) for i, kind in enumerate(kinds)]
    results = [context.cast(b, value, kind, value_type) for value, kind in parts]
    if isinstance(value_type, types.Float):  # a kernel cannot raise, as a bad index would
        results = [b.select(status.is_error, r.type(math.nan), r) for r in results]
    return results


def _retyped(value: Any, dtype: DType) -> object:
    if isinstance(value, tuple):  # a loop over a tuple needs all its items of one type
        numbers = all(isinstance(item, int | float | np.number) for item in value)
        mixed = numbers and any(isinstance(item, float | np.floating) for item in value)
        return map_tuple(value, lambda item: _retyped(float(item) if mixed else item, dtype))
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return value.astype(dtype)
    if type(value) is int and abs(value) < 1 << 15:
        return np.int16(value)  # still an integer, but one that float32 can hold
    if isinstance(value, float | np.floating) or (type(value) is int and abs(value) >= 1 << 63):
        with np.errstate(over="ignore"):
            return dtype.type(float(value))
    return value


def _rewrite(intrinsic: Jitted, ir: ModuleType, rewrites: ModuleType, swaps: Substitutes) -> type:
    @intrinsic
    def promote(_: Context, value: NumbaType, other: NumbaType, model: NumbaType) -> Typed:
        """`value` in the type of `model` if it or `other` is a float, and otherwise as it is."""
        has_float = isinstance(value, types.Float) or isinstance(other, types.Float)
        target = model if has_float and isinstance(value, _REAL) else value
        signature = target(value, other, model)
        return signature, lambda context, b, _, args: context.cast(b, args[0], value, target)

    class KeepDtype(rewrites.Rewrite):  # type: ignore[misc, name-defined]
        """Numba offers it every block of every function; it takes those of marked ones, once."""

        def __init__(self, state: Node) -> None:
            self.dtype: Node = getattr(state.func_ir.func_id.func, _DTYPE, None)
            self.done: set[int] = set()

        def match(self, func_ir: Node, block: Node, *_: Node) -> bool:
            self.func_ir, self.block = func_ir, block
            return self.dtype is not None and id(block) not in self.done

        def apply(self) -> Node:
            statements, self.block.body = self.block.body, []
            for statement in statements:
                self.loc = statement.loc
                if re.search("Raise|Print", type(statement).__name__):
                    self.refuse("a kernel cannot raise, catch or print")
                if isinstance(statement, ir.Assign):
                    self.retype(statement.value)
                self.block.append(statement)
            self.done.add(id(self.block))
            return self.block

        def retype(self, node: Node) -> None:
            kind = getattr(node, "op", None)
            if isinstance(node, ir.Const):
                node.value = _retyped(node.value, self.dtype)
            elif kind in ("binop", "inplace_binop"):
                left, right = node.lhs, node.rhs
                function = node.fn if kind == "binop" else node.immutable_fn
                exponent = node.static_rhs
                may_be_negative = not isinstance(exponent, int | np.integer) or exponent < 0
                is_power = function is operator.pow
                divides = function is operator.truediv or (is_power and may_be_negative)
                node.lhs = self.cast(left, self.model() if divides else right)
                # An integer exponent stays one, and is multiplied out.
                node.rhs = self.cast(right, right if is_power else node.lhs)
            elif kind == "call":
                self.retype_call(node, self.captured(self.definition(node.func)))
            elif isinstance(value := self.captured(node), Unusable):
                self.refuse(value)

        def retype_call(self, call: Node, function: Jitted) -> None:
            takes_reals = isinstance(function, np.ufunc) and "f->f" in function.types
            takes_reals |= getattr(function, "__module__", "") == "math"
            takes_reals |= any(function is substitute for substitute in swaps.values())
            takes_reals &= function not in (math.ldexp, np.ldexp)
            call.args = [self.cast(a, self.model() if takes_reals else a) for a in call.args]
            code = getattr(getattr(function, "py_func", None), "__code__", None)
            is_extreme = code in (_larger.__code__, _smaller.__code__)
            if is_extreme and len(call.args) < 2:
                self.refuse("max and min take two or more numbers here, not a sequence")
            while is_extreme and len(call.args) > 2:
                call.args[:2] = [self.assign(ir.Expr.call(call.func, call.args[:2], (), self.loc))]

        def captured(self, node: Node) -> Node:
            if getattr(node, "op", None) != "getattr":
                return node.value if isinstance(node, ir.Global | ir.FreeVar) else None
            module = self.captured(self.definition(node.value))
            if not isinstance(module, ModuleType):
                return None
            return getattr(module, node.attr, Unusable(f"{module.__name__} has no {node.attr!r}"))

        def definition(self, variable: Node) -> Node:
            return self.func_ir._definitions[variable.name][0]

        def refuse(self, reason: str) -> None:
            raise FormulaError(reason, (self.loc.filename, self.loc.line))

        def cast(self, value: Node, other: Node) -> Node:
            function = self.assign(ir.Global("promote", promote, self.loc))
            return self.assign(ir.Expr.call(function, [value, other, self.model()], (), self.loc))

        def model(self) -> Node:
            return self.assign(ir.Const(self.dtype.type(0), self.loc))

        def assign(self, node: Node) -> Node:
            variable = self.block.scope.make_temp(self.loc)
            self.block.append(ir.Assign(node, variable, self.loc))
            self.func_ir._definitions[variable.name].append(node)
            return variable

    return KeepDtype


def _shortened(error: Exception, files: set[str]) -> FormulaError:
    """Numba's report runs to pages. Its first place in the user's code is the innermost."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if not line.startswith("Failed in")]
    reason = next(filter(None, lines), type(error).__name__)[:200]
    if reason.startswith("No implementation") and (call := re.search(">>> (.*)", text)):
        reason = f"{call[1]:.200} is not supported"
    if isinstance(error, KeyError):
        reason = f"{reason} is not supported"
    shown = re.findall(r'(?:File "|Raised from )(.+?)(?:", line | \()(\d+)', text)
    places = [(f, int(line)) for end, line in shown for f in files if f.endswith(end.lstrip("./"))]
    return FormulaError(reason, places[0] if places else None)
