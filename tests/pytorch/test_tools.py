"""PyTorch's profiler, its flight recorder, and the analyser of that recorder's dumps."""

import json
import os
import pickle
import threading
from collections import Counter
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.flight_recorder import fr_trace
from torch.utils._python_dispatch import TorchDispatchMode

from pytorch.ranks import meet, on_ranks


def comms_ranges(profile, path):
    """The arguments of each range in the exported trace, and the names of all ranges."""
    profile.export_chrome_trace(str(path))
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    ranges = []
    for event in sorted(events, key=lambda event: event["ts"]):
        if event["name"] == "record_param_comms":
            ranges.append(event["args"])
        elif event["name"].startswith("Seq "):
            # The older releases export the number as a range of its own.
            ranges[-1]["Seq"] = int(event["name"].split()[1])
    return ranges, {event["name"] for event in events}


def recorded(**options):
    return json.loads(torch._C._distributed_c10d._dump_fr_trace_json(**options))["entries"]


@on_ranks(4)
def test_profiler(rank, device, tmp_path):
    members = [0, 1, 3]
    group = dist.new_group(members, group_desc="uneven")
    x = torch.ones(6, dtype=torch.bfloat16, device=device)
    dist.all_reduce(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(x)
        if rank in members:
            dist.all_gather_into_tensor(x.new_empty(18), x, group=group, async_op=True).wait()
            dist.all_to_all_single(torch.empty_like(x), x, [2] * 3, [2] * 3, group=group)
            with dist._coalescing_manager(group):
                dist.all_reduce(x, group=group)
                dist.all_reduce(x.new_ones(2), group=group)
            dist.barrier(group)
        if rank == 1:
            dist.send(x, 3, group=group)
        if rank == 3:
            dist.recv(x, 1, group=group)
    ranges, names = comms_ranges(profile, tmp_path / f"{rank}.json")

    expected = [("allreduce", 2, 6, 6, "BFloat16")]
    if rank in members:
        expected += [
            ("_allgather_base", 1, 6, 18, "BFloat16"),
            ("all_to_allv", 2, 6, 6, "BFloat16"),
            ("allreduce_coalesced", 3, 8, 8, "BFloat16"),
            ("barrier", 4, 0, 0, "Byte"),
        ]
        assert ranges[2]["In split size"] == "[2, 2, 2]"
        assert {"allfold:all_reduce", "allfold:all_gather"} <= names
    if rank in (1, 3):
        expected.append(("send" if rank == 1 else "recv", 1, 6, 6, "BFloat16"))
        assert ranges[-1]["Dst Rank" if rank == 1 else "Src Rank"] == 4 - rank
    fields = ("Collective name", "Seq", "In msg nelems", "Out msg nelems", "dtype")
    assert [tuple(each[field] for field in fields) for each in ranges] == expected
    groups = [
        tuple(each[f"Process Group {field}"] for field in ("Name", "Description", "Ranks"))
        for each in ranges
    ]
    assert groups[0] == (dist.group.WORLD.group_name, "default_pg", "[0, 1, 2, 3]")
    assert all(each == (group.group_name, "uneven", "[0, 1, 3]") for each in groups[1:])


class NotingMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.append(operator.name())
        return operator(*arguments, **(keywords or {}))


@on_ranks(2)
def test_short_calls_reach_the_dispatcher_when_something_watches_it(rank):
    def make_calls():
        x = torch.ones(2)
        dist.all_reduce(x)
        (dist.recv if rank else dist.send)(x, 1 - rank)
        assert x.tolist() == [2, 2]

    operators = {"c10d::allreduce_", "c10d::recv_" if rank else "c10d::send"}
    with NotingMode() as mode:
        make_calls()
    assert operators <= set(mode.names)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        make_calls()
    assert operators <= {event.name for event in profile.events()}


@on_ranks(1)
def test_a_description_does_not_break_the_profilers_json(rank, tmp_path):
    group = dist.new_group([0], group_desc="a\tb")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(torch.ones(1), group=group)
    (arguments,), _ = comms_ranges(profile, tmp_path / "profile.json")
    assert arguments["Process Group Description"] == "a_b"
    dist.destroy_process_group(group)


@on_ranks(2)
def test_states_in_the_flight_recorder(rank, device):
    x = torch.ones(3, device=device)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="the root is 2"):
            dist.group.WORLD.broadcast(x, 2)
    dist.all_reduce(x)
    assert recorded()[-1]["state"] == ("completed" if device == "cpu" else "scheduled")
    dist.barrier()
    if rank == 0:
        dist.send(torch.ones(2), 1)
    else:
        dist.recv(torch.ones(2))
    with pytest.raises(dist.DistBackendError, match="rank 0 passed"):
        dist.all_reduce(torch.ones(1 + rank))

    fields = ("profiling_name", "collective_seq_id", "p2p_seq_id", "is_p2p", "state")
    assert [tuple(entry[field] for field in fields) for entry in recorded()] == [
        ("allfold:all_reduce", 1, 0, False, "completed"),
        ("allfold:barrier", 2, 0, False, "completed"),
        (["allfold:send 0->1", "allfold:recv 1<-0"][rank], 2, 1, True, "completed"),
        ("allfold:all_reduce", 3, 1, False, "scheduled"),
    ]
    assert [entry["collective_seq_id"] for entry in recorded(onlyActive=True)] == [3]
    if dist.is_nccl_available():
        assert len(pickle.loads(torch._C._distributed_c10d._dump_nccl_trace())["entries"]) == 4


def make_sound_calls(rank, device):
    """Each is unlike NCCL's entries in some way."""

    def ones(count):
        return torch.ones(count, device=device)

    dist.barrier()
    dist.all_gather([ones(2) for _ in range(4)], ones(2))
    dist.all_gather([ones(1 + peer) for peer in range(4)], ones(1 + rank))
    dist.reduce_scatter(ones(2), [ones(2) for _ in range(4)])
    dist.reduce_scatter(ones(1 + rank), [ones(1 + peer) for peer in range(4)])
    dist.all_to_all([ones(1 + rank) for _ in range(4)], [ones(1 + peer) for peer in range(4)])
    dist.gather(ones(2), [ones(2) for _ in range(4)] if rank == 1 else None, dst=1)
    dist.scatter(ones(2), [ones(2) for _ in range(4)] if rank == 1 else None, src=1)
    for count in (1, 2):
        if rank == 3:
            dist.send(ones(count), 1)
        if rank == 1:
            dist.recv(ones(count), 3)
    dist.barrier()


@on_ranks(4)
def test_analyser_names_the_rank_that_skipped(rank, device, tmp_path):
    dumps = tmp_path / "dumps"
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = f"{dumps}/rank_"
    group, _ = dist.new_subgroups_by_enumeration([[0], [1, 2, 3]], group_desc="layers")
    # Rank 0 forgets these, and the others do not.
    for _ in range(3):
        dist.barrier()
    for _ in range(1990 if rank == 0 else 0):
        dist.barrier(group)
    make_sound_calls(rank, device)
    x = torch.ones(5, device=device)
    dist.all_reduce(x, group=group)
    dist.barrier(group)
    meet("sound")
    assert not dumps.exists()
    meet("looked")

    if rank in (1, 3):
        group.set_timeout(timedelta(seconds=0.5))
        with pytest.raises(dist.DistBackendError, match="did not arrive"):
            dist.all_reduce(x, group=group, async_op=True).wait(timedelta(minutes=1))
    # Ranks 0 and 2 make no call that fails.
    for thread in threading.enumerate():
        if thread.name == "allfold-dump":
            thread.join()
    meet("written")
    if rank == 0:
        fr_trace.main([str(dumps), "--output", str(tmp_path / "report")])
        _, report = pickle.loads((tmp_path / "report").read_bytes())
        matched = Counter(call.pg_desc.split(":")[-1] for call in report.collectives)
        assert matched["default_pg"] == 11
        (skipped,) = [
            call for call in report.collectives if call.missing_ranks or not call.pass_check
        ]
        assert skipped.missing_ranks == {2}
        assert (skipped.collective_seq_id, skipped.input_sizes) == (3, [[5]])
        assert skipped.expected_ranks == {1, 2, 3}
