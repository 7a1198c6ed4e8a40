"""What to measure, with every default filled in."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from allfold.bench import pairs
from allfold.bench.errors import RefusedError
from allfold.bench.sizes import sweep
from allfold.bench.worker import Plan, find_hosts

_MATRIX_SIZE = 2**20


@dataclass(frozen=True)
class Settings:
    """The fields are those of `settings` in the JSON report."""

    collectives: list[str]
    dtypes: list[str]
    ops: list[str]
    sizes: list[int]
    root: int
    pair_lists: list[pairs.Pairs]
    matrix: bool
    placement: str
    buffers: str
    rotate: int
    algorithm: str
    protocol: str
    relaxed: bool
    ranks: int
    launcher: str | None
    #: Under a launcher or with simulated hosts, each rank's host.
    hosts: list[int] | None
    threads: bool
    device: str
    graph: bool
    iters: int | None
    batches: int | None
    warmup_iters: int
    rounds: int
    check: bool
    timeout: int
    kernel_between: bool = False
    simulate_hosts: bool = False

    @property
    def spans_hosts(self) -> bool:
        return any(self.hosts or ())

    def worker_arguments(self) -> list[str]:
        """All but those that say who starts the ranks."""
        options = {
            "--datatype": _joined(self.dtypes),
            "--op": _joined(self.ops),
            "--sizes": _joined(self.sizes),
            "--root": self.root,
            "--placement": self.placement,
            "--buffers": self.buffers,
            "--rotate": self.rotate,
            "--algorithm": self.algorithm,
            "--protocol": self.protocol,
            "--host-of-rank": _joined(self.hosts) if self.hosts else None,
            "--device": self.device,
            "--iters": self.iters,
            "--batches": self.batches,
            "--warmup-iters": self.warmup_iters,
            "--rounds": self.rounds,
            "--timeout": self.timeout,
        }
        switches = {
            "--threads": self.threads,
            "--bind": self.launcher is None,
            "--simulate-hosts": self.simulate_hosts,
            "--graph": self.graph,
            "--kernel-between": self.kernel_between,
            "--relaxed": self.relaxed,
            "--no-check": not self.check,
        }
        words = [_joined(self.collectives), *(name for name, on in switches.items() if on)]
        for name, value in options.items():
            words += [] if value is None else [name, str(value)]
        for messages in self.pair_lists:
            words += ["--pairs", _joined(chain(*messages))]
        return words


def _joined(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _sizes(given: argparse.Namespace, on_gpu: bool) -> list[int]:
    first, last = (2**10, 2**28) if on_gpu else (8, 2**26)
    if given.matrix:
        first = last = given.minbytes or given.maxbytes or _MATRIX_SIZE
    first = given.minbytes or min(first, given.maxbytes or first)
    return sweep(first, given.maxbytes or max(first, last), given.stepfactor, given.stepbytes)


def _pair_lists(given: argparse.Namespace, ranks: int, hosts: list[int]) -> list[pairs.Pairs]:
    if given.matrix:
        return pairs.each_link(ranks)
    if given.pairs:
        return [pairs.explicit(given.pairs, ranks)]
    if given.ranks_per_host:
        return [pairs.across_hosts(given.ranks_per_host, ranks)]
    return [pairs.to_next_host(hosts) if any(hosts) else pairs.neighbours(ranks)]


def simulated_hosts(given: argparse.Namespace, launch: Plan, counts: list[int]) -> list[int]:
    """Each rank's host under `--simulate-hosts`, or nothing. `counts` is what `-n` gave."""
    hosts: list[int] = given.simulate_hosts or []
    if hosts and launch.ranks > 1:
        raise RefusedError(f"--simulate-hosts cannot be used under {launch.launcher}")
    if hosts and given.threads:
        raise RefusedError("--simulate-hosts needs ranks as processes")
    if hosts and counts not in ([], [len(hosts)]):
        raise RefusedError(f"-n is {_joined(counts)}, but --simulate-hosts has {len(hosts)} ranks")
    return hosts


def resolve(given: argparse.Namespace, launch: Plan) -> Settings:
    """`launch` says which job this process is part of."""
    launched = launch.ranks > 1
    simulated = simulated_hosts(given, launch, [given.ranks] if given.ranks else [])
    ranks = launch.ranks if launched else given.ranks or len(simulated) or 2
    if launched and given.ranks not in (None, ranks):
        raise RefusedError(f"-n is {given.ranks}, but {launch.launcher} started {ranks} ranks")
    if launched and (given.threads or given.mps):
        raise RefusedError(f"--threads and --mps cannot be used under {launch.launcher}")

    has_pattern = given.matrix or given.pairs or given.ranks_per_host
    collectives = given.collectives or ["sendrecv" if has_pattern else "all_reduce"]
    if has_pattern and "sendrecv" not in collectives:
        raise RefusedError("--pairs, --ranks-per-host and --matrix are for sendrecv")
    on_gpu = given.device != "cpu"
    if given.mps and not on_gpu:
        raise RefusedError("--mps needs --device cuda")
    hosts = simulated or find_hosts(launch, given.timeout)

    return Settings(
        collectives=collectives,
        dtypes=given.datatype or ["bfloat16" if on_gpu else "float32"],
        ops=given.op,
        sizes=_sizes(given, on_gpu),
        root=given.root,
        pair_lists=_pair_lists(given, ranks, hosts) if "sendrecv" in collectives else [],
        matrix=given.matrix,
        placement=given.placement,
        buffers=given.buffers,
        rotate=given.rotate,
        algorithm=given.algorithm,
        protocol=given.protocol,
        relaxed=given.relaxed,
        ranks=ranks,
        launcher=launch.launcher if launched else None,
        hosts=hosts or None,
        threads=given.threads,
        device=given.device,
        graph=given.cudagraph != 0,
        iters=given.iters,
        batches=given.cudagraph or None,
        warmup_iters=given.warmup_iters,
        rounds=given.rounds,
        check=given.check != 0,
        timeout=given.timeout,
        kernel_between=given.kernel_between,
        simulate_hosts=bool(simulated),
    )
