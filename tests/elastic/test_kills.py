"""Ranks are killed at seeded moments and replaced, and every step stays as it is on one rank.

ELASTIC_KILLS is the number of kills for each placement. `scripts/test elastic` sets it to 200.
"""

import collections
import os
import random
import signal
import threading
import time

import pytest

import allfold

from .jobs import Job, messages, results
from .training import Training, train

KILLS_IN_A_JOB = 10
JOBS = -(-int(os.environ.get("ELASTIC_KILLS", KILLS_IN_A_JOB)) // KILLS_IN_A_JOB)
#: A victim dies in, or just before or after, its next call of one of these.
IN_A_STEP = ("allreduce", "barrier", "synchronize")
IN_RECOVERY = ("shrink", "allgather")
IN_A_JOIN = ("grow", "allgather", "broadcast")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def arm(method, delay):
    """With a delay of None, it dies when the call returns."""
    original = getattr(allfold.Communicator, method)

    def fatal(*arguments, **keywords):
        if delay == 0:
            die()
        if delay is not None:
            threading.Timer(delay, die).start()
        result = original(*arguments, **keywords)
        if delay is None:
            die()
        return result

    setattr(allfold.Communicator, method, fatal)


def train_until_told(pipe, device, doom=None):
    if doom:
        arm(*doom)
    training = Training(device)
    with training.trainer() as trainer:
        for step, loss in trainer.run(training.loss_of, 10**6):
            training.after_step(step, loss)
            pipe.send(("step", step, trainer.rank, trainer.nranks, (loss, training.hash())))
            while pipe.poll():
                arm(*pipe.recv())
                pipe.send(("armed",))
            # The fewer steps pass while a replacement starts, the shorter the reference is.
            time.sleep(0.005)


class Killer:
    """Kills one or two ranks, or a replacement, and waits until the job is whole again."""

    def __init__(self, job, seed, device):
        self.kills = 0
        #: What the ranks reported for each step.
        self.steps = collections.defaultdict(set)
        self._job, self._device = job, device
        self._random = random.Random(seed)
        self._size = len(job.ranks)
        self._live = list(job.ranks)
        self._places = {}
        self._armed = set()
        self._messages = messages(self._live)
        self._await_whole_job()

    def strike(self):
        by_rank = sorted(self._live, key=self._places.get)
        first = self._random.choice([by_rank[0], *by_rank])
        second = self._random.choice([rank for rank in by_rank if rank is not first])
        kind = self._random.choice(["alone", "alone", "both", "recovery", "join", "replacement"])
        if kind in ("recovery", "join"):
            # Only a recovery or a join makes these calls.
            second.pipe.send(self._doom(IN_RECOVERY if kind == "recovery" else IN_A_JOIN[:1]))
            self._await(lambda: second in self._armed)
        if kind == "both" or self._random.random() < 0.4:
            time.sleep(self._random.uniform(0, 0.02))
            for rank in (first, second) if kind == "both" else (first,):
                rank.process.kill()
        else:
            first.pipe.send(self._doom(IN_A_STEP))
        self._await(lambda: first not in self._live)
        if kind == "replacement":
            doomed = self._replace(first, self._doom(IN_A_JOIN))
            self._await(lambda: doomed not in self._live)
        self._replace(first)
        if kind in ("both", "recovery", "join"):
            self._await(lambda: second not in self._live)
            self._replace(second)
        self._await_whole_job()

    def _doom(self, methods):
        delay = self._random.choice([0, None, 10 ** self._random.uniform(-4, -1.5)])
        return self._random.choice(methods), delay

    def _replace(self, rank, doom=None):
        self._live.append(self._job.replace(rank.host, arguments=(self._device, doom)))
        return self._live[-1]

    def _await_whole_job(self):
        self._places.clear()
        whole = [(rank, self._size) for rank in range(self._size)]
        self._await(lambda: sorted(self._places.get(rank, ()) for rank in self._live) == whole)

    def _await(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, f"the ranks are at {list(self._places.values())}"
            rank, (label, *details) = next(self._messages)
            if label == "step":
                step, place, size, outcome = details
                self._places[rank] = place, size
                self.steps[step].add(outcome)
            elif label == "armed":
                self._armed.add(rank)
            else:
                assert label == "died", details[-1]
                rank.process.join()
                assert rank.process.exitcode == -signal.SIGKILL
                self._live.remove(rank)
                self.kills += 1


# On a GPU each replacement starts CUDA, and the reference repeats the steps made meanwhile.
@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(JOBS))
@pytest.mark.parametrize("placement", ["one_host", "hosts"])
def test_every_step_is_as_on_one_rank(placement, seed, device):
    layout = "aaaa" if placement == "one_host" else ("aabb", "abcd", "abab", "abbb")[seed % 4]
    with Job(layout, train_until_told, device) as job:
        killer = Killer(job, f"{placement} {seed}", device)
        while killer.kills < KILLS_IN_A_JOB:
            killer.strike()
    (expected,) = results("a", train, max(killer.steps) + 1, device)
    assert killer.steps == {step: {expected[step]} for step in killer.steps}
