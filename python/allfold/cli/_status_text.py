"""A job's tree as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from allfold import _core
from allfold.cli._status_jobs import Group, Job, Rank
from allfold.cli._wording import columns, counted, format_bytes, format_seconds, printable, quoted


def heading(job: Job) -> str:
    hosts = f" on {job.hosts} hosts" * (job.hosts > 1)
    return f"job {job.id}: {counted(len(job.ranks), 'rank')}{hosts}"


def lines(job: Job, with_calls: bool) -> Iterator[str]:
    yield heading(job)
    yield from (f"  {finding}" for finding in job.findings())
    for depth, group in job.tree:
        yield from ("  " * (depth + 1) + line for line in _group_lines(group, with_calls))


def _group_lines(group: Group, with_calls: bool) -> Iterator[str]:
    ranks = group["ranks"]
    calls, count = (max(rank["calls"] for rank in ranks), max(rank["bytes"] for rank in ranks))
    yield (
        f"group {quoted(group['group'])}: {counted(len(ranks), 'rank')}, "
        f"{counted(calls, 'call')}, {format_bytes(count)}"
    )
    if group["error"]:
        yield f"  failed: {printable(group['error'])}"
    is_renumbered = any(rank["rank"] != rank["global_rank"] for rank in ranks)
    rows = [
        (
            f"rank {rank['rank']}" + f" (global {rank['global_rank']})" * is_renumbered,
            f"pid {rank['pid'] or rank['own_pid'] or '?'}",
            rank["device"],
            rank["state"],
            f"on {printable(rank['host_name'])}",
            f"late {rank['arrived_last']:,}×, {format_seconds(rank['late_seconds'])}",
            activity(rank),
        )
        for rank in ranks
    ]
    for rank, line in zip(ranks, columns(rows, "  "), strict=True):
        yield line
        if with_calls:
            yield from (f"      {_call(call)}" for call in rank["last_calls"])


def activity(rank: Rank) -> str:
    if call := rank["waiting_in"]:
        peers = ", ".join(f"rank {peer}" for peer in rank["waiting_for"]) or "its peers"
        return f"in {_call(call)}, has waited {rank['waited_seconds']:.1f} s for {peers}"
    return f"last {_call(rank['last_calls'][-1])}" if rank["last_calls"] else "no call yet"


def _call(call: _core.CallRecord) -> str:
    number = f"call {call['number']}: " if call["number"] else ""
    return number + call["description"]
