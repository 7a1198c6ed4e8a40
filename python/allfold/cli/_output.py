"""Copies the ranks' output to ours, a whole line at a time, with the rank in front."""

import contextlib
import os
import queue
import select
import selectors
import threading
import time
from typing import IO

_CHUNK = 1 << 16
_LONGEST_LINE = 1 << 20
# An unfinished line that waits this long is a prompt, or a progress report, and is shown.
_LONGEST_WAIT = 0.5


class Target:
    """One of our own outputs, which remembers whose line is unfinished."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unfinished: bytes | None = None

    def write(self, label: bytes, text: bytes) -> None:
        first, *rest = text.splitlines(keepends=True)
        if self._unfinished != label:
            first = (b"" if self._unfinished is None else b"\n") + label + first
        self._unfinished = None if text.endswith((b"\n", b"\r")) else label
        self._write_all(label.join([first, *rest]))

    def finish_line(self, label: bytes) -> None:
        if self._unfinished == label:
            self.write(label, b"\n")

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


class Source:
    """One output of one rank."""

    def __init__(self, pipe: IO[bytes], label: str, target: Target) -> None:
        self.pipe = pipe
        #: The last of what came, for telling why the rank failed.
        self.tail = b""
        self._label = label.encode()
        self._target = target
        self._waiting = b""
        self._waiting_since = 0.0

    def pump(self) -> bool:
        """Passes on the lines that have come. False at the end."""
        data = os.read(self.pipe.fileno(), _CHUNK)
        if not data:
            self._flush(len(self._waiting))
            self._target.finish_line(self._label)
            return False
        self.tail = (self.tail + data)[-_CHUNK:]
        if not self._waiting:
            self._waiting_since = time.monotonic()
        self._waiting += data
        whole = max(self._waiting.rfind(b"\n"), self._waiting.rfind(b"\r")) + 1
        self._flush(whole if len(self._waiting) - whole < _LONGEST_LINE else len(self._waiting))
        return True

    def flush_if_stale(self) -> None:
        if self._waiting and time.monotonic() - self._waiting_since > _LONGEST_WAIT:
            self._flush(len(self._waiting))

    def _flush(self, length: int) -> None:
        if length:
            text, self._waiting = self._waiting[:length], self._waiting[length:]
            self._target.write(self._label, text)
            self._waiting_since = time.monotonic()


class Relay(threading.Thread):
    """Runs until every source has ended. A slow reader holds up this thread alone."""

    def __init__(self, sources: list[Source]) -> None:
        super().__init__(daemon=True)
        self._selector = selectors.DefaultSelector()
        self._added: queue.SimpleQueue[Source] = queue.SimpleQueue()
        self.add(sources)

    def add(self, sources: list[Source]) -> None:
        """From any thread, while some source is still open."""
        for source in sources:
            self._added.put(source)

    def run(self) -> None:
        while self._selector.get_map() or not self._added.empty():
            while not self._added.empty():
                source = self._added.get()
                self._selector.register(source.pipe, selectors.EVENT_READ, source)
            ready = {key.data for key, _ in self._selector.select(_LONGEST_WAIT)}
            for key in list(self._selector.get_map().values()):
                if not self._serve(key.data, key.data in ready):
                    self._selector.unregister(key.fileobj)
                    key.data.pipe.close()

    @staticmethod
    def _serve(source: Source, ready: bool) -> bool:
        # When our reader has gone, closing the pipe tells the rank, as in a shell's pipeline.
        with contextlib.suppress(OSError):
            if ready:
                return source.pump()
            source.flush_if_stale()
            return True
        return False
