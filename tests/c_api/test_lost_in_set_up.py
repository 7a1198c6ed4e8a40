"""Behind libnccl.so.2 there is no timeout, so a set-up that cannot finish must end by itself."""

import contextlib
import select
import sys
import time
from pathlib import Path

import pytest

from allfold._paths import NCCL_LIBRARY
from python.harness import DEADLINE, eventually, started

PROGRAM = [sys.executable, Path(__file__).parent / "programs/joining.py", NCCL_LIBRARY.resolve()]
MAKER_HAS_GONE = "the process that made the unique id no longer listens"
#: Longer than any rank waits before it gives up.
WAIT_SECONDS = 2.5


class Process:
    def __init__(self, popen):
        self.popen = popen

    def begin(self, *words):
        print(*words, file=self.popen.stdin, flush=True)

    def answer(self):
        assert select.select([self.popen.stdout], [], [], DEADLINE)[0], "it still waits"
        return self.popen.stdout.readline().strip()

    def do(self, *words):
        self.begin(*words)
        return self.answer()

    def begin_and_wait(self, *words):
        """Returns once it has warned that it waits."""
        self.begin(*words)
        self.await_warning()

    def await_warning(self):
        assert "has waited" in self.popen.stderr.readline()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def threads(self):
        names = []
        for task in Path(f"/proc/{self.popen.pid}/task").iterdir():
            with contextlib.suppress(OSError):
                names.append((task / "comm").read_text().strip())
        return names


@pytest.fixture
def start(monkeypatch):
    """Starts a process for each letter, which names its host."""
    monkeypatch.delenv("ALLFOLD_TIMEOUT", raising=False)
    shared = {"ALLFOLD_DEVICE": "cpu", "ALLFOLD_INTERFACE": "lo", "ALLFOLD_WARN_AFTER": "1"}
    with contextlib.ExitStack() as stack:

        def start(layout, **variables):
            processes = []
            for host in layout:
                own = {"ALLFOLD_HOST_ID": host} if len(set(layout)) > 1 else {}
                popen = stack.enter_context(started(PROGRAM, shared | own | variables))
                processes.append(Process(popen))
            assert all(process.answer() == "ready" for process in processes)
            return processes

        yield start


def join_all(ranks, unique_id, delay=0):
    """The first comes `delay` seconds before the others."""
    for number, rank in enumerate(ranks):
        time.sleep(delay * (number == 1))
        rank.begin("join", len(ranks), number, unique_id)
    assert [rank.answer() for rank in ranks] == ["ok"] * len(ranks)


@pytest.mark.parametrize("dies_first", [True, False])
def test_the_makers_death_ends_the_wait_on_its_own_host(dies_first, start):
    maker, rank = start("aa")
    unique_id = maker.do("make")
    if not dies_first:
        rank.begin_and_wait("join", 2, 1, unique_id)
    maker.kill()
    if dies_first:
        rank.begin("join", 2, 1, unique_id)
    assert MAKER_HAS_GONE in rank.answer()


def test_with_a_timeout_one_host_needs_no_maker(start):
    maker, *ranks = start("aaa", ALLFOLD_TIMEOUT="60")
    unique_id = maker.do("make")
    maker.kill()
    join_all(ranks, unique_id, WAIT_SECONDS)


@pytest.mark.parametrize("layout", ["aaaa", "aaba", "abaa"])
@pytest.mark.parametrize("maker", [0, 3], ids=["rank_0_makes", "no_rank_makes"])
def test_a_rank_that_comes_after_set_up_has_failed_fails(layout, maker, start):
    ranks = start(layout)
    unique_id = ranks[maker].do("make")
    for number in (1, 0):
        ranks[number].begin_and_wait("join", 3, number, unique_id)
    ranks[1].kill()
    assert "rank 1 died" in ranks[0].answer()
    cause = MAKER_HAS_GONE if maker == 0 else "died or gave up during set-up"
    assert cause in ranks[2].do("join", 3, 2, unique_id)


def test_a_rank_that_comes_after_a_mismatch_fails(start):
    maker, *ranks = start("aaaa")
    unique_id = maker.do("make")
    for rank in ranks[:2]:
        rank.begin("join", 3, 0, unique_id)
    assert all("two callers claim" in rank.answer() for rank in ranks[:2])
    assert "rank 0 died or gave up" in ranks[2].do("join", 3, 2, unique_id)


@pytest.mark.parametrize("layout", ["aaa", "aba", "abc"])
def test_a_rank_that_died_alone_is_named_to_those_that_come_later(layout, start):
    ranks = start(layout)
    unique_id = ranks[0].do("make")
    ranks[1].begin_and_wait("join", 3, 1, unique_id)
    ranks[1].kill()
    for number in (2, 0):
        ranks[number].begin("join", 3, number, unique_id)
    answers = [ranks[number].answer() for number in (2, 0)]
    assert any("rank 1 died" in answer for answer in answers)
    assert "ok" not in answers


def test_a_rank_that_is_started_again_takes_its_place(start):
    maker, first, *ranks = start("aaaa")
    unique_id = maker.do("make")
    first.begin_and_wait("join", 2, 0, unique_id)
    first.kill()
    join_all(ranks, unique_id, WAIT_SECONDS)


def test_one_host_may_use_an_id_again_while_its_maker_listens(start):
    maker, *ranks = start("aaa")
    unique_id = maker.do("make")
    ranks[1].begin_and_wait("join", 2, 1, unique_id)
    assert [ranks[0].do("join", 2, 0, unique_id), ranks[1].answer()] == ["ok"] * 2
    join_all(ranks, unique_id, WAIT_SECONDS)


@pytest.mark.parametrize("layout", ["aaaa", "abca"])
@pytest.mark.parametrize("maker", [2, 3], ids=["an_old_rank_makes", "the_new_rank_makes"])
def test_grow_fails_everywhere_if_an_old_rank_dies_meanwhile(layout, maker, start):
    ranks = start(layout)
    join_all(ranks[:3], ranks[0].do("make"))
    unique_id = ranks[maker].do("make")
    ranks[3].begin_and_wait("grow", 5, 3, unique_id)
    for rank in ranks[:3]:
        rank.begin("grow", 5, -1, unique_id)
    for rank in ranks[:3]:
        rank.await_warning()
    ranks[1].kill()
    assert all("rank 1 died" in ranks[number].answer() for number in (0, 2))
    assert ranks[3].answer().startswith("ncclCommGrow: ")


def test_a_new_rank_fails_if_the_old_ones_cannot_begin_to_grow(start):
    ranks = start("aaa")
    join_all(ranks[:2], ranks[0].do("make"))
    unique_id = ranks[0].do("make")
    ranks[1].kill()
    ranks[2].begin("grow", 3, 2, unique_id)
    assert "rank 1" in ranks[0].do("grow", 3, -1, unique_id)
    assert MAKER_HAS_GONE in ranks[2].answer()


def test_grow_waits_for_a_late_new_rank(start):
    ranks = start("aaa")
    join_all(ranks[:2], ranks[0].do("make"))
    unique_id = ranks[0].do("make")
    for rank in ranks[:2]:
        rank.begin("grow", 3, -1, unique_id)
    time.sleep(WAIT_SECONDS)
    ranks[2].begin("grow", 3, 2, unique_id)
    assert [rank.answer() for rank in ranks] == ["ok"] * 3


def test_nobody_keeps_listening_for_the_ids_of_a_scalable_set_up(start):
    ranks = start("aa")
    ids = [rank.do("make") for rank in ranks]
    eventually(lambda: all("allfold-listen" in rank.threads() for rank in ranks))
    for number, rank in enumerate(ranks):
        rank.begin("join_scalable", 2, number, *ids)
    assert [rank.answer() for rank in ranks] == ["ok"] * 2
    eventually(lambda: all("allfold-listen" not in rank.threads() for rank in ranks))
