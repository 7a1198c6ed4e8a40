"""Sends and receives."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp

from pytorch.ranks import assert_equal, meet, on_ranks

LONG = 300_000


def filled(count, value, device="cpu"):
    return torch.full((count,), float(value), device=device)


@on_ranks(3)
def test_pairs_and_batches(rank, device):
    # Rank 2 takes no part, although this is the group's first call. One side batches.
    if rank == 0:
        dist.send(filled(LONG, 5, device), 1)
        dist.isend(torch.arange(8.0, device=device)[::2], 1).wait()
    elif rank == 1:
        dist.recv(x := filled(LONG, -1, device), 0)
        assert_equal(x, filled(LONG, 5))
        for work in dist.batch_isend_irecv([P2POp(dist.irecv, x[:8:2], 0)]):
            work.wait()
        assert_equal(x[:8], [0, 5, 2, 5, 4, 5, 6, 5])

    for count in (0, 3, LONG):
        received = [filled(count, -1, device) for _ in range(3)]
        batch = [P2POp(dist.isend, filled(count, 10 * rank + to, device), to) for to in range(3)]
        batch += [P2POp(dist.irecv, received[source], source) for source in range(3)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        for source in range(3):
            assert_equal(received[source], filled(count, 10 * source + rank))


@on_ranks(1)
def test_a_refusal_ends_its_batch(rank):
    with pytest.raises(dist.DistBackendError, match="expanded"):
        dist.batch_isend_irecv([P2POp(dist.irecv, filled(1, 0).expand(2), 0)])
    sent = dist.isend(filled(2, 5), 0)
    dist.irecv(x := filled(2, -1), 0).wait()
    sent.wait()
    assert_equal(x, [5, 5])


@on_ranks(2)
def test_tags(rank):
    messages = [(7, LONG), (3, 2), (7, 5), (0, 0), (4, LONG)]
    if rank == 0:
        for work in [dist.isend(filled(n, i), 1, tag=tag) for i, (tag, n) in enumerate(messages)]:
            work.wait()
        # A receive makes progress while its rank is blocked in a collective.
        dist.send(filled(LONG, 9), 1, tag=1)
        dist.barrier()
        return
    for index in (4, 1, 0, 3, 2):
        tag, count = messages[index]
        dist.recv(x := filled(count, -1), 0, tag=tag)
        assert_equal(x, filled(count, index))
    work = dist.irecv(x := filled(LONG, -1), 0, tag=1)
    dist.barrier()
    work.wait()
    assert_equal(x, filled(LONG, 9))


@on_ranks(4)
def test_any_source(rank):
    if rank != 0:
        for step in range(20):
            dist.send(filled(LONG if step == 3 else 2, step), 0, tag=int(step == 3))
        # Ranks that have left do not disturb the rest.
        return
    steps = {source: [] for source in (1, 2, 3)}
    for _ in range(3 * 19):
        steps[dist.recv(x := filled(2, -1))].append(int(x[0]))
    assert all(seen == [step for step in range(20) if step != 3] for seen in steps.values())
    works = [dist.irecv(filled(LONG, -1), tag=1) for _ in range(3)]
    for work in works:
        assert_equal(work.get_future().wait()[0], filled(LONG, 3))
    assert {work._source_rank() for work in works} == {1, 2, 3}


@on_ranks(2)
def test_sizes_that_differ(rank, device):
    for sent, expected in [(3, 0), (3, 2), (3, 4), (3, 5), (2**20, 2**20 + 1)]:
        group = dist.new_group()
        x = filled(expected + 1, -1, device)
        if rank == 0:
            dist.isend(filled(sent, 1, device), 1, group)
        else:
            with pytest.raises(dist.DistBackendError, match=f"{sent} × .*{expected} × float32"):
                dist.irecv(x[:expected], 0, group).wait(timedelta(seconds=30))
            assert x[-1] == -1
            with pytest.raises(dist.DistBackendError, match=f"{sent} × "):
                dist.recv(x[:1], 0, group)
        meet(f"{sent} {expected}")
        dist.destroy_process_group(group)


@on_ranks(2)
def test_size_that_differs_from_a_message_set_aside(rank):
    if rank == 0:
        for tag in (1, 2):
            dist.send(filled(3, tag), 1, tag=tag)
    else:
        dist.recv(filled(3, 0), 0, tag=2)
        with pytest.raises(dist.DistBackendError, match=r"sent 3 × float32 with tag 1.* 4 × float"):
            dist.recv(filled(4, 0), 0, tag=1)
