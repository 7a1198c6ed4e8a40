"""Python runs this as it starts, since `allfold run --gloo` puts its folder on PYTHONPATH.

It replaces Gloo as soon as torch.distributed is imported, even if PyTorch loads no plug-ins. Any
Python 3 may run it, with or without Allfold.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


def _replace_gloo(distributed: ModuleType) -> None:
    if not hasattr(distributed, "ProcessGroupGloo"):
        return
    try:
        from _allfold_torch import gloo
    except ImportError:
        distributed.ProcessGroupGloo.__init__ = _refuse
    else:
        gloo.replace()


def _refuse(*_arguments: object, **_keywords: object) -> None:
    raise RuntimeError(
        f"allfold: this job runs under `allfold run --gloo`, but {sys.executable} has no Allfold"
        " that can replace Gloo; install Allfold for that Python"
    )


class _Watcher:
    """An import hook that leaves once it has seen torch.distributed."""

    def find_spec(self, name: str, *_details: object) -> "ModuleSpec | None":
        if name != "torch.distributed":
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)
        spec = find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_replace(module: ModuleType) -> None:
                execute(module)
                _replace_gloo(module)

            spec.loader.exec_module = execute_and_replace  # type: ignore[method-assign]
        return spec


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the user may have one too."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        __import__("sitecustomize")


# Some launchers pass only PYTHONPATH on to other hosts.
os.environ.setdefault("GLOO_DEVICE_TRANSPORT", "allfold")
sys.meta_path.insert(0, _Watcher())
_run_hidden_sitecustomize()
