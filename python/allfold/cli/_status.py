"""`allfold status`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

from allfold import _core

_JSON_VERSION = 1


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show what the ranks of live jobs are doing",
        description="Lists your live communicators on this host, and what each rank waits for.",
    )
    parser.add_argument("--calls", action="store_true", help="also list each rank's last calls")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    jobs = _core.live_jobs()
    if arguments.json:
        print(json.dumps({"version": _JSON_VERSION, "jobs": jobs}, indent=2))
    elif jobs:
        print("\n\n".join("\n".join(_job_lines(job, arguments.calls)) for job in jobs))
    else:
        print("No live jobs.")
    return 0


def _job_lines(job: _core.JobStatus, with_calls: bool) -> Iterator[str]:
    ranks = job["ranks"]
    yield f"job {job['name']}: {len(ranks)} rank{'s' * (len(ranks) != 1)}"
    if job["error"]:
        yield f"  failed: {job['error']}"
    rows = [
        (f"rank {rank['rank']}", f"pid {rank['pid'] or '?'}", rank["device"], rank["state"])
        for rank in ranks
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for rank, row in zip(ranks, rows, strict=True):
        yield "  ".join(["", *map(str.ljust, row, widths), _activity(rank)])
        if with_calls:
            yield from (f"      {_call(call)}" for call in rank["last_calls"])


def _activity(rank: _core.RankStatus) -> str:
    if call := rank["waiting_in"]:
        peers = ", ".join(f"rank {peer}" for peer in rank["waiting_for"]) or "its peers"
        return f"in {_call(call)}, has waited {rank['waited_seconds']:.1f} s for {peers}"
    return f"last {_call(rank['last_calls'][-1])}" if rank["last_calls"] else "no call yet"


def _call(call: _core.CallRecord) -> str:
    return f"call {call['number']}: {call['description']}"
