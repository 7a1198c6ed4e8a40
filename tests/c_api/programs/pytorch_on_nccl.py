"""PyTorch's own `nccl` back end, for torchrun: DDP, FSDP2, the other calls, and a mistake."""

import copy
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def train(model, inputs, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(5):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return list(model.parameters())


def check_training():
    """Each way gives the weights that one process gets from the whole batch."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 1027), torch.nn.Tanh(), torch.nn.Linear(1027, 9)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    inputs, targets = torch.randn(SIZE, 8, 64).to(DEVICE), torch.randn(SIZE, 8, 9).to(DEVICE)
    expected = train(copy.deepcopy(model), inputs, targets)

    replicated = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.01)
    torch.testing.assert_close(train(replicated, inputs[RANK], targets[RANK]), expected)

    for module in (model[0], model[2], model):
        fully_shard(module)
    shards = train(model, inputs[RANK], targets[RANK])
    torch.testing.assert_close([shard.full_tensor() for shard in shards], expected)


def full(count, value):
    return torch.full((count,), float(value), device=DEVICE)


def check_calls():
    # Rank 0 gets nothing.
    received = full(RANK * SIZE, -1)
    counts = list(range(SIZE))
    dist.all_to_all_single(received, full(sum(counts), RANK), [RANK] * SIZE, counts)
    assert received.tolist() == [peer for peer in range(SIZE) for _ in range(RANK)]

    pieces = [full(peer + 1, -1) for peer in range(SIZE)]
    dist.all_gather(pieces, full(RANK + 1, RANK))
    assert [piece.tolist() for piece in pieces] == [[peer] * (peer + 1) for peer in range(SIZE)]

    received = full(3, -1)
    ring = [
        dist.P2POp(dist.isend, full(3, RANK), (RANK + 1) % SIZE),
        dist.P2POp(dist.irecv, received, (RANK - 1) % SIZE),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.tolist() == [(RANK - 1) % SIZE] * 3

    values = full(3, 2)
    dist.all_reduce(values, dist._make_nccl_premul_sum(full(1, RANK)))
    assert values.tolist() == [SIZE * (SIZE - 1)] * 3

    halves = [list(range(parity, SIZE, 2)) for parity in (0, 1)]
    values = full(1, RANK)
    dist.all_reduce(values, group=dist.split_group(split_ranks=halves))
    assert values.item() == sum(halves[RANK % 2])


def check_estimate():
    """Inductor asks this, and uses a model of its own if the time is negative."""
    values = full(1000, 1)
    with dist._time_estimator(device=DEVICE) as estimator:
        dist.all_reduce(values)
    assert estimator.estimated_time == -1
    assert values.tolist() == [1] * 1000


def check_mistake():
    group = dist.new_group()
    values = full(1000 if RANK else 998, 1)
    try:
        # The failed call holds its stream until a later one has raised its error.
        for _ in range(3000):
            dist.all_reduce(values, group=group)
            time.sleep(0.01)
    except dist.DistBackendError as error:
        assert "rank 0 passed all_reduce(998 × float32, sum)" in str(error), error
    else:
        raise AssertionError("the ranks disagreed, and nothing was raised")
    dist.distributed_c10d._abort_process_group(group)


def main():
    # Or the watchdog ends the process when it sees the mistake.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    # Every block of memory that PyTorch allocates is then registered.
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
    assert torch.cuda.nccl.unique_id().startswith(b"allfold")
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", device_id=DEVICE)
    for check in (check_training, check_calls, check_estimate, check_mistake):
        check()
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()


main()
