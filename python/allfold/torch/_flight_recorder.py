"""Adds the back end's calls to the dumps of PyTorch's flight recorder.

The JSON dumps show them as they were made. The pickled ones are what PyTorch's analyser reads, so
they are in its terms.
"""

import functools
import json
import os
import pickle
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.distributed import distributed_c10d

from allfold.torch import _trace_analyser
from allfold.torch._trace_analyser import Record

# Ours are numbered from here, apart from those of PyTorch's own back ends.
FIRST_GROUP_ID = 1 << 20
# The newest releases keep a recorder for each back end, and by default dump the one for Gloo.
_RECORDS_ALL_BACK_ENDS = hasattr(distributed_c10d, "_maybe_attach_flight_recorder")

_c10d: Any = torch._C._distributed_c10d


def install(module: ModuleType) -> None:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    module.start_flight_recorder(max(0, int(size or 2000)))
    for recorder in ("fr", "nccl"):
        for name in (f"_dump_{recorder}_trace", f"_dump_{recorder}_trace_json"):
            if hasattr(_c10d, name):
                setattr(_c10d, name, _with_ours(module, getattr(_c10d, name)))


def trace_for_analyser(module: ModuleType) -> Record:
    """Ours and NCCL's, whose own dump has the same file name."""
    if hasattr(_c10d, "_dump_nccl_trace"):
        return dict(pickle.loads(_c10d._dump_nccl_trace()))
    version = pickle.loads(_c10d._dump_fr_trace(includeCollectives=False))["version"]
    trace: Record = {"version": version, "pg_config": {}}
    trace["entries"] = _add_calls(trace, _calls(module), is_json=False, keeps_gloo=False)
    return trace


def _with_ours(module: ModuleType, dump: Callable[..., bytes]) -> Callable[..., bytes]:
    is_json, is_nccl = dump.__name__.endswith("json"), "nccl" in dump.__name__
    stacks = () if is_json else ("includeStackTraces",)
    names = ("includeCollectives", *stacks, "onlyActive", "backend")

    @functools.wraps(dump)
    def dump_all(*arguments: Any, **keywords: Any) -> bytes:
        theirs = dump(*arguments, **keywords)
        asked = dict(zip(names, arguments, strict=False)) | keywords
        if "backend" in asked:
            return theirs
        calls = _calls(module)
        if _RECORDS_ALL_BACK_ENDS and not is_nccl:
            calls = [call for call in calls if call["backend"] != "gloo"]
        trace = json.loads(theirs) if is_json else pickle.loads(theirs)
        ours = _add_calls(trace, calls, is_json=is_json, keeps_gloo=not is_nccl)
        if asked.get("includeCollectives") is not False:
            shown = [entry for entry in ours if not (asked.get("onlyActive") and entry["retired"])]
            entries = [*trace.get("entries", []), *shown]
            trace["entries"] = sorted(entries, key=lambda entry: entry["time_created_ns"])
        return json.dumps(trace).encode() if is_json else pickle.dumps(trace)

    return dump_all


def _calls(module: ModuleType) -> list[Record]:
    """A collective on a GPU is known to be complete once a later barrier of its group is.

    All ranks then agree on its state, as the analyser demands.
    """
    calls: list[Record] = module.recorded_calls()
    past_barrier = set()
    for call in reversed(calls):
        if call["name"] == "barrier" and call["is_completed"]:
            past_barrier.add(call["group"].id)
        elif call["is_on_gpu"] and call["message"] is None:
            call["is_completed"] = call["group"].id in past_barrier
    return calls


def _add_calls(
    trace: Record, calls: list[Record], *, is_json: bool, keeps_gloo: bool
) -> list[Record]:
    """Adds their groups to `trace`, and returns their entries."""
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    entries = []
    for call in calls:
        entry = _entry(call, threads.get(call["thread"], ""), is_json)
        ranks = call["group"].ranks
        if not is_json:
            library = "gloo" if keeps_gloo and call["backend"] == "gloo" else "nccl"
            ranks = _trace_analyser.adapt(entry, call, library)
        name, description = entry["process_group"]
        config = {"name": name, "desc": description, "ranks": str(ranks)}
        trace.setdefault("pg_config", {}).setdefault(name, config)
        if call["message"] is None:
            _update_status(trace, entry, str if is_json else int)
        entries.append(entry)
    return entries


def _update_status(trace: Record, entry: Record, number: Callable[[int], object]) -> None:
    status = trace.setdefault("pg_status", {}).setdefault(
        str(entry["pg_id"]),
        {"last_started_collective": number(-1), "last_completed_collective": number(-1)},
    )
    status["last_enqueued_collective"] = number(entry["collective_seq_id"])
    if entry["retired"]:
        status["last_completed_collective"] = number(entry["collective_seq_id"])


def _title(call: Record) -> str:
    message, rank = call["message"], call["group"].rank
    if message is None:
        return f"{call['backend']}:{call['name']}"
    if message["is_send"]:
        return f"{call['backend']}:send {rank}->{message['peer']}"
    return f"{call['backend']}:recv {rank}<-{'?' if message['peer'] < 0 else message['peer']}"


def _entry(call: Record, thread_name: str, is_json: bool) -> Record:
    group = call["group"]
    unknown_time = 0 if is_json else None
    return {
        **({} if is_json else {"frames": []}),
        "record_id": call["id"],
        "pg_id": FIRST_GROUP_ID + group.id,
        "process_group": (group.name, group.description),
        "thread_name": thread_name,
        "thread_id": str(call["thread"]),
        "collective_seq_id": call["collectives"],
        "p2p_seq_id": call["messages"],
        "op_id": call["collectives"] + call["messages"],
        "profiling_name": _title(call),
        "time_created_ns": call["time_created_ns"],
        "input_sizes": [shape for _, shape in call["inputs"]],
        "input_dtypes": [dtype for dtype, _ in call["inputs"]],
        "output_sizes": [shape for _, shape in call["outputs"]],
        "output_dtypes": [dtype for dtype, _ in call["outputs"]],
        "state": "completed" if call["is_completed"] else "scheduled",
        "time_discovered_started_ns": unknown_time,
        "time_discovered_completed_ns": unknown_time,
        "retired": call["is_completed"],
        "timeout_ms": call["timeout_ms"],
        "is_p2p": call["message"] is not None,
    }
