"""The ranks of test_gpus.py. With the device `cpu` they run without graphs."""

import ctypes
import pickle
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

import allfold
from allfold._paths import NCCL_LIBRARY
from conformance import golden, memory, runner
from conformance.streams import stream_on

INT32, SUM = 2, 0
SUSPEND_MEM, STAT_SUSPEND = 1, 0


def check_calls_do_not_wait(world, stream):
    """The last rank makes its call only once the others' calls have returned."""
    ones = np.ones(1 << 20, np.int32)
    values = allfold.mem_alloc(ones.nbytes, world.device).view(allfold.INT32)
    values.copy_from(ones)
    is_last = world.rank == world.nranks - 1
    with world.split(0, world.rank, device="cpu") as on_cpu:
        if is_last:
            on_cpu.barrier()
        world.allreduce(values, values, allfold.SUM, stream=stream.handle)
        if not is_last:
            on_cpu.barrier()
        world.synchronize()
    values.copy_to(ones)
    assert (ones == world.nranks).all()


def hashes(join, folder, device):
    stream = stream_on(device)
    with join(device=device) as world:
        for block, options, stored in pickle.loads(Path(folder, str(world.rank)).read_bytes()):
            with world.split(0, world.rank, **options) as comm:
                place = memory.allocate(block.before.size, comm.device)
                result = runner.check_eager_and_replayed(comm, stream, block, place)
                assert stored is None or golden.hashes(block, result) == stored
        if device != "cpu":
            check_calls_do_not_wait(world, stream)
        print(*map(world.host_of, range(world.nranks)))


class NcclRank:
    """A rank of libnccl.so.2, whose calls take int32."""

    def __init__(self, size, rank, unique_id, device):
        class UniqueId(ctypes.Structure):
            _fields_ = (("bytes", ctypes.c_byte * 128),)

        self.size, self.rank, self.device = size, rank, device
        self.stream, self.comm = stream_on(device), c_void_p()
        self._library = ctypes.CDLL(str(NCCL_LIBRARY))
        self._library.ncclGetLastError.restype = ctypes.c_char_p
        given = UniqueId.from_buffer_copy(bytes(unique_id))
        self.call("ncclCommInitRank", byref(self.comm), size, given, rank)

    def call(self, function, *arguments):
        status = getattr(self._library, function)(*arguments)
        assert status == 0, self._library.ncclGetLastError(None).decode()

    def enqueue(self, function, *arguments):
        self.call(function, *arguments, self.comm, c_void_p(self.stream.handle))

    def finish(self):
        self.stream.synchronize()
        state = c_int()
        self.call("ncclCommGetAsyncError", self.comm, byref(state))
        assert state.value == 0, self._library.ncclGetLastError(self.comm).decode()


class NcclCalls:
    """Each collective and a ring of sends, on `count` elements for each rank."""

    def __init__(self, nccl, count):
        self._nccl, self._count, self._round = nccl, count, 0
        self._input, *self._outputs = (
            memory.AllocatedMemory(4 * count * nccl.size, nccl.device) for _ in range(7)
        )

    def enqueue(self):
        nccl, count = self._nccl, c_size_t(self._count)
        send, *recv = (
            c_void_p(each.view(np.dtype(np.int32), 0, 0).handle)
            for each in (self._input, *self._outputs)
        )
        nccl.enqueue("ncclAllReduce", send, recv[0], count, INT32, SUM)
        nccl.enqueue("ncclReduceScatter", send, recv[1], count, INT32, SUM)
        nccl.enqueue("ncclAllGather", send, recv[2], count, INT32)
        nccl.enqueue("ncclAlltoAll", send, recv[3], count, INT32)
        nccl.enqueue("ncclBroadcast", send, recv[4], count, INT32, 1)
        nccl.call("ncclGroupStart")
        nccl.enqueue("ncclSend", send, count, INT32, (nccl.rank + 1) % nccl.size)
        nccl.enqueue("ncclRecv", recv[5], count, INT32, (nccl.rank - 1) % nccl.size)
        nccl.call("ncclGroupEnd")

    def check(self, run):
        """Runs the calls on inputs that they have not had before."""
        rank, size = self._nccl.rank, self._nccl.size
        self._round += 1
        random = np.random.default_rng(self._round)
        inputs = random.integers(-(2**20), 2**20, (size, size, self._count), np.int32)
        self._input.write(inputs[rank].ravel())
        run()
        self._nccl.finish()
        sums = inputs.sum(0, np.int32)
        moved = inputs[:, 0], inputs[:, rank], inputs[1, 0], inputs[rank - 1, 0]
        for index, expected in enumerate([sums[0], sums[rank], *moved]):
            found = self._outputs[index].read(expected.nbytes).view(np.int32)
            assert np.array_equal(found, expected.ravel()), (index, self._count, self._round)


def through_libnccl(join, device):
    nccl = NcclRank(*join.args, device)
    batches = [NcclCalls(nccl, count) for count in (3, 700_001)]
    # A graph is the communicator's first use.
    replays = [(calls, nccl.stream.capture(calls.enqueue)) for calls in batches]
    for calls, replay in replays:
        for run in (replay, calls.enqueue, replay):
            calls.check(run)
    suspendable = c_uint64()
    nccl.call("ncclCommMemStats", nccl.comm, STAT_SUSPEND, byref(suspendable))
    assert (suspendable.value > 0) == (device != "cpu")
    nccl.call("ncclCommSuspend", nccl.comm, SUSPEND_MEM)
    nccl.call("ncclCommResume", nccl.comm)
    for calls, replay in replays:
        calls.check(replay)
    nccl.call("ncclCommDestroy", nccl.comm)
    print("passed")
