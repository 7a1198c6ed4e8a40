"""Hosts that are simulated on one machine, and what a call costs there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from running import bench, report

import allfold
from allfold.bench import mpi
from allfold.bench.worker import PROGRAM

STEP_BENCHMARK = Path(__file__).parents[2] / "bindings/torch/step_benchmark.py"
OTHERS = "reduce_scatter,all_gather,all_to_all,broadcast,sendrecv"
SPINNER = """#include <pthread.h>
static void* spin(void* unused) { for (;;) {} return unused; }
__attribute__((constructor)) static void start(void) {
  pthread_t thread;
  pthread_create(&thread, 0, spin, 0);
}
"""
ON_TWO_HOSTS = [PROGRAM, "--simulate-hosts", "--host-of-rank", "0,1", "--sizes", "8"]
ON_TWO_HOSTS += ["--placement", "out", "--rounds", "1", "--against"]


def timings(document):
    for result in document["results"]:
        yield result["allfold"]
        yield from (comparison["timing"] for comparison in result["comparisons"])


def test_open_mpi_runs_on_the_same_hosts():
    """The worker refuses to run unless both libraries see just these hosts."""
    calls = f"all_reduce,{OTHERS} -d int32 -b 3K -e 3K --placement out"
    document = report(f"{calls} --simulate-hosts 2+1 --against mpi=mpirun")
    assert document["settings"]["hosts"] == [0, 0, 1]
    assert document["settings"]["simulate_hosts"]
    assert document["results"][-1]["call"]["pairs"] == [[0, 2], [1, 1], [2, 0]]
    assert len(list(timings(document))) == 12
    for timing in timings(document):
        assert (timing["wrong"], timing["caller_us"]) == (0, None)
        assert timing["cpu_us"] > timing["background_cpu_us"] >= 0
    assert "ALLFOLD_ID" not in json.dumps(document)


def run_under(open_mpi, command, variables):
    variables = os.environ | open_mpi.environment(True, simulate_hosts=True) | variables
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


def test_a_thread_that_never_sleeps_is_charged_to_its_own_library(tmp_path):
    (open_mpi,) = mpi.find("mpirun")
    library = tmp_path / "libspinning_mpi.so"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed", open_mpi.library]
    subprocess.run([*build, "-o", library], input=SPINNER, text=True, check=True)
    with open_mpi.on_simulated_hosts([0, 1]) as (start, variables):
        done = run_under(open_mpi, [*start, *ON_TWO_HOSTS, f"mpi={library}"], variables)
    assert done.returncode == 0, done.stderr
    assert "a thread of mpi keeps running between its turns" in done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    ours, theirs = result["allfold"], result["peer"]
    assert theirs["background_cpu_us"] > theirs["cpu_us"] / 2
    assert theirs["background_cpu_us"] > 10 * ours["background_cpu_us"]


def test_an_mpi_that_would_share_memory_between_the_hosts_is_refused():
    (open_mpi,) = mpi.find("mpirun")
    as_rank = ["sh", "-c", 'ALLFOLD_RANK=$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
    job = {"ALLFOLD_ID": allfold.get_unique_id(local=True).hex(), "ALLFOLD_SIZE": "2"}
    done = run_under(open_mpi, [*open_mpi.command(2), *as_rank, *ON_TWO_HOSTS, "mpi"], job)
    assert done.returncode == 2
    assert "MPI does not see the same hosts" in done.stderr


def test_in_place_calls_stay_right_after_the_cpu_time_is_taken():
    done = bench("--simulate-hosts 2x2 -b 1K -e 2K --rotate 2 --placement in")
    assert "2 x 2 on simulated hosts" in done.stdout
    assert "the cost of a call" in done.stdout
    assert done.stdout.endswith(" 0 wrong. OK\n")


def test_one_host_has_no_cpu_times():
    assert all(timing["cpu_us"] is None for timing in timings(report("-e 8")))


@pytest.mark.gpu
@pytest.mark.parametrize("launch", ["", "-G 2"])
def test_gpus(launch):
    calls = f"all_reduce,{OTHERS} -b 4K -e 1M -f 256 --placement out --iters 2"
    document = report(f"{calls} --simulate-hosts 2x2 --device cuda:0 {launch}")
    for timing in timings(document):
        assert timing["cpu_us"] > 0
        assert (timing["caller_us"] is None) == bool(launch)


def test_the_step_benchmark(tmp_path):
    pytest.importorskip("torch")
    file = tmp_path / "steps.json"
    options = ["--simulate-hosts", "2x1", "--rounds", "1", "--steps", "1", "--json", file]
    done = subprocess.run(
        [sys.executable, STEP_BENCHMARK, *options], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(file.read_text())["results"]
    assert list(results) == ["ddp", "fsdp", "decode"]
    for each in results.values():
        assert list(each) == ["none", "gloo", "allfold"]
        ratio = each["gloo"]["time_ms"] / each["allfold"]["time_ms"]
        assert each["allfold"]["ratio"] == pytest.approx(ratio)
