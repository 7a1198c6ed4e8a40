"""`allfold bench` from start to end."""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from allfold.bench import export, mps, tables, worker
from allfold.bench.errors import BenchError, RefusedError
from allfold.bench.jobs import BenchJob, plan_jobs
from allfold.bench.progress import Progress
from allfold.bench.report import Report
from allfold.bench.settings import resolve
from allfold.bench.sizes import format_size


def check_writable(option: str, path: str | None) -> None:
    """Before the run, so that a slip does not waste it."""
    if path is None or path == "-":
        return
    file = Path(path)
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise RefusedError(f"{option}: cannot write {path!r}")


def _check_outputs(given: argparse.Namespace) -> None:
    if given.json == given.csv == "-":
        raise RefusedError("--json and --csv cannot both be printed: give one a file")
    for option, path in (("--json", given.json), ("--csv", given.csv), ("--plot", given.plot)):
        check_writable(option, path)
    if given.plot:
        if importlib.util.find_spec("matplotlib") is None:
            raise RefusedError("--plot needs matplotlib: pip install matplotlib")
        from allfold.bench import plot

        plot.check_name(given.plot)


def _run_job(
    job: BenchJob, report: Report, environment: dict[str, str], progress: Progress
) -> None:
    with ExitStack() as stack:
        command, variables = stack.enter_context(job.command(report.settings))
        records = stack.enter_context(closing(worker.records(command, variables | environment)))
        for index, record in enumerate(records, start=-1):
            if record["record"] == "set_up":
                report.add_set_up(job, record)
            else:
                report.add_result(index, record)
                call = report.results[index].call
                peer = f" against {report.peers[-1].name}" if report.peers else ""
                progress.advance(f"{call.collective} {format_size(call.bytes)}{peer}")


def _write_outputs(given: argparse.Namespace, report: Report) -> None:
    if "-" not in (given.json, given.csv):
        sys.stdout.write(tables.text(report))
    for path, render in ((given.json, export.json_text), (given.csv, export.csv_text)):
        if path == "-":
            sys.stdout.write(render(report))
        elif path:
            Path(path).write_text(render(report), encoding="utf-8")
    if given.plot:
        from allfold.bench import plot

        plot.save(report, given.plot)


def bench(given: argparse.Namespace) -> None:
    launch = worker.dry_run([])
    settings = resolve(given, launch)
    _check_outputs(given)
    jobs = plan_jobs(given.against, settings)
    progress = Progress(sum(job.dry_run(settings).results for job in jobs))
    report = Report(launch.version, settings)
    try:
        with ExitStack() as stack:
            stack.callback(progress.close)
            environment = stack.enter_context(mps.private_daemon()) if given.mps else {}
            for job in jobs:
                _run_job(job, report, environment, progress)
        report.passed = True
    finally:
        # Under a launcher, only rank 0 has results. A run that failed shows how far it got.
        if report.results:
            _write_outputs(given, report)


def run(name: str, command: Callable[[], None]) -> int:
    """Runs `allfold bench` or `allfold tune`, and returns the exit status."""
    # Being told to end must unwind too, or the ranks and the MPS daemon would stay behind.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command()
    except (BenchError, OSError) as error:
        if str(error):
            print(f"allfold {name}: {error}", file=sys.stderr)
        return error.status if isinstance(error, BenchError) else BenchError.status
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
