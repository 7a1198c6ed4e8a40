"""Hosts with many interfaces, and the variables that choose among them."""

import sys
import threading
import time

import pytest

from net.network import finish

# Each rank sends more than this in `add_up`, and set-up far less.
DATA_BYTES = 100_000
DAD_TRANSMITS = "/proc/sys/net/ipv6/conf/fast0/dad_transmits"


def add_up(network, layout="ab", **variables):
    return [line for (line,) in finish(network.start_ranks(layout, "add_up", **variables))]


def add_up_under_a_launcher(network, size, **variables):
    """One rank on each host."""
    program = "import net.programs as p; p.add_up(p.from_launcher)"
    job = {"WORLD_SIZE": str(size), "MASTER_ADDR": network.address(0), "MASTER_PORT": "29500"}
    ranks = [
        network.start(rank, [sys.executable, "-c", program], RANK=str(rank), **job | variables)
        for rank in range(size)
    ]
    return [line for (line,) in finish(ranks)]


@pytest.mark.parametrize(
    ("ipv6", "rails"),
    [
        (False, {f"eth{k}": f"10.88.{k}.1/24" for k in range(1, 31)}),
        (False, {f"rail{k}": f"{20 + k}.{k}.{k}.{k}/24" for k in range(1, 61)}),
        (True, {f"eth{k}": f"fd88:{k}::1/64" for k in range(1, 21)}),
        (True, {f"rail{k}": f"10.88.{k}.1/24" for k in range(1, 61)}),
    ],
    ids=["alike", "more than an id holds", "IPv6", "another family"],
)
def test_any_number_of_unreachable_interfaces_may_come_first(ipv6, rails, namespaces):
    network = namespaces(2, ipv6=ipv6)
    network.add_dead_ends(0, rails)
    for host in range(2):
        network.add_dead_ends(host, {"docker0": "172.17.0.1/16", "virbr0": "192.168.122.1/24"})
    assert add_up(network, "aab") == ["6"] * 3


def test_the_default_route_finds_room_in_the_id(namespaces):
    network = namespaces(2)
    network.add_dead_ends(0, {f"eth{k}": f"{20 + k}.{k}.{k}.{k}/24" for k in range(1, 31)})
    network.ip(0, "route add default dev eth0")
    assert add_up(network) == ["3"] * 2


def test_hosts_that_meet_over_different_cables_take_the_network_that_all_share(namespaces):
    network = namespaces(3)
    network.link("ab", 0, 1, "10.1.0")
    network.link("ac", 0, 2, "10.2.0")
    assert add_up(network, "abc") == ["6"] * 3
    assert min(network.bytes_sent(host) for host in range(3)) > DATA_BYTES


def test_a_network_that_leads_only_to_the_head_is_passed_over(namespaces):
    network = namespaces(3)
    network.add_switch("admin0", "10.1.0", isolated={1, 2})
    assert add_up(network, "abc") == ["6"] * 3
    assert add_up_under_a_launcher(network, 3, MASTER_ADDR="10.1.0.1") == ["6"] * 3
    assert max(network.bytes_sent(host, "admin0") for host in range(3)) < DATA_BYTES


@pytest.mark.parametrize(("isolated", "chosen"), [((), "ib0"), ((0, 1), "eth0")])
def test_infiniband_is_preferred_where_it_connects_the_hosts(isolated, chosen, namespaces):
    network = namespaces(2)
    network.add_switch("ib0", "10.1.0", isolated)
    assert add_up_under_a_launcher(network, 2) == ["3"] * 2
    assert [name for name in ("eth0", "ib0") if network.bytes_sent(1, name) > DATA_BYTES] == [
        chosen
    ]


@pytest.mark.parametrize(
    "variables",
    [
        {"GLOO_SOCKET_IFNAME": "lo"},
        {"GLOO_SOCKET_IFNAME": "bond0"},
        {"GLOO_SOCKET_IFNAME": "dead0"},
        {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "lo"},
    ],
    ids=str,
)
def test_gloos_variable_fails_no_job_behind_nccls_interface(variables, namespaces):
    network = namespaces(2, dead_end=True)
    program = "import net.programs as p; p.add_up_through_nccl(2, {})"
    job = {"NCCL_COMM_ID": "10.9.0.1:4000", "ALLFOLD_DEVICE": "cpu", "ALLFOLD_TIMEOUT": "60"}
    ranks = [
        network.start(rank, [sys.executable, "-c", program.format(rank)], **job | variables)
        for rank in range(2)
    ]
    assert finish(ranks) == [["3"]] * 2


def test_hosts_that_meet_at_routed_addresses_on_lo(namespaces):
    network = namespaces(2)
    for host in range(2):
        own, other = f"10.7.0.{host + 1}", f"10.7.0.{2 - host}"
        network.ip(
            host,
            f"address add {own}/32 dev lo",
            f"route add {other} via {network.address(1 - host)} src {own}",
        )
    assert add_up(network) == ["3"] * 2
    assert add_up_under_a_launcher(network, 2, MASTER_ADDR="10.7.0.1") == ["3"] * 2


@pytest.mark.parametrize("label", ["eth0", "eth0:1"])
@pytest.mark.parametrize("first", ["10.7.0.{}/24", "10.7.{}.1/24"], ids=["shared", "apart"])
def test_a_second_address_serves_if_the_first_can_be_reached(first, label, namespaces):
    network = namespaces(2)
    for host in range(2):
        network.ip(
            host,
            "address flush dev eth0",
            f"address add {first.format(host + 1)} dev eth0",
            f"address add {network.address(host)}/24 dev eth0 label {label}",
        )
    for line in add_up_under_a_launcher(network, 2, GLOO_SOCKET_IFNAME=label):
        if first.startswith("10.7.0."):
            assert line == "3"
        else:
            assert line.startswith("ResourceError")
            assert "UCX listens only at the first address of an interface" in line


def test_an_interface_that_sysfs_does_not_list_is_passed_over_or_named(namespaces):
    network = namespaces(2)
    network.link("unlisted0", 0, 1, "10.1.0")
    network.keep_outer_sysfs()
    assert add_up(network) == ["3"] * 2
    for line in add_up(network, ALLFOLD_INTERFACE="unlisted0"):
        assert "unlisted0, as /sys/class/net does not list it" in line
        assert "mount -t sysfs sysfs /sys" in line


@pytest.mark.parametrize("launch", [add_up, add_up_under_a_launcher])
@pytest.mark.parametrize(
    ("variables", "chosen"),
    [
        ({"NCCL_SOCKET_IFNAME": "eth"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^lo,eth"}, "fast0"),
        ({"GLOO_SOCKET_IFNAME": "dead0,fast0"}, "fast0"),
        ({"NCCL_SOCKET_IFNAME": "=eth0", "ALLFOLD_INTERFACE": "fast0"}, "fast0"),
    ],
    ids=str,
)
def test_data_travels_over_the_interface_that_the_variables_choose(
    variables, chosen, launch, namespaces
):
    network = namespaces(2)
    network.link("fast0", 0, 1, "10.1.0")
    if "GLOO_SOCKET_IFNAME" in variables:
        for host in range(2):
            network.add_dead_ends(host, {"dead0": f"10.{host + 2}.0.1/24"})
    assert launch(network, "ab" if launch is add_up else 2, **variables) == ["3"] * 2
    for host in range(2):
        busy = [name for name in ("eth0", "fast0") if network.bytes_sent(host, name) > DATA_BYTES]
        assert busy == [chosen]


@pytest.mark.parametrize("family", ["AF_INET", "AF_INET6"])
def test_data_travels_in_the_family_that_is_asked_for(family, namespaces):
    network = namespaces(2)
    for host in range(2):
        network.ip(host, f"address add fd09::{host + 1}/64 dev eth0 nodad")
    assert add_up_under_a_launcher(network, 2, NCCL_SOCKET_FAMILY=family) == ["3"] * 2
    (counters,) = finish([network.start(1, ["cat", "/proc/net/snmp6"])])
    sent = int(dict(map(str.split, counters))["Ip6OutOctets"])
    assert (sent > DATA_BYTES) == (family == "AF_INET6")


@pytest.mark.parametrize(
    "variable", ["NCCL_SOCKET_IFNAME=ib", "GLOO_SOCKET_IFNAME=eth", "NCCL_SOCKET_FAMILY=AF_INET6"]
)
def test_a_variable_that_leaves_no_interface_fails_only_a_job_across_hosts(variable, namespaces):
    network, variables = namespaces(2), dict([variable.split("=")])
    assert add_up(network, "aa", **variables) == ["3"] * 2
    for line in add_up(network, "ab", **variables):
        assert line.startswith("InvalidArgumentError")
        assert f"{variable} leaves no interface with an address; there are eth0 (10.9.0." in line


# How host 1's interface fast0 is stopped, how it starts, and what an error says meanwhile.
NOT_RUNNING = {
    "down": (["link set fast0 down"], ["link set fast0 up"], "fast0 is down"),
    "no address": (
        ["address flush dev fast0"],
        ["address add 10.1.0.2/24 dev fast0"],
        "fast0 has no address",
    ),
    "no carrier": ([], [], "fast0 has no carrier"),
    "absent": (
        ["link set fast0 down", "link set fast0 name late0"],
        ["link set late0 name fast0", "link set fast0 up"],
        "=fast0 leaves no interface",
    ),
}


def stopped_network(namespaces, state):
    """Returns it, and a function that starts host 1's fast0."""
    network = namespaces(2)
    network.add_switch("fast0", "10.1.0")
    stop, start, _ = NOT_RUNNING[state]
    if state == "no carrier":
        network.set_cable("fast0port1", "down")
        return network, lambda: network.set_cable("fast0port1", "up")
    network.ip(1, *stop)
    return network, lambda: network.ip(1, *start)


def start_adding_up(network, launch, timeout, **variables):
    """Host 1 has the rank that makes the id if `launch` is "maker", and otherwise rank 1."""
    if launch in ("id", "maker"):
        return network.start_ranks("ab" if launch == "id" else "ba", "add_up", timeout, **variables)
    program = f"import net.programs as p; p.add_up(p.from_launcher, {timeout})"
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.1.0.1", "MASTER_PORT": "29500"}
    if launch == "node count":
        job["LOCAL_WORLD_SIZE"] = "1"
    return [
        network.start(rank, [sys.executable, "-c", program], RANK=str(rank), **job | variables)
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("state", "launch", "variable"),
    [
        ("down", "id", "ALLFOLD_INTERFACE"),
        ("down", "maker", "ALLFOLD_INTERFACE"),
        ("no address", "launcher", "ALLFOLD_INTERFACE"),
        ("no carrier", "id", "NCCL_SOCKET_IFNAME"),
        ("no address", "node count", "GLOO_SOCKET_IFNAME"),
        ("absent", "node count", "ALLFOLD_INTERFACE"),
    ],
)
def test_set_up_waits_for_an_interface_to_run(state, launch, variable, namespaces):
    network, start = stopped_network(namespaces, state)
    starter = threading.Timer(2.5, start)
    starter.start()
    ranks = start_adding_up(network, launch, 60, **{variable: "fast0"})
    starter.join()
    assert finish(ranks) == [["3"]] * 2
    assert network.bytes_sent(1, "fast0") > DATA_BYTES


@pytest.mark.parametrize(
    ("state", "launch"), [("down", "id"), ("no address", "launcher"), ("no carrier", "node count")]
)
def test_an_interface_that_never_runs_is_named_at_the_timeout(state, launch, namespaces):
    network, _ = stopped_network(namespaces, state)
    _, (line,) = finish(start_adding_up(network, launch, 2, NCCL_SOCKET_IFNAME="fast0"))
    assert line.startswith("TimeoutError")
    assert f"the interface {NOT_RUNNING[state][2]}" in line


def test_set_up_waits_for_the_only_interface_without_a_variable(namespaces):
    network = namespaces(2)
    network.ip(1, "link set eth0 down")
    ranks = network.start_ranks("ab", "add_up")
    time.sleep(2.5)
    network.ip(1, "link set eth0 up")
    assert finish(ranks) == [["3"]] * 2


def test_set_up_waits_for_a_tentative_ipv6_address(namespaces):
    network = namespaces(2)
    network.link("fast0", 0, 1, "10.1.0")
    for host in range(2):
        finish([network.start(host, ["sh", "-c", f"echo 3 >{DAD_TRANSMITS}"])])
        network.ip(
            host,
            "address flush dev fast0 scope global",
            f"address add fd01::{host + 1}/64 dev fast0",
        )
    variables = {"ALLFOLD_INTERFACE": "fast0", "LOCAL_WORLD_SIZE": "1"}
    assert add_up_under_a_launcher(network, 2, **variables) == ["3"] * 2
    assert network.bytes_sent(1, "fast0") > DATA_BYTES


def test_a_host_whose_address_is_on_a_bridge(namespaces):
    network = namespaces(2)
    for host in range(2):
        network.move_address_to_bridge(host)
    assert add_up(network) == ["3"] * 2
