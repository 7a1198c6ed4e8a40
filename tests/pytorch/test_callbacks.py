"""Collectives that futures' callbacks make. All have one shape, so no check tells them apart."""

import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from pytorch.ranks import assert_equal, meet, on_ranks


def start_sum(value, group=None):
    return dist.all_reduce(torch.tensor([float(value)]), group=group, async_op=True).get_future()


def summing(value, pause=lambda: None, group=None):
    """A callback whose result is the sum of `value`."""

    def callback(_):
        pause()
        return start_sum(value, group).wait()[0].item()

    return callback


def random_pause(rank):
    draw = random.Random(rank)
    return lambda: time.sleep(draw.choice([0, 0, 0.0002, 0.003]))


@on_ranks(2)
def test_power_sgd(rank):
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.015)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    for _ in range(15):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    own = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.broadcast(first := own.clone(), 0)
    assert_equal(own, first)


@on_ranks(3)
def test_chains_attached_early_and_late(rank):
    pause, draw = random_pause(rank), random.Random(0)
    for _ in range(10):
        expected, chains = [], []
        for value in range(0, 400, 10):
            pause()
            if not chains or draw.random() < 0.4:
                chains.append(start_sum(value).then(lambda future: future.value()[0].item()))
                expected.append((chains[-1], 3 * value))
            else:
                index = draw.randrange(len(chains))
                chains[index] = chains[index].then(summing(value, pause))
                expected.append((chains[index], 3 * value))
        assert [future.wait() for future, _ in expected] == [value for _, value in expected]


@on_ranks(2)
def test_several_callbacks_of_one_future(rank):
    pause = random_pause(rank)
    for _ in range(30):
        first = start_sum(0)
        branch = first.then(summing(1, pause))
        pause()
        other = first.then(summing(2, pause))
        last = branch.then(summing(3, pause))
        assert [each.wait() for each in (branch, other, last)] == [2, 4, 6]


@on_ranks(2)
def test_a_callback_of_several_futures(rank):
    pause = random_pause(rank)
    for _ in range(30):
        futures = [start_sum(1), start_sum(2)]
        futures[0].then(lambda _: None)
        between = start_sum(3)
        pause()
        joint = torch.futures.collect_all(futures).then(summing(4, pause))
        later = start_sum(5)
        assert [between.wait()[0].item(), joint.wait(), later.wait()[0].item()] == [6, 8, 10]


@on_ranks(2)
def test_callbacks_that_use_another_group(rank):
    pause, other = random_pause(rank), dist.new_group()
    for _ in range(10):
        futures = [start_sum(0) for _ in range(6)]
        chains = [each.then(summing(i, pause, other)) for i, each in enumerate(futures)]
        assert [chain.wait() for chain in chains] == [2 * i for i in range(6)]
    # Once they are known to, the program's own calls on that group keep their order with them.
    for value in range(20):
        chain = start_sum(0).then(summing(value, pause, other))
        assert start_sum(100, other).wait()[0].item() == 200
        assert chain.wait() == 2 * value


@on_ranks(2)
def test_a_callback_on_one_rank_meets_a_plain_call_on_another(rank):
    first = start_sum(1)
    second = first.then(summing(2)) if rank == 0 else start_sum(2).then(lambda _: 4)
    third = start_sum(3)
    assert [second.wait(), third.wait()[0].item()] == [4, 6]


@on_ranks(2)
def test_a_callback_may_wait_for_later_work(rank):
    def attach(callback):
        """While the future is pending, or the callback would block this thread."""
        if rank == 1:
            meet(callback.__name__)
            return start_sum(0)
        future = start_sum(0).then(callback)
        meet(callback.__name__)
        return future

    def waits_for_work(_):
        issued.wait()
        return later.wait()

    def sleeps(_):
        while not finished.wait(0.02):
            pass
        return True

    issued, finished = threading.Event(), threading.Event()
    future = attach(waits_for_work)
    later = dist.barrier(async_op=True)
    issued.set()
    assert future.wait()

    future = attach(sleeps)
    dist.barrier()
    finished.set()
    assert future.wait()


@on_ranks(2)
def test_a_callback_that_was_passed_makes_no_collective(rank):
    passed = threading.Event()
    if rank == 1:
        meet("attached")
        start_sum(0)
    else:
        future = start_sum(0).then(summing(1, passed.wait))
        meet("attached")
    assert start_sum(2).wait()[0].item() == 4
    passed.set()
    if rank == 0:
        with pytest.raises(RuntimeError, match="after later ones of the group had gone ahead"):
            future.wait()
    with pytest.raises(RuntimeError, match=r"callback|rank 0 aborted"):
        start_sum(3).wait()


@on_ranks(2)
def test_a_slow_callback_is_not_passed_while_another_rank_waits_in_its_own(rank):
    if rank == 1:
        meet("attached")
    future = start_sum(0).then(summing(1, lambda: time.sleep(2.0 * (rank == 0))))
    if rank == 0:
        meet("attached")
    assert start_sum(2).wait()[0].item() == 4
    assert future.wait() == 2


@on_ranks(2)
def test_futures_of_several_groups_and_of_outcomes(rank):
    pause, other = random_pause(rank), dist.new_group()
    for _ in range(30):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        joint = torch.futures.collect_all([start_sum(0, other), work.get_future()])
        first = work.get_future().then(lambda _: None)
        pause()
        plain = start_sum(1)
        chains = [each.then(summing(i, pause)) for i, each in enumerate([joint, first], 2)]
        chains.append(work.get_future_result().then(summing(4, pause)))
        assert start_sum(5).wait()[0].item() == 10
        assert [plain.wait()[0].item(), *(chain.wait() for chain in chains)] == [2, 4, 6, 8]


@on_ranks(2)
def test_a_future_that_a_callback_completes(rank):
    """Rank 0 attaches while it is pending, and rank 1 once it is complete."""
    relayed = torch.futures.Future()
    if rank == 1:
        meet("attached")
    first = start_sum(0).then(lambda _: relayed.set_result(None))
    if rank == 1:
        first.wait()
    before = start_sum(1)
    chain = relayed.then(summing(2))
    after = start_sum(3)
    if rank == 0:
        meet("attached")
    assert [before.wait()[0].item(), chain.wait(), after.wait()[0].item()] == [2, 4, 6]


@on_ranks(2)
def test_a_future_that_the_program_completes_is_left_alone(rank):
    future = torch.futures.Future()
    chain = future.then(summing(1)) if rank == 0 else None
    assert start_sum(2).wait()[0].item() == 4
    future.set_result(None)
    assert (chain.wait() if chain else start_sum(1).wait()[0].item()) == 2


@on_ranks(2)
def test_ranks_that_differ_in_order_on_another_group_get_no_result(rank):
    other, attached = dist.new_group(), threading.Event()
    with pytest.raises(RuntimeError, match="callback"):
        if rank == 1:
            meet("attached")
            start_sum(0).then(summing(100, group=other)).wait()
        else:
            start_sum(0).then(summing(100, attached.wait, other))
            meet("attached")
            start_sum(1, other).wait()
    attached.set()
    meet("failed")


@on_ranks(2)
def test_many_callbacks_wait_for_their_turn(rank):
    if rank == 1:
        meet("attached")
    futures = [start_sum(0) for _ in range(60)]
    chains = [future.then(summing(i)) for i, future in enumerate(futures)]
    if rank == 0:
        meet("attached")
    assert torch.futures.wait_all(chains) == list(range(0, 120, 2))


@on_ranks(2)
def test_a_callback_may_wait_for_a_later_future(rank):
    assert start_sum(0).then(summing(1)).wait() == 2
    later, issued = [], threading.Event()

    def waits(_):
        issued.wait()
        return later[0].wait()

    if rank == 1:
        meet("attached")
        start_sum(0)
    else:
        first = start_sum(0).then(waits)
        meet("attached")
    later.append(start_sum(2).then(summing(3)))
    issued.set()
    assert (first if rank == 0 else later[0]).wait() == 6
