"""A function is bound to its own op, and a call to its signature."""

import importlib
import runpy
import sys

import numpy as np
import pytest

import minphi as mp
from minphi.core.op import MOST_BOUND_CALLS, Op
from minphi.dispatch import call as call_module
from minphi.eager.apply import apply
from tests.support import AXPY, ROOT
from tests.test_specs import WITH_GRADIENT, axpy

X = np.array([1.0, -2.0])


def scaler(k):
    @mp.elementwise
    def scale(x):
        return k * x

    return scale


@pytest.fixture
def plans(monkeypatch):
    """The op of each call that is planned."""
    planned, prepare = [], call_module.prepare
    monkeypatch.setattr(
        call_module, "prepare", lambda op, *rest: planned.append(op.name) or prepare(op, *rest)
    )
    return planned


def test_an_unchanged_formula_is_the_same_op_and_a_changed_one_retires_it():
    first, second = scaler(2.0), scaler(2.0)
    second.gradient(lambda out_grad: 2 * out_grad)
    assert first(X).tolist() == [2, -4] and mp.grad(first)(1.0) == 2
    third = scaler(3.0)
    for older in (first, second):
        for use in (older, lambda x, f=older: f(x=x), older.gradient, mp.grad(older)):
            with pytest.raises(TypeError, match=r"scale: the op was redefined as scale\(x\)"):
                use(1.0)
    assert third(X).tolist() == mp.call("scale", X).tolist() == [3, -6]


def test_two_defs_of_one_name():
    class Relu:
        @staticmethod
        @mp.elementwise
        def act(x):
            return max(x, 0.0)

    class Square:
        @staticmethod
        @mp.elementwise
        def act(x):
            return x * x

    assert Square.act(X).tolist() == [1, 4]
    with pytest.raises(TypeError, match="act: the op was redefined"):
        Relu.act(X)


def test_a_gradients_function_follows_the_same_rule():
    def define(factor):
        return scaler(2.0).gradient(lambda out_grad: factor * out_grad)

    first, _ = define(2.0), define(2.0)
    assert first(1.0, 1.0) == 2
    _, pullback = mp.vjp(scaler(2.0), X)
    with pytest.raises(TypeError, match="scale_grad: the op was dropped"):
        first(1.0, 1.0)
    define(5.0)
    assert pullback(X)[0].tolist() == (2 * X).tolist()  # derived, since it then had no other


def test_a_pending_gradient_never_runs_a_later_one():
    scale = scaler(2.0)
    scale.gradient(lambda out_grad: 2 * out_grad)
    _, pullback = mp.vjp(scale, X)
    scale.gradient(lambda out_grad: 5 * out_grad)
    with pytest.raises(RuntimeError, match="scale_grad: the op was redefined"):
        pullback(X)


def test_a_spec_loaded_again_is_the_same_op_until_its_signature_changes(load):
    old = load(WITH_GRADIENT)
    mp.register_kernel("axpy", dtypes="float64")(axpy)

    @mp.register_kernel("axpy_grad", dtypes="float64")
    def gradient(ctx, *arguments):
        arguments[-2][...], arguments[-1][...] = 7, 8

    _, pullback = mp.vjp(old.axpy, X, X)
    load(WITH_GRADIENT.replace("1.0", "4.0"))
    assert old.axpy(1.0, 1.0) == 2 and pullback(X)[0].tolist() == [7, 7]
    load(AXPY.replace("float alpha = 1.0", "int alpha = 1"))
    with pytest.raises(TypeError, match="axpy: the op was redefined"):
        old.axpy(1.0, 1.0)
    with pytest.raises(RuntimeError, match="axpy_grad: the op was redefined"):
        pullback(X)


def test_a_generated_modules_older_function_survives_only_an_unchanged_reload(
    command, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def generate(text):
        (tmp_path / "my.yaml").write_text(text)
        command("codegen", tmp_path / "my.yaml", "-o", tmp_path / "reloaded_ops.py")

    generate(AXPY)
    module = importlib.import_module("reloaded_ops")
    monkeypatch.setitem(sys.modules, "reloaded_ops", module)
    mp.register_kernel("axpy", dtypes="float64")(axpy)
    old = module.axpy
    importlib.reload(module)
    assert old(1.0, 1.0) == 2
    generate(AXPY.replace("float alpha = 1.0", "int alpha = 1"))
    importlib.reload(module)
    with pytest.raises(TypeError, match="axpy: the op was redefined"):
        old(1.0, 1.0)


def test_a_format_1_modules_function_is_bound_too(tmp_path):
    text = (ROOT / "tests/data/generated_format_1.txt").read_text()
    (path := tmp_path / "stored.py").write_text(text)
    old = runpy.run_path(str(path))["scale"]
    path.write_text(text.replace("'float', 2.0", "'int', 2"))
    assert runpy.run_path(str(path))["scale"](X, 3).tolist() == [3, -6]
    with pytest.raises(TypeError, match="scale: the op was redefined"):
        old(X, 3)


def test_a_module_in_format_2_still_works():
    ops, out = runpy.run_path(str(ROOT / "tests/data/generated_format_2.txt")), np.empty(2)
    assert ops["scale"](X, out=out) is out and out.tolist() == [2, -4]
    assert ops["scale_"](out, 0.5).tolist() == [1, -2]


def test_a_compiled_function_never_runs_a_later_definition():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    old, x = scaler(2.0), torch.ones(2)
    compiled = torch.compile(lambda x: old(x), backend="aot_eager")
    assert compiled(x).tolist() == [2, 2]
    scaler(2.0)
    assert compiled(x).tolist() == [2, 2]
    scaler(3.0)
    with pytest.raises(TypeError, match="redefined"):
        compiled(x)


def test_an_op_needs_no_registry():
    fields = mp.KernelFactory.op("add").entry() | {"name": "unlisted", "backward": ()}
    op = Op(**fields | {"attributes": ()})
    op.kernels = mp.KernelFactory.op("subtract").kernels
    assert apply(op, (X, 1.0)).tolist() == [0, -3] and "unlisted" not in mp.KernelFactory


def test_floats_and_numbers_plan_nothing_again(load, plans):
    ops = load(AXPY.replace(", param : [x, y]", ""))
    mp.register_kernel("axpy", dtypes="float64")(axpy)
    for alpha in (0.5, 1, -0.0, np.float32(4)):
        assert ops.axpy(X, float(alpha), alpha).tolist() == (alpha * X + alpha).tolist()
    assert plans == ["axpy"]


@pytest.mark.parametrize(
    ("rule", "planned"),
    [
        (lambda ctx, x, y, alpha: (x.shape, ctx.dtype), 1),
        (lambda ctx, x, *rest: (x.shape, ctx.dtype), 1),
        (lambda ctx, x, y, alpha: ((int(alpha),), ctx.dtype), 3),
        (lambda ctx, *given: ((int(given[2]),), ctx.dtype), 3),
        (lambda ctx, x, y, alpha: ([int(alpha) for _ in x.shape], ctx.dtype), 3),
    ],
)
def test_a_float_that_a_rule_reads_is_in_the_signature(rule, planned, load, plans):
    mp.register_infer_meta("Mine")(rule)
    ops = load(AXPY.replace("ElementwiseInferMeta, param : [x, y]", "Mine"))
    mp.register_kernel("axpy", dtypes="float64")(lambda ctx, x, y, alpha, out: out.fill(alpha))
    for alpha in (1.0, 2.0, 3.0, 1.0):
        assert ops.axpy(X, X, alpha).tolist() == [alpha] * (2 if planned == 1 else int(alpha))
    assert len(plans) == planned


def test_a_gradient_gets_its_own_calls_attributes_and_numbers(load):
    torch = pytest.importorskip("torch")
    ops = load(WITH_GRADIENT)
    mp.register_kernel("axpy", dtypes="float64")(axpy)

    @mp.register_kernel("axpy_grad", dtypes="float64")
    def gradient(ctx, *arguments):
        arguments[-2][...] = arguments[-3]

    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    outs = [
        ops.axpy(x, X, k) + mp.multiply(x, 10 * k) + mp.add(x, [0.0] * n).sum()
        for k, n in [(2.0, 1), (3.0, 2)]
    ]
    assert [torch.autograd.grad(out[0], x)[0][0].item() for out in outs] == [23, 34]


def test_only_the_ops_own_calls_are_discarded_and_a_full_cache_keeps_the_newest(plans):
    mp.KernelFactory.invalidate()
    mp.abs(X)
    mp.register_kernel("add", dtypes="int8")(lambda ctx, x, y, out: None)
    with mp.profile():
        mp.add(X, X)
    mp.abs(X)
    assert plans == ["abs", "add"]
    ones = np.ones(MOST_BOUND_CALLS + 10)
    for size in [*range(3, len(ones)), len(ones) - 100]:
        mp.abs(ones[:size])
    assert len(plans) == len(ones) - 1 and len(mp.KernelFactory.op("abs").calls) == MOST_BOUND_CALLS


def test_check_op_checks_a_functions_own_op():
    old = scaler(2.0)
    scaler(3.0)
    with pytest.raises(TypeError, match="scale: the op was redefined"):
        mp.testing.check_op(old, reference=lambda x: 3 * x)


def test_a_format_1_modules_function_is_bound_across_a_reload(tmp_path):
    text, namespace = (ROOT / "tests/data/generated_format_1.txt").read_text(), {}
    namespace |= {"__name__": "stored", "__file__": str(tmp_path / "stored.py")}
    exec(text, namespace)
    old = namespace["scale"]
    exec(text.replace("'float', 2.0", "'int', 2"), namespace)
    assert namespace["scale"](X, 3).tolist() == [3, -6]
    with pytest.raises(TypeError, match="scale: the op was redefined"):
        old(X, 3)


def test_a_helper_that_is_edited_below_its_op():
    cell = "@mp.elementwise\ndef act(x): return helper(x)\ndef helper(x): return %d * x"
    namespace = {"mp": mp, "__name__": "notebook"}
    exec(cell % 2, namespace)
    old = namespace["act"]
    assert old(1.0) == 2
    exec(cell % 2, namespace)
    assert old(1.0) == 2
    exec(cell % 3, namespace)
    with pytest.raises(TypeError, match="act: the op was redefined"):
        old(1.0)
    assert namespace["act"](1.0) == 3
