"""The generated files, ours and users'."""

import inspect
import runpy

import numpy as np
import pytest

import minphi as mp
from minphi.codegen.__main__ import generate
from tests.support import ROOT

SPEC = """
- op : axpy
  args : (Tensor x, Tensor y, float alpha = 1.0, int[] axes = {1, 2}, str mode = "a, b")
  output : Tensor(out)
  infer_meta : {func : ElementwiseInferMeta, param : [x, y]}
"""


def test_generated_files_are_current():
    for path, text in generate(ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m codegen`"


def test_every_registered_import_path_resolves():
    assert all(
        kernel.load() for kernels in mp.KernelFactory.values() for kernel in kernels.values()
    )


def test_functions_follow_the_spec(load):
    parameters = inspect.signature(load(SPEC).axpy).parameters
    assert [parameters[name].default for name in ("alpha", "axes", "mode")] == [1.0, (1, 2), "a, b"]
    assert parameters["alpha"].annotation is float


def test_spec_text_stays_text(load):
    doc = '""" + str(1 / 0) + """ ends in é \\'
    ops = load(SPEC.replace('"a, b"', "1/0+exit()") + f"  doc : '{doc}'\n")
    mode = inspect.signature(ops.axpy).parameters["mode"]
    assert (ops.axpy.__doc__, mode.default) == (doc, "1/0+exit()")


def test_the_command_writes_a_module_that_registers_its_ops(command, tmp_path):
    spec, module = tmp_path / "my.yaml", tmp_path / "my_ops.py"
    spec.write_text(SPEC)
    command("codegen", spec, "-o", module)
    assert command("codegen", spec) == module.read_text()
    assert "axpy" not in mp.KernelFactory
    axpy = runpy.run_path(str(module))["axpy"]
    mp.register_kernel("axpy", dtypes="float64")(lambda ctx, x, y, a, *rest: rest[-1].fill(a))
    assert axpy([0.0], [0.0], alpha=3).tolist() == [3]

    command("codegen", spec, "-o", module, "--check")
    before = module.read_text()
    spec.write_text(SPEC.replace("1.0", "2.0"))
    assert "stale" in command("codegen", spec, "-o", module, "--check", status=1)
    assert "not written by this command" in command("codegen", spec, "-o", spec, status=2)
    spec.write_text(SPEC.replace("float", "flaot"))
    assert "my.yaml:3: axpy" in command("codegen", spec, "-o", module, status=2)
    assert module.read_text() == before


def test_a_module_in_format_1_still_works(mock):
    ops = runpy.run_path(str(ROOT / "tests/data/generated_format_1.txt"))
    x = mp.to_tensor([1.0, 2.0], "mock")
    with pytest.warns(mp.FallbackWarning) as caught:
        assert ops["scale_"](x, factor=3).numpy().tolist() == [3, 6]
    assert caught[0].filename == __file__
    assert ops["scale_grad"](np.ones(1)).tolist() == [2]


def scale(ctx, x, factor, out):
    out[...] = x * factor
