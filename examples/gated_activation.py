"""Trains a torch module around a new gated activation, and compares it with the same in PyTorch."""

import argparse
import math
from collections.abc import Callable

import torch
from torch.utils.benchmark import Timer

import minphi as mp


@mp.elementwise
def softgate(x: float, y: float, slope: float) -> float:
    return y / (1 + math.exp(-slope * x))


def softgate_in_torch(x: torch.Tensor, y: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    return y * torch.sigmoid(slope * x)


class GatedNetwork(torch.nn.Module):
    def __init__(self, gate: Callable[..., torch.Tensor], width: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.slope = gate, torch.nn.Parameter(torch.ones(width))
        self.left, self.right = torch.nn.Linear(8, width), torch.nn.Linear(8, width)
        self.head = torch.nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.gate(self.left(x), self.right(x), self.slope))


def trainer(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    target, optimizer = x[:, :1] * x[:, 1:2], torch.optim.Adam(model.parameters(), 2e-3)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), target)).backward()
        optimizer.step()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help="default: 65,536 on a GPU, else 4,096")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    torch.manual_seed(1)
    x = torch.randn(
        options.batch or (4096 if options.device == "cpu" else 65536), 8, device=options.device
    )
    gates = {"minphi": softgate, "torch": softgate_in_torch}
    steps = {
        name: trainer(GatedNetwork(gate, options.width).to(x.device), x)
        for name, gate in gates.items()
    }
    losses = torch.tensor([[step() for step in steps.values()] for _ in range(options.steps)])

    torch.testing.assert_close(losses[:, 0], losses[:, 1], rtol=1e-2, atol=0)
    print(f"loss: {losses[0, 0]:.3f} -> {losses[-1, 0]:.3f}; every step agrees with torch")
    for name, step in steps.items():
        timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
        print(f"{name}: {timer.blocked_autorange(min_run_time=1).median * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
