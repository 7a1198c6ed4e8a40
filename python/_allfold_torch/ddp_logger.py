"""Keeps DDP's logger from taking Allfold for the real Gloo.

If a group is called "gloo", the logger casts its back end to PyTorch's C++ class, unchecked, to
read the number of threads, and the process crashes. So the group goes by another name meanwhile.
"""

import os
from typing import Any

from torch._C import _distributed_c10d as c10d

# The default of Gloo's option, which Allfold carries and does not use.
THREADS = 2


class Reducer(c10d.Reducer):  # type: ignore[misc]
    """Remembers its group for the logger."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        values = (*arguments, *keywords.values())
        self.group = next(value for value in values if isinstance(value, c10d.ProcessGroup))


class Logger(c10d.Logger):  # type: ignore[misc]
    def __init__(self, reducer: Reducer) -> None:
        super().__init__(reducer)
        self._gloo_group = reducer.group if reducer.group.name() == "gloo" else None

    def set_construction_data_and_log(self, *arguments: Any, **keywords: Any) -> None:
        group = self._gloo_group
        if group is not None:
            group._set_default_backend(c10d.ProcessGroup.BackendType.CUSTOM)
        try:
            super().set_construction_data_and_log(*arguments, **keywords)
        finally:
            if group is not None:
                group._set_default_backend(c10d.ProcessGroup.BackendType.GLOO)

    def _get_ddp_logging_data(self) -> Any:
        data = super()._get_ddp_logging_data()
        if self._gloo_group is not None:
            data.strs_map |= {
                "backend_name": "gloo",
                "gloo_socket_ifname": os.environ.get("GLOO_SOCKET_IFNAME", "N/A"),
                "gloo_device_transport": os.environ.get("GLOO_DEVICE_TRANSPORT", "N/A"),
            }
            data.ints_map |= {"gloo_num_threads": THREADS}
        return data
