#!/usr/bin/env python3
"""Rewrites docs/benchmarks.md's results from reports of `allfold bench --against ... --json`.

Usage: docs/update_benchmarks.py [--hosts] REPORT.json...

The reports replace their machine's table in the section that they belong to. Some sections'
first table has a plot too. With --hosts, the reports are from two hosts.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Json = dict[str, Any]

PAGE = Path(__file__).with_name("benchmarks.md")
CPU_SIZES = [8, 2**10, 2**14, 2**18, 2**22, 2**26]
GPU_SIZES = [2**10, 2**13, 2**16, 2**20, 2**24, 2**28]
PLOTTED = ("cpu", "allocator", "others", "gpu")
SHOWN_SIZES = {
    "cpu": CPU_SIZES,
    "allocator": [2**18, 2**20, 2**22, 2**24, 2**26],
    "others": [32, *CPU_SIZES[1:]],
    "hosts": CPU_SIZES,
    "gpu": GPU_SIZES,
    "gpu float8": GPU_SIZES,
    "gpu allocator": GPU_SIZES,
    "gpu others": GPU_SIZES,
    "gpu without MPS": GPU_SIZES[:-1],
}
SERIES = ("collective", "dtype", "op", "pairs", "in_place")
PEERS = {"mpi": "best MPI", "nccl": "NCCL", "gloo": "Gloo"}


def size_text(size: int) -> str:
    power = max(size.bit_length() - 1, 0) // 10
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def time_text(time: float) -> str:
    return f"{time:,.{sum(time < limit for limit in (100, 10))}f}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def section_of(report: Json) -> str:
    if "--hosts" in sys.argv:
        return "hosts"
    settings, gpu = report["settings"], report["machine"]["gpu"]
    prefix = "gpu " if gpu else ""
    if any(summary["collective"] != "all_reduce" for summary in report["summaries"]):
        return f"{prefix}others"
    if settings["buffers"] == "allocator":
        return f"{prefix}allocator"
    if not gpu:
        return "cpu"
    if not (settings["threads"] or gpu["mps"]):
        return "gpu without MPS"
    return "gpu float8" if settings["dtypes"][0].startswith("float8") else "gpu"


def hardware(report: Json) -> str:
    machine = report["machine"]
    if machine["gpu"]:
        return f"{machine['gpu']['count']} × {machine['gpu']['name']}"
    return f"{machine['cores']} cores of {machine['cpu']} ({machine['instruction_set']})"


def case(report: Json, summary: Json) -> str:
    settings, gpu = report["settings"], report["machine"]["gpu"]
    ranks = "threads" if settings["threads"] else "processes"
    across_hosts = section_of(report) == "hosts"
    facts = {
        f"`{summary['collective']}`": summary["collective"] != "all_reduce",
        f"{settings['ranks']} {ranks}": not across_hosts,
        f"2 × {settings['ranks'] // 2} ranks": across_hosts,
        "MPS": gpu and gpu["mps"],
        "graph" if settings["graph"] else "eager": gpu,
        f"against {PEERS[summary['peer_kind']]}": gpu and summary["peer_kind"] != "nccl",
        "registered": settings["buffers"] == "registered",
        summary["dtype"]: not gpu and summary["dtype"] != "float32",
        "in place": summary["in_place"],
    }
    return ", ".join(fact for fact, applies in facts.items() if applies)


def best_by_size(report: Json, summary: Json) -> dict[int, Json]:
    """Each size's comparison with the lowest ratio."""
    best = {}
    for result in report["results"]:
        rivals = [
            each
            for each in result["comparisons"]
            if report["peers"][each["peer"]]["kind"] == summary["peer_kind"]
        ]
        if rivals and all(result["call"][key] == summary[key] for key in SERIES):
            best[result["call"]["bytes"]] = min(rivals, key=lambda each: each["ratio"]["median"])
    return best


def series_rows(report: Json, summary: Json, sizes: list[int]) -> Iterator[str]:
    best = best_by_size(report, summary)
    shown = [best.get(size) for size in sizes]
    ours = [time_text(each["allfold_time_us"]) if each else "" for each in shown]
    theirs = [time_text(each["timing"]["time_us"]) if each else "" for each in shown]
    ratios = [f"{each['ratio']['median']:.2f}" if each else "" for each in shown]
    mean = f"**{summary['geometric_mean_ratio']:.2f}**"
    lowest = f"{summary['lowest_ratio']:.2f} at {size_text(summary['lowest_ratio_bytes'])}"
    if report["machine"]["gpu"]:
        cells = [
            f"{time} ({ratio})" if time else "" for time, ratio in zip(ours, ratios, strict=True)
        ]
        yield row(case(report, summary), *cells, mean, lowest)
        return
    yield row(case(report, summary), "Allfold, µs", *ours, "", "")
    yield row("", f"{PEERS[summary['peer_kind']]}, µs", *theirs, "", "")
    yield row("", "ratio", *ratios, mean, lowest)


def table(reports: list[Json], sizes: list[int]) -> Iterator[str]:
    """For reports from one machine."""
    peers = ", ".join(dict.fromkeys(peer["name"] for each in reports for peer in each["peers"]))
    yield f"On {hardware(reports[0])}, against {peers}:"
    yield ""
    labels = ["Case"] if reports[0]["machine"]["gpu"] else ["Case", ""]
    yield row(*labels, *map(size_text, sizes), "Geometric mean", "Lowest")
    yield row(*["---"] * len(labels), *["---:"] * (len(sizes) + 2))
    for report in reports:
        for summary in report["summaries"]:
            yield from series_rows(report, summary, sizes)


def plot(reports: list[Json], path: Path) -> None:
    """A panel for each number of ranks: its ratios by size."""
    counts = sorted({report["settings"]["ranks"] for report in reports})
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for axes, ranks in zip(panels, counts, strict=True):
        for report in (each for each in reports if each["settings"]["ranks"] == ranks):
            for summary in report["summaries"]:
                best = best_by_size(report, summary)
                ratios = [each["ratio"]["median"] for each in best.values()]
                label = summary["collective"]
                if report["machine"]["gpu"]:
                    label = case(report, summary).removeprefix(f"{ranks} ")
                axes.plot(list(best), ratios, ".-", label=label)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda size, _: size_text(int(size)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.locator_params(axis="x", numticks=5)
        axes.set_title(f"{ranks} ranks")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(f"{PEERS[reports[0]['peers'][0]['kind']]}'s time / Allfold's")
    panels[0].legend(fontsize="small")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def rewrite(page: str, name: str, machines: dict[str, list[Json]]) -> str:
    """Keeps the tables of other machines."""
    start, end = f"<!-- {name} tables -->", f"<!-- end of {name} tables -->"
    before, rest = page.split(start)
    old, after = rest.split(end)
    found = re.finditer(r"(?m)^On (.*), against .*\n\n(\|.*\n)+", old)
    tables = {each[1]: each[0].strip() for each in found}
    for machine, reports in machines.items():
        tables[machine] = "\n".join(table(reports, SHOWN_SIZES[name]))
    if name in PLOTTED and (first := machines.get(next(iter(tables)))):
        plot(first, PAGE.with_name("plots") / f"{name}.png")
    return before + "\n\n".join([start, *tables.values(), end]) + after


def load(path: str) -> Json:
    report: Json = json.loads(Path(path).read_text(encoding="utf-8"))
    if not (report["passed"] and report["settings"]["check"] and report["summaries"]):
        sys.exit(f"{path} is not from a checked run against a peer that passed")
    return report


def main(paths: Iterable[str]) -> None:
    machines: dict[str, dict[str, list[Json]]] = {}
    for report in map(load, paths):
        machines.setdefault(section_of(report), {}).setdefault(hardware(report), []).append(report)
    page = PAGE.read_text(encoding="utf-8")
    for name, groups in machines.items():
        page = rewrite(page, name, groups)
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    given = [word for word in sys.argv[1:] if word != "--hosts"]
    if not given or given[0].startswith("-"):
        sys.exit(__doc__)
    main(given)
