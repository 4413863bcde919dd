"""`@mp.rowwise` and `minphi.row`."""

import math

import numpy as np
import pytest

import minphi as mp
from minphi import row
from minphi.core.dtypes import DTYPES
from tests.support import AXPY, assert_same, place, random
from tests.test_pickling import in_a_fresh_process
from tests.test_row_ops import check, torch

X, SCALE = random((7, 150), "float64"), random((7, 1), "float64", 1)


def as_op(formula):
    def wrapped(x, s):
        return formula(x, s)

    return mp.rowwise(wrapped)


def total(x):
    return x.sum(-1, keepdim=True)


def normalised(x):
    return x / math.sqrt(row.sum(x * x))


def clipped_share(x, s):
    if x < 0:
        x = 0
    elif x > 1:
        x = math.sqrt(x)
    return s * x / row.sum(x)


def by_row(x, s):
    if s > 0:
        return x - row.min(x)
    return x * row.mean(x * s) if row.sum(x) > 0 else x


def iterated(x, s):
    for _ in range(3):
        x = math.tanh(x - s * row.mean(x * x))
    return x


def iterated_in_torch(x, s):
    for _ in range(3):
        x = torch.tanh(x - s * total(x * x) / 150)
    return x


def clipped_in_torch(x, s):
    x = torch.where(x > 1, x.clamp(min=1).sqrt(), x.clamp(min=0))
    return s * x / total(x)


FORMULAS = {
    "a branch before a reduction": (clipped_share, clipped_in_torch),
    "branches of whole rows": (
        by_row,
        lambda x, s: torch.where(
            s > 0, x - x.amin(-1, True), torch.where(total(x) > 0, x * total(x * s) / 150, x)
        ),
    ),
    "a branch after a reduction": (
        lambda x, s: s * x if x > row.mean(x) else 0.0,
        lambda x, s: torch.where(x > total(x) / 150, s * x, 0),
    ),
    "a loop": (iterated, iterated_in_torch),
    "a helper, twice": (
        lambda x, s: normalised(x) * normalised(x + s),
        lambda x, s: x / x.norm(2, -1, True) * (x + s) / (x + s).norm(2, -1, True),
    ),
    "one value a row": (
        lambda x, s: s * (row.max(x) - row.min(x * s)) + row.sum(s),
        lambda x, s: s * (x.amax(-1, True) - (x * s).amin(-1, True)) + 150 * s,
    ),
    "a maximum that does not cancel": (
        lambda x, s: math.exp(x - row.max(x)) / (s * s + row.sum(math.exp(x - row.max(x)))),
        lambda x, s: (e := (x - x.amax(-1, True)).exp()) / (s * s + total(e)),
    ),
    "places": (
        lambda x, s: x * (row.index() + s) / row.length() + row.sum(x if row.index() < 9 else 0),
        lambda x, s: x * (torch.arange(150) + s) / 150 + total(x[:, :9]),
    ),
    "no reduction": (lambda x, s: x * s, lambda x, s: x * s),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_two_orders_against_torch(name, device):
    formula, reference = FORMULAS[name]
    op = as_op(formula)
    check(op, reference, [X, SCALE], device)

    def in_torch(x, s):
        out = reference(x, s)
        gx, gs = torch.autograd.grad((out * out).sum(), (x, s), create_graph=True)
        return gx * gs

    gradients = mp.grad(lambda x, s: mp.sum(op(x, s) * op(x, s)), (0, 1))
    check(lambda x, s: mp.multiply(*gradients(x, s)), in_torch, [X, SCALE], device, slack=100)


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_half_type_along_or_across_memory(name, across, device):
    x, scale = random((24, 150), "float16"), random((24, 1), "float16", 1)
    formula, reference = FORMULAS[name]
    check(as_op(formula), reference, [np.asfortranarray(x) if across else x, scale], device)


def test_a_half_type_keeps_its_range_and_its_exact_quotients(device):
    @mp.rowwise(outputs=("share", "angle", "level", "weight"))
    def ratios(x):
        top, least = row.max(x), row.min(x)
        return (
            x / top,
            math.acos(x / least if x < 0 else 0.0),
            math.floor(x / least * 2),
            math.exp(-x),
        )

    x = np.arange(1, 201)[:, None] * np.array([-1, 0.5, 1])
    x = np.concatenate([x, x[:9] * 2.0**-131, x[:2] * 2.0**126]).astype(DTYPES["bfloat16"])
    share, angle, level, weight = (np.asarray(one, float) for one in ratios(place(x, device)))
    assert (share == [-1, 0.5, 1]).all() and not angle[:, 0].any() and (level == [2, -1, -2]).all()
    np.testing.assert_allclose(weight[:, 2], np.exp(-x[:, 2].astype(float)), 2**-8, 2.0**-134)


SHIFTS = {
    "products": lambda x, s: x * s - row.max(x) * s,
    "swapped factors": lambda x, s: s * x - row.max(x * s),
    "quotients": lambda x, s: x / s - row.max(x) / s,
    "a share": lambda x, s: (1 - x / row.max(x)) * 1e9,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", SHIFTS)
def test_a_row_that_is_all_masked_cancels_exactly(name, dtype, device):
    shift = SHIFTS[name]

    @mp.rowwise
    def shares(x, s):
        weight = math.exp(shift(x, s))
        return weight / row.sum(weight)

    x = place((-(1.37 ** np.arange(60, 220))[:, None] * np.ones(8)).astype(DTYPES[dtype]), device)
    out, pullback = mp.vjp(lambda x: shares(x, 1.3), x)
    assert (np.asarray(out) == 0.125).all()
    if name != "a share":
        assert np.isfinite(np.asarray(pullback(out)[0], float)).all()


@pytest.mark.parametrize("shape", [(40, 9000), (2, 200_000)])
def test_sums_that_share_a_pass_with_their_maxima(shape, device):
    def two(x, s):
        weights, inverse = math.exp(x - row.max(x)), math.exp(-x - row.max(-x))
        return row.sum(s * (weights * x)) / row.sum(weights) + math.log(row.sum(inverse))

    def reference(x, s):
        return s * total(x.softmax(-1) * x) + (-x).logsumexp(-1, True) + x.amin(-1, True)

    x = random(shape, "float32") + np.linspace(0, 9, shape[1], dtype=np.float32)
    check(as_op(two), reference, [x, random((shape[0], 1), "float32")], device)


def test_the_contracts_example(device):
    @mp.rowwise
    def nll(x, label):
        top = row.max(x)
        chosen = row.sum(x if row.index() == label else 0.0)
        return top + math.log(row.sum(math.exp(x - top))) - chosen

    label = np.arange(7)[:, None] * 20
    check(nll, lambda x, label: -x.log_softmax(-1).gather(-1, label), [X, label], device)
    text = mp.explain("nll_grad", X, label, SCALE).code("formula")
    assert (text.count("row.max("), text.count("row.sum(")) == (1, 1)


@pytest.mark.parametrize("shape", [(4, 33, 6, 7), (2, 700, 1, 40)])
def test_an_axis_with_a_weight_along_it(shape, device):
    @mp.rowwise
    def scaled(x, weight, eps=1e-3):
        return x * weight / math.sqrt(row.mean(x * x) + eps)

    def reference(x, weight, axis):
        return x * weight / ((x * x).mean(axis, True) + 1e-3).sqrt()

    operands = [random(shape, "float32"), random((shape[1], 1, 1), "float32", 1)]
    check(scaled, reference, operands, device, axis=1)


def test_extremes_propagate_nan_and_split_ties(device):
    @mp.rowwise(outputs=("low", "high"))
    def extremes(x):
        return row.min(x), row.max(x)

    x = np.array([[1, 3, 3, 1, 1, 1], [0, np.nan, 0, 0, 0, 0], [-np.inf] * 6])
    (low, high), pullback = mp.vjp(extremes, place(x, device))
    assert_same(low, x.min(1, keepdims=True))
    assert_same(high, x.max(1, keepdims=True))
    assert np.asarray(pullback((4.0, 10.0))[0])[0].tolist() == [1, 5, 5, 1, 1, 1]


def test_the_gradient_takes_the_branch_that_the_forward_took(device):
    op = as_op(lambda x, s: s * x if x / row.max(x) >= 1 else 0.0)
    x = place(np.array([[49.0, 1]]), device)  # 49 * (1 / 49) is under 1
    assert np.asarray(mp.vjp(op, x, x)[1](1.0)[1]).tolist() == [[49, 0]]


@pytest.mark.parametrize("size", [1e-25, 1e20])
def test_the_gradient_keeps_a_formulas_own_scaling(size, device):
    @mp.rowwise
    def norm(x):
        top = row.max(abs(x))
        return top * math.sqrt(row.sum((x / top) ** 2))

    gradient = mp.grad(norm)(place(np.float32([3, 4]) * np.float32(size), device))
    np.testing.assert_allclose(np.asarray(gradient), [0.6, 0.8], 1e-5)


def test_a_row_that_takes_no_part_adds_nothing(device):
    @mp.rowwise
    def masked(x, mask, s):
        scale = s / math.sqrt(row.sum(x * x if mask else 0.0))
        return x * scale if mask else 0.0

    x = place(np.array([[3.0, 4], [1, 2]]), device)
    mask = place(np.array([[True, True], [False, False]]), device)
    x_grad, _, s_grad = mp.vjp(masked, x, mask, 2.0)[1](1.0)
    assert float(s_grad) == pytest.approx(1.4) and not np.asarray(x_grad)[1].any()
    share = as_op(lambda x, s: x * s / row.sum(x))
    assert float(mp.vjp(share, place(np.ones((2, 0)), device), 2.0)[1](1.0)[1]) == 0


def test_an_empty_row(device):
    @mp.rowwise(outputs=("total", "mean"))
    def sums(x):
        return row.sum(x), row.mean(x)

    @mp.rowwise
    def largest(x):
        return row.max(x)

    empty = place(np.ones((2, 0)), device)
    assert_same(sums(empty).total, np.zeros((2, 1)))
    assert np.isnan(np.asarray(sums(empty).mean)).all()
    assert largest(place(np.ones((0, 0)), device)).shape == (0, 1)
    with pytest.raises(ValueError, match=r"largest: the rows along axis 1 of shape \(2, 0\)"):
        largest(empty)


@pytest.mark.parametrize("shape", [(9, 300), (1, 400_000)])
def test_integer_reductions_are_exact(shape, device):
    @mp.rowwise(outputs={"first": "int64", "count": "int32", "total": "int64", "any": "bool"})
    def survey(x, word):
        first = row.min(row.index() if x == row.max(x) else row.length())
        return first, row.sum(x > 0), row.sum(word), row.max(x > 3)

    x, word = random(shape, "float16"), np.full(shape[1], 2**40 + 1)
    found = survey(place(x, device), place(word, device))
    want = x.argmax(1), (x > 0).sum(1, "i4"), word.sum().repeat(len(x)), (x > 3).any(1)
    for got, expected in zip(found, want, strict=True):
        assert_same(got, expected[:, None])


def test_a_long_sum_does_not_drift(device):
    x = place(np.full(1 << 22, 0.1, np.float32), device)
    assert np.asarray(as_op(lambda x, s: row.mean(x))(x, 0.0)) == pytest.approx(0.1, 5e-7)


def test_in_place_and_into_out(device):
    @mp.rowwise(outputs=("x", "s"))
    def centre(x, s):
        return x - row.mean(x) * s, row.mean(x)

    x, s, out = place(X.copy(), device), place(SCALE.copy(), device), place(X * 0, device)
    want = centre(x, s, out=(out, None))
    centre.inplace(x, s)
    np.testing.assert_allclose(np.asarray(out), X - X.mean(1, keepdims=True) * SCALE, 0, 1e-14)
    assert_same(x, out)
    assert_same(s, want.s)


def test_a_written_gradient(device):
    op = as_op(lambda x, s: s * (x - row.mean(x)))
    op.gradient(lambda x, s, out_grad: (s * (out_grad - row.mean(out_grad)), 2 * out_grad * x))
    seed = random(X.shape, "float64", 3)
    got = mp.vjp(op, place(X, device), place(SCALE, device))[1](seed)
    want = SCALE * (seed - seed.mean(1, keepdims=True)), 2 * (seed * X).sum(1, keepdims=True)
    for ours, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(np.asarray(ours), expected, 1e-12, 1e-14)


def test_a_row_op_is_a_helper_too():
    np.testing.assert_allclose(as_op(lambda x, s: s * mp.softmax(x))(X, 2.0), 2 * mp.softmax(X))


def test_a_bad_index_spoils_its_whole_row():
    table = np.array([1.0, 2.0])
    got = as_op(lambda x, s: x + row.sum(table[int(x)]))(np.array([[0.0, 1], [0, 5]]), 0.0)
    assert_same(got, np.array([[3, 4], [np.nan, np.nan]]))
    assert as_op(lambda x, s: row.sum(table[int(x)]))(np.ones(0), 0.0) == 0


def only_some(x, s):
    if x > 0:
        return row.sum(x)
    return 0.0


def halving(x, s):
    while x > row.mean(x):
        x /= 2
    return x


def counted(x, s):
    for _ in range(int(s)):
        x -= row.mean(x)
    return x


@pytest.mark.parametrize(
    ("formula", "reason", "line"),
    [
        (only_some, "row.sum is reached by only some elements", "return row.sum(x)"),
        (lambda x, s: normalised(x) if x > 0 else normalised(s), "only some", "row.sum(x * x)"),
        (halving, "only some|must be traced", ""),
        (counted, r"must be traced, but a loop's length .*test_rowwise.py:\d+", ""),
    ],
)
def test_what_a_row_cannot_do_is_refused_with_its_line(formula, reason, line):
    with pytest.raises(TypeError, match=rf"wrapped: .*test_rowwise.py:\d+: .*({reason})") as caught:
        as_op(formula)(X, SCALE)
    assert line in str(caught.value)


def test_a_row_call_needs_a_row_formula():
    @mp.elementwise
    def centre(x):
        return x - row.mean(x)

    with pytest.raises(TypeError, match=r"centre: .*row.mean needs a row; .*@minphi.rowwise"):
        centre(X)
    with pytest.raises(TypeError, match=r"row\.sum: there is no row here"):
        row.sum(X)

    def f(x, axis):
        return x

    with pytest.raises(TypeError, match="'axis' is reserved"):
        mp.rowwise(f)


def test_a_row_formula_for_an_op_from_a_spec(load, device):
    ops = load("""
        - op : power_mean
          args : (Tensor x, float p = 2.0, int axis = -1)
          output : Tensor(out)
          infer_meta : {func : RowInferMeta, param : [x, axis]}
    """)
    mp.register_formula("power_mean")(lambda x, p: row.mean(abs(x) ** p) ** (1 / p))

    def reference(x, p, axis):
        return (abs(x) ** p).mean(axis, True) ** (1 / p)

    check(ops.power_mean, reference, [X], device, p=3.0, axis=0)
    load(AXPY, "other.yaml")
    with pytest.raises(TypeError, match="a row formula needs RowInferMeta"):
        mp.register_formula("axpy")(lambda x: row.sum(x))


def test_it_travels_in_a_pickle(tmp_path):
    @mp.rowwise
    def share(x):
        return x / row.sum(x)

    expression = (
        "value([[1.0], [3.0]], axis=0).tolist(), mp.jvp(value, ([1.0, 1],), ([4.0, 0],))[1]"
    )
    assert in_a_fresh_process(share, expression, tmp_path) == "[[0.25], [0.75]] [ 1. -1.]"


def test_its_code():
    explained = mp.explain("softmax", X)
    assert "row.sum(" in explained.code("formula") and "minphi_kernel:" in explained.code("asm")


def test_row_functions_through_the_package(device):
    found = as_op(lambda x, s: x / mp.row.sum(x * s))(place(X, device), SCALE)
    np.testing.assert_allclose(np.asarray(found), X / (X * SCALE).sum(-1, keepdims=True), 1e-10)


def test_the_sum_op_in_the_place_of_the_rows():
    with pytest.raises(TypeError, match=r"mp\.sum is an op on whole arrays"):
        as_op(lambda x, s: x / mp.sum(x * s) + row.max(x))(X, SCALE)
