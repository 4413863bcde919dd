"""Compiles an opaque formula for either backend, keeping its arithmetic in one dtype.

Left alone, Numba would widen float32 to float64 at the first literal, loop counter or `math.pi`.
A rewrite of the formula's IR therefore retypes its constants and casts its operands. It is
the one user of that IR, of which each toolchain passes in its own copy.
"""

import math
import operator
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import Any, NoReturn, cast

import numpy as np
from numba import types

from minphi.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, DType
from minphi.kernels.compile import captures, python_code
from minphi.kernels.compile.aliases import Builder, Context, Jitted, Node, NumbaType, Typed, Value
from minphi.kernels.compile.builder_code import I1, I8, Function, call_function
from minphi.kernels.compile.captures import FormulaError, Unusable, map_tuple
from minphi.kernels.compile.formulas import SYMBOL, formula_type
from minphi.kernels.compile.scalar_code import Converter
from minphi.kernels.plan.body import Formula, Opaque

Substitutes = dict[object, Jitted]
_DTYPE = "minphi_dtype"  # the attribute that marks a function for the rewrite
_PARAMETERS = "minphi_parameters"  # the one that gives their dtypes, where they are known
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_FROM_FLOAT = "exp expm1 log log1p log2 log10 sqrt pow erf erfc sin cos tan atan tanh sinh cosh"
_KEEP_FLOATS = (abs, *(getattr(math, name) for name in _FROM_FLOAT.split()))
_REAL = (types.Float, types.Integer, types.Boolean)
_WHOLE = (types.Integer, types.Boolean)


def formula_compiler(
    jit: Jitted,
    intrinsic: Jitted,
    ir: ModuleType,
    rewrites: ModuleType,
    embedding_tables: Callable[[], AbstractContextManager[None]],
    swaps: Substitutes,
) -> Callable[[Formula], tuple[str, Node]]:
    """numba-cuda has its own copy of each part of Numba, so a backend passes in its own.

    The compiler gives a module that defines the formula's symbol, and Numba's library behind it.
    """
    substitutes = swaps | {name: intrinsic(typing) for name, typing in _INTRINSICS.items()}

    @cache  # one entry for each dtype and function of `python_code`
    def ours(function: Jitted, dtype: DType) -> Jitted:
        return jitted(function, dtype, set())

    rewrite = _rewrite(intrinsic, ir, rewrites, swaps, ours)
    rewrites.register_rewrite("before-inference")(rewrite)

    def jitted(function: Jitted, dtype: DType, files: set[str], *parameters: DType) -> Jitted:
        def specialise(value: object, name: str) -> object:
            if callable(value):
                value = python_code.FUNCTIONS.get(value, value)
                value = substitutes.get(value, value)
            if captures.is_helper(value):
                return ours(value, dtype) if _is_ours(value) else jitted(value, dtype, files)
            return _retyped(value, dtype)

        copy = captures.with_captures(function, specialise)
        files.add(function.__code__.co_filename)
        vars(copy).update({_DTYPE: dtype, _PARAMETERS: parameters})
        return jit(copy)

    def compile_formula(formula: Formula) -> tuple[str, Node]:
        source, results = cast(Opaque, formula.source), len(formula.results)
        dtypes = [formula.parameters[at] if type(at) is int else BOOL for at in source.arguments]
        pairs = zip(source.arguments, dtypes, strict=True)
        arguments = tuple(types.none if at is None else _numba_type(dtype) for at, dtype in pairs)
        dtype = formula.dtype if formula.dtype in FLOATS else FLOAT64
        files: set[str] = set()
        try:
            function = jitted(source.function, dtype, files, *dtypes)
            with embedding_tables():  # numba-cuda's `compile` would make it a kernel
                getattr(function, "compile_device", function.compile)(arguments)
        except FormulaError:
            raise
        except Exception as error:  # Numba lets errors of every class through
            raise _shortened(error, files) from None
        returned = function.overloads[arguments].signature.return_type
        parts = tuple(returned) if isinstance(returned, types.BaseTuple) else (returned,)
        kinds = (*_REAL, types.NoneType) if source.is_gradient else _REAL
        if len(parts) != results or not all(isinstance(p, kinds) for p in parts):
            wanted = "one real number" if results == 1 else f"{results} real numbers"
            raise FormulaError(f"it returns {returned}, but every path must return {wanted}")
        compiled = function.overloads[arguments]
        return _entry(formula, compiled), compiled.library

    return compile_formula


def _is_ours(function: Jitted) -> bool:
    return python_code.owns(function.__code__)


def _pick(_: Context, x: NumbaType, y: NumbaType, first: NumbaType, second: NumbaType) -> Typed:
    at = 2 if isinstance(x, _WHOLE) and isinstance(y, _WHOLE) else 3
    return (first if at == 2 else second)(x, y, first, second), lambda c, b, _, args: args[at]


def _fma(_: Context, x: NumbaType, y: NumbaType, z: NumbaType) -> Typed:
    name = f"llvm.fma.f{x.bitwidth}"
    return x(x, x, x), lambda c, b, _, args: call_function(b, name, args[0].type, *args)


def _int(_: Context, x: NumbaType) -> Typed:
    """Numba's keeps an integer's own type, and is undefined for a float that is out of range."""

    def emit(context: Context, b: Builder, _: NumbaType, args: list[Value]) -> Value:
        if isinstance(x, types.Float):
            return Converter(b).convert(args[0], np.dtype(x.name), INT64)
        return context.cast(b, args[0], x, types.int64)

    return (types.int64(x), emit) if isinstance(x, _REAL) else None


_INTRINSICS: Substitutes = {python_code.pick: _pick, python_code.fma: _fma, int: _int}


def _numba_type(dtype: DType) -> NumbaType:
    return types.boolean if dtype == BOOL else getattr(types, dtype.name)


def _entry(formula: Formula, compiled: Node) -> str:
    """A module in which the formula's symbol calls Numba's function, by Numba's convention."""
    signature, kind = compiled.signature, formula_type(formula)
    context = compiled.target_context.subtarget(fndesc=compiled.fndesc)  # numba-cuda needs that
    f = Function(context.create_module("formula"), SYMBOL, kind.args, kind.return_type)
    f.definition.attributes.add("alwaysinline")
    b, args = f.builder, []
    for at in cast(Opaque, formula.source).arguments:
        if at is None or type(at) is bool:
            args.append(context.get_dummy_value() if at is None else I1(at))
        else:
            value = f.arguments[at]
            args.append((value != 0 if formula.parameters[at] == BOOL else value).value)
    status, returned = context.call_internal_no_propagate(b, compiled.fndesc, signature, args)
    parts = [(returned, signature.return_type)]
    if isinstance(kinds := signature.return_type, types.BaseTuple):
        parts = [(b.extract_value(returned, i), kind) for i, kind in enumerate(kinds)]
    results = kind.return_type(None)
    for i, ((part, given), dtype) in enumerate(zip(parts, formula.results, strict=True)):
        if given == types.none:
            continue
        given = types.unliteral(given)
        stored = b.zext(part, I8) if given == types.boolean else part
        result = Converter(b).convert(stored, np.dtype(given.name), dtype)
        if dtype in FLOATS:  # a kernel cannot raise, as a bad index would
            result = b.select(status.is_error, result.type(math.nan), result)
        results = b.insert_value(results, result, i)
    b.ret(results)
    return str(f.module)


def _retyped(value: Any, dtype: DType) -> object:
    if isinstance(value, tuple):  # a loop over a tuple needs all its items of one type
        numbers = all(isinstance(item, int | float | np.number) for item in value)
        mixed = numbers and any(isinstance(item, float | np.floating) for item in value)
        if all(type(item) is int and abs(item) < 1 << 63 for item in value):
            kind = np.int16 if all(abs(item) < 1 << 15 for item in value) else np.int64
            return map_tuple(value, kind)
        return map_tuple(value, lambda item: _retyped(float(item) if mixed else item, dtype))
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return value.astype(dtype)
    if type(value) is int and abs(value) < 1 << 15:
        return np.int16(value)  # still an integer, but one that float32 can hold
    if isinstance(value, float | np.floating) or (type(value) is int and abs(value) >= 1 << 63):
        with np.errstate(over="ignore"):
            return dtype.type(float(value))
    return value


def _rewrite(
    intrinsic: Jitted, ir: ModuleType, rewrites: ModuleType, swaps: Substitutes, ours: Jitted
) -> type:
    def promoter(widens: bool) -> Jitted:
        def promote(_: Context, value: NumbaType, other: NumbaType, model: NumbaType) -> Typed:
            """`value` in the type of `model` if it or `other` is a float."""
            has_float = isinstance(value, types.Float) or isinstance(other, types.Float)
            target = model if has_float and isinstance(value, _REAL) else value
            if widens and isinstance(target, types.Integer) and target.bitwidth < 64:
                is_unsigned = other == types.uint64 and not target.signed
                target = types.uint64 if is_unsigned else types.int64
            signature = target(value, other, model)
            return signature, lambda context, b, _, args: context.cast(b, args[0], value, target)

        return intrinsic(promote)

    # An integer is widened only to compute with, since a wide one merges with float32 as float64.
    promoters = {widens: promoter(widens) for widens in (False, True)}

    class KeepDtype(rewrites.Rewrite):  # type: ignore[misc, name-defined]
        """Numba offers it every block of every function; it takes those of marked ones, once."""

        def __init__(self, state: Node) -> None:
            self.dtype: Node = getattr(state.func_ir.func_id.func, _DTYPE, None)
            self.parameters = getattr(state.func_ir.func_id.func, _PARAMETERS, ())
            self.done: set[int] = set()
            self.floats: set[str] = set()  # variables that are known to have the dtype already

        def match(self, func_ir: Node, block: Node, *_: Node) -> bool:
            self.func_ir, self.block = func_ir, block
            return self.dtype is not None and id(block) not in self.done

        def apply(self) -> Node:
            statements, self.block.body = self.block.body, []
            for statement in statements:
                self.loc = statement.loc
                if re.search("Raise|Print", type(statement).__name__):
                    self.refuse("a kernel cannot raise, catch or print")
                if isinstance(statement, ir.Assign) and (new := self.retype(statement.value)):
                    known = self.func_ir._definitions[statement.target.name]
                    known[:] = [new if node is statement.value else node for node in known]
                    statement.value = new
                if isinstance(statement, ir.Assign):
                    self.note(statement.target, statement.value)
                self.block.append(statement)
            self.done.add(id(self.block))
            return self.block

        def note(self, variable: Node, node: Node) -> None:
            """Casts would take half of Numba's time, so those of known floats are left out."""
            kind = getattr(node, "op", None)
            sources: list[Node] | None = None
            if isinstance(node, ir.Arg):
                sources = [] if self.dtype in self.parameters[node.index : node.index + 1] else None
            elif isinstance(node, ir.Var):
                sources = [node]
            elif kind == "unary" and node.fn is operator.neg:
                sources = [node.value]
            elif kind == "binop" and node.fn in _ARITHMETIC:
                sources = [node.lhs, node.rhs]
            elif kind == "call" and node.args and not (node.kws or node.vararg):
                function = self.captured(self.definition(node.func))
                sources = node.args if any(function is one for one in _KEEP_FLOATS) else None
            elif (
                type(node.value if isinstance(node, ir.Const) else self.captured(node))
                is self.dtype.type
            ):
                sources = []
            is_float = sources is not None and all(one.name in self.floats for one in sources)
            if is_float and len(self.func_ir._definitions[variable.name]) == 1:
                self.floats.add(variable.name)

        def retype(self, node: Node) -> Node:
            """Changes the node, or returns one to take its place."""
            kind = getattr(node, "op", None)
            if isinstance(node, ir.Const):
                node.value = _retyped(node.value, self.dtype)
            elif kind == "unary":
                node.value = self.cast(node.value, node.value)
            elif kind in ("binop", "inplace_binop"):
                return self.retype_operator(node, node.fn if kind == "binop" else node.immutable_fn)
            elif kind == "call":
                return self.retype_call(node, self.captured(self.definition(node.func)))
            elif isinstance(value := self.captured(node), Unusable):
                self.refuse(value)
            return None

        def retype_operator(self, node: Node, function: Jitted) -> Node:
            left, right = node.lhs, node.rhs
            is_power, helper = function is operator.pow, python_code.OPERATORS.get(function)
            divisor = self.constant(right) if function in (operator.mod, operator.floordiv) else 0
            if isinstance(divisor, int | np.integer) and 0 < divisor < 1 << 32:
                right = self.assign(ir.Const(np.uint32(divisor), self.loc))  # a uint64 stays one
            node.lhs = self.cast(left, self.model() if function is operator.truediv else right)
            node.rhs = self.cast(right, right if is_power else node.lhs)  # an exponent stays whole
            if helper is None or _is_ours(self.func_ir.func_id.func):
                return None
            return self.call(ours(helper, self.dtype), node.lhs, node.rhs)

        def retype_call(self, call: Node, function: Jitted) -> Node:
            code = getattr(getattr(function, "py_func", None), "__code__", None)
            converts = code is python_code.to_float.__code__ or function in (np.float32, np.float64)
            if converts and call.args and isinstance(text := self.constant(call.args[0]), str):
                return ir.Const(_retyped(self.number(text), self.dtype), self.loc)
            loops = function.types if isinstance(function, np.ufunc) else []
            takes_reals = "f->f" in loops or ("ff->f" in loops and "ll->l" not in loops)
            takes_reals |= getattr(function, "__module__", "") == "math"
            takes_reals |= any(function is substitute for substitute in swaps.values())
            takes_reals |= function is operator.truediv
            takes_reals &= function not in (math.ldexp, np.ldexp)
            computes = bool(loops) or function is abs
            computes |= getattr(function, "__module__", "") == "_operator"
            others = call.args[::-1] if computes and function is not np.ldexp else call.args
            call.args = [
                self.cast(value, self.model() if takes_reals else other, widens=computes)
                for value, other in zip(call.args, others, strict=True)
            ]
            if function is swaps.get(math.log, math.log) and len(call.args) == 2:
                return self.call(ours(python_code.log_to_base, self.dtype), *call.args)
            is_extreme = code in (python_code.larger.__code__, python_code.smaller.__code__)
            if is_extreme and len(call.args) < 2:
                self.refuse("max and min take two or more numbers here, not a sequence")
            while is_extreme and len(call.args) > 2:
                call.args[:2] = [self.assign(ir.Expr.call(call.func, call.args[:2], (), self.loc))]
            return None

        def number(self, text: str) -> float:
            try:
                return float(text)
            except ValueError:
                self.refuse(f"{text!r} is not a number")

        def constant(self, variable: Node) -> Node:
            node = self.definition(variable)
            return node.value if isinstance(node, ir.Const) else self.captured(node)

        def captured(self, node: Node) -> Node:
            if getattr(node, "op", None) != "getattr":
                return node.value if isinstance(node, ir.Global | ir.FreeVar) else None
            module = self.captured(self.definition(node.value))
            if not isinstance(module, ModuleType):
                return None
            return getattr(module, node.attr, Unusable(f"{module.__name__} has no {node.attr!r}"))

        def definition(self, variable: Node) -> Node:
            """Its one source, if it has one. A branch among a call's arguments makes copies."""
            names, sources = [variable.name], []
            for name in names:
                for node in self.func_ir._definitions[name]:
                    if not isinstance(node, ir.Var):
                        sources.append(node)
                    elif node.name not in names:
                        names.append(node.name)
            return sources[0] if len(sources) == 1 else None

        def refuse(self, reason: str) -> NoReturn:
            raise FormulaError(reason, (self.loc.filename, self.loc.line))

        def cast(self, value: Node, other: Node, widens: bool = True) -> Node:
            if value.name in self.floats:
                return value
            if other.name in self.floats and type(whole := self.constant(value)) is np.int16:
                return self.assign(ir.Const(self.dtype.type(whole), self.loc))
            return self.assign(self.call(promoters[widens], value, other, self.model()))

        def call(self, function: Jitted, *args: Node) -> Node:
            callee = self.assign(ir.Global("helper", function, self.loc))
            return ir.Expr.call(callee, list(args), (), self.loc)

        def model(self) -> Node:
            return self.assign(ir.Const(self.dtype.type(0), self.loc))

        def assign(self, node: Node) -> Node:
            variable = self.block.scope.make_temp(self.loc)
            self.block.append(ir.Assign(node, variable, self.loc))
            self.func_ir._definitions[variable.name].append(node)
            self.note(variable, node)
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
