"""The cases of test_limits.py that run under a cap on memory. The argument names one."""

import contextlib
import itertools
import math
import resource
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import allfold

HUGE = (2**31, 2**63, 10**30, 10**5000, -(10**5000), 1e308, math.inf, math.nan)


def absurd_numbers() -> None:
    comm = allfold.init()
    manager = allfold.Manager()
    data = np.ones(4, np.float32)
    memory = allfold.mem_alloc(16)
    local_id = allfold.get_unique_id(local=True)
    calls: list[Callable[[object], object]] = [
        allfold.Communicator.init_all,
        lambda n: allfold.Communicator.init_all([n]),
        lambda n: allfold.Communicator.init(n, 0, local_id),
        lambda n: allfold.Communicator.init(1, n, local_id),
        lambda n: comm.broadcast(data, data, n),
        lambda n: comm.send(data, n),
        lambda n: comm.allreduce(data, data, n),
        lambda n: comm.allgather(data, data, counts=[n]),
        lambda n: comm.allgather(data, data, counts=[4], offsets=[n]),
        comm.split,
        comm.host_of,
        lambda n: comm.shrink([n]),
        allfold.mem_alloc,
        lambda n: memory.view("uint8", n),
        lambda n: memory.view("uint8", 1, n),
        lambda n: manager.allgather("a", data, data, nranks=n).result(),
        lambda n: manager.allgather("b", data, data, nranks=1, rank=n).result(),
    ]
    for call, number in itertools.product(calls, HUGE):
        with pytest.raises((allfold.InvalidArgumentError, allfold.ResourceError)) as caught:
            call(number)
        assert len(str(caught.value)) < 500
    for refused in (
        lambda: allfold.Communicator.init_all(itertools.repeat("cpu")),
        lambda: allfold.init(timeout=10**400),
        lambda: allfold.init(timeout=math.nan),
        lambda: comm.create_pre_mul_sum(10**400),
    ):
        with pytest.raises(allfold.InvalidArgumentError):
            refused()
    comm.allreduce(data, data, allfold.SUM)


def too_many_ranks() -> None:
    with pytest.raises(allfold.ResourceError, match="ulimit"):
        allfold.Communicator.init_all(4096)


def too_many_managers() -> None:
    managers = []
    with pytest.raises(allfold.ResourceError, match="thread"):
        while True:
            managers.append(allfold.Manager())


def submit_until_refused(manager: allfold.Manager, futures: list[Future[int]]) -> None:
    data = np.ones(1)
    # Python reports a lock that it cannot allocate as a RuntimeError.
    with contextlib.suppress(MemoryError, RuntimeError):
        for step in itertools.count():
            key = str(step).ljust(4000)
            futures.append(manager.allreduce(key, data, data, allfold.SUM, rank=0, nranks=2))


def too_many_participants() -> None:
    futures: list[Future[int]] = []
    manager = allfold.Manager()
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (64 << 20), 2 << 30))
    submit_until_refused(manager, futures)
    manager.destroy()
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    assert futures
    assert all(isinstance(future.exception(0), allfold.Error) for future in futures)


def refused_participants() -> None:
    class Broken:
        def __dlpack_device__(self) -> None:
            raise LookupError

        __dlpack__ = __dlpack_device__

    class Key(str):
        pass

    with allfold.Manager(device="cpu") as manager:
        key = Key("key")
        kept = weakref.ref(key)
        try:
            manager.allgather(key, Broken(), Broken(), nranks=1)
        except LookupError:
            del key
        assert kept() is None


globals()[sys.argv[1]]()
print("passed")
