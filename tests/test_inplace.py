import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import minphi as mp
from tests.support import assert_same, random, view_on


@pytest.fixture(params=["cpu", "mock", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request, mock):
    with mp.fallback("allow" if request.param == "mock" else "error"):
        yield request.param


@pytest.mark.parametrize("op", ["add", "subtract", "multiply", "divide", "lerp"])
def test_the_target_is_returned_with_the_result(op, anywhere):
    x, others = (
        random((5, 64), "float32"),
        [random((64,), "float32", 1), 0.25][: 1 + (op == "lerp")],
    )
    want, target = getattr(mp, op)(x, *others), mp.to_tensor(x.copy(), anywhere)
    assert getattr(mp, f"{op}_")(target, *others) is target
    assert_same(target, want)


@pytest.mark.parametrize(
    ("target", "operand"),
    [
        (np.s_[1:, 3:-2], np.s_[:-1, 3:-2]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[:], np.s_[0]),
        (np.s_[:], np.s_[:]),
        (np.s_[0, 1:-2], np.s_[1, 1:-2]),
        (np.s_[::2, ::-3], np.s_[1::2, ::3]),
    ],
)
def test_views_are_written_through_even_when_operands_overlap(target, operand, anywhere):
    base = random((6, 3000), "float32")
    want = base.copy()
    want[target] = base[target] + base[operand]
    tensor = mp.to_tensor(base, anywhere)
    mp.add_(view_on(tensor, base, base[target]), view_on(tensor, base, base[operand]))
    assert_same(tensor, want)


def test_a_transposed_operand_at_the_same_address():
    x = random((40, 40), "float32")
    want = x + x.T
    assert mp.add_(x, x.T) is x
    assert_same(x, want)


def test_the_target_keeps_its_dtype(anywhere):
    x, y = random((64,), "float16"), random((64,), "float32", 1)
    assert_same(mp.add_(mp.to_tensor(x.copy(), anywhere), y), (x + y).astype(np.float16))


def test_a_host_target_takes_a_device_operand(anywhere):
    x = np.ones(8, np.float32)
    assert mp.add_(x, mp.to_tensor(x.copy(), anywhere)) is x
    assert_same(x, np.full(8, 2, np.float32))


def test_a_packed_field_and_a_subclass_are_written_through():
    records = np.zeros(4, [("flag", "u1"), ("value", "f4")])
    mp.add_(records["value"], 2.0)
    assert records.tolist() == [(0, 2.0)] * 4
    subclass = np.ones(3, np.float32).view(np.recarray)
    assert mp.add_(subclass, 1.0) is subclass
    assert subclass.tolist() == [2, 2, 2]


def test_a_read_only_target_is_refused_even_after_a_like_call():
    x = np.ones(4, np.float32)
    mp.add_(x, 1.0)
    x.flags.writeable = False
    for target in (x, mp.to_tensor(x)):
        with pytest.raises(ValueError, match="add_: x is read-only"):
            mp.add_(target, 1.0)
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("shape", "strides"), [((3, 4), (0, 4)), ((3, 4), (8, 4)), ((3, 2), (12, 24))]
)
def test_a_self_overlapping_target_is_refused(shape, strides):
    base = np.zeros(32, np.float32)
    for target in (
        as_strided(base, shape, strides),
        mp.to_tensor(as_strided(base, shape, strides)),
    ):
        with pytest.raises(ValueError, match="share memory"):
            mp.add_(target, 1.0)
    assert not base.any()


def test_interleaved_axes_that_never_meet_are_accepted():
    base = np.zeros(8, np.float32)
    mp.add_(as_strided(base, (3, 2), (8, 12)), 1.0)
    assert base.tolist() == [1, 0, 1, 1, 1, 1, 0, 1]


def test_other_bad_targets():
    with pytest.raises(ValueError, match=r"lerp_: the result has shape \(2, 3\)"):
        mp.lerp_(np.ones(3), np.ones((2, 3)), 0.5)
    for target in ([1.0], 1.0, np.float32(1)):
        with pytest.raises(TypeError, match="cannot be written to"):
            mp.add_(target, 1.0)
