"""Real networks: links that are cut, dead ends, IPv6, and hosts without UCX."""

import os
import sys
import time

import pytest

from net.network import Loopback, finish


def start_training(network, layout, *arguments):
    ranks = network.start_ranks(layout, *arguments, ALLFOLD_HEARTBEAT="2")
    assert [rank.stdout.readline() for rank in ranks] == ["running\n"] * len(layout)
    return ranks


@pytest.mark.parametrize("overrule", ["", "overrule"])
def test_a_cut_link_is_named_and_the_majority_carries_on(overrule, namespaces):
    network = namespaces(3)
    ranks = start_training(network, "abbc", "carry_on", overrule)
    cut = network.cut(0)
    (_, alone, outcome), *others = finish(ranks)
    assert "gone silent" in alone
    assert outcome == "1" if overrule else "has no majority" in outcome
    for noticed, error, total in others:
        print("noticed after", float(noticed) - cut)
        assert error.startswith("[0] call ")
        assert "the host of rank 0 (10.9.0.1) has gone silent" in error
        assert total == "6"


@pytest.mark.parametrize(
    ("layout", "blocked", "winners"),
    [
        ("abab", [(1, 0)], "a"),
        ("abb", [(0, 1)], "b"),
        ("aabbcc", [(1, 2)], "ab"),
        ("abbcdd", [(1, 3), (2, 0), (3, 2)], "ab"),
    ],
)
def test_whole_hosts_carry_on_whichever_paths_fail(layout, blocked, winners, namespaces):
    network = namespaces(len(set(layout)))
    ranks = start_training(network, layout, "carry_on")
    for pair in blocked:
        network.block(*pair)
    size = sum(host in winners for host in layout)
    for host, (_, _, outcome) in zip(layout, finish(ranks), strict=True):
        assert outcome == str(sum(range(size + 1))) if host in winners else "majority" in outcome


def test_ranks_that_went_on_and_ended_are_not_taken_for_dead_when_the_link_heals(namespaces):
    network = namespaces(2)
    *winners, loser = start_training(network, "aab", "shrink_on_cue")
    network.block(1, 0)
    cue(*winners)
    assert finish(winners) == [["3"]] * 2
    network.mend()
    cue(loser)
    assert "majority" in loser.stdout.readline()


def cue(*ranks):
    for rank in ranks:
        print(file=rank.stdin, flush=True)


@pytest.mark.parametrize("winners_end", [False, True])
def test_a_rank_that_was_dropped_during_a_short_outage_does_not_carry_on(winners_end, namespaces):
    network = namespaces(2)
    ranks = *winners, loser = network.start_ranks("aab", "drop_on_cue")
    assert [rank.stdout.readline() for rank in ranks] == ["running\n"] * 3
    network.cut(1)
    cue(*ranks)
    for rank in winners:
        assert [rank.stdout.readline(), rank.stdout.readline()] == ["3\n", "destroyed\n"]
    if winners_end:
        cue(*winners)
        finish(winners)
    time.sleep(2)
    network.mend()
    assert "majority" in loser.stdout.readline()


def test_a_send_that_returned_during_a_short_outage_outlasts_its_sender(namespaces):
    network = namespaces(2)
    ranks = receiver, sender = network.start_ranks("ab", "send_on_cue")
    assert [rank.stdout.readline() for rank in ranks] == ["running\n"] * 2
    network.cut(1)
    cue(*ranks)
    assert sender.stdout.readline() == "1\n"
    # TCP will now wait more than a second before it tries again.
    time.sleep(1.7)
    network.mend()
    cue(sender)
    assert receiver.stdout.readline() == "1\n"


def test_a_new_communicator_does_not_inherit_a_stalled_connection(namespaces):
    network = namespaces(2)
    ranks = network.start_ranks("ab", "start_again_on_cue")
    assert [rank.stdout.readline() for rank in ranks] == ["running\n"] * 2
    for host in range(2):
        network.cut_connections(host)
    cue(*ranks)
    assert finish(ranks) == [["3"]] * 2


def test_a_killed_host_is_named_and_the_others_carry_on(hosts):
    ranks = hosts(3).start_ranks("aabcc", "carry_on")
    assert [rank.stdout.readline() for rank in ranks] == ["running\n"] * 5
    for rank in ranks[:2]:
        rank.kill()
    for _, error, total in finish(ranks[2:]):
        assert error.startswith(("[0] ", "[1] ", "[0, 1] "))
        assert "died" in error
        assert total == "6"


@pytest.mark.parametrize("interface", ["", "ETH0"])
def test_a_dead_end_interface_does_no_harm(interface, namespaces):
    network = namespaces(2, dead_end=True)
    assert finish(network.start_ranks("aab", "add_up", ALLFOLD_INTERFACE=interface)) == [["6"]] * 3


@pytest.mark.parametrize("ending", ["destroy", "abort", "_exit"])
@pytest.mark.parametrize(("rate", "count"), [("50mbit", 500_000), ("1mbit", 40_000)])
def test_data_on_a_slow_link_outlasts_its_sender(ending, rate, count, namespaces):
    network = namespaces(2)
    shaping = f"tc qdisc add dev eth0 root tbf rate {rate} burst 32k latency 50ms"
    if network.start(1, shaping.split()).wait() != 0:
        pytest.skip("this kernel cannot slow a link down")
    assert finish(network.start_ranks("ab", "leave_at_once", ending, count)) == [["3 1"], ["2 1"]]


def test_ipv6_alone(namespaces):
    assert finish(namespaces(2, ipv6=True).start_ranks("abb", "add_up")) == [["6"]] * 3


def test_a_name_with_both_families_in_opposite_orders(namespaces):
    network = namespaces(3)
    for host in range(3):
        network.ip(host, f"address add fd09::{host + 1}/64 dev eth0 nodad")
    program = (
        "import allfold, net.programs as p; print(p.total(allfold.init(device='cpu', timeout=60)))"
    )
    ranks = [
        network.start(
            rank,
            [sys.executable, "-c", program],
            RANK=str(rank),
            WORLD_SIZE="3",
            LOCAL_WORLD_SIZE="1",
            LOCAL_RANK="0",
            ALLFOLD_ADDRESS=addresses,
        )
        for rank, addresses in enumerate(["127.0.1.1", "fd09::1,10.9.0.1", "10.9.0.1,fd09::1"])
    ]
    assert finish(ranks) == [["6"]] * 3


def test_the_interface_of_nccl(hosts):
    assert finish(hosts(2).start_ranks("aab", "through_nccl", ALLFOLD_DEVICE="cpu")) == [["6"]] * 3


def test_hosts_that_cannot_reach_each_other_list_the_addresses_tried(namespaces):
    network = namespaces(2)
    network.cut(1)
    (first,), (second,) = finish(network.start_ranks("ab", "add_up", 1))
    assert first.startswith("TimeoutError rank 1 did not arrive")
    assert second.startswith("TimeoutError rank 0 did not arrive")
    assert "nothing answered at 10.9.0.1, port " in second


def test_without_ucx_set_up_says_what_to_install(tmp_path):
    (tmp_path / "libucp.so.0").write_text("no library")
    with Loopback() as network:
        path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        ranks = network.start_ranks("ab", "add_up", LD_LIBRARY_PATH=path, CONDA_PREFIX="")
        for (line,) in finish(ranks):
            assert line.startswith("ResourceError")
            assert "install libucx0" in line


def test_a_job_on_one_host_opens_no_tcp_port_and_loads_no_ucx(namespaces):
    program = """
import allfold, pathlib
comm = allfold.init(device="cpu")
tables = [pathlib.Path("/proc/net", name).read_text() for name in ("tcp", "tcp6")]
print([len(table.splitlines()) - 1 for table in tables], "libuc" in open("/proc/self/maps").read())
comm.barrier()
"""
    command = [sys.executable, "-m", "allfold", "run", "-n", 2, sys.executable, "-c", program]
    (lines,) = finish([namespaces(1).start(0, command)])
    assert sorted(lines) == ["[0] [0, 0] False", "[1] [0, 0] False"]
