"""Starting the programs of programs.py, and looking at them."""

import itertools
import json

from python.harness import ALLFOLD, finish


def run_until_done(hosts, layout, program, *arguments, **variables):
    """The ranks, and what each has printed."""
    ranks = hosts.start_ranks(layout, f"diagnostics.programs.{program}", *arguments, **variables)
    outputs = [list(itertools.takewhile("done\n".__ne__, rank.stdout)) for rank in ranks]
    return ranks, outputs


def command(*words, **keywords):
    ended = finish([*ALLFOLD, *map(str, words)], **keywords)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def groups_of(process, *filters):
    """All groups of the job that a process is in."""
    (job,) = {each["job"] for each in _groups("--pid", process.pid)}
    return _groups("--job", job, *filters)


def _groups(*filters):
    return json.loads(command("status", "--json", *filters))["jobs"]
