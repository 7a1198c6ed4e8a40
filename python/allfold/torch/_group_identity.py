"""Tells each back end its group's name and global ranks, for the profiler and the flight recorder.

PyTorch passes no ranks to an outside back end. But it enters every group that it creates, splits or
shrinks in one table, before the group's first call.
"""

from types import ModuleType
from typing import Any

from torch.distributed import ProcessGroup, distributed_c10d

from allfold.torch import _failure_dump


class _GroupRanks(dict[Any, dict[int, int]]):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(distributed_c10d._pg_group_ranks)
        self._module = module

    def __setitem__(self, group: Any, members: dict[int, int]) -> None:
        super().__setitem__(group, members)
        if not isinstance(group, ProcessGroup):
            return
        served = (group._get_backend(device) for device in group._device_types)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps a back end.
        backends = {getattr(backend, "wrapped_pg", backend) for backend in served}
        for backend in backends:
            if isinstance(backend, self._module.Backend):
                ranks = sorted(members, key=members.__getitem__)
                is_shared = len(backends) > 1
                self._module.identify(backend, group.group_name, group.group_desc, ranks, is_shared)
                _failure_dump.watch(self._module, ranks[backend.rank()])


def install(module: ModuleType) -> None:
    distributed_c10d._pg_group_ranks = _GroupRanks(module)
