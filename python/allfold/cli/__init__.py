"""The `allfold` command. docs/cli.md is its manual."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import allfold
from allfold import bench
from allfold.cli import _doctor, _nccl, _plan, _run, _status


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="allfold", description="Exact, fast collective communication on CPUs and GPUs."
    )
    parser.add_argument("--version", action="version", version=f"allfold {allfold.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (_run, bench, _plan, _status, _doctor, _nccl):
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
