"""Arranges the live communicators as a tree for each job, and says what holds each job up."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from allfold.cli._wording import (
    format_bytes,
    format_seconds,
    host_label,
    quoted,
    rank_label,
    straggler_lines,
)

if TYPE_CHECKING:
    from allfold._core import JobStatus as Group
    from allfold._core import RankStatus as Rank
else:
    Group = Rank = dict[str, Any]

__all__ = ["Group", "Job", "Rank", "jobs_of"]

_LONG_WAIT_SECONDS = 1
_NOT_ARRIVING = {
    "running": "is not waiting in any call",
    "left": "has left",
    "remote": "is on another host; run this there too",
}


@dataclasses.dataclass
class Job:
    id: str
    #: The groups to show with their depths, each ahead of its descendants.
    tree: list[tuple[int, Group]]
    #: With the groups that are not shown, and the largest first.
    members: list[Group]

    @functools.cached_property
    def ranks(self) -> dict[int, Rank]:
        """By global rank, as the largest group that has it shows it."""
        ranks = {r["global_rank"]: r for group in reversed(self.members) for r in group["ranks"]}
        return dict(sorted(ranks.items()))

    @functools.cached_property
    def hosts(self) -> int:
        return max(len({rank["host"] for rank in group["ranks"]}) for group in self.members)

    @property
    def groups(self) -> list[Group]:
        return [group for _, group in self.tree]

    def findings(self) -> Iterator[str]:
        """The ranks that are awaited now, the slow links, and the stragglers, worst first."""
        yield from _ends_of_long_waits(self.members)
        yield from self._slow_links()
        yield from self._stragglers()

    def _stragglers(self) -> Iterator[str]:
        slowdowns = collections.defaultdict(list)
        states = collections.defaultdict(set)
        for group in self.members:
            for rank in map(group["ranks"].__getitem__, group["stragglers"]):
                who = rank_label(rank["global_rank"], rank["own_pid"], rank["host_name"])
                slowdowns[who].append((rank["slowdown"], group["group"]))
                states[who].add(rank["state"])
        fates = {who: "has left" for who, own in states.items() if own == {"left"}}
        fates |= {who: "is dead" for who, own in states.items() if "dead" in own}
        return straggler_lines(slowdowns, fates)

    def _slow_links(self) -> Iterator[str]:
        worst: dict[tuple[str, ...], tuple[float, int, str]] = {}
        for group in self.members:
            # Each group numbers its own hosts.
            hosts = {rank["host"]: self.ranks[rank["global_rank"]] for rank in group["ranks"]}
            for link in group["links"]:
                ends = [hosts.get(link["from_host"]), hosts.get(link["to_host"])]
                labels = tuple(host_label(end["host"], end["host_name"]) for end in ends if end)
                if link["is_slow"] and len(labels) == len(ends):
                    found = (link["waiting_seconds"], link["bytes"], group["group"])
                    worst[labels] = max(found, worst.get(labels, found))
        for (source, target), (seconds, count, name) in sorted(worst.items()):
            # Some messages, such as those of a barrier, carry no data.
            what = f"data that was under way, of {format_bytes(count)}"
            yield (
                f"slow link: from {source} to {target}. In {quoted(name)}, a rank has waited "
                f"{format_seconds(seconds)} for {what if count else 'messages that were under way'}"
            )


def jobs_of(groups: list[Group], passes: Callable[[Group], bool], with_unused: bool) -> list[Job]:
    by_job = collections.defaultdict(list)
    for group in sorted(groups, key=_order):
        by_job[group["job"]].append(group)
    jobs = []
    for name, members in sorted(by_job.items()):
        wanted = [group for group in members if passes(group)]
        shown = [group for group in wanted if with_unused or _is_active(group)]
        # A job that has yet to make a call is still there.
        if not any(map(_is_active, members)) and not shown:
            shown = [group for _, group in _tree(wanted, members)[:1]]
        if shown:
            jobs.append(Job(name, _tree(shown, members), members))
    return jobs


def _ends_of_long_waits(groups: list[Group]) -> Iterator[str]:
    waits = [(g, rank) for g in groups for rank in g["ranks"] if rank["state"] == "waiting"]
    long_waits = [(g, rank) for g, rank in waits if rank["waited_seconds"] >= _LONG_WAIT_SECONDS]
    peers = (
        g["ranks"][n] for g, rank in long_waits for n in {*rank["waiting_for"]} - {rank["rank"]}
    )
    awaited = {rank["global_rank"]: rank for rank in peers}
    for number in sorted(awaited.keys() - {rank["global_rank"] for _, rank in waits}):
        rank = awaited[number]
        who = rank_label(number, rank["own_pid"], rank["host_name"])
        what = _NOT_ARRIVING.get(rank["state"], f"is {rank['state']}")
        yield f"stuck: others wait for {who}, which {what}"
    if awaited and awaited.keys() <= {rank["global_rank"] for _, rank in long_waits}:
        numbers = ", ".join(map(str, sorted(awaited)))
        yield f"stuck: global ranks {numbers} wait for one another, if perhaps in the background"


def _order(group: Group) -> tuple[object, ...]:
    ranks = [rank["global_rank"] for rank in group["ranks"]]
    return -len(ranks), group["error"] is not None, group["group"], ranks, group["name"]


def _is_active(group: Group) -> bool:
    is_waiting = any(rank["state"] == "waiting" for rank in group["ranks"])
    return group["is_used"] or is_waiting


def _tree(shown: list[Group], members: list[Group]) -> list[tuple[int, Group]]:
    """A group whose parent is hidden stands under its nearest ancestor that is shown."""
    parents = {group["name"]: group["parent"] for group in members}
    labels = {group["name"]: group["group"] for group in members}
    # A PyTorch group that only uses GPUs has an unused namesake on the CPU, and takes its place.
    places = {g["parent"]: g["name"] for g in shown if labels.get(g["parent"] or "") == g["group"]}
    places |= {group["name"]: group["name"] for group in shown}
    children = collections.defaultdict(list)
    for group in shown:
        parent = group["parent"]
        for _ in members:
            if parent is None or places.get(parent, group["name"]) != group["name"]:
                break
            parent = parents.get(parent)
        children[places.get(parent) if parent else None].append(group)
    tree = []
    stack = [(0, group) for group in reversed(children[None])]
    while stack:
        depth, group = stack.pop()
        tree.append((depth, group))
        stack += [(depth + 1, child) for child in reversed(children[group["name"]])]
    return tree
