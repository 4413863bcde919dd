"""Masks and labels are never dropped in silence, and a kernel's slips are caught."""

from collections import deque

import numpy as np
import pytest

import minphi as mp
from tests.support import AXPY

ROW = np.ma.masked_equal([1, -999], -999)


class GivesMasked:
    def __array__(self, dtype=None, copy=None):
        return ROW


@pytest.mark.parametrize(
    "operand",
    [ROW, [ROW, ROW], ([[1, 2], ROW],), [1.0, np.ma.masked], deque([ROW]), GivesMasked()],
    ids=["bare", "list", "nested", "constant", "deque", "__array__"],
)
def test_a_mask_is_refused_wherever_it_is(operand):
    mp.sum([1.0, 2.0])
    for use in (mp.sum, mp.to_tensor, lambda x: mp.to_tensor(x, dtype="int64")):
        with pytest.raises(TypeError, match=r"masked array.*\.filled\(\)"):
            use(operand)


def test_pandas_labels():
    pd = pytest.importorskip("pandas")
    a = pd.Series([1.0, 2, 3], index=list("abc"))
    table = pd.DataFrame(np.ones((2, 3)), columns=list("abc"))
    assert type(mp.add(a, a)) is np.ndarray and mp.add(a, a.to_numpy()[::-1]).tolist() == [4] * 3
    assert mp.multiply(table, a).tolist() == [[1, 2, 3]] * 2
    assert mp.sum([a, a], 0).tolist() == [2, 4, 6]
    np.testing.assert_allclose(mp.cross_entropy(table, classes := pd.Series([0, 2])), np.log(3))
    calls = [
        lambda: mp.add(a, a[::-1]),
        lambda: mp.lerp(a, 0.0, a.reset_index(drop=True)),
        lambda: mp.add(table, a[::-1]),
        lambda: mp.add(table, table[::-1]),
        lambda: mp.add(a, a[:1]),
        lambda: mp.sum([a, a[::-1]], 0),
        lambda: mp.multiply_grad(a, a, a[::-1]),
        lambda: mp.cross_entropy(table, classes[::-1]),
        lambda: mp.grad(lambda w: mp.sum(mp.lerp(a, a[::-1], w)))(0.5),
        lambda: mp.build(lambda: mp.add(a, a[::-1])),
        lambda: mp.vjp(mp.add, a, a[::-1]),
        lambda: mp.build(mp.add, a, a)(a, a[::-1]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"different labels.*to_numpy"):
            call()


def test_xarray_dimensions_and_coordinates():
    xr = pytest.importorskip("xarray")
    d = xr.DataArray(np.arange(4.0).reshape(2, 2), {"y": [10, 20]}, ("x", "y"))
    assert mp.subtract(d, d.isel(x=0)).tolist() == [[0, 0], [2, 2]]
    assert mp.subtract(d, d.drop_vars("y")).tolist() == [[0, 0], [0, 0]]
    for other in (d.T, d.isel(y=0), d.T.variable):
        with pytest.raises(ValueError, match="subtract: x and y have dimensions"):
            mp.subtract(d, other)
    with pytest.raises(ValueError, match="different labels on axis -1"):
        mp.subtract(d, d.isel(y=[1, 0]))


def test_equal_attributes_reach_the_kernel_and_the_rule_as_given(load):
    seen = []
    mp.register_infer_meta("Reads")(lambda ctx, x, y, s: seen.append(s) or (x.shape, ctx.dtype))
    ops = load(
        AXPY.replace("float", "Scalar").replace("ElementwiseInferMeta, param : [x, y]", "Reads")
    )
    mp.register_kernel("axpy", dtypes="float64")(lambda ctx, x, y, s, out: seen.append(s))
    given = [0.0, -0.0, 1, 1.0]
    for value in given:
        ops.axpy(1.0, 1.0, value)
    assert repr(seen[::2]) == repr(seen[1::2]) == repr(given)


def test_a_kernel_that_returns_not_implemented(load):
    ops, out = load(AXPY), np.zeros(())
    mp.register_kernel("axpy", dtypes="float64")(lambda ctx, x, y, alpha, out: NotImplemented)
    for call in (ops.axpy, lambda x, y: ops.axpy(x, y, out=out), mp.build(ops.axpy, 1.0, 1.0)):
        with pytest.raises(NotImplementedError, match=r"axpy: no kernel.*handed the call over"):
            call(1.0, 1.0)
    assert out == 0


def test_a_list_of_targets_gets_the_right_advice():
    with pytest.raises(TypeError, match="call lerp_ on each of its arrays in a loop"):
        mp.lerp_([np.ones(2), np.ones(3)], [np.ones(2), np.ones(3)], 0.5)
