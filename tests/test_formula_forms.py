"""Formulas with several outputs, defaults and integer operands, and those for ops from specs."""

import math
import pickle

import numpy as np
import pytest

import minphi as mp
from tests.support import AXPY, FLOATS, assert_same, place, random
from tests.test_pickling import in_a_fresh_process


def define_momentum():
    @mp.elementwise(outputs=("p", "m"))
    def momentum(p, m, g, lr, beta=0.5):
        m = beta * m + g
        return p - lr * m, m

    return momentum


@pytest.mark.parametrize("dtype", FLOATS)
def test_several_outputs_out_of_place_and_in_place(dtype, device):
    kind = random((), dtype).dtype
    p, m, g = (place(np.arange(n, n + 37).astype(kind), device) for n in (0, 2, 4))
    want_m = np.arange(2, 39) / 2 + np.arange(4, 41)
    want = (np.arange(37) - 2 * want_m).astype(kind), want_m.astype(kind)
    momentum = define_momentum()
    result = momentum(p, m, g, 2.0)
    assert result._fields == ("p", "m")
    written = momentum.inplace(p, m, g, lr=2.0)
    assert written.p is p and written.m is m
    for got, expected in zip((*result, p, m), want * 2, strict=True):
        assert_same(got, expected)


def test_in_place_targets_are_all_checked_before_any_is_written():
    momentum, p, m = define_momentum(), np.ones(3), np.ones(3)
    with pytest.raises(ValueError, match="momentum_"):
        momentum.inplace(p, p, m, 0.1)
    with pytest.raises(ValueError, match=r"momentum_: .* but m has"):
        momentum.inplace(p, np.ones(1), m, 0.1)
    m.flags.writeable = False
    with pytest.raises(ValueError, match="momentum_: m"):
        momentum.inplace(p, m, m, 0.1)
    assert p.tolist() == [1, 1, 1]


def test_a_lone_output_goes_into_the_first_input_unless_it_names_another():
    @mp.elementwise
    def first(x, y):
        return x + y

    @mp.elementwise(outputs="y")
    def second(x, y):
        return x * y

    @mp.elementwise(outputs=("low", "high"))
    def neither(x, y):
        return min(x, y), max(x, y)

    x, y = np.array([2.0]), np.array([3.0])
    assert first.inplace(x, y) is x and second.inplace(x, y) is y
    assert (x, y) == (5, 15)
    with pytest.raises(TypeError, match="neither_: no output is named like an input"):
        neither.inplace(x, y)


def test_gradients_of_several_outputs(device):
    momentum, ones = define_momentum(), place(np.ones(3), device)
    pullback = mp.vjp(momentum, ones, ones, ones, 2.0)[1]
    assert [np.asarray(g).sum() for g in pullback((1.0, None))] == [3, -3, -6, -4.5]
    assert [np.asarray(g).sum() for g in pullback((1.0, 10.0))] == [3, 12, 24, -4.5]
    momentum.gradient(lambda p_grad, m_grad: (m_grad, p_grad, None, None, None))
    pullback = mp.vjp(momentum, ones, ones, ones, 2.0)[1]
    assert [np.asarray(g).sum() for g in pullback((1.0, 10.0))] == [30, 3, 0, 0]


def test_defaults_and_absent_operands(device):
    @mp.elementwise
    def affine(x, weight=None, shift=1):
        return (x if weight is None else x * weight) + shift

    x = place(np.float32([2, 3]), device)
    assert_same(affine(x), np.float32([3, 4]))
    assert_same(affine(x, x, shift=x), np.float32([6, 12]))
    assert_same(mp.call("affine", x, None, 0.5), np.float32([2.5, 3.5]))
    assert_same(mp.grad(lambda x: mp.sum(affine(x) * affine(x, x)))(x), np.float32([17, 34]))
    with pytest.raises(TypeError, match="affine: shift is None"):
        affine(x, shift=None)


def test_an_older_function_never_takes_a_newer_default():
    def define(default):
        @mp.elementwise
        def shifted(x, by=default):
            return x + by

        return shifted

    older, newer = define(1.0), define(2.0)
    assert newer(0.0) == 2
    with pytest.raises(TypeError, match="shifted: the op was redefined"):
        older(0.0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_mask_and_a_bool_result(dtype, device):
    @mp.elementwise(outputs={"keep": "bool", "kept": None})
    def above(x, mask, limit):
        keep = mask and abs(x) > limit
        return keep, x if keep else 0

    x, mask = random((9, 130), dtype), random((130,), "float32", 1) > 0
    want = mask & (abs(x) > 0.5)
    (keep, kept), pullback = mp.vjp(lambda x: above(x, place(mask, device), 0.5), place(x, device))
    assert_same(keep, want)
    assert_same(kept, np.where(want, x, 0).astype(x.dtype))
    assert_same(pullback((None, 1.0))[0], want.astype(x.dtype))


def test_integers_keep_their_kind(device):
    @mp.elementwise(outputs={"bits": "int64", "scaled": None})
    def unpack(word, shift, scale):
        return word >> shift | 1, (word % 7) * scale

    word = np.array([2**62 + 6, -9])
    bits, scaled = unpack(place(word, device), 1, place(np.float16([0.5]), device))
    assert_same(bits, word >> 1 | 1)
    assert_same(scaled, (word % 7 / 2).astype(np.float16))


@pytest.mark.parametrize(
    ("dtypes", "result"),
    [("bool uint8", "float32"), ("int16 uint16", "float32"), ("int32 bool", "float64")],
)
def test_with_no_float_tensor_the_operands_width_decides(dtypes, result, device):
    @mp.elementwise
    def mean(x, y):
        return (x + y) / 4

    operands = [place(np.ones(3, dtype), device) for dtype in dtypes.split()]
    assert_same(mean(*operands), np.full(3, 0.5, result))


def test_a_kernel_for_an_integer_key_takes_its_calls():
    @mp.elementwise
    def half(x):
        return x / 2

    @mp.register_kernel("half", dtypes="int32")
    def floored(ctx, x, out):
        out[...] = x // 2

    assert_same(half(np.int32([5])), np.int32([2]))
    assert_same(half(np.int64([5])), np.float64([2.5]))


@pytest.mark.parametrize("outputs", [(), ("a", "a"), "not a name", 3, {"a": "text"}])
def test_bad_outputs(outputs):
    def f(x):
        return x

    with pytest.raises(TypeError, match="f: "):
        mp.elementwise(f, outputs=outputs)
    assert "f" not in mp.KernelFactory


def test_a_formula_returns_one_value_for_each_output():
    @mp.elementwise(outputs=("a", "b"))
    def f(x):
        return x

    with pytest.raises(TypeError, match=r"f: .*must return 2 real numbers"):
        f(1.0)


def test_an_opaque_formula_takes_every_form_too(device):
    @mp.elementwise(outputs={"x": None, "steps": "int32"})
    def halve(x, mask, limit=None):
        steps = 0
        while mask and x > (1 if limit is None else limit):
            x, steps = x / 2, steps + 1
        return x, steps

    x, mask = place(np.float32([8, 8]), device), place(np.array([True, False]), device)
    assert_same(halve(x, mask, 2).steps, np.int32([2, 0]))
    assert_same(halve.inplace(x, mask).steps, np.int32([3, 0]))
    assert_same(x, np.float32([1, 8]))


def test_every_form_travels_in_a_pickle(tmp_path):
    momentum = define_momentum()
    expression = "value[0](1.0, 2.0, 3.0, 1.0), mp.grad(lambda g: value[0](1, 2, g, 2).p)(3.0)"
    printed = in_a_fresh_process([momentum, momentum.inplace], expression, tmp_path)
    assert printed == "Result(p=array(-3.), m=array(4.)) -2.0"
    assert pickle.loads(pickle.dumps(momentum.inplace)) is momentum.inplace


def test_a_registered_formula_takes_attributes_and_has_a_gradient(load, device):
    ops = load(AXPY)

    @mp.register_formula("axpy")
    def formula(x, y, alpha):
        return math.sqrt(alpha) * x + y

    x = place(np.float32([1, 2]), device)
    for alpha in (4.0, 9.0):
        out, pullback = mp.vjp(lambda x, alpha=alpha: ops.axpy(x, 1.0, alpha), x)
        assert_same(out, np.float32([1, 2]) * alpha**0.5 + 1)
        assert_same(pullback(1.0)[0], np.float32([alpha**0.5] * 2))
    mp.register_formula("axpy")(lambda x, y: x * y)
    assert mp.value_and_grad(ops.axpy)(2.0, 3.0) == (6, 3)


SQUASH = """
- op : squash
  args : (Tensor x, int times = 1, bool negate = false)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta, param : [x]}
  backward : squash_grad
- backward_op : squash_grad
  forward : squash (Tensor x, int times, bool negate) -> Tensor(out)
  args : (Tensor out, Tensor out_grad, int times, bool negate)
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta, param : [out]}
"""


def test_a_backward_entry_is_filled_and_may_take_only_the_result(load, device):
    ops = load(SQUASH)
    mp.register_formula("squash")(lambda x, times, negate: math.tanh((-x if negate else x) * times))
    x, slope = place(np.array([0.25]), device), 1 - math.tanh(0.5) ** 2
    assert np.asarray(ops.squash_grad(ops.squash(x, 2), x, 2, False)) == pytest.approx(slope / 2)
    gradient = mp.grad(lambda x: ops.squash(x, 2, True))
    assert np.asarray(gradient(x)) == pytest.approx(-2 * slope)
    assert np.asarray(mp.grad(gradient)(x)) == pytest.approx(8 * slope * math.tanh(0.5))


def test_a_backward_entry_that_lacks_what_the_derivative_needs(load):
    ops = load(SQUASH)
    mp.register_formula("squash")(lambda x: math.sin(x))
    with pytest.raises(NotImplementedError, match="needs the values of x, which squash_grad lacks"):
        ops.squash_grad(1.0, 1.0, 1, False)
    assert mp.grad(mp.grad(ops.squash))(1.0) == pytest.approx(-math.sin(1))


def test_a_backward_entry_keeps_its_own_kernel(load):
    ops = load(SQUASH)
    mp.register_formula("squash_grad")(lambda out_grad: 5 * out_grad)
    mp.register_formula("squash")(lambda x: math.tanh(x))
    assert mp.grad(ops.squash)(1.0) == 5


def test_a_formula_needs_override_for_a_taken_key_and_can_be_removed():
    def doubled(x):
        return 2 * x

    with pytest.raises(ValueError, match="override=True"):
        mp.register_formula("abs")(doubled)
    mp.register_formula("abs", override=True)(doubled)
    assert mp.abs(-1.0) == -2
    mp.unregister_kernel(doubled)
    assert mp.abs(-1.0) == 1


@pytest.mark.parametrize(
    ("formula", "message"), [(lambda x, beta: x, "takes beta"), (lambda alpha: alpha, "no tensor")]
)
def test_a_formula_that_does_not_fit_its_op(formula, message, load):
    load(AXPY)
    with pytest.raises(TypeError, match=f"axpy: .*{message}"):
        mp.register_formula("axpy")(formula)
    assert not mp.list_kernels("axpy")


def test_a_spec_may_list_several_in_place_pairs(load, device):
    ops = load("""
        - op : swap
          args : (Tensor x, Tensor y)
          output : Tensor(a), Tensor(b)
          infer_meta : {func : ElementwiseInferMeta}
          inplace : (x -> a), (y -> b)
    """)
    mp.register_formula("swap")(lambda x, y: (y, x))
    x, y = place(np.zeros(99), device), place(np.ones(99), device)
    ops.swap_(x, y)
    assert (np.asarray(x).sum(), np.asarray(y).sum()) == (99, 0)


@pytest.mark.parametrize("entry", ["squash_grad", "floored_grad"])
def test_a_written_gradient_is_what_higher_orders_follow(entry, load):
    @mp.elementwise
    def floored(x):
        return math.floor(x)

    op = floored
    if entry == "squash_grad":
        op = load(SQUASH.replace("Tensor out,", "Tensor x,").replace("[out]", "[x]")).squash
        mp.register_formula("squash")(floored.formula)
    assert mp.jvp(op, (1.5,), (1.0,)) == (1, 0)

    def written(x, out_grad):
        return 2 * x * out_grad

    mp.register_formula(entry)(written)
    assert (mp.grad(op)(1.5), mp.jvp(op, (1.5,), (1.0,))[1], mp.grad(mp.grad(op))(1.5)) == (3, 3, 2)
    mp.unregister_kernel(written)
    mp.register_kernel(entry, dtypes="float64")(lambda ctx, *arguments: arguments[-1].fill(7))
    assert mp.grad(op)(1.5) == 7
    with pytest.raises(NotImplementedError, match="forward mode"):
        mp.jvp(op, (1.5,), (1.0,))


def test_the_gradient_follows_a_formula_that_takes_a_built_in_key():
    assert mp.grad(mp.relu)(-1.0) == 0
    mp.register_formula("relu")(lambda x: 3 * x)
    assert mp.value_and_grad(mp.relu)(-1.0) == (-3, 3)


def test_a_pending_gradient_outlives_an_unchanged_reload(load):
    ops = load(SQUASH)
    mp.register_formula("squash")(lambda x: x * x)
    _, pullback = mp.vjp(ops.squash, 3.0)
    load(SQUASH)
    assert pullback(1.0) == (6,)


def test_no_operand_at_all():
    @mp.elementwise
    def maybe(x=None):
        return 1.0

    with pytest.raises(TypeError, match="maybe: every operand is None"):
        maybe()


def test_a_bool_result_that_is_written_into_a_float_passes_no_gradient():
    @mp.elementwise(outputs={"x": None, "y": "bool"})
    def mark(x, y):
        return x * y, y > 0

    assert mp.grad(lambda x, y: mp.add(*mark.inplace(x * 1, y * 1)), (0, 1))(
        *np.full((2, 1), 3.0)
    ) == (3, 3)


def test_a_lookup_leaves_integer_results_exact():
    table = np.array([2**53 + 1, 3])

    @mp.elementwise(outputs={"whole": "int64", "real": None, "is_inside": "bool"})
    def look(i):
        return table[i], table[i], i < 2

    whole, real, is_inside = look(np.int8([0, 7]))
    assert whole[0] == 2**53 + 1 and np.isnan(real[1]) and is_inside.tolist() == [True, False]
