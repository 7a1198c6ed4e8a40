"""Right results pass, and any fault fails the run."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from running import bench, report

from allfold._paths import PREFIX
from allfold.bench.arguments import COLLECTIVES


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory):
    library = tmp_path_factory.mktemp("sabotage") / "sabotage.so"
    source = Path(__file__).with_name("sabotage.cpp")
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{PREFIX / 'include'}"]
    link = [PREFIX / "lib" / "liballfold.so.0", f"-Wl,-rpath,{PREFIX / 'lib'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, *link, "-o", library], check=True)

    def run(fault, options=""):
        arguments = f"-n 4 -b 16K -e 32K --placement out --json {options}"
        done = bench(arguments, LD_PRELOAD=str(library), SABOTAGE=fault)
        return done, json.loads(done.stdout)

    return run


def wrong(document):
    return [result["allfold"]["wrong"] for result in document["results"]]


def test_the_stand_in_passes_without_a_fault(sabotaged):
    done, document = sabotaged("none")
    assert (done.returncode, wrong(document)) == (0, [0, 0])


def test_adding_from_left_to_right_fails(sabotaged):
    done, document = sabotaged("order")
    assert (done.returncode, document["passed"]) == (1, False)
    assert "elements were wrong" in done.stderr
    for result in document["results"]:
        assert result["allfold"]["wrong"] > result["allfold"]["checked"] / 10


def test_one_bit_of_one_call_on_one_rank_fails(sabotaged):
    done, document = sabotaged("last_bit")
    assert (done.returncode, wrong(document)) == (1, [0, 1])


@pytest.mark.parametrize("options", ["", "--rotate 2"])
def test_an_output_left_from_an_earlier_call_fails(sabotaged, options):
    done, document = sabotaged("no_output", options)
    assert done.returncode == 1
    assert wrong(document)[1] > 8192 / 2


def test_an_unchecked_run_claims_nothing(sabotaged):
    done, document = sabotaged("order", "-c 0")
    assert (done.returncode, wrong(document)) == (0, [None, None])


@pytest.mark.parametrize(("fault", "message"), [("hang", "timed out|rank 3"), ("crash", "died")])
def test_a_run_that_breaks_ends_and_shows_how_far_it_got(sabotaged, fault, message):
    done, document = sabotaged(fault, "--timeout 2")
    assert (done.returncode, document["passed"], wrong(document)) == (1, False, [0])
    assert any(words in done.stderr for words in message.split("|"))


@pytest.mark.parametrize(
    "options", ["-n 1", "-n 3 -r 2 --buffers registered", "-n 5 --rotate 2 --buffers allocator"]
)
@pytest.mark.parametrize("ranks_are", ["", "--threads"], ids=["processes", "threads"])
def test_every_collective(device, ranks_are, options):
    document = report(f"all -b 100 -e 100K -f 1000 --device {device} {ranks_are} {options}")
    assert {result["call"]["collective"] for result in document["results"]} == set(COLLECTIVES)
    for result in document["results"]:
        assert result["allfold"]["wrong"] == 0
        assert result["allfold"]["checked"] > 0 or result["call"]["collective"] == "barrier"


def test_the_reference_agrees_on_every_type_and_operator(device):
    arguments = "-n 6 -d all -o all -b 32K -e 32K --placement in --threads"
    document = report(f"{arguments} --device {device}")
    floats, integers, bools = 6 * 6, 8 * 9, 7
    assert wrong(document) == [0] * (floats + integers + bools)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks_are", ["--threads", "--mps"])
def test_graphs(ranks_are):
    document = report(f"all_reduce,sendrecv -n 2 --device cuda -G 2 -e 1M -f 32 {ranks_are}")
    assert {result["allfold"]["batches"] for result in document["results"]} == {2}
    assert set(wrong(document)) == {0}
