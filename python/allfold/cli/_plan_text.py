"""The planner's answers as text."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from allfold.bench.sizes import format_size, parse_size

Json = dict[str, Any]

_MOST_LISTED = 8
_BUFFERS = {"network": "network buffer", "scratch": "scratch memory", "staging": "staging memory"}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _ranks(ranks: Iterable[int]) -> str:
    words = [str(rank) for rank in dict.fromkeys(ranks)]
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED - 1 :] = [f"{len(words) - _MOST_LISTED + 1} more"]
    return f"rank{'s' * (len(words) > 1)} {', '.join(words)}"


def _amount(size: int, partial: bool) -> str:
    return f"{format_size(size)}{' of partials' * partial}"


def _places(places: list[Json], own_rank: int) -> str:
    owners: dict[str, list[int]] = {}
    for place in places:
        buffer: str = place["buffer"]
        owners.setdefault(_BUFFERS.get(buffer, buffer), []).append(place["rank"])
    return " and ".join(
        buffer if set(ranks) == {own_rank} else f"{buffer} of {_ranks(ranks)}"
        for buffer, ranks in owners.items()
    )


def _transfers(transfers: list[Json]) -> Iterator[str]:
    alike: dict[tuple[str, int, bool], list[int]] = {}
    for each in sorted(transfers, key=lambda each: each["kind"] != "send"):
        alike.setdefault((each["kind"], each["bytes"], each["partial"]), []).append(each["rank"])
    for (kind, size, partial), ranks in alike.items():
        # An empty message still carries the call, which its receiver compares with its own.
        what = _amount(size, partial) if size else "a header"
        if (repeats := len(ranks) / len(set(ranks))) > 1:
            what = f"{repeats:g} x {what}"
        yield f"{kind} {what} {'to' if kind == 'send' else 'from'} {_ranks(ranks)}"


def _similarity(operation: Json) -> tuple[object, ...]:
    """Operations in a row share a line if this is the same for all."""
    if operation["kind"] in ("send", "receive"):
        return ("transfer",)
    if "from" not in operation:
        return (id(operation),)
    sources = operation["from"] if operation["kind"] == "reduce" else None
    return operation["kind"], operation["partial"], operation["to"], sources


def _line(operations: list[Json], plan: Json) -> str:
    first, rank = operations[0], plan["rank"]
    if first["kind"] == "hop":
        return f"hop: meet {_ranks(each for each in first['ranks'] if each != rank)}"
    if first["kind"] == "wait":
        return "wait for the transfers"
    if "from" not in first:
        return "; ".join(_transfers(operations))
    amount = _amount(sum(each["bytes"] for each in operations), first["partial"])
    sources = _places([place for each in operations for place in each["from"]], rank)
    target = _places([first["to"]], rank)
    if first["kind"] == "reduce":
        return f"reduce {sources} to {amount} in {target}"
    is_optional = first["kind"] == "offer" and plan["allows_zero_copy"]
    return f"copy {amount} from {sources} to {target}{', unless zero-copy' * is_optional}"


def _subject(plan: Json) -> str:
    size = format_size(plan["bytes"])
    if plan["bytes"] and parse_size(size) != plan["bytes"]:
        size = f"{plan['bytes']:,} B"
    return f"{plan['collective']} of {size} of {plan['dtype']} on {plan['ranks']} ranks"


def lines_on_gpus(plan: Json) -> Iterator[str]:
    yield (
        f"{_subject(plan)}, {plan['topology']}: "
        f"{plan['algorithm']}, {plan['protocol']}, hops: {plan['hops']}"
    )
    yield from (f"  {part}" for part in plan["reason"].split("; "))
    yield f"  kernel {plan['kernel']}: {plan['kernel_reason']}"


def lines_across_hosts(plan: Json) -> Iterator[str]:
    yield (
        f"{_subject(plan)} and {len(plan['hosts'])} hosts, {plan['device']} over "
        f"{plan['network']}: {plan['algorithm']}, {plan['schedule']}"
    )
    yield f"  {plan['algorithm']}: {plan['reason']}"
    yield (
        f"  {_counted(plan['chunks'], 'chunk')} of {format_size(plan['chunk_bytes'])} on "
        f"{_counted(plan['lanes'], 'lane')}; {_counted(plan['rails'], 'rail')}; "
        f"{_counted(plan['connections'], 'connection')} to each peer"
    )
    yield ""
    yield f"{'host':>5} {'sent':>11} {'received':>11} {'messages':>9} {'steps':>6} {'peers':>6}"
    for number, host in enumerate(plan["hosts"]):
        sent, received = format_size(host["bytes_sent"]), format_size(host["bytes_received"])
        yield (
            f"{number:>5} {sent:>11} {received:>11} {host['messages_sent']:>9} "
            f"{host['steps']:>6} {host['peers']:>6}"
        )
    yield ""
    yield f"Rank {plan['rank']}, in the first chunk:"
    for number, (_, alike) in enumerate(groupby(plan["operations"], _similarity), 1):
        yield f"{number:>5}  {_line(list(alike), plan)}"
