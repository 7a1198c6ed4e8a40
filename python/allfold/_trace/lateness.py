"""Finds who kept the others waiting in each collective, by the rule of src/health/lateness.hpp."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from allfold import _core
from allfold._trace.reading import Member

_SHORTEST_DELAY = 5e-6

Times = NDArray[np.float64]


@dataclasses.dataclass
class Lateness:
    """The collectives in which one member kept the others waiting."""

    collectives: NDArray[np.uint64]
    seconds: Times
    #: When each ended, in seconds.
    times: Times
    #: As in `RankStatistics`.
    slowdown: float


def _held_up_from(calls: NDArray[np.void]) -> NDArray[np.int64]:
    unawaited = calls["unawaited_microseconds"].astype(np.int64) * 1000
    return np.asarray(np.minimum(calls["begin"] + unawaited, calls["end"]))


class BusyTime:
    """The time that one global rank has spent in calls on one device."""

    def __init__(self, members: list[Member]) -> None:
        calls = np.concatenate([member.calls for member in members])
        calls = calls[calls["end"] != 0]
        calls["begin"] = _held_up_from(calls)
        calls = calls[np.argsort(calls["begin"])]
        ends = np.maximum.accumulate(calls["end"])
        begins = np.maximum(calls["begin"], np.concatenate([[0], ends[:-1]]))
        totals = np.cumsum(ends - begins)
        self._times = np.concatenate([[0], np.column_stack([begins, ends]).ravel()])
        before = totals - (ends - begins)
        self._totals = np.concatenate([[0], np.column_stack([before, totals]).ravel()])

    @property
    def seconds(self) -> float:
        return float(self._totals[-1]) / 1e9

    def work_until(self, times: NDArray[np.int64]) -> Times:
        return np.asarray(times - np.interp(times, self._times, self._totals))


def busy_times(members: list[Member]) -> dict[Member, BusyTime]:
    together: dict[Hashable, list[Member]] = collections.defaultdict(list)
    for member in members:
        together[member.process, member.job_rank, member.device].append(member)
    return {member: busy for own in together.values() for busy in [BusyTime(own)] for member in own}


def find_lateness(members: list[Member], busy: dict[Member, BusyTime]) -> dict[Member, Lateness]:
    by_communicator = collections.defaultdict(list)
    for member in members:
        # A rank whose ring has lost its collectives must not keep the others from being compared.
        if len(member.finished_collectives()) > 1:
            by_communicator[member.id].append(member)
    found: dict[Member, Lateness] = {}
    for ranks in by_communicator.values():
        if len(ranks) > 1:
            found |= _in_communicator(ranks, busy)
    return found


def _in_communicator(ranks: list[Member], busy: dict[Member, BusyTime]) -> dict[Member, Lateness]:
    finished = [member.finished_collectives() for member in ranks]
    shared = functools.reduce(np.intersect1d, [calls["collective"] for calls in finished])
    rows = [calls[np.searchsorted(calls["collective"], shared)] for calls in finished]
    for row in rows:
        row["begin"] = _held_up_from(row)
    # Each collective is measured from the end of the one before it.
    work = np.array(
        [
            busy[member].work_until(row["begin"][1:]) - busy[member].work_until(row["end"][:-1])
            for member, row in zip(ranks, rows, strict=True)
        ]
    )
    waits = np.array([(row["end"] - row["begin"])[1:] for row in rows])
    most = work.max(axis=0)
    extra = most - (work.sum(axis=0) - most) / (len(ranks) - 1)
    causes = work.argmax(axis=0)
    awaited = waits.max(axis=0) - waits[causes, np.arange(len(causes))]
    delays = np.minimum(extra, awaited) / 1e9
    is_late = delays >= _SHORTEST_DELAY
    causes, delays = causes[is_late], delays[is_late]
    times, collectives = rows[0]["end"][1:][is_late] / 1e9, shared[1:][is_late]
    is_fault = delays >= max(member.scheduling_microseconds for member in ranks) / 1e6
    slowdowns = _core.find_slowdowns(len(ranks), causes, delays * is_fault, times)
    return {
        member: Lateness(collectives[own], delays[own], times[own], slowdowns[index])
        for index, member in enumerate(ranks)
        for own in [is_fault & (causes == index)]
    }
