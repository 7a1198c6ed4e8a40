"""Ranks as threads and as processes."""

import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import allfold

PROGRAMS = Path(__file__).parent / "programs"
ALLFOLD = [sys.executable, "-m", "allfold"]
#: Against hangs only.
DEADLINE = 60


def cpu_ranks(size, **options):
    return allfold.Communicator.init_all(size, device="cpu", **{"timeout": DEADLINE, **options})


def on_threads(ranks, body):
    """What `body` returns for each of `ranks`: communicators, or how many to make on the CPU."""
    ranks = cpu_ranks(ranks) if isinstance(ranks, int) else ranks
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(body, ranks))


def failure_of(call, *arguments, **keywords):
    with pytest.raises(allfold.Error) as caught:
        call(*arguments, **keywords)
    return caught.value


def program(name, *arguments):
    return [sys.executable, str(PROGRAMS / f"{name}.py"), *map(str, arguments)]


def finish(command, variables=None, **keywords):
    keywords = {"capture_output": True, "text": True, "timeout": DEADLINE, **keywords}
    return subprocess.run(command, env=os.environ | (variables or {}), **keywords)


def launch(size, *command, **keywords):
    return finish([*ALLFOLD, "run", "-n", str(size), *command], **keywords)


@contextlib.contextmanager
def started(command, variables=None, **keywords):
    """A process with piped streams, which is killed when the block ends."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | (variables or {})
    with subprocess.Popen(command, env=environment, text=True, **pipes, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def job(size, command):
    """Ranks with no launcher above them, so that a test can signal each and see how it ends."""
    shared = {"ALLFOLD_SIZE": str(size), "ALLFOLD_ID": allfold.get_unique_id().hex()}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                started(command, shared | {"ALLFOLD_RANK": rank, "ALLFOLD_LOCAL_RANK": rank})
            )
            for rank in map(str, range(size))
        ]


def eventually(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def state_of(pid):
    """The kernel's letter for it, with Z also for a process that is gone."""
    try:
        return re.search(r"State:\s+(\w)", Path(f"/proc/{pid}/status").read_text())[1]
    except OSError:
        return "Z"


def is_waiting(pid):
    """Whether a rank of that process is blocked in a call."""
    ranks = [rank for each in allfold._core.live_jobs() for rank in each["ranks"]]
    return any(rank["pid"] == pid and rank["state"] == "waiting" for rank in ranks)
