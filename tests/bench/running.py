"""Runs `allfold bench` as a user does, but briefly."""

import json
import os
import shlex
import subprocess
import sys

BENCH = [sys.executable, "-m", "allfold", "bench"]


def bench(arguments, *, launcher=(), cwd=None, **environment):
    return subprocess.run(
        [*launcher, *BENCH, "--rounds", "1", *shlex.split(arguments)],
        env=os.environ | {"HWLOC_COMPONENTS": "-gl"} | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )


def report(arguments, **options):
    """The JSON of a run that must pass."""
    run = bench(f"{arguments} --json", **options)
    assert run.returncode == 0, run.stderr
    document = json.loads(run.stdout)
    assert document["passed"]
    return document
