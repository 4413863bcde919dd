"""Backends that arrive by entry point. Each test needs a process that has not yet looked."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python


def test_the_example_installs_loads_lazily_and_falls_back(tmp_path):
    source = shutil.copytree(ROOT / "examples/shared_memory_backend", tmp_path / "source")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, source], check=True)
    code = """
        import sys, minphi as mp
        from minphi.cli.main import main
        mp.add([1.0], 2.0), mp.list_kernels(backend="cpu")
        assert "minphi_shm" not in sys.modules
        assert not mp.explain("add", mp.TensorSpec(2, "float32", "shm"), 1).fallback
        x = mp.to_tensor([-1.0, 2.0], "shm")
        with mp.fallback("error"):
            doubled = x + x
        with mp.fallback("allow"), mp.profile() as p:
            print(mp.abs(doubled), p.events[0].fallback)
        assert main(["check", "--backend", "shm"]) == main(["kernels", "add"]) == 0
    """
    printed = run_python(code, PYTHONPATH=str(tmp_path / "site"))
    assert "Tensor([2., 4.], shape=(2,), dtype=float64, device='shm') True" in printed
    assert "ok      add: 2 kernels" in printed and "minphi_shm.py:" in printed


HIJACK = 'mp.register_kernel("add", dtypes="float64", override=True)(lambda c, x, y, o: o.fill(9))'


@pytest.mark.parametrize(
    ("name", "module", "reason"),
    [
        ("bad", f"import minphi as mp; {HIJACK}; import no_such_driver", "no_such_driver"),
        ("bad", "raise SystemExit('no licence')", "no licence"),
        ("bad", "def make(): raise RuntimeError('no card')", "RuntimeError: no card"),
        ("bad", f"import minphi as mp; {HIJACK}; make = len", "TypeError"),
        ("bad", "make = dict", "not a Backend named 'BAD'"),
        ("cpu", "raise RuntimeError", "the name 'CPU' is taken"),
    ],
)
def test_a_broken_plugin_is_reported_and_harms_nothing(name, module, reason, tmp_path):
    (tmp_path / "broken.py").write_text(module)
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[minphi.backends]\n{name} = broken:make\n")
    code = f"""
        import minphi as mp, pytest
        from minphi.cli.main import main
        assert main(["info"]) == main(["kernels", "abs", "--matrix"]) == 0
        assert mp.list_kernels() and mp.add([1.0], 1).tolist() == [2]
        mp.synchronize()
        if {name != "cpu"}:
            with pytest.raises(mp.DeviceError, match="bad is unusable.*uninstall"):
                mp.to_tensor([1.0], "bad")
    """
    assert reason in run_python(code, PYTHONPATH=str(tmp_path))
