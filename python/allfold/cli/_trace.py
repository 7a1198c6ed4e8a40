"""`allfold trace`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from allfold._trace import perfetto, reading
from allfold._trace.timeline import Timeline
from allfold.cli import _trace_summary
from allfold.cli._wording import counted, printable

_PICTURES = (".png", ".svg", ".pdf")


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "trace",
        help="merge the ranks' traces into one timeline",
        description="Merges what a job left in the folder that ALLFOLD_TRACE named into one file "
        "for https://ui.perfetto.dev, and prints a summary.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        default=[_default_folder()],
        metavar="PATH",
        help="folders or trace files (default: that of ALLFOLD_TRACE, or allfold-trace)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("allfold-trace.json"),
        metavar="FILE",
        help="the merged timeline (default: %(default)s)",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        type=Path,
        const=Path("allfold-trace.png"),
        metavar="FILE",
        help="also draw the lateness by rank and time (default: %(const)s)",
    )
    parser.add_argument(
        "--run",
        dest="nth_run",
        type=int,
        default=1,
        metavar="N",
        help="which run, from 1 for the latest",
    )
    parser.set_defaults(run=_run)


def _default_folder() -> Path:
    named = os.environ.get("ALLFOLD_TRACE", "").strip()
    return Path(named if os.path.isdir(named) else "allfold-trace")


def _run(arguments: argparse.Namespace) -> int:
    try:
        _check_outputs(arguments.output, arguments.plot)
        timeline = Timeline(_read_run(arguments.paths, arguments.nth_run))
    except reading.TraceError as error:
        print(f"allfold trace: {printable(str(error))}", file=sys.stderr)
        return 1
    print(*_trace_summary.lines(timeline), sep="\n")
    perfetto.write(timeline, arguments.output)
    print(f"\nOpen {arguments.output} at https://ui.perfetto.dev.")
    if arguments.plot:
        from allfold._trace import plot

        plot.draw(timeline, arguments.plot)
        print(f"The picture is in {arguments.plot}.")
    return 0


def _check_outputs(output: Path, picture: Path | None) -> None:
    if output.suffix == reading.SUFFIX:
        raise reading.TraceError(f"--output: {output} is named like a rank's own trace")
    if picture and picture.suffix.lower() not in _PICTURES:
        raise reading.TraceError(f"--plot: {picture} does not end in .png, .svg or .pdf")
    if picture and importlib.util.find_spec("matplotlib") is None:
        raise reading.TraceError("--plot needs matplotlib: pip install matplotlib")


def _read_run(paths: list[Path], number: int) -> list[reading.Process]:
    processes, problems = [], []
    for path in reading.find_files(paths):
        try:
            processes.append(reading.read_process(path))
        except (reading.TraceError, OSError) as error:
            problems.append(str(error))
    if not processes:
        raise reading.TraceError(problems[0])
    for problem in problems:
        print(f"allfold trace: {printable(problem)}, so it is left out", file=sys.stderr)
    runs = reading.split_into_runs(processes)
    if not runs:
        raise reading.TraceError("the traces hold no call")
    if not 1 <= number <= len(runs):
        raise reading.TraceError(
            f"--run is {number}, but the traces hold {counted(len(runs), 'run')}"
        )
    if len(runs) > 1:
        print(f"This is run {number} of {len(runs)}, counted from the latest; see --run.")
    return runs[number - 1]
