"""What we use of Numba and numba-cuda that they do not promise to keep."""

import importlib
import inspect
import re

import numpy as np
import pytest

from minphi.backends.cpu import address_of
from tests.support import ROOT

IR = ["Assign", "Const", "Var", "Global", "FreeVar", "Expr.call", "Block.append", "Scope.make_temp"]
REWRITES = ["Rewrite", "register_rewrite"]
CONTEXT = ["call_internal_no_propagate", "cast", "create_module", "make_array", "subtarget"]
CONTEXT += ["make_constant_array", "populate_array"]
NVVM = "NVVM.data_layout add_ir_version compile_ir set_cuda_kernel set_launch_bounds"
NAMES = {
    "numba.core.base": [f"BaseContext.{name}" for name in (*CONTEXT, "get_dummy_value")],
    "numba.core.compiler_lock": ["global_compiler_lock"],
    "numba.core.config": ["reload_config", "DISABLE_JIT", "_config_fname"],
    "numba.core.cpu": ["CPUContext"],
    "numba.core.dispatcher": ["Dispatcher.get_call_template", "Dispatcher.compile"],
    "numba.core.ir": IR,
    "numba.core.rewrites": REWRITES,
    "numba.cuda.core.compiler_lock": ["global_compiler_lock"],
    "numba.cuda.core.ir": IR,
    "numba.cuda.core.rewrites": REWRITES,
    "numba.cuda.dispatcher": ["get_current_device", "CUDADispatcher.compile_device"],
    "numba.cuda.cudadrv.nvrtc": ["get_arch_option"],
    "numba.cuda.cudadrv.nvvm": NVVM.split(),
    "numba.cuda.target": [f"CUDATargetContext.{name}" for name in CONTEXT],
}
# Attributes of instances, which are looked for in the class's source.
ATTRIBUTES = {
    "numba.core.cgutils:_StructProxy": ["_getvalue"],
    "numba.core.compiler:CompileResult": ["target_context"],
    "numba.core.dispatcher:_DispatcherBase": ["overloads"],
    "numba.core.ir:Expr": ["static_rhs", "immutable_fn"],
    "numba.core.ir:FunctionIR": ["_definitions", "func_id"],
    "numba.cuda.codegen:CUDACodeLibrary": ["llvm_strs"],
    "numba.cuda.dispatcher:CUDADispatcher": ["overloads"],
    "numba.cuda.core.ir:Expr": ["static_rhs", "immutable_fn"],
    "numba.cuda.core.ir:FunctionIR": ["_definitions", "func_id"],
}


def find(module, name):
    if module.startswith("numba.cuda"):
        pytest.importorskip("numba_cuda")
    try:
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        pytest.fail(f"{module}.{name} has moved; mend kernels/compile/", pytrace=False)
    return found


@pytest.mark.parametrize("module", NAMES)
def test_names(module):
    for name in NAMES[module]:
        find(module, name)


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_attributes(owner):
    source = inspect.getsource(find(*owner.split(":")))
    moved = [name for name in ATTRIBUTES[owner] if not re.search(rf"\b{name}\b", source)]
    assert not moved, f"{owner} no longer has {moved}; mend kernels/compile/"


def test_only_the_toolchains_import_private_modules():
    private = re.compile(r"^\s*(from|import) numba\.(?!extending\b)", re.MULTILINE)
    files = [*(ROOT / "kernels").rglob("*.py"), ROOT / "minphi" / "half.py"]
    users = {path.name for path in files if private.search(path.read_text(encoding="utf-8"))}
    assert users == {"cpu_toolchain.py", "cuda_toolchain.py"}


def test_numpy_keeps_an_arrays_address_after_its_header():
    array = np.ones(8)[3:]
    assert address_of(array) == array.ctypes.data, "NumPy moved the address; see backends/cpu.py"


def test_torch_keeps_what_we_use():
    torch = pytest.importorskip("torch")
    private = importlib.import_module("minphi.interop.torch.private")  # which names most of it
    tensor, node = torch.ones(2), torch._C._FunctionBase
    assert private.tensor_key(tensor) and private.version(tensor) == 0
    assert private.list_reader([tensor])([tensor]) == [tensor.data_ptr()]
    assert private.base_of(tensor[1:]) is tensor
    assert {"_spec", "_local_tensor"} <= {
        *pytest.importorskip("torch.distributed.tensor").DTensor.__slots__
    }
    assert private.unwrapped(tensor) is tensor and not private.is_functionalizing()
    assert torch.vmap(lambda x: x * len(private.batch_levels(x)))(tensor).tolist() == [1, 1]
    assert private.quick_empty("cpu")((2,), (1,), torch.int8).shape == (2,)
    assert torch._C._current_graph_task_id() == -1 and torch.autograd.graph._engine_run_backward
    names = ["_backward_cls", "to_save", "materialize_grads"]
    assert [
        n for n in names if not hasattr(node, n) and not hasattr(torch.autograd.Function, n)
    ] == []
    if torch.cuda.is_available():
        assert private.stream_reader(0)() == torch.cuda.current_stream(0).cuda_stream
