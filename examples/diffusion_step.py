"""Trains a small denoiser, with minphi's ops and with PyTorch's, and compares the two.

A step blends each image with noise by its own weight, clips each prediction at a percentile of its
magnitudes, and keeps a moving average of the model's weights.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.benchmark import Timer

import minphi as mp

PERCENTILE, DECAY = 0.995, 0.99


class Trainer:
    def __init__(self, ops: Any, lerp_: Callable[..., Any], images: torch.Tensor) -> None:
        """`ops` is `minphi` or `torch`, whose functions here have the same names."""
        torch.manual_seed(0)
        self.ops, self.lerp_, self.images = ops, lerp_, images
        layers = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.SiLU(), torch.nn.Conv2d(8, 3, 1)
        self.model = torch.nn.Sequential(*layers).to(images.device)
        self.average = copy.deepcopy(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.8)
        self.random = torch.Generator(images.device).manual_seed(1)

    def step(self) -> torch.Tensor:
        ops, images = self.ops, self.images
        noise = torch.empty_like(images).normal_(generator=self.random)
        times = images.new_empty(len(images), 1, 1, 1).uniform_(0, 0.5, generator=self.random)
        guess = self.model(ops.lerp(images, noise, times)).flatten(1)

        limit, _ = ops.kthvalue(ops.abs(guess), round(PERCENTILE * guess.shape[1]), -1, True)
        clipped = ops.minimum(ops.maximum(guess, -limit), limit)
        loss = torch.nn.functional.mse_loss(clipped, images.flatten(1))

        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            for average, weight in zip(
                self.average.parameters(), self.model.parameters(), strict=True
            ):
                self.lerp_(average, weight, 1 - DECAY)
        return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", type=int, default=128, help="an image's height and width")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    coarse = torch.randn(16, 3, 8, 8, device=options.device)
    images = torch.nn.functional.interpolate(coarse, options.size, mode="bilinear")
    ours, theirs = Trainer(mp, mp.lerp_, images), Trainer(torch, torch.Tensor.lerp_, images)
    losses = torch.tensor([[ours.step(), theirs.step()] for _ in range(options.steps)])

    torch.testing.assert_close(losses[:, 0], losses[:, 1], rtol=1e-2, atol=0)
    averages = ours.average.state_dict(), theirs.average.state_dict()
    torch.testing.assert_close(*averages, rtol=0, atol=1e-3)
    print(f"loss: {losses[0, 0]:.3f} -> {losses[-1, 0]:.3f}; losses and averages agree with torch")
    times, threads = {"minphi": [], "torch": []}, torch.get_num_threads()
    for _ in range(10):  # they take turns, since the host's speed drifts
        for name, trainer in (("minphi", ours), ("torch", theirs)):
            timer = Timer("step()", globals={"step": trainer.step}, num_threads=threads)
            times[name].append(timer.timeit(max(options.steps // 2, 1)).mean)
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds) * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
