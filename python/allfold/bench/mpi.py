"""Finds an MPI's launcher and library, and starts it the way that suits it."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from allfold.bench.errors import RefusedError

_LAUNCHERS = ("mpirun", "mpiexec", "mpirun.openmpi", "mpirun.mpich")


@dataclass(frozen=True)
class Mpi:
    launcher: Path
    library: str
    is_open_mpi: bool

    def command(self, ranks: int) -> list[str]:
        """The worker binds its own ranks, so that all runs are bound alike."""
        if self.is_open_mpi:
            options = ["--oversubscribe", "--bind-to", "none"]
        else:
            options = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        return [str(self.launcher), *options, "-n", str(ranks)]

    def environment(self, oversubscribed: bool) -> dict[str, str]:
        """Keeps to shared memory and loopback. The user's own values win."""
        # hwloc would look for X displays.
        variables = {"UCX_TLS": "self,sm", "HWLOC_COMPONENTS": "-gl"}
        if self.is_open_mpi:
            variables |= {
                "OMPI_MCA_mpi_yield_when_idle": str(int(oversubscribed)),
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "self,vader",
                "OMPI_MCA_oob_tcp_if_include": "lo",
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            }
        else:
            variables["FI_SOCKETS_IFACE"] = variables["FI_TCP_IFACE"] = "lo"
        return {name: os.environ.get(name, value) for name, value in variables.items()}


def _from_launcher(launcher: Path) -> Mpi:
    try:
        answer = subprocess.run(
            [launcher, "--version"], capture_output=True, text=True, timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RefusedError(f"--against: {error}") from None
    is_open_mpi = bool(re.search("Open ?(MPI|RTE)", answer.stdout))
    if not is_open_mpi and "HYDRA" not in answer.stdout:
        raise RefusedError(f"--against: {launcher} is not the launcher of Open MPI or MPICH")
    names = ["libmpi.so.40"] if is_open_mpi else ["libmpi.so.12", "libmpich.so.12"]
    prefix = launcher.resolve().parent.parent
    folders = [prefix / "lib", prefix / "lib64", *prefix.glob("lib/*-linux-gnu")]
    files = [folder / name for folder in folders for name in names if (folder / name).exists()]
    return Mpi(launcher, str(files[0]) if files else names[0], is_open_mpi)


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
        if _from_launcher(launcher).is_open_mpi == is_open_mpi:
            return Mpi(launcher, str(library), is_open_mpi)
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
