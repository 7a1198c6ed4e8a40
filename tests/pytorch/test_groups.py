"""Subgroups, splitting, shrinking, and other back ends beside ours."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from pytorch.ranks import meet, on_ranks


def members(device, group=None):
    """The global ranks in `group`, in its order."""
    ranks = torch.empty(dist.get_world_size(group), device=device)
    dist.all_gather_into_tensor(
        ranks, torch.tensor([dist.get_rank()], device=device).float(), group
    )
    return ranks.int().tolist()


@on_ranks(4, bound=True)
def test_subgroups(rank, device):
    assert type(dist.group.WORLD) is dist.ProcessGroup
    assert dist.group.WORLD.name() == "allfold"
    assert (dist.group.WORLD.bound_device_id is None) == (device == "cpu")
    odd = dist.new_group([1, 3])
    if rank % 2:
        assert members(device, odd) == [1, 3]
        dist.destroy_process_group(odd)
    alone, _ = dist.new_subgroups(1)
    assert members(device, alone) == [rank]

    mesh = init_device_mesh(device, (2, 2))
    assert members(device, mesh.get_group(0)) == [rank % 2, rank % 2 + 2]
    assert members(device, mesh.get_group(1)) == [rank // 2 * 2, rank // 2 * 2 + 1]

    part = dist.group.WORLD.split_group([0, 2, 3], group_name="part")
    assert (part is None) == (rank == 1)
    assert part is None or members(device, part) == [0, 2, 3]


@on_ranks(3, exits={1: -signal.SIGKILL}, bound=True)
def test_shrinking_after_a_death(rank, device):
    assert members(device) == [0, 1, 2]
    meet("alive")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 died"):
        dist.barrier()
    survivors = dist.shrink_group([1])
    dist.all_reduce(x := torch.tensor([rank + 1], device=device), group=survivors)
    assert x.item() == 4


@on_ranks(2)
def test_only_one_side_shrinks_after_a_failure(rank):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    dist.barrier()
    backend.abort()
    if rank == 0:
        assert backend.shrink([1]).size() == 1
    meet("shrunk")
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="carried on without this rank"):
            backend.shrink([0])


@on_ranks(2, backend="cpu:gloo,cuda:allfold")
def test_beside_gloo(rank, device):
    assert members(device) == [0, 1]
    name = dist.group.WORLD._get_backend(torch.device(device)).name()
    assert name == {"cpu": "gloo", "cuda": "allfold"}[device]
    assert members(device, dist.new_group(backend="allfold")) == [0, 1]


@on_ranks(2)
def test_groups_leave_nothing_behind(rank):
    def use_a_group():
        group = dist.new_group()
        dist.all_reduce(torch.ones(3), group=group, async_op=True).wait()
        dist.destroy_process_group(group)
        return len(os.listdir("/proc/self/fd"))

    first = use_a_group()
    assert [use_a_group() for _ in range(20)][-1] <= first


@pytest.mark.parametrize("hosts", ["aa", "ab"])
@on_ranks(2)
def test_more_groups_keep_no_more_descriptors_or_threads(rank, hosts):
    os.environ.update(ALLFOLD_HOST_ID=hosts[rank], ALLFOLD_INTERFACE="lo")

    def use_a_new_group():
        group = dist.new_group()
        total, received = torch.ones(3), torch.zeros(3)
        dist.all_reduce(total, group=group, async_op=True).wait()
        send = dist.isend(total + rank, 1 - rank, group=group)
        dist.recv(received, 1 - rank, group=group)
        send.wait()
        assert received.tolist() == [3 - rank] * 3

    def counts():
        return [len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task")]

    use_a_new_group()
    descriptors, threads = counts()
    for _ in range(15):
        use_a_new_group()
    deadline = time.monotonic() + 30
    while (now := counts())[0] > descriptors or now[1] > threads:
        assert time.monotonic() < deadline, (now, descriptors, threads)
        time.sleep(0.05)
    dist.barrier()


@on_ranks(2)
def test_a_store_serves_again(rank, device):
    store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
    for _ in range(3):
        dist.destroy_process_group()
        dist.init_process_group("allfold", store=store, rank=rank, world_size=2)
        assert members(device) == [0, 1]
