"""Gives each thread its own open batches.

PyTorch notes them in one table for the process, so two threads that are in `batch_isend_irecv` on
one group would end each other's, and a third thread's collective would join them.
"""

import threading
from typing import Any

from torch.distributed import distributed_c10d


class _OpenBatches(threading.local):
    def __init__(self) -> None:
        self.by_group: dict[Any, Any] = {}


def install() -> None:
    batches = _OpenBatches()
    batches.by_group = distributed_c10d._world.pg_coalesce_state
    distributed_c10d._World.pg_coalesce_state = property(lambda _: batches.by_group)
