"""`only` and `prefix`."""

import pickle
import runpy

import pytest

import minphi as mp
from tests.support import run_python


def unary(name, more=""):
    return f"""
- op : {name}
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {{func : UnchangedInferMeta}}
{more}"""


GRADIENTS = """
- backward_op : one_grad
  forward : one (Tensor x) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  infer_meta : {func : UnchangedInferMeta}
  backward : one_double_grad
- backward_op : one_double_grad
  forward : one_grad (Tensor grad_out) -> Tensor(grad_x)
  args : (Tensor grad_x_grad)
  output : Tensor(grad_out_grad)
  infer_meta : {func : UnchangedInferMeta}
"""
SOUND = unary("one", "  backward : one_grad\n  inplace : (x -> out)") + unary("add") + GRADIENTS
FAULTY = (
    unary("twice") * 2 + unary("odd", "  args : 1\n  what : [a]") + "\n- stray\n- op : [a]\n"
    "- backward_op : lost_grad\n"
)


def serve(name):
    mp.register_kernel(name, dtypes="float64")(lambda ctx, x, out: out.fill(7))


def test_only_takes_the_backward_chain_and_overlooks_other_faults(load):
    ops = load(SOUND + FAULTY, only=iter(["one", "one"]), prefix="my_")
    assert ops.__all__ == ["my_one", "my_one_", "my_one_double_grad", "my_one_grad"]
    serve("my_one"), serve("my_one_grad")
    assert mp.grad(ops.my_one)(1.0) == 7 and "one" not in mp.KernelFactory


def test_one_name_may_be_a_string(load):
    assert load(SOUND, only="add", prefix="my_").__all__ == ["my_add"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"only": ["onne"]}, mp.SpecError, "my.yaml: only has 'onne'.*did you mean 'one'"),
        ({"only": ["one_grad"]}, mp.SpecError, "name its forward op"),
        ({"only": ["one", "twice"]}, mp.SpecError, r"my.yaml:\d+: twice: duplicate op"),
        ({"only": ["one", "add"]}, mp.SpecError, "add: the name is taken"),
        ({"only": []}, mp.SpecError, "only is empty"),
        ({"only": [1]}, TypeError, r"only=\[1\] is not names"),
        ({"only": 1}, TypeError, "only=1 is not names"),
        ({"prefix": None}, TypeError, "prefix=None"),
        ({"prefix": "a.b"}, mp.SpecError, "prefix='a.b' cannot start a name"),
        ({"prefix": "_"}, mp.SpecError, "cannot start a name"),
        ({"prefix": "N", "only": "one"}, mp.SpecError, "'None' is reserved"),
    ],
)
def test_bad_options_load_nothing(options, error, message, load):
    before = set(mp.KernelFactory)
    with pytest.raises(error, match=message):
        load(SOUND + FAULTY, **options)
    assert set(mp.KernelFactory) == before


def test_other_names_and_prefixes_leave_earlier_ops_alone(load):
    first = load(SOUND, only=["one"], prefix="a_")
    serve("a_one")
    load(SOUND, only=["add"], prefix="a_"), load(SOUND, prefix="b_"), load(unary("two"))
    load(SOUND, only=["one"], prefix="a_")
    assert first.a_one(1.0) == 7 and {"a_add", "b_add", "two"} <= set(mp.KernelFactory)
    load(unary("add"), prefix="b_")
    assert "b_one" not in mp.KernelFactory and first.a_one(1.0) == 7


def test_two_entries_cannot_take_one_name_by_their_prefixes(load):
    text = unary("one") + unary("a_one")
    load(text, only=["one"], prefix="a_")
    with pytest.raises(mp.SpecError, match="a_one: the name is taken"):
        load(text, only=["a_one"])


def test_the_command_takes_both(command, tmp_path):
    spec, module = tmp_path / "my.yaml", tmp_path / "my_ops.py"
    spec.write_text(SOUND + FAULTY)
    command("codegen", spec, "-o", module, "--only", "one,add", "--prefix", "my_")
    command("codegen", spec, "-o", module, "--only=add", "--only=one", "--prefix=my_", "--check")
    functions = runpy.run_path(str(module))
    serve("my_add")
    assert functions["my_add"](1.0) == 7 and "my_one_double_grad" in functions
    assert "did you mean 'one'" in command("codegen", spec, "--only", "onne", status=2)


def test_a_prefixed_op_pickles(load, tmp_path):
    ops = load(SOUND, only=["add"], prefix="my_")
    serve("my_add")
    (path := tmp_path / "op.pickle").write_bytes(pickle.dumps(ops.my_add))
    assert run_python(f"import pickle; print(pickle.load(open({str(path)!r}, 'rb'))(1.0))") == "7.0"
