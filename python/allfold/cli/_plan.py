"""`allfold plan`: how a collective runs across hosts."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from allfold import DataType, InvalidArgumentError
from allfold._paths import LIBEXEC
from allfold._types import dtype_name
from allfold.bench.sizes import format_size, parse_size

_MOST_RANKS = 4096
_IN_PIECES = ("reduce_scatter", "all_gather", "gather", "scatter", "all_to_all")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _numbers(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isascii() and word.isdigit() and len(word) < 10 for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 0,1,0,1")
    return [int(word) for word in words]


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show the steps and each host's bytes in a collective across hosts"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    add = parser.add_argument
    add("collective", nargs="?", default="all_reduce", help="by default all_reduce")
    add("-n", "--ranks", type=int, metavar="N", help="the ranks on all hosts together")
    where = parser.add_mutually_exclusive_group(required=True).add_argument
    where("--hosts", type=int, metavar="H", help="spread the ranks over H hosts, in order")
    where("--host-of-rank", type=_numbers, metavar="LIST", help="each rank's host: 0,1,0,1")
    add("--size", type=_size, default="64M", help="bytes in the larger buffer (64M)")
    add("--dtype", default="float32", help="the type (float32)")
    add("--op", default="sum", help="the operator (sum)")
    add("--root", type=int, default=0, help="the root (0)")
    add("--rank", type=int, default=0, help="the rank whose steps are shown (0)")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def _placement(given: argparse.Namespace) -> list[int]:
    listed: list[int] = given.host_of_rank or []
    ranks = len(listed) if given.ranks is None else given.ranks
    if not 2 <= ranks <= _MOST_RANKS:
        raise InvalidArgumentError(f"plan: -n is {ranks}, but must be from 2 to {_MOST_RANKS}")
    if listed and len(listed) != ranks:
        raise InvalidArgumentError(f"plan: -n is {ranks}, but --host-of-rank has {len(listed)}")
    hosts = len(set(listed)) if listed else given.hosts
    if not 2 <= hosts <= ranks:
        raise InvalidArgumentError(f"plan: the hosts are {hosts}, but must be from 2 to {ranks}")
    for option, rank in (("--root", given.root), ("--rank", given.rank)):
        if not 0 <= rank < ranks:
            raise InvalidArgumentError(
                f"plan: {option} is {rank}, but the ranks are 0 to {ranks - 1}"
            )
    return listed or [rank * hosts // ranks for rank in range(ranks)]


def _make_plan(given: argparse.Namespace) -> dict[str, Any]:
    placement = _placement(given)
    dtype = DataType(given.dtype.lower())
    collective = given.collective.lower().replace("-", "_")
    pieces = len(placement) if collective in _IN_PIECES else 1
    count = 0 if collective == "barrier" else given.size // dtype.itemsize // pieces
    call = {
        "collective": collective,
        "dtype": dtype_name(dtype),
        "op": given.op.lower(),
        "count": count,
        "root": given.root,
        "rank": given.rank,
    }
    command = [str(word) for word in (LIBEXEC / "allfold-plan", *call.values(), *placement)]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode != 0:
        raise InvalidArgumentError(f"plan: {answer.stderr.strip()}")
    facts = {
        "algorithm": "hierarchical",
        "ranks": len(placement),
        "bytes": count * pieces * dtype.itemsize,
    }
    return {**facts, **call, **json.loads(answer.stdout)}


def _spell_transfers(transfers: list[dict[str, Any]], kind: str) -> Iterator[str]:
    alike: dict[tuple[int, bool], list[str]] = {}
    for each in transfers:
        if each["kind"] == kind:
            alike.setdefault((each["bytes"], each["partial"]), []).append(str(each["rank"]))
    for (size, partial), ranks in alike.items():
        who = ", ".join(ranks if len(ranks) <= 8 else [*ranks[:7], f"{len(ranks) - 7} more"])
        yield (
            f"{kind} {format_size(size)}{' of partials' if partial else ''} "
            f"{'to' if kind == 'send' else 'from'} rank{'s' if len(ranks) > 1 else ''} {who}"
        )


def _lines(plan: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{plan['collective']} of {format_size(plan['bytes'])} of {plan['dtype']} on "
        f"{plan['ranks']} ranks and {len(plan['hosts'])} hosts: {plan['algorithm']}, "
        f"{plan['schedule']}, chunks: {plan['chunks']}"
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
    steps = [step for step in plan["steps"] if step["transfers"]]
    for number, step in enumerate(steps, 1):
        parts = [
            part
            for kind in ("send", "receive")
            for part in _spell_transfers(step["transfers"], kind)
        ]
        yield f"{number:>5}  {'; '.join(parts)}{'; reduce' if step['reduces'] else ''}"


def run(given: argparse.Namespace) -> int:
    try:
        plan = _make_plan(given)
    except InvalidArgumentError as error:
        print(f"allfold {error}", file=sys.stderr)
        return 2
    print(json.dumps(plan) if given.json else "\n".join(_lines(plan)))
    return 0
