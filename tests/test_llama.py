"""The Llama example, on tiny models."""

import json
import os
import runpy
import subprocess
import sys

import pytest

from tests.support import ROOT

torch = pytest.importorskip("torch")
llama = pytest.importorskip("transformers.models.llama.modeling_llama")


@pytest.fixture
def kernels(monkeypatch):
    for owner, name in (
        (llama, "apply_rotary_pos_emb"),
        (llama.LlamaRMSNorm, "forward"),
        (llama.LlamaMLP, "forward"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that the patch is undone
    return runpy.run_path(str(ROOT / "examples" / "llama_kernels.py"))


def tiny_model(device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
    config = llama.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = llama.LlamaForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():  # so that attention and the norms' weights matter
            parameter += 0.2 * torch.randn_like(parameter)
    return model.to(device), torch.randint(101, (3, 19), device=device)


def test_the_gradients_are_the_unpatched_models(kernels, cuda_or_cpu):
    model, tokens = tiny_model(cuda_or_cpu)
    want = model(tokens, labels=tokens).loss
    wanted = torch.autograd.grad(want, list(model.parameters()))
    kernels["patch_llama"]()
    with kernels["mp"].profile() as profile:
        loss = kernels["next_token_loss"](model, tokens, chunk=32)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    torch.testing.assert_close(loss, want)
    torch.testing.assert_close(gradients, wanted, rtol=1e-4, atol=1e-5)
    ops = ["rms_norm", "rotary", "swiglu", "cross_entropy"]
    assert {event.op for event in profile.events} == {*ops, *[f"{op}_grad" for op in ops]}


def test_the_optimizer_follows_torchs_under_a_schedule(kernels, cuda_or_cpu):
    trained = []
    for kind in (torch.optim.AdamW, kernels["AdamW"]):
        model, _ = tiny_model(cuda_or_cpu)
        optimizer = kind(
            parameters := list(model.parameters()), lr=0.01, betas=(0.5, 0.7), weight_decay=0.1
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            for i, parameter in enumerate(parameters):  # some miss a step
                parameter.grad = torch.randn_like(parameter) if (i + step) % 5 else None
            assert optimizer.step(torch.is_grad_enabled if step else None) is (step > 0 or None)
            schedule.step()
            optimizer.load_state_dict(optimizer.state_dict())
        trained.append(parameters)
    torch.testing.assert_close(*trained)


def test_the_comparison_trains_in_bfloat16(cuda_or_cpu, tmp_path):
    options = f"--device {cuda_or_cpu} --small --dtype bfloat16 --batch 1 --length 64 --steps 12"
    command = [sys.executable, "-m", "train_llama", *options.split(), "--only", "eager", "minphi"]
    printed = subprocess.run(
        [*command, "--json", tmp_path / "runs"],
        cwd=ROOT / "examples",
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert printed.returncode == 0 and "speed-up" in printed.stdout, printed.stderr
    eager, ours = (
        r["losses"] for r in json.loads((tmp_path / "runs").read_text())["runs"].values()
    )
    assert ours == pytest.approx(eager, rel=2**-8)
