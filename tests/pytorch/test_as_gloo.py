"""Allfold behind the name "gloo". test_run_gloo.py has the launcher's part."""

import copy
import json
import os
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import init_device_mesh

from _allfold_torch import gloo
from pytorch.ranks import meet, on_ranks

CPU = torch.device("cpu")
MINUTE = timedelta(seconds=60)


def store(name):
    return dist.PrefixStore(name, c10d._get_default_store())


def start_again(backend="gloo"):
    """Replaces Gloo, and then the default group. Real Gloo cannot start after this."""
    os.environ["GLOO_DEVICE_TRANSPORT"] = "allfold"
    gloo.replace()
    group = {"store": store("again"), "rank": dist.get_rank(), "world_size": dist.get_world_size()}
    dist.destroy_process_group()
    dist.init_process_group(backend, timeout=MINUTE, **group)


def assert_served(group):
    """Gloo rounds after each addition, so it cannot find this sum in any order."""
    x = torch.tensor([[256, 1, 1], [1, 256, 1], [1, 1, 256]][group.rank()], dtype=torch.bfloat16)
    group.allreduce([x]).wait()
    assert x.tolist() == [258] * 3


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", "cpu:gloo,cuda:allfold", None])
@on_ranks(3)
def test_every_way_to_name_it(rank, backend):
    if backend is None and torch.cuda.is_available():
        backend = "cpu:gloo,cuda:nccl"
    start_again(backend)
    assert_served(dist.group.WORLD)
    assert dist.group.WORLD._get_backend(CPU).name() == "gloo"


@on_ranks(3)
def test_subgroups(rank):
    start_again()
    assert dist.get_backend() == dist.group.WORLD.name() == "gloo"
    assert_served(dist.new_group(backend="gloo"))
    assert_served(init_device_mesh("cpu", (1, 3)).get_group(1))
    part = dist.group.WORLD.split_group([0, 1, 2], group_name="part")
    assert_served(part)
    assert isinstance(part._get_backend(CPU), dist.ProcessGroupGloo)


@on_ranks(3)
def test_debug_detail(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    start_again()
    assert_served(dist.group.WORLD)
    with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
        dist.all_reduce(torch.ones(rank + 1))


@on_ranks(2)
def test_ddp(rank):
    os.environ.pop("DDP_DISABLE_COMM_MEM", None)
    start_again()
    assert os.environ["DDP_DISABLE_COMM_MEM"] == "0"
    model = torch.nn.Linear(1, 1)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp(torch.tensor([rank + 1.0])).backward()
    assert model.weight.grad.item() == 1.5
    logged = ddp._get_ddp_logging_data()
    assert logged["backend_name"] == "gloo"
    assert logged["gloo_num_threads"] == 2


@on_ranks(3)
def test_the_class_itself(rank):
    start_again()
    from torch._C._distributed_c10d import ProcessGroupGloo

    assert ProcessGroupGloo is dist.ProcessGroupGloo is c10d.ProcessGroupGloo
    options = ProcessGroupGloo._Options()
    options._timeout = MINUTE
    options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._threads = 4
    for backend, timeout in (
        (ProcessGroupGloo(store("a"), rank, 3), timedelta(minutes=30)),
        (ProcessGroupGloo(store("b"), rank, 3, MINUTE), MINUTE),
        (ProcessGroupGloo(store=store("c"), rank=rank, size=3, timeout=MINUTE), MINUTE),
        (ProcessGroupGloo(store("d"), rank, 3, options), MINUTE),
        (ProcessGroupGloo(store("e"), rank, 3, options=options), MINUTE),
    ):
        assert_served(backend)
        assert isinstance(backend, ProcessGroupGloo)
        assert backend.options._timeout == timeout
        assert copy.deepcopy(backend.options)._timeout == timeout
    for other in (dist.new_group(backend="allfold")._get_backend(CPU), dist.group.WORLD, None):
        assert not isinstance(other, ProcessGroupGloo)


@on_ranks(1)
def test_what_cannot_be_served_is_refused(rank):
    start_again()

    class Mine(dist.ProcessGroupGloo):
        pass

    with pytest.raises(dist.DistBackendError, match="Mine, a subclass"):
        Mine(store("a"), 0, 1)
    with pytest.raises(dist.DistBackendError, match="enable_reconfigure"):
        dist.ProcessGroupGloo(store("b"), 0, 1, enable_reconfigure=True)
    new_comm = gloo._without_gloo(lambda backend: backend)
    assert new_comm("nccl") == "nccl"
    with pytest.raises(dist.DistBackendError, match="Gloo of torchcomms"):
        new_comm("gloo")
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
    with pytest.raises(dist.DistBackendError, match="does not encrypt"):
        dist.new_group()


@on_ranks(2)
def test_a_batch_has_a_work_for_each_message(rank):
    start_again()
    got = torch.zeros(1)
    sending, receiving = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, torch.tensor([rank + 1.0]), 1 - rank),
            dist.P2POp(dist.irecv, got, 1 - rank),
        ]
    )
    receiving.wait()
    sending.wait()
    assert got.item() == 2 - rank


@on_ranks(2)
def test_monitored_barrier(rank):
    start_again()
    dist.monitored_barrier()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"[Rr]ank 1"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.2))
    meet("done")


@on_ranks(2)
def test_set_pg_timeout(rank):
    start_again()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        c10d._set_pg_timeout(timedelta(seconds=0.2))
    if rank == 0:
        began = time.monotonic()
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.all_reduce(torch.ones(1))
        assert time.monotonic() - began < 30
    meet("done")


@pytest.mark.parametrize("backend", ["gloo", "allfold", "cpu:allfold"])
@on_ranks(2)
def test_sequence_numbers(rank, backend):
    start_again(backend)
    before = dist.group.WORLD._get_sequence_number_for_group()
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 3


@pytest.mark.parametrize("backend", ["gloo", "cpu:allfold", "allfold"])
@on_ranks(2)
def test_sharded_tensors(rank, backend):
    start_again(backend)
    halves = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    tensor = sharded_tensor.full(halves, (2, 2), rank + 1.0)
    whole = torch.zeros(2, 2) if rank == 0 else None
    tensor.cpu().gather(0, whole)
    assert tensor.device == CPU
    assert whole is None or whole.tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize("backend", ["gloo", "allfold"])
@on_ranks(3)
def test_flight_recorder(rank, backend):
    start_again(backend)
    group = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(torch.ones(7), group=group)
        trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())
        (entry,) = [entry for entry in trace["entries"] if entry["input_sizes"] == [[7]]]
        assert entry["profiling_name"] == f"{backend}:all_reduce"
        assert entry["process_group"][0] == group.group_name
        assert trace["pg_config"][group.group_name]["ranks"] == "[0, 2]"
