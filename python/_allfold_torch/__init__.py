"""Tells PyTorch the name of Allfold's back end.

Every `import torch` runs this. So it stands outside the `allfold` package, and loads nothing of
that until a process group is asked for.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import KeysView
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


def _create(group: Any, _options: object) -> Any:
    from allfold.torch import _backend

    backend = _backend.create(group.store, group.group_rank, group.group_size, group.timeout, NAME)
    backend.options.group_name = group.group_id
    backend.options.global_ranks_in_group = group.global_ranks_in_group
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
    Backend.register_backend(NAME, _create, extended_api=True, devices=list(DEVICES))


def autoload() -> None:
    """An exception here would break `import torch`. `import allfold.torch` shows it instead."""
    with contextlib.suppress(Exception):
        register()
