"""Peers do the same work, and launchers can start the ranks."""

import os
import sys

import pytest
from running import bench, report

from allfold.bench import mpi
from allfold.bench.arguments import COLLECTIVES

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
SHARED_MEMORY = ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
#: Installations that CI lacks, as `--against` takes them, such as "mpi=/opt/impi,ucc=/opt/ompi".
MORE_MPIS = os.environ.get("BENCH_TEST_MPIS", "mpi=mpirun")


def compared(document):
    """The peer's timing for each call that it can make."""
    return [
        (result["call"], comparison["timing"])
        for result in document["results"]
        for comparison in result["comparisons"]
    ]


def assert_same_results(document, collectives):
    assert {call["collective"] for call, _ in compared(document)} == set(collectives)
    for call, timing in compared(document):
        assert timing["wrong"] == 0, call
        assert timing["checked"] > 0 or call["collective"] == "barrier"


@pytest.mark.parametrize("peer", ["mpi=mpirun", "gloo"])
def test_a_peer_gets_the_same_integers(peer):
    arguments = "all -n 3 -r 1 --pairs 0,1,2,1,0,1,1,2 -d int32 -o sum,max -b 3K -e 3K --iters 2"
    document = report(f"{arguments} --against {peer}")
    assert_same_results(document, COLLECTIVES)
    assert all(
        each["floor_us"] > 0 for result in document["results"] for each in result["comparisons"]
    )


def test_each_size_meets_the_best_mpi():
    arguments = "all_reduce,scatter,sendrecv -d int32 -b 8 -e 1K -f 128 --placement out"
    document = report(f"{arguments} --against mpi=mpirun,{MORE_MPIS}")
    assert_same_results(document, ["all_reduce", "scatter", "sendrecv"])
    assert [summary["peer_kind"] for summary in document["summaries"]] == ["mpi"] * 3
    for summary in document["summaries"]:
        comparisons = [
            each
            for result in document["results"]
            for each in result["comparisons"]
            if result["call"]["collective"] == summary["collective"]
        ]
        assert summary["lowest_ratio"] == min(each["ratio"]["median"] for each in comparisons)
        assert {each["peer"] for each in comparisons} == {
            index
            for index, peer in enumerate(document["peers"])
            if summary["collective"] != "scatter" or "with UCC" not in peer["name"]
        }


def test_an_open_mpi_that_does_not_run_ucc_is_refused():
    refused = bench("--against ucc=mpirun", OMPI_MCA_coll_ucc_enable="0")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "UCC does not run the collectives" in refused.stderr


@pytest.mark.parametrize("named", ["", "bin/mpirun", "lib/libmpi.so.12"])
def test_intel_mpi_is_started_by_its_own_hydra(tmp_path, named):
    files = {
        "bin/mpirun": 'exec mpiexec.hydra "$@"',
        "bin/mpiexec.hydra": "echo 'Intel(R) MPI Library for Linux* OS, Version 2021.19'",
        "bin/impi_info": "",
        "lib/libmpi.so.12": "",
    }
    for name, script in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (found,) = mpi.find(str(tmp_path / named))
    assert found.command(2)[0] == str(tmp_path / "bin/mpiexec.hydra")
    assert found.library == str(tmp_path / "lib/libmpi.so.12")
    for oversubscribed in (False, True):
        variables = found.environment(oversubscribed, simulate_hosts=False)
        assert variables["I_MPI_FABRICS"] == "shm"
        assert ("I_MPI_THREAD_YIELD" in variables) == oversubscribed


@pytest.mark.gpu
def test_nccl_gets_the_same_integers():
    document = report("all -n 1 --device cuda -d int32 -o sum,max -b 3K -e 3K --against nccl")
    assert_same_results(document, set(COLLECTIVES) - {"barrier"})


def test_rounding_is_surveyed():
    document = report("-n 2 -d float32,bfloat16 -b 64 -e 64K -f 1024 --against mpi=mpirun")
    # One addition is rounded correctly by anybody, and MPI has no bfloat16.
    assert {call["dtype"] for call, _ in compared(document)} == {"float32"}
    for call, timing in compared(document):
        exact = {"elements": 2 * call["count"], "inexact": 0, "size_dependent": 0}
        assert timing["rounding"] == exact

    # In a ring, the order of the additions depends on which slice an element falls in.
    ring = {
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        "OMPI_MCA_coll_tuned_allreduce_algorithm": "4",
    }
    document = report("-n 3 -b 8K -e 64K -f 8 --placement out --against mpi=mpirun", **ring)
    last = document["results"][-1]
    assert last["allfold"]["rounding"]["inexact"] > 0
    assert last["allfold"]["rounding"]["size_dependent"] == 0
    assert last["comparisons"][0]["timing"]["rounding"]["size_dependent"] > 0


def test_open_mpi_yields_only_when_ranks_outnumber_cores():
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    for ranks, yields in ((1, "0"), (2, "1")):
        (peer,) = report(f"-n {ranks} -e 8 --against mpi=mpirun", launcher=one_core)["peers"]
        assert peer["environment"]["OMPI_MCA_mpi_yield_when_idle"] == yields


def test_the_mps_daemon_is_private_and_ends_after_a_failure(tmp_path):
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\necho "$CUDA_MPS_PIPE_DIRECTORY $*$(cat)" >> {tmp_path}/log\n')
    control.chmod(0o755)
    assert bench("--mps --device cuda:99", PATH=f"{tmp_path}:{os.environ['PATH']}").returncode == 2
    start, end = (line.split() for line in (tmp_path / "log").read_text().splitlines())
    assert (start[1], end[1]) == ("-d", "quit")
    assert start[0] == end[0]
    assert not os.path.exists(start[0])


def test_under_mpirun():
    launcher = [*MPIRUN, *SHARED_MEMORY, "-np", "2"]
    document = report("-d int32 -e 16 --against mpi", launcher=launcher)
    assert (document["settings"]["launcher"], document["settings"]["ranks"]) == ("mpirun", 2)
    assert_same_results(document, ["all_reduce"])


def test_under_allfold_run():
    launcher = [sys.executable, "-m", "allfold", "run", "--no-labels", "-n", "3"]
    assert report("-e 16", launcher=launcher)["settings"]["ranks"] == 3
    refused = bench("-n 2", launcher=launcher)
    assert refused.returncode == 2
    assert "allfold run started 3 ranks" in refused.stderr
