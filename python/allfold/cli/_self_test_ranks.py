"""The ranks of one self-test: `python -m THIS INSTRUCTION_SET DEVICE...`, a device for each rank.

They are the processes of the job that runs it, or threads if that has a single process.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import allfold
from allfold._options import Options

_PATHS = (
    ("one_shot", "ll"),
    ("one_shot", "simple"),
    ("two_shot", "simple"),
    ("two_shot", "direct"),
    ("general", "simple"),
)
_COUNT = 1003


def _inputs(ranks: int) -> list[NDArray[Any]]:
    """Half of the values cancel between the first two ranks, which exposes a wrong order."""
    random = np.random.default_rng(0)
    shape = (ranks, _COUNT)
    values = random.normal(size=shape) * 2.0 ** random.integers(-20, 20, shape)
    values[1, ::2] = -values[0, ::2]
    return list(values.astype(ml_dtypes.bfloat16))


def _tree_sum(values: list[NDArray[Any]]) -> NDArray[Any]:
    if len(values) == 1:
        return values[0].astype(np.float32)
    half = 1 << (len(values) - 1).bit_length() - 1
    total: NDArray[Any] = _tree_sum(values[:half]) + _tree_sum(values[half:])
    return total


def _check(comms: list[allfold.Communicator]) -> None:
    inputs = _inputs(comms[0].nranks)
    expected = _tree_sum(inputs).astype(ml_dtypes.bfloat16)
    # Made before any rank waits: on a GPU, allocation can wait for a running kernel.
    buffers = {
        comm: [allfold.mem_alloc(expected.nbytes, comm.device).view(expected.dtype) for _ in "sr"]
        for comm in comms
    }
    for comm, (send, recv) in buffers.items():
        send.copy_from(inputs[comm.rank])
        recv.copy_from(np.zeros_like(expected))

    def all_reduce(comm: allfold.Communicator) -> None:
        send, recv = buffers[comm]
        comm.allreduce(send, recv, allfold.SUM)
        comm.synchronize()

    with ThreadPoolExecutor(len(comms)) as pool:
        list(pool.map(all_reduce, comms))
    for comm, (_, recv) in buffers.items():
        result = np.empty_like(expected)
        recv.copy_to(result)
        if wrong := np.count_nonzero(result.view(np.uint16) != expected.view(np.uint16)):
            raise ArithmeticError(f"rank {comm.rank} got {wrong} wrong sums by {comm.last_choice}")


def main(instruction_set: str, *devices: str) -> None:
    rank = int(os.environ["ALLFOLD_RANK"])
    threads = os.environ["ALLFOLD_SIZE"] == "1"
    ran = []
    for algorithm, protocol in _PATHS:
        if protocol == "direct" and not threads and devices[0] != "cpu":
            continue  # On GPUs, it is for the ranks of one process.
        options = Options(
            timeout=20, algorithm=algorithm, protocol=protocol, instruction_set=instruction_set
        )
        if threads:
            comms = allfold.Communicator.init_all(devices, **options)
        else:
            options["device"] = devices[rank]
            comms = [allfold.init(**options)]
        _check(comms)
        ran.append("/".join(comms[0].last_choice))
        for comm in comms:
            comm.destroy()
    if rank == 0:
        print(", ".join(dict.fromkeys(ran)))


if __name__ == "__main__":
    main(*sys.argv[1:])
