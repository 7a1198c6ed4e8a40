"""Cuts the dumps of a job so that each group's entries start at the same call on all its ranks.

A recorder keeps only its latest calls, so ranks forget a call at different times. PyTorch's
analyser takes one that some have forgotten for one that they skipped, and soon gives up.
"""

import json
import math

from allfold.torch._flight_recorder import FIRST_GROUP_ID
from allfold.torch._trace_analyser import Record

#: The number of the first call that a rank still has of each group.
Starts = dict[str, int]


def starts_of(trace: Record) -> Starts | None:
    """None if this rank has forgotten nothing."""
    ours = _ours(trace)
    if not ours or ours[0]["record_id"] == 0:
        return None
    return {entry["process_group"][0]: entry["collective_seq_id"] for entry in reversed(ours)}


def align(trace: Record, starts: dict[int, Starts]) -> None:
    """`starts` has the ranks that have forgotten some calls."""
    latest = {entry["process_group"][0]: entry for entry in _ours(trace)}
    floors = {}
    for name, last in latest.items():
        members = starts.keys() & json.loads(trace["pg_config"][name]["ranks"])
        floor = max((starts[rank].get(name, math.inf) for rank in members), default=0)
        # A rank that has no call of a group may also have skipped the one that is pending.
        is_suspect = floor == math.inf and not last["retired"]
        floors[name] = last["collective_seq_id"] if is_suspect else floor
    trace["entries"] = [
        entry
        for entry in trace["entries"]
        if entry["pg_id"] < FIRST_GROUP_ID
        or entry["collective_seq_id"] >= floors[entry["process_group"][0]]
    ]
    # The analyser would cut them again by these ids, which NCCL's entries still need.
    if len(_ours(trace)) == len(trace["entries"]):
        for number, entry in enumerate(trace["entries"]):
            entry["record_id"] = number


def _ours(trace: Record) -> list[Record]:
    return [entry for entry in trace["entries"] if entry["pg_id"] >= FIRST_GROUP_ID]
