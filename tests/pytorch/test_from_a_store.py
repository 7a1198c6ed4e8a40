"""`allfold.torch.process_group`."""

import concurrent.futures
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from allfold.torch import process_group
from pytorch.ranks import meet, on_ranks

MINUTE = timedelta(seconds=60)


def store(name):
    return dist.PrefixStore(name, dist.distributed_c10d._get_default_store())


@on_ranks(3)
def test_with_no_default_group(rank, device):
    shared = store("own")
    dist.destroy_process_group()
    group = process_group(shared, rank, 3, timeout=MINUTE)
    assert not dist.is_initialized()
    assert (group.name(), group.rank(), dist.get_world_size(group)) == ("allfold", rank, 3)

    x = torch.tensor([rank + 1.0], device=device)
    dist.broadcast(x, group=group, group_src=2)
    dist.all_reduce(x, group=group, async_op=True).wait()
    assert x.item() == 9
    dist.all_gather_object(ranks := [None] * 3, rank, group=group)
    assert ranks == [0, 1, 2]
    dist.broadcast_object_list(names := [f"from {rank}"], group=group, group_src=1)
    assert names == ["from 1"]
    dist.barrier(group)

    if rank == 0:
        dist.send(x + 1, group=group, group_dst=1)
    elif rank == 1:
        dist.irecv(x, group=group, group_src=0).wait()
        assert x.item() == 10
    group.shutdown()


@on_ranks(3)
def test_beside_the_default_group(rank):
    if rank != 1:
        group = process_group(store("own"), 1 - rank // 2, 2, MINUTE)
        dist.broadcast(x := torch.tensor([rank]), group=group, group_src=0)
        assert x.item() == 2
    # Ranks name their groups by counting them, so this one must not have counted.
    later = dist.new_group([0, 1, 2], use_local_synchronization=True)
    dist.all_reduce(x := torch.ones(1), group=later)
    assert x.item() == 3


@on_ranks(3, exits={1: -signal.SIGKILL})
def test_a_new_group_after_a_death(rank):
    group = process_group(store("first"), rank, 3, MINUTE)
    meet("alive")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 died"):
        group.allreduce([torch.ones(1)]).wait()
    group.abort()
    group = process_group(store("second"), rank // 2, 2, MINUTE)
    group.allreduce([x := torch.tensor([rank + 1])]).wait()
    assert x.item() == 4


@on_ranks(1)
def test_ranks_may_be_threads(rank):
    shared = dist.HashStore()

    def total(member):
        group = process_group(shared, member, 3, MINUTE)
        dist.all_reduce(x := torch.tensor([member + 1]), group=group)
        return x.item()

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert list(threads.map(total, range(3))) == [6, 6, 6]


@on_ranks(1)
def test_groups_that_cannot_form(rank):
    with pytest.raises(ValueError, match="a group of 2 has no rank 2"):
        process_group(dist.HashStore(), 2, 2)
    for alone in range(2):
        with pytest.raises(dist.DistError):
            process_group(dist.HashStore(), alone, 2, timedelta(seconds=0.2))
