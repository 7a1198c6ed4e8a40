"""The check for NaN and infinity, and `check_equal`."""

import ml_dtypes
import numpy as np
import pytest

import allfold
from conformance.oracle import DTYPES
from python.harness import DEADLINE, failure_of, on_threads

from .jobs import run_until_done

FLOATS = ["float8_e4m3", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]


def ranks_on(device, size, **options):
    return allfold.Communicator.init_all(size, device=device, timeout=DEADLINE, **options)


def placed(values, device, offset=0):
    buffer = allfold.mem_alloc(values.nbytes + offset + 8, device).view(
        values.dtype, values.size, offset
    )
    buffer.copy_from(values)
    return buffer


def first_failure(ranks, call):
    def body(comm):
        def call_and_wait():
            call(comm)
            comm.synchronize()

        return failure_of(call_and_wait)

    errors = on_threads(ranks, body)
    assert {(type(error), str(error)) for error in errors} == {
        (allfold.NonFiniteError, str(errors[0]))
    }
    return errors[0]


@pytest.mark.parametrize("name", FLOATS)
def test_each_type(name, device):
    dtype = DTYPES[name]
    inputs = np.full((3, 70_001), ml_dtypes.finfo(dtype).min, dtype)
    ranks = ranks_on(device, 3, check_finite=True)
    finite = [placed(row, device) for row in inputs]
    on_threads(
        ranks, lambda comm: comm.allreduce(finite[comm.rank], finite[comm.rank], allfold.MIN)
    )
    inputs[1, [70_000, 69_000]] = np.nan
    inputs[2, 0] = np.nan if name == "float8_e4m3" else -np.inf
    buffers = [placed(row, device) for row in inputs]
    error = first_failure(
        ranks, lambda comm: comm.allreduce(buffers[comm.rank], buffers[comm.rank], allfold.MAX)
    )
    assert (error.ranks, error.call) == ((1, 2), 2)
    last = "a NaN" if name == "float8_e4m3" else "a negative infinity"
    assert f"rank 1 holds a NaN at element 69000; that of rank 2 holds {last} at element 0" in str(
        error
    )


def test_only_what_is_reduced_is_scanned(device):
    values = np.array([1, np.nan, 1, 1], np.float32)
    ranks = ranks_on(device, 2, check_finite=True)
    sends = [placed(values, device) for _ in ranks]
    outputs = [placed(np.zeros(size, np.float32), device) for size in (1, 2, 8, 8)]

    def body(comm):
        send = sends[comm.rank]
        comm.reduce_scatter(send, outputs[comm.rank], allfold.SUM, counts=[1, 2], offsets=[0, 2])
        comm.allgather(send, outputs[2 + comm.rank])
        comm.synchronize()

    on_threads(ranks, body)
    assert [comm.error() for comm in ranks] == [None, None]


def test_parts_in_one_group_whose_calls_feed_each_other(device):
    ranks = ranks_on(device, 2, check_finite=True)
    parts = [placed(np.full(count * 8, 3e38, np.float32), device) for count in (2, 1)]
    sums = [placed(np.full(8, np.nan, np.float32), device) for _ in ranks]

    def call():
        with allfold.group():
            for comm, own, total in zip(ranks, parts, sums, strict=True):
                comm.allreduce(own, total, allfold.SUM, parts=[2, 1])
                comm.reduce(total, total, allfold.SUM, root=0)
        ranks[0].synchronize()

    error = failure_of(call)
    assert (error.ranks, error.call) == ((0, 1), 2)
    assert "rank 0 holds an infinity at element 0" in str(error)


def test_across_hosts_every_rank_hears_of_a_late_one_too(loopback):
    _, outputs = run_until_done(loopback, "abab", "planted_nan", ALLFOLD_CHECK_FINITE="1")
    for (line,) in outputs:
        assert line.startswith("(1, 3) call 2, all_reduce(100000 × float32, sum): ")
        assert "a NaN at element 1000; that of rank 3 holds an infinity at element 3000" in line


def test_the_ranks_must_agree_on_the_check():
    unique_id = allfold.get_unique_id()

    def join(rank):
        init = allfold.Communicator.init
        return failure_of(init, 2, rank, unique_id, device="cpu", check_finite=rank == 1)

    assert "rank 1 has check_finite on" in str(on_threads([0, 1], join)[0])


def divergences(ranks, buffers):
    def body(comm):
        try:
            return comm.check_equal(buffers[comm.rank])
        except allfold.DivergenceError as error:
            return error.ranks, str(error)

    (outcome,) = set(on_threads(ranks, body))
    return outcome


@pytest.mark.parametrize("count", [1, 1025, 3_000_001])
def test_one_flipped_bit_is_traced_to_its_rank_and_block(count, device):
    random = np.random.default_rng(count)
    values = random.integers(0, 1 << 16, count, np.uint16)
    ranks = ranks_on(device, 4)
    buffers = [placed(values, device, 2 * rank) for rank in range(4)]
    for rank in range(4):
        assert divergences(ranks, buffers) is None
        element = (0, count - 1, *random.integers(count, size=2))[rank]
        flipped = values.copy()
        flipped[element] ^= 1 << 5 * rank
        buffers[rank].copy_from(flipped)
        at_fault, message = divergences(ranks, buffers)
        first, last = map(int, message.split("elements ")[1].split(" [")[0].split(" to "))
        assert at_fault == (rank,)
        assert first <= element <= last < min(count, first + max(512, count // 512))
        buffers[rank].copy_from(values)


def test_check_equal_without_a_clear_answer():
    ranks, zeros = ranks_on("cpu", 3), np.zeros(4, np.float32)
    assert divergences(ranks, [zeros[:0]] * 3) is None
    at_fault, message = divergences(ranks, [zeros, -zeros, zeros + 1])
    assert at_fault == (0, 1, 2) and "there is no majority" in message
    at_fault, message = divergences(ranks, [zeros.view(np.int32), zeros, zeros])
    assert at_fault == (0,) and "it passed 4 × int32" in message
    assert divergences(ranks_on("cpu", 4), [zeros, zeros, zeros + 1, zeros + 2])[0] == (0, 1, 2, 3)
    swapped = np.array([1, 2], np.int64)
    assert divergences(ranks, [swapped, swapped, swapped[::-1].copy()])[0] == (2,)
    with allfold.group():
        assert "cannot be in a group" in str(failure_of(ranks[0].check_equal, zeros))
