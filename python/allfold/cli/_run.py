"""`allfold run`.

The launcher is two processes, so that whichever is killed, the other ends the ranks. This one stays
with the terminal and passes signals down a pipe. Its child, in a session of its own, supervises.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import sys
import traceback
from typing import NoReturn

from allfold._limits import MOST_RANKS
from allfold.cli import _gloo, _nccl, _processes
from allfold.cli._job import Job
from allfold.cli._supervisor import ENDING_SIGNALS, Supervisor

_LONGEST_GRACE = 10**9
_FORWARDED = (
    *ENDING_SIGNALS,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGTSTP,
    signal.SIGCONT,
    signal.SIGWINCH,
)


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="start the ranks of a job on this host",
        description="Starts N copies of a program, which join each other with allfold.init().",
        usage="%(prog)s -n N [options] PROGRAM [ARGUMENT ...]\n"
        "       %(prog)s [--nccl] [--gloo] PROGRAM [ARGUMENT ...]",
    )
    parser.add_argument("-n", "--ranks", type=_rank_count, metavar="N", help="how many ranks")
    parser.add_argument(
        "--nccl",
        action="store_true",
        help="use Allfold in place of NCCL; without -n, run one program that starts its own ranks",
    )
    parser.add_argument(
        "--gloo",
        action="store_true",
        help="use Allfold in place of PyTorch's Gloo; without -n, as for --nccl",
    )
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="when a rank fails, let the others carry on, so that they can shrink",
    )
    parser.add_argument(
        "--replace",
        type=_replacement_count,
        default=0,
        metavar="COUNT",
        help="keep going, and replace up to COUNT failed ranks, for allfold.torch.ElasticTrainer",
    )
    parser.add_argument(
        "--no-labels", action="store_true", help="let the ranks write straight to the output"
    )
    parser.add_argument(
        "--grace",
        type=_seconds,
        default=5.0,
        metavar="SECONDS",
        help="how long ranks that were told to end have before SIGKILL (default: 5)",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM",
        help="the program and its arguments; a .py file runs under this Python",
    )
    parser.set_defaults(run=lambda arguments: _start(parser, arguments))


def _rank_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= float(text) <= MOST_RANKS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of ranks from 1 to {MOST_RANKS}"
        )
    return int(text)


def _replacement_count(text: str) -> int:
    if not text.isdecimal() or len(text) > 9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of replacements")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _LONGEST_GRACE:
            return float(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds from 0 to {_LONGEST_GRACE}"
    )


def _start(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.ranks is None and not arguments.nccl and not arguments.gloo:
        parser.error("say how many ranks with -n")
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("name the PROGRAM to run")
    if command[0].endswith(".py") and (os.path.exists(command[0]) or not shutil.which(command[0])):
        command = [sys.executable, *command]
    variables = _nccl.preloading() if arguments.nccl else {}
    if arguments.gloo:
        variables |= _gloo.replacing()
    if arguments.ranks is None:
        if arguments.keep_going:
            parser.error("--keep-going needs -n")
        if arguments.replace:
            parser.error("--replace needs -n")
        return _become(command, variables)
    if arguments.gloo:
        variables |= _gloo.rendezvous(arguments.ranks)
    job = Job(
        command=command,
        size=arguments.ranks,
        keep_going=arguments.keep_going or arguments.replace > 0,
        replacements=arguments.replace,
        labels=not arguments.no_labels,
        grace=arguments.grace,
        variables=variables,
        rank_variables=_gloo.RANK_VARIABLES if arguments.gloo else (),
    )
    return launch(job)


def _become(command: list[str], variables: dict[str, str]) -> int:
    """Replaces this process with `command`, or returns the shell's status for why it could not."""
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        print(f"allfold run: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def launch(job: Job) -> int:
    """Runs `job` to its end, and returns the exit status."""
    # A parent that ignores SIGCHLD passes that on, and the statuses would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _processes.adopt_orphans()
    strangers = _processes.children()
    from_launcher, to_supervisor = os.pipe()
    _forward_signals(to_supervisor)
    supervisor = os.fork()
    if supervisor == 0:
        os.close(to_supervisor)
        _supervise(job, from_launcher)
    os.close(from_launcher)

    code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    _processes.kill_descendants(spare=strangers)
    if code < 0:
        print(f"allfold run: the supervisor {_processes.describe_exit(code)}", file=sys.stderr)
    return _processes.shell_status(code)


def _forward_signals(pipe: int) -> None:
    launcher = os.getpid()

    def forward(number: int, _frame: object) -> None:
        # The supervisor inherits this handler, and must not pass a signal on a second time.
        if os.getpid() != launcher:
            return
        with contextlib.suppress(BrokenPipeError):
            os.write(pipe, bytes([number]))
        if number == signal.SIGTSTP:
            os.kill(launcher, signal.SIGSTOP)

    for number in _FORWARDED:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, forward)


def _supervise(job: Job, from_launcher: int) -> NoReturn:
    status = 1
    try:
        # Without a controlling terminal, the ranks get each Ctrl-C once, and may still read it.
        os.setsid()
        _processes.adopt_orphans()
        status = Supervisor(job, from_launcher).run()
    except BaseException:
        traceback.print_exc()
    finally:
        _processes.kill_descendants()
        os._exit(status)
