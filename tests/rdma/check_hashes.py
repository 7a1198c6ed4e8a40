"""For `scripts/test rdma`: ranks on several hosts give the stored hashes over soft-RoCE."""

from functools import partial
from pathlib import Path

import pytest

from net import test_bits
from net.network import Loopback, finish


def rdma_packets():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts").read_text())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", ["ab", "aabb"])
def test_the_stored_hashes(layout, tmp_path, monkeypatch):
    # The guest is emulated, and slow.
    monkeypatch.setattr(test_bits, "finish", partial(finish, timeout=800))
    before = rdma_packets()
    with Loopback() as hosts:
        test_bits.test_every_pair_of_type_and_operator(layout, lambda _: hosts, "cpu", tmp_path)
    # The long all-reduce alone sends 1.2 MB each way, and a packet holds up to 4 KiB.
    assert (rdma_packets() - before) * 4096 > 2 * 1_200_000
