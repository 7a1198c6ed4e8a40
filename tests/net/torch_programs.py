"""PyTorch's ranks in test_gpus.py. With the device `cpu` they run without graphs."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard


def gradients(model, inputs):
    model.zero_grad()
    model(inputs).square().mean().backward()
    return [weight.grad for weight in model.parameters()]


def check_gradients(rank, size, device):
    """DDP and FSDP2 give the gradients that one process gets from the whole batch."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 1027), nn.Tanh(), nn.Linear(1027, 999)).to(device)
    batches = torch.randn(3, size, 8, 64).to(device)
    alone = copy.deepcopy(model)
    replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.1)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    # The gradients are about 1e-5, which the default tolerance would not see.
    assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-8)
    for inputs in batches:
        expected = gradients(alone, inputs)
        assert_close(gradients(replicated, inputs[rank]), expected)
        assert_close([each.full_tensor() for each in gradients(model, inputs[rank])], expected)


def check_decode(rank, size, device):
    """Computation between all-reduces, as a graph whose replays mix with eager calls."""
    layers = 4
    inputs = torch.zeros(8, 4096, dtype=torch.int64, device=device)
    output = torch.empty_like(inputs)

    def step():
        values = inputs
        for layer in range(layers):
            values = values * (rank + 1)
            if work := dist.all_reduce(values, async_op=layer % 2 == 1):
                work.wait()
        output.copy_(values)

    step()
    replay = step
    if device == "cuda":
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()
        replay = graph.replay
    for run in (replay, replay, step, replay):
        inputs.add_(torch.arange(4096, device=device))
        run()
        assert output.equal(inputs * (size * (size + 1) // 2) ** layers)


def check_sends(rank, size, device):
    """Each rank has a neighbour on its own host, and one on another."""
    neighbours = (rank - 1) % size, (rank + 1) % size
    for count in (3, 1_500_001):
        sent = torch.arange(count, device=device) + rank
        received = [torch.empty_like(sent) for _ in neighbours]
        batch = [dist.P2POp(dist.isend, sent, peer) for peer in neighbours]
        batch += map(functools.partial(dist.P2POp, dist.irecv), received, neighbours)
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        for values, peer in zip(received, neighbours, strict=True):
            assert values.equal(sent - rank + peer)

    # As in a pipeline, each stage passes its result on.
    values = torch.zeros(300_000, device=device)
    if rank > 0:
        dist.recv(values, rank - 1)
    values += 1
    if rank < size - 1:
        dist.send(values, rank + 1)
    assert values.eq(rank + 1).all()


def job(join, folder, backend, device):
    size, rank, _ = join.args
    if backend == "nccl":
        assert torch.cuda.nccl.unique_id().startswith(b"allfold")
    gpu = torch.device("cuda", 0) if device == "cuda" else None
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)
    for check in (check_gradients, check_decode, check_sends):
        check(rank, size, device)
        print(check.__name__)
    dist.barrier()
    dist.destroy_process_group()
