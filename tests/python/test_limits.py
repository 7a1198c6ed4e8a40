"""Absurd numbers get a typed refusal or a message, in a process of 2 GiB too."""

import re
import resource

import pytest

from .harness import ALLFOLD, finish, program


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


def finish_capped(command, **variables):
    variables = {"ALLFOLD_DEVICE": "cpu", "OPENBLAS_NUM_THREADS": "1"} | variables
    return finish(command, variables, preexec_fn=cap_memory)


@pytest.mark.parametrize(
    "case",
    [
        "absurd_numbers",
        "too_many_ranks",
        "too_many_managers",
        "refused_participants",
        "too_many_participants",
    ],
)
def test_the_api(case):
    ended = finish_capped(program("limits", case))
    assert (ended.returncode, ended.stdout) == (0, "passed\n"), ended.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run -n 4097 true", 2, "from 1 to 4096"),
        (f"run -n {10**30} true", 2, "from 1 to 4096"),
        ("run -n 2 --grace 1e308 false", 2, "from 0 to 1000000000"),
        ("bench sendrecv -n 2147483648", 2, "from 1 to 4096"),
        ("bench --matrix -n 4096", 2, "from 2 to 256"),
        ("bench --matrix -n 200 -b 4 -e 16K -i 4", 2, "more than 1048576 measurements"),
        (f"bench --iters {2**63}", 2, "from 1 to 10000"),
        ("bench -b 256T --iters 10000", 2, "larger than 64 PiB"),
        ("bench -b 2G", 2, "`ulimit -v` allows"),
        ("bench -n 4096 --threads -e 8", 1, "ulimit"),
        ("tune -n 2,2147483648 -o -", 2, "the limit is 4096"),
        ("plan -n 2 --size 256T", 2, "is 1 TiB"),
    ],
)
def test_the_command_line(arguments, status, message):
    ended = finish_capped([*ALLFOLD, *arguments.split()])
    assert ended.returncode == status, ended.stderr
    assert message in ended.stderr
    assert "Traceback" not in ended.stderr


def test_the_longest_grace_period_is_usable():
    script = 'trap "exit 0" TERM; [ $ALLFOLD_RANK = 1 ] && exit 3; sleep 50 & wait'
    ended = finish([*ALLFOLD, "run", "-n", "2", "--grace", "1e9", "sh", "-c", script])
    assert ended.returncode == 3, ended.stderr


def test_the_doctor_shows_no_secret(monkeypatch):
    from allfold.cli._checks import describe_machine

    monkeypatch.setenv("ALLFOLD_SECRET", "open sesame")
    (line,) = (each.text for each in describe_machine() if each.topic == "variables")
    assert re.search(r"ALLFOLD_SECRET($| )", line)
    assert "sesame" not in line
