"""The generated blocks of a page, and the figures and tables in them."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Json = dict[str, Any]

PAGE = Path(__file__).resolve().parents[1] / "benchmarks.md"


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
