"""The `allfold` command. docs/cli.md is its manual."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

import allfold
from allfold import bench
from allfold.cli import _doctor, _nccl, _plan, _run, _status, _trace


def _open_closed_streams() -> None:
    """Otherwise a pipe to a rank would take the number of one, and messages would go into it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns its exit status."""
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="allfold", description="Exact, fast collective communication on CPUs and GPUs."
    )
    parser.add_argument("--version", action="version", version=f"allfold {allfold.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (_run, bench, _plan, _status, _trace, _doctor, _nccl):
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except allfold.Error as error:
        print(f"allfold: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except MemoryError:
        print("allfold: out of memory; see `ulimit -v`", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Or Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"allfold: {error}", file=sys.stderr)
        return 1
    return status
