"""Calls that progress together, and calls that do not block."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Literal, overload

from allfold import _core
from allfold._errors import UsageError
from allfold._options import to_seconds


class Request:
    """The calls of a `group(blocking=False)`, which run in the background once its block ends.

    Their buffers stay alive until they are done. Dropping the request does not cancel them, but
    the program's exit does not wait for them. GPU calls count as done once they are on their
    streams.
    """

    def __init__(self) -> None:
        self._started: _core.RequestHandle | None = None

    def done(self) -> bool:
        """Whether every call has finished or failed. Never waits."""
        done = self._request().done()
        _core.release_some_finished()
        return done

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until done, and raises the failure if there was one.

        Returns False if `timeout` seconds pass first; the calls carry on.
        """
        try:
            return self._request().wait(to_seconds(timeout))
        finally:
            _core.release_some_finished()

    def _request(self) -> _core.RequestHandle:
        if self._started is None:
            raise UsageError("the request has not started: its block is still open, or raised")
        return self._started


def group_start() -> None:
    """Until the matching `group_end`, this thread's calls are checked and queued. Groups nest."""
    _core.group_start()


def group_end() -> None:
    """Ends a group. The outermost end runs all queued calls at once, and waits for CPU ones."""
    _core.group_end()


@overload
def group(*, blocking: Literal[True] = True) -> AbstractContextManager[None]: ...
@overload
def group(*, blocking: Literal[False]) -> AbstractContextManager[Request]: ...
@overload
def group(*, blocking: bool) -> AbstractContextManager[Request | None]: ...
def group(*, blocking: bool = True) -> AbstractContextManager[Request | None]:
    """Runs the calls in a `with` block together, when it ends. If it raises, none of them runs.

    With `blocking=False` the block gives a `Request`, and its end does not wait.
    """
    return _group(None if blocking else Request())


@contextlib.contextmanager
def _group(request: Request | None) -> Iterator[Request | None]:
    if request and _core.group_depth() > 0:
        raise UsageError("only the outermost group can have blocking=False")
    _core.group_start()
    try:
        yield request
    except BaseException:
        _core.group_discard()
        raise
    if request:
        request._started = _core.group_end_async()
    else:
        _core.group_end()
