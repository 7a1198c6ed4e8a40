"""Calls what the preloaded library lacks, and prints `name result message` for each."""

import ctypes
import struct
import sys

nccl = ctypes.CDLL(None)
nccl.ncclGetLastError.restype = ctypes.c_char_p


class Team(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("size", "rank", "stride"))


def initialized(size, rest):
    """A structure of `size` bytes, with guard bytes behind it."""
    head = struct.pack("NII", size, 0xCAFEBEEF, 23203)
    return ctypes.create_string_buffer((head + rest).ljust(size + 8, b"\xff"), size + 8)


comms = (ctypes.c_void_p * 2)()
assert nccl.ncclCommInitAll(comms, 2, None) == 0
comm = ctypes.c_void_p(comms[1])


def properties_of(handle, size):
    properties = initialized(size, b"")
    assert nccl.ncclCommQueryProperties(ctypes.c_void_p(handle), properties) == 0
    return properties.raw


other = ctypes.c_void_p()
assert nccl.ncclCommInitAll(ctypes.byref(other), 1, None) == 0
own_hash, peers_hash, others_hash = (properties_of(h, 152)[56:64] for h in (*comms, other.value))
assert own_hash == peers_hash != others_hash
# The sizes of 2.29, 2.30 and 2.32.
for size in (40, 56, 152):
    expected = struct.pack("4i24x8s88x", 1, 2, -1, -1, own_hash)[: size - 16]
    assert properties_of(comm.value, size)[16:] == expected + b"\xff" * 8
nccl.ncclTeamWorld.restype = nccl.ncclTeamLsa.restype = Team
world = nccl.ncclTeamWorld(comm)
assert (world.size, world.rank, nccl.ncclTeamRankToWorld(comm, world, 0)) == (2, 1, 0)
assert nccl.ncclTeamLsa(comm).size == 0
assert nccl.ncclSetEncryption(initialized(32, struct.pack("i", 0))) == 0
assert nccl.ncclSetEncryption(initialized(32, struct.pack("i", 1))) == 5

for name in sys.argv[1:]:
    print(name, getattr(nccl, name)(comm, None, None), nccl.ncclGetLastError(None).decode())
