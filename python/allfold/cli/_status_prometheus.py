"""Jobs in Prometheus' text format.

A host reports only its own ranks and the links into it, so that the hosts' samples add up.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from allfold.cli._status_jobs import Group, Job

Sample = tuple[Mapping[str, object], Mapping[str, Any]]

# Each metric's name, the key of its value, and its help.
_OF_RANKS = (
    ("calls_total", "calls", "Calls that the rank has made."),
    ("bytes_total", "bytes", "Bytes in the longer buffer of each of those calls."),
    ("waiting_seconds_total", "waiting_seconds", "Time for which the rank has waited in calls."),
    ("arrived_last_total", "arrived_last", "Calls in which the rank has kept the others waiting."),
    ("late_seconds_total", "late_seconds", "Time for which the others have waited for the rank."),
    ("slowdown_ratio", "slowdown", "For a straggler, its lateness as a share of recent time."),
    ("current_wait_seconds", "waited_seconds", "How long the rank's present wait has lasted."),
    ("failed", "failed", "1 if the group has failed."),
)
_OF_LINKS = (
    ("link_bytes", "bytes", "Bytes that have come over the link."),
    ("link_waiting_seconds", "waiting_seconds", "Time spent waiting for data that was under way."),
    ("link_slow", "is_slow", "1 if the link is slow."),
)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def lines(jobs: list[Job]) -> Iterator[str]:
    groups = [group for job in jobs for group in job.groups]
    for metrics, samples_of in ((_OF_RANKS, _rank_samples), (_OF_LINKS, _link_samples)):
        samples = [sample for group in groups for sample in samples_of(group)]
        for name, key, description in metrics:
            yield f"# HELP allfold_{name} {description}"
            yield f"# TYPE allfold_{name} {'counter' if name.endswith('_total') else 'gauge'}"
            for labels, values in samples:
                pairs = (f'{k}="{str(v).translate(_ESCAPES)}"' for k, v in labels.items())
                yield f"allfold_{name}{{{','.join(pairs)}}} {+values[key]}"


def _labels(group: Group) -> dict[str, object]:
    return {"job_id": group["job"], "group": group["group"], "group_id": group["name"]}


def _own_hosts(group: Group) -> set[int]:
    return {r["host"] for r in group["ranks"] if r["state"] not in ("remote", "left", "dead")}


def _rank_samples(group: Group) -> Iterator[Sample]:
    hosts = _own_hosts(group)
    for rank in group["ranks"]:
        if rank["host"] in hosts:
            labels = {
                "rank": rank["rank"],
                "global_rank": rank["global_rank"],
                "host": rank["host_name"],
                "device": rank["device"],
            }
            yield _labels(group) | labels, {**rank, "failed": group["error"] is not None}


def _link_samples(group: Group) -> Iterator[Sample]:
    hosts = _own_hosts(group)
    names = {rank["host"]: rank["host_name"] for rank in group["ranks"]}
    for link in group["links"]:
        if link["to_host"] in hosts:
            labels = {
                "from_host": link["from_host"],
                "to_host": link["to_host"],
                "from_host_name": names.get(link["from_host"], ""),
                "to_host_name": names[link["to_host"]],
            }
            yield _labels(group) | labels, link
