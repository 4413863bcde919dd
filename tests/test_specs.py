"""`load_ops`, and shape rules."""

import textwrap

import numpy as np
import pytest

import minphi as mp
from tests.support import assert_same

AXPY = """\
- op : axpy
  args : (Tensor x, Tensor y, float alpha = 1.0)
  output : Tensor(out)
  infer_meta :
    func : ElementwiseInferMeta
    param : [x, y]
  kernel :
    func : axpy
    data_type : x
"""
WITH_GRADIENT = f"""{AXPY}\
  backward : axpy_grad
- backward_op : axpy_grad
  forward : axpy (Tensor x, Tensor y, float alpha) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad, float alpha)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {{func : GeneralBinaryGradInferMeta, param : [x, y]}}
"""
REGISTER = '  register : [{backend : CPU, dtypes : [float64], impl : "tests.test_specs:axpy"}]\n'


def axpy(ctx, x, y, alpha, out):
    out[...] = alpha * x + y


def test_the_smallest_spec(load):
    ops = load(AXPY)
    with pytest.raises(mp.KernelNotFoundError, match="registered: nothing"):
        ops.axpy([1.0], [1.0])
    mp.register_kernel("axpy", dtypes="float64")(axpy)
    assert ops.axpy([[1.0], [2.0]], [1.0, 2.0], alpha=2).tolist() == [[3, 4], [5, 6]]
    assert mp.call("axpy", [1.0], 1.0).tolist() == [2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ordinary_file(encoding, load):
    kernel = "backend : cpu, layout : nchw, dtypes : Float64, impl : tests.test_specs:axpy"
    register = f"  register : {{{kernel}}}"
    text = f"---\n# ½ a comment\n{AXPY}  doc : 線形 é  # more\n  optional :\n{register}\n"
    ops = load(text.replace("\n", "\r\n").encode(encoding))
    assert (ops.axpy.__doc__, ops.axpy([1.0], [1.0]).tolist()) == ("線形 é", [2])


def test_anchors_and_merges(load):
    ops = load(AXPY.replace("- op", "- &base\n  op") + REGISTER + "- {<< : *base, op : on}\n")
    assert ops.on([1.0], [2.0]).tolist() == [3]


PHI_FORWARD = """
- op : blend
  args : (Tensor x, Tensor y, Tensor bias, Scalar(float) eps=1e-5f, int64_t[] axes={}, str data_format="NCHW", DataType dtype=DataType::UNDEFINED)
  output : Tensor
  infer_meta :
    func : LerpInferMeta
    param : [x, y, bias]
  kernel :
    func : blend_raw
    param : [x, bias, eps]
    data_type : x > y
  optional : bias
  inplace : (x -> out)
  backward : blend_grad
"""  # noqa: E501
PHI_BACKWARD = """
- backward_op : blend_grad
  forward : blend(Tensor x, Tensor y, Tensor bias, Scalar eps, int[] axes, str data_format, DataType dtype) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor bias, Tensor out_grad, int axis = -1)
  output : Tensor(x_grad), Tensor(y_grad), Tensor(bias_grad)
  infer_meta :
    func : GeneralTernaryGradInferMeta
    param : [x, y, bias]
  optional : bias
  no_need_buffer : x, y
  inplace : (out_grad -> x_grad), (y -> y_grad)
  backward : blend_double_grad
- backward_op : blend_double_grad
  forward : blend_grad (Tensor x, Tensor y, Tensor bias, Tensor grad_out, int axis) -> Tensor(grad_x), Tensor(grad_y), Tensor(grad_bias)
  args : (Tensor grad_out, Tensor grad_x_grad)
  output : Tensor(grad_out_grad)
  infer_meta : {func : UnchangedInferMeta, param : [grad_out]}
"""  # noqa: E501


def test_entries_in_phis_style_from_two_files(tmp_path):
    (tmp_path / "ops.yaml").write_text(PHI_FORWARD)
    (tmp_path / "backward.yaml").write_text(PHI_BACKWARD)
    ops = mp.load_ops(tmp_path / "ops.yaml", tmp_path / "backward.yaml")

    @mp.register_kernel("blend", dtypes="float64")
    def blend(ctx, x, bias, eps, out):
        out[...] = x + (eps if bias is None else bias)

    @mp.register_kernel("blend_grad", dtypes="float64")
    def blend_grad(ctx, x, y, bias, out_grad, axis, x_grad, y_grad, bias_grad):
        x_grad[...], y_grad[...] = out_grad, 0

    x = np.zeros(1)
    assert ops.blend_(x, x) is x and x == 1e-5
    assert ops.blend_grad(x, x, None, x)[2] is None
    with pytest.raises(ValueError, match=r"out_grad has shape \(2,\)"):
        ops.blend_grad(x, x, None, np.ones(2))


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("  kernel :", "  kernal :", 7, "axpy: unknown key 'kernal'.*did you mean 'kernel'"),
        ("    param", "    shape : A\n    param", 6, "axpy: unknown key 'shape'"),
        ("float alpha =", "flaot alpha =", 2, "axpy: .*'flaot'; did you mean 'float'"),
        ("(Tensor x, Tensor y, f", "(Tensor[] x, f", 2, r"axpy: .*'Tensor\[\]'"),
        ("= 1.0", "= exit()", 2, r"axpy: 'exit\(\)' is no default"),
        ("Tensor y", "Tensor lambda", 2, "axpy: 'lambda' is reserved"),
        ("Tensor y", "Tensor x", 2, "axpy: 'x' names two arguments"),
        ("op : axpy\n", "op : a(b)\n", 1, ".*is not a name"),
        ("data_type : x", "data_type : z", 9, "axpy: unknown name 'z' in data_type"),
        ("  output : Tensor(out)\n", "", 1, "axpy: the entry lacks `output`"),
        ("  kernel :", "  args : (Tensor x)\n  kernel :", 7, "axpy: duplicate key 'args'"),
        ("- backward_op", f"{AXPY}- backward_op", 11, "axpy: duplicate op: .*my.yaml:1"),
        ("ElementwiseInferMeta", "ElementwizeInferMeta", 4, "axpy: .*mean 'ElementwiseInferMeta'"),
        ("ElementwiseInferMeta", "KthvalueInferMeta", 4, r"axpy: .*takes \(x, k, axis, keepdim\)"),
        ("backward : axpy_grad", "backward : axpy_gard", 10, "axpy: .*did you mean 'axpy_grad'"),
        ("forward : axpy", "forward : axpi", 12, "axpy_grad: .*did you mean 'axpy'"),
        ("y, float alpha) ->", "y) ->", 12, r"axpy_grad: .*write axpy \(Tensor x, Tensor y, float"),
        ("Tensor(y_grad)", "Tensor(z_grad)", 14, "axpy_grad: 'z_grad' is the gradient of no input"),
        ("Tensor out_grad", "Tensor dout", 13, "axpy_grad: axpy has no 'dout'"),
        ("Tensor out_grad", "Tensor out", 13, "axpy_grad: it takes no output's gradient"),
        ("out_grad, float alpha", "out_grad, int alpha", 13, "axpy_grad: .*make it a float"),
        ("param : [x, y]}", "param : [y, x]}", 15, "axpy_grad: .*in order"),
        ("GeneralBinaryGrad", "Unchanged", 15, "axpy_grad: .*does not fit the 2 outputs"),
        ("param : [x, y]}", "param : x}", 15, "axpy_grad: .*one tensor for each output"),
        ("  backward :", REGISTER.replace("64", "65") + "  backward :", 10, "axpy: .*'float64'"),
        ("  backward :", REGISTER.replace("CPU", "CPX") + "  backward :", 10, "axpy: .*'CPU'"),
        ("  backward :", REGISTER.replace(":a", ";a") + "  backward :", 10, "axpy: .*import path"),
        ("  output : Tensor(out)", "   output : Tensor(out)", 3, "axpy: not valid YAML"),
        ("(Tensor x, Tensor y, float alpha = 1.0)", "!!python/name:os.abort", 2, "the tag"),
    ],
)
def test_faults_give_file_line_op_and_remedy(old, new, line, message, load):
    with pytest.raises(mp.SpecError, match=f"my.yaml:{line}: {message}") as caught:
        load(WITH_GRADIENT.replace(old, new, 1))
    assert "; " in str(caught.value) and "axpy" not in mp.KernelFactory


BOMB = "- &a0 [x]\n" + "".join(f"- &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (2 << 20), "limit of 1,048,576 bytes"),
        ("[" * 100_000, "limit of 16 levels"),
        (BOMB, "aliases expanded"),
        (f"- &a {'x' * 500_000}\n" + "- *a\n" * 20, "aliases expanded"),
        ("- &a [*a]", "has no anchor"),
        (AXPY.replace("1.0", "{" * 50_000), "limit of 4096 characters"),
        (b"- op : \xe9", "save it as UTF-8"),
        ("- op : \0", "not valid YAML"),
        ("", "not a list of ops"),
        ("op : axpy", "not a list of ops"),
        (f"{AXPY}---\n{AXPY}", "second YAML document"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_limits_and_what_is_no_spec(text, message, load):
    with pytest.raises(mp.SpecError, match=f"my.yaml.*{message}"):
        load(text)


def test_a_missing_file():
    with pytest.raises(mp.SpecError, match=r"absent\.yaml: cannot be read"):
        mp.load_ops("absent.yaml")


@pytest.mark.parametrize("name", ["lerp", "lerp_"])
def test_a_clash_loads_nothing(name, load):
    with pytest.raises(mp.SpecError, match=f"my.yaml:10: {name}: the name is taken"):
        load(AXPY + AXPY.replace("axpy", name))
    assert "axpy" not in mp.KernelFactory


def test_loading_again_replaces(load):
    load(WITH_GRADIENT)
    mp.register_kernel("axpy", dtypes="float64")(axpy)
    with pytest.raises(mp.SpecError, match=r"other\.yaml:1: axpy: .*my\.yaml:1"):
        load(AXPY, "other.yaml")
    with pytest.raises(mp.SpecError):
        load(AXPY.replace("float", "flaot"))
    assert "axpy_grad" in mp.KernelFactory

    ops = load(AXPY.replace("1.0", "5.0"))
    assert ops.axpy(1.0, 1.0) == 6 and "axpy_grad" not in mp.KernelFactory
    mp.register_kernel("axpy", dtypes="float64")(lambda ctx, x, y, alpha, out: out.fill(7))
    assert ops.axpy(1.0, 1.0) == 7
    load(AXPY.replace(", float alpha = 1.0", ""))
    assert not mp.list_kernels("axpy")


@pytest.mark.parametrize(
    ("impl", "error", "message"),
    [("absent:f", ImportError, "cannot import the kernel"), ("math:hypot.x", ImportError, "impl"),
     ("textwrap:dedent", TypeError, "give it the parameters")],
)  # fmt: skip
def test_a_bad_import_path_shows_at_the_first_call(impl, error, message, load):
    ops = load(AXPY + REGISTER.replace("tests.test_specs:axpy", impl))
    with pytest.raises(error, match=f"axpy: .*{message}"):
        ops.axpy(1.0, 1.0)


MATMUL = """
- op : matmul
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  infer_meta : {func : MatmulInferMeta}
  kernel : {data_type : "x, y"}
  backward : matmul_grad
- backward_op : matmul_grad
  forward : matmul (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  infer_meta : {func : GeneralBinaryGradInferMeta, param : [x, y]}
"""


def matmul_rule(ctx, x, y):
    if len(x.shape) != 2 or len(y.shape) != 2 or x.shape[1] != y.shape[0]:
        raise ValueError(f"{ctx.op}: {x.shape} and {y.shape} do not fit")
    return (x.shape[0], y.shape[1]), ctx.dtype


@pytest.mark.parametrize("rule", ["MatmulInferMeta", "tests.test_specs:matmul_rule"])
def test_a_users_rule(rule, load):
    mp.register_infer_meta("MatmulInferMeta")(matmul_rule)
    ops = load(MATMUL.replace("MatmulInferMeta", f'"{rule}"'))
    mp.register_kernel("matmul", dtypes="float64")(lambda ctx, x, y, out: np.matmul(x, y, out=out))

    @mp.register_kernel("matmul_grad", dtypes="float64")
    def matmul_grad(ctx, x, y, out_grad, x_grad, y_grad):
        for gradient, value in ((x_grad, out_grad @ y.T), (y_grad, x.T @ out_grad)):
            if gradient is not None:
                gradient[...] = value

    x, y = np.arange(6, dtype="f4").reshape(2, 3), np.ones((3, 4))
    assert_same(ops.matmul(x, y), x @ y)
    assert len(mp.testing.check_op("matmul", x, y)) == 2
    with pytest.raises(ValueError, match=r"matmul: .* do not fit"):
        ops.matmul(x, x)


def test_a_rule_that_answers_wrongly_or_takes_a_name(load):
    mp.register_infer_meta("MatmulInferMeta")(lambda ctx, x, y: x.shape)
    with pytest.raises(TypeError, match=r"matmul: the rule MatmulInferMeta gave \(2, 2\)"):
        load(textwrap.dedent(MATMUL)).matmul(np.eye(2), np.eye(2))
    with pytest.raises(ValueError, match="SumInferMeta is taken"):
        mp.register_infer_meta("SumInferMeta")(matmul_rule)


def test_a_tensor_outside_param_is_neither_broadcast_nor_promoted(load):
    ops = load(AXPY.replace("[x, y]", "x"))
    mp.register_kernel("axpy", dtypes="float32")(lambda ctx, x, y, alpha, out: out.fill(y[2]))
    assert_same(ops.axpy(np.ones(2, "f4"), np.arange(5)), np.full(2, 2, "f4"))


def test_a_mask_is_broadcast_but_not_promoted(load):
    ops = load(AXPY.replace("Elementwise", "Broadcast"))
    mp.register_kernel("axpy", dtypes="float32")(axpy)
    assert_same(ops.axpy(np.ones(1, "f4"), np.array([True, False])), np.array([2, 1], "f4"))


@pytest.mark.parametrize("outputs", ["Tensor(a)", "Tensor(a), Tensor(b)"])
@pytest.mark.parametrize("pairs", ["(x -> a), (y -> a)", "[(x -> a), (y -> a)]"])
def test_a_second_inplace_pair_is_refused(load, outputs, pairs):
    with pytest.raises(mp.SpecError, match=r"both: inplace has a second pair, \(y -> a\)"):
        load(f"""
            - op : both
              args : (Tensor x, Tensor y)
              output : {outputs}
              infer_meta : {{func : ElementwiseInferMeta}}
              inplace : {pairs}
        """)
