"""A user's op in a model that two processes train together."""

import math

import pytest

import minphi as mp

torch = pytest.importorskip("torch")


class Gated(torch.nn.Module):
    def __init__(self, gate):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.linear = gate, torch.nn.Linear(4, 6)
        self.blend = torch.nn.Parameter(torch.rand(3))

    def forward(self, x):
        a, b = self.linear(x).chunk(2, -1)
        return mp.lerp(self.gate(a, b), a, self.blend)


def train(model, data):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        mp.kthvalue(model(data), 2)[0].square().mean().backward()
        optimizer.step()


def worker(rank, gate, data, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
    model = Gated(gate)
    train(torch.nn.parallel.DistributedDataParallel(model), data.chunk(2)[rank])
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_learn_what_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    @mp.elementwise
    def gate(x, y):
        return y * math.tanh(x)

    @gate.gradient
    def _(x, y, out_grad):
        return out_grad * y * (1 - math.tanh(x) ** 2), out_grad * math.tanh(x)

    data, alone = torch.randn(8, 4), Gated(lambda x, y: y * x.tanh())
    train(alone, data)
    torch.multiprocessing.spawn(worker, (gate, data, tmp_path), nprocs=2)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone.state_dict())
