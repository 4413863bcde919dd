"""Ops under torch.func and forward-mode autograd."""

import itertools
import math

import numpy as np
import pytest

import minphi as mp
from minphi import row
from tests.support import AXPY

torch = pytest.importorskip("torch")
func, forward_ad, F = torch.func, torch.autograd.forward_ad, torch.nn.functional
close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def rand(*shape, dtype=torch.float64, on="cpu"):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return (torch.rand(shape, generator=generator, dtype=torch.float64) + 0.5).to(on, dtype)


def looped(f, in_dims, *args):
    size = next(a.shape[d] for a, d in zip(args, in_dims, strict=True) if d is not None)
    rows = [
        f(*[a if d is None else a.select(d, i) for a, d in zip(args, in_dims, strict=True)])
        for i in range(size)
    ]
    if isinstance(rows[0], tuple):
        return tuple(map(torch.stack, zip(*rows, strict=True)))
    return torch.stack(rows)


def check_vmap(f, in_dims, *args, calls=1, **tolerance):
    with mp.profile() as profile:
        got = torch.vmap(f, in_dims)(*args)
    close(tuple(got) if isinstance(got, tuple) else got, looped(f, in_dims, *args), **tolerance)
    assert calls is None or len(profile.events) == calls


def batched(shape, dim, **options):
    return rand(*shape, **options) if dim is None else rand(3, *shape, **options).movedim(0, dim)


def every_in_dims(*shapes):
    choices = [(None, 0, -1) if shape else (None, 0) for shape in shapes]
    return [dims for dims in itertools.product(*choices) if {*dims} != {None}]


def label(x):
    return (x.detach()[..., 0] * 100).long() % x.shape[-1]


def squared(f):
    return lambda *args: f(*args).square().sum()


# Ours, torch's, and each sample's shapes. Sizes repeat the batch's 3, so a mix-up would fit.
CASES = {
    "lerp": (mp.lerp, torch.lerp, [(3, 4), (4,), ()]),
    "multiply": (mp.multiply, torch.mul, [(3,), (3, 1)]),
    "number": (lambda x: mp.divide(2.0, x), lambda x: 2.0 / x, [(3,)]),
    "swiglu": (mp.swiglu, lambda a, b: F.silu(a) * b, [(3, 3), (3,)]),
    "softmax": (lambda x: mp.softmax(x, 0), lambda x: x.softmax(0), [(3, 4)]),
    "softmax_0d": (mp.softmax, lambda x: x.softmax(0), [()]),
    "rms_norm": (mp.rms_norm, lambda x, w: F.rms_norm(x, (3,), w, 1e-6), [(2, 3), (3,)]),
    "layer_norm": (
        lambda x, b: mp.layer_norm(x, None, b),
        lambda x, b: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() + b,
        [(3, 4), (4,)],
    ),
    "cross_entropy": (
        lambda x: mp.cross_entropy(x, label(x)),
        lambda x: -x.log_softmax(-1).gather(-1, label(x)[..., None])[..., 0],
        [(3, 4)],
    ),
    "sum": (mp.sum, torch.sum, [(3, 3)]),
    "sum_0d": (mp.sum, torch.sum, [()]),
    "sum_axes": (lambda x: mp.sum(x, (0, -1), True), lambda x: x.sum((0, -1), True), [(3, 2, 3)]),
    "cast": (lambda x: mp.cast(x, "float32"), lambda x: x.float(), [(3,)]),
    "kthvalue": (lambda x: mp.kthvalue(x, 2, 0).values, lambda x: x.sort(0)[0][1], [(3, 4)]),
    "topk": (lambda x: mp.topk(x, 2, 0).values, lambda x: -(-x).sort(0)[0][:2], [(3, 4)]),
    "median": (mp.nanmedian, lambda x: x.flatten().sort()[0][5:7].mean(), [(3, 4)]),
    "quantiles": (
        lambda x: mp.quantile(x, [1, 0, 0.5], 0),
        lambda x: x.sort(0)[0].roll(1, 0),
        [(3, 3)],
    ),
    "kthvalue_0d": (lambda x: mp.kthvalue(x, 1).values, lambda x: x * 1, [()]),
}
cases = pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)


@cases
def test_a_batch_is_one_call(ours, theirs, shapes, cuda_or_cpu):
    for dims in every_in_dims(*shapes):
        args = [batched(s, d, on=cuda_or_cpu) for s, d in zip(shapes, dims, strict=True)]
        check_vmap(ours, dims, *args)


@cases
def test_gradients_are_for_each_sample(ours, theirs, shapes, cuda_or_cpu):
    numbers = tuple(range(len(shapes)))
    for dims in every_in_dims(*shapes):
        args = [batched(s, d, on=cuda_or_cpu) for s, d in zip(shapes, dims, strict=True)]
        with mp.profile() as profile:
            got = torch.vmap(func.grad(squared(ours), numbers), dims)(*args)
        close(got, looped(func.grad(squared(theirs), numbers), dims, *args))
        assert len({event.op for event in profile.events}) == len(profile.events)


@cases
def test_gradients_of_a_batch(ours, theirs, shapes):
    dims = (0, *[None] * (len(shapes) - 1))
    args = [batched(s, d).requires_grad_() for s, d in zip(shapes, dims, strict=True)]
    losses = [squared(torch.vmap(f, dims)) for f in (ours, theirs)]
    want = torch.autograd.grad(losses[1](*args), args)
    close(torch.autograd.grad(losses[0](*args), args), want)
    close(func.grad(losses[0], tuple(range(len(args))))(*args), want)


@cases
def test_jacobians_and_forward_mode(ours, theirs, shapes, cuda_or_cpu):
    args = tuple(rand(*shape, on=cuda_or_cpu) for shape in shapes)
    numbers, tangents = tuple(range(len(args))), tuple(arg.sin() for arg in args)
    for jacobian in (func.jacrev, func.jacfwd):
        close(jacobian(ours, numbers)(*args), jacobian(theirs, numbers)(*args))
    want = func.jvp(theirs, args, tangents)
    close(func.jvp(ours, args, tangents), want)
    with forward_ad.dual_level(), torch.no_grad():
        duals = map(forward_ad.make_dual, args, tangents)
        close(tuple(forward_ad.unpack_dual(ours(*duals))), want)


@pytest.mark.parametrize("name", ["multiply", "number", "rms_norm", "sum", "kthvalue"])
def test_second_derivatives_in_every_order(name):
    ours, theirs, shapes = CASES[name]
    args, numbers = [rand(*shape) for shape in shapes], tuple(range(len(shapes)))
    want = func.jacrev(func.jacrev(squared(theirs), numbers), numbers)(*args)
    for outer, inner in itertools.product((func.jacrev, func.jacfwd), repeat=2):
        close(outer(inner(squared(ours), numbers), numbers)(*args), want)


def test_a_tangent_has_a_gradient():
    def tangent_gradient(f):
        x = rand(3).requires_grad_()
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent
        return torch.autograd.grad(tangent.sum(), x)

    close(tangent_gradient(mp.tanh), tangent_gradient(torch.tanh))


def test_nested_batches():
    x, w = rand(3, 2, 4), rand(4, 5)
    for name in ("multiply", "rms_norm"):
        nested = [
            torch.vmap(torch.vmap(func.grad(squared(f), 1), (1, None)), (None, 1))
            for f in (CASES["multiply"][:2] if name == "multiply" else (mp.rms_norm, rms_norm))
        ]
        close(nested[0](x, w), nested[1](x, w))
    with mp.profile() as profile:
        values, indices = torch.vmap(torch.vmap(lambda x: mp.kthvalue(x, 2), 1), 1)(x)
    close((values, indices), tuple(x.permute(1, 2, 0).kthvalue(2)))
    assert len(profile.events) == 1


def rms_norm(x, w):
    return x * w * (x.square().mean(-1, True) + 1e-6).rsqrt()


def test_users_formulas():
    @mp.elementwise(outputs={"scaled": None, "large": "bool"})
    def scale(x, y, shift=None):
        return math.sin(x) * y + (0.0 if shift is None else shift), x > y

    @mp.rowwise
    def spread(x, w):
        return row.max(x * w) - row.mean(x)

    def reference(x, w):
        return (x * w).amax(0, True) - x.mean(0, True)

    x, y = rand(3, 4, 3), rand(3)
    check_vmap(scale, (0, 0), x, y)
    check_vmap(lambda x, w: spread(x, w, axis=0), (0, None), x, y)
    close(func.jacfwd(lambda y: scale(x, y).scaled)(y), func.jacfwd(lambda y: x.sin() * y)(y))
    got = torch.vmap(func.jacrev(lambda x, w: spread(x, w, axis=0), 1), (0, None))(x, y)
    close(got, torch.vmap(func.jacrev(reference, 1), (0, None))(x, y))


def test_backward_ops_called_directly():
    x, y, g = rand(3, 4), rand(4), rand(3, 3, 4)
    check_vmap(mp.multiply_grad, (None, None, 0), x, y, g)
    check_vmap(lambda g: mp.multiply_grad(x, 2.0, g), (0,), g, calls=3)
    check_vmap(lambda g: mp.sum_grad(x, g, 0), (0,), x)


@pytest.mark.parametrize(
    ("dtype", "scalar"),
    [("float16", "float32"), ("bfloat16", "float64"), ("float32", "float64"), ("int32", "int64")],
)
def test_a_batch_of_scalars_promotes_as_each_does(dtype, scalar, cuda_or_cpu):
    dtype, scalar, exact = getattr(torch, dtype), getattr(torch, scalar), {"rtol": 0, "atol": 0}
    x, t = (rand(3, 50) * 9).to(cuda_or_cpu, dtype), (rand(3) * 9).to(cuda_or_cpu, scalar)
    check_vmap(mp.multiply, (0, 0), x, t, **exact)
    check_vmap(mp.multiply, (None, 0), x, t, **exact)
    check_vmap(mp.multiply, (0, None), x[:, 0], t[0], **exact)
    if dtype.is_floating_point:
        check_vmap(mp.rms_norm, (0, 0), x, t, **exact)
        gradient = func.grad(lambda x, t: mp.swiglu(x, t).sum(), (0, 1))
        # On the GPU, a batch adds up t's gradient in another order.
        summed = exact if cuda_or_cpu == "cpu" else {"rtol": 1e-6, "atol": 0}
        check_vmap(gradient, (0, 0), x, t, calls=2, **summed)
        whole = func.grad(lambda x, t: torch.vmap(mp.swiglu)(x, t).sum(), (0, 1))(x, t)
        x_grad, t_grad = looped(gradient, (0, 0), x, t)
        close(whole[0], x_grad, **exact)
        close(whole[1], t_grad, **summed)


def test_a_batch_of_scalars_needs_no_kernel_of_its_own_dtype():
    x = torch.tensor([1, 200], dtype=torch.uint8)
    check_vmap(mp.add, (0, None), x, torch.tensor(300), calls=None)


def test_ops_with_no_rule_are_looped(load):
    ops = load(
        AXPY
        + """
- op : running
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  backward : running_grad
- backward_op : running_grad
  forward : running (Tensor x) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta}
"""
    )

    @mp.register_kernel("running", dtypes=["float64"])
    def _(ctx, x, out):
        out[...] = np.cumsum(x, 0)

    @mp.register_kernel("running_grad", dtypes=["float64"])
    def _(ctx, out_grad, x_grad):
        x_grad[...] = np.cumsum(out_grad[::-1], 0)[::-1]

    @mp.register_kernel("sum", dtypes=["float64"], when=lambda x: x.ndim == 1)
    def doubled(ctx, x, axis, keepdim, out):
        out[...] = 2 * x.sum()

    x = rand(3, 3)
    check_vmap(ops.running, (1,), x, calls=3)
    check_vmap(mp.sum, (0,), x, calls=3)
    close(func.jacrev(ops.running)(x), func.jacrev(lambda x: x.cumsum(0))(x))
    assert torch.vmap(ops.running)(x[:0]).shape == torch.vmap(mp.abs)(x[:0]).shape == (0, 3)
    with pytest.raises(NotImplementedError, match=r"running_grad: no gradient.*forward mode"):
        func.jvp(ops.running, (x,), (x,))
    mp.register_formula("axpy")(lambda x, y, alpha: alpha * x + y)
    check_vmap(lambda x, y: ops.axpy(x, y, 0.3), (None, 0), x, x)


def test_a_formula_that_reads_its_axis(load):
    ops = load("""
        - op : plus_axis
          args : (Tensor x, int axis = -1)
          output : Tensor(out)
          infer_meta : {func : RowInferMeta}
    """)
    mp.register_formula("plus_axis")(lambda x, axis: x + row.sum(x) + axis)
    check_vmap(lambda x: ops.plus_axis(x, 0), (0,), rand(3, 3, 3), calls=3)


def test_a_gradient_that_reads_its_axis(load):
    ops = load("""
        - op : centre
          args : (Tensor x, int axis = -1)
          output : Tensor(out)
          infer_meta : {func : RowInferMeta}
          backward : centre_grad
        - backward_op : centre_grad
          forward : centre (Tensor x, int axis) -> Tensor(out)
          args : (Tensor x, Tensor out_grad, int axis)
          output : Tensor(x_grad)
          infer_meta : {func : UnchangedInferMeta, param : [x]}
    """)
    mp.register_formula("centre")(lambda x: x - row.mean(x))
    mp.register_formula("centre_grad")(lambda out_grad, axis: out_grad + row.sum(out_grad) * axis)
    check_vmap(func.grad(lambda x: ops.centre(x, 0).sum()), (0,), rand(3, 3, 3), calls=None)


def test_forward_mode_inside_a_dispatch_mode():
    x, tangent = rand(3), rand(4)[1:]
    with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False):
        close(func.jvp(mp.exp, (x,), (tangent,)), (x.exp(), x.exp() * tangent))
    close(func.linearize(mp.exp, x)[1](tangent), x.exp() * tangent)


def test_errors_speak_of_the_sample():
    x = rand(3, 4)
    with pytest.raises(IndexError, match=r"sum: axis=-2 is out of range for shape \(4,\)"):
        torch.vmap(lambda x: mp.sum(x, -2))(x)
    with pytest.raises(ValueError, match=r"add: cannot broadcast x \(4,\), y \(3,\)"):
        torch.vmap(lambda one: mp.add(one, x[:, 0]))(x)


def test_other_libraries_operands():
    x, y = rand(3, 4), np.arange(4.0)
    for other in (y, y[::-1], list(y), mp.to_tensor(y), np.float64(2)):
        check_vmap(lambda x, other=other: mp.multiply(x, other), (0,), x, calls=None)
        check_vmap(func.grad(lambda x, o=other: mp.multiply(x, o).sum()), (0,), x, calls=None)


def test_writes():
    x, y = rand(3, 4), rand(4)
    target, out = x.clone(), torch.zeros(4, 3, dtype=x.dtype)
    torch.vmap(lambda x: mp.multiply_(x, y))(target)
    torch.vmap(lambda x, out: mp.multiply(x, y, out=out), (0, 1))(x, out)
    close((target, out.T), (x * y, x * y))
    torch.vmap(lambda a, b: mp.foreach(mp.add_, [a, b], [y, 1.0]), (0, 1))(target, out)
    close((target, out.T), (x * y + y, x * y + 1))
    with pytest.raises(RuntimeError, match=r"add_: x is not batched by vmap.*use add"):
        torch.vmap(lambda x: mp.add_(y, x))(x)
    with pytest.raises(ValueError, match="adamw_: moment2 shares memory with moment1"):
        torch.vmap(lambda p, m, v: mp.adamw_(p, y, m, v, 1))(x, target, target)
    with pytest.raises(TypeError, match="transform is following"):
        torch.vmap(lambda x: mp.add_(np.ones(4), x))(x)
    close(y, rand(4))

    def cube(x):
        return mp.multiply_(x * x, x)

    for transform in (func.jacrev, func.jacfwd):
        close(transform(torch.vmap(cube))(x), transform(lambda x: x**3)(x))
    close(torch.autograd.grad(torch.vmap(cube)(x.requires_grad_()).sum(), x)[0], 3 * x**2)


def test_no_grad_holds_for_outer_transforms():
    def f(x):
        with torch.no_grad():
            constant = mp.exp(x)
        return constant * x * x

    x = rand()
    close(func.grad(func.grad(f))(x), 2 * x.exp())


def test_a_pullback_outlives_its_transform():
    x = rand(3).requires_grad_()
    (gradient,) = func.vjp(mp.tanh, x)[1](torch.ones_like(x))
    close(gradient, 1 - x.tanh() ** 2)
    close(torch.autograd.grad(gradient.sum(), x)[0], -2 * x.tanh() * gradient)


def test_a_saved_tensor_that_is_overwritten_is_noticed():
    def f(x):
        y = x * 2
        z = mp.tanh(y)
        y += 1
        return z.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        func.grad(f)(rand(3))


def test_a_compiled_batch():
    x, t = rand(3, 4, dtype=torch.float16), rand(3, dtype=torch.float32)
    compiled = torch.compile(torch.vmap(mp.multiply), backend="aot_eager", fullgraph=True)
    close(compiled(x, t), looped(mp.multiply, (0, 0), x, t), rtol=0, atol=0)


def test_a_write_in_forward_mode():
    x = rand(3)
    with forward_ad.dual_level():
        dual, out = forward_ad.make_dual(x.clone(), torch.ones_like(x)), torch.zeros_like(x)
        mp.multiply_(dual, dual)
        mp.add(dual, 1.0, out=out)
        close(tuple(forward_ad.unpack_dual(out)), (x * x + 1, 2 * x))
        mp.add(x, 1.0, out=out)
        assert not forward_ad.unpack_dual(out).tangent.any()
