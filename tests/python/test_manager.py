"""Keyed collectives, as far as Python adds to them. tests/keyed has the rest."""

import gc
import os
import random
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import allfold

from .harness import DEADLINE, eventually, failure_of, job, launch, program


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("ALLFOLD_INTERFACE", "lo")


@pytest.fixture
def manager():
    with allfold.Manager(timeout=DEADLINE) as made:
        yield made


@pytest.fixture
def array(device):
    """Makes a float32 array on the device."""
    if device == "cpu":
        return lambda values: np.array(values, np.float32)
    torch = pytest.importorskip("torch")
    return lambda values: torch.tensor(list(values), dtype=torch.float32, device="cuda")


def results(futures):
    return [future.result(DEADLINE) for future in futures]


def test_every_collective_from_threads_in_any_order(manager, array):
    calls = {
        "allreduce": ((allfold.MAX,), lambda r: [10, 11]),
        "reduce": ((allfold.SUM, 1), lambda r: [10, 12] if r == 1 else [-1, -1]),
        "reduce_scatter": ((allfold.SUM,), lambda r: [10 + 2 * r]),
        "allgather": ((), lambda r: [0, 1, 10, 11]),
        "alltoall": ((), lambda r: [r, 10 + r]),
        "broadcast": ((), lambda r: [10, 11]),
    }

    def submit(task):
        name, rank = task
        arguments, expected = calls[name]
        send = None if task == ("broadcast", 0) else array([10 * rank, 10 * rank + 1])
        recv = array([-1] * len(expected(rank)))
        future = getattr(manager, name)(name, send, recv, *arguments, rank=rank, nranks=2)
        assert isinstance(future, Future)
        return future, rank, recv, expected(rank)

    tasks = random.Random(1).sample([(name, rank) for name in calls for rank in (0, 1)], 12)
    with ThreadPoolExecutor(3) as pool:
        for future, rank, recv, expected in list(pool.map(submit, tasks)):
            assert future.result(DEADLINE) == rank
            assert recv.tolist() == expected


def test_two_nodes_with_a_ready_signal(manager, array):
    place = {"nranks": 2, "local_nranks": 1}
    place["communicator_key"] = allfold.Manager.generate_communicator_key()
    weights, copy = array([1, 2]), array([0, 0])
    with allfold.Manager() as other:
        sent = manager.broadcast("w", weights, None, rank=1, wait_for_ready=True, **place)
        received = other.broadcast("w", None, copy, root=1, rank=0, **place)
        assert not received.done()
        manager.signal_ready("w")
        assert results([sent, received]) == [1, 0]
    assert copy.tolist() == [1, 2]


def test_errors_name_the_key_and_use_pythons_names(manager, array):
    futures = [
        manager.allreduce(
            "input", array(range(n)), array(range(n)), allfold.SUM, rank=n - 3, nranks=2
        )
        for n in (3, 4)
    ]
    for error in (failure_of(future.result, DEADLINE) for future in futures):
        assert isinstance(error, allfold.MismatchError)
        assert error.ranks == (0, 1)
        assert str(error).startswith('key "input": the participants differ in count: rank 0')

    error = manager.allgather("input", array([1]), array([1]), rank=1, nranks=2).exception(DEADLINE)
    assert isinstance(error, allfold.InvalidArgumentError)
    assert str(error) == 'key "input": all_gather of rank 1: recvbuf has 1 elements, but needs 2'


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"key": 7}, "key is 7, which is not a string"),
        ({"sendbuf": np.ones(4)[::2]}, "sendbuf"),
        ({"recvbuf": None}, "recvbuf is of type NoneType"),
        ({"op": "sum"}, "op is 'sum'"),
        ({"nranks": 1.5}, "nranks is 1.5"),
        ({"communicator_key": b"short"}, "128 bytes"),
    ],
)
def test_what_is_no_participant_is_refused_at_once(manager, change, text):
    sound = {
        "key": "k",
        "sendbuf": np.ones(2),
        "recvbuf": np.ones(2),
        "op": allfold.SUM,
        "nranks": 1,
    }
    with pytest.raises(allfold.InvalidArgumentError, match=text):
        manager.allreduce(**sound | change)
    assert manager.allreduce(**sound).result(DEADLINE) == 0


def test_buffers_live_until_the_future_is_done(manager):
    first, second = np.ones(3), np.ones(3)
    watch = weakref.ref(first)
    future = manager.allreduce("k", first, first, allfold.SUM, nranks=2)
    del first
    assert watch() is not None
    assert not future.cancel()
    assert results([future, manager.allreduce("k", second, second, allfold.SUM, nranks=2)]) == [
        0,
        1,
    ]
    assert second.tolist() == [2, 2, 2]
    eventually(lambda: watch() is None)


def test_communicators_are_reused(manager):
    def run(key):
        results([manager.allgather(key, np.ones(1), np.ones(5), nranks=5) for _ in range(5)])
        own = [each for each in allfold._core.live_jobs() if each["ranks"][0]["pid"] == os.getpid()]
        return [each["name"] for each in own if len(each["ranks"]) == 5]

    first = run("a")
    assert first
    assert sorted(run("b")) == sorted(run("a")) == sorted(first)


def test_a_callback_submits_more_and_destroys(manager):
    values, ended = np.ones(1), threading.Event()

    def submit():
        return manager.allreduce("k", values, np.ones(1), allfold.SUM, nranks=2)

    later = []
    submit().add_done_callback(lambda _: (later.append(submit()), manager.destroy(), ended.set()))
    submit()
    assert ended.wait(DEADLINE)
    for future in (later[0], submit()):
        assert str(future.exception(DEADLINE)) == 'key "k": the manager was destroyed'


def test_timeout_abort_and_dropping_fail_what_is_pending():
    def pending(manager):
        return manager.allgather("k", np.ones(1), np.ones(3), rank=1, nranks=3)

    with allfold.Manager(timeout=0.01) as manager:
        error = pending(manager).exception(DEADLINE)
    assert isinstance(error, allfold.TimeoutError)
    assert error.ranks == (0, 2)

    with allfold.Manager() as manager:
        future = pending(manager)
        manager.abort()
        assert isinstance(future.exception(DEADLINE), allfold.AbortedError)

    future = pending(allfold.Manager())
    gc.collect()
    assert isinstance(future.exception(DEADLINE), allfold.AbortedError)


@pytest.mark.parametrize(
    ("device", "hosts"),
    [
        *(("cpu", hosts) for hosts in ("aa", "ab")),
        *(pytest.param("cuda", hosts, marks=pytest.mark.gpu) for hosts in ("aa", "ab")),
    ],
)
def test_nodes_as_processes_and_one_that_dies(device, hosts):
    with job(2, program("keyed_node", device, hosts)) as nodes:
        print(nodes[0].stdout.readline(), end="", file=nodes[1].stdin, flush=True)
        assert [node.stdout.readline() for node in nodes] == ["agreed\n"] * 2
        nodes[1].communicate("\n", DEADLINE)
        output, errors = nodes[0].communicate(timeout=DEADLINE)
    lost = 'PeerLostError (1, 3) key "orphan": the process of ranks 1 and 3 died or exited'
    assert output.splitlines()[:2] == [lost] * 2, errors
    assert nodes[0].returncode == 0, errors
    assert device != "cpu" or "a forked child must make its own" in output


def test_the_example():
    output = launch(2, Path(__file__).parents[2] / "examples" / "dataflow.py", check=True).stdout
    assert output.count("of 2: the first layers' averages are [1.5, 2.5, 3.5]") == 2
