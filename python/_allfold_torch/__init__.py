"""Tells PyTorch the name of Allfold's back end.

Every `import torch` runs this. So it stands outside the `allfold` package, and loads nothing of
that until a process group is asked for.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import KeysView
from datetime import timedelta
from typing import Any

NAME = "allfold"
DEVICES = ("cpu", "cuda")


class _Plugins(dict[str, Any]):
    """PyTorch's table of outside back ends, which does not list ours.

    If that list has any entry, older releases give groups such as "cpu:gloo" no default back end.
    Installing Allfold must not change the programs that do not use it.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != NAME.upper()}.keys()


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    import torch

    from allfold.torch import _backend

    if torch.cuda.device_count() == 0:
        # A ShardedTensor gathers on the GPU if its back end claims one.
        torch.distributed.Backend.backend_capability[NAME] = ["cpu"]
    backend = _backend.create(store, rank, size, timeout, NAME)
    caller = sys._getframe(1).f_locals
    _backend.offer_allocator_to_ddp(caller, NAME)
    return _backend.in_named_group(backend, caller)


def register() -> None:
    from torch.distributed import Backend

    if os.environ.get("GLOO_DEVICE_TRANSPORT") == NAME:
        from _allfold_torch import gloo

        gloo.replace()
    if NAME.upper() in Backend._plugins:
        return
    if not Backend._plugins:
        Backend._plugins = _Plugins()
    Backend.register_backend(NAME, _create, devices=list(DEVICES))


def autoload() -> None:
    """An exception here would break `import torch`. `import allfold.torch` shows it instead."""
    with contextlib.suppress(Exception):
        register()
