"""Each kind of failure arrives as its own class, with the ranks at fault."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allfold

from .harness import (
    DEADLINE,
    cpu_ranks,
    eventually,
    failure_of,
    is_waiting,
    launch,
    on_threads,
    program,
)

ERRORS = [getattr(allfold, name) for name in allfold.__all__ if name.endswith("Error")]


@pytest.mark.parametrize("error_type", ERRORS)
def test_errors_pickle(error_type):
    copy = pickle.loads(pickle.dumps(error_type("rank 2 did it", [2], 17)))
    assert isinstance(copy, allfold.Error)
    assert (type(copy), str(copy), copy.ranks, copy.call) == (error_type, "rank 2 did it", (2,), 17)


def test_mismatch_shows_both_sides_and_sticks():
    def body(comm):
        comm.barrier()
        values = np.ones(1000 - 2 * comm.rank, np.float32)
        return failure_of(comm.allreduce, values, values, allfold.SUM)

    ranks = cpu_ranks(2)
    for comm, error in zip(ranks, on_threads(ranks, body), strict=True):
        assert (type(error), error.ranks, error.call) == (allfold.MismatchError, (0, 1), 2)
        assert "1000 × float32" in str(error)
        assert "998 × float32" in str(error)
        assert str(failure_of(comm.barrier)) == comm.get_last_error() == str(error)
        assert comm.get_async_error() == allfold.Result.InvalidUsage


def test_timeout_names_the_late_ranks():
    ranks = cpu_ranks(3, timeout=0.3)
    with pytest.raises(TimeoutError, match="rank 2") as caught:
        ranks[1].barrier()
    assert (type(caught.value), caught.value.ranks) == (allfold.TimeoutError, (0, 2))


def test_set_up_times_out():
    unique_id = allfold.get_unique_id()
    error = failure_of(allfold.Communicator.init, 2, 0, unique_id, device="cpu", timeout=0.1)
    assert (type(error), error.ranks) == (allfold.TimeoutError, (1,))


@pytest.mark.parametrize("end", [allfold.Communicator.abort, allfold.Communicator.destroy])
def test_another_thread_may_end_a_call_but_not_make_one(end):
    first, second = cpu_ranks(2)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(first.barrier)
        eventually(lambda: is_waiting(os.getpid()))
        assert isinstance(failure_of(first.barrier), allfold.UsageError)
        end(first)
        assert isinstance(blocked.exception(DEADLINE), allfold.AbortedError)
    error = failure_of(second.barrier)
    assert (type(error), error.ranks) == (allfold.AbortedError, (0,))


def test_a_rank_that_left_is_named():
    first, second = cpu_ranks(2)
    second.destroy()
    error = failure_of(first.barrier)
    assert (type(error), error.ranks) == (allfold.PeerLostError, (1,))


def test_too_much_memory():
    error = failure_of(allfold.mem_alloc, 1 << 60, "cpu")
    assert isinstance(error, allfold.ResourceError)


def test_survivors_name_a_killed_rank_and_shrink():
    ended = launch(4, "--keep-going", *program("faults", "lose_rank_2"))
    assert ended.returncode == 0, ended.stderr
    assert sorted(ended.stdout.splitlines()) == [
        f"[{rank}] lost (2,), left [0, 1, 3]" for rank in (0, 1, 3)
    ]
    assert "rank 2" in ended.stderr
    assert "SIGKILL" in ended.stderr
