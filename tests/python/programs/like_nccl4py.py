"""A program in nccl4py's style, for `mpirun`: `like_nccl4py.py cpu|cuda`.

The inputs travel through MPI, and every result must equal the oracle's bit for bit.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from mpi4py import MPI

import allfold as nccl

sys.path.append(str(Path(__file__).parents[2]))
from conformance import oracle, samples

COUNT = 4096


def check(comm, type_name, device):
    rank, size = comm.rank, comm.nranks
    inputs = MPI.COMM_WORLD.allgather(samples.inputs(type_name, size, COUNT)[rank])
    dtype = getattr(torch, type_name)
    send = torch.from_numpy(inputs[rank].view(np.uint8).copy()).to(device).view(dtype)
    total = oracle.reduce(inputs, "sum")
    expected = {
        "all-reduce": total,
        "broadcast": inputs[0],
        "all-gather": np.concatenate(inputs),
        "reduce-scatter": np.split(total, size)[rank],
        "ring": inputs[rank - 1],
    }
    recv = {
        name: torch.full((len(values),), 7, dtype=dtype, device=device)
        for name, values in expected.items()
    }

    comm.reduce(send, recv["all-reduce"], nccl.SUM)
    comm.broadcast(send, recv["broadcast"], root=0)
    comm.allgather(send, recv["all-gather"])
    comm.reduce_scatter(send, recv["reduce-scatter"], nccl.SUM)
    with nccl.group():
        comm.send(send, peer=(rank + 1) % size)
        comm.recv(recv["ring"], peer=(rank - 1) % size)

    for name, values in expected.items():
        got = recv[name].cpu().view(torch.uint8).numpy()
        assert got.tobytes() == values.tobytes(), f"{name} of {type_name} on rank {rank}"
    return len(expected)


def main(kind):
    world = MPI.COMM_WORLD
    if kind == "cuda":
        torch.cuda.set_device(world.rank % torch.cuda.device_count())
    unique_id = world.bcast(nccl.get_unique_id() if world.rank == 0 else None)
    comm = nccl.Communicator.init(nranks=world.size, rank=world.rank, unique_id=unique_id)
    assert comm.device.startswith(kind)
    equal = sum(check(comm, name, comm.device) for name in ("float16", "bfloat16", "float32"))
    comm.finalize()
    comm.destroy()
    equal = world.reduce(equal)
    if world.rank == 0:
        print(equal, "results are equal")


if __name__ == "__main__":
    main(sys.argv[1])
