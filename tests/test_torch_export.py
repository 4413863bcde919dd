"""Graphs that outlive their process, or the definition that they were traced from."""

import pickle
import shutil

import pytest

import minphi as mp
from tests.support import AXPY, run_python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")


class Model(torch.nn.Module):
    def forward(self, x):
        return mp.kthvalue(mp.lerp(x, 10.0, 0.25), 1)


def exported():
    return torch.export.export(
        Model(), (torch.ones(3, 5),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )


@pytest.mark.parametrize("imports", ["torch, minphi", "minphi, torch"])
def test_a_saved_program_loads_before_any_op_has_run(imports, tmp_path):
    torch.export.save(exported(), path := tmp_path / "model.pt2")
    printed = run_python(f"""
        import {imports}
        print(torch.export.load({str(path)!r}).module()(torch.zeros(7, 5)).values.tolist())
    """)
    assert printed == str([2.5] * 7)


@pytest.mark.skipif(not shutil.which("g++"), reason="AOTInductor needs a C++ compiler")
def test_an_aot_inductor_package_runs_outside_inference_mode(tmp_path):
    package = torch._inductor.aoti_compile_and_package(
        exported(), package_path=str(tmp_path / "model.pt2")
    )
    values, indices = torch._inductor.aoti_load_package(package)(torch.zeros(4, 5))
    assert (values.tolist(), indices.tolist()) == ([2.5] * 4, [0] * 4)


def test_a_saved_result_loads_as_weights(tmp_path):
    torch.save(mp.kthvalue(torch.ones(2), 1), path := tmp_path / "result.pt")
    assert torch.load(path).values.item() == 1


@pytest.mark.parametrize("second", [(4, "int32"), (2, "float32")])
def test_the_compile_cache_follows_a_shape_rule(second, load):
    def define(size, dtype):
        mp.register_infer_meta("Rule")(lambda ctx, x, y: ((size,), dtype))

    def f(x):
        return ops.axpy(x, x) * 2

    define(4, "float32")
    ops, x = load(AXPY.replace("ElementwiseInferMeta", "Rule")), torch.ones(4)
    mp.register_kernel("axpy", dtypes="float32")(lambda ctx, x, y, alpha, out: out.fill(-3))
    torch.compiler.reset()
    old = torch.compile(f, fullgraph=True)
    assert old(x).tolist() == [-6] * 4
    define(*second)
    with pytest.raises((RuntimeError, AssertionError), match=r"compile again|expected size"):
        old(x)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(f, fullgraph=True)(x), f(x))


def test_two_unpickled_ops_of_one_name_compile_apart(load):
    pickles = []
    for value in (2.0, 3.0):
        with pytest.raises(InterruptedError), mp.KernelFactory.undone_on_error():
            ops = load(AXPY)
            mp.register_kernel("axpy", dtypes="float32")(
                lambda ctx, x, y, alpha, out, value=value: out.fill(value)
            )
            pickles.append(pickle.dumps(ops.axpy))
            raise InterruptedError
    first, second = map(pickle.loads, pickles)
    torch.compiler.reset()
    both = torch.compile(lambda x: (first(x, x), second(x, x)), backend="aot_eager", fullgraph=True)
    assert [result.item() for result in both(torch.ones(1))] == [2, 3]


def test_outs_that_overlap_are_refused_when_traced():
    def f(x, shift):
        flat = x.new_zeros(8)
        return mp.multiply_grad(x, x + 1, x, out=(flat[:4], flat[shift : shift + 4]))

    torch.compiler.reset()
    compiled, x = torch.compile(f, backend="aot_eager", fullgraph=True), torch.ones(4)
    assert [gradient[0].item() for gradient in compiled(x, 4)] == [2, 1]
    with pytest.raises(Exception, match=r"out\[1\] shares memory"):
        compiled(x, 2)


def test_an_old_torch_is_named():
    printed = run_python("""
        import torch
        torch.__version__ = "2.7.1+cpu"
        import minphi as mp
        try:
            mp.abs(torch.ones(1))
        except RuntimeError as error:
            print(mp.abs(-1.0), error)
    """)
    assert printed.startswith("1.0 minphi needs torch 2.8 or later, and this is 2.7.1")
