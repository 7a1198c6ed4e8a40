"""Collectives that are matched by a key, and so need no order. docs/keyed.md is their manual."""

from __future__ import annotations

import itertools
import os
import re
import threading
import time
import weakref
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypedDict

from allfold import _core
from allfold._collectives import Array, Operator
from allfold._devices import CPU, to_device
from allfold._dlpack import CUDA, MANAGED
from allfold._errors import AbortedError, Error, InvalidArgumentError, ResourceError, from_library
from allfold._options import Options, to_library
from allfold._unique_id import UniqueId, get_unique_id, to_hex

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

#: By token: the future, its key, and the objects that own its buffers.
_Pending = dict[int, tuple["Future[int]", str, list[object]]]

#: The kind, the message and the ranks.
_Failure = tuple[int, str, list[int]]

# The library's words for what it refuses.
_PYTHON_NAMES = {"input": "sendbuf", "output": "recvbuf"}


class _Counted(TypedDict):
    nranks: int


class Participation(_Counted, total=False):
    """The keyword arguments of every keyed collective."""

    rank: int | None
    local_nranks: int | None
    communicator_key: UniqueId | bytes | None
    wait_for_ready: bool
    device: object
    stream: object


class Manager:
    """One node's end of collectives whose participants come from any thread, in any order.

    Each call adds one participant to the collective that `key` names, and returns at once. Its
    future gives the participant's rank when the output is complete, on a GPU too. Until then the
    manager keeps the buffers alive. Every call takes these keywords:

    nranks: The participants on all nodes together.
    rank: This one's. On one node it may be left to the manager.
    local_nranks, communicator_key: Needed if only some of the participants come to this manager.
    wait_for_ready: Holds this node's part back until `signal_ready(key)`.
    device: By default the manager's, if it was given one; else that of the buffers.
    stream: The collective runs after the work that is on it now. By default the current one.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        """The options serve its communicators. `timeout` also limits how long a key waits."""
        device = options.get("device")
        self._device = None if device is None else to_device(device).device_id
        # Every participant names its own, so the library need not look for a GPU.
        options["device"] = "cpu" if device is None else device
        self._handle = _core.ManagerHandle(to_library(options))
        self._pending: _Pending = {}
        self._tokens = itertools.count()
        self._end = weakref.finalize(self, self._handle.destroy)
        self._process = os.getpid()
        self._resolver = threading.Thread(
            target=_resolve, args=(self._handle, self._pending), name="allfold-futures", daemon=True
        )
        try:
            self._resolver.start()
        except RuntimeError as error:
            self._end()
            raise ResourceError(
                f"could not start the thread allfold-futures: {error};"
                " see `ulimit -u` and `ulimit -v`"
            ) from None

    @staticmethod
    def generate_communicator_key() -> UniqueId:
        """A unique id. Make it on one node, and hand it to the others by any means."""
        return get_unique_id()

    def allreduce(
        self, key: str, sendbuf: Array, recvbuf: Array, op: Operator, **who: Unpack[Participation]
    ) -> Future[int]:
        """Every participant gets the reduction of all inputs."""
        return self._submit("all_reduce", key, sendbuf, recvbuf, op, None, **who)

    def reduce(
        self,
        key: str,
        sendbuf: Array,
        recvbuf: Array | None,
        op: Operator,
        root: int,
        **who: Unpack[Participation],
    ) -> Future[int]:
        """Only `root` gets the reduction, and the others' `recvbuf` is ignored."""
        output = recvbuf if who.get("rank") in (root, None) else None
        return self._submit("reduce", key, sendbuf, output, op, root, **who)

    def reduce_scatter(
        self, key: str, sendbuf: Array, recvbuf: Array, op: Operator, **who: Unpack[Participation]
    ) -> Future[int]:
        """Rank r gets piece r of the reduction."""
        return self._submit("reduce_scatter", key, sendbuf, recvbuf, op, None, **who)

    def allgather(
        self, key: str, sendbuf: Array, recvbuf: Array, **who: Unpack[Participation]
    ) -> Future[int]:
        """Piece r of every `recvbuf` gets rank r's `sendbuf`."""
        return self._submit("all_gather", key, sendbuf, recvbuf, None, None, **who)

    def alltoall(
        self, key: str, sendbuf: Array, recvbuf: Array, **who: Unpack[Participation]
    ) -> Future[int]:
        """Piece j of rank i's `sendbuf` becomes piece i of rank j's `recvbuf`."""
        return self._submit("all_to_all", key, sendbuf, recvbuf, None, None, **who)

    def broadcast(
        self,
        key: str,
        sendbuf: Array | None,
        recvbuf: Array | None,
        root: int | None = None,
        **who: Unpack[Participation],
    ) -> Future[int]:
        """The one participant with a `sendbuf` sends, and needs no `recvbuf`. The others receive.

        Any of them may give the sender's rank as `root`, to have that checked.
        """
        return self._submit("broadcast", key, sendbuf, recvbuf, None, root, **who)

    def signal_ready(self, key: str) -> None:
        """Releases one collective that has `wait_for_ready`. It may precede the participants."""
        self._handle.signal_ready(key)

    def abort(self) -> None:
        """Fails every pending and later participant with AbortedError, without waiting."""
        self._handle.abort()

    def destroy(self) -> None:
        """Fails what is pending, waits until every future is done, and frees everything."""
        self._end()
        if os.getpid() == self._process and threading.current_thread() is not self._resolver:
            self._resolver.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def _submit(
        self,
        call: str,
        key: str,
        sendbuf: Array,
        recvbuf: Array,
        op: object,
        root: int | None,
        /,
        *,
        nranks: int,
        rank: int | None = None,
        local_nranks: int | None = None,
        communicator_key: object = None,
        wait_for_ready: bool = False,
        device: object = None,
        stream: object = None,
    ) -> Future[int]:
        gpu = self._device if device is None else to_device(device).device_id
        if gpu is None:
            gpu = _device_of(recvbuf if sendbuf is None else sendbuf)
        id_hex = None if communicator_key is None else to_hex(communicator_key)
        common = (key, nranks, local_nranks, id_hex, root, bool(wait_for_ready))

        future: Future[int] = Future()
        # The other participants count on it, so it cannot be cancelled.
        future.set_running_or_notify_cancel()
        if not self._hand_over(
            future, key, (call, common, sendbuf, recvbuf, op, rank, gpu, stream)
        ):
            future.set_exception(AbortedError(f'key "{key}": the manager was destroyed'))
        return future

    def _hand_over(self, future: Future[int], key: str, arguments: tuple[Any, ...]) -> bool:
        """False if the manager has been destroyed."""
        token = next(self._tokens)
        held: list[object] = []
        self._pending[token] = (future, key, held)
        try:
            taken = self._handle.submit(token, held, *arguments)
        except BaseException as error:
            # Once it holds the buffers, the manager may have the participant too.
            if isinstance(error, Error) or not held:
                del self._pending[token]
            raise
        if not taken:
            del self._pending[token]
        return taken


Manager.__module__ = "allfold"


def _device_of(buffer: Any) -> int:
    if hasattr(buffer, "is_cuda"):
        return int(buffer.get_device()) if buffer.is_cuda else CPU
    if hasattr(buffer, "__dlpack_device__"):
        kind, index = buffer.__dlpack_device__()
        return int(index) if kind in (CUDA, MANAGED) else CPU
    return to_device("cuda").device_id if hasattr(buffer, "__cuda_array_interface__") else CPU


def _resolve(handle: _core.ManagerHandle, pending: _Pending) -> None:
    """It holds no reference to the manager, so that dropping that ends it."""
    out_of_memory = ResourceError("the manager ran out of memory")
    while outcomes := _take(handle):
        for token, rank, failure in outcomes:
            future, key = pending.pop(token)[:2]
            try:
                _settle(future, key, rank, failure)
            except MemoryError:
                if not future.done():
                    future.set_exception(out_of_memory)
            # Its callbacks may refer to the manager.
            del future


def _take(handle: _core.ManagerHandle) -> list[tuple[int, int, _Failure | None]]:
    while True:
        try:
            return handle.take()
        except (MemoryError, RuntimeError):
            time.sleep(0.01)


def _settle(future: Future[int], key: str, rank: int, failure: _Failure | None) -> None:
    if failure is None:
        future.set_result(rank)
        return
    kind, message, ranks = failure
    heading = f'key "{key}": '
    if not message.startswith(heading):
        heading = ""
    error = from_library(kind, message.removeprefix(heading), ranks, 0)
    text = str(error)
    if isinstance(error, InvalidArgumentError):
        text = re.sub(r"\b(input|output)\b", lambda word: _PYTHON_NAMES[word[0]], text)
    future.set_exception(type(error)(heading + text, ranks))
