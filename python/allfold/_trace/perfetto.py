"""Writes a timeline in the JSON of Chrome's trace events, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections.abc import Hashable, Iterator
from pathlib import Path

from allfold._trace.reading import FAILED, POLLED, REPLAYED, Member
from allfold._trace.timeline import Timeline

Event = dict[str, object]


def write(timeline: Timeline, path: Path) -> None:
    with path.open("w", encoding="ascii") as file:
        file.write('{"displayTimeUnit": "ns", "traceEvents": [')
        for index, event in enumerate(_events(timeline)):
            file.write(f"{',' * (index > 0)}\n{json.dumps(event)}")
        file.write("\n]}\n")


def _events(timeline: Timeline) -> Iterator[Event]:
    # Perfetto gives process 0 a meaning of its own, and takes a thread with its process's number
    # for the main one.
    numbers = itertools.count(1)
    pids: dict[Hashable, int] = {}
    jobs = {job: index for index, job in enumerate(timeline.jobs)}
    for member in sorted(timeline.members, key=lambda each: (jobs[each.job], each.global_rank)):
        process = member.process
        if (rank := (process, member.job_rank)) not in pids:
            pid = pids[rank] = next(numbers)
            title = (
                f"rank {member.global_rank}{timeline.of_job(member.job)} "
                f"(pid {process.pid} on {member.host_name})"
            )
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
            order = {"sort_index": pid}
            yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": order}
        places: dict[str, Event] = {}
        for track, event in _calls(timeline, member):
            if track not in places:
                places[track] = {"pid": pids[rank], "tid": next(numbers)}
                yield {"ph": "M", "name": "thread_name", **places[track], "args": {"name": track}}
            yield event | places[track]


def _calls(timeline: Timeline, member: Member) -> Iterator[tuple[str, Event]]:
    """Calls that may overlap get tracks of their own."""
    process, late = member.process, timeline.lateness.get(member)
    delays = (
        dict(zip(late.collectives.tolist(), late.seconds.tolist(), strict=True)) if late else {}
    )
    title = f"{member.group} as rank {member.rank} on {member.device}"
    free_at: dict[str, int] = {}
    fields = [
        "number",
        "collective",
        "begin",
        "end",
        "bytes",
        "peer",
        "kind",
        "type",
        "op",
        "flags",
    ]
    for number, collective, begin, end, size, peer, kind, *codes, flags in member.calls[
        fields
    ].tolist():
        name = "wait" if flags & POLLED else process.name_of("kind", kind) or "unknown"
        track = title if collective else f"{title}: {name}, peer {peer}"
        details = {
            "group": member.group,
            "call": number,
            "bytes": size,
            "type": process.name_of("type", codes[0]),
            "op": process.name_of("op", codes[1]),
            "root" if collective else "peer": peer if peer >= 0 else None,
            "collective": collective or None,
            "replayed": bool(flags & REPLAYED) or None,
            "late_seconds": delays.get(collective),
            "error": member.error if flags & FAILED else None,
        }
        remark = " (unfinished)" if end == 0 else " (failed)" if flags & FAILED else ""
        begin = max(begin, free_at.get(track, 0))
        end = free_at[track] = max(end or timeline.end, begin)
        yield (
            track,
            {
                "ph": "X",
                "name": name + remark,
                "cat": "collective" if collective else "message",
                "ts": begin / 1e3,
                "dur": (end - begin) / 1e3,
                "args": {key: value for key, value in details.items() if value is not None},
            },
        )
