"""Where the numeric rules are silent, PyTorch decides."""

import itertools

import numpy as np
import pytest

from tests.support import run

torch = pytest.importorskip("torch")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.5, -3.0, np.inf, -np.inf, np.nan]
FUNCTIONS = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "elementwise_pow": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "fmax": torch.fmax,
    "fmin": torch.fmin,
    "abs": torch.abs,
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_special_values_forward_and_backward(op, device):
    arrays = list(
        np.array(list(itertools.product(SPECIAL, repeat=1 if op == "abs" else 2))).T.copy()
    )
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    out, out_grad = FUNCTIONS[op](*leaves), np.full(arrays[0].shape, 1.5)
    out.backward(torch.tensor(out_grad))
    (got,) = run(op, device, *arrays)
    np.testing.assert_allclose(got, out.detach(), 1e-14)
    gradients = run(f"{op}_grad", device, *arrays, *[got] * (op == "divide"), out_grad)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_allclose(gradient, leaf.grad, 1e-14)


def test_lerp_weight_gradient(device):
    x, y, weight = (torch.randn(s, dtype=torch.float64) for s in [(5, 1), (4, 5, 6), (4, 1, 1)])
    out_grad = torch.randn(4, 5, 6, dtype=torch.float64)
    torch.lerp(x, y, weight.requires_grad_()).backward(out_grad)
    (got,) = run(
        "lerp_weight_grad", device, *(t.detach().numpy().copy() for t in (x, y, weight, out_grad))
    )
    np.testing.assert_allclose(got, weight.grad, 1e-12, 1e-12)


@pytest.mark.parametrize(
    ("first", "second", "second_shape"),
    [
        ("float16", "bfloat16", (8,)),
        ("float16", "float32", (8,)),
        ("float32", "float64", (8,)),
        ("float32", "float64", ()),
        ("bfloat16", "float32", ()),
        ("int32", "int64", (8,)),
        ("int32", "int64", ()),
        ("uint8", "int32", (8,)),
    ],
)
def test_mixed_dtypes(first, second, second_shape, device):
    from minphi.core.dtypes import DTYPES

    x, y = np.arange(8.0), np.full(second_shape, 3.0)
    want = torch.tensor(x).to(getattr(torch, first)) * torch.tensor(y).to(getattr(torch, second))
    (got,) = run("multiply", device, x.astype(DTYPES[first]), y.astype(DTYPES[second]))
    assert f"torch.{got.dtype}" == str(want.dtype)
    np.testing.assert_array_equal(got.astype(np.float64), want.double())
