"""A reduction whose parts come one at a time."""

import operator
from collections.abc import Sequence
from typing import Any

from allfold import _core
from allfold._errors import InvalidArgumentError, UsageError
from allfold._limits import show
from allfold._types import ELEMENT_CODES, DataType, dtype_name

_MOST_ELEMENTS = 1 << 47


class Accumulator:
    """Takes this rank's parts as they are made, and gives the bits of one call with them all.

    `Communicator.accumulator` makes one. After `allreduce`, `reduce` or `reduce_scatter`, which are
    calls on that communicator, it is empty and takes the next parts. On a GPU, its calls must be on
    one stream or ordered.
    """

    def __init__(
        self, rank: _core.CommunicatorHandle, count: int, dtype: Any, op: object, parts: object
    ) -> None:
        if not hasattr(count, "__index__") or not 0 <= count <= _MOST_ELEMENTS:
            raise InvalidArgumentError(f"count is {show(count)}, not a number of elements")
        name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
        code = ELEMENT_CODES[name if name in ELEMENT_CODES else dtype_name(DataType(dtype))]
        self._handle = _core.AccumulatorHandle(rank, operator.index(count), code, op, parts)

    def add(self, part: Any, *, stream: object = None) -> None:
        """Folds this rank's next part in, which may then be overwritten. It waits for no rank."""
        self._handle.add(part, stream)

    @property
    def missing(self) -> int:
        """How many of this rank's parts are still to be added."""
        return self._handle.missing()

    @property
    def nbytes(self) -> int:
        """The memory that its buffers take, on the communicator's device."""
        return self._handle.bytes()

    def reset(self) -> None:
        """Forgets the parts that have been added."""
        self._handle.reset()

    def allreduce(self, recvbuf: Any, *, stream: object = None) -> None:
        """Every rank gets the reduction of all ranks' parts."""
        self._handle.all_reduce(recvbuf, stream)

    def reduce(self, recvbuf: Any, root: int | None = None, *, stream: object = None) -> None:
        """Only `root` gets it, and the others' `recvbuf` is ignored. None: all do."""
        if root is None:
            self._handle.all_reduce(recvbuf, stream)
        else:
            self._handle.reduce(recvbuf, root, stream)

    def reduce_scatter(
        self,
        recvbuf: Any,
        *,
        counts: Sequence[int] | None = None,
        offsets: Sequence[int] | None = None,
        stream: object = None,
    ) -> None:
        """Rank r gets piece r of it. `counts`, the same on every rank, makes uneven pieces."""
        self._handle.reduce_scatter(recvbuf, counts, offsets, stream)

    def __reduce__(self) -> str:
        raise UsageError("an accumulator cannot be pickled or copied")
