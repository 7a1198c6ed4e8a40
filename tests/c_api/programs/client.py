"""A client of the preloaded library, for `allfold run --nccl --keep-going -n 3 client.py`.

It uses the Python package only to fill and read memory. Rank 1 ends by being killed.
"""

import ctypes
import os
import signal
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

import allfold

sys.path.append(str(Path(__file__).parents[2]))
from conformance import oracle, samples

# In the order of their numbers.
TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
TYPES += ["bfloat16", "float8_e4m3", "float8_e5m2"]
OPS = ["sum", "prod", "max", "min", "avg"]
SCALAR_ON_DEVICE, SCALAR_ON_HOST = 0, 1
INVALID_ARGUMENT, REMOTE_ERROR = 4, 6
RANK, SIZE = int(os.environ["ALLFOLD_RANK"]), int(os.environ["ALLFOLD_SIZE"])
DEVICE = os.environ["ALLFOLD_DEVICE"]

nccl = ctypes.CDLL(None)
nccl.ncclGetLastError.restype = ctypes.c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


def message():
    return nccl.ncclGetLastError(None).decode()


def ok(result):
    assert result == 0, message()


def on_device(values):
    buffer = allfold.mem_alloc(values.nbytes, DEVICE)
    buffer.copy_from(values.view(np.uint8))
    return buffer


def start_all_reduce(comm, buffer, type_name, op):
    address, count = c_void_p(buffer.handle), buffer.size // oracle.DTYPES[type_name].itemsize
    return nccl.ncclAllReduce(
        address, address, c_size_t(count), TYPES.index(type_name), op, comm, None
    )


def all_reduce(comm, values, type_name, op):
    """The result code, once the device has finished, and the values."""
    buffer, reduced = on_device(values), np.empty_like(values)
    state = c_int(start_all_reduce(comm, buffer, type_name, op))
    buffer.copy_to(reduced.view(np.uint8))
    if state.value == 0:
        ok(nccl.ncclCommGetAsyncError(comm, byref(state)))
    return state.value, reduced


def check_type(comm, type_name):
    inputs = samples.inputs(type_name, SIZE, 1001)

    def check(op, expected):
        result, reduced = all_reduce(comm, inputs[RANK], type_name, op)
        ok(result)
        assert reduced.tobytes() == expected.tobytes(), (type_name, op)

    for number, op in enumerate(OPS):
        check(number, oracle.reduce(inputs, op))
    scalars = np.array(samples.scalars(type_name, SIZE)).astype(oracle.DTYPES[type_name])
    # An integer with its top bit set, or a subnormal.
    oracle.bits(scalars)[0] = 1 << 8 * scalars.itemsize - 1 | 3
    own = scalars[RANK : RANK + 1]
    copy = on_device(own)
    for address, residence in ((own.ctypes.data, SCALAR_ON_HOST), (copy.handle, SCALAR_ON_DEVICE)):
        op = c_int()
        arguments = c_void_p(address), TYPES.index(type_name), residence, comm
        ok(nccl.ncclRedOpCreatePreMulSum(byref(op), *arguments))
        check(op, oracle.reduce(inputs, "premul_sum", list(scalars)))
        ok(nccl.ncclRedOpDestroy(op, comm))


def check_misaligned_moves(comm, count):
    """NCCL treats the buffers of a call that does not reduce as bytes."""
    float64, size, piece = TYPES.index("float64"), c_size_t(count), 8 * count
    inputs = np.random.default_rng(count).integers(0, 256, (SIZE, SIZE, piece), np.uint8)
    before, after = (RANK - 1) % SIZE, (RANK + 1) % SIZE

    def shift(send, recv):
        ok(nccl.ncclGroupStart())
        ok(nccl.ncclSend(send, size, float64, after, comm, None))
        ok(nccl.ncclRecv(recv, size, float64, before, comm, None))
        return nccl.ncclGroupEnd()

    def collective(function, *root):
        return lambda send, recv: function(send, recv, size, float64, *root, comm, None)

    for call, expected in (
        (collective(nccl.ncclBroadcast, 1), inputs[1, 0]),
        (collective(nccl.ncclAllGather), inputs[:, 0]),
        (collective(nccl.ncclAlltoAll), inputs[:, RANK]),
        (collective(nccl.ncclScatter, 2), inputs[2, RANK]),
        (shift, inputs[before, 0]),
    ):
        received = np.zeros(3 + expected.size, np.uint8)
        send = on_device(np.append(np.zeros(1 + RANK, np.uint8), inputs[RANK]))
        recv = on_device(received)
        ok(call(c_void_p(send.handle + 1 + RANK), c_void_p(recv.handle + 3)))
        recv.copy_to(received)
        assert received.tobytes() == bytes(3) + expected.tobytes()


def check_forked_child(comm):
    child = os.fork()
    if child == 0:
        refused = nccl.ncclCommAbort(comm) == INVALID_ARGUMENT and "parent process" in message()
        os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0


def abort_behind_a_stuck_kernel(comm):
    """The second kernel cannot even start before the first communicator is aborted."""
    stuck = c_void_p(), c_void_p()
    for child in stuck:
        ok(nccl.ncclCommSplit(comm, 0, 0, byref(child), None))
    if RANK == 0:
        buffer = on_device(np.ones(4, np.int32))
        for child in stuck:
            ok(start_all_reduce(child, buffer, "int32", 0))
        for child in reversed(stuck):
            ok(nccl.ncclCommAbort(child))
    ok(all_reduce(comm, np.ones(4, np.int32), "int32", 0)[0])


def survive(comm):
    ones = np.ones(4, np.int32)
    # Rank 1 stays until the others have finished their checks.
    token = on_device(ones)
    for peer in (0, 2) if RANK == 1 else (1,):
        call = nccl.ncclRecv if RANK == 1 else nccl.ncclSend
        call(c_void_p(token.handle), c_size_t(1), 0, peer, comm, None)
    if RANK == 1:
        token.copy_to(ones.view(np.uint8))
        os.kill(os.getpid(), signal.SIGKILL)
    # On a GPU the call that fails holds its stream, so this must not wait for that.
    state = c_int(start_all_reduce(comm, token, "int32", 0))
    while state.value == 0:
        time.sleep(0.01)
        ok(nccl.ncclCommGetAsyncError(comm, byref(state)))
    assert state.value == REMOTE_ERROR
    assert "rank 1 died" in message(), message()
    smaller = c_void_p()
    ok(nccl.ncclCommShrink(comm, byref(c_int(1)), 1, byref(smaller), None, 1))
    ok(nccl.ncclCommAbort(comm))
    result, total = all_reduce(smaller, ones, "int32", 0)
    ok(result)
    print("survivors:", total[0])


def main():
    comm = c_void_p()
    unique_id = UniqueId.from_buffer_copy(bytes.fromhex(os.environ["ALLFOLD_ID"]))
    ok(nccl.ncclCommInitRank(byref(comm), SIZE, unique_id, RANK))
    check_forked_child(comm)
    for type_name in TYPES:
        check_type(comm, type_name)
    for count in (1, 1001, 300_001):
        check_misaligned_moves(comm, count)
    if DEVICE != "cpu":
        abort_behind_a_stuck_kernel(comm)
    survive(comm)


main()
