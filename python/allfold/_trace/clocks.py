"""Moves the calls of all ranks onto one clock.

Each clock starts from its host's wall clock. The ranks leave a collective at nearly the same time,
so the collectives then correct that, drift included.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allfold._trace.reading import Member

# In a shorter time, the noise would pass for drift.
_NANOSECONDS_FOR_DRIFT = 5e9
_SAMPLES_FOR_DRIFT = 32
# A rank that only sends may leave these early.
_UNSYNCHRONIZED = ("reduce", "gather")


class _Correction(NamedTuple):
    offset: float = 0
    rate: float = 0

    def at(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.rint(self.offset + self.rate * times).astype(np.int64)


def align(members: list[Member]) -> float:
    """Afterwards the first call begins at 1 ns. Returns the largest correction, in seconds."""
    members = sorted(members, key=lambda member: member.global_rank)
    zero = min(member.process.opened_wall for member in members)
    to_wall: dict[str, int] = {}
    for member in members:
        process = member.process
        shift = to_wall.setdefault(process.clock, process.opened_wall - zero - process.opened)
        _move(member, _Correction(), shift)

    on_gpus = [member for member in members if member.device != "cpu"]
    of_hosts = _align_clocks([member for member in members if member.device == "cpu"])
    for member in on_gpus:
        _move(member, of_hosts.get(member.process.clock, _Correction()))
    corrections = [*of_hosts.values(), *_align_clocks(on_gpus).values()]

    first = min(int(member.calls["begin"].min()) for member in members if len(member.calls))
    for member in members:
        _move(member, _Correction(), 1 - first)
    return max((abs(each.offset) for each in corrections), default=0) / 1e9


def _clock_of(member: Member) -> Hashable:
    return member.process.clock if member.device == "cpu" else (member.process, member.device)


def _move(member: Member, correction: _Correction, shift: int = 0) -> None:
    begin, end = member.calls["begin"], member.calls["end"]
    has_ended = end != 0
    begin += correction.at(begin) + shift
    end[has_ended] += correction.at(end[has_ended]) + shift


def _align_clocks(members: list[Member]) -> dict[Hashable, _Correction]:
    by_clock = collections.defaultdict(list)
    by_communicator = collections.defaultdict(list)
    for member in members:
        by_clock[_clock_of(member)].append(member)
        by_communicator[member.id].append(member)
    corrections: dict[Hashable, _Correction] = {}
    for start in by_clock:
        if start in corrections:
            continue
        corrections[start] = _Correction()
        aligned = [start]
        for clock in aligned:
            # The communicator with the most calls has the best evidence.
            for known in sorted(by_clock[clock], key=lambda member: -len(member.calls)):
                for peer in by_communicator[known.id]:
                    own = _clock_of(peer)
                    if own not in corrections and (correction := _compare(known, peer)):
                        corrections[own] = correction
                        aligned.append(own)
                        for member in by_clock[own]:
                            _move(member, correction)
    return corrections


def _compare(known: Member, peer: Member) -> _Correction | None:
    theirs, own = known.finished_collectives(), peer.finished_collectives()
    kinds = peer.process.names["kind"]
    own = own[~np.isin(own["kind"], [i for i, kind in enumerate(kinds) if kind in _UNSYNCHRONIZED])]
    _, left, right = np.intersect1d(theirs["collective"], own["collective"], return_indices=True)
    theirs, own = theirs[left], own[right]
    if len(own) == 0:
        return None
    times, gaps = own["end"], theirs["end"] - own["end"]
    rate = 0.0
    if len(own) >= _SAMPLES_FOR_DRIFT:
        (early, late), (before, after) = (
            [np.median(half) for half in np.array_split(values, 2)] for values in (times, gaps)
        )
        if late - early >= _NANOSECONDS_FOR_DRIFT:
            rate = float((after - before) / (late - early))
    drift = rate * times
    offset = np.median(gaps - drift)
    # No rank ends a collective before another has begun it.
    least = np.max(theirs["begin"] - own["end"] - drift)
    most = np.min(theirs["end"] - own["begin"] - drift)
    return _Correction(float(np.clip(offset, least, most) if least <= most else offset), rate)
