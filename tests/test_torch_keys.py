"""A tensor's key tells apart all that a bound call depends on, however it is read."""

import itertools
import sys

import pytest

import minphi as mp
from tests.support import run_python

torch = pytest.importorskip("torch")

from minphi.interop.torch import layout, private  # noqa: E402


@pytest.fixture(params=["as installed", "without the exchange API"])
def read(request, monkeypatch):
    if request.param != "as installed":
        monkeypatch.setattr(layout, "describer", lambda kind: None)
    return layout.layout_reader(private._has_no_memory)


def test_different_tensors_have_different_keys(read, cuda_or_cpu):
    place = cuda_or_cpu
    names = "float16 bfloat16 float32 float64 int8 uint8 uint4 int16 uint16 int32 int64 bool"
    shapes = [(), (1,), (0,), (6,), (1, 6), (2, 3), (3, 2), (0, 3), (1,) * 40 + (2,), (1,) * 41]
    tensors = [
        torch.empty(shape, dtype=getattr(torch, name), device=place)
        for name, shape in itertools.product(names.split(), shapes)
    ]
    base = torch.empty(24, device=place)
    tensors += [base.as_strided((2, 3), steps) for steps in [(1, 2), (6, 1), (3, 2), (0, 1)]]
    tensors += [torch.empty(6)] * (place != "cpu")
    keys = list(map(read, tensors))
    assert None not in keys and len({*keys}) == len(tensors)
    assert keys == list(map(read, tensors))
    assert read(base[:6]) == read(base[6:12])


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_cannot_be_addressed_has_no_key(read):
    freed, wrapped = torch.ones(8), []
    view = freed[4:]
    freed.untyped_storage().resize_(0)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        transform(lambda x: wrapped.append(x) or x.sum())(torch.ones(8)[4:])
    meta, zeros = torch.empty(8, device="meta"), torch._efficientzerotensor(8)
    far = torch.empty(1 << 41, dtype=torch.uint8, device="meta")[-4:]
    others = [far, torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]
    others += [torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])]
    tensors = [freed, view, meta, meta[4:], meta[:0], zeros, zeros[4:], *wrapped, *others]
    assert list(map(read, tensors)) == [None] * len(tensors)


def test_reading_keeps_no_reference(read):
    for tensor in (torch.ones(2), torch.ones(0), torch.eye(2).to_sparse()):
        before = sys.getrefcount(tensor)
        for _ in range(10):
            read(tensor)
        assert sys.getrefcount(tensor) == before


def test_a_saved_tensor_whose_data_was_swapped_is_read_anew():
    x, y = torch.ones(2, 2, requires_grad=True), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    torch.autograd.grad(mp.multiply(x, y), x, torch.ones(2, 2))
    out = mp.multiply(x, y)
    y.data = y.data.t()
    assert torch.equal(torch.autograd.grad(out, x, torch.ones(2, 2))[0], y)


def test_importing_torch_compiles_nothing(tmp_path):
    run_python("import minphi, torch", MINPHI_CACHE_DIR=str(tmp_path), MINPHI_CACHE_MB="1GB")
    assert not list(tmp_path.iterdir())
