"""ALLFOLD_TRACE and `allfold trace`."""

import collections
import json
import re
import shutil
import sys

import numpy as np
import pytest

import allfold
from allfold._trace import reading
from allfold._trace.timeline import Timeline
from allfold._trace.waits import awaited_ranks
from net.network import Loopback
from python.harness import (
    ALLFOLD,
    cpu_ranks,
    eventually,
    failure_of,
    finish,
    is_waiting,
    on_threads,
)

from .jobs import command, run_until_done


def kill(ranks):
    for rank in ranks:
        rank.kill()
        rank.wait()


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """What a job on two hosts has left, whose rank 1 was slow. All ranks were killed."""
    folder = tmp_path_factory.mktemp("traced") / "new folder"
    words = ("cpu", "--slow", 1, "--by", 1, "--steps", 40, "--seconds", 0.01)
    with Loopback() as hosts:
        kill(run_until_done(hosts, "aabb", "two_levels", *words, ALLFOLD_TRACE=str(folder))[0])
    return folder


def merge(tmp_path, *words):
    summary = command("trace", *words, "-o", tmp_path / "merged.json")
    return summary, json.loads((tmp_path / "merged.json").read_text())["traceEvents"]


def test_timeline_summary_and_plot(traced, tmp_path):
    summary, events = merge(tmp_path, traced, "--plot", tmp_path / "late.png")
    assert re.findall(r"^straggler: global rank (\d)", summary, re.M) == ["1"]
    assert "Sends and receives" not in summary and "job" not in summary
    assert (tmp_path / "late.png").read_bytes().startswith(b"\x89PNG")
    titles = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert [title.split(" (")[0] for title in titles] == [f"rank {rank}" for rank in range(4)]
    tracks = collections.defaultdict(list)
    for event in events:
        if event["name"] == "all_reduce":
            tracks[event["tid"]].append(event)
    assert [len(track) for track in tracks.values()] == [40] * 8
    for track in tracks.values():
        assert [event["args"]["call"] for event in track] == list(range(1, 41))
        assert {(e["args"]["bytes"], e["args"]["type"], e["args"]["op"]) for e in track} == {
            (4096, "float32", "sum")
        }


def test_clocks_that_differ_and_drift_are_aligned(traced):
    def ends(change):
        processes = read(traced)
        first = min(process.opened for process in processes)
        for process in processes:
            process.opened = (process.opened - first) * 100
            process.opened_wall = process.opened
            for member in process.members:
                for edge in ("begin", "end"):
                    # A hundred times as long, so that the run is long enough to show a drift.
                    times = (member.calls[edge] - first) * 100
                    member.calls[edge] = change(times) if member.global_rank > 1 else times
                    process.clock = str(member.global_rank > 1)
        return np.concatenate([member.calls["end"] for member in Timeline(processes).members]) / 1e9

    truth = ends(lambda times: times)
    assert np.abs(ends(lambda times: times * 1.05 + 3.6e12) - truth).max() < 1


def test_a_dead_rank_and_a_stuck_one(loopback, tmp_path):
    variables = {"ALLFOLD_TRACE": str(tmp_path), "ALLFOLD_TRACE_CALLS": "16"}
    kill(run_until_done(loopback, "aaaa", "killed_in_a_group", "t\np", **variables)[0])
    ranks, _ = run_until_done(loopback, "aaa", "stuck", **variables)
    eventually(lambda: is_waiting(ranks[0].pid) and is_waiting(ranks[2].pid))
    kill(ranks)
    assert all(path.stat().st_size < 8192 for path in tmp_path.iterdir())

    summary, events = merge(tmp_path, tmp_path)
    assert "run 1 of 2" in summary
    assert "global ranks 0, 2 never returned from call 2, barrier" in summary
    assert "global rank 1 last made call 1, barrier" in summary
    assert re.findall(r"^others were waiting for global rank (\d)", summary, re.M) == ["1"]
    assert sum(event["name"] == "barrier (unfinished)" for event in events) == 2

    summary, events = merge(tmp_path, tmp_path, "--run", 2)
    assert re.search(r"^failed: call 31, .* rank 1 died.* rank 1 is global rank 3", summary, re.M)
    assert "dropped its first 24 calls" in summary
    (failed,) = (event for event in events if event["name"] == "all_reduce (failed)")
    assert failed["args"]["group"] == "t\np"


def read(folder):
    return [reading.read_process(path) for path in reading.find_files([folder])]


def test_a_chain_of_waits_is_followed(loopback, tmp_path):
    """Rank 3 sleeps, rank 0 waits for rank 2, and ranks 1 and 2 wait for rank 3."""

    def awaited(change=lambda processes: processes):
        return [member.global_rank for member in awaited_ranks(Timeline(change(read(tmp_path))))]

    def time_out(processes):
        for member in (member for process in processes for member in process.members):
            calls, is_open = member.calls, member.calls["end"] == 0
            # Rank 2 gives up first, and is then in no call while rank 0 still waits.
            seconds = 4 if member.global_rank == 2 else 5
            calls["end"][is_open] = calls["begin"][is_open] + seconds * 10**9
            calls["flags"][is_open] = reading.FAILED
        return processes

    def without_the_sleeper(processes):
        return [process for process in processes if process.pid != ranks[3].pid]

    variables = {"ALLFOLD_TRACE": str(tmp_path), "ALLFOLD_TRACE_CALLS": "64"}
    ranks, _ = run_until_done(loopback, "aaaa", "stuck_in_groups", "no", **variables)
    eventually(lambda: all(is_waiting(rank.pid) for rank in ranks[:3]))
    assert awaited() == awaited(time_out) == [3]
    assert awaited(without_the_sleeper) == []


def test_ranks_that_wait_for_one_another_blame_nobody(loopback, tmp_path):
    variables = {"ALLFOLD_TRACE": str(tmp_path), "ALLFOLD_TRACE_CALLS": "64"}
    ranks, _ = run_until_done(loopback, "aaaa", "stuck_in_groups", "yes", **variables)
    eventually(lambda: all(is_waiting(rank.pid) for rank in ranks))
    assert awaited_ranks(Timeline(read(tmp_path))) == []


def test_messages_get_no_all_clear(monkeypatch, tmp_path):
    def body(comm):
        for _ in range(3):
            comm.barrier()
        (comm.recv if comm.rank else comm.send)(np.zeros(1), 1 - comm.rank)

    monkeypatch.setenv("ALLFOLD_TRACE", str(tmp_path))
    on_threads(2, body)
    summary, _ = merge(tmp_path, tmp_path)
    assert "No rank or link stands out in the collectives." in summary
    assert re.search("^Sends and receives are left out .* `allfold status` covers", summary, re.M)


def test_jobs_are_kept_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("ALLFOLD_TRACE", str(tmp_path))
    for size in (2, 3):
        on_threads(size, allfold.Communicator.barrier)
    summary, events = merge(tmp_path, tmp_path, "--plot", tmp_path / "late.svg")
    assert summary.startswith("5 ranks of 2 jobs in 2 groups")
    rows = re.findall(r"^([0-9a-f]{16}) +(\d) +\S+ +1 ", summary, re.M)
    assert len(set(rows)) == 5
    titles = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    picture = (tmp_path / "late.svg").read_text()
    for job, rank in rows:
        assert sum(title.startswith(f"rank {rank} of job {job} ") for title in titles) == 1
        assert f"{job[:6]}: {rank}" in picture


@pytest.mark.parametrize(
    "bad",
    [
        b"5\n[]\nnull\n{}\n",
        b"\0\0\xff\n",
        b'{"member": 0, "err\n',
        b'{"member": 0, "err',
        b'{"member": []}\n{"member": 0, "group": 5}\n{"member": 9, "id": "a"}\n',
    ],
)
def test_a_bad_note_is_skipped(bad, traced, tmp_path):
    path = min(traced.iterdir())
    copy = tmp_path / path.name
    copy.write_bytes(path.read_bytes() + bad + b'{"member": 0, "error": "kept"}\n')
    before, after = (reading.read_process(each).members for each in (path, copy))
    assert [(m.group, len(m.calls)) for m in after] == [(m.group, len(m.calls)) for m in before]
    assert after[0].error == "kept"


def test_damaged_and_missing_files(traced, tmp_path):
    folder = shutil.copytree(traced, tmp_path / "copy")
    first, second, *_ = sorted(folder.iterdir())
    first.write_bytes(first.read_bytes()[:5000])
    second.write_bytes(second.read_bytes() + b'{"member": 0, "err')
    (folder / "other.aftrace").write_text("text")
    ended = finish([*ALLFOLD, "trace", folder, "-o", tmp_path / "merged.json"])
    assert ended.returncode == 0
    assert "is cut short" in ended.stderr and "is not a trace" in ended.stderr
    assert ended.stdout.startswith("3 ranks in") and "There is no file for rank" in ended.stdout
    for words, problem in (
        ([tmp_path / "absent"], "does not exist"),
        ([traced, "--run", "2"], "hold 1 run"),
        ([traced, "--plot", "late.txt"], "does not end in .png"),
    ):
        ended = finish([*ALLFOLD, "trace", *words], cwd=tmp_path)
        assert ended.returncode == 1 and problem in ended.stderr


def test_a_folder_that_cannot_be_made(monkeypatch):
    monkeypatch.setenv("ALLFOLD_TRACE", "/dev/null/traces")
    assert '"/dev/null/traces" (ALLFOLD_TRACE)' in str(failure_of(cpu_ranks, 2))


@pytest.mark.parametrize("value", ['"1"', "'on'", "~/traces"])
def test_a_value_that_no_shell_has_read_is_refused(value, monkeypatch):
    monkeypatch.setenv("ALLFOLD_TRACE", value)
    assert "give the plain path" in str(failure_of(cpu_ranks, 1))


@pytest.mark.parametrize(("value", "made"), [("Y", ["allfold-trace"]), ("n", []), ("None", [])])
def test_a_word_for_on_or_off_is_no_folder(value, made, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ALLFOLD_TRACE", value)
    ended = finish([sys.executable, "-c", "import allfold; allfold.Communicator.init_all(['cpu'])"])
    assert ended.returncode == 0, ended.stderr
    assert [path.name for path in tmp_path.iterdir()] == made
