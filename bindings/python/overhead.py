"""Times whole calls from Python on a communicator of one rank.

The library's own work is included, so each figure is an upper bound on what Python adds.
"""

import importlib.util
import statistics
import timeit
from typing import Any

import ml_dtypes
import numpy as np

import allfold

CALLS = (
    "comm.allreduce(send, recv, SUM)",
    "comm.reduce(send, recv, SUM)",
    "comm.broadcast(send, recv, root=0)",
    "comm.allgather(send, recv)",
    "comm.alltoall(send, recv)",
)
ROUNDS, CALLS_IN_A_ROUND = 51, 2000


def buffers() -> dict[str, list[Any]]:
    kinds: dict[str, list[Any]] = {
        "NumPy float32": [np.ones(2, np.float32) for _ in range(2)],
        "NumPy bfloat16": [np.ones(2, ml_dtypes.bfloat16) for _ in range(2)],
    }
    if importlib.util.find_spec("torch"):
        import torch

        kinds["torch bfloat16"] = [torch.ones(2, dtype=torch.bfloat16) for _ in range(2)]
    return kinds


def main() -> None:
    (comm,) = allfold.Communicator.init_all(1, device="cpu")
    kinds = buffers()
    print(f"{'median µs a call':36}", *(f"{kind:>16}" for kind in kinds))
    for call in CALLS:
        times = []
        for send, recv in kinds.values():
            names = {"comm": comm, "send": send, "recv": recv, "SUM": allfold.SUM}
            rounds = timeit.repeat(call, globals=names, repeat=ROUNDS, number=CALLS_IN_A_ROUND)
            times.append(statistics.median(rounds) / CALLS_IN_A_ROUND * 1e6)
        print(f"{call:36}", *(f"{time:16.2f}" for time in times))


if __name__ == "__main__":
    main()
