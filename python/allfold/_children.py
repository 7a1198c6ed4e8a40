"""Lets the ranks in a child of `multiprocessing` leave in good order.

A forked child ends with `os._exit`, which its peers could not tell from a crash.
"""

import os
import sys
import threading
import weakref
from typing import Protocol

from allfold import _core


class _Destroyable(Protocol):
    def destroy(self) -> None: ...


_live_by_process: dict[int, weakref.WeakSet[_Destroyable]] = {}


def destroy_when_child_exits(comm: _Destroyable) -> None:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None:
        return
    if os.getpid() not in _live_by_process:
        from multiprocessing.util import Finalize

        _live_by_process[os.getpid()] = weakref.WeakSet()
        Finalize(None, _at_exit, exitpriority=0)
    _live_by_process[os.getpid()].add(comm)


def _at_exit() -> None:
    # Some threads end only after this function has returned, as those of a thread pool do.
    if _other_threads():
        threading.Thread(target=_leave, daemon=False).start()
    else:
        _leave()


def _other_threads() -> list[threading.Thread]:
    ignored = (threading.current_thread(), threading.main_thread())
    return [each for each in threading.enumerate() if not each.daemon and each not in ignored]


def _leave() -> None:
    while threads := _other_threads():
        threads[0].join()
    # Destroying would wait for the requests that still run, and exiting never does.
    if _core.release_finished() == 0:
        for comm in list(_live_by_process[os.getpid()]):
            comm.destroy()
