"""The arguments of calls with parts, and accumulators. conformance/test_parts.py has the bits."""

import gc
import math
import pickle

import ml_dtypes
import numpy as np
import pytest

import allfold
from allfold import SUM

from .harness import cpu_ranks, failure_of, on_threads
from .test_arguments import ones
from .test_rms_norm import arguments

BFLOAT16 = ml_dtypes.bfloat16
MEMORY = ones(12)


@pytest.mark.parametrize(
    ("send", "recv", "parts", "words"),
    [
        (ones(6), ones(3), [2], ["parts is [2]", "one for each rank"]),
        (ones(6), ones(3), 2, ["parts is 2"]),
        (ones(6), ones(3), "21", ["parts is '21'"]),
        (ones(6), ones(3), {0: 2, 1: 1}, ["parts is {"]),
        (ones(6), ones(3), [2.0, 1], ["integers"]),
        (ones(6), ones(3), [2, 1 << 40], ["0 to 4096"]),
        (ones(6), ones(3), [2, -1], ["-1 for rank 1"]),
        (ones(0), ones(3), [0, 0], ["adds up to 0", "1 to 4096"]),
        (ones(6), ones(3), [2, 4095], ["adds up to 4097"]),
        (ones(7), ones(3), [2, 1], ["sendbuf has 7", "2 equal parts of rank 0"]),
        (ones(3), ones(3), [0, 1], ["sendbuf has 3", "0 equal parts"]),
        (ones(6), ones(6), [2, 1], ["recvbuf has 6", "a part of sendbuf has 3"]),
        (ones(6), None, [2, 1], ["recvbuf has 0"]),
        (None, None, [0, 1], ["sendbuf", "None"]),
        (ones(6), ones(3, np.float64), [2, 1], ["recvbuf has type float64", "float32"]),
        (ones(6, np.int32), ones(3), [2, 1], ["recvbuf has type float32", "int32"]),
        (ones(6, np.int32), ones(3, np.int64), [2, 1], ["only floats"]),
        (ones(6, np.complex64), ones(6), [2, 1], ["complex"]),
        (MEMORY[:6], MEMORY[3:6], [2, 1], ["overlaps", "first part"]),
        (MEMORY[:6], MEMORY[1:4], [2, 1], ["overlaps", "element 0"]),
        (MEMORY[:6], MEMORY.view(np.float16)[:3], [2, 1], ["overlaps", "its type"]),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_the_communicator_usable(send, recv, parts, words):
    ranks = cpu_ranks(2)
    error = failure_of(ranks[0].allreduce, send, recv, SUM, parts=parts)
    assert isinstance(error, allfold.InvalidArgumentError)
    assert all(word in str(error) for word in words), error
    assert on_threads(ranks, sum_of_five_parts) == [5, 5]


def sum_of_five_parts(comm):
    total = ones(1)
    comm.allreduce(ones(comm.rank + 2), total, SUM, parts=np.array([2, 3]))
    return total[0]


def test_unequal_types_need_parts(comm):
    output = np.zeros(3, BFLOAT16)
    assert "recvbuf has type bfloat16" in str(failure_of(comm.allreduce, ones(3), output, SUM))
    comm.allreduce(ones(3), output, SUM, parts=(1,))
    assert output.tolist() == [1] * 3


def all_reduce(parts, output=np.float32, count=4):
    return lambda comm: comm.allreduce(
        ones(count * (parts[comm.rank] if parts else 1)), ones(count, output), SUM, parts=parts
    )


def reduce(parts):
    return lambda comm: comm.reduce(ones(parts[comm.rank]), ones(1), SUM, 0, parts=parts)


def reduce_scatter(parts, counts=None):
    return lambda comm: comm.reduce_scatter(
        ones(6 * parts[comm.rank]), ones(2), SUM, parts=parts, counts=counts
    )


def fused(parts):
    return lambda comm: comm.allreduce_rms_norm(
        **arguments(sendbuf=ones(6 * parts[comm.rank])), parts=parts
    )


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (all_reduce([3, 3, 2]), all_reduce([3, 2, 3]), ["(4 × float32, sum, 8 parts dealt with"]),
        (all_reduce([3, 3, 2]), all_reduce([4, 2, 2]), ["8 parts"]),
        (all_reduce([3, 3, 2]), all_reduce([3, 3, 0]), ["8 parts", "6 parts"]),
        (all_reduce([1, 1, 2]), all_reduce(None), ["4 parts", "all_reduce(4 × float32, sum)"]),
        (all_reduce([1, 0, 0]), all_reduce([1, 0, 0], count=5), ["(5 × float32, sum, 1 part "]),
        (all_reduce([1, 1, 1]), all_reduce([1, 1, 1], BFLOAT16), ["to bfloat16"]),
        (all_reduce([2, 2, 2], count=0), all_reduce([2, 1, 2], count=0), ["6 parts", "5 parts"]),
        (all_reduce([2] * 3, count=1 << 18), all_reduce([1, 3, 2], count=1 << 18), ["6 parts"]),
        (reduce([2, 2, 1]), reduce([2, 1, 2]), ["5 parts", "root 0"]),
        (reduce_scatter([2, 2, 1]), reduce_scatter([2, 1, 2]), ["reduce_scatter(2 × float32"]),
        (reduce_scatter([2] * 3, [2, 2, 2]), reduce_scatter([2] * 3, [1, 3, 2]), ["uneven"]),
        (fused([2, 2, 1]), fused([2, 1, 2]), ["in parts", "checksum of parts"]),
    ],
)
def test_ranks_that_disagree_see_both_sides(usual, odd, words):
    for error in on_threads(3, lambda comm: failure_of(odd if comm.rank == 2 else usual, comm)):
        assert isinstance(error, allfold.MismatchError)
        assert all(word in str(error) for word in words), error


def test_one_part_on_each_rank_is_the_ordinary_call():
    def body(comm):
        values = ones(4)
        if comm.rank == 2:
            accumulator = comm.accumulator(4, "float32", SUM, parts=[1, 1, 1])
            accumulator.add(values)
            accumulator.allreduce(values)
        else:
            comm.allreduce(values, values, SUM, parts=[1, 1, 1] if comm.rank == 1 else None)
        return values.tolist()

    assert on_threads(3, body) == [[3] * 4] * 3


def test_only_the_root_of_a_reduce_needs_an_output():
    def body(comm):
        output = np.zeros(6, BFLOAT16) if comm.rank == 1 else None
        parts = [0, 0, 3]
        if comm.rank == 0:
            error = failure_of(comm.reduce, ones(0), None, SUM, 1, parts=parts)
            assert "shape (0, length)" in str(error)
        comm.reduce(ones((parts[comm.rank], 2, 3)), output, SUM, 1, parts=parts)
        return output

    assert on_threads(3, body)[1].tolist() == [3] * 6


def test_a_rank_with_no_parts_may_pass_none():
    def body(comm):
        send, output = ones(6, np.complex64) * 1j if comm.rank else None, ones(3, np.complex64)
        comm.allreduce(send, output, SUM, parts=[0, 2])
        norm = arguments(sendbuf=ones(12) if comm.rank else None)
        comm.allreduce_rms_norm(**norm, parts=[0, 2])
        return output.tolist(), norm["residual"].ravel().tolist()

    assert on_threads(2, body) == [([2j] * 3, [3] * 6)] * 2


@pytest.mark.parametrize("parts", [[1], [2], [4096], [1, 4094, 1], [1000, 1, 0, 3001], [3, 3, 2]])
def test_an_accumulator_keeps_a_logarithmic_number_of_buffers(parts):
    for comm, own in zip(cpu_ranks(len(parts)), parts, strict=True):
        buffers = comm.accumulator(1024, BFLOAT16, SUM, parts=parts).nbytes / 4096
        assert buffers <= (2 * math.log2(own) + 1 if own else 0)


def test_an_accumulator_counts_its_parts(comm):
    accumulator, output = comm.accumulator(3, np.float32, allfold.AVG, parts=[2]), ones(3)
    for wrong, words in [(ones(4), "4 × float32"), (ones(3, np.float16), "takes 3 × float32")]:
        assert words in str(failure_of(accumulator.add, wrong))
    accumulator.add(ones(3) * 100)
    assert "has 1 of this rank's 2 parts" in str(failure_of(accumulator.allreduce, output))
    accumulator.reset()
    for step in (1, 2):
        assert accumulator.missing == 2
        accumulator.add(ones(3) * step)
        accumulator.add(ones(3) * 5)
        assert isinstance(failure_of(accumulator.add, ones(3)), allfold.UsageError)
        assert "recvbuf has 4" in str(failure_of(accumulator.allreduce, ones(4)))
        accumulator.allreduce(output)
        assert output.tolist() == [(step + 5) / 2] * 3


@pytest.mark.parametrize(
    ("count", "dtype", "op", "parts", "words"),
    [
        (-1, "float32", SUM, [1], "count is -1"),
        (2.0, "float32", SUM, [1], "count is 2.0"),
        (1 << 47, "float32", SUM, [1], "more than memory holds"),
        (1, "text", SUM, [1], "'text' is not one of the types"),
        (1, "float32", allfold.BXOR, [1], "not defined on float32"),
        (1, "complex64", allfold.MAX, [1], "complex"),
        (1, "float32", SUM, [4097], "adds up to 4097"),
        (1, "float32", SUM, None, "parts is None"),
    ],
)
def test_an_accumulator_is_refused(comm, count, dtype, op, parts, words):
    error = failure_of(comm.accumulator, count, dtype, op, parts=parts)
    assert isinstance(error, allfold.InvalidArgumentError)
    assert words in str(error)


@pytest.mark.parametrize("own", [1, 2])
def test_an_accumulator_is_filled_again_or_dropped_while_its_call_waits(own):
    first, second = cpu_ranks(2)
    accumulator = first.accumulator(1 << 16, np.float32, SUM, parts=[own, 1])
    outputs, requests = [ones(1 << 16) for _ in range(3)], []
    for step, output in enumerate(outputs):
        for _ in range(own):
            accumulator.add(ones(1 << 16) * step)
        with allfold.group(blocking=False) as request:
            accumulator.allreduce(output)
        requests.append(request)
    del accumulator
    gc.collect()
    for step, (output, request) in enumerate(zip(outputs, requests, strict=True)):
        second.allreduce(ones(1 << 16), ones(1 << 16), SUM, parts=[own, 1])
        request.wait()
        assert (output == own * step + 1).all()


@pytest.mark.parametrize("parts", [[3, 0], [2, 1], [1, 1, 1]])
def test_an_accumulator_reads_a_scalar_in_memory_when_a_part_is_added(parts):
    weights, outputs = iter([2, 3, 5]), []
    comms = cpu_ranks(len(parts))
    with allfold.group():
        for comm in comms:
            scalar = allfold.mem_alloc(4, "cpu").view(np.float32)
            op = comm.create_pre_mul_sum(scalar)
            accumulator = comm.accumulator(4, np.float32, op, parts=parts)
            while accumulator.missing:
                np.asarray(scalar)[0] = next(weights)
                accumulator.add(ones(4))
            np.asarray(scalar)[0] = 100
            outputs.append(ones(4))
            accumulator.allreduce(outputs[-1])
    assert np.array(outputs).tolist() == [[10] * 4] * len(parts)


@pytest.mark.parametrize("dtype", [np.complex64, np.dtype("complex64"), "complex64"])
def test_an_accumulator_takes_complex_numbers(comm, dtype):
    accumulator, output = comm.accumulator(1, dtype, SUM, parts=[2]), ones(1, np.complex64)
    for part in (1 + 2j, 3 - 1j):
        accumulator.add(np.array([part], np.complex64))
    accumulator.allreduce(output)
    assert output.item() == 4 + 1j


def test_an_accumulator_ends_with_its_communicator(comm):
    accumulator = comm.accumulator(1, np.int8, SUM, parts=[2])
    assert isinstance(failure_of(pickle.dumps, accumulator), allfold.UsageError)
    comm.destroy()
    assert "destroyed" in str(failure_of(accumulator.add, ones(1, np.int8)))
