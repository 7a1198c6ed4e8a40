"""The tree of `allfold status`, its filters, and its other forms."""

import os
import re
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from allfold.cli._status_jobs import jobs_of
from net.network import Loopback
from python.harness import ALLFOLD, DEADLINE, eventually, finish, started

from .jobs import command, groups_of, run_until_done

#: Markup for a terminal, for Rich, for JSON and for Prometheus.
NAME = 'a"b\\n\n\x1b[31m[/bold]{x},\u202e日本'
SHOWN = r"a\"b\\n\u000a\u001b[31m[/bold]{x},\u202e日本"


@pytest.fixture(scope="module")
def job():
    """Global rank 3 has died in a group of the odd ranks."""
    with Loopback() as hosts:
        yield run_until_done(hosts, "aaaa", "killed_in_a_group", NAME)


def test_one_tree_without_unused_groups(job):
    ranks, outputs = job
    identity = groups_of(ranks[0])[0]["job"]
    text = command("status", "--job", identity[:6].upper())
    assert re.findall(r"^job .*", text, re.M) == [f"job {identity}: 4 ranks"]
    assert re.findall(r'^( +)group "(.*)": (.*)', text, re.M) == [
        ("  ", SHOWN, "2 ranks, 40 calls, 15.6 KiB"),
        ("  ", SHOWN, "2 ranks, 31 calls, 12.1 KiB"),
    ]
    assert re.search(rf"rank 1 \(global 3\) +pid {ranks[3].pid} +cpu +dead +on ", text)
    assert f"rank 1 is global rank 3, pid {ranks[3].pid} on " in outputs[1][0]
    assert not re.search("[\x1b\u202e]", text)

    everything = command("status", "--job", identity, "--all")
    assert re.findall(r'^( +)group "(.*)":', everything, re.M) == [
        ("  ", "world"),
        *(("    ", name) for name in ("unused", SHOWN, SHOWN)),
    ]


def test_filters(job):
    ranks, _ = job
    (world,) = groups_of(ranks[0], "--group", "wor")
    (odd,) = groups_of(ranks[0], "--group", "日本", "--rank", 1)
    assert (odd["group"], odd["parent"], world["parent"]) == (NAME, world["name"], None)
    assert (odd["is_used"], world["is_used"]) == (True, False)
    assert [rank["global_rank"] for rank in odd["ranks"]] == [1, 3]
    assert command("status", "--pid", os.getppid()) == "No live group matches.\n"


@pytest.mark.parametrize(
    ("is_deadlock", "finding"),
    [
        (
            "no",
            r"others wait for global rank 3 \(pid \d+ on .*\), which is not waiting in any call",
        ),
        ("yes", "global ranks 0, 1, 2, 3 wait for one another"),
    ],
)
def test_a_chain_of_waits_is_followed_through_hidden_groups(is_deadlock, finding, loopback):
    ranks, _ = run_until_done(loopback, "aaaa", "stuck_in_groups", is_deadlock)
    words = ("status", "--pid", ranks[0].pid, "--group", "tp")
    (found,) = eventually(lambda: re.findall("stuck: (.*)", command(*words)))
    assert re.match(finding, found)


def findings_of(group):
    (job,) = jobs_of([group], lambda _: True, with_unused=True)
    return list(job.findings())


@pytest.mark.parametrize(
    ("state", "finding"),
    [
        ("running", r"straggler: global rank 3 \(.*\)\. The others wait for it 25"),
        ("dead", r"former straggler: global rank 3 .*, which is dead\. The others waited for"),
        ("left", r"former straggler: global rank 3 .*, which has left\. The others waited for"),
    ],
)
def test_a_straggler_that_is_gone_is_marked(state, finding, job):
    (odd,) = groups_of(job[0][0], "--group", "日本", "--rank", 1)
    odd["stragglers"] = [1]
    odd["ranks"][1] |= {"state": state, "slowdown": 0.25}
    (found,) = findings_of(odd)
    assert re.match(finding, found)


def test_a_slow_link_that_carried_no_data(job):
    (world,) = groups_of(job[0][0], "--group", "wor")
    world["ranks"][1]["host"] = 1
    link = {"from_host": 1, "to_host": 0, "waiting_seconds": 2, "is_slow": True}
    for count, words in ((0, "messages that were under way"), (9, "was under way, of 9 B")):
        (found,) = findings_of(world | {"links": [link | {"bytes": count}], "stragglers": []})
        assert found.endswith(words)


def test_a_shrink_shows_whom_it_waits_for(loopback):
    ranks, _ = run_until_done(loopback, "aaa", "stuck_in_shrink")
    words = ("status", "--pid", ranks[0].pid)
    (found,) = eventually(lambda: re.findall("stuck: (.*)", command(*words)))
    assert found.startswith("others wait for global rank 1 ")
    assert "shrink" in command(*words)


def test_prometheus(job):
    ranks, _ = job
    text = command("status", "--prometheus", "--pid", ranks[1].pid)
    families = {family.name: family for family in text_string_to_metric_families(text)}
    calls = families["allfold_calls"]
    assert calls.type == "counter"
    assert [(s.labels["group"], s.labels["global_rank"], s.value) for s in calls.samples] == [
        (NAME, "1", 31),
        (NAME, "3", 30),
    ]
    assert {sample.value for sample in families["allfold_failed"].samples} == {1}


def test_a_terminal_without_unicode(job):
    words = ["status", "--pid", str(job[0][0].pid)]
    with started([*ALLFOLD, *words], {"PYTHONIOENCODING": "ascii"}) as status:
        assert r"\u65e5\u672c" in status.stdout.read()


def test_watch(job):
    ranks, _ = job
    words = ["status", "--watch", "0.1", "--pid", str(ranks[0].pid)]
    # Tests that a script runs in the background would pass an ignored SIGINT on.
    with started(["env", "--default-signal=INT", *ALLFOLD, *words], {"COLUMNS": "200"}) as watch:
        lines = [watch.stdout.readline() for _ in range(14)]
        watch.send_signal(signal.SIGINT)
        assert watch.wait(DEADLINE) == 128 + signal.SIGINT
    assert sum(line.startswith("job ") for line in lines) >= 2
    assert any("[/bold]{x}" in line for line in lines)
    assert not re.search("[\x1b\u202e]", "".join(lines))
    assert "0.1 to 3600" in finish([*ALLFOLD, "status", "--watch", "0"]).stderr
