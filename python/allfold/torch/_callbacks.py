"""Tells the back end when a callback is attached to one of its futures.

The callback's collectives take their place in the group's order at that moment, which is the same
on every rank. PyTorch shows a back end neither that moment, nor that a call comes from a callback
which runs at once because its future is complete. So this wraps the methods of futures.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.distributed import Work

Callback = Callable[[Any], Any]
Attach = Callable[[Any, Callback], Any]

_Future = torch._C.Future
_add_done_callback = _Future.add_done_callback


@dataclasses.dataclass
class _Origin:
    """What a future waits for."""

    # The collectives, if it waits for nothing else but callbacks.
    collectives: list[Any] = dataclasses.field(default_factory=list)
    # The collectives and the reservations that complete it.
    last_steps: list[Any] = dataclasses.field(default_factory=list)
    # Whether a collective's callback has completed it by hand, or a future that it waits for.
    is_relayed: bool = False
    parts: list["_Origin"] = dataclasses.field(default_factory=list)
    # What its latest callback is attached to.
    trigger: Any = None

    def follows_collective(self) -> bool:
        return (
            self.is_relayed
            or bool(self.collectives)
            or any(part.follows_collective() for part in self.parts)
        )


_origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()


def install(module: ModuleType) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(module, original, *arguments, **keywords)

        setattr(owner, name, wrapped)

    module.Work.get_future = lambda work: _of_work(Work.get_future(work), work)
    module.Work.get_future_result = lambda work: _of_work(Work.get_future_result(work), work)
    wrap(_Future, "then", _attach)
    wrap(_Future, "add_done_callback", _attach)
    wrap(_Future, "set_result", _set_result)
    wrap(_Future, "wait", _wait)
    wrap(torch._C, "_collect_all", _collect)


def _of_work(future: Any, work: Any) -> Any:
    collective = work._collective()
    _origins[future] = _Origin([collective], [collective])
    return future


def _origin(future: Any) -> _Origin:
    return _origins.setdefault(future, _Origin())


def _attach(module: ModuleType, attach: Attach, future: Any, callback: Callback) -> Any:
    origin = _origin(future)
    reservation = module.Reservation(origin.collectives)
    derived_origin = _Origin(origin.collectives, [reservation])

    def run(completed: Any) -> Any:
        if not origin.follows_collective():
            return callback(completed)
        derived_origin.is_relayed = True
        with reservation:
            return callback(completed)

    if origin.collectives and not future.done():
        derived = _attach_on_own_thread(module, attach, future, run)
    else:
        derived = attach(future, run)
    if derived is not None:
        _origins[derived] = derived_origin
    return derived


def _attach_on_own_thread(module: ModuleType, attach: Attach, future: Any, run: Callback) -> Any:
    """PyTorch runs a chain of callbacks to its end before the future's next callback, whose place
    the chain may be waiting behind. So each gets a future of its own, and starts in turn."""
    origin = _origins[future]
    gpus = sorted({gpu for collective in origin.collectives for gpu in collective.gpus})
    trigger = torch.futures.Future(devices=gpus)
    derived = attach(trigger, lambda _: run(future))
    before, origin.trigger = origin.trigger or future, trigger
    _add_done_callback(before, lambda _: module.in_background(lambda: trigger.set_result(None)))
    return derived


def _set_result(module: ModuleType, set_result: Any, future: Any, result: Any) -> Any:
    if module.is_in_callback():
        _origin(future).is_relayed = True
    return set_result(future, result)


def _wait(module: ModuleType, wait: Any, future: Any) -> Any:
    if module.is_in_callback():
        for step in _origin(future).last_steps:
            step.let_go_first()
    return wait(future)


def _collect(_module: ModuleType, collect: Any, futures: list[Any]) -> Any:
    joint = collect(futures)
    parts = [_origin(future) for future in futures]
    origin = _origin(joint)
    origin.last_steps = [step for part in parts for step in part.last_steps]
    if all(part.collectives for part in parts):
        origin.collectives = list({each: None for part in parts for each in part.collectives})
    else:
        origin.parts = parts
    return joint
