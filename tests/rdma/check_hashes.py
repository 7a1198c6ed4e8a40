"""For `scripts/test rdma`: ranks on several hosts give the stored hashes over soft-RoCE."""

from functools import partial
from pathlib import Path

import pytest

from net import test_bits
from net.network import Loopback, finish


def counter(name):
    return int(Path("/sys/class", name).read_text())


def traffic():
    """Packets over RDMA, and bytes over TCP."""
    return (
        counter("infiniband/rxe0/ports/1/hw_counters/rcvd_pkts"),
        counter("net/lo/statistics/rx_bytes"),
    )


@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", ["ab", "aabb"])
def test_the_stored_hashes(layout, tmp_path, monkeypatch):
    # The guest is emulated, and slow.
    monkeypatch.setattr(test_bits, "finish", partial(finish, timeout=800))
    before = traffic()
    with Loopback() as hosts:
        test_bits.test_every_pair_of_type_and_operator(layout, lambda _: hosts, "cpu", tmp_path)
    packets, tcp_bytes = (after - start for after, start in zip(traffic(), before, strict=True))
    # The long all-reduce alone sends more each way, and a packet holds up to 4 KiB.
    least_bytes = 1_200_000
    assert packets * 4096 > 2 * least_bytes
    assert tcp_bytes < least_bytes
