"""Watches the ranks of `allfold run`, and when one fails, replaces it or ends the others."""

import contextlib
import dataclasses
import errno
import os
import resource
import select
import signal
import subprocess
import time

from allfold.cli._job import Job
from allfold.cli._output import Relay, Source, Target
from allfold.cli._processes import describe_exit, kill_descendants, shell_status

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

# Survivors learn of a failure within a second. This lets them report it and exit by themselves.
_TIME_TO_REPORT = 2.0
_QUICK_STARTS = 256
_LABEL = "allfold run: "


@dataclasses.dataclass
class _RankProcess:
    index: int
    process: subprocess.Popen[bytes]
    is_replacement: bool
    errors: Source | None = None
    code: int = 0

    def fell_with_a_peer(self) -> bool:
        """A rank leaves before its process ends, so the peers that it fails can end sooner."""
        tail = self.errors.tail if self.errors else b""
        return b"allfold.PeerLostError" in tail or b"allfold.AbortedError" in tail

    def may_have_found_no_job(self) -> bool:
        return self.is_replacement and (self.errors is None or self.fell_with_a_peer())

    def __str__(self) -> str:
        return f"rank {self.index} (process {self.process.pid}) {describe_exit(self.code)}"


class Supervisor:
    def __init__(self, job: Job, from_launcher: int) -> None:
        """`from_launcher` carries a byte for each signal to forward, and ends if that dies."""
        self._job = job
        self._environment = job.environment()
        self._replacements_left = job.replacements
        self._from_launcher = from_launcher
        self._running: dict[int, _RankProcess] = {}
        #: In order, but without those that ended after we told them to.
        self._failed: list[_RankProcess] = []
        self._succeeded = False
        self._interrupted = False
        self._terminating = False
        self._deadline: float | None = None
        self._stdout = Target(1)
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else Target(2)
        # Notices go through the relay too, so that they split no line and never block.
        notices, self._notices = os.pipe()
        self._own_source = Source(os.fdopen(notices, "rb"), _LABEL, self._stderr)
        self._relay = Relay([self._own_source])

    def run(self) -> int:
        child_ended = _pipe_for_sigchld()
        try:
            self._start_ranks()
        except OSError as error:
            self._say(f"cannot start {self._job.command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        try:
            self._relay.start()
        except RuntimeError as error:
            self._say(f"{error}; see `ulimit -u` and `ulimit -v`")
            return 126
        while self._running:
            if not self._handle_next_event(child_ended):
                return 1
        kill_descendants()
        os.close(self._notices)
        while self._relay.is_alive():
            self._relay.join(0.1)
            if self._relay.is_alive() and self._told_to_end():
                return 1
        return self._conclude()

    def _start_ranks(self) -> None:
        # Labelled output takes two pipes for each rank.
        most = self._job.descriptor_limits[1]
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        for index in range(self._job.size):
            self._start_rank(index, is_replacement=False)
            # Starting thousands takes minutes, and whoever asked for too many must be able to stop.
            if index >= _QUICK_STARTS and self._told_to_end():
                raise InterruptedError(errno.EINTR, f"interrupted after {index + 1} ranks")

    def _start_rank(self, index: int, is_replacement: bool) -> None:
        joining = {"ALLFOLD_JOIN": "localhost"} if is_replacement else {}
        process = self._job.start(index, self._environment | joining)
        rank = self._running[process.pid] = _RankProcess(index, process, is_replacement)
        if process.stdout and process.stderr:
            rank.errors = Source(process.stderr, f"[{index}] ", self._stderr)
            self._relay.add([Source(process.stdout, f"[{index}] ", self._stdout), rank.errors])

    def _replace(self, index: int) -> str:
        """Returns what to add to the notice of the rank's failure."""
        if not self._replacements_left or not self._running or self._succeeded:
            return ""
        self._replacements_left -= 1
        try:
            self._start_rank(index, is_replacement=True)
        except OSError as error:
            return f"; cannot start a replacement: {error.strerror}"
        return "; starting a replacement"

    def _handle_next_event(self, child_ended: int) -> bool:
        """False if the launcher has died."""
        wait = None if self._deadline is None else max(0.0, self._deadline - time.monotonic())
        ready = select.select([self._from_launcher, child_ended], [], [], wait)[0]
        if self._from_launcher in ready:
            number = os.read(self._from_launcher, 1)
            if not number:
                return False
            self._forward(number[0])
        if child_ended in ready:
            os.read(child_ended, 4096)
            self._reap()
        if self._deadline is not None and time.monotonic() >= self._deadline:
            self._escalate()
        return True

    def _told_to_end(self) -> bool:
        if not select.select([self._from_launcher], [], [], 0)[0]:
            return False
        number = os.read(self._from_launcher, 1)
        return not number or number[0] in ENDING_SIGNALS

    def _forward(self, number: int) -> None:
        # The kernel drops SIGTSTP for groups that no shell could resume.
        self._signal_all(signal.SIGSTOP if number == signal.SIGTSTP else number)
        if number in ENDING_SIGNALS and not self._interrupted:
            self._interrupted = True
            self._deadline = time.monotonic() + self._job.grace

    def _escalate(self) -> None:
        if self._interrupted or self._terminating:
            self._signal_all(signal.SIGKILL)
            self._deadline = None
        else:
            self._terminating = True
            self._signal_all(signal.SIGTERM)
            self._deadline = time.monotonic() + self._job.grace

    def _signal_all(self, number: int) -> None:
        for pid in self._running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)
                if number in ENDING_SIGNALS:
                    os.killpg(pid, signal.SIGCONT)

    def _reap(self) -> None:
        while self._running:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if rank := self._running.pop(pid, None):
                rank.code = rank.process.returncode = os.waitstatus_to_exitcode(status)
                self._on_exit(rank)

    def _on_exit(self, rank: _RankProcess) -> None:
        self._succeeded |= rank.code == 0
        if rank.code == 0 or self._terminating:
            return
        if not (self._succeeded and rank.may_have_found_no_job()):
            self._failed.append(rank)
        if self._interrupted:
            return
        if self._job.keep_going:
            notice = f"{rank}; {len(self._running)} still running"
            os.write(self._notices, f"{notice}{self._replace(rank.index)}\n".encode())
        elif self._deadline is None:
            self._deadline = time.monotonic() + _TIME_TO_REPORT

    def _conclude(self) -> int:
        carried_on = self._job.keep_going and self._succeeded and not self._interrupted
        if not self._failed or (carried_on and all(rank.code < 0 for rank in self._failed)):
            return 0
        first = min(self._failed, key=_RankProcess.fell_with_a_peer)
        self._say(f"the first to fail: {first}")
        return shell_status(first.code)

    def _say(self, line: str) -> None:
        """For when the relay is not running."""
        with contextlib.suppress(OSError):
            self._stderr.write(_LABEL.encode(), os.fsencode(line + "\n"))


def _pipe_for_sigchld() -> int:
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return readable
