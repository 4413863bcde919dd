"""Ops under `torch.compile` and PyTorch's other tracers."""

import gc
import weakref

import numpy as np
import pytest

import minphi as mp
from tests.support import AXPY, run_python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(x, y, w):
    mixed = mp.lerp(x.sin(), y, w)
    limit, indices = mp.kthvalue(mp.abs(mixed), x.shape[1] - 1, axis=1, keepdim=True)
    clipped = mp.minimum(mixed, limit)
    mp.multiply_(clipped, y)
    return mp.sum(mp.cast(mp.add(clipped, 2), torch.float64), axis=(0, 1)), indices


def with_gradients(f, *operands):
    out, *rest = f(*operands)
    return out, *rest, *torch.autograd.grad(out.sum(), operands)


def inputs(rows, columns, device):
    shapes = [(rows, columns), (columns,), (rows, 1)]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_full_graph_with_gradients(backend, cuda_or_cpu):
    operands = inputs(4, 9, cuda_or_cpu)
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    torch.testing.assert_close(with_gradients(compiled, *operands), with_gradients(step, *operands))


def test_one_graph_serves_many_shapes():
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs(5, 7, "cpu"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, columns in [(3, 11), (12, 4), (40, 33)]:
            operands = inputs(rows, columns, "cpu")
            got, want = (with_gradients(f, *operands) for f in (compiled, step))
            torch.testing.assert_close(got, want)


def test_the_first_call_of_a_process_may_be_compiled():
    printed = run_python("""
        import minphi as mp, torch
        f = torch.compile(lambda x: mp.lerp(x, 3.0, 0.5), fullgraph=True, backend="aot_eager")
        print(f(torch.ones(1)).item())
    """)
    assert printed == "2.0"


def test_users_ops_and_calls_by_name(load):
    ops = load(AXPY)

    @mp.register_kernel("axpy", dtypes="float32")
    def axpy(ctx, x, y, alpha, out):
        out[...] = alpha * x + y

    @mp.elementwise
    def cube(x):
        return x * x * x

    def f(x):
        y = ops.axpy(cube(x), np.ones(2, np.float32), alpha=2.0)
        none, gradient = mp.multiply_grad(y, x, x, wanted=(False, True))
        return mp.call("subtract", gradient, y=1), cube(x=x), none, mp.cast(x, np.float16)

    x = torch.tensor([1.0, 2.0])
    got = torch.compile(f, fullgraph=True, backend="aot_eager")(x)
    assert (got[0].tolist(), got[1].tolist(), got[2]) == ([2, 33], [1, 8], None)
    assert got[3].dtype == torch.float16


def test_an_argument_is_updated_in_place(cuda_or_cpu):
    average = torch.zeros(3, device=cuda_or_cpu)
    update = torch.compile(lambda a, b: mp.lerp_(a[1:], b, 0.5), fullgraph=True)
    for _ in range(2):
        update(average, torch.ones(2, device=cuda_or_cpu))
    assert average.tolist() == [0, 0.75, 0.75]


def test_a_bad_call_keeps_its_message():
    with pytest.raises(Exception, match="kthvalue: k=9 is out of range"):
        torch.compile(lambda x: mp.kthvalue(x, 9), fullgraph=True)(torch.ones(3))


def test_numpy_calls_inside_a_compiled_function_still_work():
    def f(x):
        return mp.add(x, mp.add(np.arange(3.0) * 2, ones))

    ones = mp.to_tensor(np.ones(3))
    assert torch.compile(f, backend="eager")(torch.ones(3)).tolist() == [2, 4, 6]


def test_a_program_is_traced_as_its_function():
    program = mp.build(lambda x: mp.multiply(x, x), torch.ones(1))
    compiled = torch.compile(lambda x: program(x) + 1, fullgraph=True, backend="eager")
    assert compiled(torch.tensor([3.0])).item() == 10


def test_the_operator_passes_opcheck(cuda_or_cpu):
    calls = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append((func, args))
            return func(*args, **kwargs or {})

    x = torch.randn(2, 3, 4, 5, device=cuda_or_cpu).contiguous(memory_format=torch.channels_last)
    x.requires_grad_()
    with Spy():
        mp.kthvalue(mp.lerp(x, 1, 0.5), 2)
    ours = [(func, args) for func, args in calls if func.namespace == "minphi"]
    assert len(ours) == 2
    for func, (tensors, *rest) in ours:
        torch.library.opcheck(func, ([t.detach().requires_grad_() for t in tensors], *rest))


def test_export_checkpointing_and_the_meta_device():
    class Model(torch.nn.Module):
        def forward(self, x):
            return mp.multiply(x, x)

    x = torch.tensor([1.0, 3.0], requires_grad=True)
    exported = torch.export.export(Model(), (torch.ones(2),)).module()
    checkpointed = torch.utils.checkpoint.checkpoint(Model(), x, use_reentrant=False)
    for out in (exported(x), checkpointed):
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2, 6]
    assert mp.sum(torch.ones(2, 3, device="meta"), 0).shape == (3,)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_reference_cycle_holds_a_tensor(compiled):
    def f(x):
        return mp.sum(mp.multiply(mp.abs(x), np.ones(3)))

    f = torch.compile(f, backend="aot_eager") if compiled else f
    f(torch.ones(3, requires_grad=True)).backward()
    gc.disable()
    try:
        watched = weakref.ref((x := torch.ones(3, requires_grad=True)).untyped_storage())
        f(x).backward()
        del x
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_numbers_that_change_share_one_graph(backend, cuda_or_cpu):
    def f(x, weight):
        return mp.divide(mp.sum(mp.lerp(x, 2.0, weight)), x.shape[0])

    compiled = torch.compile(f, fullgraph=True, backend=backend)
    for size in range(2, 14):  # more than Dynamo would recompile for
        x = torch.randn(size, device=cuda_or_cpu, requires_grad=True)
        outs = [function(x, 1 / size) for function in (compiled, f)]
        torch.testing.assert_close(*[(out, *torch.autograd.grad(out, x)) for out in outs])
