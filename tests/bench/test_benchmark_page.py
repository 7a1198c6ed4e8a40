"""docs/update_benchmarks.py, which writes the benchmark page's tables and the README's figures."""

import copy
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from running import report

ROOT = Path(__file__).parents[2]
PAGE = "docs/benchmarks.md"
SCRIPT = "docs/update_benchmarks.py"
PYTORCH_OUTPUT = """\
{ranks} ranks on 3 cores of Abacus, with PyTorch 2.13.0
ring 1024 B               allfold 188.0 µs (1.00×)  gloo 145.0 µs (0.77×)  PyTorch alone \
9.5 µs (0.05×)  Allfold alone 2.0 µs (0.01×)
fsdp step                 allfold {ranks}000.0 µs (1.00×)  gloo 9000.0 µs (1.40×)  with allocator \
1.0 µs (0.99×)
"""


@pytest.fixture(scope="module")
def measured():
    return report("-n 2 -b 8 -e 1K -f 128 --against mpi=mpirun")


@pytest.fixture
def tree(tmp_path):
    """A copy of the page, the README and the script."""
    shutil.copytree(ROOT / "docs/benchmark_tables", tmp_path / "docs/benchmark_tables")
    for name in ("README.md", PAGE, SCRIPT):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def update(tree, *arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, cwd=tree, capture_output=True, text=True, check=False)


def store(tree, subject, *reports):
    (tree / subject).mkdir(exist_ok=True)
    for index, each in enumerate(reports):
        (tree / subject / f"{index}.json").write_text(json.dumps(each))


def changed(document, section, **fields):
    return document | {section: document[section] | fields}


def split_at(tree, subject):
    """The page before a subject's generated part, that part, and the page after it."""
    return re.split(f"<!-- (?:generated:|end of) {subject} -->", (tree / PAGE).read_text())


def test_the_readme_agrees_with_the_page():
    done = update(ROOT, "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [PAGE, "README.md"])
def test_a_figure_that_changes_in_one_place_is_noticed(tree, name):
    mean = re.search(r"\*\*(.*?)\*\*", split_at(tree, "cpu")[1])[1]
    (tree / name).write_text((tree / name).read_text().replace(mean, "99.99"))
    assert "disagrees" in update(tree, "--check").stderr
    assert update(tree).returncode == 0
    assert update(tree, "--check").returncode == 0


def test_a_run_replaces_its_table_its_plot_and_its_row_of_the_readme(tree, measured):
    before, _, after = split_at(tree, "cpu")
    for cpu in ("Abacus", "Slide Rule"):
        store(tree, "cpu", changed(measured, "machine", cpu=cpu))
        assert update(tree, "cpu").returncode == 0

    mean = f"{measured['summaries'][0]['geometric_mean_ratio']:.2f}"
    same_before, generated, same_after = split_at(tree, "cpu")
    assert (same_before, same_after) == (before, after)
    assert "Abacus" not in generated
    assert f"Slide Rule, against {measured['peers'][0]['name']}, at 2 sizes" in generated
    header, _, row, _, _, floors = re.findall(r"(?m)^\|.*", generated)
    beside = measured["results"][1]["comparisons"][0]
    assert f"({beside['timing']['time_us'] / beside['floor_us']:.2f}) |" in floors
    assert header == "| Ranks | 8 B | 1 KiB | Geometric mean | Lowest |"
    ratio = measured["results"][1]["comparisons"][0]["ratio"]["median"]
    assert f"({ratio:.2f}) | **{mean}** |" in row
    assert (tree / "docs/plots/cpu.png").read_bytes().startswith(b"\x89PNG")
    quoted = f"Slide Rule | {measured['peers'][0]['name']} | 2 | {mean} |"
    assert quoted in (tree / "README.md").read_text()


def test_a_gpu_table_has_a_row_for_each_mode_and_the_set_up_times(tree, measured):
    on_gpu = changed(copy.deepcopy(measured), "machine", gpu={"name": "Loom", "count": 1})
    on_gpu["set_up_us"] = 20e3
    on_gpu["peers"][0] |= {"name": "NCCL 9", "kind": "nccl", "set_up_us": 700e3}
    on_gpu["summaries"][0]["peer_kind"] = "nccl"
    store(tree, "gpu", changed(on_gpu, "settings", threads=True, graph=True), on_gpu)
    assert update(tree, "gpu").returncode == 0
    generated = split_at(tree, "gpu")[1]
    assert re.findall(r"(?m)^\| (.*?) \| 2 \|", generated) == ["MPS, eager", "threads, graph"]
    assert "Allfold 20 to 20 ms, and NCCL 700 to 700 ms" in generated
    assert (tree / "README.md").read_text().count("| 1 × Loom | NCCL 9 | 2 |") == 2


def test_the_tables_across_hosts(tree):
    measured = report("--simulate-hosts 2x1 -b 1K -e 1K --placement out --against mpi=mpirun")
    store(tree, "cpu-simulated-hosts", measured)
    store(tree, "cpu", measured)
    assert "commands that the page gives" in update(tree, "cpu").stderr

    on_gpu = changed(copy.deepcopy(measured), "machine", gpu={"name": "Loom", "count": 1})
    (result,), (summary,) = on_gpu["results"], on_gpu["summaries"]
    (comparison,) = result["comparisons"]
    result["allfold"] |= {"caller_us": 5, "cpu_us": 70, "background_cpu_us": 30}
    comparison["timing"] |= {"caller_us": 9}
    result["comparisons"].append(comparison | {"peer": 1})
    names = {"nccl": "NCCL 9", "nccl-tuned": "NCCL 9 with socket threads"}
    on_gpu["peers"] = [{"kind": kind, "name": name} for kind, name in names.items()]
    on_gpu["summaries"] = [summary | {"peer_kind": kind} for kind in names]
    store(tree, "gpu-hosts", on_gpu, changed(on_gpu, "settings", graph=True))

    libraries = ("none", "nccl", "nccl-tuned", "allfold-nccl", "allfold")
    times = {name: {"time_ms": 2, "ratio": 1.5, "cpu_ms": 8} for name in libraries}
    facts = {"passed": True, "gpu": "Loom", "nccl": "9", "pytorch": "2.11", "layout": "2 x 2"}
    store(tree, "gpu-hosts-steps", facts | {"results": {"decode": times}})

    done = update(tree, "cpu-simulated-hosts", "gpu-hosts", "gpu-hosts-steps")
    assert done.returncode == 0, done.stderr
    generated = split_at(tree, "gpu-hosts")[1]
    assert "| NCCL, tuned | graph | 2 × 1 |" in generated
    assert "| 2 × 1 | Allfold | 70.0 (30.0) | 5.00 |" in generated
    assert "| Decode | 2 × 2 | 2.00 (1.50); 8.00 |" in split_at(tree, "gpu-hosts-steps")[1]
    assert (tree / "README.md").read_text().count("| 1 × Loom | NCCL 9 | 2 × 1 |") == 2


def test_the_pytorch_table_has_a_column_for_each_run(tree):
    (tree / "pytorch").mkdir()
    for ranks in (2, 4):
        (tree / f"pytorch/{ranks}.txt").write_text(PYTORCH_OUTPUT.format(ranks=ranks))
    assert update(tree, "pytorch").returncode == 0
    generated = split_at(tree, "pytorch")[1]
    assert "3 cores of Abacus, against Gloo in PyTorch 2.13.0" in generated
    assert "| `ring`, 1 KiB | 188 (0.77) | 188 (0.77) |" in generated
    assert "| `ring`, 1 KiB | 4 | 188.0 | 9.5 | 2.0 |" in generated
    assert "| `fsdp`, step | 2,000 (1.40) | 4,000 (1.40) |" in generated


def test_a_decode_table_has_the_mean_and_the_lowest_ratio_and_reaches_the_readme(tree):
    results = [
        {
            "case": "allocator",
            "ranks": 2,
            "row_length": 4096,
            "rows": rows,
            "time_us": 3,
            "ratio": ratio,
        }
        for rows, ratio in ((1, 8.0), (2, 1.0), (8, 1.0))
    ]
    (tree / "decode").mkdir()
    report = {"hardware": "1 × Abacus", "peer": "vLLM's beads", "results": results}
    (tree / "decode/all.json").write_text(json.dumps(report))
    assert update(tree, "decode").returncode == 0
    row = "| allocator | 4,096 | 2 | 3.00 (8.00) | 3.00 (1.00) | **2.00** | 1.00 at 2 |"
    assert row in split_at(tree, "decode")[1]
    assert (
        "1 to 8 rows | 1 × Abacus | vLLM's beads | 2 | 2.00 | 1.00 |"
        in (tree / "README.md").read_text()
    )


def test_the_elastic_tables(tree):
    ways = ("ddp", "elastic", "ddp-deterministic", "elastic-nondeterministic")
    report = {
        "settings": {"device": "cpu", "ranks": 4, "backend": "gloo", "sizes": [1024, 2, 128]},
        "pytorch": "2.11",
        "machine": {"gpu": None, "cores": 3, "cpu": "Abacus"},
        "steps": {way: {"time_ms": 200 + n, "ratio": 1 + n / 100} for n, way in enumerate(ways)},
        "kills": [{"step_ms": 300, "extra_ms": extra} for extra in (90, 10, 20)],
    }
    store(tree, "elastic", report)
    assert update(tree, "elastic").returncode == 0
    generated = split_at(tree, "elastic")[1]
    assert (
        "| 3 CPU cores | 4 | 2 × 128 × 1,024 | `gloo` | 200 (1.00) | 201 (1.01) | 203" in generated
    )
    assert "| 3 CPU cores | 4 | 2 × 128 × 1,024 | 3 | 300 | 20 | 90 |" in generated


def test_unfit_runs_are_refused_and_change_nothing(tree, measured):
    four_ranks = changed(measured, "settings", ranks=4)
    cases = [
        ("checked run that passed", four_ranks | {"passed": False}),
        ("checked run that passed", changed(four_ranks, "settings", check=False)),
        ("commands that the page gives", four_ranks | {"summaries": []}),
        ("one machine", changed(four_ranks, "machine", cpu="Abacus")),
        ("one range of sizes", changed(four_ranks, "settings", sizes=[8])),
        ("two results", measured),
    ]
    for message, second in cases:
        store(tree, "cpu", measured, second)
        assert message in update(tree, "cpu").stderr
    for name in (PAGE, "README.md"):
        assert (tree / name).read_text() == (ROOT / name).read_text()
