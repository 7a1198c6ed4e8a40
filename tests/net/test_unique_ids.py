"""Unique ids across hosts: where they are made, those that cannot be used, and NCCL_COMM_ID."""

import sys
import time

import pytest

from net.network import finish
from python.harness import eventually

MAKE = """
import allfold, sys
unique_id = allfold.get_unique_id(local=sys.argv[1] == "local")
if sys.argv[1] == "withdrawn":
    other = allfold.get_unique_id()
    allfold.Communicator.init(1, 0, unique_id, device="cpu")
print(unique_id.hex())
input()
"""


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=0 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8 GROUP_WORLD_SIZE=1 MASTER_ADDR=localhost",
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_NUM_NODES=1",
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_LOCAL_SIZE=1",
        "RANK=-1 WORLD_SIZE=1",
    ],
)
def test_an_id_made_in_a_job_on_one_host_serves_other_hosts(variables, namespaces):
    variables = dict(pair.split("=") for pair in variables.split())
    assert finish(namespaces(2).start_ranks("ab", "add_up", **variables)) == [["3"]] * 2


def make_id(network, kind="", **variables):
    maker = network.start(0, [sys.executable, "-c", MAKE, kind], **variables)
    return maker, maker.stdout.readline()


def use_on_another_host(network, unique_id, **variables):
    """A failure at the timeout would be a TimeoutError."""
    rank = network.start(1, [sys.executable, "-m", "net.programs", 2, 1, "add_up"], **variables)
    return rank.communicate(unique_id)[0]


def test_a_local_id_is_refused_on_another_host(namespaces):
    network = namespaces(2)
    outcome = use_on_another_host(network, make_id(network, "local")[1])
    assert outcome.startswith("InvalidArgumentError")
    assert "for one host only, and was made on another host" in outcome


@pytest.mark.parametrize("kind", ["killed", "withdrawn"])
def test_an_id_that_its_maker_no_longer_serves_is_refused(kind, namespaces):
    network = namespaces(2)
    maker, unique_id = make_id(network, kind)
    if kind == "killed":
        maker.kill()
    outcome = use_on_another_host(network, unique_id)
    assert outcome.startswith("PeerLostError")
    assert "no longer listens at 10.9.0.1, port " in outcome


def test_an_id_whose_maker_has_no_route_is_refused(namespaces):
    network = namespaces(2)
    network.ip(1, "route flush dev eth0")
    for host in range(2):
        network.add_dead_ends(host, {"docker0": "172.17.0.1/16"})
    outcome = use_on_another_host(network, make_id(network)[1], ALLFOLD_HEARTBEAT="100")
    assert outcome.startswith("ResourceError")
    assert "cannot be reached at 10.9.0.1 and 172.17.0.1, port " in outcome


def test_a_maker_whose_link_comes_up_late_is_reached(namespaces):
    network = namespaces(2)
    network.cut(0)
    ranks = network.start_ranks("ab", "add_up", ALLFOLD_HEARTBEAT="30")
    # The kernel gives a neighbour up after 3 s.
    time.sleep(5)
    network.mend()
    assert finish(ranks) == [["3"]] * 2


def test_a_maker_whose_link_stays_down_is_given_up_after_the_heartbeat(namespaces):
    network = namespaces(2)
    network.cut(0)
    outcome = use_on_another_host(network, make_id(network)[1], ALLFOLD_HEARTBEAT="2")
    assert outcome.startswith("ResourceError")
    assert "cannot be reached at 10.9.0.1, port " in outcome


def test_an_id_that_is_confined_to_loopback_is_refused(namespaces):
    network = namespaces(2)
    outcome = use_on_another_host(network, make_id(network, NCCL_SOCKET_IFNAME="lo")[1])
    assert outcome.startswith("ResourceError")
    assert "no address but loopback" in outcome
    assert "NCCL_SOCKET_IFNAME" in outcome


def test_one_host_needs_no_network(namespaces):
    network = namespaces(1)
    network.ip(0, "link delete eth0", "link set lo down")
    assert finish(network.start_ranks("aa", "add_up")) == [["3"]] * 2


def start_with_comm_id(network, host, size, rank, address, **variables):
    program = f"import net.programs as p; p.add_up_through_nccl({size}, {rank})"
    variables = {"ALLFOLD_DEVICE": "cpu", "ALLFOLD_TIMEOUT": "60"} | variables
    return network.start(host, [sys.executable, "-c", program], NCCL_COMM_ID=address, **variables)


@pytest.mark.parametrize(
    ("hosts", "address"),
    [
        ([0, 0, 0], "localhost:4000"),
        ([0, 0, 0], "10.9.0.1:4000"),
        ([0, 1, 0], "10.9.0.1:4000"),
        ([0, 1, 1], " [FD09::1]:4000 "),
    ],
)
def test_nccl_comm_id_needs_no_exchange(hosts, address, namespaces, tmp_path):
    network = namespaces(2, ipv6="[" in address)
    ranks = [
        start_with_comm_id(network, host, 3, rank, address, ALLFOLD_SECRET="", HOME=str(tmp_path))
        for rank, host in enumerate(hosts)
    ]
    assert finish(ranks) == [["6"]] * 3
    assert (tmp_path / ".allfold").exists() == any(hosts)


def test_a_rank_that_cannot_reach_the_server_warns_once_and_blames_no_rank(namespaces, capfd):
    network = namespaces(3)
    variables = {"ALLFOLD_TIMEOUT": "", "ALLFOLD_WARN_AFTER": "2"}
    ranks = [
        start_with_comm_id(network, rank, 3, rank, "10.9.0.1:4000", **variables) for rank in (1, 2)
    ]
    printed = []

    def have_warned():
        printed.extend(capfd.readouterr().err.splitlines())
        return all(any(f"rank {rank} has waited" in line for line in printed) for rank in (1, 2))

    eventually(have_warned)
    time.sleep(1)
    ranks.append(start_with_comm_id(network, 0, 3, 0, "10.9.0.1:4000"))
    assert finish(ranks) == [["6"]] * 3
    have_warned()
    warnings = [line for line in printed if "set-up: " in line]
    assert len(warnings) == 2
    assert all("the other ranks; nothing answered at 10.9.0.1" in line for line in warnings)


@pytest.mark.parametrize(
    ("host", "addresses", "jobs"),
    [
        (1, ["10.9.0.1", "10.9.0.1"], ["7", "8"]),
        (1, ["10.9.0.1", "10.9.0.1"], ["7", ""]),
        (0, ["localhost", "127.0.0.1"], ["7", "8"]),
        (0, ["localhost", "10.9.0.1"], ["", ""]),
    ],
)
def test_nccl_comm_id_unites_whatever_reaches_its_port(host, addresses, jobs, namespaces):
    network = namespaces(2)
    ranks = [
        start_with_comm_id(network, rank * host, 2, rank, f"{address}:4000", SLURM_JOB_ID=job)
        for rank, (address, job) in enumerate(zip(addresses, jobs, strict=True))
    ]
    assert finish(ranks) == [["3"]] * 2


NO_TIMEOUT = {"ALLFOLD_TIMEOUT": "", "ALLFOLD_WARN_AFTER": "1"}


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"ALLFOLD_INTERFACE": "ib9"}, "ALLFOLD_INTERFACE=ib9 leaves no interface"),
        ({"NCCL_SOCKET_IFNAME": "lo"}, "NCCL_SOCKET_IFNAME=lo leaves only loopback"),
        ({"ALLFOLD_SECRET": "", "HOME": "/proc"}, "could not make the key file"),
    ],
    ids=["no interface", "loopback", "no home"],
)
def test_nccl_comm_id_with_no_way_between_hosts_ends(variables, cause, namespaces):
    network = namespaces(2)
    ranks = [
        start_with_comm_id(network, rank, 2, rank, "10.9.0.1:4000", **NO_TIMEOUT | variables)
        for rank in range(2)
    ]
    for (line,) in finish(ranks):
        assert cause in line


@pytest.mark.parametrize(
    ("host", "cause"), [(0, "Address already in use"), (2, "no address of its host")]
)
def test_nccl_comm_id_at_which_rank_0_cannot_listen_ends(host, cause, namespaces):
    network = namespaces(3)
    listen = "import socket; server = socket.create_server(('', 4000)); print(); input()"
    network.start(0, [sys.executable, "-c", listen]).stdout.readline()
    (first,), (second,) = finish(
        [
            start_with_comm_id(network, each, 2, rank, "10.9.0.1:4000", **NO_TIMEOUT)
            for rank, each in enumerate([host, 1])
        ]
    )
    assert cause in first
    assert "rank 0 has not answered at 10.9.0.1, port 4000" in second


def test_nccl_comm_id_waits_for_a_late_rank(namespaces):
    network, variables = namespaces(2), NO_TIMEOUT | {"ALLFOLD_WARN_AFTER": "3"}
    ranks = [
        start_with_comm_id(network, rank, 3, rank, "10.9.0.1:4000", **variables) for rank in (0, 1)
    ]
    # Longer than a rank that has no answer waits.
    time.sleep(8)
    ranks.append(start_with_comm_id(network, 1, 3, 2, "10.9.0.1:4000", **variables))
    assert finish(ranks) == [["6"]] * 3


def test_nccl_comm_id_admits_no_rank_with_another_secret(namespaces):
    network = namespaces(2)
    ranks = [
        start_with_comm_id(network, rank, 2, rank, "10.9.0.1:4000", ALLFOLD_SECRET=secret)
        for rank, secret in enumerate(["sesame", "barley"])
    ]
    for (line,) in finish(ranks):
        assert "their secrets differ" in line


@pytest.mark.parametrize(
    ("address", "fault"),
    [
        ("10.9.0.1", "is neither HOST:PORT nor [IPV6]:PORT"),
        ("10.9.0.1:70000", "does not end in a port from 1 to 65535"),
        ("nowhere.invalid:4000", "names no known host"),
    ],
)
def test_a_bad_nccl_comm_id_is_named(address, fault, namespaces):
    ((line,),) = finish([start_with_comm_id(namespaces(1), 0, 2, 0, address)])
    assert f"NCCL_COMM_ID: the address {address} {fault}" in line
