"""Follows the calls that never completed, through all groups, to the ranks that they waited for."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from allfold._trace.reading import FAILED, POLLED, Calls, Member, Process
from allfold._trace.timeline import Timeline

# A call that fails sooner has usually failed for another reason than its wait.
_LONG_WAIT_NANOSECONDS = 1e9

Wait = tuple[Member, np.void]


def awaited_ranks(timeline: Timeline) -> list[Member]:
    """A member of each rank that others waited for in vain, and that was in no call itself."""
    chains = _Chains(timeline)
    ends = {
        (member.process, member.job_rank): member
        for moment, waits in _standstills(timeline)
        for member in chains.ends(waits, moment)
    }
    return sorted(ends.values(), key=lambda member: member.job_rank)


def _standstills(timeline: Timeline) -> Iterator[tuple[int, list[Wait]]]:
    """The last moment at which some calls were all still waiting, and those calls."""
    failed = [
        (member, call)
        for member in timeline.members
        for call in member.calls[member.calls["flags"] & FAILED != 0]
        if call["end"] - call["begin"] >= _LONG_WAIT_NANOSECONDS
    ]
    while failed:
        moment = min(int(call["end"]) for _, call in failed) - 1
        yield moment, [(member, call) for member, call in failed if call["begin"] <= moment]
        failed = [(member, call) for member, call in failed if call["begin"] > moment]
    # In a group that has failed, such a call is of a rank that died before the others.
    with_errors = {member.id for member in timeline.members if member.error}
    intact = [member for member in timeline.members if member.id not in with_errors]
    yield timeline.end, [(each, call) for each in intact for call in _open_at(each, timeline.end)]


def _open_at(member: Member, moment: int) -> Calls:
    begin, end = member.calls["begin"], member.calls["end"]
    return member.calls.compress((begin <= moment) & ((end == 0) | (end > moment)))


def _never_completed(calls: Calls) -> Calls:
    return calls.compress((calls["end"] == 0) | (calls["flags"] & FAILED != 0))


class _Chains:
    def __init__(self, timeline: Timeline) -> None:
        self._groups: dict[str, list[Member]] = collections.defaultdict(list)
        for member in timeline.members:
            self._groups[member.id].append(member)
        self._with_waits = {m.id for m in timeline.members if len(_never_completed(m.calls))}

    def ends(self, waits: list[Wait], moment: int) -> Iterator[Member]:
        followed = set()
        while waits:
            member, call = waits.pop()
            # All ranks of a collective wait for the same ones.
            place = member.id, int(call["collective"]) or (member, int(call["sequence"]))
            if place in followed:
                continue
            followed.add(place)
            for peer in self._groups[member.id]:
                if not _is_absent(peer, member, call, moment):
                    continue
                # Which of the process's ranks in another job this one is, no record says.
                own = [
                    each
                    for each in peer.process.members
                    if each.job != peer.job or each.global_rank == peer.global_rank
                ]
                busy = [(each, calls) for each in own if len(calls := _open_at(each, moment))]
                waits += [
                    (each, blocked)
                    for each, calls in busy
                    for blocked in _never_completed(calls)
                    if each.job == peer.job
                ]
                if not busy and not any(map(self._may_hide_a_wait, own)):
                    yield peer

    def _may_hide_a_wait(self, member: Member) -> bool:
        """Calls such as `split` leave only their error, and polling is recorded once it is over."""
        has_polled = bool((member.calls["flags"] & POLLED).any())
        return has_polled or (member.error is not None and member.id not in self._with_waits)


def _is_absent(peer: Member, member: Member, call: np.void, moment: int) -> bool:
    """Whether the records show that `peer` had yet to do its part of `member`'s call."""
    if not call["collective"] and call["peer"] != peer.rank:
        return False
    if peer is member or not _remembers(peer.process, int(call["begin"])):
        return False
    begun = peer.calls[peer.calls["begin"] <= moment]
    if call["collective"]:
        return not (begun["collective"] >= call["collective"]).any()
    if member.process.dropped or peer.process.dropped:
        # Messages that were begun together fail together, even those whose peer was there.
        return len(_open_at(member, moment)) == 1
    own = _messages(member.calls[member.calls["sequence"] <= call["sequence"]], peer)
    theirs = _messages(begun, member)
    return bool((theirs["kind"] != call["kind"]).sum() < (own["kind"] == call["kind"]).sum())


def _messages(calls: Calls, peer: Member) -> Calls:
    is_message = (calls["collective"] == 0) & (calls["flags"] & POLLED == 0)
    return calls.compress(is_message & (calls["peer"] == peer.rank))


def _remembers(process: Process, time: int) -> bool:
    return not process.dropped or any((m.calls["begin"] <= time).any() for m in process.members)
