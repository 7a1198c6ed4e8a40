"""Any store serves, also after an attempt that failed."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pytorch.ranks import assert_equal, meet, on_ranks


class PlainStore(dist.Store):
    """It has only what Gloo needs."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        return self.inner.get(key)

    def wait(self, keys, timeout=None):
        self.inner.wait(keys, *([timeout] if timeout else []))


def leave_default_group():
    """Gives its store."""
    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    dist.destroy_process_group()
    return store


def join(store, rank, seconds=60):
    dist.distributed_c10d._world.group_count = 0
    timeout = timedelta(seconds=seconds)
    dist.init_process_group("allfold", store=store, rank=rank, world_size=3, timeout=timeout)


def check_sum(device="cpu", group=None):
    dist.all_reduce(x := torch.ones(2, device=device), group=group)
    assert_equal(x, [3, 3])


@on_ranks(3)
def test_a_store_written_in_python(rank, device):
    store = PlainStore(leave_default_group())
    for _ in range(2):
        join(store, rank)
        check_sum(device)
        check_sum(device, dist.new_group())
        dist.destroy_process_group()


def place_on_hosts(rank, hosts):
    if hosts > 1:
        os.environ.update(ALLFOLD_HOST_ID=f"host{rank % hosts}", ALLFOLD_INTERFACE="lo")


@pytest.mark.parametrize("first_back", [0, 1])
@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(3)
def test_restart_after_a_kill_in_set_up(rank, hosts, first_back):
    store = leave_default_group()
    place_on_hosts(rank, hosts)
    if rank < 2:
        if (child := os.fork()) == 0:
            join(store, rank)
        time.sleep(0.5)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    store.set(f"killed {rank}", "")
    store.wait([f"killed {other}" for other in range(3)])
    time.sleep(0.3 * (rank != first_back))
    join(store, rank)
    check_sum()


@pytest.mark.parametrize("hosts", [1, 2])
@on_ranks(3)
def test_retry_after_timeouts(rank, hosts):
    store = leave_default_group()
    place_on_hosts(rank, hosts)
    for step, (alone, missing) in enumerate(
        [(1, "rank 0"), (0, "rank 1 and rank 2"), (2, "rank 0")]
    ):
        if rank == alone:
            with pytest.raises(dist.DistBackendError, match=f"{missing} did not"):
                join(store, rank, 0.3)
            store.set(f"failed {step}", "")
        store.wait([f"failed {step}"])
    time.sleep(0.2 * (rank == 0))
    join(store, rank)
    check_sum()


@on_ranks(3)
def test_a_set_up_that_fails_does_so_at_once(rank):
    meet("ready")
    store = leave_default_group()
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="size"):
            dist.init_process_group("allfold", store=store, rank=rank, world_size=2 + rank)
