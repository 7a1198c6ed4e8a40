"""The back end's allocator, and when asynchronous work lets go of memory."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pytorch.ranks import assert_equal, on_ranks


def allocate(count, device, dtype=torch.float32):
    device = torch.device(device)
    backend = dist.group.WORLD._get_backend(device)
    assert backend.supports_tensor_alloc(device)
    return backend.allocate_tensor(count, dtype=dtype, device=device)


def is_shared(tensor):
    """Whether it is in memory that peers use in place."""
    address = tensor.data_ptr()
    if tensor.is_cuda:
        return any(
            0 <= address - segment["address"] < segment["total_size"]
            and segment["segment_pool_id"] != (0, 0)
            for segment in torch.cuda.memory_snapshot()
        )
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "allfold-memory" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


@on_ranks(2)
def test_allocated_tensors(rank, device):
    for count, dtype in [(1, torch.bfloat16), (1 << 20, torch.float32)]:
        x = allocate(count, device, dtype).fill_(rank + 1)
        assert (x.shape, x.dtype, x.device.type, is_shared(x)) == ((count,), dtype, device, True)
        dist.all_reduce(x)
        assert x.unique().tolist() == [3]
    address = x.data_ptr()
    del x
    x = allocate(1 << 20, device).fill_(1)
    assert x.data_ptr() == address
    assert x.resize_(2 << 20)[: 1 << 20].unique().tolist() == [1]
    assert allocate(0, device).numel() == 0


@on_ranks(1)
def test_sizes_that_never_repeat_do_not_pile_up(rank):
    for step in range(100):
        allocate((1 << 18) + step, "cpu")
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "allfold-memory" in line]
    assert sum(int(end, 16) - int(start, 16) for start, end in ranges) < 8 << 20


@on_ranks(1)
def test_a_forked_child_cannot_change_its_parents_buffers(rank):
    x = allocate(1000, "cpu").fill_(5)
    if (child := os.fork()) == 0:
        os._exit(int(x.add_(1)[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
    assert x.unique().tolist() == [5]


@on_ranks(2)
def test_ddp_takes_its_buckets_from_the_allocator(rank, device):
    layer = torch.nn.Linear(8, 1, bias=False, device=device)
    model = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=True)
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, 8), 2.0 * rank, device=device)).sum().backward()
        assert is_shared(layer.weight.grad)
        assert_equal(layer.weight.grad, [[1] * 8])


@on_ranks(2, bound=True)
def test_fsdp_can_take_its_buffers_from_the_allocator(rank, device):
    layer = torch.nn.Linear(8, 2, bias=False, device=device)
    fully_shard(layer, mesh=init_device_mesh(device, (2,)))
    layer.set_allocate_memory_from_process_group_for_comm(True)
    for _ in range(3):
        layer.zero_grad()
        layer(torch.full((1, 8), 2.0 * rank, device=device)).sum().backward()
        assert is_shared(layer.weight.grad.to_local())
        assert_equal(layer.weight.grad.to_local(), [[1] * 8])


@pytest.mark.gpu
@on_ranks(2)
def test_memory_of_awaited_work_is_reused_while_the_gpu_is_behind(rank):
    count = 8 << 20
    dist.all_reduce(torch.ones(count, device="cuda"))
    torch.cuda.synchronize()
    before = torch.cuda.memory_reserved()
    torch.cuda._sleep(500_000_000)
    for step in range(16):
        x = torch.full((count,), float(step + rank), device="cuda")
        dist.all_reduce(x, async_op=True).wait()
        last = x[-1].clone()
        del x
    assert torch.cuda.memory_reserved() - before < 3 * 4 * count
    assert last.item() == 31


@pytest.mark.gpu
@on_ranks(2)
def test_unused_gpu_buffers_can_be_had_back(rank):
    count = 64 << 20
    kept = allocate(count, "cuda").fill_(1)
    dist.all_reduce(allocate(count, "cuda"))
    before = torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(1.2 * before / torch.cuda.mem_get_info()[1])
    assert is_shared(torch.empty(count, device="cuda"))
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before - 4 * count
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2 * count, device="cuda")
    dist.all_reduce(kept)
    assert kept[-1].item() == 2
    del kept
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 4 * count
