"""A run's findings. These fields are the JSON format: add to them, but never change one."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timezone

from allfold.bench.jobs import TUNED_NCCL, BenchJob
from allfold.bench.machine import Gpu, Machine
from allfold.bench.settings import Settings
from allfold.bench.worker import Record

FORMAT = "allfold-bench"
FORMAT_VERSION = 1
#: The collectives whose larger buffer holds a piece for each rank.
IN_PIECES = ("reduce_scatter", "all_gather", "gather", "scatter", "all_to_all")


@dataclass(frozen=True)
class Call:
    collective: str
    dtype: str | None
    op: str | None
    root: int | None
    pairs: list[list[int]] | None
    in_place: bool
    bytes: int
    count: int

    def bus_factor(self, ranks: int) -> float:
        """What nccl-tests multiplies the algorithm's bandwidth by."""
        if self.collective == "all_reduce":
            return 2 * (ranks - 1) / ranks
        if self.collective in IN_PIECES:
            return (ranks - 1) / ranks
        return 1


@dataclass(frozen=True)
class Rounding:
    elements: int
    inexact: int
    size_dependent: int


@dataclass(frozen=True)
class Receiver:
    rank: int
    messages: int
    time_us: float
    gb_per_s: float


@dataclass
class Timing:
    time_us: float
    p99_us: float
    algbw_gb_per_s: float
    busbw_gb_per_s: float
    calls_per_batch: int
    batches: int
    algorithm: str | None = None
    protocol: str | None = None
    checked: int | None = None
    wrong: int | None = None
    rounding: Rounding | None = None
    receivers: list[Receiver] | None = None
    #: How long an eager GPU call holds its caller.
    caller_us: float | None = None
    #: Across hosts, the CPU time of a call on all ranks together: on all threads, and without
    #: the calling ones.
    cpu_us: float | None = None
    background_cpu_us: float | None = None


@dataclass(frozen=True)
class Ratio:
    median: float
    lower_quartile: float
    upper_quartile: float


@dataclass(frozen=True)
class Peer:
    name: str
    kind: str
    library: str | None
    environment: dict[str, str]
    set_up_us: float | None = None


@dataclass(frozen=True)
class Comparison:
    #: An index into the report's peers.
    peer: int
    timing: Timing
    allfold_time_us: float
    floor_us: float | None
    ratio: Ratio


@dataclass
class Measurement:
    call: Call
    allfold: Timing
    comparisons: list[Comparison] = field(default_factory=list)


def _gb_per_s(size: int, time_us: float) -> float:
    return float(f"{size / time_us / 1e3:.6g}")


def _timing(record: Record, call: Call, ranks: int) -> Timing:
    fields = dict(record)
    if rounding := fields.get("rounding"):
        fields["rounding"] = Rounding(**rounding)
    if times := fields.pop("rank_times_us", None):
        messages = Counter(receiver for _, receiver in call.pairs or ())
        fields["receivers"] = [
            Receiver(rank, count, times[rank], _gb_per_s(count * call.bytes, times[rank]))
            for rank, count in sorted(messages.items())
        ]
    algbw = _gb_per_s(call.bytes, record["time_us"])
    busbw = float(f"{algbw * call.bus_factor(ranks):.6g}")
    return Timing(algbw_gb_per_s=algbw, busbw_gb_per_s=busbw, **fields)


def _allfold_variables() -> dict[str, str]:
    """Leaves out the launcher's, and the two that admit whoever holds them to the job."""
    left_out = {
        "ALLFOLD_ID",
        "ALLFOLD_SECRET",
        "ALLFOLD_SIZE",
        "ALLFOLD_RANK",
        "ALLFOLD_LOCAL_RANK",
    }
    names = {name for name in os.environ if name.startswith("ALLFOLD_")} - left_out
    return {name: os.environ[name] for name in sorted(names)}


@dataclass
class Report:
    allfold_version: str
    settings: Settings
    created: str = field(
        default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds")
    )
    machine: Machine = field(default_factory=Machine)
    environment: dict[str, str] = field(default_factory=_allfold_variables)
    #: Whether everything was measured and every result of Allfold's was right.
    passed: bool = False
    #: How long Allfold's communicator took to make, in the first job.
    set_up_us: float | None = None
    peers: list[Peer] = field(default_factory=list)
    results: list[Measurement] = field(default_factory=list)

    def add_set_up(self, job: BenchJob, record: Record) -> None:
        self.machine.instruction_set = record["allfold"]["instruction_set"]
        self.set_up_us = self.set_up_us or record["allfold"]["set_up_us"]
        self.machine.gpu = Gpu(**record["gpu"]) if "gpu" in record else None
        if (peer := record.get("peer")) is not None:
            # MPICH gives "MPICH Version:   5.0.2", and Open MPI "Open MPI v5.0.11".
            # Intel's says "Intel(R) MPI Library 2021.19.2 for Linux* OS".
            version = peer.get("version", job.version).replace("MPI v", "MPI ")
            name = " ".join(re.sub(r"Version:|\(R\)| Library| for Linux\* OS", "", version).split())
            if job.kind == TUNED_NCCL:
                name += " with socket threads"
            environment = job.environment | peer.get("environment", {})
            # Each size is compared with the best peer of a kind, and UCC competes with the MPIs.
            kind = "mpi" if job.kind == "ucc" else job.kind
            self.peers.append(
                Peer(name, kind, peer.get("library"), environment, peer.get("set_up_us"))
            )

    def add_result(self, index: int, record: Record) -> None:
        """Every job makes the same calls. The first gives Allfold's times; all count its errors."""
        call = Call(**record["call"])
        ours = _timing(record["allfold"], call, self.settings.ranks)
        if index == len(self.results):
            self.results.append(Measurement(call, ours))
        elif ours.checked is not None and ours.wrong is not None:
            kept = self.results[index].allfold
            kept.checked = (kept.checked or 0) + ours.checked
            kept.wrong = (kept.wrong or 0) + ours.wrong
        if "peer" in record:
            theirs = _timing(record["peer"], call, self.settings.ranks)
            ratio = Ratio(**record["ratio"])
            self.results[index].comparisons.append(
                Comparison(len(self.peers) - 1, theirs, ours.time_us, record["floor_us"], ratio)
            )
