"""Mistakes, deaths, timeouts and aborts arrive as PyTorch's errors, with Allfold's text."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from pytorch.ranks import assert_equal, meet, on_ranks


def fails(pattern):
    return pytest.raises(dist.DistBackendError, match=pattern)


def reduce_and_look(tensor, op=ReduceOp.SUM, group=None):
    """With a timeout, a wait also holds the host, so a GPU's error shows at once."""
    dist.all_reduce(tensor, op, group, async_op=True).wait(timedelta(seconds=30))


@on_ranks(2)
def test_refusals_leave_the_group_usable(rank, device):
    x = torch.ones(4, device=device)
    y = torch.ones(4, device=device)
    world = dist.group.WORLD
    for pattern, call in [
        ("bit_and, which is not defined on float32", lambda: dist.all_reduce(x, ReduceOp.BAND)),
        ("has 4 elements, but needs 8", lambda: dist.all_gather_into_tensor(x, y)),
        ("3 tensors in the list, but 2 ranks", lambda: dist.all_gather([x, x, x], y)),
        ("has type int32", lambda: dist.reduce_scatter_tensor(x[:2].int(), y, async_op=True)),
        ("root is 2", lambda: world.broadcast(x, 2)),
        ("peer is 5", lambda: world.send([x], 5, 0)),
        ("one tensor, or one list, not 2", lambda: world.allreduce([x, y])),
        ("expanded", lambda: dist.all_reduce(x[:1].expand(4))),
        ("do not add up to the 4 rows", lambda: dist.all_to_all_single(x, y, [2, 2], [2, 3])),
        ("do not add up to the 4 rows", lambda: dist.all_to_all_single(x, y, [-1, 5], [2, 2])),
        ("3 rows, which do not divide", lambda: dist.all_to_all_single(x[:3], y[:3])),
    ]:
        with fails(pattern):
            call()
    dist.all_reduce(x)
    assert_equal(x, [2] * 4)


@on_ranks(2)
def test_disagreement(rank, device):
    for counts, types, ops, pattern in [
        ((1000, 998), [torch.float32] * 2, [ReduceOp.SUM] * 2, "1000 × float32.*998 × float32"),
        ((8, 8), (torch.float16, torch.bfloat16), [ReduceOp.SUM] * 2, "× float16.*× bfloat16"),
        ((8, 8), (torch.int32, torch.float32), [ReduceOp.SUM] * 2, "× int32.*× float32"),
        ((8, 8), [torch.float32] * 2, (ReduceOp.SUM, ReduceOp.MAX), "sum.*max"),
    ]:
        group = dist.new_group()
        x = torch.ones(counts[rank], dtype=types[rank], device=device)
        with fails(f"call 1: rank 0 passed all_reduce.*{pattern}"):
            reduce_and_look(x, ops[rank], group)
        with fails(pattern):
            dist.all_reduce(x, group=group)
        meet(pattern)
    with fails("root 0.*root 1"):
        dist.broadcast(x, rank, async_op=True).wait(timedelta(seconds=30))
        reduce_and_look(x)
    meet("roots")


@on_ranks(3, exits={2: -signal.SIGKILL})
def test_death(rank, device):
    unused = dist.new_group()
    reduce_and_look(x := torch.ones(1 << 18, device=device))
    meet("alive")
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails("rank 2 died"):
        reduce_and_look(x)
    # A receive from any source fails once no source is left.
    message = torch.full([1], rank)
    assert dist.send(message, 0) is None if rank == 1 else dist.recv(message) == 1
    # On a GPU this is a set-up.
    with fails("rank 2 died"):
        dist.all_reduce(x, group=unused)
    if rank == 0:
        with pytest.raises(RuntimeError, match="rank 2 died"):
            dist.recv(message)


@on_ranks(3)
def test_timeouts(rank, device):
    short = timedelta(seconds=0.2)
    groups = [dist.new_group() for _ in range(4)]
    reduce_and_look(x := torch.ones(4, device=device), group=groups[0])
    dist.barrier()
    if rank != 1:
        for group in groups[:3]:
            group.set_timeout(short)
        with fails("rank 1 did not arrive within 0.2 s"):
            reduce_and_look(x, group=groups[0])
        with fails("rank 1 did not arrive within 0.2 s"):
            dist.recv(torch.ones(1), 1, groups[1])
        with fails("a message with tag 6 within 0.2 s"):
            dist.recv(torch.ones(1), group=groups[2], tag=6)
        with fails("rank 1 did not arrive within 0.2 s"):
            groups[3].monitored_barrier(short)
    meet("late")


@on_ranks(2)
def test_rank_that_never_joins(rank):
    if rank == 0:
        with fails("rank 1"):
            dist.new_group(timeout=timedelta(seconds=0.3))
    meet("given up")


@on_ranks(2)
def test_abort_from_another_thread(rank, device):
    reduce_and_look(x := torch.ones(4, device=device))
    if rank == 0:
        receive = dist.irecv(torch.ones(1), 1)
        threading.Timer(0.2, dist.group.WORLD.abort).start()
        with fails("rank 0 aborted"):
            reduce_and_look(x)
        with fails("rank 0 aborted"):
            receive.wait()
    meet("aborted")
    with fails("rank 0 aborted"):
        # On a GPU, rank 0 has already sent its part of the first.
        for _ in range(2):
            reduce_and_look(x)
    assert torch.ones_like(x).sum().item() == 4


@on_ranks(2)
def test_shutdown(rank, device):
    group = dist.new_group()
    work = dist.all_reduce(x := torch.ones(1 << 18, device=device), group=group, async_op=True)
    unmatched = dist.irecv(torch.ones(1), 1, group) if rank == 0 else None
    dist.destroy_process_group(group)
    work.wait()
    assert_equal(x, torch.full_like(x, 2))
    with fails("destroyed"):
        group.allreduce([x])
    if unmatched:
        with fails("destroyed|aborted"):
            unmatched.wait()
