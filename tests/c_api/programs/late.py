"""A rank that makes each kind of wait through the library at argv[1], one for each line of input.

It prints a step's name when it is ready for it, so that a test can keep one rank back.
"""

import ctypes
import os
import sys
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

import allfold

RANK, SIZE = int(os.environ["ALLFOLD_RANK"]), int(os.environ["ALLFOLD_SIZE"])
INT32, SUM = 2, 0

nccl = ctypes.CDLL(sys.argv[1])
nccl.ncclGetLastError.restype = ctypes.c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


def ok(result):
    assert result == 0, nccl.ncclGetLastError(None).decode()


def pause(step):
    print(step, flush=True)
    input()


def value_after(call):
    """Makes `call` on this rank's number plus one."""
    values = np.array([RANK + 1], np.int32)
    buffer.copy_from(values.view(np.uint8))
    ok(call(c_void_p(buffer.handle), c_size_t(1)))
    buffer.copy_to(values.view(np.uint8))
    return values[0]


def all_reduce(comm):
    total = value_after(lambda at, one: nccl.ncclAllReduce(at, at, one, INT32, SUM, comm, None))
    assert total == SIZE * (SIZE + 1) // 2


buffer = allfold.mem_alloc(4, os.environ["ALLFOLD_DEVICE"])
comm, child, survivors = c_void_p(), c_void_p(), c_void_p()
unique_id = UniqueId.from_buffer_copy(bytes.fromhex(os.environ["ALLFOLD_ID"]))
pause("set-up")
ok(nccl.ncclCommInitRank(byref(comm), SIZE, unique_id, RANK))
pause("all_reduce")
all_reduce(comm)
pause("split")
ok(nccl.ncclCommSplit(comm, 0, 0, byref(child), None))
pause("recv")
if RANK == SIZE - 1:
    for peer in range(RANK):
        value_after(lambda at, one, to=peer: nccl.ncclSend(at, one, INT32, to, child, None))
else:
    assert value_after(lambda at, one: nccl.ncclRecv(at, one, INT32, SIZE - 1, child, None)) == SIZE
pause("shrink")
ok(nccl.ncclCommShrink(comm, byref(c_int()), 0, byref(survivors), None, 0))
all_reduce(survivors)
for each in (survivors, child, comm):
    ok(nccl.ncclCommDestroy(each))
