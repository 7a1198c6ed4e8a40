"""Groups, the non-blocking form, and how long their buffers live."""

import threading
import weakref

import numpy as np
import pytest

import allfold

from .harness import cpu_ranks, eventually, failure_of, on_threads


def watched(array, references):
    references.append(weakref.ref(array))
    return array


def test_ring_of_sends_larger_than_any_queue():
    def body(comm):
        received = np.zeros(1 << 20)
        with allfold.group():
            comm.send(np.full(1 << 20, comm.rank + 1.0), peer=(comm.rank + 1) % 3)
            comm.recv(received, peer=(comm.rank - 1) % 3)
        return set(np.unique(received))

    assert on_threads(3, body) == [{3}, {1}, {2}]


def test_only_the_outermost_end_runs_and_releases(comm):
    references, received = [], np.zeros(2)
    allfold.group_start()
    with allfold.group():
        comm.send(watched(np.ones(2), references), peer=0)
        comm.recv(received, peer=0)
    assert not received.any()
    assert references[0]() is not None
    allfold.group_end()
    assert received.all()
    assert references[0]() is None


def test_an_exception_discards_the_calls(comm):
    references, result = [], np.zeros(2)
    with pytest.raises(KeyError), allfold.group():
        comm.allreduce(watched(np.ones(2), references), result, allfold.SUM)
        raise KeyError
    comm.synchronize()
    assert not result.any()
    assert references[0]() is None


def test_one_thread_sets_up_and_drives_every_rank():
    unique_id = allfold.get_unique_id()
    with allfold.group():
        ranks = [allfold.Communicator.init(3, rank, unique_id, device="cpu") for rank in range(3)]
    values = np.array([[1], [2], [4]])
    with allfold.group():
        for comm, row in zip(ranks, values, strict=True):
            comm.allreduce(row, row, allfold.SUM)
    assert values.tolist() == [[7]] * 3


def test_a_request_keeps_its_buffers_until_done():
    first, second = cpu_ranks(2)
    references, result = [], np.zeros(1 << 16)
    with allfold.group(blocking=False) as request:
        first.allreduce(watched(np.ones(1 << 16), references), result, allfold.SUM)
    assert not request.done()
    assert not request.wait(timeout=0.01)
    assert references[0]() is not None

    second.allreduce(np.ones(1 << 16), np.zeros(1 << 16), allfold.SUM)
    assert request.wait()
    assert request.done()
    assert (result == 2).all()
    assert references[0]() is None


def test_a_dropped_request_and_communicator_still_finish():
    first, second = cpu_ranks(2)
    with allfold.group(blocking=False):
        first.send(np.arange(1 << 20), peer=1)
    del first
    received = np.zeros(1 << 20, np.int64)
    second.recv(received, peer=0)
    assert np.array_equal(received, np.arange(1 << 20))


def test_a_request_raises_its_failure():
    first, second = cpu_ranks(2)
    with allfold.group(blocking=False) as request:
        first.barrier()
    second.abort()
    assert isinstance(failure_of(request.wait), allfold.AbortedError)
    assert request.done()


def test_misuse():
    assert isinstance(failure_of(allfold.group_end), allfold.UsageError)
    with allfold.group(blocking=False) as request:
        assert isinstance(failure_of(request.wait), allfold.UsageError)
        with pytest.raises(allfold.UsageError), allfold.group(blocking=False):
            pass
    assert request.wait()


def test_abort_ends_a_destroy_that_waits_for_a_request():
    comm, _late = cpu_ranks(2)
    with allfold.group(blocking=False) as request:
        comm.barrier()
    destroyer = threading.Thread(target=comm.destroy)
    destroyer.start()
    eventually(lambda: not comm.is_valid)
    comm.abort()
    destroyer.join()
    assert isinstance(failure_of(request.wait), allfold.AbortedError)
