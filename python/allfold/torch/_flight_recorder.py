"""Adds the back end's collectives to the dumps of PyTorch's flight recorder.

From 2.16 on, PyTorch records every back end itself, and this does nothing.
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

Record = dict[str, Any]

# Ours are numbered from here, apart from those of PyTorch's own back ends.
_FIRST_GROUP_ID = 1 << 20


def install(module: ModuleType) -> None:
    if hasattr(distributed_c10d, "_maybe_attach_flight_recorder"):
        return
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    module.start_flight_recorder(max(0, int(size or 2000)))
    c10d = torch._C._distributed_c10d
    c10d._dump_fr_trace = _with_ours(module, c10d._dump_fr_trace, is_json=False)
    c10d._dump_fr_trace_json = _with_ours(module, c10d._dump_fr_trace_json, is_json=True)


def _with_ours(
    module: ModuleType, dump: Callable[..., bytes], *, is_json: bool
) -> Callable[..., bytes]:
    names = ("includeCollectives", *(() if is_json else ("includeStackTraces",)), "onlyActive")

    @functools.wraps(dump)
    def dump_all(*arguments: Any, **keywords: Any) -> bytes:
        theirs = dump(*arguments, **keywords)
        asked = dict(zip(names, arguments, strict=False)) | keywords
        trace = json.loads(theirs) if is_json else pickle.loads(theirs)
        calls = module.recorded_calls()
        _add_groups(trace, calls, str if is_json else int)
        if asked.get("includeCollectives") is not False:
            shown = [
                call for call in calls if not (asked.get("onlyActive") and call["is_finished"])
            ]
            entries = [*trace.get("entries", []), *(_entry(call, is_json) for call in shown)]
            trace["entries"] = sorted(entries, key=lambda entry: entry["time_created_ns"])
        return json.dumps(trace).encode() if is_json else pickle.dumps(trace)

    return dump_all


def _add_groups(trace: Record, calls: list[Record], number: Callable[[int], object]) -> None:
    ranks = {
        group.group_name: list(members)
        for group, members in distributed_c10d._world.pg_group_ranks.items()
    }
    for call in calls:
        name, description = call["group"]
        config = {"name": name, "desc": description, "ranks": str(ranks.get(name, []))}
        trace.setdefault("pg_config", {}).setdefault(name, config)
        status = trace.setdefault("pg_status", {}).setdefault(
            str(_FIRST_GROUP_ID + call["group_id"]),
            {"last_started_collective": number(-1), "last_completed_collective": number(-1)},
        )
        status["last_enqueued_collective"] = number(call["sequence_number"])
        if call["is_finished"]:
            status["last_completed_collective"] = number(call["sequence_number"])


def _entry(call: Record, is_json: bool) -> Record:
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    unknown_time = 0 if is_json else None
    return {
        **({} if is_json else {"frames": []}),
        "record_id": call["id"],
        "pg_id": _FIRST_GROUP_ID + call["group_id"],
        "process_group": call["group"],
        "thread_name": threads.get(call["thread"], ""),
        "thread_id": str(call["thread"]),
        "collective_seq_id": call["sequence_number"],
        "p2p_seq_id": 0,
        "op_id": call["sequence_number"],
        "profiling_name": call["title"],
        "time_created_ns": call["time_created_ns"],
        "input_sizes": [shape for _, shape in call["inputs"]],
        "input_dtypes": [dtype for dtype, _ in call["inputs"]],
        "output_sizes": [shape for _, shape in call["outputs"]],
        "output_dtypes": [dtype for dtype, _ in call["outputs"]],
        "state": "completed" if call["is_finished"] else "scheduled",
        "time_discovered_started_ns": unknown_time,
        "time_discovered_completed_ns": unknown_time,
        "retired": call["is_finished"],
        "timeout_ms": call["timeout_ms"],
        "is_p2p": False,
    }
