"""Zeroes a model's smallest weights by one threshold for all layers, and compares with PyTorch."""

import argparse
from pathlib import Path

import torch
from torch.utils.benchmark import Timer

import minphi as mp

Weights = dict[str, torch.Tensor]


@mp.elementwise
def zero_up_to(weight: float, threshold: float) -> float:
    return 0.0 if abs(weight) <= threshold else weight


def prune(weights: Weights, sparsity: float) -> Weights:
    magnitudes = mp.abs(torch.cat([w.flatten() for w in weights.values()]))
    # It keeps an axis, since a 0-d threshold would be rounded to a narrower layer's dtype.
    threshold = mp.nanquantile(magnitudes, sparsity, keepdim=True, method="lower")
    return {name: zero_up_to(w, threshold).to(w.dtype) for name, w in weights.items()}


def prune_with_torch(weights: Weights, sparsity: float) -> Weights:
    """torch's own quantile refuses more than 16 million elements."""
    magnitudes = torch.cat([w.flatten() for w in weights.values()]).abs()
    k = int(sparsity * max(int((magnitudes == magnitudes).sum()) - 1, 0)) + 1
    threshold, _ = torch.kthvalue(magnitudes, k, keepdim=True)
    return {name: w.masked_fill(w.abs() <= threshold, 0) for name, w in weights.items()}


def load(options: argparse.Namespace) -> Weights:
    if options.model:
        from safetensors.torch import load_file

        return load_file(options.model, options.device)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(options.width, 4, 4 * options.width)
    return {
        f"{n}.{name}": (torch.randn_like(w) / (n + 1)).to(options.device)
        for n in range(4)
        for name, w in layer.state_dict().items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", type=Path, help="a safetensors file (default: random weights)"
    )
    parser.add_argument("--sparsity", type=float, default=0.8)
    parser.add_argument("--output", type=Path, help="a safetensors file for the pruned model")
    parser.add_argument("--width", type=int, default=512, help="of the random model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if not 0 < options.sparsity <= 1:
        parser.error(f"--sparsity is {options.sparsity}; use a fraction above 0, up to 1")
    if options.model and not options.model.is_file():
        parser.error(f"{options.model} is not a file; name a safetensors file")

    model = load(options)
    weights = {name: w for name, w in model.items() if w.ndim > 1 and w.is_floating_point()}
    count = sum(w.numel() for w in weights.values())
    if not count:
        parser.error(f"{options.model} has no float matrices to prune")

    pruned, expected = (f(weights, options.sparsity) for f in (prune, prune_with_torch))
    torch.testing.assert_close(pruned, expected, rtol=0, atol=0, equal_nan=True)
    zeros = sum(int((w == 0).sum()) for w in pruned.values())
    print(f"{zeros / count:.1%} of {count:,} weights are zero; all agree with torch")
    for name, f in (("minphi", prune), ("torch", prune_with_torch)):
        timer = Timer(
            "f(weights, sparsity)",
            globals={"f": f, "weights": weights, "sparsity": options.sparsity},
            num_threads=torch.get_num_threads(),
        )
        print(f"{name}: {timer.blocked_autorange(min_run_time=1).median * 1e3:.2f} ms")
    if options.output:
        from safetensors.torch import save_file

        save_file(model | pruned, options.output)


if __name__ == "__main__":
    main()
