"""torch's memory that has moved or died, and memory that two libraries share."""

import pickle

import numpy as np
import pytest

import minphi as mp

torch = pytest.importorskip("torch")
MOVES = {
    "freed": lambda t: t.untyped_storage().resize_(0),
    "shrunk": lambda t: t.untyped_storage().resize_(8),
    "grown": lambda t: t.resize_(1 << 20),
}


@pytest.mark.parametrize("grad", [False, True])
def test_a_view_of_a_freed_storage_is_refused_after_a_like_call(grad, cuda_or_cpu):
    flat = torch.ones(2000, device=cuda_or_cpu)
    x, other = flat[1000:].detach().requires_grad_(grad), flat[:1000].clone()
    out = mp.multiply(x, x)
    mp.add(other, other, out=flat[1000:].clone())
    MOVES["freed"](flat)
    calls = [lambda: mp.multiply(x, x), lambda: mp.add(other, other, out=x.detach())]
    for call in [*calls, lambda: mp.to_tensor(x.detach()), *[out.sum().backward] * grad]:
        with pytest.raises(ValueError, match="no memory"):
            call()


def test_a_shrunk_storage_is_refused(cuda_or_cpu):
    x = torch.ones(7, 1003, device=cuda_or_cpu)
    MOVES["shrunk"](x)
    for call in (mp.abs, mp.to_tensor, mp.grad(mp.sum)):
        with pytest.raises(ValueError, match="its storage has 8 bytes"):
            call(x)


@pytest.mark.parametrize("move", MOVES)
def test_a_view_and_a_pullback_notice_that_memory_moved(move, cuda_or_cpu):
    w, x = torch.full((100,), 2.0, device=cuda_or_cpu), torch.ones(100, device=cuda_or_cpu)
    view, (_, pullback) = mp.to_tensor(w), mp.vjp(lambda x: mp.multiply(x, w), x)
    program = mp.build(mp.abs, view)
    assert float(mp.sum(view)) == float(mp.sum(program(view))) == float(pullback(x)[0].sum()) == 200
    MOVES[move](w)
    uses = [
        mp.sum,
        mp.Tensor.numpy,
        pickle.dumps,
        torch.from_dlpack,
        program,
        lambda _: pullback(x),
    ]
    for use in uses:
        with pytest.raises(RuntimeError, match=r"moved or freed|other memory|overwritten"):
            use(view)


def test_a_view_keeps_the_storage_that_its_tensor_gave_up():
    w = torch.full((3,), 2.0)
    view = mp.to_tensor(w)
    w.data = torch.zeros(5)
    assert float(mp.sum(view)) == 6
    shared = torch.ones(3)
    view = mp.to_tensor(shared)
    shared.share_memory_()
    with pytest.raises(RuntimeError, match="sum: x is a view"):
        mp.sum(view)


def test_a_recorded_write_minds_numpy_operands_in_the_same_memory():
    w, a = torch.full((2,), 5.0, dtype=torch.float64, requires_grad=True), np.array([2.0, 3.0])
    mp.multiply(w, a, out=torch.from_numpy(a)).sum().backward()
    assert w.grad.tolist() == [2, 3]
    product = mp.multiply(w, a)
    mp.add_(torch.from_numpy(a), w)
    with pytest.raises(RuntimeError, match="which add_ has overwritten"):
        product.sum().backward()


@pytest.mark.gpu
def test_a_pullback_outlives_its_forward_calls_stream():
    cupy = pytest.importorskip("cupy")
    x = cupy.ones(1024, cupy.float32)
    mp.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        _, pullback = mp.vjp(lambda x: mp.multiply(x + 2.0, x), x)
    junk = [bytes([255]) * n for n in range(520, 4096, 8)]  # over the stream's freed record
    assert float(pullback(x)[0].max()) == 4 and junk
