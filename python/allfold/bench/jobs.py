"""A job is one run of the worker, whose ranks hold Allfold and at most one peer."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from allfold.bench import mpi, ucc, worker
from allfold.bench.errors import RefusedError
from allfold.bench.settings import Settings

TUNED_NCCL = "nccl-tuned"
#: NCCL reads these once in a process, so NCCL with them is a peer of its own.
SOCKET_THREADS = {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "2"}


@dataclass(frozen=True)
class BenchJob:
    #: "mpi", "ucc", "nccl", "nccl-tuned", "gloo" or "none".
    kind: str = "none"
    library: str = ""
    #: Given if the worker cannot find it out.
    version: str = ""
    program: list[str] = field(default_factory=lambda: [worker.PROGRAM])
    #: The MPI whose launcher starts the ranks. Otherwise the worker starts them, or is one.
    launcher: mpi.Mpi | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def arguments(self, settings: Settings, starts_ranks: bool) -> list[str]:
        kind = "nccl" if self.kind == TUNED_NCCL else self.kind
        peer = f"{kind}={self.library}" if self.library else kind
        ranks = ["--ranks", str(settings.ranks)] if starts_ranks else []
        return [*settings.worker_arguments(), "--against", peer, *ranks]

    @contextmanager
    def command(self, settings: Settings) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The command line and its variables, which are good while the context lasts."""
        starts_ranks = not (self.launcher or settings.launcher)
        words = [*self.program, *self.arguments(settings, starts_ranks)]
        if not self.launcher:
            yield words, self.environment
        elif settings.simulate_hosts:
            with self.launcher.on_simulated_hosts(settings.hosts or []) as (start, variables):
                yield [*start, *words], self.environment | variables
        else:
            yield [*self.launcher.command(settings.ranks), *words], self.environment

    def dry_run(self, settings: Settings) -> worker.Plan:
        return worker.dry_run(self.arguments(settings, starts_ranks=True))


def _is_oversubscribed(settings: Settings) -> bool:
    return settings.ranks > len(os.sched_getaffinity(0))


def _mpi_jobs(where: str, settings: Settings) -> list[BenchJob]:
    if settings.launcher:
        library = where if mpi.is_library(where) else mpi.find(where)[0].library
        return [BenchJob("mpi", library)]
    oversubscribed = _is_oversubscribed(settings)
    jobs = []
    for found in mpi.find(where):
        if oversubscribed and found.family is mpi.Family.MPICH:
            print(
                f"allfold bench: leaving out {found.launcher}: MPICH does not give up its core, "
                "so it is no fair peer when ranks outnumber cores",
                file=sys.stderr,
            )
            continue
        if settings.simulate_hosts and not found.can_simulate_hosts:
            print(
                f"allfold bench: leaving out {found.launcher}: only Open MPI 4 can be made to "
                "use TCP between simulated hosts and shared memory within them",
                file=sys.stderr,
            )
            continue
        environment = found.environment(oversubscribed, settings.simulate_hosts)
        jobs.append(BenchJob("mpi", found.library, launcher=found, environment=environment))
    return jobs


def _ucc_job(where: str, settings: Settings) -> BenchJob:
    if settings.launcher or settings.simulate_hosts or settings.ranks == 1:
        raise RefusedError("--against: ucc needs 2 ranks or more on one host, and no launcher")
    found = next((each for each in mpi.find(where) if each.family is mpi.Family.OPEN_MPI), None)
    if found is None:
        raise RefusedError(f"--against: ucc needs Open MPI, and {where or 'the PATH'} has none")
    environment = ucc.environment(found, _is_oversubscribed(settings))
    ucc.check(found, environment)
    return BenchJob("ucc", found.library, launcher=found, environment=environment)


def _nccl_job(where: str) -> BenchJob:
    """Without a path, takes the NCCL of this Python's packages, or else the system's."""
    path = Path(where).expanduser()
    if not where:
        folders = [Path(entry, "nvidia", "nccl", "lib") for entry in sys.path]
    elif path.is_dir():
        folders = [path / "lib", path]
    else:
        return BenchJob("nccl", str(path.absolute()) if path.exists() else where)
    files = [file.absolute() for folder in folders for file in folder.glob("libnccl.so.2")]
    if where and not files:
        raise RefusedError(f"--against: there is no libnccl.so.2 in {where}")
    return BenchJob("nccl", str(files[0]) if files else "")


def _gloo_job(settings: Settings) -> BenchJob:
    if importlib.util.find_spec("torch") is None:
        raise RefusedError("--against gloo needs PyTorch: pip install torch")
    defaults = {"OMP_NUM_THREADS": "1"} | (
        {} if settings.spans_hosts and not settings.simulate_hosts else {"GLOO_SOCKET_IFNAME": "lo"}
    )
    return BenchJob(
        "gloo",
        version=f"Gloo in PyTorch {importlib.metadata.version('torch')}",
        program=[sys.executable, str(Path(__file__).with_name("gloo_worker.py")), worker.LIBRARY],
        environment={name: os.environ.get(name, value) for name, value in defaults.items()},
    )


def _jobs_for(peer: str, settings: Settings) -> list[BenchJob]:
    kind, _, where = peer.strip().partition("=")
    if kind.lower() == "mpi":
        return _mpi_jobs(where, settings)
    if kind.lower() == "ucc":
        return [_ucc_job(where, settings)]
    if kind.lower() == "nccl":
        return [_nccl_job(where)]
    if kind.lower().replace("_", "-") == TUNED_NCCL:
        if not settings.spans_hosts:
            raise RefusedError(f"--against: {TUNED_NCCL} differs from nccl only across hosts")
        environment = {name: os.environ.get(name, value) for name, value in SOCKET_THREADS.items()}
        return [replace(_nccl_job(where), kind=TUNED_NCCL, environment=environment)]
    if kind.lower() == "gloo" and not where:
        return [_gloo_job(settings)]
    raise RefusedError(
        f"--against: {peer!r} is not mpi[=PATH], ucc[=PATH], nccl[=PATH], "
        f"{TUNED_NCCL}[=PATH] or gloo"
    )


def plan_jobs(against: list[str], settings: Settings) -> list[BenchJob]:
    """One job for each distinct peer that `--against` names."""
    if not against:
        return [BenchJob()]
    named = [job for peer in ",".join(against).split(",") for job in _jobs_for(peer, settings)]
    jobs = list({(job.kind, os.path.realpath(job.library)): job for job in named}.values())
    if not jobs:
        raise RefusedError("--against: no peer is left")
    # An MPI's launcher lets each rank initialise it once.
    if settings.launcher and sum(job.kind == "mpi" for job in jobs) > 1:
        raise RefusedError(f"--against: under {settings.launcher}, name one MPI")
    return jobs
