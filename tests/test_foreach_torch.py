import pytest

import minphi as mp

torch = pytest.importorskip("torch")
SHAPES = [(3, 5), (0,), (), (4097,), (64, 33)]


def tensors(device, seed=0, **options):
    torch.manual_seed(seed)
    return [torch.randn(shape, device=device, **options) for shape in SHAPES]


def test_adamw_follows_torch(cuda_or_cpu):
    ours, theirs = (list(map(torch.nn.Parameter, tensors(cuda_or_cpu))) for _ in range(2))
    optimizer = torch.optim.AdamW(theirs, lr=0.01)
    first, second = (list(map(torch.zeros_like, ours)) for _ in range(2))
    for step in range(1, 6):
        grads = tensors(cuda_or_cpu, step)
        for parameter, grad in zip(theirs, grads, strict=True):
            parameter.grad = grad
        optimizer.step()
        with torch.no_grad(), mp.profile() as profile:
            mp.foreach(mp.adamw_, ours, grads, first, second, step, 0.01)
        assert len(profile.events) <= 3
    torch.testing.assert_close(ours, theirs)


def test_autograd_records_as_for_a_loop(cuda_or_cpu):
    def gradients(each):
        xs, ys = (tensors(cuda_or_cpu, seed, requires_grad=True) for seed in (0, 1))
        products = each(mp.multiply, xs, ys)
        each(mp.multiply_, products, xs)
        return torch.autograd.grad(sum(one.sum() for one in products), xs + ys)

    want = gradients(lambda op, *lists: list(map(op, *lists)))
    torch.testing.assert_close(gradients(mp.foreach), want, rtol=0, atol=0)


def test_each_call_sees_what_has_changed_in_its_tensors():
    xs = [torch.ones(2, 3), torch.ones(2, 3)]
    odd = (
        torch.arange(6.0).reshape(3, 2).T,
        torch.ones(2, 3, dtype=torch.float64),
        torch.ones(2, 4),
        torch.full((2, 3), 1j).conj().imag,
        xs[0],
    )
    for other in odd:
        for _ in range(3):
            mp.foreach(mp.multiply, xs, 2.0)
        assert torch.equal(mp.foreach(mp.multiply, [xs[0], other], 2.0)[1], other * 2)
    assert mp.foreach(mp.multiply, [xs[0], xs[1].to("meta")], 2.0)[1].is_meta
    xs[1].requires_grad_()
    with torch.no_grad():
        for _ in range(3):
            assert not mp.foreach(mp.multiply, xs, 2.0)[1].requires_grad
    assert mp.foreach(mp.multiply, xs, 2.0)[1].requires_grad


@pytest.mark.filterwarnings("ignore")
def test_tensors_without_strides_are_refused():
    x = torch.ones(2, 2)
    for odd in torch.nested.nested_tensor([x, x]), x.to_sparse(), x.to_sparse_csr():
        for _ in range(2):
            mp.foreach(mp.add, [x, x + 1], 1.0)
        with pytest.raises(TypeError, match="pass a dense one"):
            mp.foreach(mp.add, [x, odd], 1.0)


def test_a_loop_under_autograd_is_checked_first_too():
    weight, shrunk, first = torch.ones(3, requires_grad=True), torch.ones(300), torch.zeros(3)
    shrunk.untyped_storage().resize_(4)
    for target, y, message in (
        (torch.ones(3).numpy(), weight, "autograd"),
        (shrunk, 1.0, "no memory"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"item 1: .*{message}"):
            mp.foreach(mp.add_, [first, target], [weight, y])
        assert not first.any()


def freed():
    tensor = torch.zeros(3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.zeros(3, requires_grad=True), "is a leaf tensor"),
        (lambda: torch.zeros(4, requires_grad=True)[1:], "a view of a leaf tensor"),
        (torch.inference_mode()(lambda: torch.zeros(3)), "inference tensor"),
        (lambda: torch.zeros(1).expand(3), "share memory"),
        (freed, "no memory"),
    ],
)
def test_a_faulty_tensor_raises_before_anything_is_written(make, message):
    for _ in range(3):
        mp.foreach(mp.add_, [torch.zeros(3), torch.zeros(3)], 1.0)
    first = torch.zeros(3)
    with pytest.raises((RuntimeError, ValueError), match=f"item 1: .*{message}"):
        mp.foreach(mp.add_, [first, make()], 1.0)
    assert not first.any()


def test_writes_count_as_versions(cuda_or_cpu):
    weights = tensors(cuda_or_cpu)
    for _ in range(3):
        x = torch.ones(5, device=cuda_or_cpu, requires_grad=True)
        loss = (x * weights[0]).sum()
        mp.foreach(mp.add_, weights, 1.0)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_torch_compile_traces_the_loop():
    def f(xs, ys):
        return mp.foreach(mp.lerp, xs, ys, weight=[0.25] * len(xs))

    xs, ys = tensors("cpu"), tensors("cpu", 1)
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(xs, ys), f(xs, ys), rtol=0, atol=0)


@pytest.mark.gpu
def test_it_can_be_captured_in_a_cuda_graph():
    xs = [torch.zeros(n, device="cuda") for n in range(400)]
    rate = torch.zeros((), device="cuda")
    mp.foreach(mp.add_, xs, rate)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mp.foreach(mp.add_, xs, rate)
        doubled = mp.foreach(mp.multiply, xs, 2.0)
    for value in (1.0, 2.0):
        rate.fill_(value)
        graph.replay()
    assert (torch.cat(xs) == 3).all() and (torch.cat(doubled) == 6).all()
