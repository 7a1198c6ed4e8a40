"""The calls that move data."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from allfold import _core
from allfold._accumulator import Accumulator
from allfold._resources import CustomRedOp
from allfold._types import Op

Array: TypeAlias = Any
Operator: TypeAlias = Op | CustomRedOp
Sizes: TypeAlias = Sequence[int] | None


class Collectives:
    """The part of `Communicator` that moves data.

    A buffer is a C-contiguous array of any shape, on the communicator's device. Counts and offsets
    are in elements, one for each rank; without offsets, the pieces lie end to end. On the CPU a
    call returns when its result is ready. On a GPU it is ordered on `stream`, which defaults to the
    current stream of the buffers' framework.

    With `parts`, a reduction's result does not depend on the number of ranks. `parts` has each
    rank's number of parts and is the same on all. `sendbuf` then holds this rank's end to end, and
    `recvbuf` may have another float type.
    """

    _handle: _core.CommunicatorHandle

    def allreduce(
        self,
        sendbuf: Array,
        recvbuf: Array,
        op: Operator,
        *,
        parts: Sizes = None,
        stream: object = None,
    ) -> None:
        """Every rank gets the reduction of all inputs. In place: `sendbuf` is `recvbuf`."""
        self._handle.all_reduce(sendbuf, recvbuf, op, parts, stream)

    def allreduce_rms_norm(
        self,
        sendbuf: Array,
        recvbuf: Array,
        weight: Array,
        eps: float = 1e-6,
        residual: Array | None = None,
        weight_offset: float = 0.0,
        scale: float | Array | None = None,
        row_scales: Array | None = None,
        *,
        parts: Sizes = None,
        stream: object = None,
    ) -> None:
        """Sums `sendbuf` over the ranks, adds that to `residual` in place, and applies RMSNorm.

        A row is as long as `weight`, and its bits depend on no other row. `weight`, `residual` and
        `scale` must hold the same values on every rank. In place: `sendbuf` is `recvbuf`.

        A float8 e4m3 `recvbuf` takes either `scale`, which is a number or one float32 on the
        device, or `row_scales`, which gets a float32 for each row.
        """
        self._handle.all_reduce_rms_norm(
            sendbuf, recvbuf, weight, eps, residual, weight_offset, scale, row_scales, parts, stream
        )

    def reduce(
        self,
        sendbuf: Array,
        recvbuf: Array | None,
        op: Operator,
        root: int | None = None,
        *,
        parts: Sizes = None,
        stream: object = None,
    ) -> None:
        """Only `root` gets the reduction, and the others' `recvbuf` is ignored. None: all do."""
        if root is None:
            self._handle.all_reduce(sendbuf, recvbuf, op, parts, stream)
        else:
            self._handle.reduce(sendbuf, recvbuf, op, root, parts, stream)

    def reduce_scatter(
        self,
        sendbuf: Array,
        recvbuf: Array,
        op: Operator,
        *,
        counts: Sizes = None,
        offsets: Sizes = None,
        parts: Sizes = None,
        stream: object = None,
    ) -> None:
        """Rank r gets piece r of the reduction. In place: `recvbuf` is piece r of `sendbuf`.

        `counts`, the same on every rank, cuts `sendbuf` into uneven pieces.
        """
        self._handle.reduce_scatter(sendbuf, recvbuf, op, counts, offsets, parts, stream)

    def accumulator(
        self, count: int, dtype: object, op: Operator, *, parts: Sequence[int]
    ) -> Accumulator:
        """Takes this rank's parts one at a time. Each has `count` elements of `dtype`. Local."""
        return Accumulator(self._handle, count, dtype, op, parts)

    def allgather(
        self,
        sendbuf: Array,
        recvbuf: Array,
        *,
        counts: Sizes = None,
        offsets: Sizes = None,
        stream: object = None,
    ) -> None:
        """Piece r of every `recvbuf` gets rank r's `sendbuf`. In place: `sendbuf` is that piece.

        `counts`, the same on every rank, cuts `recvbuf` into uneven pieces.
        """
        self._handle.all_gather(sendbuf, recvbuf, counts, offsets, stream)

    def gather(
        self,
        sendbuf: Array,
        recvbuf: Array | None,
        root: int | None = None,
        *,
        stream: object = None,
    ) -> None:
        """`allgather` to `root` alone, and the others' `recvbuf` is ignored. None: to all."""
        if root is None:
            self._handle.all_gather(sendbuf, recvbuf, None, None, stream)
        else:
            self._handle.gather(sendbuf, recvbuf, root, stream)

    def scatter(
        self, sendbuf: Array | None, recvbuf: Array, root: int, *, stream: object = None
    ) -> None:
        """Rank r gets piece r of `root`'s `sendbuf`. The others' `sendbuf` is ignored."""
        self._handle.scatter(sendbuf, recvbuf, root, stream)

    def broadcast(
        self, sendbuf: Array | None, recvbuf: Array, root: int, *, stream: object = None
    ) -> None:
        """Every rank gets `root`'s `sendbuf`. The others' `sendbuf` is ignored."""
        self._handle.broadcast(sendbuf, recvbuf, root, stream)

    def alltoall(
        self,
        sendbuf: Array,
        recvbuf: Array,
        *,
        send_counts: Sizes = None,
        recv_counts: Sizes = None,
        send_offsets: Sizes = None,
        recv_offsets: Sizes = None,
        stream: object = None,
    ) -> None:
        """Piece j of rank i's `sendbuf` becomes piece i of rank j's `recvbuf`.

        Uneven pieces need both counts. In place: `sendbuf` is `recvbuf`, cut in the same way.
        """
        if send_counts is recv_counts is send_offsets is recv_offsets is None:
            self._handle.all_to_all(sendbuf, recvbuf, stream)
        else:
            self._handle.all_to_all_uneven(
                sendbuf, recvbuf, send_counts, recv_counts, send_offsets, recv_offsets, stream
            )

    def barrier(self, *, stream: object = None) -> None:
        """Completes on no rank before every rank has reached it."""
        self._handle.barrier(stream)

    def check_equal(self, buffer: Array, *, stream: object = None) -> None:
        """Raises DivergenceError on every rank unless all pass the same bits.

        The error's `ranks` differ from the majority. The communicator stays usable. The call waits
        for its result, so it cannot be in a group or a graph.
        """
        self._handle.check_equal(buffer, stream)

    def send(self, sendbuf: Array, peer: int, *, stream: object = None) -> None:
        """Matched in order with `peer`'s receives. It may wait for one: group an exchange."""
        self._handle.send(sendbuf, peer, stream)

    def recv(self, recvbuf: Array, peer: int, *, stream: object = None) -> None:
        """Takes `peer`'s next send to this rank, which must have the same type and count."""
        self._handle.recv(recvbuf, peer, stream)
