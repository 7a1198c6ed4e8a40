"""What the results add up to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import TypeVar

from allfold.bench.report import Call, Comparison, Measurement, Report

Key = TypeVar("Key", bound=Hashable)

#: A link is slow below this share of the median link's bandwidth.
SLOW = 0.7


def grouped(
    results: Iterable[Measurement], key: Callable[[Call], Key]
) -> dict[Key, list[Measurement]]:
    groups: dict[Key, list[Measurement]] = {}
    for result in results:
        groups.setdefault(key(result.call), []).append(result)
    return groups


def title(call: Call) -> str:
    """Names a call, but for its size and placement."""
    words = [call.collective, call.dtype, call.op]
    if call.pairs:
        words += [f"{sender}>{receiver}" for sender, receiver in call.pairs]
    return " ".join(word for word in words if word)


def full_title(call: Call) -> str:
    """Names a call, but for its size."""
    return f"{title(call)}, {'in place' if call.in_place else 'out of place'}"


def series(report: Report) -> dict[str, list[Measurement]]:
    """The results that differ only in size, under their names."""
    return grouped(report.results, full_title)


def peer_kinds(report: Report) -> list[str]:
    return list(dict.fromkeys(peer.kind for peer in report.peers))


def against_best(
    report: Report, results: list[Measurement], kind: str
) -> list[tuple[Call, Comparison]]:
    """At each size, the peer of that kind that does best against Allfold."""
    best = []
    for result in results:
        rivals = [each for each in result.comparisons if report.peers[each.peer].kind == kind]
        if rivals:
            best.append((result.call, min(rivals, key=lambda each: each.ratio.median)))
    return best


@dataclass(frozen=True)
class Summary:
    collective: str
    dtype: str | None
    op: str | None
    pairs: list[list[int]] | None
    in_place: bool
    peer_kind: str
    geometric_mean_ratio: float
    lowest_ratio: float
    lowest_ratio_bytes: int


def summarise(best: list[tuple[Call, Comparison]], kind: str) -> Summary:
    call, lowest = min(best, key=lambda each: each[1].ratio.median)
    return Summary(
        collective=call.collective,
        dtype=call.dtype,
        op=call.op,
        pairs=call.pairs,
        in_place=call.in_place,
        peer_kind=kind,
        geometric_mean_ratio=round(geometric_mean(each.ratio.median for _, each in best), 4),
        lowest_ratio=lowest.ratio.median,
        lowest_ratio_bytes=call.bytes,
    )


def summaries(report: Report) -> list[Summary]:
    return [
        summarise(best, kind)
        for results in series(report).values()
        for kind in peer_kinds(report)
        if (best := against_best(report, results, kind))
    ]


@dataclass(frozen=True)
class Matrix:
    dtype: str | None
    bytes: int
    #: By sender, then receiver.
    gb_per_s: list[list[float | None]]
    slow_links: list[tuple[int, int]]
    #: Those with most of their links out, or most of their links in, slow.
    slow_ranks: list[int]


def make_matrix(call: Call, links: dict[tuple[int, int], float], ranks: int) -> Matrix:
    limit = SLOW * median(links.values())
    slow = [link for link, bandwidth in links.items() if bandwidth < limit]

    def is_slow(rank: int) -> bool:
        most = max(sum(link[end] == rank for link in slow) for end in (0, 1))
        return most > max((ranks - 1) / 2, 1)

    rows = [[links.get((sender, to)) for to in range(ranks)] for sender in range(ranks)]
    return Matrix(call.dtype, call.bytes, rows, slow, list(filter(is_slow, range(ranks))))


def matrices(report: Report) -> list[Matrix]:
    """One for each type and size of a `--matrix` run."""
    found = []
    measured = [result for result in report.results if report.settings.matrix and result.call.pairs]
    for results in grouped(measured, lambda call: (call.dtype, call.bytes)).values():
        links = {
            (sender, receiver): result.allfold.algbw_gb_per_s
            for result in results
            for sender, receiver in result.call.pairs or ()
        }
        found.append(make_matrix(results[0].call, links, report.settings.ranks))
    return found
