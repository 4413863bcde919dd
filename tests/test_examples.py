"""The example programs, which check themselves against PyTorch, at small sizes."""

import re
import runpy
import sys

import pytest

from tests.support import ROOT

torch = pytest.importorskip("torch")


@pytest.fixture
def example(monkeypatch, capsys, cuda_or_cpu):
    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--device", cuda_or_cpu, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert re.search(r"with torch\nminphi: [\d.]+ ms.*\ntorch: [\d.]+ ms", printed)
        return printed

    return example


@pytest.mark.parametrize(
    "arguments", [("diffusion_step", "--size", 32), ("gated_activation", "--batch", 256)]
)
def test_the_loss_falls(arguments, example):
    first, last = map(float, re.match(r"loss: (\S+) -> ([\d.]+)", example(*arguments)).groups())
    assert last < first / 2


def test_pruning_random_weights(example):
    assert example("magnitude_pruning", "--width", 32).startswith("80.0% of 49,152 weights")


def test_pruning_a_file(example, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    a, b = torch.tensor([[1.0, -6], [3, 8]]), torch.tensor([[-2.0, 5], [7, -4]]).bfloat16()
    files.save_file({"a": a, "b": b, "bias": torch.ones(2)}, tmp_path / "in.safetensors")
    output = tmp_path / "out.safetensors"
    example("magnitude_pruning", tmp_path / "in.safetensors", "--sparsity", 0.5, "--output", output)
    pruned = {name: w.tolist() for name, w in files.load_file(output).items()}
    assert pruned == {"a": [[0, -6], [0, 8]], "b": [[0, 5], [7, 0]], "bias": [1, 1]}
