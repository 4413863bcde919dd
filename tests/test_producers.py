"""Arrays that arrive by DLPack alone, such as JAX's and Paddle's."""

import gc
import weakref

import numpy as np
import pytest

import minphi as mp
from tests.support import FLOATS, assert_same, random, spaced


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Producer, OldProducer])
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_producer_gives_a_tensor(kind, dtype, device):
    x = spaced(random((3, 4), dtype))
    out = mp.add(x, kind(mp.to_tensor(x, device)))
    assert (type(out), out.device) == (mp.Tensor, device)
    assert_same(out, mp.add(x, x))


def test_memory_is_shared_and_lives_as_long_as_the_tensor(device):
    source = mp.to_tensor(np.zeros(3), device)
    producer = Producer(source)
    tensor = mp.to_tensor(producer)
    assert mp.add_(producer, 1.0) is producer
    del source, producer
    gc.collect()
    mp.synchronize()
    assert mp.to_tensor(np.zeros(3), device).device == tensor.device
    assert tensor.numpy().tolist() == [1, 1, 1]


def test_an_operand_is_let_go_after_the_call():
    array = np.ones(3)
    watched = weakref.ref(array)
    mp.abs(Producer(array))
    del array
    assert watched() is None


def test_read_only_memory_is_never_written(device):
    locked = mp.to_tensor(OldProducer(mp.to_tensor(np.zeros(2), device)))
    program = mp.build(lambda x: mp.add_(x, 1.0), mp.TensorSpec(2, "float64", device))
    for target in (locked, Producer(locked), OldProducer(mp.to_tensor(np.zeros(2), device))):
        with pytest.raises(ValueError, match="add_: x is read-only"):
            mp.add_(target, 1.0)
        with pytest.raises(ValueError, match="cannot be written to"):
            program(target)
    with pytest.raises(ValueError, match="add_: x is read-only"):
        mp.build(lambda: mp.add_(locked, 1.0))
    with pytest.raises(BufferError):
        locked.__dlpack__()  # the old protocol has no flag for it
    assert locked.numpy().tolist() == [0, 0]


def test_an_unknown_device_is_refused():
    class Elsewhere(Producer):
        def __dlpack_device__(self):
            return 10, 0

    with pytest.raises(TypeError, match=r"abs: x is a Elsewhere.*device type is 10"):
        mp.abs(Elsewhere(np.ones(1)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(dtype, device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x = random((64, 64), dtype)
    array = jax.device_put(x, jax.devices(device)[0])
    out = mp.lerp(array * 2, array, 0.5)
    assert (type(out), out.device) == (mp.Tensor, device)
    assert_same(jax.numpy.from_dlpack(out), mp.lerp(mp.add(x, x), x, 0.5))
    assert_same(mp.grad(lambda x: mp.sum(x * x))(array), mp.add(x, x))
    with pytest.raises(ValueError, match="add_: x is read-only"):
        mp.add_(array, 1.0)
    with pytest.raises(TypeError, match=r"abs: x is a \w*Tracer.*for_jax"):
        jax.jit(mp.abs)(array)


def test_paddle():
    paddle = pytest.importorskip("paddle")
    x = paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]], place="cpu")
    out = mp.multiply(x, x.astype("bfloat16").T)
    assert paddle.from_dlpack(out).tolist() == out.numpy().tolist() == [[1, 6], [6, 16]]
    assert mp.add_(x, 1.0) is x
    assert x.tolist() == [[2, 3], [4, 5]]
