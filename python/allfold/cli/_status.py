"""`allfold status`."""

from __future__ import annotations

import argparse
import json
import math
import sys

from allfold import _core
from allfold.cli import _status_prometheus, _status_text
from allfold.cli._status_jobs import Group, Job, jobs_of

_JSON_VERSION = 1


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "status",
        help="show what the ranks of live jobs are doing, and which are slow",
        description="Lists your live jobs on this host: what each rank waits for, and which "
        "ranks and links hold the others up.",
    )
    parser.add_argument("--calls", action="store_true", help="also list each rank's last calls")
    parser.add_argument("--all", action="store_true", help="also show groups that were never used")
    only = parser.add_argument_group("filters", "Show only the groups that pass all of these.")
    only.add_argument("--job", metavar="ID", help="of the job whose id starts with this")
    only.add_argument("--group", metavar="TEXT", help="with this in their name")
    only.add_argument("--rank", type=int, help="that this global rank is in")
    only.add_argument("--pid", type=int, help="that this process is in")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print everything as JSON")
    form.add_argument("--prometheus", action="store_true", help="print Prometheus' text format")
    form.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=_period,
        metavar="SECONDS",
        help="keep a live view up to date, every second by default",
    )
    parser.set_defaults(run=_run)


def _period(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.1 <= seconds <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.1 to 3600")
    return seconds


def _passes(group: Group, arguments: argparse.Namespace) -> bool:
    ranks = group["ranks"]
    return (
        group["job"].startswith((arguments.job or "").strip().lower())
        and (arguments.group or "") in group["group"]
        and arguments.rank in (None, *(rank["global_rank"] for rank in ranks))
        and (arguments.pid is None or any(arguments.pid in (r["pid"], r["own_pid"]) for r in ranks))
    )


def _read_jobs(arguments: argparse.Namespace) -> list[Job]:
    return jobs_of(_core.live_jobs(), lambda group: _passes(group, arguments), arguments.all)


def _run(arguments: argparse.Namespace) -> int:
    filters = (arguments.job, arguments.group, arguments.rank, arguments.pid)
    nothing = "No live jobs." if filters.count(None) == len(filters) else "No live group matches."
    if arguments.json:
        groups = [group for group in _core.live_jobs() if _passes(group, arguments)]
        print(json.dumps({"version": _JSON_VERSION, "jobs": groups}, indent=2))
    elif arguments.prometheus:
        lines = _status_prometheus.lines(_read_jobs(arguments))
        sys.stdout.buffer.writelines(f"{line}\n".encode(errors="replace") for line in lines)
    elif arguments.watch:
        from allfold.cli import _status_watch

        _status_watch.watch(lambda: _read_jobs(arguments), arguments.watch, nothing)
    else:
        texts = [
            "\n".join(_status_text.lines(job, arguments.calls)) for job in _read_jobs(arguments)
        ]
        print("\n\n".join(texts) or nothing)
    return 0
