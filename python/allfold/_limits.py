"""Limits that are checked before a value can cost memory or time. docs/limits.md lists all."""

import itertools
import reprlib
from collections.abc import Iterable
from typing import Any, TypeVar

from allfold._errors import InvalidArgumentError

_Item = TypeVar("_Item")

MOST_RANKS = 4096


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = 32
        self.maxstring = self.maxother = 200

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print a very long one.
        return f"an integer of {x.bit_length()} bits" if x.bit_length() > 128 else repr(x)


#: `repr` for a message, which stays short whatever the value.
show = _Brief().repr


def one_for_each_rank(name: str, items: Iterable[_Item]) -> list[_Item]:
    """`items` as a list, unless it is longer than any communicator, or endless."""
    listed = list(itertools.islice(items, MOST_RANKS + 1))
    if len(listed) > MOST_RANKS:
        raise InvalidArgumentError(f"{name} has more than {MOST_RANKS} items, the limit of ranks")
    return listed


def to_float(name: str, number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        raise InvalidArgumentError(
            f"{name} is {show(number)}, beyond the range of float64"
        ) from None
