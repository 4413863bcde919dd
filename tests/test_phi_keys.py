"""phi's keys: each is honoured, refused, or has no bearing on a result."""

import pickle
import runpy

import numpy as np
import pytest

import minphi as mp
from tests.support import assert_same, run_python

MIX = """\
- op : mix
  args : (Tensor x, Tensor y, float[] weights = {0.5f, 2})
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta, param : [x], spmd_rule : A, local_shape : out}
  traits : some::Trait
  interfaces : some::Interface, another::Interface
"""


def serve_mix(seen):
    @mp.register_kernel("mix", dtypes="float32")
    def mix(ctx, x, y, weights, out):
        seen.append(y.dtype)
        out[...] = weights[0] * x + weights[1] * y


def test_keys_for_paddles_generators_change_nothing(load):
    func = "mix_rows {selected_rows, dense -> dense}, mix {dense, dense -> dense}"
    ops = load(f"{MIX}  kernel :\n    func : {func}\n")
    serve_mix([])
    assert ops.mix(np.float32([2]), 1.0) == 3 and ops.mix(np.float32([2]), 1.0, [1, 5]) == 7
    with pytest.raises(TypeError, match=r"mix: weights=1\.0 .*a sequence of real numbers"):
        ops.mix(1.0, 1.0, 1.0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("view : (x -> out)", "`view` is unsupported"),
        ("invoke : other(x)", "`invoke` is unsupported on a forward op"),
        ("intermediate : out", "intermediate hides out"),
        ("kernel : {layout : y}", "`layout` is unsupported"),
        ("kernel : {backend : weights}", "unknown name 'weights' in backend"),
        ("kernel : {force_backend : x}", "unknown key 'force_backend'"),
        ("kernel : {func : 'one, two'}", "func lists 2 kernels"),
        ("kernel : {func : 'rows {selected_rows -> dense}'}", "func lists 0 kernels"),
        ("data_transform : {skip_transform : y, support_trans_dtype : y}", "skip_transform has y"),
        ("data_transform : {skip_transform : y}\n  kernel : {data_type : [x, y]}", "skip_transf"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, message, load):
    with pytest.raises(mp.SpecError, match=f"my.yaml:7: mix: {message}.*; "):
        load(f"{MIX}  {line}\n")


def test_an_op_that_only_runs_in_place_is_refused_in_paddles_specs(load):
    text = MIX.replace("mix", "mix_") + "  inplace : (x -> out)\n"
    with pytest.raises(mp.SpecError, match=r"my.yaml:7: mix_: an op that only runs in place"):
        load(text)
    ours = "\n".join(line for line in text.splitlines() if "some::" not in line)
    assert load(ours).__all__ == ["mix_", "mix__"]


@pytest.mark.parametrize(
    ("key", "dtype"), [("support_trans_dtype", "f4"), ("skip_transform", "f8")]
)
def test_data_transform(key, dtype, load):
    ops = load(f"{MIX}  data_transform : {{{key} : y}}\n")
    serve_mix(seen := [])
    assert_same(ops.mix(np.float32([2]), np.float64([1])), np.float32([3]))
    assert seen == [dtype]


@pytest.mark.filterwarnings("ignore::minphi.FallbackWarning")
def test_kernel_backend_decides_the_device(load, mock):
    ops = load(MIX + "  kernel : {backend : x}\n")
    serve_mix([])
    here, away = np.float32([2]), mp.to_tensor(np.float32([2]), "mock")
    assert ops.mix(away, here).device == "mock" and ops.mix(here, here) == 5
    with pytest.raises(ValueError, match="mix: it runs where x is, on the CPU, but y is on mock"):
        ops.mix(here, away)


CUBE = """
- op : cube
  args : (Tensor x)
  output : Tensor(square), Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  intermediate : square
  backward : cube_grad
- backward_op : cube_grad
  forward : cube (Tensor x) -> Tensor(square), Tensor(out)
  args : (Tensor square, Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta, param : [square]}
"""
X = np.array([1.0, 2.0])


def serve_cube():
    @mp.register_kernel("cube", dtypes="float64")
    def cube(ctx, x, square, out):
        square[...], out[...] = x**2, x**3

    @mp.register_kernel("cube_grad", dtypes="float64")
    def cube_grad(ctx, square, out_grad, x_grad):
        x_grad[...] = 3 * square * out_grad


def test_an_intermediate_output_reaches_only_the_gradient(load):
    cube, out = load(CUBE).cube, np.empty(2)
    serve_cube()
    for result in cube(X), mp.call("cube", X), mp.build(cube, X)(X):
        assert_same(result, X**3)
    assert cube(X, out=out) is out and out.tolist() == [1, 8]
    assert_same(mp.grad(lambda x: mp.sum(cube(x)))(X), 3 * X**2)
    with pytest.raises(TypeError, match="cube: out= holds 2 arrays; pass 1, for out"):
        cube(X, out=(out, out))


def test_the_other_outputs_are_a_named_tuple(load):
    ops = load(CUBE.replace("Tensor(out)", "Tensor(out), Tensor(more)"))
    mp.register_kernel("cube", dtypes="float64")(lambda ctx, x, a, b, c: (b.fill(1), c.fill(2)))
    assert ops.cube(0.0)._asdict() == {"out": 1, "more": 2}


def test_it_stays_hidden_in_a_module_and_a_pickle(command, tmp_path):
    (spec := tmp_path / "my.yaml").write_text(CUBE)
    command("codegen", spec, "-o", tmp_path / "my_ops.py")
    cube = runpy.run_path(str(tmp_path / "my_ops.py"))["cube"]
    serve_cube()
    assert_same(cube(X), X**3)
    cube = mp.load_ops(spec, prefix="my_").my_cube
    mp.register_kernel("my_cube", dtypes="float64")(lambda ctx, x, square, out: out.fill(8))
    (path := tmp_path / "op.pickle").write_bytes(pickle.dumps(cube))
    assert run_python(f"import pickle; print(pickle.load(open({str(path)!r}, 'rb'))(2.0))") == "8.0"


SQUASH = """
- op : squash
  args : (Tensor x, IntArray axis, bool keepdim = false)
  output : Tensor(out)
  infer_meta : {func : ReduceInferMeta}
  backward : squash_grad
- backward_op : squash_grad
  forward : squash (Tensor x, IntArray axis, bool keepdim) -> Tensor(out)
  args : (Tensor out_grad, IntArray axis, bool keepdim = false)
  output : Tensor(x_grad)
  composite : spread(out_grad, axis, x_grad)
  backward : squash_double_grad
- backward_op : squash_double_grad
  forward : squash_grad (Tensor grad_out, IntArray axis, bool keepdim) -> Tensor(grad_x)
  args : (Tensor grad_x_grad, IntArray axis, bool keepdim = false)
  output : Tensor(grad_out_grad)
  invoke : squash(grad_x_grad, axis, keepdim)
"""


@pytest.fixture
def squash(load):
    ops = load(SQUASH)
    assert not mp.list_kernels("squash_grad")

    def total(ctx, values, axis, keepdim, result):
        result[...] = values.sum(axis)

    def spread(ctx, out_grad, axis, keepdim, x_grad):
        x_grad[...] = np.expand_dims(out_grad, axis)

    for name, kernel in ("squash", total), ("squash_grad", spread), ("squash_double_grad", total):
        mp.register_kernel(name, dtypes="float64")(kernel)
    return ops


def test_gradients_with_no_rule_are_shaped_like_their_inputs(squash):
    x, weights = np.ones((2, 3)), np.array([1.0, 2.0])

    def gradient(weights):
        return mp.vjp(lambda x: squash.squash(x, 1), x)[1](weights)[0]

    assert gradient(weights).tolist() == [[1, 1, 1], [2, 2, 2]]
    assert mp.grad(lambda weights: mp.sum(gradient(weights)))(weights).tolist() == [3, 3]


def test_they_are_so_under_torch(squash):
    torch = pytest.importorskip("torch")
    x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: squash.squash(x, 1) ** 2, x)


def test_a_direct_call_asks_for_an_input_only_if_nothing_implies_its_shape(squash, load):
    x = np.ones((2, 3))
    assert squash.squash_double_grad(x, 1).tolist() == [3, 3]
    assert mp.call("squash_grad", X, 1, x=x).shape == squash.squash_grad(X, 1, x=x).shape == (2, 3)
    with pytest.raises(TypeError, match="squash_grad: x_grad is shaped like x; pass it as x="):
        squash.squash_grad(X, 1)
    alike = load(SQUASH.replace("ReduceInferMeta", "UnchangedInferMeta"), prefix="my_")
    mp.register_kernel("my_squash_grad", dtypes="float64")(lambda ctx, g, a, k, out: out.fill(0))
    assert alike.my_squash_grad(x, 1).shape == (2, 3)
