"""Usage: held_stream.py torch|nccl REMEDY FOLDER, on two ranks that share a GPU.

Rank 1 ends once rank 0 has queued a sum. Rank 0 applies the remedy, and prints what it then reads.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from allfold._paths import NCCL_LIBRARY

INTERFACE, REMEDY, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
RANK = int(os.environ["ALLFOLD_RANK"])


class Torch:
    def __init__(self) -> None:
        import allfold.torch  # noqa: F401

        dist.init_process_group("allfold", f"file://{FOLDER}/store", rank=RANK, world_size=2)

    def add(self, tensor: torch.Tensor) -> bool:
        try:
            dist.all_reduce(tensor)
        except dist.DistBackendError:
            return False
        return True

    def barrier(self) -> None:
        try:
            dist.barrier()
        except dist.DistBackendError as error:
            print(error, file=sys.stderr)

    def abort(self) -> None:
        dist.distributed_c10d._get_default_group().abort()


class Nccl:
    class Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_ubyte * 128),)

    def __init__(self) -> None:
        self.library, self.comm = ctypes.CDLL(str(NCCL_LIBRARY)), ctypes.c_void_p()
        shared = self.Id.from_buffer_copy(bytes.fromhex(os.environ["ALLFOLD_ID"]))
        assert self.library.ncclCommInitRank(ctypes.byref(self.comm), 2, shared, RANK) == 0

    def add(self, tensor: torch.Tensor) -> bool:
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        float32, total = 7, 0
        return not self.library.ncclAllReduce(data, data, count, float32, total, self.comm, None)

    def has_failed(self) -> bool:
        state = ctypes.c_int()
        self.library.ncclCommGetAsyncError(self.comm, ctypes.byref(state))
        return state.value != 0

    def abort(self) -> None:
        self.library.ncclCommAbort(self.comm)


def wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.01)


def main() -> None:
    tensor = torch.ones(1000, device="cuda")
    job = Torch() if INTERFACE == "torch" else Nccl()
    assert job.add(tensor)
    assert tensor.tolist() == [2] * 1000
    if RANK == 1:
        wait_until((FOLDER / "queued").exists)
        os._exit(0)
    assert job.add(tensor)
    (FOLDER / "queued").touch()
    if REMEDY == "call":
        wait_until(lambda: not job.add(tensor))
    elif REMEDY == "barrier" and isinstance(job, Torch):
        job.barrier()
    elif REMEDY == "poll" and isinstance(job, Nccl):
        wait_until(job.has_failed)
    elif REMEDY == "abort":
        threading.Thread(target=lambda: (sys.stdin.readline(), job.abort())).start()
    print({str(value) for value in tensor.cpu().tolist()}, flush=True)
    os._exit(0)


main()
