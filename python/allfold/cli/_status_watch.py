"""`allfold status --watch`: what has changed in each job since the last look."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.console import Group as Stack
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from allfold.cli._status_jobs import Group, Job, Rank
from allfold.cli._status_text import activity, heading
from allfold.cli._wording import format_bytes, format_seconds, printable

_MOST_ROWS = 16


def watch(read_jobs: Callable[[], list[Job]], period: float, nothing: str) -> None:
    """Runs until it is interrupted. Without a terminal, it prints one view after another."""
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        for view in _views(read_jobs, period, nothing):
            if console.is_interactive:
                live.update(view, refresh=True)
            else:
                console.print(view)


def _views(
    read_jobs: Callable[[], list[Job]], period: float, nothing: str
) -> Iterator[RenderableType]:
    earlier: dict[str, Group] = {}
    then = time.monotonic()
    while True:
        jobs, now = read_jobs(), time.monotonic()
        changes = _Changes(earlier, now - then)
        yield (
            Stack(*(part for job in jobs for part in _show(job, changes)))
            if jobs
            else Text(nothing)
        )
        earlier, then = {group["name"]: group for job in jobs for group in job.groups}, now
        time.sleep(period)


class _Changes:
    def __init__(self, earlier: dict[str, Group], seconds: float) -> None:
        self._earlier = earlier
        self._seconds = seconds

    def per_second(self, group: Group, rank: Rank, count: Callable[[Rank], float]) -> float:
        before = self._earlier.get(group["name"])
        if before is None:
            return 0
        return max(count(rank) - count(before["ranks"][rank["rank"]]), 0) / self._seconds


def _show(job: Job, changes: _Changes) -> Iterator[RenderableType]:
    yield Text(heading(job), "bold")
    yield from (Text(finding, "bold red") for finding in job.findings())
    yield from (Text(f"failed: {printable(g['error'])}", "red") for g in job.groups if g["error"])
    yield _rank_table(job, changes)
    yield _group_table(job, changes)
    yield Text()


def _rank_table(job: Job, changes: _Changes) -> Table:
    memberships = collections.defaultdict(list)
    for group in job.groups:
        for rank in group["ranks"]:
            # A rank from `grow` may have the number of one that has died.
            memberships[rank["global_rank"], rank["own_pid"]].append((group, rank))
    late_now = {
        who: max(changes.per_second(*each, lambda rank: rank["late_seconds"]) for each in own)
        for who, own in memberships.items()
    }
    late = {n: sum(rank["late_seconds"] for _, rank in own) for n, own in memberships.items()}
    names = ("global rank", "host", "pid", "state", "late now", "", "arrived last", "late in all")
    table = Table(*names, box=None, caption=_rest(len(memberships)))
    for who in sorted(memberships, key=lambda n: (-late_now[n], -late[n]))[:_MOST_ROWS]:
        ranks = [rank for _, rank in memberships[who]]
        own = max(ranks, key=lambda rank: rank["state"] == "waiting")
        table.add_row(
            str(own["global_rank"]),
            Text(printable(own["host_name"])),
            str(own["pid"] or own["own_pid"]),
            own["state"],
            f"{late_now[who]:.1%}",
            ProgressBar(max(0.05, *late_now.values()), late_now[who], width=10),
            f"{sum(rank['arrived_last'] for rank in ranks):,}",
            format_seconds(late[who]),
        )
    return table


def _group_table(job: Job, changes: _Changes) -> Table:
    names = ("group", "ranks", "calls/s", "bytes/s", "longest wait")
    table = Table(*names, box=None, caption=_rest(len(job.tree)))
    for depth, group in job.tree[:_MOST_ROWS]:
        ranks = group["ranks"]
        longest = max(ranks, key=lambda rank: rank["waited_seconds"])
        table.add_row(
            Text("  " * depth + printable(group["group"])),
            str(len(ranks)),
            f"{max(changes.per_second(group, r, lambda rank: rank['calls']) for r in ranks):,.0f}",
            format_bytes(
                max(changes.per_second(group, r, lambda rank: rank["bytes"]) for r in ranks)
            ),
            Text(f"rank {longest['rank']} {activity(longest)}" if longest["waiting_in"] else ""),
        )
    return table


def _rest(rows: int) -> str | None:
    return f"and {rows - _MOST_ROWS} more" if rows > _MOST_ROWS else None
