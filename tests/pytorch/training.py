"""Trains with each kind of parallelism, and compares the weights with one process's.

Usage: torchrun ... training.py DEVICE. It prints a line for each kind that passed.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

DEVICE = sys.argv[1]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WIDTH = 16


def make_model():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH)) for _ in range(SIZE)
    ]
    return nn.Sequential(*blocks).to(DEVICE)


def train(model, step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for seed in range(3):
        generator = torch.Generator().manual_seed(seed)
        optimizer.zero_grad()
        step(*torch.randn(2, 4 * SIZE, WIDTH, generator=generator).to(DEVICE))
        optimizer.step()
    return model


def on_whole_batch(model):
    return train(model, lambda x, y: nn.functional.mse_loss(model(x), y).backward())


def on_own_share(model):
    def step(x, y):
        nn.functional.mse_loss(model(x[RANK::SIZE]), y[RANK::SIZE]).backward()

    return train(model, step)


def assert_same(model, reference, tolerance=1e-5):
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = actual.full_tensor() if isinstance(actual, DTensor) else actual
        torch.testing.assert_close(whole, expected, rtol=0, atol=tolerance)


def ddp(reference):
    large, small = (DistributedDataParallel(make_model(), bucket_cap_mb=mb) for mb in (25, 0.001))
    assert_same(on_own_share(large), reference)
    assert_same(on_own_share(small), large, tolerance=0)
    compressed = DistributedDataParallel(make_model())
    compressed.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_same(on_own_share(compressed), reference, tolerance=1e-3)


def fsdp(reference):
    for mesh in (
        init_device_mesh(DEVICE, (SIZE,)),
        init_device_mesh(DEVICE, (2, SIZE // 2), mesh_dim_names=("replicas", "shards")),
    ):
        model = make_model()
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        assert_same(on_own_share(model), reference)


def tensor_parallel(reference):
    model, mesh = make_model(), init_device_mesh(DEVICE, (SIZE,))
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_same(on_whole_batch(model), reference)


def pipeline(reference):
    block = make_model()[RANK]
    stage = PipelineStage(block, RANK, SIZE, torch.device(DEVICE))
    schedule = Schedule1F1B(stage, SIZE, loss_fn=nn.functional.mse_loss)
    train(block, lambda x, y: schedule.step(x) if RANK == 0 else schedule.step(target=y))
    assert_same(block, reference[RANK])


def compiled(reference):
    model = torch.compile(DistributedDataParallel(make_model()), backend="aot_eager")
    assert_same(on_own_share(model), reference)

    # Probing the instruction sets and precompiling headers would take up to a minute.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}

    @torch.compile(fullgraph=True, options=quick)
    def collectives(x):
        share = functional.reduce_scatter_tensor(x * 2, "sum", 0, dist.group.WORLD)
        return functional.all_gather_tensor(share + 1, 0, dist.group.WORLD)

    x = torch.arange(2.0 * SIZE, device=DEVICE)
    assert torch.equal(collectives(x), 2 * SIZE * x + 1)


def main():
    if DEVICE == "cuda":
        gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(gpu)
        dist.init_process_group("allfold", device_id=gpu)
    else:
        dist.init_process_group("allfold")
    reference = on_whole_batch(make_model())
    for kind in (ddp, fsdp, tensor_parallel, pipeline, compiled):
        kind(reference)
        dist.barrier()
        if RANK == 0:
            print("passed:", kind.__name__, flush=True)
    # It ends with work in flight and no destroy_process_group, as careless scripts do.
    dist.all_reduce(torch.ones(1 << 20, device=DEVICE), async_op=True)


main()
