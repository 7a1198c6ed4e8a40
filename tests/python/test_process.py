"""Signals, exit and fork."""

import re
import signal

import pytest

from .harness import DEADLINE, eventually, finish, is_waiting, job, launch, program


@pytest.mark.parametrize("place", ["call", "group", "request"])
def test_ctrl_c_ends_a_wait(place):
    with job(2, program("faults", "wait_for_rank_1", place)) as (waiter, late):
        assert waiter.stdout.readline() == "ready\n"
        eventually(lambda: is_waiting(waiter.pid))
        waiter.send_signal(signal.SIGINT)
        assert waiter.wait(DEADLINE) == -signal.SIGINT
        assert waiter.stderr.read().endswith("KeyboardInterrupt\n")
        if place != "request":
            assert re.search("AbortedError: .*rank 0", late.communicate(timeout=DEADLINE)[1])


def test_a_handler_may_destroy_the_communicator_that_waits():
    with job(2, program("faults", "wait_for_rank_1", "call")) as (waiter, _late):
        assert waiter.stdout.readline() == "ready\n"
        eventually(lambda: is_waiting(waiter.pid))
        waiter.terminate()
        assert waiter.wait(DEADLINE) == 9


def test_ctrl_c_ends_set_up():
    assert finish(program("faults", "interrupt_set_up")).stderr.endswith("KeyboardInterrupt\n")


def test_a_handler_that_returns_lets_the_call_finish():
    with job(2, program("faults", "wait_for_rank_1", "call")) as (waiter, late):
        assert waiter.stdout.readline() == "ready\n"
        eventually(lambda: is_waiting(waiter.pid))
        waiter.send_signal(signal.SIGUSR1)
        assert waiter.stdout.readline() == "handled\n"
        late.stdin.close()
        assert waiter.stdout.read() == "2.0\n"


@pytest.mark.parametrize(
    "how", ["exit_with_daemon_threads", "exit_with_a_request", "exit_in_a_group"]
)
def test_exit_is_clean(how):
    ended = finish(program("faults", how))
    assert (ended.returncode, ended.stderr) == (0, "")


def test_exit_is_clean_with_tensors_in_daemon_threads():
    pytest.importorskip("torch")
    ended = finish(program("faults", "exit_with_daemon_threads", "torch"))
    assert (ended.returncode, ended.stderr) == (0, "")


def test_exit_with_no_destroy_fails_no_peer():
    ended = launch(3, *program("faults", "exit_with_no_destroy"))
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("sender", ["main", "thread"])
def test_the_end_of_a_child_of_multiprocessing_fails_no_peer(sender):
    ended = finish(program("faults", "end_a_child_of_multiprocessing", sender))
    assert ended.stdout == "[0, 0, 0]\n", ended.stderr


def test_a_forked_child_is_refused_and_harms_nobody():
    ended = launch(2, *program("faults", "fork_between_calls"))
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("the child was refused") == 2
    assert ended.stdout.count("the parent carried on") == 2


def test_data_loader_workers_do_not_hide_a_death():
    pytest.importorskip("torch")
    ended = launch(2, "--keep-going", *program("faults", "die_with_data_loader_workers"))
    lines = [line[4:] for line in ended.stdout.splitlines() if line.startswith("[0]")]
    assert lines == ["0", "2", "4", "6", "lost (1,)"], ended.stderr
