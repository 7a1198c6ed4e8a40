"""Who sends to whom in `sendrecv`."""

import re
from itertools import permutations

from allfold.bench.errors import RefusedError

Pairs = list[tuple[int, int]]

_MOST_IN_A_MATRIX = 256


def parse_numbers(text: str) -> list[int]:
    """Reads `0,1,0,2`; spaces, semicolons and brackets may stand between the numbers too."""
    words = re.split(r"\s*[,;]\s*|\s+", re.sub(r"[][()]", " ", text).strip().rstrip(",; "))
    for word in words:
        if not re.fullmatch(r"-?\d+", word):
            raise ValueError(f"{word!r} in {text!r} is not a whole number")
    return [int(word) for word in words]


def explicit(numbers: list[int], ranks: int) -> Pairs:
    """Takes the numbers two by two, as from and to."""
    if len(numbers) % 2:
        raise RefusedError(
            f"--pairs has an odd length, {len(numbers)}: rank {numbers[-1]} sends to nobody"
        )
    for number in numbers:
        if not 0 <= number < ranks:
            raise RefusedError(f"--pairs: rank {number} is out of range, 0 to {ranks - 1}")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def neighbours(ranks: int) -> Pairs:
    """0 and 1 exchange, as do 2 and 3; an odd last rank does with itself."""
    return [(rank, min(rank ^ 1, ranks - 1)) for rank in range(ranks)]


def to_next_host(hosts: list[int]) -> Pairs:
    """Each rank sends to its counterpart on the next host that has one, round to the first."""
    members = [[rank for rank, at in enumerate(hosts) if at == host] for host in sorted(set(hosts))]
    pairs: Pairs = []
    for place in range(max(map(len, members))):
        ring = [ranks[place] for ranks in members if place < len(ranks)]
        pairs += zip(ring, ring[1:] + ring[:1], strict=True)
    return sorted(pairs)


def across_hosts(per_host: list[int], ranks: int) -> Pairs:
    """The same, with runs of consecutive ranks for hosts."""
    if min(per_host) < 1:
        raise RefusedError(f"--ranks-per-host: {min(per_host)} is not at least 1")
    if len(per_host) == 1:
        per_host = [min(per_host[0], ranks - first) for first in range(0, ranks, per_host[0])]
    if sum(per_host) != ranks:
        raise RefusedError(f"--ranks-per-host adds up to {sum(per_host)} ranks, not {ranks}")
    return to_next_host([host for host, size in enumerate(per_host) for _ in range(size)])


def each_link(ranks: int) -> list[Pairs]:
    """Every ordered pair of ranks, each to be measured alone."""
    if not 2 <= ranks <= _MOST_IN_A_MATRIX:
        raise RefusedError(f"--matrix needs from 2 to {_MOST_IN_A_MATRIX} ranks")
    return [[(sender, receiver)] for sender, receiver in permutations(range(ranks), 2)]
