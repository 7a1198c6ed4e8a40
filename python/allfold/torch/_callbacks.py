"""Tells the back end when a callback is attached to one of its futures.

The callback's collectives take their place in the group's order at that moment, which is the same
on every rank. PyTorch shows a back end neither that moment, nor that a call comes from a callback
which runs at once because its future is complete. So this wraps the functions that attach one.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.distributed import Work

Callback = Callable[[Any], Any]


class _Callbacks:
    """Those of one future. They run one after another, in the order in which they were attached.

    PyTorch would run all that is chained to the first before it starts the second, and that may
    wait for the second's place. So each later one has a future of its own, and a thread.
    """

    def __init__(self, module: ModuleType, order: Any) -> None:
        self.module = module
        self.order = order
        self._lock = threading.Lock()
        self._waiting: collections.deque[Any] | None = None

    def attach(
        self, attach: Callable[[Any, Callback], Any], future: Any, callback: Callback
    ) -> Any:
        reservation = self.order.reserve()
        trigger, is_pending = future, not future.done()
        with self._lock:
            if is_pending and self._waiting is None:
                self._waiting = collections.deque()
            elif is_pending and self._waiting is not None:
                trigger = torch.futures.Future(devices=self.order.gpus)
                self._waiting.append(trigger)

        def run(_: Any) -> Any:
            try:
                with reservation:
                    return callback(future)
            finally:
                if is_pending:
                    self._start_next()

        return attach(trigger, run)

    def _start_next(self) -> None:
        with self._lock:
            if not self._waiting:
                self._waiting = None
                return
            trigger = self._waiting.popleft()
        self.module.in_background(lambda: trigger.set_result(None))


# The futures of collectives, and those that stem from them.
_known: weakref.WeakKeyDictionary[Any, _Callbacks] = weakref.WeakKeyDictionary()


def install(module: ModuleType) -> None:
    def get_future(work: Any) -> Any:
        future = Work.get_future(work)
        _known[future] = _Callbacks(module, work._order())
        return future

    module.Work.get_future = get_future
    for name in ("then", "add_done_callback"):
        setattr(torch._C.Future, name, _reserving(getattr(torch._C.Future, name)))
    torch._C._collect_all = _collecting(torch._C._collect_all)


def _reserving(attach: Callable[[Any, Callback], Any]) -> Callable[[Any, Callback], Any]:
    @functools.wraps(attach)
    def attach_in_order(future: Any, callback: Callback) -> Any:
        callbacks = _known.get(future)
        if callbacks is None:
            return attach(future, callback)
        derived = callbacks.attach(attach, future, callback)
        if derived is not None:
            _known[derived] = _Callbacks(callbacks.module, callbacks.order)
        return derived

    return attach_in_order


def _collecting(collect: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    @functools.wraps(collect)
    def collect_in_order(futures: list[Any]) -> Any:
        joint = collect(futures)
        known = [_known[future] for future in futures if future is not None and future in _known]
        if 0 < len(known) == len(futures) and all(k.order.is_same(known[0].order) for k in known):
            _known[joint] = _Callbacks(known[0].module, known[0].order)
        return joint

    return collect_in_order
