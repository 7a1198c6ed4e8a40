"""Reads trace files, which src/health/trace_file.hpp writes."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SUFFIX = ".aftrace"
FAILED, REPLAYED, POLLED = 1, 2, 4

_FORMAT = 1
_HEADER_BYTES = 4096
_CALL = np.dtype(
    [
        *((name, "<u8") for name in ("sequence", "number", "collective")),
        *((name, "<i8") for name in ("begin", "end")),
        ("bytes", "<u8"),
        ("member", "<u4"),
        ("peer", "<i4"),
        *((name, "u1") for name in ("kind", "type", "op", "flags")),
        ("unawaited_microseconds", "<u4"),
    ]
)
_IDENTITY = {
    **dict.fromkeys(("id", "job", "group", "host_name", "device"), str),
    **dict.fromkeys(("size", "rank", "global_rank", "host"), int),
}
_NOTE_FIELDS = {
    **dict.fromkeys(("member", "slow_link_from", "scheduling_microseconds"), int),
    "error": str,
    **_IDENTITY,
}
_NOTE_START = b'{"member"'

Calls = NDArray[np.void]


class TraceError(Exception):
    """What was asked for cannot be read."""


@dataclasses.dataclass(eq=False)
class Process:
    path: Path
    pid: int
    #: Equal for processes that share a steady clock.
    clock: str
    #: The steady clock and the wall clock at one moment, in nanoseconds.
    opened: int
    opened_wall: int
    #: What the numbers in a call's kind, type and op stand for.
    names: dict[str, list[str]]
    #: How many of its first calls have given way to later ones.
    dropped: int = 0
    members: list[Member] = dataclasses.field(default_factory=list)

    def name_of(self, field: str, number: int) -> str | None:
        names = self.names[field]
        return names[number] if number < len(names) else None


@dataclasses.dataclass(eq=False)
class Member:
    """One rank of one communicator."""

    process: Process
    id: str
    job: str
    group: str
    size: int
    rank: int
    global_rank: int
    host: int
    host_name: str
    device: str
    #: In the order in which they began.
    calls: Calls
    error: str | None = None
    slow_links_from: list[int] = dataclasses.field(default_factory=list)
    #: Shorter delays are no rank's fault.
    scheduling_microseconds: int = 0

    @property
    def job_rank(self) -> tuple[str, int]:
        """A process may be in several jobs, and each job numbers its own ranks."""
        return self.job, self.global_rank

    def finished_collectives(self) -> Calls:
        calls = self.calls
        is_finished = (calls["end"] != 0) & (calls["flags"] & FAILED == 0)
        return calls.compress(is_finished & (calls["collective"] != 0))


def find_files(paths: Iterable[Path]) -> list[Path]:
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise TraceError(
                f"{path} does not exist; run the job with ALLFOLD_TRACE set to a folder"
            )
        found = sorted(path.rglob(f"[!.]*{SUFFIX}")) if path.is_dir() else [path]
        if not found:
            raise TraceError(
                f"{path} holds no {SUFFIX} file; run the job with ALLFOLD_TRACE={path}"
            )
        files += found
    # The same file may have been named twice, or copied from several hosts.
    return list({path.name: path for path in files}.values())


def read_process(path: Path) -> Process:
    content = path.read_bytes()
    try:
        header = json.loads(content[:_HEADER_BYTES].rstrip(b"\0").decode(errors="backslashreplace"))
        if header["allfold_trace"] != _FORMAT:
            raise TraceError(f"{path} is from another release of Allfold")
        end = _HEADER_BYTES + header["calls"] * _CALL.itemsize
        if len(content) < end:
            raise TraceError(f"{path} is cut short")
        names = {"kind": header["kinds"], "type": header["types"], "op": header["ops"]}
        times = header["opened"], header["opened_wall"]
        process = Process(path, header["pid"], header["clock"], *times, names)
        calls = np.frombuffer(content, _CALL, header["calls"], _HEADER_BYTES)
        calls = calls[calls["sequence"] != 0]
        calls = calls[np.lexsort((calls["sequence"], calls["member"]))]
        process.dropped = int(calls["sequence"].min()) - 1 if len(calls) else 0
        process.members = _members(process, calls, _notes(content[end:]))
    except (ValueError, KeyError, TypeError):
        raise TraceError(f"{path} is not a trace that Allfold wrote") from None
    return process


def _notes(text: bytes) -> Iterator[dict[str, Any]]:
    """Those that are whole. A full disk may have cut any of them off."""
    for line in text.split(b"\n"):
        # The next note is appended to what there is of a torn one.
        start = max(line.rfind(_NOTE_START), 0)
        try:
            note = json.loads(line[start:].decode(errors="replace"))
        except (ValueError, RecursionError):
            continue
        if isinstance(note, dict) and "member" in note and all(map(_is_valid, note.items())):
            yield note


def _is_valid(field: tuple[str, Any]) -> bool:
    name, value = field
    kind = _NOTE_FIELDS.get(name)
    if kind is int:
        return type(value) is int and 0 <= value < 2**31
    return kind is None or isinstance(value, kind)


def _members(process: Process, calls: Calls, notes: Iterable[dict[str, Any]]) -> list[Member]:
    members: dict[int, Member] = {}
    for note in notes:
        number = note["member"]
        if number in members:
            member = members[number]
            member.group = note.get("group", member.group)
            member.error = note.get("error", member.error)
            if "slow_link_from" in note:
                member.slow_links_from.append(note["slow_link_from"])
        elif note.keys() >= _IDENTITY.keys():
            first, last = np.searchsorted(calls["member"], [number, number + 1])
            identity = {name: note[name] for name in _IDENTITY}
            members[number] = Member(process, calls=calls[first:last].copy(), **identity)
            members[number].scheduling_microseconds = note.get("scheduling_microseconds", 0)
    return list(members.values())


def split_into_runs(processes: list[Process]) -> list[list[Process]]:
    """Processes that share a communicator, or a launch, are of one run. The latest comes first."""
    runs: list[tuple[set[str], list[Process]]] = []
    for process in processes:
        ids, together = {member.id for member in process.members}, [process]
        for run in [run for run in runs if not ids.isdisjoint(run[0])]:
            runs.remove(run)
            run[0].update(ids)
            ids, together = run[0], run[1] + together
        runs.append((ids, together))
    launches: list[list[Process]] = []
    for _, part in sorted(runs, key=lambda run: run[1][0].opened_wall):
        if launches and _are_of_one_launch(launches[-1], part):
            launches[-1] += part
        else:
            launches.append(part)
    with_calls = [run for run in launches if any(len(m.calls) for p in run for m in p.members)]
    return sorted(with_calls, key=lambda run: -max(process.opened_wall for process in run))


def _are_of_one_launch(*parts: list[Process]) -> bool:
    """A launcher may give a job's id to the next one too, but then the global ranks repeat."""
    first, second = ({m.job_rank for p in part for m in p.members} for part in parts)
    shared_jobs = {job for job, _ in first} & {job for job, _ in second}
    return first.isdisjoint(second) and bool(shared_jobs)
