"""Seconds to import minphi and to run a first op, each in a fresh interpreter."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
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


def measure_startup(device: str, rounds: int) -> dict[str, float]:
    def run(cache: str) -> bytes:
        return subprocess.check_output(
            [sys.executable, "-c", _SCRIPT, device],
            cwd=Path(__file__).parents[2],  # so that it imports this copy
            env=os.environ | {"MINPHI_CACHE_DIR": cache},
        )

    runs = []
    for _ in range(min(rounds, 3)):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = json.loads(run(cache)), json.loads(run(cache))
        runs.append((warm[0], warm[1], cold[2], warm[2]))
    names = "import", "open the device", "first lerp, cold cache", "first lerp, warm cache"
    return dict(zip(names, map(statistics.median, zip(*runs, strict=True)), strict=True))
