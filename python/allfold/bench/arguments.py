"""The command line."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TypeVar

from allfold._limits import MOST_RANKS
from allfold.bench.hosts import parse_layout
from allfold.bench.pairs import parse_numbers
from allfold.bench.sizes import parse_size

T = TypeVar("T")

_MOST_REPEATS = 10_000
_LONGEST_TIMEOUT = 1_000_000

COLLECTIVES = [
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "all_gather",
    "gather",
    "scatter",
    "broadcast",
    "all_to_all",
    "sendrecv",
    "barrier",
]
# Other spellings, nccl-tests' among them, without their underscores.
_ALIASES = {name.replace("_", ""): name for name in COLLECTIVES} | {
    "bcast": "broadcast",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
    "fp64": "float64",
    "e4m3": "float8_e4m3",
    "f8e4m3": "float8_e4m3",
    "float8e4m3fn": "float8_e4m3",
    "e5m2": "float8_e5m2",
    "f8e5m2": "float8_e5m2",
    "mulsum": "premul_sum",
    "band": "bit_and",
    "bor": "bit_or",
    "bxor": "bit_xor",
}


def library_name(text: str) -> str:
    """A collective, type or operator by its name in the C++ library."""
    name = text.strip().lower().replace("-", "_")
    return _ALIASES.get(name.replace("_", ""), name)


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(map(library_name, text.split(","))))


def _collectives(text: str) -> list[str]:
    names = _names(text)
    return COLLECTIVES if names == ["all"] else names


def _explained(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Makes argparse show the reason for a refusal."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _between(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return convert


def _factor(text: str) -> float:
    if not 1 < float(text) < 2**48:
        raise ValueError(f"{text!r} is not a factor above 1 and below 2^48")
    return float(text)


def _add_placement(add: Callable[..., object]) -> None:
    add("--device", type=str.lower, default="cpu", help="cpu (default), cuda or cuda:INDEX")
    add("--threads", action="store_true", help="run the ranks as threads of one process")
    add("--mps", action="store_true", help="run under a private CUDA MPS daemon")
    add(
        "--simulate-hosts",
        type=_explained(parse_layout),
        metavar="LAYOUT",
        help="divide this machine into hosts, such as 2x4 or 3+1 ranks, with TCP between them",
    )


def _add_ranks(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("ranks").add_argument
    add(
        "-n",
        "--ranks",
        type=_between(1, MOST_RANKS),
        metavar="N",
        help="default: a launcher's, or else 2",
    )
    _add_placement(add)
    add(
        "--timeout",
        type=_between(1, _LONGEST_TIMEOUT),
        default=60,
        metavar="SECONDS",
        help="for one step (60)",
    )


def _add_calls(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("calls")
    add = group.add_argument
    size = _explained(parse_size)
    add("-b", "--minbytes", type=size, metavar="SIZE", help="first size (8; on a GPU, 1K)")
    add("-e", "--maxbytes", type=size, metavar="SIZE", help="last size (64M; on a GPU, 256M)")
    step = group.add_mutually_exclusive_group().add_argument
    step("-f", "--stepfactor", type=_explained(_factor), default=2, metavar="X", help="default: 2")
    step("-i", "--stepbytes", type=size, metavar="SIZE", help="add this in place of multiplying")
    add(
        "-d",
        "--datatype",
        "--dtype",
        type=_names,
        metavar="TYPE,...",
        help="or all (float32; on a GPU, bfloat16)",
    )
    add("-o", "--op", type=_names, default=["sum"], metavar="OP,...", help="or all (sum)")
    add(
        "-r",
        "--root",
        type=_between(0, MOST_RANKS - 1),
        default=0,
        metavar="RANK",
        help="default: 0",
    )
    add(
        "--placement",
        choices=["out", "in", "both"],
        default="both",
        help="out of place, in place or both (default)",
    )
    add(
        "--buffers",
        choices=["ordinary", "registered", "allocator"],
        default="ordinary",
        help="from malloc or cudaMalloc (default), the same but registered, or the library's own",
    )
    add(
        "--rotate",
        type=_between(1, _MOST_REPEATS),
        default=1,
        metavar="N",
        help="use N sets of buffers in turn",
    )
    add(
        "--algorithm",
        default="automatic",
        help="force one_shot, two_shot, general, multimem_one_shot or multimem_two_shot",
    )
    add("--protocol", default="automatic", help="force ll, ll128, simple or direct")
    add("--relaxed", action="store_true", help="relaxed mode, checked on sums that any order gives")


def _add_patterns(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "sendrecv", "By default, neighbours exchange; across hosts, each sends to the next host."
    )
    add = group.add_mutually_exclusive_group().add_argument
    numbers = _explained(parse_numbers)
    add("--pairs", type=numbers, metavar="FROM,TO,...", help="the messages, all sent at once")
    add("--ranks-per-host", type=numbers, metavar="N[,...]", help="send to the next host's rank")
    add("--matrix", action="store_true", help="measure every pair alone (at 1M, unless -b or -e)")


def _add_method(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("method").add_argument
    add(
        "--against",
        action="append",
        default=[],
        metavar="PEER",
        help="mpi[=PREFIX, LAUNCHER or LIBRARY], ucc[=the same, of an Open MPI], "
        "nccl[=LIBRARY], nccl-tuned[=LIBRARY] (with socket threads) or gloo; may be repeated",
    )
    add(
        "--iters",
        type=_between(1, _MOST_REPEATS),
        metavar="N",
        help="calls timed together (by size)",
    )
    add("--kernel-between", action="store_true", help="a small kernel on each rank between calls")
    add(
        "--rounds",
        type=_between(1, _MOST_REPEATS),
        default=9,
        metavar="N",
        help="turns of each contender (9)",
    )
    add(
        "-w",
        "--warmup-iters",
        "--warmup_iters",
        type=_between(0, _MOST_REPEATS),
        default=1,
        metavar="N",
        help="untimed calls after the first (1)",
    )
    add(
        "-c",
        "--check",
        type=_between(0, _MOST_REPEATS),
        default=1,
        metavar="0|1",
        help="check results (1)",
    )
    add(
        "-G",
        "--cudagraph",
        type=_between(0, _MOST_REPEATS),
        nargs="?",
        default=0,
        metavar="N",
        help="replay the calls from a CUDA graph, N times a round (by size)",
    )


def _add_output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    for option in ("--json", "--csv"):
        add(option, nargs="?", const="-", metavar="FILE", help="without FILE, replaces the tables")
    add("--plot", metavar="FILE.png", help="needs matplotlib")


def _run(arguments: argparse.Namespace) -> int:
    # Every command imports this module, and only this one needs the rest.
    from allfold.bench.command import bench, run

    return run("bench", lambda: bench(arguments))


def _run_tune(arguments: argparse.Namespace) -> int:
    from allfold.bench.command import run
    from allfold.bench.tune import tune

    return run("tune", lambda: tune(arguments))


def _add_tune(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "tune",
        help="measure this machine's crossovers and write a file for ALLFOLD_TUNING",
        description="Finds the sizes at which another algorithm or protocol becomes faster here.",
    )
    add = parser.add_argument
    add(
        "-n",
        "--ranks",
        type=_explained(parse_numbers),
        metavar="N,...",
        help="default: 2, 4, 8 and the number of cores; on GPUs, up to their number",
    )
    _add_placement(add)
    add(
        "--rounds",
        type=_between(1, _MOST_REPEATS),
        metavar="N",
        help="turns of each (a minute's worth; one host's GPUs: 5)",
    )
    add("-o", "--output", default="allfold.tuning", metavar="FILE", help="or - (allfold.tuning)")
    parser.set_defaults(run=_run_tune)


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the commands `bench` and `tune`."""
    parser = subparsers.add_parser(
        "bench",
        help="time and check collectives, alone or against MPI, UCC, NCCL or Gloo",
        description="Times collectives over a range of sizes and checks every result.",
    )
    parser.add_argument(
        "collectives",
        type=_collectives,
        nargs="?",
        metavar="COLLECTIVE,...",
        help=f"{', '.join(COLLECTIVES)} or all (default: all_reduce)",
    )
    for add_options in (_add_ranks, _add_calls, _add_patterns, _add_method, _add_output):
        add_options(parser)
    parser.set_defaults(run=_run)
    _add_tune(subparsers)
