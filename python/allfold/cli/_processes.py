"""Keeping track of every process that descends from this one."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Set
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes this process's child, even if it is a daemon."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """For a child between fork and exec."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def children() -> set[int]:
    found: set[int] = set()
    if os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        # This /proc is another namespace's, whose numbers mean other processes here.
        return found
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            # The command's name comes before these fields, and may hold any character.
            fields = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[1]) == os.getpid():
                found.add(int(entry))
    return found


def kill_descendants(spare: Set[int] = frozenset()) -> None:
    """Needs `adopt_orphans`: each generation that dies hands over the next."""
    spared = set(spare)
    while generation := children() - spared:
        for pid in generation:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                spared.add(pid)
        for pid in generation - spared:
            os.waitpid(pid, 0)


def describe_exit(code: int) -> str:
    """`code` is an exit status, or minus a signal's number."""
    if code >= 0:
        return f"exited with status {code}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code
