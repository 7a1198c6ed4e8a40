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

# The sizes of 2.29 and 2.32.
for size in (40, 144):
    properties = initialized(size, b"")
    assert nccl.ncclCommQueryProperties(comm, properties) == 0
    assert properties.raw[16:] == struct.pack("4i", 1, 2, -1, -1) + bytes(size - 32) + b"\xff" * 8
nccl.ncclTeamWorld.restype = nccl.ncclTeamLsa.restype = Team
world = nccl.ncclTeamWorld(comm)
assert (world.size, world.rank, nccl.ncclTeamRankToWorld(comm, world, 0)) == (2, 1, 0)
assert nccl.ncclTeamLsa(comm).size == 0
assert nccl.ncclSetEncryption(initialized(32, struct.pack("i", 0))) == 0
assert nccl.ncclSetEncryption(initialized(32, struct.pack("i", 1))) == 5

for name in sys.argv[1:]:
    if name == "ncclGroupSimulateEnd":
        assert nccl.ncclGroupStart() == 0
    print(name, getattr(nccl, name)(comm, None, None), nccl.ncclGetLastError(None).decode())
# No group is left open.
assert nccl.ncclGroupEnd() == 5
