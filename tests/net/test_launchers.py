"""Jobs on two hosts under each launcher."""

import shutil
import sys
import time
from pathlib import Path

import pytest

from net.network import finish

ADD_UP = """
import allfold, os
from net.programs import total
comms = [allfold.init(device="cpu", timeout=20) for _ in range(3)]
(result,) = {total(comm) for comm in comms}
os.write(1, f"{result} {'libucp' in open('/proc/self/maps').read()}\\n".encode())
"""


def slurm(rank, nodes):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank % 2),
    }


@pytest.mark.parametrize(
    ("nodes", "address"), [("10.9.0.[1-2],other", ""), ("nowhere[1-2]", "10.9.0.1:4000")]
)
def test_the_variables_of_srun(nodes, address, namespaces):
    network = namespaces(2)
    ranks = [
        network.start(
            rank // 2, [sys.executable, "-c", ADD_UP], ALLFOLD_ADDRESS=address, **slurm(rank, nodes)
        )
        for rank in range(4)
    ]
    assert finish(ranks) == [["10 True"]] * 4


def start_with_rank_and_size(network, rank, host, variables="", timeout=60, **others):
    """One of four ranks. `variables` may hold {host} and {local}, its host and its place there."""
    variables = variables.format(host=host, local=rank % 2)
    add_up = ADD_UP.replace("timeout=20", f"timeout={timeout}")
    program = f"import allfold\ntry: exec({add_up!r})\nexcept allfold.Error as e: print(repr(e))"
    usual = {"WORLD_SIZE": "4", "MASTER_ADDR": "10.9.0.1", "MASTER_PORT": "29500"}
    return network.start(
        host,
        [sys.executable, "-c", program],
        RANK=str(rank),
        **usual | dict(pair.split("=") for pair in variables.split()) | others,
    )


STEP = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID={host} SLURM_STEP_NUM_NODES=1 SLURM_PROCID={local} "
    "SLURM_STEP_NUM_TASKS=2 PMIX_NAMESPACE=slurm.pmix.7.{host}"
)
WHOLE_STEP = "SLURM_JOB_ID=7 SLURM_STEP_NUM_NODES=1 SLURM_PROCID={local} SLURM_STEP_NUM_TASKS=4"


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param("", id="plain"),
        pytest.param("LOCAL_RANK=0", id="each rank thinks itself first"),
        pytest.param("LOCAL_WORLD_SIZE=4", id="a wrong local size"),
        pytest.param("LOCAL_RANK={local} LOCAL_SIZE=2 CROSS_SIZE=2", id="DeepSpeed"),
        pytest.param(STEP, id="a step on each node"),
        pytest.param(
            f"{WHOLE_STEP} SLURM_STEP_ID=0", id="one node's tasks in separate network namespaces"
        ),
        pytest.param(f"{STEP} LOCAL_WORLD_SIZE=2 LOCAL_RANK={{local}}", id="torchrun in each step"),
        pytest.param(
            "OMPI_COMM_WORLD_RANK={local} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE={host}",
            id="mpirun on each node",
        ),
    ],
)
def test_rank_and_world_size_across_hosts(variables, namespaces, tmp_path):
    network, home = namespaces(2), {"ALLFOLD_SECRET": "", "HOME": str(tmp_path)}
    ranks = [
        start_with_rank_and_size(network, rank, rank // 2, variables, **home) for rank in range(4)
    ]
    assert finish(ranks) == [["10 True"]] * 4


@pytest.mark.parametrize("hosts", [[0, 0, 1, 1], [0, 0, 0, 0]], ids=["two hosts", "one host"])
@pytest.mark.parametrize("address", ["localhost", "0.0.0.0"])
def test_rank_0_may_spell_its_own_address_in_another_way(address, hosts, namespaces, tmp_path):
    network, home = namespaces(2), {"ALLFOLD_SECRET": "", "HOME": str(tmp_path)}
    ranks = [
        start_with_rank_and_size(network, rank, host, f"MASTER_ADDR={address}" * (not rank), **home)
        for rank, host in enumerate(hosts)
    ]
    assert finish(ranks) == [[f"10 {any(hosts)}"]] * 4


@pytest.mark.parametrize("address", ["10.9.0.1", "localhost"])
def test_rank_and_world_size_unite_steps_on_one_node(address, namespaces):
    network = namespaces(1)
    ranks = [
        start_with_rank_and_size(
            network, rank, 0, STEP.format(host=rank // 2, local=rank % 2), MASTER_ADDR=address
        )
        for rank in range(4)
    ]
    assert finish(ranks) == [["10 False"]] * 4


@pytest.mark.parametrize("launcher", ["", "LOCAL_RANK={local} LOCAL_SIZE=2 CROSS_SIZE=2"])
def test_ranks_started_over_ssh_meet_those_in_a_schedulers_job(launcher, namespaces, tmp_path):
    network, home = namespaces(2), {"ALLFOLD_SECRET": "", "HOME": str(tmp_path)}
    variables = [f"{launcher} PBS_JOBID=7", launcher]
    ranks = [
        start_with_rank_and_size(network, rank, rank // 2, variables[rank // 2], **home)
        for rank in range(4)
    ]
    assert finish(ranks) == [["10 True"]] * 4


@pytest.mark.parametrize("address", ["10.9.0.1", "localhost"])
@pytest.mark.parametrize("secrets", ["aa", "ab"])
def test_a_schedulers_jobs_on_one_host_may_share_a_port(address, secrets, namespaces):
    network = namespaces(1)

    def start(rank):
        job = f"WORLD_SIZE=2 MASTER_ADDR={address}"
        return [
            start_with_rank_and_size(
                network, rank, 0, f"{job} SLURM_JOB_ID={number} ALLFOLD_SECRET={secret}"
            )
            for number, secret in enumerate(secrets)
        ]

    ranks = start(0)
    # Both have begun to look for other hosts when the rest come.
    time.sleep(2)
    assert finish(ranks + start(1)) == [["3 False"]] * 4


def test_a_host_under_torchrun_joins_one_with_plain_variables(namespaces):
    network, variables = namespaces(2), ["", "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none"]
    ranks = [
        start_with_rank_and_size(network, rank, rank // 2, variables[rank // 2])
        for rank in range(4)
    ]
    assert finish(ranks) == [["10 True"]] * 4


@pytest.mark.parametrize(
    ("address", "writable"), [("10.9.0.1", True), ("10.9.0.2", False), ("nowhere.invalid", True)]
)
def test_rank_and_world_size_on_one_host_need_no_key(address, writable, namespaces, tmp_path):
    network = namespaces(1)
    variables = {
        "MASTER_ADDR": address,
        "ALLFOLD_SECRET": "",
        "HOME": str(tmp_path) if writable else "/proc",
    }
    ranks = [start_with_rank_and_size(network, rank, 0, **variables) for rank in range(3)]
    # The others have begun to look for other hosts when the last one comes.
    time.sleep(1)
    ranks.append(start_with_rank_and_size(network, 3, 0, **variables))
    assert finish(ranks) == [["10 False"]] * 4
    assert not (tmp_path / ".allfold").exists()


def test_rank_and_world_size_with_different_keys_are_refused(namespaces, tmp_path):
    network = namespaces(2)
    for home in "01":
        (tmp_path / home).mkdir()
    ranks = [
        start_with_rank_and_size(
            network, rank, rank // 2, f"HOME={tmp_path}/{{host}}", ALLFOLD_SECRET=""
        )
        for rank in range(4)
    ]
    for (line,) in finish(ranks):
        assert line.startswith("MismatchError")
        assert "scp -p ~/.allfold/key" in line


@pytest.mark.parametrize(
    ("variables", "error", "timeout"),
    [
        (f"{WHOLE_STEP} SLURM_STEP_ID={{host}}", "TimeoutError", 2),
        ("SLURM_JOB_ID={host}", "MismatchError", 60),
        ("MASTER_PORT=2950{host}", "TimeoutError", 2),
        ("MASTER_ADDR=localhost", "TimeoutError", 2),
    ],
    ids=["steps", "jobs", "ports", "heads"],
)
def test_halves_of_two_jobs_on_two_hosts_do_not_merge(variables, error, timeout, namespaces):
    network = namespaces(2)
    ranks = [
        start_with_rank_and_size(network, rank, rank // 2, variables, timeout) for rank in range(4)
    ]
    for (line,) in finish(ranks):
        assert line.startswith(error)


def test_a_timeout_says_what_kept_a_rank_from_other_hosts(namespaces):
    program = "import net.programs as p; p.add_up(p.from_launcher, 1)"
    job = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "10.9.0.2", "MASTER_PORT": "29500"}
    rank = namespaces(1).start(
        0, [sys.executable, "-c", program], ALLFOLD_SECRET="", HOME="/proc", **job
    )
    ((line,),) = finish([rank])
    assert line.startswith("TimeoutError rank 0 did not arrive")
    assert "could not make the key file" in line


def test_two_nodes_that_are_one_host_need_no_ucx(namespaces):
    network = namespaces(1)
    ranks = [
        network.start(0, [sys.executable, "-c", ADD_UP], **slurm(rank, "10.9.0.1"))
        for rank in range(4)
    ]
    assert finish(ranks) == [["10 False"]] * 4


@pytest.mark.skipif(not shutil.which("orted"), reason="needs Open MPI 4")
def test_mpirun(namespaces, tmp_path):
    network = namespaces(2)
    command = [*network.mpirun(tmp_path, ranks_per_host=2), sys.executable, "-c", ADD_UP]
    job = network.start(0, command, ALLFOLD_SECRET="", HOME=str(tmp_path))
    assert finish([job]) == [["10 True"] * 4]
    assert not (tmp_path / ".allfold").exists()


def test_hosts_with_homes_of_their_own_are_told_to_copy_the_key(namespaces, tmp_path):
    network, homes = namespaces(2), [tmp_path / "a", tmp_path / "b"]
    for home in homes:
        home.mkdir()

    def run():
        program = (
            f"import allfold\ntry: exec({ADD_UP!r})\nexcept allfold.Error as e: print(repr(e))"
        )
        return finish(
            [
                network.start(
                    rank // 2,
                    [sys.executable, "-c", program],
                    ALLFOLD_SECRET="",
                    HOME=str(homes[rank // 2]),
                    **slurm(rank, "10.9.0.[1-2]"),
                )
                for rank in range(4)
            ]
        )

    for (line,) in run():
        assert line.startswith("MismatchError")
        assert "scp -p ~/.allfold/key" in line
    shutil.copy(homes[0] / ".allfold/key", homes[1] / ".allfold/key")
    assert run() == [["10 True"]] * 4


@pytest.mark.timeout(400)
def test_ddp_under_torchrun_gives_the_weights_of_one_node(namespaces):
    pytest.importorskip("torch")
    from allfold.torch import _build

    _build.build()
    network = namespaces(2)

    def torchrun(nodes):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nnodes={nodes}",
            f"--nproc-per-node={4 // nodes}",
            "--master-addr=10.9.0.1",
            f"--master-port={29500 + nodes}",
        ]
        program = Path(__file__).with_name("ddp.py")
        jobs = [
            network.start(node, [*command, f"--node-rank={node}", program]) for node in range(nodes)
        ]
        return [line.split() for lines in finish(jobs) for line in lines]

    one_node, two_nodes = torchrun(1), torchrun(2)
    weights = one_node[0][0]
    assert one_node == [[weights, "False"]] * 4
    assert two_nodes == [[weights, "True"]] * 4
