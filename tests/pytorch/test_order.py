"""A group's collectives take effect in the order of their calls, copies included."""

import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from pytorch.ranks import assert_equal, meet, on_ranks


def be_late(rank, device):
    """Rank 1 is, so that rank 0 has made its next calls before the first can finish."""
    dist.all_reduce(torch.zeros(1, device=device))
    dist.barrier()
    time.sleep(0.1 * (rank == 1))


@on_ranks(2)
def test_each_call_sees_the_result_of_the_one_before(rank, device):
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.full((2, 3, 4, 4), rank + 1.0, device=device).contiguous(memory_format=layout)
        be_late(rank, device)
        for work in [dist.all_reduce(x, async_op=True) for _ in range(2)]:
            work.wait()
        assert x.unique().tolist() == [6]

    x = torch.full((3, 4), rank + 1.0, device=device).t()
    pieces = [torch.zeros(4, 3, device=device) for _ in range(2)]
    result = torch.zeros(4, 3, device=device)
    be_late(rank, device)
    dist.all_reduce(x, async_op=True)
    dist.all_gather(pieces, x)
    dist.reduce_scatter(result, pieces, async_op=True)
    dist.all_reduce(result)
    assert result.unique().tolist() == [12]


@on_ranks(3)
def test_random_programs_on_shared_memory(rank, device):
    """Every call reads and writes views of one matrix, and all ranks' matrices are simulated."""
    draw = random.Random(5)
    views = [lambda m: m[0], lambda m: m[:, 1], lambda m: m[2], lambda m: m.diagonal()]
    model = torch.arange(3 * 36, dtype=torch.int64).view(3, 6, 6)
    own = model[rank].clone().to(device)
    be_late(rank, device)
    for _ in range(150):
        source, target = draw.sample(views, 2)
        kind, root, is_async = draw.randrange(4), draw.randrange(3), draw.random() < 0.8
        inputs = torch.stack([source(matrix) for matrix in model])
        if kind == 0:
            dist.all_reduce(source(own), async_op=is_async)
            target, results = source, [inputs.sum(0)] * 3
        elif kind == 1:
            dist.broadcast(source(own), root, async_op=is_async)
            target, results = source, [inputs[root]] * 3
        elif kind == 2:
            dist.all_gather(list(target(own).split(2)), source(own)[:2], async_op=is_async)
            results = [inputs[:, :2].flatten()] * 3
        else:
            dist.all_to_all_single(target(own), source(own), async_op=is_async)
            results = [inputs[:, 2 * to : 2 * to + 2].flatten() for to in range(3)]
        for matrix, result in zip(model, results, strict=True):
            target(matrix).copy_(result)
    dist.barrier()
    assert_equal(own, model[rank])


@on_ranks(2)
def test_a_barrier_completes_all_before_it(rank, device):
    for step in range(1, 21):
        pieces = [torch.zeros(1 << 16, device=device) for _ in range(2)]
        work = dist.all_gather(pieces, torch.full_like(pieces[0], step), async_op=True)
        if step % 2:
            work.get_future()
        dist.barrier()
        assert work.is_completed()
        assert [piece[-1].item() for piece in pieces] == [step, step]


@on_ranks(2)
def test_a_sparse_sum_takes_its_turn(rank):
    x = torch.eye(2).to_sparse()
    if rank == 1:
        meet("issued")
    works = [dist.all_reduce(x, async_op=True) for _ in range(2)]
    if rank == 0:
        meet("issued")
    works[1].wait()
    assert_equal(x.to_dense(), 4 * torch.eye(2))


@on_ranks(2)
def test_a_timeout_runs_only_while_somebody_waits(rank):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=1))
    x = torch.ones(2)
    if rank == 0:
        work = dist.all_reduce(x, group=group, async_op=True)
        time.sleep(1.5)
        meet("idle")
        work.wait()
    else:
        meet("idle")
        time.sleep(0.1)
        dist.all_reduce(x, group=group)
    assert_equal(x, [2, 2])

    ways = [
        lambda work: work.wait(),
        lambda work: work.get_future().wait(),
        lambda work: [*iter(work.is_completed, True), work.wait()],
    ]
    for wait in ways:
        group = dist.new_group()
        if rank == 0:
            group.set_timeout(timedelta(seconds=0.1))
            with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
                wait(dist.all_reduce(x, group=group, async_op=True))
        dist.barrier()


@on_ranks(2)
def test_threads_that_take_turns_keep_the_order(rank):
    x = torch.ones(2, 2).t()
    be_late(rank, "cpu")
    for _ in range(5):
        thread = threading.Thread(target=dist.all_reduce, args=[x], kwargs={"async_op": True})
        thread.start()
        thread.join()
    dist.barrier()
    assert x.unique().tolist() == [32]
