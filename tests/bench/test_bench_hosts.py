"""Hosts that are simulated on one machine, and what a call costs there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from running import bench, report

STEP_BENCHMARK = Path(__file__).parents[2] / "bindings/torch/step_benchmark.py"
OTHERS = "reduce_scatter,all_gather,all_to_all,broadcast,sendrecv"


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
