"""Seconds to import minphi and to run a first op, each in a fresh interpreter."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_SCRIPT = """
import json, sys, time
import numpy, ml_dtypes
start = time.perf_counter()
import minphi
imported = time.perf_counter()
x = minphi.to_tensor(numpy.ones(1000, "float32"), sys.argv[1])
opened = time.perf_counter()
minphi.lerp(x, x, 0.5).numpy()
print(json.dumps([imported - start, opened - imported, time.perf_counter() - opened]))
"""


@dataclass(frozen=True)
class StartupWorkload:
    id: str = "start-up"


def measure_startup(device: str, rounds: int) -> dict[str, float]:
    runs = []
    for _ in range(min(rounds, 3)):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = _run(device, cache), _run(device, cache)
        runs.append((warm[0], warm[1], cold[2], warm[2]))
    names = "import", "open the device", "first lerp, cold cache", "first lerp, warm cache"
    return dict(zip(names, map(statistics.median, zip(*runs, strict=True)), strict=True))


def _run(device: str, cache: str) -> list[float]:
    printed = subprocess.check_output(
        [sys.executable, "-c", _SCRIPT, device],
        cwd=Path(__file__).parents[2],  # so that it imports this copy
        env=os.environ | {"MINPHI_CACHE_DIR": cache},
    )
    seconds: list[float] = json.loads(printed)
    return seconds
