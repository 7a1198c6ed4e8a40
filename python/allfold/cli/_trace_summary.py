"""What `allfold trace` prints of a timeline."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from allfold._trace.reading import Member
from allfold._trace.timeline import Timeline
from allfold._trace.waits import awaited_ranks
from allfold.cli._wording import (
    columns,
    counted,
    format_bytes,
    format_seconds,
    host_label,
    printable,
    quoted,
    rank_label,
    straggler_lines,
)

_MOST_ROWS = 16

ByRank = dict[tuple[str, int], list[Member]]


def lines(timeline: Timeline) -> Iterator[str]:
    members = timeline.members
    by_rank = collections.defaultdict(list)
    by_communicator = collections.defaultdict(list)
    for member in members:
        by_rank[member.job_rank].append(member)
        by_communicator[member.id].append(member)
    groups = list(by_communicator.values())
    calls = sum(len(member.calls) for member in members)
    jobs = f" of {len(timeline.jobs)} jobs" * (len(timeline.jobs) > 1)
    yield (
        f"{counted(len(by_rank), 'rank')}{jobs} in {counted(len(groups), 'group')} made "
        f"{counted(calls, 'call')} in {format_seconds(timeline.end / 1e9)}."
    )
    yield from _caveats(timeline, groups)
    yield ""
    yield from _findings(timeline, groups, by_rank)
    for rows in (_rank_rows(timeline, by_rank), _call_rows(members)):
        # The first column is the job.
        rows = rows if jobs else [row[1:] for row in rows]
        yield ""
        yield from columns(rows[: 1 + _MOST_ROWS])
        if len(rows) > 1 + _MOST_ROWS:
            yield f"and {len(rows) - 1 - _MOST_ROWS} more"


def _caveats(timeline: Timeline, groups: list[list[Member]]) -> Iterator[str]:
    if timeline.largest_correction:
        correction = format_seconds(timeline.largest_correction)
        yield f"Their clocks were aligned, by up to {correction} against the wall clock."
    if dropped := max(process.dropped for process in timeline.processes):
        yield f"A process dropped its first {counted(dropped, 'call')}; see ALLFOLD_TRACE_CALLS."
    largest = {ranks[0].job: ranks for ranks in reversed(groups)}
    for ranks in map(largest.__getitem__, timeline.jobs):
        if missing := sorted(set(range(ranks[0].size)) - {member.rank for member in ranks}):
            yield f"There is no file for {_ranks(missing)} of {_group(timeline, ranks[0])}."


def _findings(timeline: Timeline, groups: list[list[Member]], by_rank: ByRank) -> Iterator[str]:
    has_messages = any((member.calls["collective"] == 0).any() for member in timeline.members)
    findings = [
        *_awaited(timeline),
        *_failures(timeline, groups),
        *_slow_links(timeline, groups, by_rank),
        *_stragglers(timeline),
    ]
    yield from findings or [
        f"No rank or link stands out{' in the collectives' * has_messages}."
        if timeline.lateness
        else "There are too few collectives to compare the ranks."
    ]
    if has_messages:
        yield (
            "Sends and receives are left out of the search for late ranks. "
            "`allfold status` covers them while the job runs."
        )


def _group(timeline: Timeline, member: Member) -> str:
    return quoted(member.group) + printable(timeline.of_job(member.job))


def _rank(timeline: Timeline, member: Member) -> str:
    of_job = timeline.of_job(member.job)
    return rank_label(member.global_rank, member.process.pid, member.host_name, of_job)


def _ranks(numbers: list[int]) -> str:
    rest = f" and {len(numbers) - _MOST_ROWS} more" * (len(numbers) > _MOST_ROWS)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MOST_ROWS]))}{rest}"


def _awaited(timeline: Timeline) -> Iterator[str]:
    awaited = awaited_ranks(timeline)
    for member in awaited[:_MOST_ROWS]:
        who = _rank(timeline, member)
        yield f"others were waiting for {who}, which was in no call that the trace records"
    if len(awaited) > _MOST_ROWS:
        yield f"and for {len(awaited) - _MOST_ROWS} more"


def _failures(timeline: Timeline, groups: list[list[Member]]) -> Iterator[str]:
    for ranks in groups:
        errors = [member.error for member in ranks if member.error]
        if errors:
            yield f"failed: {printable(errors[0])}"
        if errors or any((member.calls["end"] == 0).any() for member in ranks):
            by_state = collections.defaultdict(list)
            for member in ranks:
                by_state[_last_call(member)].append(member.global_rank)
            for state, numbers in list(by_state.items())[:_MOST_ROWS]:
                yield f"in {_group(timeline, ranks[0])}, global {_ranks(numbers)} {state}"


def _last_call(member: Member) -> str:
    if len(member.calls) == 0:
        return "left no call"
    unfinished = member.calls[member.calls["end"] == 0]
    call = unfinished[0] if len(unfinished) else member.calls[-1]
    verb = "never returned from" if len(unfinished) else "last made"
    name = member.process.name_of("kind", call["kind"])
    return f"{verb} call {call['number']}, {name} of {format_bytes(int(call['bytes']))}"


def _slow_links(timeline: Timeline, groups: list[list[Member]], by_rank: ByRank) -> Iterator[str]:
    links = set()
    for ranks in groups:
        # Each group numbers its own hosts, and a rank's first group is its largest.
        largest = {member.host: by_rank[member.job_rank][0] for member in ranks}
        labels = {host: host_label(each.host, each.host_name) for host, each in largest.items()}
        for member in ranks:
            for source in member.slow_links_from:
                target = labels[member.host] + printable(timeline.of_job(member.job))
                links.add((labels.get(source, "a host with no file"), target))
    return (f"slow link: from {source} to {target}" for source, target in sorted(links))


def _stragglers(timeline: Timeline) -> Iterator[str]:
    slowdowns = collections.defaultdict(list)
    for member, late in timeline.lateness.items():
        if late.slowdown:
            slowdowns[_rank(timeline, member)].append((late.slowdown, member.group))
    return straggler_lines(slowdowns, {})


def _rank_rows(timeline: Timeline, by_rank: ByRank) -> list[tuple[str, ...]]:
    rows = []
    for (job, number), members in by_rank.items():
        delays = [timeline.lateness[each].seconds for each in members if each in timeline.lateness]
        late = sum(float(each.sum()) for each in delays)
        row = (
            printable(job),
            str(number),
            printable(members[0].host_name),
            f"{sum(len(member.calls) for member in members):,}",
            format_seconds(max(timeline.busy[member].seconds for member in members)),
            f"{sum(map(len, delays)):,}",
            format_seconds(late),
        )
        rows.append((-late, number, row))
    heading = ("job", "global rank", "host", "calls", "in calls", "arrived last", "others waited")
    return [heading, *(row for _, _, row in sorted(rows))]


def _call_rows(members: list[Member]) -> list[tuple[str, ...]]:
    """A job's groups of one name share their rows."""
    alike = collections.defaultdict(list)
    for member in members:
        finished = member.calls[member.calls["end"] != 0]
        for kind in np.unique(finished["kind"]):
            name = member.process.name_of("kind", kind) or "unknown"
            alike[member.job, member.group, name].append(finished[finished["kind"] == kind])
    rows = []
    for (job, group, name), parts in alike.items():
        calls = np.concatenate(parts)
        seconds = (calls["end"] - calls["begin"]) / 1e9
        row = (
            printable(job),
            printable(group),
            name,
            f"{len(calls):,}",
            format_bytes(float(np.median(calls["bytes"]))),
            format_seconds(float(np.median(seconds))),
            format_seconds(float(seconds.max())),
        )
        rows.append((-float(seconds.sum()), row))
    heading = ("job", "group", "call", "on all ranks", "median size", "median time", "longest")
    return [heading, *(row for _, row in sorted(rows))]
