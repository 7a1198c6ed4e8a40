"""Jobs under a real Slurm with two nodes. `scripts/test slurm` installs it and runs these."""

import os
import shlex
import shutil
import sys

import pytest

from net.network import Namespaces, finish
from net.slurm import Cluster

ADD_UP = """
import allfold, os
from net.programs import total
comm = allfold.init(device="cpu", timeout=60)
os.write(1, f"{total(comm)} on {len(set(map(comm.host_of, range(comm.nranks))))}\\n".encode())
"""

PASS_AN_ID = """
import allfold, os, pathlib, sys, time
from net.programs import total
rank, path = int(sys.argv[1]) + int(os.environ["SLURM_PROCID"]), pathlib.Path("id")
if rank == 0:
    pathlib.Path("draft").write_text(allfold.get_unique_id().hex())
    os.rename("draft", path)
while not path.exists():
    time.sleep(0.02)
unique_id = allfold.UniqueId.from_hex(path.read_text())
comm = allfold.Communicator.init(4, rank, unique_id, device="cpu", timeout=60)
os.write(1, f"{total(comm)} on {comm.host_of(3) + 1}\\n".encode())
"""

PYTHON = shlex.quote(sys.executable)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "srun"])) or os.geteuid() != 0:
        pytest.skip("needs Slurm, and root")
    with Namespaces(2) as network:
        yield Cluster(network, 2, tmp_path_factory.mktemp("slurm"))


@pytest.fixture
def run(cluster, tmp_path):
    """Runs a batch script on both nodes, with a shared home folder and no ALLFOLD_SECRET."""

    def run(script):
        (tmp_path / "add_up.py").write_text(ADD_UP)
        (tmp_path / "pass_an_id.py").write_text(PASS_AN_ID)
        (tmp_path / "job").write_text(f"#!/bin/bash\n{script}\nwait\n")
        command = [
            "sbatch",
            "--wait",
            "-N2",
            "--ntasks-per-node=2",
            f"--chdir={tmp_path}",
            "--output=output",
        ]
        command += ["--error=errors", tmp_path / "job"]
        job = cluster.start(0, command, HOME=str(tmp_path), ALLFOLD_SECRET="")
        job.wait()
        print((tmp_path / "errors").read_text())
        finish([job])
        return (tmp_path / "output").read_text().splitlines()

    return run


def on_each_node(tasks, command):
    """One step for each node, in which $node is its number."""
    step = f"srun -N1 -n{tasks} -w node$node bash -c {shlex.quote(command)}"
    return f"for node in 0 1; do export node; {step} & done"


@pytest.mark.parametrize("distribution", ["block", "cyclic"])
def test_one_step_over_both_nodes(distribution, run):
    assert run(f"srun --distribution={distribution} {PYTHON} add_up.py") == ["10 on 2"] * 4


def test_steps_on_one_node_each_are_separate_jobs_that_need_no_key(run, tmp_path):
    assert run(on_each_node(2, f"{PYTHON} add_up.py")) == ["3 on 1"] * 4
    assert not (tmp_path / ".allfold").exists()


def test_a_step_on_each_node_with_rank_and_world_size(run):
    variables = "RANK=$((2 * node + SLURM_PROCID)) WORLD_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500"
    assert run(on_each_node(2, f"{variables} {PYTHON} add_up.py")) == ["10 on 2"] * 4


def test_a_step_on_each_node_with_a_unique_id(run):
    assert run(on_each_node(2, f"{PYTHON} pass_an_id.py $((2 * node))")) == ["10 on 2"] * 4


@pytest.mark.timeout(400)
def test_torchrun_in_a_step_on_each_node(run):
    pytest.importorskip("torch")
    torchrun = (
        f"{PYTHON} -m torch.distributed.run --nnodes=2 --nproc-per-node=2 --node-rank=$node "
        "--master-addr=node0 --master-port=29501"
    )
    assert run(on_each_node(1, f"{torchrun} add_up.py")) == ["10 on 2"] * 4
