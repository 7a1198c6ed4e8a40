"""Runs the C++ worker, which prints a line of JSON for each measurement."""

import json
import os
import subprocess
import sys
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from allfold._paths import LIBEXEC
from allfold.bench.errors import BenchError, RefusedError

PROGRAM = str(LIBEXEC / "allfold-bench")
LIBRARY = str(LIBEXEC / "liballfold_bench.so")

Record = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    version: str
    results: int
    launcher: str
    ranks: int
    rank: int


def _stop(process: "subprocess.Popen[str]") -> None:
    """Asks first, so that a launcher can end its ranks."""
    process.terminate()
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()


def records(
    command: Sequence[str], environment: Mapping[str, str]
) -> Generator[Record, None, None]:
    """Yields what `command` reports, and raises if it fails."""
    # A launcher may have left its ranks a descriptor to talk to it through.
    with subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        close_fds=False,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                if line.startswith('{"record"'):
                    yield json.loads(line)
                else:
                    sys.stderr.write(line)
            status = process.wait()
        finally:
            _stop(process)
    if status == RefusedError.status:
        raise RefusedError
    if status != 0:
        raise BenchError(f"the run failed, with status {status}")


def dry_run(arguments: Sequence[str]) -> Plan:
    """Has the worker check its arguments and say what it would do."""
    (record,) = records([PROGRAM, "--dry-run", *arguments], {})
    del record["record"]
    return Plan(**record)


def find_hosts(launch: Plan, timeout: int = 60) -> list[int]:
    """Each rank's host in a launcher's job, which all of its ranks must ask; else nothing."""
    if launch.ranks == 1:
        return []
    (record,) = records([PROGRAM, "--find-hosts", "--timeout", str(timeout)], {})
    return list(record["hosts"])
