"""Finds an MPI's launcher and library, and starts it the way that suits it."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import allfold
from allfold.bench.errors import RefusedError
from allfold.bench.hosts import ranks_on_each

_LAUNCHERS = ("mpirun", "mpiexec", "mpirun.openmpi", "mpirun.mpich")
#: Stands in for ssh. Open MPI lets the ranks of one daemon share memory, and names its files after
#: the machine, so each daemon needs folders of its own.
_LOCAL_AGENT = """
export TMPDIR="${0%/*}/$1"
export OMPI_MCA_btl_vader_backing_directory="$TMPDIR"
mkdir "$TMPDIR" && shift && exec sh -c "$*"
"""


#: MPIs allocate scratch memory in each long call. With these, glibc keeps its pages for the next.
_KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
#: Makes a waiting rank of Intel MPI give up its core at once.
_INTEL_YIELDS = {"I_MPI_WAIT_MODE": "1", "I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}


class Family(Enum):
    """Each value matches what that family's launcher prints for `--version`."""

    OPEN_MPI = "Open ?(MPI|RTE)"
    INTEL_MPI = r"Intel\(R\) MPI"
    MPICH = "HYDRA"


@dataclass(frozen=True)
class Mpi:
    launcher: Path
    library: str
    family: Family
    #: Whether it is Open MPI 4, the one that `on_simulated_hosts` is written for.
    can_simulate_hosts: bool

    def command(self, ranks: int) -> list[str]:
        """The worker binds its own ranks, so that all runs are bound alike."""
        if self.family is Family.OPEN_MPI:
            options = ["--oversubscribe", "--bind-to", "none"]
        else:
            options = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        return [str(self.launcher), *options, "-n", str(ranks)]

    @contextmanager
    def on_simulated_hosts(self, hosts: list[int]) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The start of a command line, and its variables. Each host gets a daemon on this machine.

        The hosts' names are loopback addresses, which need no look-up and are never connected to.
        """
        slots = [
            f"127.1.{host // 250}.{host % 250 + 1}:{count}"
            for host, count in enumerate(ranks_on_each(hosts))
        ]
        # With a local id the control communicator is on one host, as it is beside other peers.
        variables = {
            "ALLFOLD_ID": allfold.get_unique_id(local=True).hex(),
            "ALLFOLD_SIZE": str(len(hosts)),
        }
        as_rank = ["sh", "-c", 'ALLFOLD_RANK=$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
        # Shared memory must be backed by memory, as it is by default.
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix="allfold-mpi-", dir=memory) as folder:
            agent = Path(folder, "agent")
            agent.write_text(_LOCAL_AGENT, encoding="utf-8")
            options = ["--host", ",".join(slots), "--mca", "plm_rsh_agent", f"sh {agent}"]
            # An image without ssh may have chosen another way to start daemons.
            options += ["--mca", "plm", "rsh"]
            options += ["--mca", "plm_rsh_no_tree_spawn", "1", "--mca", "rtc", "^hwloc"]
            yield [*self.command(len(hosts)), *options, *as_rank], variables

    def environment(self, oversubscribed: bool, simulate_hosts: bool) -> dict[str, str]:
        """Keeps to shared memory and loopback. The user's own values win."""
        # hwloc would look for X displays.
        variables = {"UCX_TLS": "self,sm", "HWLOC_COMPONENTS": "-gl"} | _KEEP_HEAP
        if self.family is Family.OPEN_MPI:
            variables |= {
                "OMPI_MCA_mpi_yield_when_idle": str(int(oversubscribed)),
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,vader",
                "OMPI_MCA_oob_tcp_if_include": "lo",
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            }
            if simulate_hosts:
                variables |= {"OMPI_MCA_btl": "self,vader,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
                # Allfold's UCX needs TCP, and Open MPI then loads none.
                del variables["UCX_TLS"]
                variables["OMPI_MCA_osc"] = "^ucx"
        else:
            variables["FI_SOCKETS_IFACE"] = variables["FI_TCP_IFACE"] = "lo"
        if self.family is Family.INTEL_MPI:
            variables |= {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "0"}
            variables |= _INTEL_YIELDS if oversubscribed else {}
            # On AMD's processors its own choice is up to twice as slow, at a few MiB.
            if {"AuthenticAMD", "avx512f"} <= set(Path("/proc/cpuinfo").read_text().split()):
                variables["I_MPI_SHM"] = "skx_avx512"
        return {name: os.environ.get(name, value) for name, value in variables.items()}


def _from_launcher(launcher: Path) -> Mpi:
    # Intel's mpirun is a script that starts whichever mpiexec.hydra comes first on the PATH.
    if (folder := launcher.resolve().parent).joinpath("impi_info").exists():
        launcher = folder / "mpiexec.hydra"
    try:
        answer = subprocess.run(
            [launcher, "--version"], capture_output=True, text=True, timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RefusedError(f"--against: {error}") from None
    family = next((each for each in Family if re.search(each.value, answer.stdout)), None)
    if family is None:
        raise RefusedError(
            f"--against: {launcher} is not the launcher of Open MPI, Intel MPI or MPICH"
        )
    is_open_mpi = family is Family.OPEN_MPI
    names = ["libmpi.so.40"] if is_open_mpi else ["libmpi.so.12", "libmpich.so.12"]
    prefix = launcher.resolve().parent.parent
    folders = [
        prefix / "lib",
        prefix / "lib64",
        prefix / "lib/release",
        *prefix.glob("lib/*-linux-gnu"),
    ]
    files = [folder / name for folder in folders for name in names if (folder / name).exists()]
    is_open_mpi_4 = is_open_mpi and bool(re.search(r"\) 4\.", answer.stdout))
    return Mpi(launcher, str(files[0]) if files else names[0], family, is_open_mpi_4)


def _launchers_in(folders: list[Path]) -> list[Path]:
    """One for each installation, however many names it has."""
    found: dict[Path, Path] = {}
    for folder in folders:
        for name in _LAUNCHERS:
            if shutil.which(folder / name):
                found.setdefault((folder / name).resolve(), folder / name)
    return list(found.values())


def _from_library(library: Path) -> Mpi:
    is_open_mpi = ".so.40" in library.resolve().name
    for launcher in _launchers_in([folder / "bin" for folder in library.parents]):
        found = _from_launcher(launcher)
        if (found.family is Family.OPEN_MPI) == is_open_mpi:
            return replace(found, library=str(library))
    raise RefusedError(f"--against: no launcher lies near {library}: name the launcher")


def is_library(where: str) -> bool:
    return ".so" in Path(where).suffixes


def find(where: str) -> list[Mpi]:
    """The MPI at a prefix, launcher or library; or, if `where` is empty, each one on the PATH."""
    path = Path(shutil.which(where) or where).expanduser().absolute()
    if not where:
        launchers = _launchers_in([Path(folder) for folder in os.get_exec_path()])
    elif not path.exists():
        raise RefusedError(f"--against: {where} does not exist")
    elif is_library(where):
        return [_from_library(path)]
    else:
        launchers = _launchers_in([path / "bin", path]) if path.is_dir() else [path]
    if not launchers:
        raise RefusedError(f"--against: there is no mpirun in {where or 'the PATH'}")
    return [_from_launcher(launcher) for launcher in launchers]
