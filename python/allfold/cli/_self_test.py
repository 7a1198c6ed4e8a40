"""Runs the self-tests of `allfold doctor`, each in a job of its own, in case one crashes."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator

import allfold
from allfold import _core
from allfold.cli._checks import Finding

_RANKS = 3
_SECONDS = 60
_ADVICE = (
    "Fix the other problems first. If it still fails, do not use this path: "
    "run again with ALLFOLD_LOG=info, and report what that prints."
)


def run_self_tests() -> Iterator[Finding]:
    for name in allfold.instruction_sets():
        yield _self_test(f"cpu, {name}, threads", 1, name, *["cpu"] * _RANKS)
    yield _self_test("cpu, processes", _RANKS, "automatic", *["cpu"] * _RANKS)
    try:
        gpus = [f"cuda:{index}" for index in range(allfold.gpu_count())]
    except allfold.CudaError:
        return  # The findings about the machine have it.
    for gpu in gpus:
        yield _self_test(f"{gpu}, threads", 1, "automatic", *[gpu] * _RANKS)
    if gpus:
        devices = gpus if len(gpus) > 1 else gpus * 2
        yield _self_test(f"{' '.join(gpus)}, processes", len(devices), "automatic", *devices)


def _self_test(title: str, processes: int, *arguments: str) -> Finding:
    launcher = [sys.executable, "-m", "allfold", "run", "-n", str(processes), "--no-labels"]
    command = [*launcher, sys.executable, "-m", "allfold.cli._self_test_ranks", *arguments]
    try:
        job = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            env=_environment(),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Finding("PROBLEM", "self-test", f"{title}: {error}", _ADVICE)
    if job.returncode == 0:
        return Finding("ok", "self-test", f"{title}: exact with {job.stdout.strip()}")
    lines = [line for line in job.stderr.splitlines() if re.match(r"[\w.]+Error: ", line)]
    reason = lines[0] if lines else job.stderr.strip()
    return Finding("PROBLEM", "self-test", f"{title}: {reason}", _ADVICE)


def _environment() -> dict[str, str]:
    """Without the variables that have been reported as bad, which would fail every test."""
    bad = set(re.findall(r"ALLFOLD_\w*", " ".join(_core.check_environment())))
    return {name: value for name, value in os.environ.items() if name not in bad}
