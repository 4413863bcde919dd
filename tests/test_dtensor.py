"""DTensors, on two real processes. One pair runs every check, since a pair is slow to start."""

import copy
import itertools
import math
from datetime import timedelta

import numpy as np
import pytest

import minphi as mp

torch = pytest.importorskip("torch")
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    placement_types,
)

close = torch.testing.assert_close


def rand(*shape):
    return torch.rand(shape) + 0.5


def spread(tensor, mesh, placement):
    tensor = tensor.detach().to(mesh.device_type, copy=True)
    if placement.is_partial():
        share = (0.25, 0.75)[mesh.get_local_rank()] if mesh.size() > 1 else 1
        return DTensor.from_local(tensor * share, mesh, [placement])
    return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)


def whole(array):
    return array.full_tensor().cpu()


def placements_of(shape):
    return [Replicate(), Partial(), *map(Shard, range(len(shape)))]


def compare(f, mesh, tensors, placements):
    """Values and gradients, against the same op on whole tensors."""
    leaves = [one.clone().requires_grad_() for one in tensors]
    arrays = [spread(t, mesh, p).requires_grad_() for t, p in zip(tensors, placements, strict=True)]
    got, want = f(*arrays), f(*leaves)
    close(whole(got), want)
    gradients = torch.autograd.grad(got.full_tensor().square().sum(), arrays)
    close([*map(whole, gradients)], [*torch.autograd.grad(want.square().sum(), leaves)])
    return got


def check_every_pair_of_placements(mesh):
    """Three rows make uneven shards, and one row an empty shard."""
    for shapes in [
        ((3, 2), (3, 2)),
        ((3, 2), (2,)),
        ((1, 2), (3, 1)),
        ((1, 2), (1, 2)),
        ((3,), ()),
    ]:
        tensors = [rand(*shape) for shape in shapes]
        for pair in itertools.product(*map(placements_of, shapes)):
            got = compare(mp.multiply, mesh, tensors, pair)
            if pair[0].is_shard() and shapes[0] == got.shape:
                assert got.placements == pair[:1]


def check_users_ops_and_scalars(mesh):
    @mp.elementwise(outputs={"wave": None, "large": "bool"})
    def wave(x, scale, shift=None):
        return math.sin(x * scale), x > 1

    x, scale = rand(3, 2), torch.tensor(2.0, requires_grad=True)
    got = wave(spread(x, mesh, Shard(0)), scale)
    assert got.wave.placements == got.large.placements == (Shard(0),)
    close(whole(got.large), x > 1)
    close(torch.autograd.grad(got.wave.full_tensor().sum(), scale)[0], (x * (2 * x).cos()).sum())
    close(whole(mp.multiply(np.float32(2), spread(x, mesh, Partial()))), 2 * x)


def check_other_ops(mesh):
    x, weight = rand(3, 4), rand(4)
    for placement in placements_of(x.shape):
        got = compare(mp.rms_norm, mesh, [x, weight], [placement, Shard(0)])
        assert got.placements == (Shard(0) if placement == Shard(0) else Replicate(),)
        compare(lambda x: mp.sum(x, 0), mesh, [x], [placement])
        compare(lambda x: mp.kthvalue(x, 2, 0).values, mesh, [x], [placement])
    sharded = spread(x, mesh, Shard(0))
    assert mp.cast(sharded, "float64").placements == (Shard(0),)
    gradients = mp.multiply_grad(sharded, spread(weight, mesh, Replicate()), sharded)
    close([*map(whole, gradients)], [*mp.multiply_grad(x, weight, x)])


def check_writes(mesh):
    x, y = rand(3, 4), rand(3, 4)
    for own, other in itertools.product([Replicate(), Shard(0), Shard(1)], placements_of(y.shape)):
        target, operand = spread(x, mesh, own), spread(y, mesh, other)
        assert mp.multiply_(target, operand) is target and target.placements == (own,)
        close(whole(target), x * y)
        assert mp.rms_norm(operand, out=target) is target and target.placements == (own,)
        close(whole(target), mp.rms_norm(y))
        compare(lambda x, y: mp.multiply_(x * 2, y), mesh, [x, y], [own, other])
    for write in (lambda x: x.mul_(2), lambda x: mp.multiply_(x, 2.0)):
        for f in (mp.multiply, torch.mul):
            saved = spread(y, mesh, Shard(0))
            result = f(spread(x, mesh, Shard(0)).requires_grad_(), saved)
            write(saved)
            with pytest.raises(RuntimeError, match=r"in ?place"):
                result.sum().backward()


def check_a_frozen_parameter(mesh):
    """Its shard still requires grad."""
    x = rand(4)
    frozen = distribute_tensor(x.clone().requires_grad_(), mesh, [Shard(0)]).requires_grad_(False)
    assert not (mp.exp(frozen).requires_grad or mp.foreach(mp.exp, [frozen])[0].requires_grad)
    mp.add_(frozen, 1.0)
    mp.foreach(mp.add_, [frozen], 1.0)
    close(whole(mp.add(frozen, 1.0, out=frozen)), x + 3)


def check_compiled(mesh):
    compiled = torch.compile(mp.multiply, backend="aot_eager", fullgraph=True)
    compare(compiled, mesh, [rand(4, 2), rand(2)], [Shard(0), Replicate()])


def check_refusals(mesh):
    x = spread(rand(4), mesh, Shard(0))
    with pytest.raises(TypeError, match=r"add: y is a float32\[4\] Tensor among DTensors"):
        mp.add(x, rand(4))
    with pytest.raises(TypeError, match="add_: x is no DTensor"):
        mp.add_(rand(4), x)
    with pytest.raises(ValueError, match=r"add_: x is placed \(Partial.*redistribute"):
        mp.add_(spread(rand(4), mesh, Partial()), 1.0)
    with pytest.raises(ValueError, match=r"add: cannot broadcast x \(4,\), y \(2,\)"):
        mp.add(x, spread(rand(2), mesh, Replicate()))
    with pytest.raises(RuntimeError, match="add_: x is a leaf"):
        mp.add_(x.clone().requires_grad_(), 1.0)
    for transformed in (torch.func.grad(mp.sum), lambda y: torch.vmap(mp.add, (0, None))(y, x)):
        with pytest.raises(NotImplementedError, match="DTensors are not supported under"):
            transformed(spread(rand(4), mesh, Replicate()))
    with pytest.raises(TypeError, match="is a DTensor; pass its"):
        mp.to_tensor(x)


def check_two_dimensional_meshes(mesh):
    grid, x, y = DeviceMesh("cpu", [[0], [1]]), rand(5, 2), rand(2)
    strided = placement_types._StridedShard(0, split_factor=2)
    for placements in ([Shard(0), Shard(1)], [Shard(1), Replicate()], [strided, Shard(0)]):
        array = DTensor.from_local(rand(2, 2) + mesh.get_rank(), grid, placements)
        got = mp.multiply(array, array)
        assert got.placements == array.placements
        close(got.to_local(), array.to_local() ** 2)
    arrays = distribute_tensor(x, grid, [Shard(1), Shard(0)]), distribute_tensor(y, grid)
    close(whole(mp.multiply(*arrays)), x * y)
    with pytest.raises(ValueError, match="one mesh"):
        mp.multiply(arrays[0], spread(y, mesh, Replicate()))


def check_lists(mesh):
    xs = [rand(n, 2) for n in range(1, 9)]
    arrays = [spread(x, mesh, Shard(i % 2)) for i, x in enumerate(xs)]
    with mp.profile() as profile:
        got = mp.foreach(mp.multiply, arrays, arrays)
    assert len(profile.events) <= 2
    assert [one.placements for one in got] == [one.placements for one in arrays]
    close([*map(whole, got)], [x * x for x in xs])
    mixed = [*got, plain := torch.ones(2)]
    assert mp.foreach(mp.multiply_, mixed, 2.0)[0] is got[0] and plain.tolist() == [2, 2]
    mp.foreach(mp.multiply_, got, [spread(x, mesh, Partial()) for x in xs])
    close([*map(whole, got)], [2 * x**3 for x in xs])
    with pytest.raises(TypeError, match="item 1: multiply: y is a"):
        mp.foreach(mp.multiply_, arrays[:2], [2.0, rand(2)])
    close(whole(arrays[0]), xs[0])
    compare(lambda x: mp.foreach(mp.multiply, [x], [x])[0], mesh, xs[2:3], [Shard(0)])


def check_training(mesh):
    layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
    theirs = torch.nn.Sequential(*layers).to(mesh.device_type)
    ours, data = copy.deepcopy(theirs), rand(8, 4).to(mesh.device_type)
    for module in (ours[0], ours[2], ours):
        fully_shard(module, mesh=mesh)
    optimizer, params = torch.optim.AdamW(theirs.parameters(), 0.1), list(ours.parameters())
    moments = [[torch.zeros_like(param) for param in params] for _ in range(2)]
    for step in range(1, 4):
        ours(data.chunk(mesh.size())[mesh.get_rank()]).square().mean().backward()
        theirs(data).square().mean().backward()
        with torch.no_grad(), mp.profile() as profile:
            mp.foreach(mp.adamw_, params, [p.grad for p in params], *moments, step, lr=0.1)
        empty = [param for param in params if not param.to_local().numel()]  # which launch nothing
        assert len(profile.events) == 1 + len(empty)
        optimizer.step()
        optimizer.zero_grad()
        ours.zero_grad()
    assert all(param.placements == (Shard(0),) for param in params)
    close([param.full_tensor() for param in params], list(theirs.parameters()))


def worker(rank, size, device, folder, checks):
    backend, store = "gloo" if device == "cpu" else "nccl", f"file://{folder}/store"
    torch.distributed.init_process_group(backend, store, timedelta(seconds=120), size, rank)
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (size,))
    for check in checks:
        check(mesh)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    torch.multiprocessing.spawn(worker, (2, "cpu", tmp_path, checks), nprocs=2)


@pytest.mark.gpu
def test_one_rank_on_a_gpu(tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    checks = [check_every_pair_of_placements, check_training]
    torch.multiprocessing.spawn(worker, (1, "cuda", tmp_path, checks), nprocs=1)
