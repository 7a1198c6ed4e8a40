"""Tells the back end that the program is ending, so that it neither waits nor touches Python."""

import atexit
import sys
import threading
from collections.abc import Callable
from types import ModuleType


def install(module: ModuleType) -> None:
    module.set_ending_check(_is_ending)
    atexit.register(_AfterExitHandlers.arm, _AfterExitHandlers(module.prepare_for_exit))


def _is_ending() -> bool:
    """Whether this thread is handling an exception, or running the exit handlers."""
    main = threading.main_thread()
    in_exit_handler = threading.current_thread() is main and not main.is_alive()
    return in_exit_handler or sys.exc_info()[1] is not None


class _AfterExitHandlers:
    """Python drops its exit handlers' arguments once all have run. Until then, groups work."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._is_armed = False

    def arm(self) -> None:
        self._is_armed = True

    def __del__(self) -> None:
        if self._is_armed:
            self._action()
