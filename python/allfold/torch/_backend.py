"""Loads the compiled back end, and makes its process groups."""

import copyreg
import functools
import importlib.util
import os
import threading
from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
from torch.distributed import DebugLevel, DistBackendError, ProcessGroup, Store, get_debug_level
from torch.distributed.constants import default_pg_timeout

from _allfold_torch import DEVICES, NAME
from allfold.torch import (
    _batches,
    _build,
    _callbacks,
    _error_log,
    _exit,
    _failure_dump,
    _flight_recorder,
    _gpu_pool,
    _group_identity,
    _log,
    _operators,
)

_loading = threading.Lock()


def load() -> ModuleType:
    with _loading:
        return _load()


@functools.cache
def _load() -> ModuleType:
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
    _flight_recorder.install(module)
    _gpu_pool.install(module)
    _group_identity.install(module)
    _operators.install(module)
    # `split_group` deep-copies the parent's options, which PyTorch's base class cannot do.
    copyreg.pickle(module.Backend.Options, _rebuild_options)
    return module


def create(store: Store, rank: int, size: int, timeout: timedelta | float, name: str) -> Any:
    """A back end that answers to `name`. It waits for the other ranks."""
    backend = load().create(store, rank, size, timeout, name)
    _log.info(f'serving a PyTorch group as "{name}": rank {rank} of {size}')
    return backend


def process_group(
    store: Store, rank: int, size: int, timeout: timedelta = default_pg_timeout
) -> ProcessGroup:
    """A process group of the `size` callers that share `store`, for CPU and CUDA tensors.

    It waits for all of them, and needs no `init_process_group`. `shutdown()` or `abort()` ends it.
    """
    if not 0 <= rank < size:
        raise ValueError(f"allfold: a group of {size} has no rank {rank}")
    _error_log.install()
    group = _named_group(store, create(store, rank, size, timeout, NAME), DEVICES)
    _operators.name_standalone(group)
    _failure_dump.watch(
        load(), torch.distributed.get_rank() if torch.distributed.is_initialized() else rank
    )
    return group


def offer_allocator_to_ddp(caller: Mapping[str, Any], name: str) -> None:
    """DDP takes its buckets from a back end only if a variable, one for all of them, says so.

    So this sets it where PyTorch's calling function makes a default group that `name` serves alone.
    """
    if set(_back_ends(caller).values()) == {name} and not torch.distributed.is_initialized():
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")


def _back_ends(caller: Mapping[str, Any]) -> Mapping[str, str]:
    return getattr(caller.get("backend_config"), "device_backend_map", {})


def in_named_group(backend: Any, caller: Mapping[str, Any]) -> Any:
    """A group to replace the one that PyTorch is filling, if `backend` would be all that it holds.

    Only the variables of PyTorch's calling function tell that. Where they do not, or PyTorch is
    about to wrap it for debugging, `backend` itself serves as well in all but the group's name
    and sequence numbers.
    """
    plain: Any = caller.get("pg")
    names = _back_ends(caller)
    alone = set(names.values()) == {NAME} and isinstance(plain, ProcessGroup)
    if not alone or get_debug_level() == DebugLevel.DETAIL:
        return backend
    return _named_group(plain.get_group_store(), backend, names, plain.bound_device_id)


def _named_group(
    store: Store, backend: Any, devices: Iterable[str], bound: torch.device | None = None
) -> ProcessGroup:
    group = load().named_group(store, backend.rank(), backend.size())
    group.bound_device_id = bound
    group._set_default_backend(ProcessGroup.BackendType.CUSTOM)
    for device in devices:
        group._register_backend(torch.device(device), ProcessGroup.BackendType.CUSTOM, backend)
    return group


def _rebuild_options(options: Any) -> tuple[Any, ...]:
    return type(options), (options.backend, options._timeout)
