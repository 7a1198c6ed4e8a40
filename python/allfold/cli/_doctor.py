"""`allfold doctor`."""

from __future__ import annotations

import argparse
import itertools
import textwrap

from allfold.cli._checks import describe_machine
from allfold.cli._self_test import run_self_tests


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check this machine and say what to do about anything wrong",
        description="Reports what Allfold finds here, and runs an exact self-test on each path.",
    )
    parser.set_defaults(run=_run)


def _run(_arguments: argparse.Namespace) -> int:
    problems = 0
    for finding in itertools.chain(describe_machine(), run_self_tests()):
        print(f"{finding.level:<8} {finding.topic:<16} {finding.text}", flush=True)
        if finding.advice:
            # Paths and the names of packages stay whole.
            lines = textwrap.fill(
                finding.advice, 74, break_long_words=False, break_on_hyphens=False
            )
            print(textwrap.indent(lines, " " * 26), flush=True)
        problems += finding.level == "PROBLEM"
    print(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found.")
    return 1 if problems else 0
