"""Runs each line of input as a step of set-up through the library at argv[1], on the CPU.

It answers each with one line: an id in hexadecimal, "ok", or the library's message.
"""

import ctypes
import sys
from ctypes import byref, c_void_p

nccl = ctypes.CDLL(sys.argv[1])
nccl.ncclGetLastError.restype = ctypes.c_char_p
comm, child = c_void_p(), c_void_p()


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_byte * 128),)


def parse(text):
    return UniqueId.from_buffer_copy(bytes.fromhex(text))


def outcome(result):
    return nccl.ncclGetLastError(None).decode() if result else "ok"


def make():
    unique_id = UniqueId()
    assert nccl.ncclGetUniqueId(byref(unique_id)) == 0
    return bytes(unique_id).hex()


def join(size, rank, text):
    return outcome(nccl.ncclCommInitRank(byref(comm), int(size), parse(text), int(rank)))


def join_scalable(size, rank, *texts):
    ids = (UniqueId * len(texts))(*map(parse, texts))
    result = nccl.ncclCommInitRankScalable(byref(comm), int(size), int(rank), len(ids), ids, None)
    return outcome(result or nccl.ncclCommDestroy(comm))


def grow(size, rank, text):
    given = byref(parse(text))
    return outcome(nccl.ncclCommGrow(comm, int(size), given, int(rank), byref(child), None))


print("ready")
for line in sys.stdin:
    step, *arguments = line.split()
    print(globals()[step](*arguments))
