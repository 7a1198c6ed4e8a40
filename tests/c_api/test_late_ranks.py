"""Behind libnccl.so.2 a rank waits for ever, and warns, unless the user sets a timeout."""

import contextlib
import re
import sys
import time
from pathlib import Path

import pytest

import allfold
from allfold._paths import NCCL_LIBRARY
from python.harness import DEADLINE, started

PROGRAM = [sys.executable, Path(__file__).parent / "programs/late.py", NCCL_LIBRARY.resolve()]
#: The program's steps, and how a warning names each.
STEPS = {
    "set-up": "set-up",
    "all_reduce": "call 1, all_reduce(1 × int32, sum)",
    "split": "call 2, split()",
    "recv": "call 1, recv(1 × int32, from rank 2)",
    "shrink": "shrink",
}
#: A letter for each rank's host. The late rank is the last.
LAYOUTS = ["aaa", "aab", "abb"]


@contextlib.contextmanager
def ranks_on(layout, device, variables, monkeypatch):
    monkeypatch.setenv("ALLFOLD_INTERFACE", "lo")
    monkeypatch.delenv("ALLFOLD_TIMEOUT", raising=False)
    shared = {"ALLFOLD_ID": allfold.get_unique_id().hex(), "ALLFOLD_DEVICE": device, **variables}
    shared["ALLFOLD_SIZE"] = str(len(layout))
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                started(PROGRAM, shared | {"ALLFOLD_RANK": str(rank), "ALLFOLD_HOST_ID": host})
            )
            for rank, host in enumerate(layout)
        ]


def let_go(ranks):
    for rank in ranks:
        print(file=rank.stdin, flush=True)


def run_with_last_rank_late(ranks, meanwhile):
    for step in STEPS:
        for rank in ranks:
            assert rank.stdout.readline() == f"{step}\n", rank.stderr.read()
        let_go(ranks[:-1])
        meanwhile(step)
        let_go(ranks[-1:])
    for rank in ranks:
        assert rank.wait(DEADLINE) == 0, rank.stderr.read()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_waiting_rank_names_the_late_one_and_carries_on(layout, device, monkeypatch):
    def read_warnings(step):
        for number, rank in enumerate(ranks[:-1]):
            start = f"allfold: {STEPS[step]}: rank {number} has waited 1 s for "
            # On a busy machine a rank may also have warned of an earlier step's end.
            warning = next(line for line in rank.stderr if line.startswith(start))
            assert "rank 2" in warning.removeprefix(start).split(";")[0]
            assert warning.endswith("keeps waiting, since no timeout is set (ALLFOLD_TIMEOUT)\n")

    with ranks_on(layout, device, {"ALLFOLD_WARN_AFTER": "1"}, monkeypatch) as ranks:
        run_with_last_rank_late(ranks, read_warnings)


@pytest.mark.parametrize("layout", ["aaa", "abb"])
@pytest.mark.parametrize("timeout", ["1e9", "3.2e10", "1e300"])
def test_a_huge_timeout_neither_expires_nor_warns(layout, timeout, device, monkeypatch):
    variables = {"ALLFOLD_TIMEOUT": timeout, "ALLFOLD_WARN_AFTER": "0.01"}
    with ranks_on(layout, device, variables, monkeypatch) as ranks:
        run_with_last_rank_late(ranks, lambda _step: time.sleep(0.15))
        assert not any(re.search("waited|timeout", rank.stderr.read()) for rank in ranks)
