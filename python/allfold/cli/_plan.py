"""`allfold plan`: how a collective runs on GPUs or across hosts, and why."""

import argparse
import json
import os
import re
import subprocess
import sys
from typing import Any

from allfold import DataType, InvalidArgumentError
from allfold._limits import MOST_RANKS
from allfold._paths import LIBEXEC
from allfold._types import dtype_name
from allfold.bench.arguments import library_name
from allfold.bench.report import IN_PIECES
from allfold.bench.sizes import format_size, parse_size
from allfold.cli._plan_text import lines_across_hosts, lines_on_gpus

_MOST_ON_GPUS = 64
_LONGEST_ON_GPUS = 2**40
_ALGORITHMS = (
    "automatic",
    "one_shot",
    "two_shot",
    "general",
    "multimem_one_shot",
    "multimem_two_shot",
)
_TOPOLOGIES = ("nvlink", "pcie", "mps", "time_sliced", "threads")
_PROTOCOLS = ("automatic", "ll", "ll128", "simple", "direct")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _device_kind(text: str) -> str:
    return re.sub(r"^cuda:\d+$", "cuda", _word(text))


def _numbers(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isascii() and word.isdigit() and len(word) < 10 for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers such as 0,1,0,1")
    return [int(word) for word in words]


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show what a collective runs with on GPUs, and why, or its steps across hosts"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    add = parser.add_argument
    add("collective", nargs="?", default="all_reduce", help="by default all_reduce")
    add("-n", "--ranks", type=int, metavar="N", help="the ranks on all hosts together")
    add(
        "--topology",
        type=_word,
        choices=_TOPOLOGIES,
        default="nvlink",
        help="a GPU each (nvlink, the default, or pcie), or how a host's ranks share one",
    )
    add("--multicast", action="store_true", help="the GPUs have an NVSwitch with multicast")
    add("--relaxed", action="store_true", help="the communicator is in relaxed mode")
    add("--graph", action="store_true", help="each rank captures the call into a graph of its own")
    add("--registered", action="store_true", help="the buffers are registered, or from Allfold")
    add("--algorithm", type=_word, choices=_ALGORITHMS, help="force one")
    add("--protocol", type=_word, choices=_PROTOCOLS, help="force one")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--hosts", type=int, metavar="H", help="spread the ranks over H hosts, in order")
    where("--host-of-rank", type=_numbers, metavar="LIST", help="each rank's host: 0,1,0,1")
    add(
        "--device",
        type=_device_kind,
        choices=("cuda", "cpu"),
        default="cuda",
        help="where the ranks of several hosts are (cuda)",
    )
    add("--network", type=_word, choices=("tcp", "rdma"), default="tcp", help="between hosts (tcp)")
    add("--size", type=_size, default="64M", help="bytes in the larger buffer (64M)")
    add("--dtype", default="float32", help="the type (float32)")
    add("--op", default="sum", help="the operator (sum)")
    add("--root", type=int, default=0, help="the root (0)")
    add("--rank", type=int, default=0, help="across hosts, the rank whose steps are shown (0)")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def _placement(given: argparse.Namespace) -> list[int]:
    listed: list[int] = given.host_of_rank or []
    if given.ranks is None and not listed:
        raise InvalidArgumentError("plan: -n is missing")
    ranks = len(listed) if given.ranks is None else given.ranks
    if not 2 <= ranks <= MOST_RANKS:
        raise InvalidArgumentError(f"plan: -n is {ranks}, but must be from 2 to {MOST_RANKS}")
    if listed and len(listed) != ranks:
        raise InvalidArgumentError(f"plan: -n is {ranks}, but --host-of-rank has {len(listed)}")
    hosts = len(set(listed)) if listed else 1 if given.hosts is None else given.hosts
    if not 1 <= hosts <= ranks:
        raise InvalidArgumentError(f"plan: the hosts are {hosts}, but must be from 1 to {ranks}")
    if hosts == 1 and given.device == "cpu":
        raise InvalidArgumentError("plan: --device cpu needs --hosts or --host-of-rank")
    if hosts == 1 and given.network == "rdma":
        raise InvalidArgumentError("plan: --network rdma needs --hosts or --host-of-rank")
    if hosts == 1 and ranks > _MOST_ON_GPUS:
        raise InvalidArgumentError(
            f"plan: -n is {ranks}, but the GPUs of one host have at most {_MOST_ON_GPUS} ranks"
        )
    for option, rank in (("--root", given.root), ("--rank", given.rank)):
        if not 0 <= rank < ranks:
            raise InvalidArgumentError(
                f"plan: {option} is {rank}, but the ranks are 0 to {ranks - 1}"
            )
    return listed or [rank * hosts // ranks for rank in range(ranks)]


def _gpu_placement(given: argparse.Namespace) -> str:
    if given.multicast and given.topology != "nvlink":
        raise InvalidArgumentError("plan: --multicast needs --topology nvlink")
    if given.topology == "threads" and given.graph:
        return "thread_graphs"
    return "multicast" if given.multicast else str(given.topology)


def _ask_planner(given: argparse.Namespace, *arguments: object) -> dict[str, Any]:
    flags = {
        "ALLFOLD_ALGORITHM": given.algorithm,
        "ALLFOLD_PROTOCOL": given.protocol,
        "ALLFOLD_RELAXED": "1" if given.relaxed else None,
    }
    answer = subprocess.run(
        [str(word) for word in (LIBEXEC / "allfold-plan", *arguments)],
        env={**os.environ, **{name: value for name, value in flags.items() if value}},
        capture_output=True,
        text=True,
        check=False,
    )
    if answer.returncode != 0:
        raise InvalidArgumentError(f"plan: {answer.stderr.strip()}")
    plan: dict[str, Any] = json.loads(answer.stdout)
    return plan


def _make_plan(given: argparse.Namespace) -> dict[str, Any]:
    placement = _placement(given)
    dtype = DataType(library_name(given.dtype).replace("e4m3", "e4m3fn"))  # type: ignore[arg-type]
    collective = library_name(given.collective)
    pieces = len(placement) if collective in IN_PIECES else 1
    count = 0 if collective == "barrier" else given.size // dtype.itemsize // pieces
    call = {
        "collective": collective,
        "dtype": library_name(dtype_name(dtype)),
        "op": library_name(given.op),
        "count": count,
        "root": given.root,
    }
    facts = {"ranks": len(placement), "bytes": count * pieces * dtype.itemsize, **call}
    gpus = _gpu_placement(given)
    if len(set(placement)) == 1:
        if given.size > _LONGEST_ON_GPUS:
            raise InvalidArgumentError(
                f"plan: --size is {format_size(given.size)}, but the limit on the GPUs of one host"
                f" is {format_size(_LONGEST_ON_GPUS)}"
            )
        flags = ["registered"] * (gpus == "thread_graphs" or given.registered)
        flags += ["graph"] * given.graph
        answer = _ask_planner(given, *call.values(), "gpus", len(placement), gpus, *flags)
        return {**facts, "topology": given.topology, **answer}
    where = "cpu" if given.device == "cpu" else gpus
    answer = _ask_planner(given, *call.values(), given.rank, where, given.network, *placement)
    return {**facts, "rank": given.rank, "device": given.device, "network": given.network, **answer}


def run(given: argparse.Namespace) -> int:
    try:
        plan = _make_plan(given)
    except InvalidArgumentError as error:
        print(f"allfold {error}", file=sys.stderr)
        return 2
    lines = lines_across_hosts if "hosts" in plan else lines_on_gpus
    print(json.dumps(plan) if given.json else "\n".join(lines(plan)))
    return 0
