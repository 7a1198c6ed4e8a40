"""Puts Allfold behind the name "gloo". docs/gloo.md is the manual.

Every Gloo group starts as a call of ProcessGroupGloo, whether PyTorch or a library makes it, so
replacing that class covers them all. Nothing is compiled or loaded before the first call.
"""

from __future__ import annotations

import dataclasses
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.distributed.constants import default_pg_timeout

NAME = "gloo"
# PyTorch's class. Without this reference, Python would free it.
REAL = getattr(c10d, "ProcessGroupGloo", None)


class _StandIn(type(c10d.Backend)):  # type: ignore[misc]
    """Makes a class answer for Allfold's back ends that bear Gloo's name."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if cls is not ProcessGroupGloo:
            raise dist.DistBackendError(
                f"allfold: cannot serve {cls.__name__}, a subclass of ProcessGroupGloo"
            )
        from allfold.torch import _backend

        caller = sys._getframe(1)
        # The newer releases make Gloo through a function of its own.
        if caller.f_code.co_name == "_create_gloo_process_group":
            caller = sys._getframe(2)
        _backend.offer_allocator_to_ddp(caller.f_locals, NAME)
        return _create(*arguments, **keywords)

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls) and instance.name() == NAME

    def __subclasscheck__(cls, other: type) -> bool:
        is_ours = (other.__module__, other.__name__) == ("_allfold_backend", "Backend")
        return (is_ours and cls is ProcessGroupGloo) or cls in other.__mro__


class ProcessGroupGloo(c10d.Backend, metaclass=_StandIn):  # type: ignore[misc]
    """Has the interface of PyTorch's class, and makes back ends of Allfold."""

    @dataclasses.dataclass(frozen=True)
    class Device:
        """Only carried in options: Allfold chooses its own way to each peer."""

        hostname: str = ""
        interface: str = ""

    class _Options(c10d.Backend.Options):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(NAME, default_pg_timeout)
            self._devices: list[ProcessGroupGloo.Device] = []
            self._threads = 2

    @staticmethod
    def create_device(
        hostname: str = "", interface: str = "", lazy_init: bool | None = None
    ) -> Device:
        if not hostname and not interface:
            raise ValueError("Specify either `hostname` or `interface` argument.")
        return ProcessGroupGloo.Device(hostname, interface)

    @staticmethod
    def create_default_device(lazy_init: bool | None = None) -> Device:
        return ProcessGroupGloo.Device()


def _create(
    store: Any,
    rank: int,
    size: int,
    timeout: timedelta | float | ProcessGroupGloo._Options = default_pg_timeout,
    enable_reconfigure: bool = False,
    *,
    options: ProcessGroupGloo._Options | None = None,
) -> Any:
    from allfold.torch import _backend

    if isinstance(timeout, ProcessGroupGloo._Options):
        options = timeout
    if enable_reconfigure or getattr(options, "enable_reconfigure", False):
        raise dist.DistBackendError(
            "allfold: enable_reconfigure is not supported; make a new group from a store instead"
        )
    if os.environ.get("GLOO_DEVICE_TRANSPORT") == "TCP_TLS":
        raise dist.DistBackendError(
            "allfold: GLOO_DEVICE_TRANSPORT asks for TLS, but Allfold does not encrypt its traffic"
        )
    return _backend.create(store, rank, size, options._timeout if options else timeout, NAME)


def _without_gloo(new_comm: Any) -> Any:
    """torchcomms has a Gloo of its own, which some releases of PyTorch can be told to use."""

    def checked(backend: str, *arguments: Any, **keywords: Any) -> Any:
        if backend == NAME:
            raise dist.DistBackendError(
                "allfold: cannot replace the Gloo of torchcomms;"
                " unset TORCH_DISTRIBUTED_USE_TORCHCOMMS"
            )
        return new_comm(backend, *arguments, **keywords)

    return checked


def replace() -> None:
    if REAL is None or c10d.ProcessGroupGloo is ProcessGroupGloo:
        return
    for module in (c10d, distributed_c10d, dist):
        module.ProcessGroupGloo = ProcessGroupGloo
    if hasattr(distributed_c10d, "new_comm"):
        distributed_c10d.new_comm = _without_gloo(distributed_c10d.new_comm)
