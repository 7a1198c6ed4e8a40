"""Global rank 2 sums a NaN in a group that has a `commName`. argv[1] is the library."""

import ctypes
import os
import struct
import sys
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

import allfold

RANK, SIZE = int(os.environ["ALLFOLD_RANK"]), int(os.environ["ALLFOLD_SIZE"])
FLOAT32, SUM, UNDEFINED = 7, 0, -(2**31)

nccl = ctypes.CDLL(sys.argv[1])
nccl.ncclGetLastError.restype = ctypes.c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


world, group, result = c_void_p(), c_void_p(), c_int()
unique_id = UniqueId.from_buffer_copy(bytes.fromhex(os.environ["ALLFOLD_ID"]))
assert nccl.ncclCommInitRank(byref(world), SIZE, unique_id, RANK) == 0
name = ctypes.create_string_buffer(b"tensor \xff")
# NCCL 2.27's config, up to `commName`.
fields = (64, 0xCAFEBEEF, 22700, *[UNDEFINED] * 4, 0, UNDEFINED, UNDEFINED, ctypes.addressof(name))
config = ctypes.create_string_buffer(struct.pack("NII4iPiiP", *fields))
assert nccl.ncclCommSplit(world, 0, -RANK, byref(group), config) == 0

values = np.array([1, 2, np.nan if RANK == 2 else 3], np.float32)
buffer = allfold.mem_alloc(values.nbytes, os.environ["ALLFOLD_DEVICE"])
buffer.copy_from(values.view(np.uint8))
at = c_void_p(buffer.handle)
result.value = nccl.ncclAllReduce(at, at, c_size_t(3), FLOAT32, SUM, group, None)
while result.value == 0:
    nccl.ncclCommGetAsyncError(group, byref(result))
print(result.value, nccl.ncclGetLastError(group).decode(errors="backslashreplace"))
nccl.ncclCommAbort(group)
nccl.ncclCommDestroy(world)
