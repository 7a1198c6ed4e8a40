"""Open MPI with its collectives handed to UCC."""

import os
import subprocess

from allfold.bench import worker
from allfold.bench.errors import RefusedError
from allfold.bench.mpi import Mpi

_VARIABLES = {
    "OMPI_MCA_coll_ucc_enable": "1",
    "OMPI_MCA_coll_ucc_priority": "100",
    # UCC runs on UCX, so sends go there too. Open MPI otherwise takes UCX only on InfiniBand.
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
}
_TRACED_CALL = "UCC_COLL INFO  coll_init: Allreduce"


def environment(mpi: Mpi, oversubscribed: bool) -> dict[str, str]:
    """The user's own values win."""
    ours = {name: os.environ.get(name, value) for name, value in _VARIABLES.items()}
    return mpi.environment(oversubscribed, simulate_hosts=False) | ours


def check(mpi: Mpi, variables: dict[str, str]) -> None:
    """Open MPI silently does without a UCC that is absent or fails to start, so ask UCC itself."""
    call = ["--against", f"ucc={mpi.library}", "--sizes", "8", "--rounds", "1", "--batches", "1"]
    trace = {"UCC_COLL_TRACE": "info", "UCC_LOG_FILE": "stdout"}
    probe = subprocess.run(
        [*mpi.command(2), worker.PROGRAM, *call, "--iters", "1"],
        env=os.environ | variables | trace,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if _TRACED_CALL not in probe.stdout:
        complaint = probe.stderr.strip("-\n").partition("\n")[0]
        raise RefusedError(
            f"--against: UCC does not run the collectives of {mpi.launcher}, which must be an "
            f"Open MPI built with UCC and UCX{f' ({complaint})' if complaint else ''}"
        )
