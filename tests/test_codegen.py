import inspect

import pytest

import minphi as mp
from minphi.codegen.__main__ import generate
from minphi.codegen.emit import emit_api, emit_table
from minphi.codegen.spec import SpecError, parse_spec
from minphi.core.opdef import Attribute
from tests.support import ROOT

SPEC = """
- op : axpy
  args : (Tensor x, Tensor y, float alpha = 1.0, int[] axes = {1, 2}, str mode = "a, b")
  output : Tensor(out)
  infer_meta :
    func : ElementwiseInferMeta
    param : [x, y]
  kernel :
    func : axpy
    data_type : x
"""


def execute(source):
    namespace = {}
    exec(source, namespace)
    return namespace


def test_generated_files_are_current():
    for path, text in generate(ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m codegen`"


def test_every_registered_import_path_resolves():
    assert all(
        kernel.load() for kernels in mp.KernelFactory.values() for kernel in kernels.values()
    )


def test_functions_and_definitions_follow_the_spec():
    ops = parse_spec(SPEC, "my.yaml")
    parameters = inspect.signature(execute(emit_api(ops))["axpy"]).parameters
    assert [parameters[name].default for name in ("alpha", "axes", "mode")] == [1.0, (1, 2), "a, b"]
    (definition,) = execute(emit_table(ops))["OPS"]
    assert (definition.inputs, definition.attributes[0]) == (
        ("x", "y"),
        Attribute("alpha", "float", 1.0),
    )


def test_a_doc_stays_text():
    doc = '""" + str(1 / 0) + """ ends in é \\'
    ops = parse_spec(f"{SPEC}  doc : '{doc}'\n", "my.yaml")
    assert execute(emit_api(ops))["axpy"].__doc__ == doc


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  kernel :", "  kernal :", "axpy: unknown name 'kernal'.*did you mean 'kernel'"),
        ("float alpha", "flaot alpha", "unknown type 'flaot'"),
        ("= 1.0", "= exit()", r"'exit\(\)' is no default"),
        ("Tensor y", "Tensor lambda", "'lambda' is reserved"),
        ("Tensor y", "Tensor x", "names two arguments"),
        ("op : axpy", "op : a(b)", "is not a name"),
        ("data_type : x", "data_type : z", "unknown name 'z' in data_type"),
        (
            "  kernel :",
            "  backward : axpy_grad\n  kernel :",
            "unknown name 'axpy_grad' in backward",
        ),
        ("  output : Tensor(out)\n", "", "lacks `output`"),
    ],
)
def test_faults_name_the_file_and_line(old, new, message):
    with pytest.raises(SpecError, match=f"my.yaml:2: .*{message}"):
        parse_spec(SPEC.replace(old, new), "my.yaml")


def test_a_repeated_op():
    with pytest.raises(SpecError, match="already defined on line 2"):
        parse_spec(SPEC + SPEC, "my.yaml")
