"""Making and ending communicators, and the rest of nccl4py's surface."""

import datetime
import pickle
import weakref

import numpy as np
import pytest

import allfold

from .harness import cpu_ranks, failure_of, on_threads


def members(comm, label):
    labels = np.zeros(comm.nranks, np.int64)
    comm.allgather(np.array([label]), labels)
    return list(labels)


def test_unique_id_travels_in_every_form():
    original = allfold.get_unique_id()
    received = allfold.get_unique_id(empty=True)
    received.as_ndarray[:] = original.as_ndarray
    forms = [
        received,
        pickle.loads(pickle.dumps(original)),
        allfold.UniqueId.from_bytes(bytes(original)),
        allfold.UniqueId.from_hex(original.hex()),
        [original, allfold.get_unique_id()],
    ]

    def body(rank):
        comm = allfold.Communicator.init(
            nranks=5, rank=rank, unique_id=forms[rank], config=allfold.NCCLConfig(), device="cpu"
        )
        return members(comm, rank)

    assert on_threads(range(5), body) == [[0, 1, 2, 3, 4]] * 5
    assert len(original.as_bytes) == 128
    assert received == original != allfold.get_unique_id()
    assert "127" in str(failure_of(allfold.UniqueId.from_bytes, bytes(127)))


def test_properties():
    comm = cpu_ranks(2, timeout=datetime.timedelta(minutes=1))[1]
    assert (comm.rank, comm.nranks, comm.timeout, comm.is_valid) == (1, 2, 60, True)
    assert (comm.device, comm.device.device_id) == ("cpu", -1)
    assert (comm.error(), comm.get_async_error(), comm.get_last_error()) == (None, 0, "")
    assert repr(comm) == "<allfold.Communicator: rank 1 of 2 on cpu>"


def test_ranks_of_one_process_are_on_host_0():
    comm = cpu_ranks(2)[0]
    assert [comm.host_of(rank) for rank in (0, 1)] == [0, 0]
    with pytest.raises(allfold.InvalidArgumentError, match="rank is 2"):
        comm.host_of(2)


def test_the_default_device(monkeypatch):
    best = "cuda:0" if allfold.gpu_count() else "cpu"
    assert allfold.Communicator.init(1, 0, allfold.get_unique_id()).device == best
    monkeypatch.setenv("ALLFOLD_DEVICE", "cpu")
    assert [comm.device for comm in allfold.Communicator.init_all(2)] == ["cpu"] * 2
    assert [comm.nranks for comm in allfold.Communicator.init_all()] == [1]
    assert allfold.mem_alloc(8).device == allfold.init().device == "cpu"


def test_a_missing_gpu_is_refused():
    error = failure_of(allfold.Communicator.init_all, [allfold.gpu_count()])
    assert isinstance(error, allfold.CudaError | allfold.InvalidArgumentError)


@pytest.mark.parametrize("choice", [("one_shot", "simple"), ("two_shot", "direct")])
def test_options_force_a_path(choice):
    def body(comm):
        values = np.ones(64)
        comm.allreduce(values, values, allfold.SUM)
        return comm.last_choice

    ranks = cpu_ranks(2, algorithm=choice[0], protocol=choice[1], instruction_set="portable")
    assert on_threads(ranks, body) == [choice] * 2


def test_relaxed_mode_and_general_keep_the_order_on_the_cpu():
    def body(comm):
        values = np.full(64, [1e8, 1, -1e8, 1][comm.rank], np.float32)
        comm.allreduce(values, values, allfold.SUM)
        return comm.last_choice[0], values.any()

    ranks = cpu_ranks(4, algorithm="general", relaxed=True)
    assert on_threads(ranks, body) == [("two_shot", False)] * 4


def test_split():
    def body(comm):
        part = comm.split(color=[0, 1, 0, None][comm.rank], key=-comm.rank)
        return members(part, comm.rank) if part.is_valid else None

    assert on_threads(4, body) == [[2, 0], [1], [2, 0], None]


def test_shrink_drops_the_listed_ranks():
    ranks = cpu_ranks(3)
    results = on_threads(ranks[::2], lambda comm: members(comm.shrink([1]), comm.rank))
    assert results == [[0, 2]] * 2


@pytest.mark.parametrize("method", ["register_buffer", "register_window"])
def test_a_registration_holds_its_buffer(comm, method):
    arrays = [np.ones(4), np.ones(4)]
    alive = [weakref.ref(array) for array in arrays]
    first, second = (getattr(comm, method)(arrays.pop(0)) for _ in range(2))
    assert (first.size, first.is_valid) == (32, True)
    first.close()
    assert [reference() is not None for reference in alive] == [False, True]
    comm.destroy()
    assert (second.is_valid, alive[1]()) == (False, None)


def test_ending_twice_is_harmless(comm):
    for end in (comm.finalize, comm.destroy, comm.destroy, comm.abort, comm.finalize):
        end()
    assert not comm.is_valid
    with pytest.raises(allfold.NcclInvalid):
        comm.barrier()


def test_types_have_nccl_numbers_and_numpy_names():
    assert [allfold.SUM, allfold.PROD, allfold.MAX, allfold.MIN, allfold.AVG] == [0, 1, 2, 3, 4]
    assert (allfold.HALF, allfold.BFLOAT16, allfold.FLOAT8E5M2) == (6, 9, 11)
    assert all(allfold.NcclDataType(each.numpy_dtype) is each for each in allfold.DataType)
    assert "complex64" in str(failure_of(allfold.DataType, np.complex64))
