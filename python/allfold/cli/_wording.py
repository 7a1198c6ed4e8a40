"""How `allfold status` and `allfold trace` put names, figures and findings into words."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence

# Controls, and the characters that would reorder or break the rest of a line.
_HIDDEN = {"Cc", "Zl", "Zp", "Cs"}
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: str) -> str:
    """With escapes in place of what a terminal would act on."""
    return "".join(
        f"\\u{ord(letter):04x}"
        if unicodedata.category(letter) in _HIDDEN
        or unicodedata.bidirectional(letter) in _REORDERING
        else letter
        for letter in text
    )


def quoted(name: str) -> str:
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{printable(escaped)}"'


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_bytes(count: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.{1 if power else 0}f} {units[power]}"


def format_seconds(seconds: float) -> str:
    if seconds >= 1 or seconds == 0:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def columns(rows: Sequence[Sequence[str]], indent: str = "") -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return (indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def rank_label(global_rank: int, pid: int, host_name: str, of_job: str = "") -> str:
    return f"global rank {global_rank}{printable(of_job)} (pid {pid} on {printable(host_name)})"


def straggler_lines(
    slowdowns: Mapping[str, list[tuple[float, str]]], fates: Mapping[str, str]
) -> Iterator[str]:
    """By a rank's label: the groups in which it is a straggler, and its fate if it is gone."""
    for who in sorted(slowdowns, key=lambda each: (each in fates, -max(slowdowns[each])[0])):
        worst = sorted(slowdowns[who], reverse=True)[:3]
        shares = ", ".join(f"{share:.1%} of the time in {quoted(group)}" for share, group in worst)
        if who in fates:
            yield f"former straggler: {who}, which {fates[who]}. The others waited for it {shares}"
        else:
            yield f"straggler: {who}. The others wait for it {shares}"


def host_label(number: int, name: str) -> str:
    return f"host {number} ({printable(name)})"
