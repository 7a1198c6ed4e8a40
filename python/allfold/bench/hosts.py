"""Hosts that are simulated on one machine."""

import re

from allfold._limits import MOST_RANKS


def parse_layout(text: str) -> list[int]:
    """Each rank's host, from `2x4` (hosts times ranks on each) or `3+1` (each host's ranks)."""
    plain = "".join(text.lower().split())
    if even := re.fullmatch(r"(\d{1,5})[x×*](\d{1,5})", plain):
        counts = [int(even[2])] * int(even[1])
    elif re.fullmatch(r"\d{1,5}([+,]\d{1,5})+", plain):
        counts = [int(word) for word in re.split("[+,]", plain)]
    else:
        raise ValueError(f"{text!r} is not a layout such as 2x4 or 3+1")
    if len(counts) < 2 or min(counts) < 1:
        raise ValueError(f"{text!r} is not at least 2 hosts with a rank on each")
    if sum(counts) > MOST_RANKS:
        raise ValueError(f"{text!r} is more than {MOST_RANKS} ranks")
    return [host for host, count in enumerate(counts) for _ in range(count)]


def ranks_on_each(hosts: list[int]) -> list[int]:
    return [hosts.count(host) for host in sorted(set(hosts))]


def format_layout(hosts: list[int]) -> str:
    counts = ranks_on_each(hosts)
    if len(set(counts)) == 1:
        return f"{len(counts)} x {counts[0]}"
    return " + ".join(map(str, counts))
