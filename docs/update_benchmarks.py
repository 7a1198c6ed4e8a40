#!/usr/bin/env python3
"""Rewrites the tables and plots of docs/benchmarks.md, and then the README's figures from them.

Each folder is named after a subject of the page, and holds the output of that subject's commands.
Its contents replace the subject's table. Subjects without a folder keep theirs.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from matplotlib.figure import Figure

Json = dict[str, Any]

PAGE = Path(__file__).resolve().with_name("benchmarks.md")
README = PAGE.parents[1] / "README.md"
KIB, MIB = 2**10, 2**20
CPU_SIZES = (KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB)
GPU_SIZES = (KIB, 16 * KIB, 256 * KIB, MIB, 16 * MIB, 256 * MIB)
HOSTS_SIZES = (KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
DECODE_ROWS = (1, 8, 32, 64, 128, 512, 2048)
DECODE_SUBJECTS = (
    "decode",
    "decode-others",
    "decode-fused",
    "fused-gpu",
    "fused-cpu",
    "tensor-parallel",
)
PEER_NAMES = {"mpi": "MPI", "nccl": "NCCL", "nccl-tuned": "NCCL, tuned", "gloo": "Gloo"}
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


@dataclass(frozen=True)
class Subject:
    """The layout of a table that is made from reports of `allfold bench --json`."""

    #: The columns that tell its rows apart.
    labels: tuple[str, ...]
    #: The sizes that get a column, if they were measured.
    sizes: tuple[int, ...]
    plotted: bool = False
    has_peer: bool = True
    simulates_hosts: bool = False


SUBJECTS = {
    "cpu": Subject(("Ranks",), (8, *CPU_SIZES), plotted=True),
    "cpu-many-cores": Subject(("Ranks",), (8, *CPU_SIZES)),
    "cpu-allocator": Subject(("Ranks",), (256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)),
    "cpu-others": Subject(("Collective", "Ranks"), (64, *CPU_SIZES)),
    "cpu-types": Subject(("Type",), (128 * KIB, 2 * MIB, 32 * MIB, 512 * MIB), has_peer=False),
    "hosts": Subject(("Peer", "Ranks"), (8, *CPU_SIZES)),
    "cpu-simulated-hosts": Subject(("Ranks",), (8, *CPU_SIZES), simulates_hosts=True),
    "gpu": Subject(("Mode", "Ranks"), GPU_SIZES, plotted=True),
    "gpu-registered": Subject(("Buffers", "Ranks"), GPU_SIZES),
    "gpu-others": Subject(("Collective", "Type", "Mode"), GPU_SIZES),
    "gpu-time-sliced": Subject(("Peer", "Ranks"), GPU_SIZES),
    "gpu-hosts": Subject(("Peer", "Launch", "Ranks"), HOSTS_SIZES, simulates_hosts=True),
    "gpu-hosts-others": Subject(
        ("Peer", "Collective", "Launch"), HOSTS_SIZES, simulates_hosts=True
    ),
}

#: The README's rows: the text, the subject, the peer, and the labels of the rows that it quotes.
#: A subject that has no table gets no row.
HEADLINES: list[tuple[str, str, str, dict[str, str]]] = [
    ("CPU", "cpu", "MPI", {}),
    ("CPU, a core for every rank", "cpu-many-cores", "MPI", {}),
    ("GPU, threads, CUDA graph", "gpu", "NCCL", {"Mode": "threads, graph"}),
    ("GPU, processes under MPS, eager", "gpu", "NCCL", {"Mode": "MPS, eager"}),
    (
        "GPU, processes under MPS, CUDA graph, each library's allocator",
        "gpu-registered",
        "NCCL",
        {"Buffers": "`allocator`"},
    ),
    (
        "GPU decode, under MPS, CUDA graph, rows of 4,096",
        "decode",
        "vLLM",
        {"Case": "allocator", "Row length": "4,096"},
    ),
    (
        "GPU fused call, under MPS, CUDA graph, rows of 4,096",
        "decode-fused",
        "FlashInfer",
        {"Case": "bfloat16", "Row length": "4,096"},
    ),
    ("GPU, time-sliced processes", "gpu-time-sliced", "NCCL", {"Peer": "NCCL"}),
    ("TCP between two network namespaces", "hosts", "MPI", {"Peer": "MPI"}),
    ("CPU, simulated hosts over TCP", "cpu-simulated-hosts", "MPI", {}),
    (
        "GPU, simulated hosts over TCP, eager",
        "gpu-hosts",
        "NCCL",
        {"Peer": "NCCL", "Launch": "eager"},
    ),
    (
        "GPU, simulated hosts over TCP, CUDA graph",
        "gpu-hosts",
        "NCCL",
        {"Peer": "NCCL", "Launch": "graph"},
    ),
]


def size_text(size: int) -> str:
    power = max(size.bit_length() - 1, 0) // 10
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def time_text(time: float) -> str:
    return f"{time:,.{sum(time < limit for limit in (100, 10))}f}"


def table(labels: Iterable[str], figures: Iterable[str], rows: Iterable[list[str]]) -> str:
    """The columns of labels are aligned left, and those of figures right."""
    header = dict.fromkeys(labels, "---") | dict.fromkeys(figures, "---:")
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, header.values(), *rows))


def common(values: Iterable[str], what: str) -> str:
    distinct = sorted(set(values))
    if len(distinct) != 1:
        sys.exit(f"the runs of one subject must have one {what}, but have {distinct}")
    return distinct[0]


def block(text: str, name: str) -> re.Match[str]:
    """The generated part of a page. Group 1 is what lies between its markers."""
    found = re.search(f"<!-- generated: {name} -->(.*?)<!-- end of {name} -->", text, re.DOTALL)
    if not found:
        sys.exit(f"there are no markers for {name}")
    return found


def with_block(text: str, name: str, paragraphs: Iterable[str]) -> str:
    start, end = block(text, name).span(1)
    return "\n\n".join([text[:start], *paragraphs, text[end:]])


@dataclass(frozen=True)
class Series:
    """One row of a table: a call at every size, against the best peer of one kind."""

    labels: dict[str, Any]
    #: Allfold's time in µs, by size.
    times: dict[int, float]
    ratios: dict[int, float]
    summary: Json | None


def load(path: Path, name: str) -> Json:
    report: Json = json.loads(path.read_text(encoding="utf-8"))
    if not (report["passed"] and report["settings"]["check"]):
        sys.exit(f"{path} is not from a checked run that passed")
    on_right_device = bool(report["machine"]["gpu"]) == name.startswith("gpu")
    subject = SUBJECTS[name]
    on_right_hosts = report["settings"].get("simulate_hosts", False) == subject.simulates_hosts
    if not (on_right_device and on_right_hosts) or bool(report["summaries"]) != subject.has_peer:
        sys.exit(f"{path} is not from the commands that the page gives for {name}")
    return report


def hardware(report: Json) -> str:
    machine = report["machine"]
    if machine["gpu"]:
        return f"{machine['gpu']['count']} × {machine['gpu']['name']}"
    return f"{machine['cores']} cores of {machine['cpu']}"


def size_range(report: Json) -> str:
    sizes = report["settings"]["sizes"]
    return f"{len(sizes)} sizes from {size_text(sizes[0])} to {size_text(sizes[-1])}"


def ranks_of(settings: Json) -> int | str:
    if not settings.get("simulate_hosts"):
        return int(settings["ranks"])
    counts = Counter[int](settings["hosts"]).values()
    if len(set(counts)) == 1:
        return f"{len(counts)} × {max(counts)}"
    return " + ".join(map(str, counts))


def series_of(report: Json, collective: str, dtype: str, summary: Json | None) -> Series:
    settings = report["settings"]
    kind = summary["peer_kind"] if summary else None
    ranks_are = "threads" if settings["threads"] else "MPS"
    launch = "graph" if settings["graph"] else "eager"
    labels = {
        "Collective": f"`{collective}`",
        "Type": dtype,
        "Ranks": ranks_of(settings),
        "Mode": f"{ranks_are}, {launch}",
        "Launch": launch,
        "Buffers": f"`{settings['buffers']}`",
        "Peer": PEER_NAMES[kind] if kind else None,
    }
    series = Series(labels, {}, {}, summary)
    for result in report["results"]:
        call = result["call"]
        if (call["collective"], call["dtype"], call["in_place"]) != (collective, dtype, False):
            continue
        series.times[call["bytes"]] = result["allfold"]["time_us"]
        peers = [c for c in result["comparisons"] if report["peers"][c["peer"]]["kind"] == kind]
        if peers:
            best = min(peers, key=lambda each: each["ratio"]["median"])
            series.times[call["bytes"]] = best["allfold_time_us"]
            series.ratios[call["bytes"]] = best["ratio"]["median"]
    return series


def all_series(report: Json) -> list[Series]:
    """Only out-of-place calls go on the page."""
    if not report["peers"]:
        return [series_of(report, "all_reduce", t, None) for t in report["settings"]["dtypes"]]
    summaries = [each for each in report["summaries"] if not each["in_place"]]
    return [series_of(report, each["collective"], each["dtype"], each) for each in summaries]


def figure_cells(series: Series, sizes: list[int]) -> Iterator[str]:
    for size in sizes:
        time = series.times[size]
        note = f"{series.ratios[size]:.2f}" if series.summary else f"{size / time / 1e3:.1f}"
        yield f"{time_text(time)} ({note})"
    if summary := series.summary:
        yield f"**{summary['geometric_mean_ratio']:.2f}**"
        yield f"{summary['lowest_ratio']:.2f} at {size_text(summary['lowest_ratio_bytes'])}"


def plot(rows: list[Series], peer: str, path: Path) -> None:
    """Draws the ratios by size, in one panel for each number of ranks."""
    counts = sorted({series.labels["Ranks"] for series in rows})
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for axes, ranks in zip(panels, counts, strict=True):
        lines = [series for series in rows if series.labels["Ranks"] == ranks]
        for each in lines:
            axes.plot(*zip(*each.ratios.items(), strict=True), ".-", label=each.labels["Mode"])
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda size, _: size_text(int(size)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.locator_params(axis="x", numticks=5)
        axes.set_title(f"{ranks} ranks")
        axes.grid(alpha=0.3)
        if len(lines) > 1:
            axes.legend(fontsize="small")
    panels[0].set_ylabel(f"{peer}'s time / Allfold's")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def set_up_times(reports: list[Json]) -> str:
    def span(times: list[float]) -> str:
        return f"{min(times) / 1e3:,.0f} to {max(times) / 1e3:,.0f} ms"

    ours = span([report["set_up_us"] for report in reports])
    theirs = span([report["peers"][0]["set_up_us"] for report in reports])
    return f"In these runs, making a communicator took Allfold {ours}, and NCCL {theirs}."


def cost_table(reports: list[Json], sizes: list[int]) -> str:
    """Each library's CPU time in eager calls, and the longest that one held its caller."""
    rows = []
    for report in (each for each in reports if not each["settings"]["graph"]):
        names = ["Allfold", *(PEER_NAMES[peer["kind"]] for peer in report["peers"])]
        timings: list[dict[int, Json]] = [{} for _ in names]
        for result in (each for each in report["results"] if not each["call"]["in_place"]):
            timings[0][result["call"]["bytes"]] = result["allfold"]
            for each in result["comparisons"]:
                timings[each["peer"] + 1][result["call"]["bytes"]] = each["timing"]
        for name, own in zip(names, timings, strict=True):
            cells = [
                f"{time_text(own[size]['cpu_us'])} ({time_text(own[size]['background_cpu_us'])})"
                for size in sizes
            ]
            held = max(timing["caller_us"] for timing in own.values())
            rows.append([str(ranks_of(report["settings"])), name, *cells, time_text(held)])
    return table(["Ranks", "Library"], [*map(size_text, sizes), "The caller is held"], rows)


def bench_paragraphs(folder: Path) -> Iterator[str]:
    name, subject = folder.name, SUBJECTS[folder.name]
    reports = [load(path, name) for path in sorted(folder.glob("*.json"))]
    machine = common(map(hardware, reports), "machine")
    measured = common(map(size_range, reports), "range of sizes")
    rows: dict[tuple[Any, ...], Series] = {}
    for series in (each for report in reports for each in all_series(report)):
        key = tuple(series.labels[label] for label in subject.labels)
        if rows.setdefault(key, series) is not series:
            sys.exit(f"{folder} has two results for the row {key}")
    rows = dict(sorted(rows.items()))

    sizes = [size for size in subject.sizes if all(size in row.times for row in rows.values())]
    columns = list(map(size_text, sizes))
    if subject.has_peer:
        peers = ", ".join(sorted({peer["name"] for each in reports for peer in each["peers"]}))
        yield f"Measured on {machine}, against {peers}, at {measured}."
        columns += ["Geometric mean", "Lowest"]
    else:
        yield f"Measured on {machine}."
    cells = ([*map(str, key), *figure_cells(series, sizes)] for key, series in rows.items())
    yield table(subject.labels, columns, cells)
    if name == "gpu":
        yield set_up_times(reports)
    if name == "gpu-hosts":
        yield "CPU time of an eager call (and its part in the background), in microseconds:"
        yield cost_table(reports, sizes)
    if subject.plotted:
        peer = PEER_NAMES[reports[0]["peers"][0]["kind"]]
        plot(list(rows.values()), peer, PAGE.with_name("plots") / f"{name}.png")
        yield f"![The ratio to {peer} at each size](plots/{name}.png)"


def pytorch_paragraphs(folder: Path) -> Iterator[str]:
    """Reads what bindings/torch/benchmark.py printed, in one file for each number of ranks."""
    cells: dict[int, dict[str, str]] = {}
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
            amount = size if size == "step" else size_text(int(size.removesuffix(" B")))
            column[f"`{call}`, {amount}"] = f"{time_text(float(time))} ({ratio})"
    yield common(captions, "machine and version")
    common((", ".join(column) for column in cells.values()), "list of cases")
    counts = sorted(cells)
    rows = ([case, *(cells[ranks][case] for ranks in counts)] for case in cells[counts[0]])
    yield table(["Case"], [f"{ranks} ranks" for ranks in counts], rows)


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
            lowest = min(ratios, key=ratios.__getitem__)
            rows.append(
                [
                    *(str(each[label]) for label in ("ranks", "parts", "dtype")),
                    *(f"{time_text(results[n]['time_us'])} ({ratios[n]:.2f})" for n in shown),
                    f"**{geometric_mean(ratios.values()):.2f}**",
                    f"{ratios[lowest]:.2f} at {lowest:,}",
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
            lowest = min(ratios, key=ratios.__getitem__)
            line += [
                f"**{geometric_mean(ratios.values()):.2f}**",
                f"{ratios[lowest]:.2f} at {lowest:,}",
            ]
        lines.append(line)
    summary = ["Geometric mean", "Lowest"] if against else []
    yield table(["Case", "Row length", "Ranks"], [*columns, *summary], lines)


def table_rows(page: str, name: str) -> list[dict[str, str]]:
    """Of the subject's first table."""
    first = next(part for part in block(page, name)[1].split("\n\n") if part.startswith("|"))
    lines = re.findall(r"(?m)^\| (.*) \|$", first)
    header, _, *rows = (line.split(" | ") for line in lines)
    return [dict(zip(header, cells, strict=True)) for cells in rows]


def headline_rows(page: str) -> Iterator[list[str]]:
    for text, name, peer, labels in HEADLINES:
        if "|" not in block(page, name)[1]:
            continue
        caption = re.search(
            r"Measured on (.*), against (.*), at .* from (.*)\.", block(page, name)[1]
        )
        rows = [row for row in table_rows(page, name) if labels.items() <= row.items()]
        if not (caption and rows):
            sys.exit(f"the table of {name} lacks what the README quotes for {text!r}")
        peers = caption[2].split(", ")
        yield [
            f"{text}; {caption[3]}",
            caption[1],
            ", ".join(each for each in peers if peer in each and "socket threads" not in each),
            ", ".join(row["Ranks"] for row in rows),
            ", ".join(row["Geometric mean"].strip("*") for row in rows),
            min((row["Lowest"].split()[0] for row in rows), key=float),
        ]


def readme_from(page: str, readme: str) -> str:
    figures = table(["Case", "Machine", "Peer"], ["Ranks", "Ratio", "Lowest"], headline_rows(page))
    return with_block(readme, "figures", [figures])


def main() -> None:
    special = {"pytorch": pytorch_paragraphs, "gpu-hosts-steps": step_paragraphs}
    special |= {"elastic": elastic_paragraphs, "parts": parts_paragraphs}
    special |= dict.fromkeys(DECODE_SUBJECTS, decode_paragraphs)
    names = [*SUBJECTS, *special]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Subjects: {', '.join(names)}.")
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--check", action="store_true", help="only say whether the README agrees with the page"
    )
    arguments = parser.parse_args()
    page, readme = PAGE.read_text(encoding="utf-8"), README.read_text(encoding="utf-8")
    if arguments.check:
        if readme_from(page, readme) != readme:
            sys.exit("README.md disagrees with docs/benchmarks.md: run docs/update_benchmarks.py")
        return

    for folder in arguments.folders:
        if folder.name not in names or not folder.is_dir():
            parser.error(f"{folder} is not a folder that is named after a subject")
        paragraphs = special.get(folder.name, bench_paragraphs)
        page = with_block(page, folder.name, paragraphs(folder))
        names.remove(folder.name)
    README.write_text(readme_from(page, readme), encoding="utf-8")
    PAGE.write_text(page, encoding="utf-8")
    print(f"Tables that were not replaced: {', '.join(names) or 'none'}")


if __name__ == "__main__":
    main()
