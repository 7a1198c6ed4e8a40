"""The tables and the stored formats."""

import contextlib
import csv
import json
import os
import pty
import subprocess
from itertools import permutations

import pytest
from running import BENCH, bench, report

from allfold.bench import analysis
from allfold.bench.report import Call
from allfold.bench.worker import PROGRAM

TIMING = {
    *("time_us", "p99_us", "algbw_gb_per_s", "busbw_gb_per_s", "calls_per_batch", "batches"),
    *("algorithm", "protocol", "checked", "wrong", "rounding", "receivers"),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One run against MPI, in every form."""
    folder = tmp_path_factory.mktemp("report")
    outputs = "--json report.json --csv report.csv --plot report.png"
    done = bench(f"-n 2 -b 8 -e 1K -f 128 --against mpi=mpirun {outputs}", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, done.stdout, json.loads((folder / "report.json").read_text())


def test_rows_start_with_the_columns_of_nccl_tests():
    done = bench("all_reduce,all_gather,broadcast -n 4 -r 1 -b 64K -e 64K")
    rows = [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        ["65536", "16384", "float32", "sum", "-1"],
        ["65536", "4096", "float32", "none", "-1"],
        ["65536", "16384", "float32", "none", "1"],
    ]
    for row, factor in zip(rows, [1.5, 0.75, 1], strict=True):
        for time, algbw, busbw, wrong in (map(float, row[5:9]), map(float, row[9:13])):
            assert algbw == pytest.approx(65.536 / time, rel=0.02, abs=0.002)
            assert busbw == pytest.approx(algbw * factor, rel=0.02, abs=0.002)
            assert wrong == 0
    assert done.stdout.endswith("0 wrong. OK\n")


def test_relaxed_mode_is_checked_too():
    done = bench("-n 3 -b 1K -e 1K -d bfloat16,float64,int32 -o sum,max --relaxed --rounds 1")
    assert done.stdout.endswith("0 wrong. OK\n")


def test_the_forced_choice_is_shown():
    assert "two_shot/simple" in bench("-b 1K -e 1K --algorithm two_shot --protocol simple").stdout


def test_version_1_of_the_json_keeps_its_fields(saved):
    *_, document = saved
    assert (document["format"], document["format_version"]) == ("allfold-bench", 1)
    assert {"allfold_version", "created", "environment", "matrices"} <= set(document)
    assert {"cpu", "cores", "memory_bytes", "system", "gpu"} <= set(document["machine"])
    assert (document["settings"]["sizes"], document["settings"]["ranks"]) == ([8, 1024], 2)
    assert {"name", "kind", "library", "environment"} <= set(document["peers"][0])
    result = document["results"][-1]
    assert result["call"] == {
        "collective": "all_reduce",
        "dtype": "float32",
        "op": "sum",
        "root": None,
        "pairs": None,
        "in_place": True,
        "bytes": 1024,
        "count": 256,
    }
    (comparison,) = result["comparisons"]
    assert set(result["allfold"]) & set(comparison["timing"]) >= TIMING
    assert {"peer", "allfold_time_us", "floor_us"} <= set(comparison)
    assert {"median", "lower_quartile", "upper_quartile"} <= set(comparison["ratio"])


def test_ratios_follow_from_the_times(saved):
    _, tables, document = saved
    first, second = (result["comparisons"][0] for result in document["results"][:2])
    ratios = [each["timing"]["time_us"] / each["allfold_time_us"] for each in (first, second)]
    assert first["ratio"]["median"] == pytest.approx(ratios[0], rel=1e-3)
    summary = document["summaries"][0]
    mean = summary["geometric_mean_ratio"]
    assert mean == pytest.approx((ratios[0] * ratios[1]) ** 0.5, rel=1e-3, abs=1e-4)
    assert summary["lowest_ratio"] == pytest.approx(min(ratios), rel=1e-3)
    assert f"Geometric mean {mean:.2f}" in tables


def test_csv_and_plot(saved):
    folder, _, document = saved
    rows = list(csv.DictReader((folder / "report.csv").read_text().splitlines()))
    assert [row["contender"] for row in rows] == ["allfold", document["peers"][0]["name"]] * 4
    assert float(rows[0]["time_us"]) == document["results"][0]["allfold"]["time_us"]
    assert (folder / "report.png").read_bytes().startswith(b"\x89PNG")


def test_each_receiver_counts_all_of_its_receives():
    (result,) = report("sendrecv -n 4 --pairs 0,1,0,1,2,1,3,3,1,0 -b 64K -e 64K")["results"]
    receivers = result["allfold"]["receivers"]
    assert [(each["rank"], each["messages"]) for each in receivers] == [(0, 1), (1, 3), (3, 1)]
    assert receivers[1]["gb_per_s"] == pytest.approx(3 * 65.536 / receivers[1]["time_us"], 1e-3)
    assert result["allfold"]["checked"] % (5 * 16384) == 0


def test_the_matrix_has_every_link():
    (matrix,) = report("--matrix -n 3 -b 4K")["matrices"]
    measured = [[cell is not None for cell in row] for row in matrix["gb_per_s"]]
    assert measured == [[False, True, True], [True, False, True], [True, True, False]]
    assert "Slow ranks:" in bench("--matrix -b 4K").stdout


def test_slow_links_and_ranks_are_pointed_out():
    links = {link: 2.0 if link[0] == 3 else 10.0 for link in permutations(range(5), 2)}
    links |= {(0, 1): 6.0, (1, 2): 8.0}
    call = Call("sendrecv", "float32", None, None, None, False, 4, 1)
    matrix = analysis.make_matrix(call, links, 5)
    assert matrix.slow_links == [(0, 1), (3, 0), (3, 1), (3, 2), (3, 4)]
    assert matrix.slow_ranks == [3]


def test_progress_is_shown_only_on_a_terminal():
    ours, theirs = pty.openpty()
    subprocess.run([*BENCH, "-e", "8"], stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert b"#] 2/2 all_reduce 8 B" in shown
    assert bench("-e 8").stderr == ""


def test_the_worker_needs_no_python():
    command = [PROGRAM, "all_gather", "--ranks", "2", "--sizes", "64", "--placement", "in"]
    *_, last = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert (json.loads(last)["call"]["count"], json.loads(last)["allfold"]["wrong"]) == (8, 0)
