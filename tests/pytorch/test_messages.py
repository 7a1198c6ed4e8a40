"""Sends and receives."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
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


@pytest.mark.parametrize("batched", [(True, True), (True, False), (False, False)])
@on_ranks(2)
def test_one_thread_sends_while_another_receives(rank, batched):
    def exchange(kind, tensors, in_batch):
        if in_batch:
            works = dist.batch_isend_irecv([P2POp(kind, x, 1 - rank) for x in tensors])
        else:
            works = [kind(x, 1 - rank) for x in tensors]
        for work in works:
            work.wait()
        return [x[-1].item() for x in tensors]

    def send(step):
        return exchange(dist.isend, [filled(64, 3 * step + i) for i in range(3)], batched[0])

    def receive(_):
        return exchange(dist.irecv, [filled(64, -1) for _ in range(3)], batched[1])

    def reduce(step):
        dist.all_reduce(x := filled(1, step))
        return x.item()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(list, map(job, range(150))) for job in (send, receive, reduce)]
    sent, received, sums = (job.result() for job in jobs)
    assert received == sent
    assert sums == list(range(0, 300, 2))


@pytest.mark.parametrize("source", [2, None])
@on_ranks(3)
def test_messages_that_nobody_waits_for_never_time_out(rank, source):
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    stop = filled(LONG, rank)
    if rank == 0:
        early = [dist.irecv(stop, source, tag=9), dist.isend(filled(LONG, 7), 2)]
    time.sleep(1.3)
    meet("idle")
    dist.group.WORLD.set_timeout(timedelta(days=365_000))
    if rank < 2:
        (dist.recv, dist.send)[rank](filled(1, 0), 1 - rank)
    meet("healthy")
    if rank == 2:
        dist.send(stop, 0, tag=9)
        dist.recv(stop, 0)
    for work in early if rank == 0 else ():
        work.wait()
    assert stop.unique().tolist() == [(2, 1, 7)[rank]]
    dist.barrier()


@on_ranks(2)
def test_the_future_of_a_message_times_out(rank):
    if rank == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(RuntimeError, match=r"rank 1 did not arrive.*receive with tag 4"):
            dist.irecv(filled(1, 0), 1, tag=4).get_future().wait()
    meet("late")


@on_ranks(3)
def test_a_rank_that_leaves_fails_only_the_messages_that_need_it(rank):
    if rank == 2:
        dist.send(filled(2, 2), 0, tag=1)
        return
    if rank == 1:
        dist.recv(x := filled(2, -1), 0)
        dist.send(x, 0)
        return
    from_any = dist.irecv(filled(2, -1), tag=5)
    for call in (lambda: dist.recv(filled(2, -1), 2), lambda: dist.send(filled(2, 0), 2)):
        with pytest.raises(dist.DistBackendError, match="rank 2 exited"):
            call()
    dist.recv(x := filled(2, -1), 2, tag=1)
    assert not from_any.is_completed()
    dist.send(x, 1)
    dist.recv(x.zero_(), 1)
    assert_equal(x, [2, 2])
    with pytest.raises(dist.DistBackendError, match="exited"):
        from_any.wait()


@on_ranks(2)
def test_the_oldest_receive_that_matches_gets_a_message(rank):
    count = 3000
    if rank == 1:
        meet("posted")
        for work in [dist.isend(filled(1, i), 0, tag=i % 7) for i in range(count)]:
            work.wait()
        return
    received = torch.full((count, 1), -1.0)
    order = sorted(range(count), key=lambda i: -(i % 7))
    works = [dist.irecv(received[i], (1, None)[i % 2], tag=i % 7) for i in order[: count // 2]]
    meet("posted")
    works += [dist.irecv(received[i], (1, None)[i % 2], tag=i % 7) for i in order[count // 2 :]]
    for work in works:
        work.wait()
    assert_equal(received.flatten(), range(count))


@on_ranks(2)
def test_an_early_receive_does_not_let_a_sender_fill_the_memory(rank):
    x = filled(1 << 20, rank)
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        for _ in range(60):
            dist.send(x, 1)
            store.add("sent", 1)
        dist.send(x[:1], 1, tag=9)
        return
    stop = dist.irecv(filled(1, 0), 0, tag=9)
    leads = []
    for received in range(50):
        time.sleep(0.01)
        leads.append(store.add("sent", 0) - received)
        dist.recv(x, 0)
    assert max(leads) < 30
    # The rest are passed over, however many they are.
    stop.wait()
    for _ in range(10):
        dist.recv(x.fill_(1), 0)
        assert not x.any()
