"""Ops on PyTorch's tensors, and under its autograd."""

import weakref

import numpy as np
import pytest

import minphi as mp
from tests.support import AXPY, FLOATS, assert_same, random, run_python
from tests.test_formula_ops import make_softgate

torch = pytest.importorskip("torch")
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "fmax", "fmin"]


def rand(*shape, on, grad=False, dtype=torch.float64):
    return (torch.rand(shape, dtype=dtype, device=on) + 0.5).requires_grad_(grad)


def test_no_library_is_imported_before_its_arrays_appear():
    loaded = run_python("""
        import sys, minphi as mp
        mp.lerp([1.0], mp.to_tensor([2.0]), 0.5)
        print([m for m in ("torch", "cupy", "dask", "jax", "cloudpickle") if m in sys.modules])
    """)
    assert loaded == "[]"


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_are_torch_tensors_equal_to_numpys(dtype, cuda_or_cpu):
    x, y = np.round(random((5, 7), dtype) * 4), np.round(random((7, 5), dtype, 1) * 4).T
    x, y = x.astype(dtype), y.astype(dtype)  # whole numbers, whose sums are exact on any device
    a, b = (torch.from_dlpack(mp.to_tensor(array)).to(cuda_or_cpu) for array in (x, y))
    calls = [
        lambda x, y: [mp.lerp(x[:, 1:], y[0, 1:], 0.3), mp.sum(x, 0), mp.cast(y, "int32")],
        lambda x, y: [*mp.kthvalue(y, 2, 0), *mp.multiply_grad(x, y[0], y), mp.abs(x[:0])],
        lambda x, y: [mp.add(x[1, 2, ...], 1), mp.add_grad(x, y, y, wanted=(False, True))[1]],
    ]
    for call in calls * 2:
        for got, want in zip(call(a, b), call(x, y), strict=True):
            assert (type(got), got.device) == (torch.Tensor, a.device)
            assert got.untyped_storage().resizable()
            assert_same(mp.to_tensor(got), want)
    assert mp.cast(a, torch.bfloat16).dtype == torch.bfloat16


def test_a_users_kernel_sees_torchs_own_memory(load):
    ops, seen = load(AXPY), []

    @mp.register_kernel("axpy", dtypes="float32")
    def axpy(ctx, x, y, alpha, out):
        seen.extend([x.ctypes.data, out.ctypes.data])
        out[...] = alpha * x + y

    x = torch.ones(3)
    out = ops.axpy(x, 1.0, alpha=2.0)
    assert (out.tolist(), seen) == ([3, 3, 3], [x.data_ptr(), out.data_ptr()])
    assert x.untyped_storage().resizable()


def test_the_first_operand_on_the_results_device_decides_the_kind(mock):
    t, array = torch.ones(2), np.ones(2, np.float32)
    assert type(mp.add(array, t)) is type(mp.add([1.0, 2.0], t)) is torch.Tensor
    assert type(mp.add(t, mp.to_tensor(array))) is torch.Tensor
    assert type(mp.add(mp.to_tensor(array), t)) is mp.Tensor
    with mp.fallback("allow"):
        assert mp.add(t, mp.to_tensor(array, "mock")).device == "mock"
    assert mp.add_(array, t) is array
    assert array.tolist() == [2, 2]


def test_channels_last_is_kept(cuda_or_cpu):
    x = rand(2, 3, 4, 5, on=cuda_or_cpu).contiguous(memory_format=torch.channels_last)
    assert mp.multiply(x, 2.0).stride() == x.stride()


def test_a_lazily_negated_view_has_its_sign(cuda_or_cpu):
    z = torch.tensor([1 + 2j, 3 - 4j], device=cuda_or_cpu)
    assert mp.add(z.imag, 0.0).tolist() == [2, -4]
    assert mp.add(z.conj().imag, 0.0).tolist() == [-2, 4]
    mp.add_(z.conj().imag, 1.0)
    assert z.imag.tolist() == [1, -5]


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: torch.ones(2).to_sparse(), TypeError, "add: x is a torch.sparse_coo"),
        (lambda: torch.ones(2, dtype=torch.complex64), TypeError, "add: x: dtype torch.complex64"),
        (lambda: torch.ones(3), ValueError, r"add: cannot broadcast x \(3,\), y \(2,\)"),
    ],
)
def test_bad_operands(make, error, text):
    with pytest.raises(error, match=text):
        mp.add(make(), torch.ones(2))


def test_values_are_checked_on_every_call():
    x = torch.ones(2, dtype=torch.int32)
    assert mp.add(x, 1).tolist() == [2, 2]
    with pytest.raises(ValueError, match="does not fit int32"):
        mp.add(x, 1 << 40)
    mp.kthvalue(x, 2)
    with pytest.raises(TypeError, match=r"k=2\.0"):
        mp.kthvalue(x, 2.0)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        mp.add(x, 1)


def test_out_of_memory_is_both_libraries_error(cuda_or_cpu):
    column = torch.ones(1, 1, device=cuda_or_cpu).expand(1 << 24, 1)
    with pytest.raises(MemoryError, match="add: cannot allocate") as caught:
        mp.add(column, column.T)
    assert isinstance(caught.value, torch.OutOfMemoryError)


@pytest.mark.parametrize("name", [*BINARY, "elementwise_pow", "softgate"])
def test_gradcheck_with_broadcasting(name, cuda_or_cpu):
    op = make_softgate() if name == "softgate" else getattr(mp, name)
    operands = rand(3, 4, on=cuda_or_cpu, grad=True), rand(4, on=cuda_or_cpu, grad=True)
    assert torch.autograd.gradcheck(op, operands)


@pytest.mark.parametrize(
    "f",
    [
        mp.lerp,
        lambda x, y, w: mp.lerp(x, y.new_ones(4), 0.25),
        lambda x, y, w: mp.kthvalue(x, 2, 0, keepdim=True)[0],
        lambda x, y, w: mp.sum(mp.abs(x - 1), 1) * mp.sum(mp.cast(y, "float64")),
        lambda x, y, w: mp.multiply(x, np.arange(4.0)),
        lambda x, y, w: mp.lerp_(x.clone(), y, w),
        lambda x, y, w: mp.multiply_(c := x * 2, c),
        lambda x, y, w: (mp.divide_((c := x * 2)[1:], c[:1]), c)[1],
        lambda x, y, w: mp.add_(torch.zeros_like(x), y),
    ],
)
def test_gradcheck(f, cuda_or_cpu):
    operands = [rand(*shape, on=cuda_or_cpu, grad=True) for shape in [(3, 4), (4,), (3, 1)]]
    assert torch.autograd.gradcheck(f, operands)


def test_a_gradient_has_its_inputs_dtype_and_device(cuda_or_cpu):
    x, y = rand(3, on=cuda_or_cpu, grad=True, dtype=torch.bfloat16), rand(3, on="cpu", grad=True)
    mp.multiply(x, y).sum().backward()
    assert torch.equal(x.grad, y.to(x))
    assert torch.equal(y.grad, x.to(y))


def test_integers_carry_no_gradient_and_unread_inputs_are_freed():
    hidden = rand(5, on="cpu", grad=True) * 2
    values, indices = mp.kthvalue(hidden, 2)
    assert (values.requires_grad, indices.requires_grad) == (True, False)
    assert not mp.cast(hidden, "int32").requires_grad
    watched = weakref.ref(hidden.untyped_storage())
    del hidden
    assert watched() is None
    values.backward()


def test_in_place_ops_bump_the_version(cuda_or_cpu):
    w = torch.nn.Parameter(rand(4, on=cuda_or_cpu))
    for other in (1.0, 1.0, w.detach()[:1], np.ones(4)):
        loss, before = (w * w).sum(), w.detach().clone()
        expected = before + torch.as_tensor(other, device=w.device)
        with torch.no_grad():
            assert mp.add_(w, other) is w
        assert torch.equal(w, expected)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_overwriting_what_our_gradient_needs_raises():
    x = rand(3, on="cpu", grad=True)
    for other in (torch.ones(3), np.ones(3)):
        out = mp.multiply(x, other)
        mp.add_(other, 1.0)
        with pytest.raises(RuntimeError, match=r"inplace operation|overwritten in place"):
            out.sum().backward()


@pytest.mark.parametrize("grad", [False, True])
def test_bad_targets_are_left_alone(grad):
    x, y = torch.ones(2), torch.ones(3, 2, requires_grad=grad)
    with pytest.raises(ValueError, match=r"add_: the result has shape \(3, 2\)"):
        mp.add_(x, y)
    with pytest.raises(ValueError, match="share memory"):
        mp.add_(x.expand(3, 2), y)
    with pytest.raises(RuntimeError, match="add_: x is a leaf"):
        mp.add_(x.requires_grad_(), y[0])
    with torch.inference_mode():
        frozen = mp.add_(torch.zeros(2), 1.0)
    with pytest.raises(RuntimeError, match="inference tensor"):
        mp.add_(frozen, 1.0)
    assert x.tolist() == frozen.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_is_unsupported_raises():
    @mp.elementwise
    def wrap(x):
        while x > 1:
            x -= 1
        return x

    x, plain = rand(3, on="cpu", grad=True), torch.ones(3)
    with pytest.raises(NotImplementedError, match="wrap: no gradient for x"):
        wrap(x).sum().backward()
    with pytest.raises(NotImplementedError, match=r"abs: torch\.jit"):
        torch.jit.trace(mp.abs, plain)
    with pytest.raises(NotImplementedError, match="abs: functionalize"):
        torch.func.functionalize(mp.abs)(plain)
    with pytest.raises(NotImplementedError, match=r"abs_grad: is_grads_batched.*jacrev"):
        torch.autograd.functional.jacobian(mp.abs, plain, vectorize=True)
    for lose in (mp.to_tensor, lambda x: mp.add(mp.to_tensor(1.0), x), mp.grad(mp.sum)):
        with pytest.raises(TypeError, match="detach"):
            lose(x)
    with pytest.raises(TypeError, match="detach"):
        mp.add_(np.ones(3), x)


def test_our_gradients_and_programs_give_torch_tensors(cuda_or_cpu):
    x, y = rand(4, on=cuda_or_cpu), rand(4, on=cuda_or_cpu)
    value, gradient = mp.value_and_grad(lambda x: mp.sum(x * x * y))(x)
    torch.testing.assert_close((value, gradient), ((x * x * y).sum(), 2 * x * y))
    out, pullback = mp.vjp(mp.multiply, x, y)
    torch.testing.assert_close((out, *pullback(y)), (x * y, y * y, x * y))

    program = mp.build(lambda x, y: (mp.add_(x, 1.0), mp.multiply(x, y)), x, y)
    expected, version = (x + 1) * y, x._version
    same, product = program(x, y)
    assert (same is x, x._version > version) == (True, True)
    assert torch.equal(product, expected)
    program(x, y.requires_grad_())[1].sum().backward()
    assert torch.equal(y.grad, x)


def test_explain_and_profile_see_torch_calls(cuda_or_cpu):
    x = rand(4, on=cuda_or_cpu, grad=True)
    assert mp.explain("add", x, 1.0).kernel.backend == ("GPU" if x.is_cuda else "CPU")
    with mp.profile() as profile:
        mp.abs(x).sum().backward()
        mp.add_(x.detach(), 1.0)
    assert [event.op for event in profile.events] == ["abs", "abs_grad", "add_"]


def test_to_tensor_shares_memory(cuda_or_cpu):
    x = torch.zeros(4, 4, dtype=torch.bfloat16, device=cuda_or_cpu)
    mp.add_(mp.to_tensor(x[1:, ::2]), 2.0)
    assert x.sum() == 12


@pytest.mark.parametrize(
    "write",
    [
        lambda x: mp.vjp(lambda a: mp.multiply_(a, 10.0), x),
        lambda x: mp.build(lambda a: mp.add_(x, a), 1.0)(1.0),
        lambda x: mp.multiply_(mp.to_tensor(x), 10.0),
    ],
)
def test_a_write_through_our_view_bumps_the_version(write, cuda_or_cpu):
    x = rand(2, on=cuda_or_cpu)
    loss = (rand(2, on=cuda_or_cpu, grad=True) * x).sum()
    write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_pullback_notices_torchs_writes():
    x = torch.ones(2)
    _, pullback = mp.vjp(lambda a: a * a, x)
    x.mul_(10)
    with pytest.raises(RuntimeError, match="overwritten in place"):
        pullback(x)


def test_a_program_minds_the_tensors_that_it_captured():
    w, x = torch.ones(2, requires_grad=True), torch.tensor([2.0, 3.0])
    with torch.no_grad():
        program = mp.build(lambda a: mp.multiply(a, w), x)
        assert program(x).tolist() == [2, 3]
    program(x).sum().backward()
    assert w.grad.tolist() == [2, 3]
    w.share_memory_()
    with pytest.raises(RuntimeError, match="now has other memory"):
        program(x)


def test_a_read_only_result_is_copied_for_torch():
    locked = mp.to_tensor(np.broadcast_to(1.0, 2))
    mp.build(lambda x: locked, torch.ones(1))(torch.ones(1)).add_(1)
    assert locked.numpy().tolist() == [1, 1]


def test_a_gradient_never_comes_from_a_later_definition():
    out = make_softgate()(x := rand(2, on="cpu", grad=True), x)
    make_softgate()
    with pytest.raises(RuntimeError, match="softgate_grad: the op was redefined"):
        out.sum().backward()
    with pytest.raises(TypeError, match=r"sum: x holds arrays.*stack"):
        mp.sum([out, out])
