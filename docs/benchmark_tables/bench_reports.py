"""Tables and plots from the reports of `allfold bench --json`."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from matplotlib.figure import Figure

from benchmark_tables.page import PAGE, Json, common, size_text, table, time_text

KIB, MIB = 2**10, 2**20
CPU_SIZES = (KIB, 16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB)
GPU_SIZES = (KIB, 16 * KIB, 256 * KIB, MIB, 16 * MIB, 256 * MIB)
HOSTS_SIZES = (KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
PEER_NAMES = {"mpi": "MPI", "nccl": "NCCL", "nccl-tuned": "NCCL, tuned", "gloo": "Gloo"}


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
    shows_floor: bool = False


SUBJECTS = {
    "cpu": Subject(("Ranks",), (8, *CPU_SIZES), plotted=True, shows_floor=True),
    "cpu-many-cores": Subject(("Ranks",), (8, *CPU_SIZES), shows_floor=True),
    "cpu-allocator": Subject(("Ranks",), (256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB)),
    "cpu-others": Subject(("Collective", "Ranks"), (64, *CPU_SIZES), shows_floor=True),
    "cpu-others-many-cores": Subject(("Collective", "Ranks"), (64, *CPU_SIZES), shows_floor=True),
    "cpu-types": Subject(("Type",), (256 * KIB, 4 * MIB, 64 * MIB), has_peer=False),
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


@dataclass(frozen=True)
class Series:
    """One row of a table: a call at every size, against the best peer of one kind."""

    labels: dict[str, Any]
    #: Allfold's time in µs, by size.
    times: dict[int, float]
    ratios: dict[int, float]
    summary: Json | None
    #: The floor's time in µs and the peer's, by size.
    floors: dict[int, tuple[float, float]] = field(default_factory=dict)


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
            if floors := [each["floor_us"] for each in peers if each["floor_us"]]:
                series.floors[call["bytes"]] = median(floors), best["timing"]["time_us"]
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


def floor_cells(series: Series, sizes: list[int]) -> Iterator[str]:
    """As `figure_cells`, for a library that took no longer than the floor."""
    ratios = {size: peer / floor for size, (floor, peer) in series.floors.items()}
    for size in sizes:
        yield f"{time_text(series.floors[size][0])} ({ratios[size]:.2f})"
    yield f"{geometric_mean(ratios.values()):.2f}"
    lowest = min(ratios, key=ratios.__getitem__)
    yield f"{ratios[lowest]:.2f} at {size_text(lowest)}"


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
    if subject.shows_floor:
        yield "The [floor](#the-floor) in the same runs, and the peer's time divided by it:"
        cells = ([*map(str, key), *floor_cells(series, sizes)] for key, series in rows.items())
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
