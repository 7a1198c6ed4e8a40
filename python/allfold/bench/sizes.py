"""Sizes in bytes, as people type and read them."""

import re
import unicodedata
from decimal import Decimal

from allfold.bench.errors import RefusedError

_PREFIXES = "KMGT"
_LARGEST = 2**48
_MOST_STEPS = 4096
_SIZE = re.compile(
    r"\+?(?P<number>(?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*"
    r"(?:(?P<prefix>[kmgt])(?:i|ilo|ibi|ega|ebi|iga|era)?)?(?:b|bytes?)?"
)
_GROUPED_BYTES = re.compile(r"[1-9]\d{0,2}(?:[,' ]\d{3})+\s*(?:b|bytes?)?")


def parse_size(text: str) -> int:
    """Reads `4096`, `64K`, `64KB`, `64 KiB` or `1.5m`. As in nccl-tests, K is always 1,024."""
    plain = unicodedata.normalize("NFKC", text).strip().lower().replace("_", "")
    if _GROUPED_BYTES.fullmatch(plain):
        plain = re.sub("[,' ]", "", plain)
    match = _SIZE.fullmatch(plain)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 64K or 1.5M")
    number, prefix = match["number"], match["prefix"]
    if not prefix and "." in number and "e" not in number and not number.endswith(".0"):
        raise ValueError(f"{text!r} is not a whole number of bytes")
    size = int(Decimal(number) * 1024 ** (_PREFIXES.index(prefix.upper()) + 1 if prefix else 0))
    if not 1 <= size <= _LARGEST:
        raise ValueError(f"{text!r} is not from 1 byte to {format_size(_LARGEST)}")
    return size


def format_size(size: int) -> str:
    """Such as `8 B` or `1.5 MiB`."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1] + 'i' if power else ''}B"


def sweep(first: int, last: int, factor: float, step: int | None) -> list[int]:
    """The sizes from `first` up to `last`: `step` apart if it is given, else `factor` apart."""
    if first > last:
        raise RefusedError(f"-b {format_size(first)} is larger than -e {format_size(last)}")
    sizes = [first]
    while True:
        following = sizes[-1] + step if step else max(int(sizes[-1] * factor), sizes[-1] + 1)
        if following > last:
            return sizes
        if len(sizes) == _MOST_STEPS:
            raise RefusedError(f"that is more than {_MOST_STEPS} sizes: raise -i or -f")
        sizes.append(following)
