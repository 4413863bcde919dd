"""Trains a Llama with minphi's kernels, and with eager torch, Liger and torch.compile.

Each has a process of its own, with empty compile caches, and the same weights and tokens.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from transformers import LlamaConfig, LlamaForCausalLM

# The configuration of HuggingFaceTB/SmolLM2-135M.
SMOLLM2 = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
    **{"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3},
    **{"rms_norm_eps": 1e-5, "rope_theta": 100000.0, "max_position_embeddings": 8192},
    **{"initializer_range": 1 / 24, "tie_word_embeddings": True, "use_cache": False},
}
SMALL = SMOLLM2 | {
    **{"vocab_size": 2048, "hidden_size": 192, "intermediate_size": 512},
    **{"num_hidden_layers": 4, "num_attention_heads": 3, "num_key_value_heads": 1},
}
CONTENDERS = "eager", "minphi", "liger", "compile"
CACHES = "MINPHI_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
LEARNING_RATE, WARM_UP_STEPS = 5e-4, 3
Loss = Callable[[torch.Tensor], torch.Tensor]


def prepared(name: str, model: LlamaForCausalLM) -> tuple[Loss, torch.optim.Optimizer]:
    if name == "minphi":
        from llama_kernels import AdamW, next_token_loss, patch_llama

        patch_llama()
        ours = AdamW(model.parameters(), lr=LEARNING_RATE)
        return lambda tokens: next_token_loss(model, tokens), ours
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    if name == "liger":
        return liger_loss(model), optimizer
    forward = torch.compile(model) if name == "compile" else model
    return lambda tokens: forward(tokens, labels=tokens).loss, optimizer


def liger_loss(model: LlamaForCausalLM) -> Loss:
    """The same four swaps. Its cross-entropy writes the gradient over the logits."""
    from liger_kernel.transformers import LigerCrossEntropyLoss, apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=model)
    cross_entropy = LigerCrossEntropyLoss()

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
        return cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())

    return loss


def made_up_text(options: argparse.Namespace, vocabulary: int) -> torch.Tensor:
    """Each sequence counts through 512 of the tokens, so there is something to learn."""
    shape = options.steps, options.batch, 1
    starts = torch.randint(512, shape, generator=torch.Generator().manual_seed(1))
    return (starts + torch.arange(options.length)) % 512 * (vocabulary // 512)


def train(name: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    config, on_gpu = LlamaConfig(**(SMALL if options.small else SMOLLM2)), options.device != "cpu"
    model = LlamaForCausalLM(config).to(options.device)
    for parameter in model.parameters():  # the rotary frequencies stay in float32
        parameter.data = parameter.data.to(getattr(torch, options.dtype))
    text = made_up_text(options, config.vocab_size).to(options.device)
    losses, seconds, start = [], [], time.perf_counter()
    loss_of, optimizer = prepared(name, model)
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task(f"{name}: the first step", total=len(text))
        for tokens in text:
            progress.refresh()
            start = time.perf_counter() if seconds else start
            (loss := loss_of(tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())  # which waits for the whole step
            seconds.append(time.perf_counter() - start)
            progress.update(task, advance=1, description=f"{name}: loss {losses[-1]:.3f}")
    return {
        "step_ms": statistics.median(seconds[WARM_UP_STEPS:] or seconds[-1:]) * 1e3,
        "first_step_s": seconds[0],
        "peak_gb": torch.cuda.max_memory_allocated(options.device) / 1e9 if on_gpu else None,
        "losses": losses,
    }


def train_apart(name: str, options: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update({variable: str(Path(caches, variable)) for variable in CACHES})
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(train, name, options).result()


def show(runs: dict[str, dict[str, Any]]) -> None:
    first_name, baseline = next(iter(runs.items()))
    table = Table("", "step, ms", "speed-up", "peak, GB", "first step, s", "loss", "largest gap")
    table.caption = f"The speed-up, and the gap between losses, are against {first_name}."
    for name, run in runs.items():
        losses, peak = run["losses"], run["peak_gb"]
        gap = max(abs(a - b) for a, b in zip(losses, baseline["losses"], strict=True))
        table.add_row(
            name,
            f"{run['step_ms']:.1f}",
            f"{baseline['step_ms'] / run['step_ms']:.2f}",
            f"{peak:.1f}" if peak else "",
            f"{run['first_step_s']:.1f}",
            f"{losses[0]:.3f} -> {losses[-1]:.3f}",
            f"{gap:.2g}",
        )
    Console(width=100).print(table)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too small; use 1 or more")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--small", action=argparse.BooleanOptionalAction, help="2M parameters; the CPU's default"
    )
    parser.add_argument("--batch", type=positive, help="default: 16, or 4 if small")
    parser.add_argument("--length", type=positive, help="default: 1,024 tokens, or 256 if small")
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float32"], help="default: bfloat16, or float32 on the CPU"
    )
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--json", type=Path, help="a file for every figure")
    options = parser.parse_args()
    on_cpu, report = options.device == "cpu", vars(options).pop("json")
    if report and (report.is_dir() or not report.parent.is_dir()):
        parser.error(f"--json {report} cannot be written; name a file in a folder that exists")
    options.small = on_cpu if options.small is None else options.small
    options.dtype = options.dtype or ("float32" if on_cpu else "bfloat16")
    options.batch = options.batch or (4 if options.small else 16)
    options.length = options.length or (256 if options.small else 1024)
    if options.length < 2:
        parser.error("--length 1 leaves no token to predict; use 2 or more")

    print(f"{options.batch} x {options.length:,} tokens in {options.dtype} on {options.device}")
    runs = {}
    for name in options.only:
        if name == "liger" and (on_cpu or not find_spec("liger_kernel")):
            print("Skipped liger: it needs a GPU and the liger-kernel package")
            continue
        runs[name] = train_apart(name, options)
        print(f"{name}: {runs[name]['step_ms']:.1f} ms a step", flush=True)
    if runs:
        show(runs)
    if report:
        report.write_text(json.dumps({"options": vars(options), "runs": runs}, indent=1))


if __name__ == "__main__":
    main()
