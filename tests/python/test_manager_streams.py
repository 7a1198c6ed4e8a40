"""How keyed collectives follow their participants' streams."""

import numpy as np
import pytest

import allfold

from .harness import DEADLINE

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

#: Some 20 ms.
CYCLES = 40_000_000


@pytest.fixture(scope="module")
def manager():
    """Set up, and with torch's kernels loaded, since either can wait for other streams."""
    with allfold.Manager(timeout=DEADLINE) as made:
        torch.cuda._sleep(1)
        for future in [submit(made, "first", rank, ones(1)) for rank in range(2)]:
            future.result(DEADLINE)
        yield made


def ones(count):
    return torch.empty(count, device="cuda").fill_(1)


def submit(manager, key, rank, buffer, **more):
    return manager.allreduce(key, buffer, buffer, allfold.SUM, rank=rank, nranks=2, **more)


@pytest.mark.parametrize("count", [100, 1 << 20])
@pytest.mark.parametrize("slow_is_default", [False, True])
def test_work_follows_each_participants_stream(manager, count, slow_is_default):
    buffers = [[torch.zeros(count, device="cuda") for _ in range(3)] for _ in range(2)]
    streams = [torch.cuda.Stream(), None if slow_is_default else torch.cuda.Stream()]
    torch.cuda.synchronize()
    futures = []
    for rank in range(2):
        with torch.cuda.stream(streams[rank]):
            torch.cuda._sleep(CYCLES * (rank + 1))
            for key, buffer in enumerate(buffers[rank]):
                futures.append(submit(manager, str(key), rank, buffer.fill_(rank + key)))
    assert [future.result(DEADLINE) for future in futures] == [0, 0, 0, 1, 1, 1]
    # The futures alone order this stream after the collectives.
    with torch.cuda.stream(torch.cuda.Stream()):
        for key in range(3):
            assert all((own[key] == 2 * key + 1).all() for own in buffers)


def test_later_work_on_a_stream_does_not_hold_it_up(manager):
    first, second, stream = ones(10), ones(10), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        future = submit(manager, "early", 0, first)
        torch.cuda._sleep(CYCLES * 50)
    submit(manager, "early", 1, second)
    future.result(DEADLINE)
    assert not stream.query()
    assert first.tolist() == [2] * 10


def test_cupy_arrays(manager):
    cupy = pytest.importorskip("cupy")
    buffers = [cupy.asarray(np.full(5, rank + 1, np.int32)) for rank in range(2)]
    for future in [submit(manager, "cupy", rank, buffers[rank]) for rank in range(2)]:
        future.result(DEADLINE)
    assert buffers[0].get().tolist() == [3] * 5


def test_a_capture_is_refused_and_survives(manager):
    buffer, graph = ones(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        buffer.fill_(5)
        future = submit(manager, "captured", 0, buffer)
    assert isinstance(future.exception(DEADLINE), allfold.UsageError)
    graph.replay()
    assert buffer.tolist() == [5] * 4


def test_devices_must_agree(manager):
    for future in (
        submit(manager, "mixed", 0, ones(1)),
        submit(manager, "mixed", 1, torch.ones(1)),
    ):
        assert "rank 0 is on a GPU, rank 1 is on the CPU" in str(future.exception(DEADLINE))
