"""Real networks: links that are cut, dead ends, IPv6, and hosts without UCX."""

import os
import sys

import pytest

from net.network import Loopback, finish


def test_a_cut_link_is_named_and_each_side_carries_on(namespaces):
    network = namespaces(3)
    ranks = network.start_ranks("abbc", "carry_on", ALLFOLD_HEARTBEAT="2")
    assert [rank.stdout.readline() for rank in ranks] == ["running\n"] * 4
    cut = network.cut(0)
    (_, alone, own_total), *others = finish(ranks)
    assert "has gone silent" in alone
    assert own_total == "1"
    for noticed, error, total in others:
        print("noticed after", float(noticed) - cut)
        assert error.startswith("[0] call ")
        assert "the host of rank 0 (10.9.0.1) has gone silent" in error
        assert total == "6"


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


def test_data_on_a_slow_link_outlasts_its_sender(namespaces):
    network = namespaces(2)
    shaping = "tc qdisc add dev eth0 root tbf rate 50mbit burst 32k latency 50ms"
    if network.start(1, shaping.split()).wait() != 0:
        pytest.skip("this kernel cannot slow a link down")
    assert finish(network.start_ranks("ab", "leave_at_once")) == [["3"], ["2"]]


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
        ranks = network.start_ranks(
            "ab", "add_up", LD_LIBRARY_PATH=f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        )
        for (line,) in finish(ranks):
            assert line.startswith("ResourceError")
            assert "install libucx0" in line


def test_a_job_on_one_host_opens_no_tcp_port_and_loads_no_ucx(namespaces):
    program = """
import allfold, pathlib
comm, unique_id = allfold.init(device="cpu"), allfold.get_unique_id()
tables = [pathlib.Path("/proc/net", name).read_text() for name in ("tcp", "tcp6")]
print([len(table.splitlines()) - 1 for table in tables], "libuc" in open("/proc/self/maps").read())
comm.barrier()
"""
    command = [sys.executable, "-m", "allfold", "run", "-n", 2, sys.executable, "-c", program]
    (lines,) = finish([namespaces(1).start(0, command)])
    assert sorted(lines) == ["[0] [0, 0] False", "[1] [0, 0] False"]
