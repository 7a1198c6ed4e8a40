"""Loads the compiled back end, and makes its process groups."""

import functools
import importlib.util
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch.distributed import DebugLevel, DistBackendError, ProcessGroup, get_debug_level

from allfold.torch import _batches, _build, _callbacks, _exit, _flight_recorder, _gpu_pool


@functools.cache
def load() -> ModuleType:
    try:
        path = _build.build()
    except _build.BuildError as error:
        raise DistBackendError(str(error)) from None
    specification = importlib.util.spec_from_file_location(_build.MODULE, path)
    assert specification is not None and specification.loader is not None
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    _batches.install()
    _callbacks.install(module)
    _exit.install(module)
    _flight_recorder.start(module)
    _gpu_pool.install(module)
    return module


def in_named_group(backend: Any, caller: Mapping[str, Any]) -> Any:
    """A group to replace the one that PyTorch is filling, if `backend` would be all that it holds.

    Only the variables of PyTorch's calling function tell that. Where they do not, or PyTorch is
    about to wrap it for debugging, `backend` itself serves as well in all but the group's name.
    """
    plain: Any = caller.get("pg")
    alone = caller.get("backend") == "allfold" and isinstance(plain, ProcessGroup)
    if not alone or get_debug_level() == DebugLevel.DETAIL:
        return backend
    group = load().named_group(plain.get_group_store(), backend.rank(), backend.size())
    group.bound_device_id = plain.bound_device_id
    group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), ProcessGroup.BackendType.CUSTOM, backend)
    return group
