"""Times DDP, FSDP2 and decode steps on simulated hosts, with each library in turn.

    python bindings/torch/step_benchmark.py --device cuda --mps --nccl /path/to/libnccl.so.2

A process can hold only one libnccl.so.2, so each library has ranks of its own, from step_ranks.py.
All start together, and then take short turns while the others sleep. See docs/benchmarks.md.
"""

import argparse
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import allfold
from allfold._paths import NCCL_LIBRARY
from allfold.bench import mps
from allfold.bench.hosts import format_layout, parse_layout
from allfold.bench.jobs import SOCKET_THREADS
from allfold.bench.machine import Machine

Json = dict[str, Any]

#: The steps in a turn.
WORKLOADS = {"ddp": 4, "fsdp": 4, "decode": 40}
#: The back end of torch.distributed that each library serves.
BACKENDS = {
    "none": "",
    "gloo": "gloo",
    "nccl": "nccl",
    "nccl-tuned": "nccl",
    "allfold-nccl": "nccl",
    "allfold": "allfold",
}
DEFAULT_LIBRARIES = {
    "cpu": ["none", "gloo", "allfold"],
    "cuda": ["none", "nccl", "nccl-tuned", "allfold-nccl", "allfold"],
}
#: The first start also compiles Allfold's back end.
SECONDS_TO_START = 300


class RanksError(Exception):
    pass


class Ranks:
    """One library's ranks. They answer each line of JSON with another."""

    def __init__(self, library: str, job: Json, variables: dict[str, str]) -> None:
        self.library = library
        self._process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("step_ranks.py"), json.dumps(job)],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def answer(self, seconds: float) -> list[Json]:
        """Each rank's answer."""
        output = self._process.stdout
        if not select.select([output], [], [], seconds)[0]:
            raise RanksError(f"{self.library} gave no answer in {seconds:g} s")
        if not (line := output.readline()):
            raise RanksError(f"a rank of {self.library} failed")
        return json.loads(line)

    def ask(self, seconds: float, **request: object) -> list[Json]:
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self.answer(seconds)

    def dismiss(self) -> None:
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def end(self, seconds: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        if self._process.returncode != 0:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def variables_for(library: str, nccl: str | None) -> dict[str, str]:
    preloads = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    preloads = [name for name in preloads if "libnccl" not in name]
    if library == "allfold-nccl":
        preloads.append(str(NCCL_LIBRARY.resolve()))
    elif BACKENDS[library] == "nccl" and nccl:
        preloads.append(os.path.abspath(nccl))
    tuning = SOCKET_THREADS if library == "nccl-tuned" else {}
    return {"LD_PRELOAD": ":".join(preloads), "OMP_NUM_THREADS": "1", **tuning}


def check_outcome(library: str, answers: list[Json]) -> None:
    """Communication must have left the same finite values on all ranks."""
    if not all(answer["finite"] for answer in answers):
        raise RanksError(f"{library} gave values that are not finite")
    if library != "none" and len({answer["checksum"] for answer in answers}) != 1:
        raise RanksError(f"{library} left the ranks with different values")


def measure(workload: str, running: list[Ranks], given: argparse.Namespace) -> dict[str, Json]:
    """Each library's times. One that fails is reported, and removed from `running`."""
    turns: dict[str, list[list[Json]]] = {ranks.library: [] for ranks in running}
    steps = given.steps or WORKLOADS[workload]
    for stage in ("prepare", *("time",) * given.rounds, "finish"):
        for ranks in list(running):
            try:
                answers = ranks.ask(given.timeout, stage=stage, workload=workload, steps=steps)
                if stage == "time":
                    turns[ranks.library].append(answers)
                elif stage == "finish":
                    check_outcome(ranks.library, answers)
            except RanksError as error:
                print(f"{workload}: {error}", file=sys.stderr)
                ranks.end()
                running.remove(ranks)
                del turns[ranks.library]
        # No library always follows the same one.
        running.reverse()

    times = {
        library: [max(answer["ms"] for answer in turn) for turn in own]
        for library, own in turns.items()
    }
    peer = times.get("nccl" if given.device == "cuda" else "gloo")
    results = {}
    for library in filter(times.__contains__, given.libraries):
        cpu = (sum(answer["cpu_ms"] for answer in turn) for turn in turns[library])
        ratios = [a / b for a, b in zip(peer, times[library], strict=True)] if peer else []
        results[library] = {
            "time_ms": statistics.median(times[library]),
            "cpu_ms": statistics.median(cpu),
            "ratio": statistics.median(ratios) if ratios else None,
            "rounds_ms": times[library],
        }
    return results


def cell(library: str, result: Json) -> str:
    ratio = f"{result['ratio']:.2f}×, " if result["ratio"] else ""
    return f"{library} {result['time_ms']:.2f} ms ({ratio}CPU {result['cpu_ms']:.0f})"


def run(given: argparse.Namespace, report: Json, stack: ExitStack) -> None:
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    shared = stack.enter_context(mps.private_daemon()) if given.mps else {}
    started = []
    for library in given.libraries:
        job = {
            "library": library,
            "backend": BACKENDS[library],
            "device": given.device,
            "hosts": given.simulate_hosts,
            "store": f"{folder}/{library}",
        }
        started.append(Ranks(library, job, shared | variables_for(library, given.nccl)))
        stack.callback(started[-1].end)
    running = []
    for ranks in started:
        try:
            facts = ranks.answer(SECONDS_TO_START)[0]
        except RanksError as error:
            print(f"start: {error}", file=sys.stderr)
            ranks.end()
        else:
            report |= facts
            running.append(ranks)
    for workload in given.workloads:
        results = report["results"][workload] = measure(workload, running, given)
        print(f"{workload:7}", *(cell(*each) for each in results.items()), sep="  ", flush=True)
    report["passed"] = len(running) == len(started)
    for ranks in running:
        ranks.dismiss()
    for ranks in running:
        ranks.end(seconds=5)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="the CPU runs tiny models")
    add("--simulate-hosts", type=parse_layout, default="2x2", metavar="LAYOUT", help="2x2")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--libraries", nargs="+", choices=BACKENDS, help="default: all for the device")
    add("--nccl", metavar="LIBRARY", help="NVIDIA's libnccl.so.2, in place of PyTorch's copy")
    add("--mps", action="store_true", help="run under a private CUDA MPS daemon")
    add("--rounds", type=int, default=5, help="turns of each library (5)")
    add("--steps", type=int, help="in a turn (4 of training, 40 of decode)")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for a turn (60)")
    add("--json", metavar="FILE", help="for docs/update_benchmarks.py")
    given = parser.parse_args()
    given.libraries = list(dict.fromkeys(given.libraries or DEFAULT_LIBRARIES[given.device]))
    if unfit := set(given.libraries) - set(DEFAULT_LIBRARIES[given.device]):
        parser.error(f"{', '.join(sorted(unfit))} cannot run with --device {given.device}")
    if given.rounds < 1 or (given.steps is not None and given.steps < 1):
        parser.error("--rounds and --steps must be at least 1")
    if given.nccl and not os.path.isfile(given.nccl):
        parser.error(f"--nccl: there is no file {given.nccl}")
    return given


def main() -> int:
    given = parse_arguments()
    # Being told to end must unwind too, or the ranks would stay behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report: Json = {
        "allfold_version": allfold.__version__,
        "machine": asdict(Machine()),
        "layout": format_layout(given.simulate_hosts),
        "passed": False,
        "results": {},
    }
    try:
        with ExitStack() as stack:
            run(given, report, stack)
    finally:
        if given.json:
            Path(given.json).write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
