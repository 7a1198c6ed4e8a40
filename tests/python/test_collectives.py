"""Each call reaches the library with its arguments in the right places."""

import numpy as np
import pytest

import allfold
from conformance import oracle, samples
from conformance.operators import OPS

from .harness import cpu_ranks, failure_of, on_threads

SIZE = 3


def data(rank, count, dtype):
    values = np.arange(count) + 100 * rank
    return (values - 2j * values if np.dtype(dtype).kind == "c" else values).astype(dtype)


def total(count, dtype):
    return sum(data(rank, count, dtype) for rank in range(SIZE))


def blank(count, dtype):
    return np.full(count, -1, dtype)


@pytest.fixture(params=[np.int32, np.complex64])
def dtype(request):
    return request.param


@pytest.mark.parametrize("type_name", oracle.DTYPES)
def test_every_type_and_operator(type_name):
    inputs = samples.inputs(type_name, SIZE, 37)
    names = [name for name in oracle.ops_for(type_name) if name in OPS]

    def body(comm):
        results = {name: np.zeros_like(inputs[0]) for name in names}
        for name, result in results.items():
            comm.allreduce(inputs[comm.rank], result, OPS[name])
        return results

    for results in on_threads(SIZE, body):
        for name in names:
            assert results[name].tobytes() == oracle.reduce(inputs, name).tobytes(), name


@pytest.mark.parametrize("root", [None, 1])
def test_reduce_and_gather(root, dtype):
    def body(comm):
        mine = data(comm.rank, 4, dtype)
        receives = root in (None, comm.rank)
        reduced, gathered = (blank(4, dtype), blank(12, dtype)) if receives else (None, "ignored")
        comm.reduce(mine, reduced, allfold.SUM, root=root)
        comm.gather(mine, gathered, root=root)
        if receives:
            assert np.array_equal(reduced, total(4, dtype))
            assert np.array_equal(gathered.reshape(3, 4), [data(r, 4, dtype) for r in range(3)])

    on_threads(SIZE, body)


def test_broadcast_and_scatter(dtype):
    def body(comm):
        source = data(2, 6, dtype) if comm.rank == 2 else None
        whole, piece = blank(6, dtype), blank(2, dtype)
        comm.broadcast(source, whole, root=2)
        comm.scatter(source, piece, root=2)
        assert np.array_equal(whole, data(2, 6, dtype))
        assert np.array_equal(piece, whole.reshape(3, 2)[comm.rank])

    on_threads(SIZE, body)


def test_reduce_scatter_then_allgather_in_place(dtype):
    def body(comm):
        whole = data(comm.rank, 6, dtype).reshape(3, 2)
        comm.reduce_scatter(whole, whole[comm.rank], allfold.SUM)
        comm.allgather(whole[comm.rank], whole)
        assert np.array_equal(whole.ravel(), total(6, dtype))

    on_threads(SIZE, body)


def test_alltoall(dtype):
    def body(comm):
        result = blank(3, dtype)
        comm.alltoall(data(comm.rank, 3, dtype), result)
        assert np.array_equal(result, [data(peer, 3, dtype)[comm.rank] for peer in range(3)])

    on_threads(SIZE, body)


def test_uneven_reduce_scatter_and_allgather(dtype):
    counts = np.array([2, 0, 3])

    def body(comm):
        piece, whole = blank(counts[comm.rank], dtype), blank(7, dtype)
        comm.reduce_scatter(data(comm.rank, 5, dtype), piece, allfold.SUM, counts=counts)
        comm.allgather(piece, whole, counts=counts, offsets=(5, 0, 1))
        sums = total(5, dtype)
        assert np.array_equal(whole, [-1, *sums[2:], -1, *sums[:2]])

    on_threads(SIZE, body)


def test_uneven_alltoall(dtype):
    def body(comm):
        """Every rank sends `peer` elements to each peer, who stores them in reverse order."""
        me = comm.rank
        result = blank(3 * me, dtype)
        comm.alltoall(
            data(me, 3, dtype),
            result,
            send_counts=[0, 1, 2],
            recv_counts=[me] * 3,
            recv_offsets=[2 * me, me, 0],
        )
        pieces = [np.split(data(peer, 3, dtype), [0, 1])[me] for peer in (2, 1, 0)]
        assert np.array_equal(result, np.concatenate(pieces))

    on_threads(SIZE, body)


def test_barrier_waits_for_every_rank():
    first, second = cpu_ranks(2)
    with allfold.group(blocking=False) as request:
        first.barrier()
    assert not request.wait(0.05)
    second.barrier()
    assert request.wait()


def test_empty_arrays_keep_ranks_in_step():
    def body(comm):
        nothing, one = np.empty((0, 5), np.float32), np.ones(1)
        comm.allreduce(nothing, nothing, allfold.SUM)
        comm.alltoall(nothing, nothing)
        comm.allreduce(one, one, allfold.SUM)
        return one.item()

    assert on_threads(SIZE, body) == [3, 3, 3]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers_have_only_sum_and_average(dtype):
    def body(comm):
        mine, result = np.array([(1 + 2j, 3 + 4j)[comm.rank]], dtype), np.zeros(2, dtype)
        for op in (allfold.PROD, allfold.MAX, allfold.MIN, comm.create_pre_mul_sum(2)):
            assert "complex" in str(failure_of(comm.allreduce, mine, result[:1], op))
        comm.allreduce(mine, result[:1], allfold.SUM)
        comm.allreduce(mine, result[1:], allfold.AVG)
        return list(result)

    assert on_threads(2, body) == [[4 + 6j, 2 + 3j]] * 2


@pytest.mark.parametrize("type_name", ["bfloat16", "float64", "int8", "uint64"])
def test_pre_multiplied_sum(type_name):
    inputs, scalars = samples.inputs(type_name, SIZE, 37), samples.scalars(type_name, SIZE)

    def body(comm):
        result = np.zeros_like(inputs[0])
        comm.allreduce(inputs[comm.rank], result, comm.create_pre_mul_sum(scalars[comm.rank]))
        return result.tobytes()

    assert set(on_threads(SIZE, body)) == {oracle.reduce(inputs, "premul_sum", scalars).tobytes()}


@pytest.mark.parametrize(
    ("scalar", "datatype", "value", "expected"),
    [
        (np.array([0.5]), None, np.float32(3), 1.5),
        (np.float32(0.5), allfold.FLOAT32, np.float32(3), 1.5),
        (2049.0, None, np.float16(3), 6148),
        (2049.0, allfold.FLOAT16, np.float16(3), 6144),
        (2**64 - 1, None, np.uint64(2), 2**64 - 2),
        (2**64, None, np.float64(2), 2**65),
    ],
)
def test_forms_of_scalar(comm, scalar, datatype, value, expected):
    array = np.array([value])
    comm.allreduce(array, array, comm.create_pre_mul_sum(scalar, datatype))
    assert array.item() == expected


def test_scalar_in_memory_is_read_when_the_call_runs(comm):
    scalar, array = allfold.mem_alloc(4, "cpu").view(np.float32), np.ones(2, np.float32)
    op = comm.create_pre_mul_sum(scalar)
    np.asarray(scalar)[0] = 7
    comm.allreduce(array, array, op)
    assert list(array) == [7, 7]
