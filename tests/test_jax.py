"""`for_jax`."""

import math
import os

import numpy as np
import pytest

import minphi as mp
from minphi import row
from minphi.backends.cuda.install import gpu_backend
from tests.support import AXPY, assert_same, random, run_python

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax = pytest.importorskip("jax")
jnp, ours = jax.numpy, mp.for_jax


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, on_the_cpu):
    if request.param not in ("cpu", jax.default_backend()):
        pytest.skip("this build of JAX cannot use the GPU")
    with jax.default_device(device := jax.devices(request.param)[0]):
        yield device


def rand(*shape, dtype="float32"):
    return jnp.asarray(random(shape, dtype, seed=sum(shape)))


def close(got, want):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert isinstance(one, jax.Array) and (one.shape, one.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)


def squared(f):
    return lambda *args: (f(*args) ** 2).sum()


def rms_norm(x, w):
    return x * w / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


CASES = {
    "lerp": (ours(mp.lerp), lambda x, y, w: x + w * (y - x), [(3, 4), (4,), ()]),
    "number": (lambda x: ours("multiply")(2.5, x), lambda x: 2.5 * x, [(3,)]),
    "rms_norm": (ours(mp.rms_norm), rms_norm, [(3, 3), (3,)]),
    "sum": (lambda x: ours(mp.sum)(x, axis=0), lambda x: x.sum(0), [(3, 4)]),
    "kthvalue": (lambda x: ours(mp.kthvalue)(x, 2, 0).values, lambda x: x.sort(0)[1], [(3, 4)]),
    "cross_entropy": (
        lambda x: ours(mp.cross_entropy)(x, np.array([0, 2])),
        lambda x: -jax.nn.log_softmax(x)[np.arange(2), np.array([0, 2])],
        [(2, 3)],
    ),
}
cases = pytest.mark.parametrize(("f", "reference", "shapes"), CASES.values(), ids=CASES)


@cases
def test_values_and_gradients(f, reference, shapes, place):
    args, numbers = [rand(*shape) for shape in shapes], tuple(range(len(shapes)))
    assert f(*args).devices() == {place}
    for wrap in (lambda f: f, jax.jit):
        close(wrap(f)(*args), reference(*args))
        got, want = (wrap(jax.grad(squared(g), numbers))(*args) for g in (f, reference))
        close(got, want)
    close(jax.grad(squared(jax.jit(f)))(*args), want[0])


@cases
def test_batches(f, reference, shapes, place):
    for axes in [(-1, *[None] * (len(shapes) - 1)), (*[None] * (len(shapes) - 1), 0)]:
        args = [
            rand(*shape) if axis is None else jnp.moveaxis(rand(3, *shape), 0, axis)
            for shape, axis in zip(shapes, axes, strict=True)
        ]
        with mp.profile() as profile:
            close(jax.vmap(f, axes)(*args), jax.vmap(reference, axes)(*args))
        assert len(profile.events) <= 2  # indices are narrowed by a cast
        last = len(args) - 1
        close(*[jax.jit(jax.vmap(jax.grad(squared(g), last), axes))(*args) for g in (f, reference)])
        close(*[jax.jit(jax.grad(squared(jax.vmap(g, axes)), last))(*args) for g in (f, reference)])


@cases
def test_second_derivatives(f, reference, shapes):
    args = [rand(*shape) for shape in shapes]
    close(*[jax.jit(jax.jacrev(jax.jacrev(squared(g))))(*args) for g in (f, reference)])


def test_nested_batches_scans_and_checkpoints():
    def layers(f, x, ws):
        step = jax.checkpoint(jax.vmap(jax.vmap(f, (1, None)), (0, None)))
        return jax.lax.scan(lambda x, w: (step(x, w), None), x, ws)[0].sum()

    x, ws = rand(2, 3, 3), rand(2, 3)
    close(*[jax.grad(layers, (1, 2))(f, x, ws) for f in (ours(mp.rms_norm), rms_norm)])


def test_gradients_for_one_input_and_then_another():
    x, y = rand(2), rand(2) + 1
    for at in (0, 1, 0):
        close(jax.grad(jax.jit(lambda x, y: ours(mp.multiply)(x, y).sum()), at)(x, y), (y, x)[at])
    for f, reference in [(ours(mp.rms_norm), rms_norm), (ours(mp.divide), jnp.divide)]:
        _, first = jax.vjp(lambda x, f=f: f(x, y), x)
        _, second = jax.vjp(lambda y, f=f: f(x, y), y)
        close(first(x) + second(x), jax.vjp(reference, x, y)[1](x))


def test_a_jitted_call_notices_a_new_shape_rule(load):
    def give(size):
        mp.register_infer_meta("Filled")(lambda ctx, x: ((size,), x.dtype))

    give(3)
    ops = load("""
        - op : filled
          args : (Tensor x)
          output : Tensor(out)
          infer_meta : {func : Filled, param : [x]}
    """)
    mp.register_kernel("filled", dtypes="float32")(lambda ctx, x, out: out.fill(7))
    jitted, x = jax.jit(ours(ops.filled)), rand(3)
    close(jitted(x), jnp.full(3, 7.0))
    give(99)
    with pytest.raises(Exception, match="redefined after JAX traced it"):
        jitted(x).block_until_ready()


def test_a_pullback_notices_a_new_formula(load):
    ops, x = load(AXPY), rand(3)
    mp.register_formula("axpy")(lambda x, y, alpha: alpha * x + y)
    _, pullback = jax.vjp(ours(ops.axpy), x, x)
    mp.register_formula("axpy", override=True)(lambda x, y, alpha: alpha * x * y)
    with pytest.raises(RuntimeError, match="redefined after the forward call"):
        pullback(x)
    close(jax.grad(lambda y: ours(ops.axpy)(x, y, 2.0).sum())(x), 2 * x)


def test_users_ops(load):
    @mp.elementwise(outputs={"wave": None, "large": "bool"})
    def wave(x, scale=2.0, shift=None):
        return math.sin(x * scale), x > 0

    @mp.rowwise
    def centred(x):
        return x - row.mean(x)

    ops, x = load(AXPY), rand(3, 4)

    @mp.register_kernel("axpy", dtypes=["float32"])
    def _(ctx, x, y, alpha, out):
        out[...] = alpha * x + y

    close(jax.vmap(ours(wave))(x), (jnp.sin(2 * x), x > 0))
    close(jax.grad(lambda x: ours(wave)(x).wave.sum())(x), 2 * jnp.cos(2 * x))
    close(jax.vmap(lambda x: ours(centred)(x, axis=0), 1, 1)(x), x - x.mean(0))
    close(jax.vmap(lambda x, y: ours(ops.axpy)(x, y, 3.0), (0, None))(x, x[0]), 3 * x + x[0])
    with pytest.raises(NotImplementedError, match="axpy: no gradient for x"):
        jax.grad(lambda x: ours(ops.axpy)(x, 1.0).sum())(x)


@pytest.mark.parametrize("x64", [False, True])
def test_results_have_the_dtypes_that_jax_holds(x64, place):
    with jax.enable_x64(x64):
        x, counts = rand(3, 4), jnp.arange(4, dtype="int32")
        close(ours(mp.kthvalue)(x, 1).indices, x.argmin(-1))
        close(ours(mp.sum)(counts), jnp.asarray(6))
        close(ours(mp.sqrt)(counts), jnp.sqrt(jnp.arange(4.0)))
        close(ours(mp.add)(1.0, 2.0), jnp.asarray(3.0))
        close(ours(mp.sum)(x[:0], 0), jnp.zeros(4, "float32"))


def test_half_types_have_the_bits_of_a_plain_call(place):
    x, t = rand(3, 50, dtype="bfloat16"), rand(3)
    want = [np.asarray(mp.multiply(one, scalar)) for one, scalar in zip(x, t, strict=True)]
    assert_same(jax.vmap(ours(mp.multiply))(x, t), np.stack(want))
    gradients = jax.grad(lambda *a: jax.vmap(ours(mp.multiply))(*a).sum(), (0, 1))(x, t)
    assert [one.dtype for one in gradients] == [x.dtype, t.dtype]


def test_numbers_that_compare_equal_are_told_apart():
    x = jnp.ones(1, "int32")
    for number in (0.0, -0.0):
        assert np.signbit(ours(mp.multiply)(x.astype("float32"), number)) == np.signbit(number)
    assert ours(mp.multiply)(x, 0).dtype == "int32"
    with pytest.raises(TypeError, match="do not promote"):
        ours(mp.multiply)(x, 0.0)


def test_subnormals_are_kept_in_and_after_a_call():
    code = """
        import jax, numpy as np, minphi as mp
        x = np.full(1 << 22, 1e-40, np.float32)
        inside = np.asarray(mp.for_jax(mp.add)(x, x))
        print((inside == x + x).all(), all((mp.add(x, x) == x + x).all() for _ in range(5)))
    """
    assert run_python(code, JAX_PLATFORMS="cpu") == "True True"


def test_gradients_under_shard_map():
    code = """
        import jax, jax.numpy as jnp, numpy as np, minphi as mp
        P, mesh = jax.sharding.PartitionSpec, jax.sharding.Mesh(jax.devices(), "i")
        x, w = jnp.arange(8.0).reshape(4, 2), jnp.array([2.0, 3.0])

        def gradients(multiply, total):
            def loss(x, w):
                return jax.lax.psum(total(multiply(x, w) ** 2), "i")

            def mapped(f):
                return jax.shard_map(f, mesh=mesh, in_specs=(P("i"), P()), out_specs=P())

            outside = jax.jit(jax.grad(mapped(loss), (0, 1)))(x, w)
            return *outside, jax.jit(mapped(jax.grad(loss, 1)))(x, w)

        want, multiply = gradients(jnp.multiply, jnp.sum), mp.for_jax(mp.multiply)
        for f in (multiply, jax.vmap(multiply, (0, None))):
            print(all(map(np.array_equal, gradients(f, mp.for_jax(mp.sum)), want)))
    """
    assert run_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2").split() == ["True"] * 2


def test_a_mode_is_that_of_the_trace():
    x = -jnp.ones(2)
    assert jnp.isnan(ours(mp.sqrt)(x)).all()
    with mp.check_numerics(), pytest.raises(Exception, match="FloatingPointError: sqrt"):
        ours(mp.sqrt)(x).block_until_ready()


def test_what_is_refused():
    x = rand(3)
    for transform in (jax.jit, jax.vmap, jax.grad):
        with pytest.raises(TypeError, match=r"sum: x is a \w*Tracer.*minphi\.for_jax"):
            transform(mp.sum)(x)
    with pytest.raises(TypeError, match=r"for_jax: .* is not an op"):
        ours(lambda x: mp.abs(x))
    with pytest.raises(TypeError, match="add_: JAX arrays cannot be written to"):
        ours(mp.add_)(x, x)
    with pytest.raises(TypeError, match="add: JAX arrays cannot be written to"):
        ours(mp.add)(x, x, out=x)
    with pytest.raises(ValueError, match=r"add: cannot broadcast x \(3,\), y \(2,\)"):
        ours(mp.add)(x, x[:2])
    with pytest.raises(ValueError, match="add: y=4294967296 does not fit int32"):
        ours(mp.add)(jnp.arange(2, dtype="int32"), 1 << 32)
    with pytest.raises(TypeError, match=r"kthvalue: k=.*Tracer; pass an integer"):
        jax.jit(ours(mp.kthvalue))(x, 1)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(ours(mp.exp), (x,), (x,))
    close(jax.jit(ours(mp.kthvalue), static_argnames="k")(x, k=1).values, x.min())


@pytest.mark.gpu
def test_a_kernel_runs_on_xlas_stream_between_its_neighbours():
    if jax.default_backend() != "gpu":
        pytest.skip("this build of JAX cannot use the GPU")
    from jax.experimental.buffer_callback import buffer_callback

    streams = []

    @mp.register_kernel("add", backend="GPU", dtypes=["float32"], override=True)
    def _(ctx, x, y, out):
        streams.append(gpu_backend("gpu").current_stream())
        return ctx.next()

    @jax.jit
    def f(x, identity):
        slow = jax.lax.fori_loop(0, 50, lambda _, x: x @ identity, x)
        return ours(mp.add)(slow, slow) @ identity

    with jax.default_device(jax.devices("gpu")[0]):
        identity = jnp.eye(4096)
        for value in (1.0, 2.0, 3.0):
            with mp.profile() as profile:
                assert (f(jnp.full((4096, 4096), value), identity) == 2 * value).all()
            assert {(event.device, event.fallback) for event in profile.events} == {("gpu", False)}
        shape = jax.ShapeDtypeStruct((1,), "float32")
        note = buffer_callback(lambda context, *_: streams.append(context.stream), shape)
        note(identity).block_until_ready()
    assert len(streams) == 4 and len(set(streams)) == 1


def test_labels_that_disagree_and_traced_attributes_are_refused():
    with pytest.raises(TypeError, match=r"topk: k=.*static_argnames"):
        jax.jit(ours(mp.topk))(rand(3), 2)
    with pytest.raises(TypeError, match=r"quantile: q=.*tolist"):
        mp.quantile(np.ones(3), jnp.array([0.2, 0.7]))
    series = pytest.importorskip("pandas").Series([1.0, 2.0])
    with pytest.raises(ValueError, match="add: x and y have different labels"):
        ours(mp.add)(series, series[::-1])


def test_a_list_with_a_jax_target_writes_nothing():
    first = np.ones(2, np.float32)
    with pytest.raises(ValueError, match=r"item 1.*read-only"):
        mp.foreach(mp.add_, [first, rand(2)], 1.0)
    assert first.tolist() == [1, 1]
