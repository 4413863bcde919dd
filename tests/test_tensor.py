import pickle

import numpy as np
import pytest

import minphi as mp
from minphi.core.devices import as_device
from minphi.core.dtypes import DTYPES
from tests.support import ROOT, assert_same, channels_last, random, spaced


def test_to_tensor_shares_host_memory():
    array = np.ones((2, 3), np.float32)
    tensor = mp.to_tensor(array)
    assert (tensor.shape, tensor.dtype, tensor.device, tensor.layout) == (
        (2, 3),
        "f4",
        "cpu",
        "NCHW",
    )
    assert mp.to_tensor(tensor) is tensor.to("CPU") is tensor
    for view in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        assert np.shares_memory(view, array)
    assert not np.shares_memory(np.array(tensor), array)


@pytest.mark.parametrize("view", [np.asarray, channels_last, spaced, np.asfortranarray])
def test_a_round_trip(view, device, mock):
    array = view(random((2, 3, 4, 5), "bfloat16"))
    tensor = mp.to_tensor(array, "mock").to(device)
    assert (tensor.device, tensor.layout) == (device, "NHWC" if view is channels_last else "NCHW")
    assert_same(tensor, array)
    assert_same(mp.to_tensor(array, device, "float64"), array.astype(np.float64))


def test_operators(device):
    a, b = np.array([1.0, 4.0]), np.array([2.0, -0.5])
    for expression in ("a + b", "2 - a", "A - b", "a * B", "3 / b", "a**b", "2**a", "-a", "abs(b)"):
        got = eval(
            expression, {"a": mp.to_tensor(a, device), "b": mp.to_tensor(b, device), "A": a, "B": b}
        )
        assert got.device == device
        np.testing.assert_allclose(got.numpy(), eval(expression.lower()), 1e-15)
    tensor = same = mp.to_tensor(a.copy(), device)
    tensor += 1
    tensor *= b
    assert tensor is same
    assert_same(tensor, (a + 1) * b)


def test_repr_and_scalars(mock):
    tensor = mp.to_tensor([1.5, 2], "mock", "float32")
    assert repr(tensor) == "Tensor([1.5, 2. ], shape=(2,), dtype=float32, device='mock')"
    assert (float(mp.to_tensor([2.5])), bool(mp.to_tensor(0))) == (2.5, False)
    with pytest.raises(ValueError, match="not one bool"):
        bool(tensor)
    with pytest.raises(ValueError, match="allow a copy"):
        np.asarray(tensor, copy=False)
    assert not hasattr(tensor, "__cuda_array_interface__")


def test_bfloat16_through_dlpack():
    torch = pytest.importorskip("torch")
    tensor = mp.to_tensor([1.5, -2], dtype="bfloat16")
    shared = torch.from_dlpack(tensor).mul_(2)
    assert (shared.dtype, tensor.numpy().tolist()) == (torch.bfloat16, [3, -4])


@pytest.mark.parametrize("dtype", DTYPES)
def test_pickling(dtype, device):
    array = channels_last(np.arange(24).reshape(1, 2, 3, 4).astype(DTYPES[dtype]))
    copy = pickle.loads(pickle.dumps(mp.to_tensor(array, device)))
    assert (copy.device, copy.layout) == (device, "NHWC")
    assert_same(copy, array)


def test_a_format_1_pickle_from_a_device_that_is_gone():
    with pytest.warns(UserWarning, match="onto the CPU"):
        tensor = pickle.loads((ROOT / "tests/data/tensor_format_1.pickle").read_bytes())
    assert (tensor.device, tensor.dtype.name) == ("cpu", "bfloat16")
    assert tensor.numpy().tolist() == [[1.5, -2], [0, 256]]


def test_unusable_devices_say_why():
    with pytest.raises(ValueError, match="unknown device 'gup'"):
        mp.to_tensor(1, "gup")
    with pytest.raises(ValueError, match="bad index"):
        mp.to_tensor(1, "gpu:x")
    with pytest.raises(mp.DeviceError, match=r"install|does not exist"):
        mp.to_tensor(1, "cuda:99")
    assert as_device("CUDA:0", "test") == "gpu"
    assert mp.to_tensor(1, "auto").device in ("cpu", "gpu")


def test_numpy_functions_and_comparisons(device):
    array = same = np.ones(2)
    array -= (tensor := mp.to_tensor([1.0, np.nan], device))
    assert array is same
    assert_same(array, [0, np.nan])
    assert np.isnan(tensor).tolist() == (tensor != 1).tolist() == [False, True]
    assert (tensor == tensor).tolist() == [True, False]
    with pytest.raises(TypeError):
        np.sqrt(array, out=tensor)


def test_python_ints_convert_exactly_or_not_at_all():
    assert mp.to_tensor([1, 2**63 + 1], dtype="uint64").numpy().tolist() == [1, 2**63 + 1]
    assert float(mp.to_tensor(10**20, dtype="float64")) == 1e20
    with pytest.raises(ValueError, match=r"to_tensor: .*300"):
        mp.to_tensor([300], dtype="uint8")


def test_a_copy_keeps_a_nans_bits(device):
    bits = np.array([0xFFC1, 0x7F81] * 9, np.uint16)
    assert_same(
        mp.cast(mp.to_tensor(bits.view(DTYPES["bfloat16"]), device), "bfloat16").numpy().view("u2"),
        bits,
    )


def test_len():
    tensor = mp.to_tensor(np.ones((3, 2)))
    assert len(tensor) == 3 and np.array([tensor, tensor]).shape == (2, 3, 2)
    with pytest.raises(TypeError, match="has no axes"):
        len(mp.to_tensor(1.0))
