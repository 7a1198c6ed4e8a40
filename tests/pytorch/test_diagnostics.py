"""Names, statistics and bad numbers through PyTorch."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import allfold
import allfold.torch
from diagnostics.jobs import command
from python.harness import eventually
from pytorch.ranks import assert_equal, meet, on_ranks


@on_ranks(4)
def test_one_job_is_one_tree_with_its_straggler(rank, device):
    pair, _ = dist.new_subgroups(2, group_desc="tp")
    dist.new_group([0, 1, 2], group_desc="unused")
    x = torch.zeros(8, device=device)
    for _ in range(25):
        time.sleep(0.02 * (rank == 3))
        dist.all_reduce(x, group=pair)
        dist.all_reduce(x, async_op=True).wait()
        x.sum().item()
    time.sleep(0.2)
    assert allfold.torch.statistics().stragglers == [3]
    assert allfold.torch.statistics(pair, device).calls == 25
    if rank == 3:
        text = command("status", "--pid", os.getpid())
        assert len(re.findall("^job .*: 4 ranks$", text, re.M)) == 1
        assert re.findall(r'^( +)group "(.*)"', text, re.M) == [
            ("  ", "default_pg"),
            ("    ", "tp"),
        ]
        assert re.findall(r"straggler: global rank (\d)", text) == ["3"]
    meet("looked")


class Layers(torch.nn.ModuleList):
    def __init__(self, seconds, reentrant=False):
        super().__init__(torch.nn.Linear(64, 64) for _ in range(10))
        self.reentrant = reentrant
        for layer in self:
            layer.weight.register_hook(lambda _: time.sleep(seconds))

    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=True) if self.reentrant else layer(x)
        return x.sum()


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(4)
def test_ddp_counts_a_delay_once_for_all_its_buckets(rank, device, reentrant):
    model = DistributedDataParallel(Layers(0.006, reentrant).to(device), bucket_cap_mb=0.01)
    for _ in range(15):
        time.sleep(0.005 * (rank == 1))
        model(torch.ones(64, device=device, requires_grad=True)).backward()
        model.module[0].weight.grad.sum().item()
        time.sleep(0.025 * (rank == 2))
        dist.all_reduce(metric := torch.zeros(1, device=device))
        metric.item()
    time.sleep(0.2)
    assert allfold.torch.statistics().stragglers[0] == 2


def wait_in_the_hook(group, bucket):
    future = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
    future.wait()
    bucket.buffer().sum().item()
    return future.then(lambda done: done.value()[0])


@pytest.mark.parametrize("hooked", [False, True])
@on_ranks(4)
def test_a_slow_backward_pass_is_named_and_its_partner_is_not(rank, device, hooked):
    dp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    tp, _ = dist.new_subgroups(2)
    layers = Layers(0.028 if rank == 3 else 0.012).to(device)
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01, process_group=dp)
    if hooked:
        model.register_comm_hook(dp, wait_in_the_hook)
    dist.all_reduce(torch.zeros(1, device=device), group=tp)
    for _ in range(15):
        model(torch.ones(64, device=device)).backward()
        dist.all_reduce(metric := torch.zeros(1, device=device), group=tp)
        metric.item()
    time.sleep(0.2)
    in_dp = allfold.torch.statistics(dp)
    assert allfold.torch.statistics(tp).stragglers == ([1] if rank >= 2 else [])
    assert in_dp.stragglers == ([1] if rank % 2 else [])
    if rank == 3:
        assert in_dp.ranks[1].late_seconds > 15 * 0.16 / 2


@on_ranks(2)
def test_each_backward_pass_is_a_burst_of_its_own(rank):
    model = DistributedDataParallel(Layers(0, reentrant=True), bucket_cap_mb=0.01)
    for _ in range(20):
        time.sleep(0.02 * rank)
        model(torch.ones(64, requires_grad=True)).backward()
    time.sleep(0.2)
    assert allfold.torch.statistics().ranks[1].late_seconds > 20 * 0.02 / 2


@on_ranks(3)
def test_a_late_sender_is_counted(rank):
    x = torch.zeros(1)
    for _ in range(20):
        if rank == 1:
            time.sleep(0.02)
            dist.send(x, 2)
        elif rank == 2:
            dist.recv(x, 1)
    if rank == 2:
        text = command("status", "--pid", os.getpid())
        assert re.search(r'straggler: global rank 1 .* in "default_pg messages"', text)
    meet("looked")


@on_ranks(3)
def test_a_chain_of_receives_is_followed(rank):
    x = torch.zeros(1)
    if rank == 0:
        found = eventually(lambda: re.findall("stuck: .*", command("status", "--pid", os.getpid())))
        assert [line.split(" (")[0] for line in found] == ["stuck: others wait for global rank 0"]
    else:
        dist.recv(x, rank - 1)
    if rank < 2:
        dist.send(x, rank + 1)


@on_ranks(2)
def test_dtensors_are_compared_by_their_local_parts(rank):
    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(allfold.DivergenceError, match="no majority"):
        allfold.torch.check_equal(DTensor.from_local(torch.tensor([rank]), mesh, [Replicate()]))
    sharded = DTensor.from_local(torch.tensor([rank]), mesh, [Shard(0)])
    assert differing(sharded) == ()
    assert differing(sharded, dist.group.WORLD) == (0, 1)
    assert differing(sharded.redistribute(placements=[Replicate()], async_op=True)) == ()
    for wrong, words in ((None, "not NoneType"), (torch.nn.Linear(1, 1), "not Linear; call it")):
        with pytest.raises(TypeError, match=words):
            allfold.torch.check_equal(wrong)


def differing(*arguments):
    try:
        allfold.torch.check_equal(*arguments)
    except allfold.DivergenceError as error:
        return error.ranks
    return ()


@on_ranks(4)
def test_dtensors_are_compared_where_they_are_replicated(rank):
    def spread(value, mesh, *placements):
        return DTensor.from_local(torch.tensor([float(value)]), mesh, placements)

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    assert differing(spread(rank // 2, mesh["dp"], Replicate())) == ()
    for other in (Shard(0), Partial()):
        assert differing(spread(rank // 2, mesh, other, Replicate())) == ()
        assert differing(spread(rank // 2, mesh, other, Replicate()), mesh) == ()
        assert differing(spread(rank == 3, mesh, other, Replicate())) == (2, 3)
    assert differing(spread(rank == 3, mesh, Replicate(), Replicate())) == (1, 3)
    assert differing(torch.ones(1), mesh) == ()
    assert differing(torch.tensor([rank % 2]), mesh) == (0, 1)

    three = DeviceMesh("cpu", [1, 2, 3])
    assert differing(spread(rank == 3, three, Replicate())) == ((2,) if rank else ())
    if rank == 0:
        with pytest.raises(ValueError, match="a mesh that this rank is not in"):
            allfold.torch.check_equal(torch.ones(1), three)


@on_ranks(4)
def test_bad_numbers_are_traced_to_their_rank(rank, device):
    weights = torch.nn.Parameter(torch.arange(5000.0, device=device).view(50, 100).T)
    allfold.torch.check_equal(weights)
    if rank == 2:
        weights.data.view(torch.int32)[20, 7] ^= 1
    with pytest.raises(allfold.DivergenceError, match="rank 2 differs from the majority") as caught:
        allfold.torch.check_equal(weights)
    assert caught.value.ranks == (2,)

    os.environ["ALLFOLD_CHECK_FINITE"] = "1"
    odd = dist.new_group([1, 3], group_desc="odd")
    x = torch.ones(10, device=device)
    if rank % 2 == 1:
        x[4] = torch.nan if rank == 3 else 1
        words = r'rank 1 holds a NaN at element 4 \[group "odd": rank 1 is global rank 3, pid \d+'
        with pytest.raises(dist.DistBackendError, match=words):
            dist.all_reduce(x, group=odd)
            dist.barrier(odd)
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    assert_equal(total, [4])
