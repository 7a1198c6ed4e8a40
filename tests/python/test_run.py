"""`allfold run`."""

import contextlib
import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest

import allfold

from .harness import ALLFOLD, DEADLINE, eventually, finish, launch, program, started, state_of

# Prints its own id and those of a child and of a daemon, which has left its session and its parent.
FAMILY = "echo $$; sleep 600 & echo $!; (setsid sleep 600 & echo $!)"


def shell(script):
    return "sh", "-c", script


@contextlib.contextmanager
def running(script, *options, lines=1, **keywords):
    """A launcher of two ranks, and the numbers on the first `lines` lines of each."""
    with started([*ALLFOLD, "run", "-n", "2", *options, *shell(script)], **keywords) as launcher:
        yield launcher, [int(launcher.stdout.readline().split()[1]) for _ in range(2 * lines)]


def all_gone(pids):
    return all(state_of(pid) == "Z" for pid in pids)


def parent_of(pid):
    return int(re.search(r"PPid:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def test_variables_and_labels():
    script = "echo $ALLFOLD_RANK $ALLFOLD_LOCAL_RANK $ALLFOLD_SIZE; printf $ALLFOLD_ID >&2"
    ended = launch(3, *shell(script))
    assert ended.returncode == 0
    assert sorted(ended.stdout.splitlines()) == ["[0] 0 0 3", "[1] 1 1 3", "[2] 2 2 3"]
    (unique_id,) = {line[4:] for line in ended.stderr.splitlines()}
    assert len(bytes.fromhex(unique_id)) == 128


def test_labels_need_no_higher_soft_limit_of_descriptors():
    run = [*ALLFOLD, "run", "-n", "40", *shell("ulimit -Sn")]
    ended = finish([*shell('ulimit -Sn 64; exec "$@"'), "sh", *run])
    assert [line.split()[1] for line in ended.stdout.splitlines()] == ["64"] * 40


def test_long_and_binary_lines_stay_whole():
    script = "import os; [os.write(1, b'\\xff' * 100000 + b'\\n') for _ in range(20)]"
    lines = launch(3, sys.executable, "-c", script, text=False).stdout.splitlines()
    assert sorted(lines) == [b"[%d] " % (i // 20) + b"\xff" * 100000 for i in range(60)]


def test_no_labels_and_the_program_keeps_its_options():
    assert launch(2, "--no-labels", "--", "echo", "-n", "--grace").stdout == "--grace" * 2


def test_a_python_file_needs_no_interpreter(tmp_path):
    (tmp_path / "a.py").write_text("import sys; print(sys.argv[1:])")
    assert launch(1, "a.py", "-n", "5", cwd=tmp_path).stdout == "[0] ['-n', '5']\n"


def test_only_rank_0_reads_the_input():
    assert launch(2, "cat", input="hello\n").stdout == "[0] hello\n"


def test_a_prompt_shows_before_its_line_ends():
    with started([*ALLFOLD, "run", "-n", "1", *shell("printf '? '; read x; echo $x")]) as launcher:
        assert launcher.stdout.read(6) == "[0] ? "
        assert launcher.communicate("yes\n", DEADLINE)[0] == "yes\n"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["-n", "0", "true"], 2, "'0'"),
        (["-n", "2"], 2, "PROGRAM"),
        (["-n", "2", "--grace", "nan", "true"], 2, "'nan'"),
        (["-n", "2", "./absent"], 127, "cannot start ./absent"),
        (["-n", "2", "/"], 126, "cannot start /"),
    ],
)
def test_bad_command_lines(arguments, status, words):
    ended = finish([*ALLFOLD, "run", *arguments])
    assert ended.returncode == status
    assert words in ended.stderr


def test_a_failure_is_named_and_ends_even_stubborn_ranks():
    script = "[ $ALLFOLD_RANK = 1 ] && exit 3; trap '' TERM; sleep 600"
    ended = launch(3, "--grace", "0.1", *shell(script))
    assert ended.returncode == 3
    assert re.fullmatch(r"allfold run: .*first.*rank 1 .* exited with status 3\n", ended.stderr)


def test_the_cause_is_named_although_its_victims_end_sooner():
    ended = launch(3, "--keep-going", *program("faults", "fail_slowly"))
    assert ended.returncode == 7
    assert "rank 1 " in ended.stderr.splitlines()[-1]


@pytest.mark.parametrize(("ending", "status"), [("kill -9 $$", 0), ("exit 4", 4)])
def test_keep_going(ending, status):
    ended = launch(2, "--keep-going", *shell(f"[ $ALLFOLD_RANK = 1 ] && {ending}; echo done"))
    assert (ended.returncode, ended.stdout) == (status, "[0] done\n")
    assert "rank 1 " in ended.stderr


@pytest.mark.parametrize("name", ["INT", "TERM", "USR1"])
def test_signals_are_forwarded(name):
    script = f"trap 'echo caught; exit' {name}; echo $$; while :; do sleep 0.05; done"
    with running(script) as (launcher, _):
        launcher.send_signal(getattr(signal, f"SIG{name}"))
        assert sorted(launcher.stdout.read().splitlines()) == ["[0] caught", "[1] caught"]


def test_ctrl_c_at_a_terminal():
    controller, terminal = pty.openpty()

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    with running("echo $$; exec sleep 600", preexec_fn=take_terminal) as (launcher, ranks):
        os.write(controller, b"\x03")
        assert launcher.wait(DEADLINE) == 128 + signal.SIGINT
        assert all_gone(ranks)
    os.close(controller)
    os.close(terminal)


def test_suspend_and_resume():
    with running("echo $$; exec sleep 600") as (launcher, ranks):
        launcher.send_signal(signal.SIGTSTP)
        eventually(lambda: {state_of(pid) for pid in [launcher.pid, *ranks]} == {"T"})
        launcher.send_signal(signal.SIGCONT)
        eventually(lambda: {state_of(pid) for pid in ranks} == {"S"})


def test_nothing_outlives_a_job_that_succeeds():
    with running(FAMILY, lines=3) as (launcher, family):
        assert launcher.wait(DEADLINE) == 0
        assert all_gone(family)


@pytest.mark.parametrize("victim", ["launcher", "its group", "supervisor"])
def test_nothing_outlives_sigkill(victim):
    with running(f"{FAMILY}; wait", lines=3, start_new_session=True) as (launcher, family):
        supervisor = parent_of(family[0])
        targets = {"launcher": launcher.pid, "its group": -launcher.pid, "supervisor": supervisor}
        os.kill(targets[victim], signal.SIGKILL)
        eventually(lambda: all_gone([*family, supervisor, launcher.pid]))


@pytest.mark.parametrize("end", [lambda job: job.kill(), lambda job: job.stdout.close()])
def test_a_reader_that_stalls_or_leaves_does_not_keep_the_job(end):
    with running("exec yes $$") as (launcher, ranks):
        end(launcher)
        launcher.wait(DEADLINE)
        eventually(lambda: all_gone(ranks))


def test_no_tcp_port_is_opened():
    with started([*ALLFOLD, "run", "-n", "2", *program("faults", "join_and_sleep")]) as launcher:
        ranks = [int(launcher.stdout.readline().split()[1]) for _ in range(2)]
        tables = Path("/proc/net").glob("tcp*")
        tcp = {line.split()[9] for table in tables for line in table.read_text().splitlines()}
        for pid in (launcher.pid, parent_of(ranks[0]), *ranks):
            opened = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
            assert not opened & {f"socket:[{inode}]" for inode in tcp}


def test_failed_ranks_are_replaced_as_often_as_allowed(tmp_path):
    script = f"""
    if [ $ALLFOLD_RANK = 0 ]; then
        until [ -e {tmp_path}/third ]; do sleep 0.01; done
        sleep 0.2
    else
        echo "started with ${{ALLFOLD_JOIN:-nothing}}"
        for n in first second third; do mkdir {tmp_path}/$n 2>/dev/null && kill -9 $$; done
    fi"""
    done = launch(2, "--replace", "2", "sh", "-c", script)
    assert done.returncode == 0
    expected = ["[1] started with localhost"] * 2 + ["[1] started with nothing"]
    assert sorted(done.stdout.splitlines()) == expected
    assert done.stderr.count("starting a replacement") == 2


@pytest.mark.parametrize("error", ["allfold.PeerLostError", "ValueError"])
def test_a_replacement_may_find_the_job_finished(error, tmp_path):
    script = f"""
    if [ $ALLFOLD_RANK = 0 ]; then
        echo $$ > {tmp_path}/pid
        until [ -e {tmp_path}/replaced ]; do sleep 0.01; done
    elif [ -z "$ALLFOLD_JOIN" ]; then
        kill -9 $$
    else
        echo {error} >&2
        until [ -s {tmp_path}/pid ]; do sleep 0.01; done
        touch {tmp_path}/replaced
        while [ -e /proc/$(cat {tmp_path}/pid) ]; do sleep 0.01; done
        sleep 0.2
        exit 1
    fi"""
    done = launch(2, "--replace", "5", "sh", "-c", script)
    assert (done.returncode == 0) == (error == "allfold.PeerLostError")
    assert done.stderr.count("starting a replacement") == 1


def test_a_replacement_cannot_start_a_job(monkeypatch):
    monkeypatch.setenv("ALLFOLD_JOIN", "localhost")
    with pytest.raises(allfold.UsageError, match="ElasticTrainer"):
        allfold.init()
