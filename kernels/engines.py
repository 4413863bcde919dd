"""Binds a formula's loops to a backend's engines, along with the temporaries that they need."""

import importlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.core.meta import TensorMeta
from minphi.kernels.plan.body import adding_formula
from minphi.kernels.plan.loops import Loop, Tensors, plan_loops
from minphi.kernels.plan.row_loops import RowLoop

BACKENDS = {"CPU": "cpu", "GPU": "cuda"}  # each has a package here


@lru_cache(maxsize=3 * len(BACKENDS))
def engine(backend: str, kind: str, module: str = "launch") -> Any:
    """`kind` is "map" or "rows"."""
    return importlib.import_module(f"minphi.kernels.{BACKENDS[backend]}.{kind}.{module}")


def bind_loops(loops: list[Loop], backend: Backend) -> Launch:
    launches: list[Launch] = [engine(backend.name, "map").bind_loop(one, backend) for one in loops]
    if len(launches) == 1:
        return launches[0]
    sizes = [size for loop in loops for size in loop.temporaries]

    def launch_all(*addresses: object) -> None:
        temporaries = list(map(backend.allocate, sizes))
        addresses += tuple([memory.pointer for memory in temporaries])
        for launch in launches:
            launch.run(*addresses)

    return Launch(launch_all)


def bind_row_loop(loop: RowLoop, tensors: Sequence[TensorMeta | None], backend: Backend) -> Launch:
    """`tensors` are the launch's arguments."""
    launch, splits = Launch(lambda *_: None), 0
    if loop.rows and len(loop.positions) > len(loop.body.inputs):
        launch, splits = engine(backend.name, "rows").bind_loop(loop, backend)
    if not loop.temporaries:
        return launch
    sums, temporaries = [loop.positions[n] for n in loop.body.sums], dict(loop.temporaries)
    for at in sums:
        meta = temporaries[at]
        shape, strides = (splits, *meta.shape), (meta.size, *meta.strides)
        temporaries[at] = meta._replace(shape=shape, strides=strides)
    finishing = []
    for group in filter(None, (sums, [at for at in temporaries if at not in sums])):
        formula = adding_formula(loop.body.dtype, len(group))
        metas: list[Tensors] = [[known[at] for at in group] for known in (temporaries, tensors)]
        piece_length = engine(backend.name, "map").piece_length
        loops = plan_loops(formula, tuple(range(len(group))), metas[0], metas[1], piece_length)
        finishing.append((group, bind_loops(loops or [], backend).run))
    sizes = {at: meta.nbytes for at, meta in temporaries.items()}

    def launch_all(*addresses: object) -> None:
        held, given = {at: backend.allocate(size) for at, size in sizes.items()}, list(addresses)
        for at, memory in held.items():
            given[at] = memory.pointer
        launch.run(*given)
        for group, finish in finishing:
            finish(*[given[at] for at in group], *[addresses[at] for at in group])

    return Launch(launch_all)
