"""Tables from the reports of the benchmarks in bindings/torch."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

from benchmark_tables.page import Json, common, size_text, table, time_text

DECODE_ROWS = (1, 8, 32, 64, 128, 512, 2048)
STEP_NAMES = {"ddp": "DDP", "fsdp": "FSDP2", "decode": "Decode"}
STEP_LIBRARIES = {
    "none": "Without communication",
    "nccl": "NCCL",
    "nccl-tuned": "NCCL, tuned",
    "allfold-nccl": "Allfold as `nccl`",
    "allfold": "Allfold's backend",
}
ELASTIC_WAYS = {
    "ddp": "DDP",
    "elastic": "The trainer",
    "elastic-nondeterministic": "With `deterministic=False`",
    "ddp-deterministic": "DDP, deterministic",
}


def summary_cells(ratios: dict[int, float]) -> list[str]:
    """The geometric mean, and the lowest ratio with its size."""
    lowest = min(ratios, key=ratios.__getitem__)
    return [f"**{geometric_mean(ratios.values()):.2f}**", f"{ratios[lowest]:.2f} at {lowest:,}"]


def case_text(call: str, size: str) -> str:
    return f"`{call}`, {size if size == 'step' else size_text(int(size.removesuffix(' B')))}"


def overhead_rows(ranks: int, text: str) -> Iterator[list[str]]:
    """The short calls, beside the times of PyTorch alone and of Allfold alone."""
    pattern = (
        r"(?m)^(\w+) ((?:8|1024) B) +allfold (\S+) µs"
        r".* PyTorch alone (\S+) µs.* Allfold alone (\S+) µs"
    )
    for call, size, *times in re.findall(pattern, text):
        yield [case_text(call, size), str(ranks), *times]


def pytorch_paragraphs(folder: Path) -> Iterator[str]:
    """Reads what bindings/torch/benchmark.py printed, in one file for each number of ranks."""
    cells: dict[int, dict[str, str]] = {}
    overheads: list[list[str]] = []
    captions = []
    for path in folder.glob("*.txt"):
        text = path.read_text(encoding="utf-8")
        header = re.search(r"(?m)^(\d+) ranks on (.*), with (PyTorch .*)$", text)
        lines = re.findall(
            r"(?m)^(\w+) (\d+ B|step) +allfold (\S+) µs.* gloo \S+ µs \((.*?)×", text
        )
        if not (header and lines):
            sys.exit(f"{path} is not from bindings/torch/benchmark.py against Gloo")
        captions.append(f"Measured on {header[2]}, against Gloo in {header[3]}.")
        column = cells[int(header[1])] = {}
        for call, size, time, ratio in lines:
            column[case_text(call, size)] = f"{time_text(float(time))} ({ratio})"
        overheads += overhead_rows(int(header[1]), text)
    yield common(captions, "machine and version")
    common((", ".join(column) for column in cells.values()), "list of cases")
    counts = sorted(cells)
    rows = ([case, *(cells[ranks][case] for ranks in counts)] for case in cells[counts[0]])
    yield table(["Case"], [f"{ranks} ranks" for ranks in counts], rows)
    if overheads:
        figures = ["Ranks", "Through PyTorch", "PyTorch alone", "Allfold alone"]
        yield table(["Short call"], figures, sorted(overheads, key=lambda row: int(row[1])))


def step_paragraphs(folder: Path) -> Iterator[str]:
    """Reads the reports of bindings/torch/step_benchmark.py."""
    captions, rows = [], []
    for path in sorted(folder.glob("*.json")):
        report = json.loads(path.read_text(encoding="utf-8"))
        complete = all(STEP_LIBRARIES.keys() <= each.keys() for each in report["results"].values())
        if not (report["passed"] and complete):
            sys.exit(f"{path} is not from a run on a GPU that passed with every library")
        captions.append(
            f"Measured on 1 × {report['gpu']}, against NCCL {report['nccl']}, "
            f"with PyTorch {report['pytorch']}."
        )
        for workload, results in report["results"].items():
            cells = [
                f"{time_text(each['time_ms'])} ({each['ratio']:.2f}); {time_text(each['cpu_ms'])}"
                for each in map(results.get, STEP_LIBRARIES)
            ]
            rows.append([STEP_NAMES[workload], report["layout"].replace("x", "×"), *cells])
    yield common(captions, "machine and version")
    yield table(["Step", "Ranks"], STEP_LIBRARIES.values(), rows)


def elastic_paragraphs(folder: Path) -> Iterator[str]:
    """Reads the reports of bindings/torch/elastic_benchmark.py."""
    captions, gpus, steps, kills = [], set(), [], []
    for path in sorted(folder.glob("*.json")):
        report = json.loads(path.read_text(encoding="utf-8"))
        given = report["settings"]
        machine = report["machine"]
        captions.append(f"Measured with PyTorch {report['pytorch']}, on {machine['cpu']}")
        gpus |= {report.get("gpu")} - {None}
        sizes = " × ".join(f"{each:,}" for each in (*given["sizes"][1:], given["sizes"][0]))
        device = f"{machine['cores']} CPU cores" if given["device"] == "cpu" else "GPU"
        labels = [device, str(given["ranks"]), sizes]
        if ways := report.get("steps"):
            cells = [
                f"{time_text(each['time_ms'])} ({each['ratio']:.2f})"
                for each in map(ways.get, ELASTIC_WAYS)
            ]
            steps.append([*labels, f"`{given['backend']}`", *cells])
        if each_kill := report.get("kills"):
            extras = [each["extra_ms"] for each in each_kill]
            times = median(each["step_ms"] for each in each_kill), median(extras), max(extras)
            kills.append([*labels, str(len(extras)), *(f"{time:,.0f}" for time in times)])
    yield common(captions, "machine and version") + "".join(f" and 1 × {x}" for x in gpus) + "."
    labels = ["Device", "Ranks", "Micro-batch"]
    yield table([*labels, "DDP's backend"], ELASTIC_WAYS.values(), steps)
    yield "From a kill to the end of the next step, in milliseconds:"
    yield table(labels, ["Kills", "That step", "Beyond it, median", "Beyond it, most"], kills)


def parts_paragraphs(folder: Path) -> Iterator[str]:
    """Reads the reports of bindings/torch/parts_benchmark.py."""
    for path in sorted(folder.glob("*.json")):
        report = json.loads(path.read_text(encoding="utf-8"))
        counts = [result["count"] for result in report["series"][0]["results"]]
        shown = counts[::2]
        rows = []
        for each in report["series"]:
            results = {result["count"]: result for result in each["results"]}
            ratios = {count: result["ratio"] for count, result in results.items()}
            rows.append(
                [
                    *(str(each[label]) for label in ("ranks", "parts", "dtype")),
                    *(f"{time_text(results[n]['time_us'])} ({ratios[n]:.2f})" for n in shown),
                    *summary_cells(ratios),
                ]
            )
        yield f"Measured on {report['hardware']}, at {len(counts)} lengths of a part."
        columns = [*(f"{count:,}" for count in shown), "Geometric mean", "Lowest"]
        yield table(["Ranks", "Parts", "Type"], columns, rows)


def decode_paragraphs(folder: Path) -> Iterator[str]:
    """Reads reports like those of bindings/torch/rms_norm_benchmark.py.

    A result may name its `case`, and has no `ratio` if there is no peer.
    """
    captions = []
    series: dict[tuple[str, int, int], dict[int, Json]] = {}
    for path in sorted(folder.glob("*.json")):
        report = json.loads(path.read_text(encoding="utf-8"))
        against = f", against {report['peer']}" if "peer" in report else ""
        captions.append(f"Measured on {report['hardware']}{against}")
        for result in report["results"]:
            key = (result.get("case", "bfloat16"), result["row_length"], result["ranks"])
            series.setdefault(key, {})[result["rows"]] = result
    sizes = (
        f"{len(each)} sizes from {min(each)} to {max(each):,} rows" for each in series.values()
    )
    yield f"{common(captions, 'machine and peer')}, at {common(sizes, 'range of sizes')}."
    shown = [rows for rows in DECODE_ROWS if all(rows in each for each in series.values())]
    columns = [f"{rows:,}" for rows in shown]
    lines = []
    for (case, length, ranks), each in series.items():
        ratios = {rows: result["ratio"] for rows, result in each.items() if "ratio" in result}
        line = [case, f"{length:,}", str(ranks)]
        for rows in shown:
            line.append(
                time_text(each[rows]["time_us"]) + (f" ({ratios[rows]:.2f})" if ratios else "")
            )
        if ratios:
            line += summary_cells(ratios)
        lines.append(line)
    summary = ["Geometric mean", "Lowest"] if against else []
    yield table(["Case", "Row length", "Ranks"], [*columns, *summary], lines)


PARAGRAPHS = {
    "pytorch": pytorch_paragraphs,
    "gpu-hosts-steps": step_paragraphs,
    "elastic": elastic_paragraphs,
    "parts": parts_paragraphs,
    **dict.fromkeys(
        ("decode", "decode-others", "decode-fused", "fused-gpu", "fused-cpu", "tensor-parallel"),
        decode_paragraphs,
    ),
}
