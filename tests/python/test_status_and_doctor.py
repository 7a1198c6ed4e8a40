"""`allfold status`, `allfold doctor` and `allfold --version`."""

import json
import re
import resource
import signal

import numpy as np
import pytest

import allfold
from allfold.cli import _self_test_ranks

from .harness import ALLFOLD, cpu_ranks, eventually, finish, is_waiting, job, program, state_of


def job_with(pid):
    report = json.loads(finish([*ALLFOLD, "status", "--json"]).stdout)
    assert report["version"] == 1
    return [each["ranks"] for each in report["jobs"] if each["ranks"][0]["pid"] == pid]


def test_version():
    assert finish([*ALLFOLD, "--version"]).stdout == f"allfold {allfold.__version__}\n"


def test_status_shows_who_waits_for_a_stopped_rank():
    with job(2, program("faults", "wait_for_rank_1", "call")) as (waiter, late):
        assert waiter.stdout.readline() == late.stdout.readline() == "ready\n"
        late.send_signal(signal.SIGSTOP)
        eventually(lambda: state_of(late.pid) == "T" and is_waiting(waiter.pid))
        ((first, second),) = job_with(waiter.pid)
        text = finish([*ALLFOLD, "status", "--calls"]).stdout

    call = "all_reduce(1000 × float32, sum)"
    assert first["waiting_in"] == {"number": 2, "description": call}
    assert (first["state"], first["waiting_for"]) == ("waiting", [1])
    assert first["waited_seconds"] > 0
    assert (second["pid"], second["state"], second["waiting_in"]) == (late.pid, "stopped", None)
    assert second["last_calls"][-1]["number"] == 1
    assert re.search(rf"rank 0 +pid {waiter.pid} .*{re.escape(call)}.* s for rank 1\n", text)
    assert re.search(rf"rank 1 +pid {late.pid} +cpu +stopped .*\n +call 1: barrier", text)
    assert job_with(waiter.pid) == []


def test_doctor_tests_every_path_and_reports_what_is_wrong():
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    mistakes = {"ALLFOLD_TIMEOT": "5", "ALLFOLD_LOG": "inof", "CUDA_VISIBLE_DEVICES": ""}
    ended = finish([*ALLFOLD, "doctor"], mistakes, preexec_fn=few_files)
    problems = re.findall(r"^PROBLEM.*\n.*", ended.stdout, re.MULTILINE)
    assert (ended.returncode, len(problems)) == (1, 3), ended.stdout
    for advice in ("ALLFOLD_TIMEOUT", "info", "ulimit -n"):
        assert advice in "".join(problems)
    for topic in ("instruction set", "GPU", "peer access", "MPS", "UCX", "memory"):
        assert topic in ended.stdout
    for path in (*allfold.instruction_sets(), "processes"):
        assert re.search(rf"ok +self-test +cpu, {path}.*exact", ended.stdout)


def test_doctor_passes_a_healthy_machine(device):
    ended = finish([*ALLFOLD, "doctor"], {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    assert ended.returncode == 0, ended.stdout
    assert re.search(rf"ok +self-test +{device}.*processes", ended.stdout)


def test_doctor_shows_no_secret():
    ended = finish([*ALLFOLD, "doctor"], {"ALLFOLD_SECRET": "sesame", "CUDA_VISIBLE_DEVICES": ""})
    assert "ALLFOLD_SECRET" in ended.stdout
    assert "sesame" not in ended.stdout + ended.stderr


def test_the_self_test_notices_a_wrong_order(monkeypatch):
    def from_the_right(values):
        return sum(value.astype(np.float32) for value in reversed(values))

    monkeypatch.setattr(_self_test_ranks, "_tree_sum", from_the_right)
    with pytest.raises(ArithmeticError, match="wrong sums"):
        _self_test_ranks._check(cpu_ranks(3))
