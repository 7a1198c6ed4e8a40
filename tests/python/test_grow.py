"""`grow`, under nccl4py's names. tests/net/grow_test.cpp has its failures in full."""

import numpy as np
import pytest

import allfold

from .harness import DEADLINE, cpu_ranks, failure_of, on_threads


def sum_of_ranks(comm):
    if comm.device == "cpu":
        values = np.full(1000, comm.rank)
    else:
        torch = pytest.importorskip("torch")
        values = torch.full((1000,), comm.rank, device=str(comm.device))
    comm.allreduce(values, values, allfold.SUM)
    comm.synchronize()
    return int(values[-1])


def test_new_ranks_join_after_a_shrink(device):
    options = {"device": device, "timeout": DEADLINE}
    first, *rest = allfold.Communicator.init_all(3, **options)
    first.destroy()
    with allfold.group():
        old = [comm.shrink() for comm in rest]
    unique_id = old[1].get_unique_id()
    with allfold.group():
        grown = [old[0].grow(4), old[1].grow(4, unique_id)]
        grown += [allfold.Communicator().grow(4, unique_id, rank, **options) for rank in (2, 3)]
    assert [(comm.rank, comm.device) for comm in grown] == [(n, old[0].device) for n in range(4)]
    assert on_threads(grown, sum_of_ranks) == [6] * 4
    assert on_threads(old, sum_of_ranks) == [1] * 2


def test_the_old_ranks_carry_on_if_nobody_comes(device):
    def grow_in_vain(comm):
        unique_id = comm.get_unique_id() if comm.rank == 0 else None
        assert isinstance(failure_of(comm.grow, 3, unique_id, timeout=0.3), allfold.TimeoutError)
        return sum_of_ranks(comm)

    ranks = allfold.Communicator.init_all(2, device=device, timeout=DEADLINE)
    assert on_threads(ranks, grow_in_vain) == [1, 1]


def test_each_role_takes_its_own_arguments():
    (old,), new = cpu_ranks(1), allfold.Communicator()
    unique_id = allfold.get_unique_id(local=True)
    assert "an old rank keeps its number" in str(failure_of(old.grow, 2, unique_id, rank=1))
    assert "nranks is 1, but" in str(failure_of(old.grow, 1, unique_id))
    assert "unique_id is of type str" in str(failure_of(old.grow, 2, "id"))
    assert "must pass unique_id" in str(failure_of(new.grow, 2, rank=1))
    assert "a new rank passes rank" in str(failure_of(new.grow, 2, unique_id))
    assert "holds no rank" in str(failure_of(new.get_unique_id))
