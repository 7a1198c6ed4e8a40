"""The README's figures, which are quoted from the benchmark page."""

import re
import sys
from collections.abc import Iterator

from benchmark_tables.page import block, table, with_block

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
