"""Writes the flight recorder's dump on every rank when a call fails on any, if variables ask.

The rank at fault may be in no call, and the analyser needs its dump too. So a thread on each rank
watches for the process's own failures, and for word of others in the default group's store.
"""

import contextlib
import itertools
import json
import os
import pickle
import sys
import threading
import time
from pathlib import Path
from types import ModuleType

import torch.distributed as dist
from torch.distributed import distributed_c10d

from allfold.torch import _flight_recorder, _trace_alignment
from allfold.torch._trace_alignment import Starts
from allfold.torch._trace_analyser import Record

_SECONDS_BETWEEN_LOOKS = 0.05
_LOOKS_PER_STORE_CHECK = 20
# A launcher ends all ranks once one exits, so that one first gives them this long to write.
_SECONDS_FOR_OTHERS = 3.0

_latest: "_Watcher | None" = None


def watch(module: ModuleType, global_rank: int) -> None:
    """Each default group gets one dump, and so does a process that has none."""
    global _latest
    prefix = _file_prefix()
    if prefix is None or (_latest is not None and _latest.is_current()):
        return
    if _latest is not None:
        _latest.wait()
    # What has failed so far belongs to earlier groups.
    module.take_failure()
    _latest = _Watcher(module, prefix, global_rank)


def _file_prefix() -> str | None:
    named = _variable("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    switch = _variable("TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    if switch is None:
        return named
    if switch.lower() not in ("1", "y", "yes", "t", "true"):
        return None
    cache = _variable("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return named or f"{cache}/torch/comm_lib_trace_rank_"


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _world() -> object:
    """Tells default groups apart, and keeps none alive."""
    return distributed_c10d._world.pg_group_ranks.get(distributed_c10d._world.default_pg)


class _Signal:
    """Where the ranks that dump meet. A store that fails leaves each rank to itself."""

    def __init__(self) -> None:
        self._store: dist.Store | None = None
        if not dist.is_initialized():
            return
        self._size = dist.get_world_size()
        with contextlib.suppress(RuntimeError):
            # The program may be blocked in the original.
            store = distributed_c10d._get_default_store().clone()
            # An earlier run may have used this store.
            keys = (f"allfold/dumps/{number}" for number in itertools.count())
            self._key = next(key for key in keys if not store.check([key]))
            self._store = store

    def is_raised(self) -> bool:
        try:
            return self._store is not None and self._store.check([self._key])
        except RuntimeError:
            self._store = None
            return False

    def share_starts(self, rank: int, own: Starts | None) -> dict[int, Starts]:
        """Raises the signal, and returns the starts of the ranks that answer in time."""
        starts = {} if own is None else {rank: own}
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.append(f"{self._key}/starts", json.dumps([rank, own]) + "\n")
                self._meet(self._store, self._key)
                answers = map(json.loads, self._store.get(f"{self._key}/starts").splitlines())
                starts = {peer: theirs for peer, theirs in answers if theirs is not None}
        return starts

    def wait_for_files(self) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._meet(self._store, f"{self._key}/written")

    def _meet(self, store: dist.Store, key: str) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_OTHERS
        arrived = store.add(key, 1)
        while arrived < self._size and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            arrived = int(store.get(key))
        # The next meeting does not wait for a rank that has missed this one.
        self._size = arrived


class _Watcher:
    def __init__(self, module: ModuleType, prefix: str, rank: int) -> None:
        self._module = module
        self._path = Path(f"{prefix}{rank}").absolute()
        self._rank = rank
        self._world = _world()
        self._process = os.getpid()
        self._thread = threading.Thread(
            target=self._watch, args=(_Signal(),), name="allfold-dump", daemon=True
        )
        self._thread.start()
        # Python waits for this one before it exits, as does a child of `multiprocessing`.
        threading.Thread(target=self._hold_up_exit, name="allfold-exit").start()

    def is_current(self) -> bool:
        return self._world is _world() and self._process == os.getpid()

    def wait(self) -> None:
        """For its last look. The wait has a limit, since a store can block."""
        self._thread.join(3 * _SECONDS_FOR_OTHERS)

    def _hold_up_exit(self) -> None:
        while self._thread.is_alive() and threading.main_thread().is_alive():
            threading.main_thread().join(1)
        self.wait()

    def _watch(self, signal: _Signal) -> None:
        for look in itertools.count(1):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            is_last = not (threading.main_thread().is_alive() and self.is_current())
            asks_store = is_last or look % _LOOKS_PER_STORE_CHECK == 0
            if self._module.take_failure() or (asks_store and signal.is_raised()):
                self._dump(signal)
                return
            if is_last:
                return

    def _dump(self, signal: _Signal) -> None:
        trace = _flight_recorder.trace_for_analyser(self._module)
        # The process may not outlive the wait for the others.
        outcome = self._write(trace)
        print(f"allfold: a call has failed; {outcome}\n", end="", file=sys.stderr, flush=True)
        if starts := signal.share_starts(self._rank, _trace_alignment.starts_of(trace)):
            _trace_alignment.align(trace, starts)
            self._write(trace)
        signal.wait_for_files()

    def _write(self, trace: Record) -> str:
        """Returns how that went."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # A rank that is killed meanwhile must leave no half of a dump for the analyser.
            unfinished = self._path.with_name(f".{self._rank}.part")
            unfinished.write_bytes(pickle.dumps(trace))
            unfinished.replace(self._path)
        except OSError as error:
            return f"the flight recorder's dump cannot be written: {error}"
        return f"the flight recorder's dump is in {self._path}"
