"""Jobs that other launchers start."""

import contextlib
import os
import re
import shlex
import shutil
import sys

import pytest

from .harness import DEADLINE, finish, launch, program, started

JOINED = [f"rank {rank} of [0, 1, 2]" for rank in range(3)]
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,openib,ofi,uct",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def mpirun(size, command, variables=None):
    if not shutil.which("mpirun"):
        pytest.skip("no mpirun")
    command = ["mpirun", "-np", str(size), *command]
    return finish(command, OPEN_MPI | (variables or {}), timeout=2 * DEADLINE)


def joined(output):
    return sorted(re.findall(r"rank \d+ of \[.*\]", output))


@pytest.mark.timeout(3 * DEADLINE)
@pytest.mark.parametrize("size", [2, 4, 8])
def test_nccl4py_program_under_mpirun(size, device):
    pytest.importorskip("torch")
    pytest.importorskip("mpi4py")
    # With -m mpi4py, a failed assertion ends the job.
    command = [sys.executable, "-m", "mpi4py", *program("like_nccl4py", device)[1:]]
    ended = mpirun(size, command, {"ALLFOLD_DEVICE": "cpu"} if device == "cpu" else {})
    assert ended.returncode == 0, ended.stderr
    assert f"{15 * size} results are equal" in ended.stdout


def test_no_launcher():
    assert joined(finish(program("join")).stdout) == ["rank 0 of [0]"]


def test_allfold_run():
    ended = launch(3, *program("join"))
    assert joined(ended.stdout) == JOINED, ended.stderr


def test_allfold_run_with_its_standard_streams_closed(tmp_path):
    script = f"{shlex.join(program('join'))} >>{tmp_path}/output; echo lost; echo lost >&2"
    ended = launch(3, "sh", "-c", script, preexec_fn=lambda: os.closerange(0, 3))
    assert (ended.returncode, joined((tmp_path / "output").read_text())) == (0, JOINED)


def test_mpirun():
    ended = mpirun(3, program("join"))
    assert joined(ended.stdout) == JOINED, ended.stderr


def test_torchrun():
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ended = finish([*torchrun, *loopback, *program("join")[1:]])
    assert joined(ended.stdout) == JOINED, ended.stderr


def test_the_variables_of_srun():
    step = {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "3",
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_NNODES": "1",
        "SLURM_STEP_NUM_NODES": "1",
    }
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(
                started(program("join"), step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank})
            )
            for rank in "012"
        ]
        output = "".join("".join(task.communicate(timeout=DEADLINE)) for task in tasks)
    assert joined(output) == JOINED, output
