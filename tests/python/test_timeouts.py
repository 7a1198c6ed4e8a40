"""Timeouts too long to expire. tests/c_api/test_late_ranks.py has the warnings in full."""

import math
import time

import numpy as np
import pytest

import allfold

from .harness import DEADLINE, cpu_ranks, on_threads

HUGE = [1e9, 1000 * 365 * 86400, 1e300, math.inf]


@pytest.mark.parametrize("timeout", HUGE)
def test_only_an_infinite_timeout_warns(timeout, monkeypatch, capfd):
    def body(comm):
        if comm.rank == 1:
            printed = ""
            time.sleep(0.2)
            while timeout == math.inf and "has waited" not in printed:
                printed += capfd.readouterr().err
        values = np.ones(1, np.int32)
        comm.allreduce(values, values, allfold.SUM)
        return values[0]

    monkeypatch.setenv("ALLFOLD_WARN_AFTER", "0.05")
    assert on_threads(cpu_ranks(2, timeout=timeout), body) == [2, 2]
    assert timeout == math.inf or capfd.readouterr().err == ""


@pytest.mark.parametrize("timeout", HUGE)
def test_a_key_waits_for_a_late_node(timeout, monkeypatch):
    monkeypatch.setenv("ALLFOLD_INTERFACE", "lo")
    place = {"nranks": 2, "local_nranks": 1}
    place["communicator_key"] = allfold.Manager.generate_communicator_key()
    values = np.ones((2, 1), np.float32)
    with allfold.Manager(timeout=timeout) as first, allfold.Manager(timeout=timeout) as second:
        futures = []
        for rank, manager in enumerate((first, second)):
            time.sleep(0.2 * rank)
            own = values[rank]
            futures.append(manager.allreduce("key", own, own, allfold.SUM, rank=rank, **place))
        assert [future.result(DEADLINE) for future in futures] == [0, 1]
    assert values.tolist() == [[2], [2]]
