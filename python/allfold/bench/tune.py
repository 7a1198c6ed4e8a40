"""`allfold tune` from start to end."""

import argparse
import math
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import allfold
from allfold._limits import MOST_RANKS
from allfold.bench import crossovers, mps, worker
from allfold.bench.command import check_writable
from allfold.bench.crossovers import Fit, Medium
from allfold.bench.errors import RefusedError
from allfold.bench.machine import Machine
from allfold.bench.progress import Progress
from allfold.bench.settings import simulated_hosts
from allfold.bench.sizes import format_size

FORMAT_VERSION = 1

#: Shared among the numbers of ranks. They take about a minute.
_ALL_ROUNDS = 60
#: On one host, a GPU's times hardly drift.
_GPU_ROUNDS = 5
_MOST_RANKS = 64
#: Two runs of one choice differ by about this much.
_NOISE = 0.02
#: These would change the choice that the others are measured against.
_UNSET = {"ALLFOLD_TUNING": "", "ALLFOLD_ALGORITHM": "", "ALLFOLD_PROTOCOL": ""}
#: Zero-copy cannot be forced, so it gets a second run with this file, beside `_BASELINE`.
_ALWAYS_ZERO_COPY = "format = 1\n[cuda]\nlend_from = always\n"
_BASELINE = "two_shot/simple"


@dataclass
class _Run:
    """The measurements for one section."""

    medium: Medium
    ranks: int
    hardware: str = ""
    times: dict[int, dict[str, float]] = field(default_factory=dict)


def _hardware(set_up: worker.Record) -> str:
    if gpu := set_up.get("gpu"):
        return f"{gpu['count']} x {gpu['name']}{' under MPS' * gpu['mps']}"
    machine = Machine()
    return f"{machine.cores} cores of {machine.cpu}"


def _rank_counts(given: argparse.Namespace, launch: worker.Plan) -> list[int]:
    counts: list[int] = list(dict.fromkeys(given.ranks or ()))
    if hosts := simulated_hosts(given, launch, counts):
        return [len(hosts)]
    if launch.ranks > 1:
        if counts not in ([], [launch.ranks]) or given.threads or given.mps:
            raise RefusedError(f"-n, --threads and --mps cannot be used under {launch.launcher}")
        return [launch.ranks]
    if counts and min(counts) < 2:
        raise RefusedError(f"-n is {min(counts)}, but a collective needs 2 ranks to be tuned")
    if counts and max(counts) > MOST_RANKS:
        raise RefusedError(f"-n is {max(counts)}, but the limit is {MOST_RANKS}")
    if given.device == "cpu":
        return counts or sorted({2, 4, 8, max(min(Machine().cores, _MOST_RANKS), 2)})
    gpus = allfold.gpu_count() if given.device == "cuda" else 1
    return counts or ([2, 4] if gpus < 2 else sorted({min(count, gpus) for count in (2, 4, 8)}))


def _command(given: argparse.Namespace, run: _Run, rounds: int, hosts: list[int]) -> list[str]:
    on_gpu = given.device != "cpu"
    options = {
        "--device": given.device,
        "--datatype": "bfloat16" if on_gpu else "float32",
        "--sizes": ",".join(map(str, run.medium.sizes())),
        "--placement": "out",
        "--buffers": "allocator" if run.medium in (crossovers.CPU, crossovers.CUDA) else "ordinary",
        "--rounds": rounds,
    }
    words = [str(word) for option in options.items() for word in option]
    if hosts:
        words += ["--host-of-rank", ",".join(map(str, hosts))]
    if given.simulate_hosts or not hosts:
        words += ["--ranks", str(run.ranks), "--bind"]
    words += ["--simulate-hosts"] * bool(given.simulate_hosts)
    # In a graph, the launch does not hide the differences between kernels.
    words += ["--graph"] * on_gpu + ["--threads"] * given.threads
    return [worker.PROGRAM, "all_reduce", *words]


def _measure(
    run: _Run, command: list[str], environment: dict[str, str], progress: Progress
) -> None:
    def results(choices: Sequence[str], more: dict[str, str]) -> Iterator[worker.Record]:
        words = [*command, "--rivals", ",".join(choices)]
        with closing(worker.records(words, environment | more)) as records:
            for record in records:
                if record["record"] == "set_up":
                    run.hardware = _hardware(record)
                else:
                    progress.advance(f"{run.ranks} ranks, {format_size(record['call']['bytes'])}")
                    yield record

    for record in results(run.medium.choices, {}):
        ratios = {rival["forced"]: rival["ratio"]["median"] for rival in record["rivals"]}
        run.times[record["call"]["bytes"]] = ratios
    if run.medium is not crossovers.CUDA:
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".tuning") as file:
        file.write(_ALWAYS_ZERO_COPY)
        file.flush()
        zero_copy = list(results([_BASELINE], {"ALLFOLD_TUNING": file.name}))
    if all(record["allfold"]["protocol"] == "direct" for record in zero_copy):
        for record in zero_copy:
            times = run.times[record["call"]["bytes"]]
            times[crossovers.ZERO_COPY] = times[_BASELINE] / record["rivals"][0]["ratio"]["median"]


def _format_threshold(size: float) -> str:
    return "always" if size == math.inf else format_size(int(size)) if size else "never"


def section(medium: Medium, ranks: int, fit: Fit) -> Iterator[str]:
    yield f"[{medium.name}, {ranks} ranks]  # {fit.gain:.2f} times the speed of the defaults"
    # The defaults can change the algorithm more than once, which these cannot.
    keeps_defaults = fit.gain < 1 - _NOISE
    for name, size in fit.thresholds.items():
        yield f"{'# ' * keeps_defaults}{name} = {_format_threshold(size)}"


def _text(runs: list[_Run], threads: bool) -> str:
    lines = [
        f"# Written by allfold tune {allfold.__version__} on {date.today()}, for ranks as "
        f"{'threads' if threads else 'processes'}",
        f"# on {runs[0].hardware}. Name this file in ALLFOLD_TUNING.",
        f"format = {FORMAT_VERSION}",
    ]
    for run in runs:
        fit = crossovers.fit(run.times, run.medium, run.ranks, zero_copy_on_any_buffer=threads)
        lines += ["", *section(run.medium, run.ranks, fit)]
    return "\n".join(lines) + "\n"


def tune(given: argparse.Namespace) -> None:
    on_gpu = given.device != "cpu"
    if given.mps and not on_gpu:
        raise RefusedError("--mps needs --device cuda")
    if given.threads and on_gpu:
        raise RefusedError("--threads is for the CPU; GPUs are tuned with processes")
    os.environ.update(_UNSET)
    launch = worker.dry_run([])
    counts = _rank_counts(given, launch)
    if launch.rank == 0:
        check_writable("--output", given.output)
    hosts = given.simulate_hosts or worker.find_hosts(launch)
    medium = crossovers.medium_of(on_gpu, spans_hosts=any(hosts))
    runs = [_Run(medium, count) for count in counts]
    on_one_hosts_gpus = medium is crossovers.CUDA
    rounds = given.rounds or (
        _GPU_ROUNDS if on_one_hosts_gpus else max(_ALL_ROUNDS // len(runs), 9)
    )
    results = len(runs) * len(medium.sizes()) * (1 + on_one_hosts_gpus)
    with ExitStack() as stack:
        progress = stack.enter_context(closing(Progress(results)))
        environment = stack.enter_context(mps.private_daemon()) if given.mps else {}
        for run in runs:
            _measure(run, _command(given, run, rounds, hosts), environment, progress)
    if launch.rank == 0:
        text = _text(runs, given.threads)
        print(text, end="")
        if given.output != "-":
            Path(given.output).write_text(text, encoding="utf-8")
            print(f"\n# export ALLFOLD_TUNING={shlex.quote(os.path.abspath(given.output))}")
