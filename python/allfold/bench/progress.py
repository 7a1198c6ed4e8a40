"""A progress bar, on a terminal only."""

import shutil
import sys

_CELLS = 24


class Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0

    def advance(self, label: str) -> None:
        self._done += 1
        cells = "#" * (_CELLS * self._done // self._total)
        self._show(f"[{cells:.<{_CELLS}}] {self._done}/{self._total} {label}")

    def close(self) -> None:
        self._show("")

    @staticmethod
    def _show(line: str) -> None:
        """Leaves the cursor at the start of the line, so that a message overwrites the bar."""
        if sys.stderr.isatty():
            sys.stderr.write(f"\x1b[K{line[: shutil.get_terminal_size().columns - 1]}\r")
            sys.stderr.flush()
