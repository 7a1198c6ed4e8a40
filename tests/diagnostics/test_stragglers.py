"""Who is blamed for the waiting. The stage `stragglers` repeats this with a rank only 5% slower."""

import contextlib
import os
import re
import time

import numpy as np
import pytest

import allfold
from allfold.bench import mps
from python.harness import eventually, on_threads

from .jobs import command, groups_of, run_until_done

#: How much slower the slow rank is, and how many steps it takes to tell.
BY, STEPS = os.environ.get("STRAGGLER", "1 30").split()


def test_counts():
    def body(comm):
        values, gathered = np.zeros(10, np.float32), np.zeros(20, np.float32)
        comm.allreduce(values, values, allfold.SUM)
        with pytest.raises(allfold.InvalidArgumentError):
            comm.allgather(values, values)
        with allfold.group(blocking=False) as request:
            comm.allgather(values, gathered)
        request.wait()
        comm.split(0, 0)
        (comm.send, comm.recv)[comm.rank](values[:2], 1 - comm.rank)
        comm.barrier()
        statistics = comm.statistics()
        return statistics.calls, statistics.bytes

    assert on_threads(2, body) == [(4, 40 + 80 + 8)] * 2


def test_a_fused_call_in_several_blocks_counts_once():
    def body(comm):
        x, output = np.ones((2, 64, 4099), np.float32)
        comm.allreduce_rms_norm(x, output, np.ones(4099, np.float32))
        return comm.statistics().calls

    assert on_threads(2, body) == [1, 1]


def test_ranks_that_are_late_in_turn_are_each_counted():
    def body(comm):
        for step in range(7):
            time.sleep(0.05 * (step > 0 and comm.rank == (step > 2)))
            comm.barrier()
        time.sleep(0.05)
        return comm.statistics()

    statistics = on_threads(3, body)[2]
    first, second, third = statistics.ranks
    assert first.arrived_last >= 2 and second.arrived_last >= 4
    assert first.late_seconds > 0.07 and second.late_seconds > 0.15 > third.late_seconds
    assert statistics.waiting_seconds > 0.25
    assert statistics.stragglers == []


def test_a_pipeline_blames_its_slow_stage_and_not_those_behind_it():
    def body(comm):
        values = np.zeros(1)
        for _ in range(25):
            if comm.rank > 0:
                comm.recv(values, comm.rank - 1)
            time.sleep(0.02 * (comm.rank == 1))
            if comm.rank < 3:
                comm.send(values, comm.rank + 1)
        return comm.statistics()

    statistics = on_threads(4, body)[3]
    assert statistics.stragglers == [1]
    assert statistics.ranks[2].late_seconds < statistics.ranks[1].late_seconds / 4


def findings(ranks):
    job = groups_of(ranks[0])[0]["job"]
    return re.findall(r"^  (straggler|slow link): (.*)", command("status", "--job", job), re.M)


@pytest.fixture
def side_by_side(device):
    """The variables with which ranks on one GPU do not take turns."""
    with mps.private_daemon() if device == "cuda" else contextlib.nullcontext({}) as variables:
        yield variables


@pytest.mark.parametrize("layout", ["aaaaaaaa", "aaaabbbb"])
def test_blame_goes_to_the_cause_through_two_levels_of_groups(
    layout, device, side_by_side, loopback
):
    words = ("--slow", 5, "--by", BY, "--steps", STEPS, "--seconds", 0.01)
    ranks, _ = run_until_done(loopback, layout, "two_levels", device, *words, **side_by_side)
    ((kind, text),) = eventually(lambda: findings(ranks))
    assert kind == "straggler"
    assert text.startswith(f"global rank 5 (pid {ranks[5].pid} on ")
    late = [0] * len(ranks)
    for group in groups_of(ranks[0]):
        for rank in group["ranks"]:
            late[rank["global_rank"]] += rank["late_seconds"] * (group["group"] != "world")
    assert late[4] < late[5] / 2


@pytest.mark.parametrize("layout", ["aaaaaaaa", "aaaabbbb"])
def test_with_no_slow_rank_nobody_is_named(layout, device, side_by_side, loopback):
    words = ("--steps", STEPS, "--seconds", 0.01)
    ranks, _ = run_until_done(loopback, layout, "two_levels", device, *words, **side_by_side)
    time.sleep(0.3)
    assert findings(ranks) == []


@pytest.mark.parametrize("layout", ["aaaa", "aabb"])
def test_a_receive_in_the_background_excuses_nobody(layout, loopback, tmp_path):
    ranks, _ = run_until_done(loopback, layout, "prefetch", ALLFOLD_TRACE=str(tmp_path))
    eventually(lambda: findings(ranks))
    filtered = command("status", "--pid", ranks[0].pid, "--group", "data")
    for text in (filtered, command("trace", tmp_path, "-o", tmp_path / "merged.json")):
        assert re.findall(r"straggler: global rank (\d)", text) == ["2"]


def named(ranks):
    return [int(text.split()[2]) for _, text in findings(ranks)]


@pytest.mark.gpu
@pytest.mark.parametrize("slow", [[], [3]])
def test_nobody_is_blamed_for_the_order_of_time_slices(slow, loopback, tmp_path):
    words = ("cuda", "--slow", *(slow or [-1]), "--by", 5, "--steps", 40, "--seconds", 0.01)
    ranks, _ = run_until_done(loopback, "aaaa", "two_levels", *words, ALLFOLD_TRACE=str(tmp_path))
    time.sleep(0.3)
    assert named(ranks) == slow
    summary = command("trace", tmp_path, "-o", tmp_path / "merged.json")
    assert list(map(int, re.findall(r"straggler: global rank (\d)", summary))) == slow


@pytest.mark.parametrize(("layout", "slow"), [("aaaa", 0), ("aaaa", 3), ("aabb", 0), ("abab", 3)])
def test_the_end_of_a_pipeline_is_not_excused_by_its_bubble(layout, slow, loopback):
    ranks, _ = run_until_done(loopback, layout, "stages", slow)
    assert eventually(lambda: named(ranks))[0] == slow


@pytest.mark.parametrize("layout", ["aaaa", "abbb"])
def test_a_worker_is_not_blamed_for_being_asked_first(layout, loopback):
    ranks, _ = run_until_done(loopback, layout, "workers", 3)
    assert eventually(lambda: named(ranks)) == [3]


@pytest.mark.parametrize("layout", ["aaaa", "aabb"])
def test_a_delay_counts_once_in_a_burst(layout, loopback, tmp_path):
    ranks, _ = run_until_done(loopback, layout, "buckets", ALLFOLD_TRACE=str(tmp_path))
    assert eventually(lambda: named(ranks))[0] == 2
    summary = command("trace", tmp_path, "-o", tmp_path / "merged.json")
    assert re.findall(r"straggler: global rank (\d)", summary)[0] == "2"


def test_waiting_for_an_earlier_request_ends_a_burst():
    def body(comm):
        requests = []
        for _ in range(20):
            time.sleep(0.02 * comm.rank)
            with allfold.group(blocking=False) as request:
                comm.barrier()
            requests.append(request)
            if len(requests) > 1:
                requests[-2].wait()
        request.wait()
        return comm.statistics().stragglers

    assert on_threads(2, body)[0] == [1]


@pytest.mark.parametrize("layout", ["aabb", "abcd"])
def test_a_slow_link_is_shown_as_a_link(layout, namespaces, tmp_path):
    hosts = namespaces(len(set(layout)))
    # That also delays its acknowledgements, and so what it receives.
    hosts.limit_rate(1, "40mbit")
    words = ("cpu", "--steps", 30, "--seconds", 0.002, "--count", 16384)
    ranks, _ = run_until_done(hosts, layout, "two_levels", *words, ALLFOLD_TRACE=str(tmp_path))
    found = eventually(lambda: findings(ranks))
    assert all(kind == "slow link" and "host 1 " in text for kind, text in found)
    assert any(re.match(r"from host 1 \(.*\) to host 0 ", text) for _, text in found)
    summary = command("trace", tmp_path, "-o", tmp_path / "merged.json")
    assert "slow link: from host 1" in summary
    assert "straggler" not in summary
