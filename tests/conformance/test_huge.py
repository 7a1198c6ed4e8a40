"""Counts and offsets that do not fit in 32 bits."""

import re
from pathlib import Path

import numpy as np
import pytest

import allfold
from conformance import memory, runner, samples

BYTE = np.dtype(np.uint8)
# A prime, so that an element moved by any power of two is seen.
PERIOD = 1_000_003


def proc_bytes(file, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc", file).read_text())[1])


def chunks(pattern, count):
    """`pattern` repeated to `count` elements, in pieces, each with its offset."""
    return ((offset, pattern[: count - offset]) for offset in range(0, count, PERIOD))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("count", [2**31 + 5, 2**32 + 5])
def test_in_place_sum_with_bounded_scratch(count, device):
    if device == "cpu" and proc_bytes("meminfo", "MemAvailable") < 2 * count + 2**30:
        pytest.skip(f"needs {2 * count >> 30} GiB of free memory")
    patterns = [samples.random_words(PERIOD, rank).astype(BYTE) for rank in range(2)]
    places = [memory.allocate(count, device) for _ in patterns]
    data = [place.view(BYTE, count, 0) for place in places]

    for protocol in (None, "simple"):
        for place, pattern in zip(places, patterns, strict=True):
            for offset, chunk in chunks(pattern, count):
                place.write(chunk, offset)
        with runner.local_ranks(2, device, protocol=protocol) as ranks:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak, VmHWM.
            resident = proc_bytes("self/status", "VmRSS")
            ranks.call(lambda c, s: c.allreduce(data[c.rank], data[c.rank], allfold.SUM, stream=s))
            ranks.synchronize()
            assert proc_bytes("self/status", "VmHWM") - resident < 64 << 20
        for offset, chunk in chunks(patterns[0] + patterns[1], count):
            for place in places:
                assert np.array_equal(place.read(chunk.size, offset), chunk), (protocol, offset)


@pytest.mark.parametrize("protocol", [None, "simple"])
def test_uneven_all_to_all_at_far_offsets(protocol, device):
    counts = [[70_001, 300_007], [5, 1_000]]
    offsets = [2**31 + 3, 2**32 + 1]
    size = offsets[-1] + 400_000
    pieces = [
        [samples.random_words(count, sender, count).astype(BYTE) for count in counts[sender]]
        for sender in range(2)
    ]
    sends, recvs = ([memory.allocate(size, device) for _ in range(2)] for _ in range(2))
    for place, outgoing in zip(sends, pieces, strict=True):
        for piece, offset in zip(outgoing, offsets, strict=True):
            place.write(piece, offset)

    def exchange(comm, stream):
        comm.alltoall(
            sends[comm.rank].view(BYTE, size, 0),
            recvs[comm.rank].view(BYTE, size, 0),
            send_counts=counts[comm.rank],
            recv_counts=[sent[comm.rank] for sent in counts],
            send_offsets=offsets,
            recv_offsets=offsets,
            stream=stream,
        )

    with runner.local_ranks(2, device, protocol=protocol) as ranks:
        ranks.call(exchange)
        ranks.synchronize()
    for sender, offset in enumerate(offsets):
        for place, piece in zip(recvs, pieces[sender], strict=True):
            assert np.array_equal(place.read(piece.size, offset), piece)
