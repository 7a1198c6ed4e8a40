"""Puts an entry of the flight recorder into the terms of PyTorch's analyser, `torchfrtrace`.

That program stops at a name that it does not know, and reports as a fault whatever differs from the
way in which NCCL's back end records a call.
"""

import math
from typing import Any

import torch.distributed as dist

Record = dict[str, Any]


def adapt(entry: Record, call: Record, library: str) -> list[int]:
    """Changes `entry`, and returns the ranks that the analyser is to expect it of."""
    group = call["group"]
    name, ranks = group.name, list(group.ranks)
    if group.is_shared:
        name += f":{call['backend']}"
    if call["message"] is None:
        operation = _adapt_collective(entry, call["name"])
    else:
        operation, route, ranks = _adapt_message(entry, call["message"], ranks, group.rank)
        name += f":{route}"
    if group.is_standalone and dist.is_initialized():
        # Its members' global ranks are unknown, so there is nobody to compare with.
        ranks = [dist.get_rank()]
    entry["process_group"] = (name, group.description)
    entry["profiling_name"] = f"{library}:{operation}"
    return ranks


def _adapt_message(
    entry: Record, message: Record, ranks: list[int], rank: int
) -> tuple[str, str, list[int]]:
    """The analyser expects every entry of all ranks of its group. So each route is a group."""
    own = ranks[rank]
    peer = ranks[message["peer"]] if message["peer"] >= 0 else None
    ends = [own] if peer is None else sorted({own, peer})
    here, there = ends.index(own), 0 if peer is None else ends.index(peer)
    entry["collective_seq_id"] = message["number"]
    if message["is_send"]:
        return f"send {here}->{there}", f"{own}->{peer}", ends
    return f"recv {here}<-{there}", f"{'?' if peer is None else peer}->{own}", ends


def _adapt_collective(entry: Record, name: str) -> str:
    if name == "barrier":
        return "all_reduce_barrier"
    if "all_reduce" in name:
        # The inputs of a sum of parts, or of a fused call, are not like its outputs.
        _show_on_both_sides(entry, "output")
        return "all_reduce"
    if name == "all_gather":
        return name if _stack(entry, "output", "input") else "ALLGATHER_coalesced"
    if name == "reduce_scatter":
        return name if _stack(entry, "input", "output") else "REDUCE_SCATTER_coalesced"
    if name == "all_to_all":
        for side in ("input", "output"):
            if len(shapes := entry[f"{side}_sizes"]) > 1:
                _show_as_one(entry, side, [sum(map(math.prod, shapes))])
    return name


def _stack(entry: Record, whole: str, part: str) -> bool:
    """Shows equal pieces as one tensor. Of others, it shows the list that all ranks have."""
    shapes = entry[f"{whole}_sizes"]
    if len(entry[f"{part}_sizes"]) != 1 or any(shape != shapes[0] for shape in shapes):
        _show_on_both_sides(entry, whole)
        return False
    if len(shapes) > 1:
        _show_as_one(entry, whole, [len(shapes), *shapes[0]])
    return True


def _show_as_one(entry: Record, side: str, shape: list[int]) -> None:
    entry[f"{side}_sizes"] = [shape]
    entry[f"{side}_dtypes"] = entry[f"{side}_dtypes"][:1]


def _show_on_both_sides(entry: Record, side: str) -> None:
    for field in ("sizes", "dtypes"):
        entry[f"input_{field}"] = entry[f"output_{field}"] = entry[f"{side}_{field}"]
