"""NCCL's Python bindings, for `allfold run --nccl`: `python_clients.py cupy|nccl4py`."""

import os
import sys

import cupy

RANK, SIZE = int(os.environ["ALLFOLD_RANK"]), int(os.environ["ALLFOLD_SIZE"])
# Only Allfold accepts it.
ID = bytes.fromhex(os.environ["ALLFOLD_ID"])
COUNT = 1000


def input_of(rank):
    return cupy.arange(SIZE * COUNT, dtype=cupy.float32) * (rank + 1)


def check(call, expected):
    """`call` fills the array that it is given."""
    out = cupy.full_like(expected, -1)
    call(out)
    cupy.testing.assert_array_equal(out, expected)


inputs = cupy.stack([input_of(rank) for rank in range(SIZE)])
mine, total = inputs[RANK], inputs.sum(axis=0)
piece = slice(RANK * COUNT, (RANK + 1) * COUNT)
following, preceding = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def with_cupy():
    from cupy.cuda import nccl

    assert nccl.get_unique_id().startswith(b"allfold")
    comm = nccl.NcclCommunicator(SIZE, ID, RANK)
    send, count, real, add = mine.data.ptr, mine.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM

    def shift(out):
        nccl.groupStart()
        comm.send(send, count, real, following, 0)
        comm.recv(out.data.ptr, count, real, preceding, 0)
        nccl.groupEnd()

    check(lambda out: comm.allReduce(send, out.data.ptr, count, real, add, 0), total)
    check(lambda out: comm.reduceScatter(send, out.data.ptr, COUNT, real, add, 0), total[piece])
    check(lambda out: comm.allGather(send, out.data.ptr, count, real, 0), inputs.ravel())
    check(lambda out: comm.broadcast(send, out.data.ptr, count, real, 1, 0), inputs[1])
    on_root = total if RANK == 1 else cupy.full_like(total, -1)
    check(lambda out: comm.reduce(send, out.data.ptr, count, real, add, 1, 0), on_root)
    check(shift, inputs[preceding])
    comm.check_async_error()


def with_nccl4py():
    import nccl.core as nccl

    assert bytes(nccl.get_unique_id()).startswith(b"allfold")
    comm = nccl.Communicator.init(SIZE, RANK, nccl.UniqueId.from_bytes(ID))

    def shift(out):
        with nccl.group():
            comm.send(mine, following)
            comm.recv(out, preceding)

    check(lambda out: comm.allreduce(mine, out, nccl.SUM), total)
    check(lambda out: comm.reduce_scatter(mine, out, nccl.MAX), inputs[-1, piece])
    check(lambda out: comm.allgather(mine, out), inputs.ravel())
    check(lambda out: comm.broadcast(mine, out, 1), inputs[1])
    check(lambda out: comm.scatter(mine, out, 1), inputs[1, piece])
    check(lambda out: comm.alltoall(mine, out), inputs[:, piece].ravel())
    check(shift, inputs[preceding])
    halves = comm.create_pre_mul_sum(0.5, nccl.FLOAT32)
    check(lambda out: comm.allreduce(mine, out, halves), total / 2)

    comm.register_buffer(mine)
    reversed_ranks = comm.split(0, -RANK)
    check(lambda out: reversed_ranks.broadcast(mine, out, 0), inputs[-1])
    for each in (reversed_ranks, comm):
        each.finalize()
        each.destroy()


{"cupy": with_cupy, "nccl4py": with_nccl4py}[sys.argv[1]]()
print("passed")
