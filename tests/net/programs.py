"""Usage: python -m net.programs SIZE RANK PROGRAM [ARGUMENT...]. See `Hosts.start_ranks`."""

import ctypes
import functools
import importlib
import os
import pickle
import sys
import time
from pathlib import Path

import numpy as np

import allfold


def conformance(join, folder, device):
    from conformance import runner

    with join(device=device) as world:
        for index, (blocks, options) in enumerate(pickle.loads(Path(folder, "jobs").read_bytes())):
            with world.split(0, world.rank, **options) as comm:
                (result,) = runner.execute(runner.Ranks([comm]), [blocks[comm.rank]], options)
            np.save(Path(folder, f"{world.rank}.{index}.npy"), result)


def total(comm):
    values = np.full(100_000, comm.rank + 1, np.int32)
    comm.allreduce(values, values, allfold.SUM)
    assert (values == values[0]).all()
    return values[0]


def from_launcher(timeout):
    return allfold.init(device="cpu", timeout=timeout)


def add_up(join, timeout="60"):
    try:
        print(total(join(timeout=float(timeout))))
    except allfold.Error as error:
        print(type(error).__name__, error)


def carry_on(join, overrule=""):
    comm = join()
    total(comm)
    print("running")
    try:
        while True:
            total(comm)
    except allfold.PeerLostError as error:
        print(time.monotonic())
        print(list(error.ranks), error)
    try:
        print(total(comm.shrink(check_retry=False)))
    except allfold.PeerLostError as error:
        print(total(comm.shrink(require_majority=False, check_retry=False)) if overrule else error)


def shrink_on_cue(join):
    """Makes no call, so that only the links show the cut."""
    with join() as comm:
        total(comm)
        print("running")
        input()
        try:
            rest = comm.shrink()
        except allfold.PeerLostError as error:
            rest = None
            print(error)
    if rest:
        print(total(rest))


def leave_at_once(join, ending, count):
    """Rank 1's last calls end while their data is still in its kernel."""
    comm = join()
    values = np.full(int(count), comm.rank + 1, np.int32)
    comm.reduce(values, values, allfold.SUM, root=0)
    messages = [np.full(length, comm.rank, np.int32) for length in [3000, 300] * 6]
    for message in messages:
        (comm.send if comm.rank else comm.recv)(message, 1 - comm.rank)
    print(values[-1], min(map(min, messages)), flush=True)
    if comm.rank == 1 and ending != "_exit":
        getattr(comm, ending)()
    if ending != "destroy":
        os._exit(0)


def send_on_cue(join):
    comm = join()
    values = np.full(1000, comm.rank)
    (comm.send if comm.rank else comm.recv)(values, 1 - comm.rank)
    print("running")
    input()
    (comm.send if comm.rank else comm.recv)(values, 1 - comm.rank)
    print(values[-1])
    input()
    os._exit(0)


def start_again_on_cue(join):
    """An idle communicator keeps the old connections open."""
    comm = join()
    idle = comm.split(0, comm.rank)
    total(idle)
    next_id = np.frombuffer(bytearray(bytes(allfold.get_unique_id())), np.uint8)
    comm.broadcast(next_id, next_id, 0)
    comm.barrier()
    print("running")
    input()
    comm.send(next_id, 1 - comm.rank)
    comm.abort()
    # By then each connection has had to send something again.
    time.sleep(1)
    unique_id = allfold.UniqueId.from_bytes(next_id.tobytes())
    with allfold.Communicator.init(*join.args[:2], unique_id, device="cpu", timeout=5) as fresh:
        print(total(fresh))
    idle.abort()


def drop_on_cue(join):
    """Ranks 0 and 1 exclude rank 2, which later finds them gone."""
    with join() as comm:
        total(comm)
        print("running")
        input()
        comm.abort()
        try:
            print(total(comm.shrink([2] if comm.rank < 2 else [], timeout=20)))
        except allfold.PeerLostError as error:
            print(error)
    print("destroyed")
    input()


def on_cue(join, dtype, count):
    with join() as comm:
        values = np.ones(int(count), allfold.DataType(dtype).numpy_dtype)
        for _ in range(2):
            comm.allreduce(values, values, allfold.SUM)
            print("done")
            input()


def through_nccl(join):
    size, rank, unique_id = join.args
    add_up_through_nccl(size, rank, unique_id)


def add_up_through_nccl(size, rank, unique_id=None):
    """Without an id, it asks the library for one."""

    class UniqueId(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_byte * 128)]

    library = ctypes.CDLL(
        str(Path(allfold._core.__file__).with_name("lib") / "allfold/libnccl.so.2")
    )
    library.ncclGetLastError.restype = ctypes.c_char_p
    comm, values = ctypes.c_void_p(), np.full(1000, rank + 1, np.int32)
    given = UniqueId.from_buffer_copy(bytes.fromhex(unique_id.hex())) if unique_id else UniqueId()
    result = 0 if unique_id else library.ncclGetUniqueId(ctypes.byref(given))
    if result or library.ncclCommInitRank(ctypes.byref(comm), size, given, rank):
        print(library.ncclGetLastError(None).decode())
        return
    data, count = values.ctypes.data_as(ctypes.c_void_p), ctypes.c_size_t(values.size)
    assert (
        library.ncclAllReduce(data, data, count, allfold.DataType.INT32, allfold.SUM, comm, None)
        == 0
    )
    assert library.ncclCommDestroy(comm) == 0
    print(values[-1])


def on_streams(join):
    """Every call that only moves data, on a GPU, behind work that is still running."""
    import torch

    with join(device="cuda:0") as comm, torch.cuda.stream(torch.cuda.Stream()):
        rank, size, count = comm.rank, comm.nranks, 700_001
        pieces = torch.arange(size * size * count, device="cuda").view(size, size, count)
        own, whole = torch.empty_like(pieces[0, 0]), torch.empty_like(pieces[0])

        def late(values):
            torch.cuda._sleep(10_000_000)
            return values.clone()

        comm.alltoall(late(pieces[rank]), whole)
        assert whole.equal(pieces[:, rank])
        comm.allgather(late(pieces[0, rank]), whole)
        assert whole.equal(pieces[0])
        comm.broadcast(late(pieces[1, rank]), own, root=1)
        assert own.equal(pieces[1, 1])
        comm.scatter(late(pieces[rank]), own, root=2)
        assert own.equal(pieces[2, rank])
        comm.gather(late(pieces[3, rank]), whole, root=3)
        assert rank != 3 or whole.equal(pieces[3])
        sent = late(pieces[rank, 0])
        with allfold.group():
            comm.send(sent, peer=(rank + 1) % size)
            comm.recv(own, peer=(rank - 1) % size)
        assert own.equal(pieces[rank - 1, 0])
        try:
            comm.allreduce(own[: 9 if rank == 2 else 8], own[: 9 if rank == 2 else 8], allfold.SUM)
            comm.synchronize()
        except allfold.MismatchError as error:
            print(error)
        with comm.shrink() as mended:
            mended.allreduce(late(pieces[rank]), whole, allfold.SUM)
        assert whole.equal(pieces.sum(0))


def main(size, rank, program, *arguments):
    if rank == "0":
        unique_id = allfold.get_unique_id()
        print(unique_id.hex())
    else:
        unique_id = allfold.UniqueId.from_hex(input())

    join = functools.partial(
        allfold.Communicator.init, int(size), int(rank), unique_id, device="cpu", timeout=60
    )
    module, _, name = program.rpartition(".")
    programs = (
        vars(importlib.import_module(module if "." in module else f"net.{module}"))
        if module
        else globals()
    )
    programs[name](join, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
