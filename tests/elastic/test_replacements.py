"""Who may join a running job, and what the job does about the others."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import allfold
from allfold.torch import ElasticTrainer
from allfold.torch._elastic import admission
from allfold.torch._elastic.membership import Membership

from .jobs import Job, results
from .training import Training, train


def train_and_report(pipe, options=None):
    admission._SECONDS_TO_FIND_JOB = 1
    training = Training(**options or {})
    with training.trainer() as trainer:
        size = None
        for step, loss in trainer.run(training.loss_of, 10**6):
            training.after_step(step, loss)
            if trainer.nranks != size:
                size = trainer.nranks
                pipe.send((f"{size} ranks", (step, (loss, training.hash()))))
            time.sleep(0.05)


def expect_job_of(size, ranks):
    """They next report `size` ranks, and the step that one rank would have made."""
    ((step, outcome),) = {rank.await_message(f"{size} ranks") for rank in ranks}
    assert outcome == results("a", train, step + 1)[0][step]


def test_strangers_are_turned_away_and_delay_nobody():
    with Job("ab", train_and_report) as job, contextlib.ExitStack() as strays:
        old = list(job.ranks)
        expect_job_of(2, old)
        for number in range(100):
            address = "127.0.0.1", int(job.variables["ALLFOLD_JOIN_PORT"])
            stray = strays.enter_context(socket.create_connection(address))
            stray.sendall(bytes(number % 2 * 100))
        refusals = [
            ("another secret", job.replace(ALLFOLD_SECRET="another")),
            ("ALLFOLD_SECRET", job.replace(ALLFOLD_SECRET="")),
            ("ALLFOLD_JOIN_PORT=port", job.replace(ALLFOLD_JOIN_PORT="port")),
            ("nothing names the job", job.replace(ALLFOLD_JOIN_PORT="", ALLFOLD_ID="")),
            ("in model: the job has", job.replace(arguments=({"width": 12},))),
            ("in threads: the job has 1", job.replace(arguments=({"threads": 2},))),
            ("algorithm one_shot", job.replace(ALLFOLD_ALGORITHM="one_shot")),
        ]
        for message, replacement in refusals:
            assert message in str(replacement.error())
        expect_job_of(3, [*old, job.replace("c")])


def test_another_jobs_replacement_finds_nothing():
    with Job("a", train_and_report) as job:
        expect_job_of(1, job.ranks)
        error = job.replace(ALLFOLD_ID=allfold.get_unique_id(local=True).hex()).error()
        assert isinstance(error, allfold.PeerLostError)
        assert "found no job" in str(error)


def fork_a_worker_and_train(pipe):
    """As a data loader does. The worker outlives its rank, until the test closes the pipe."""
    original = Training.after_step

    def after_step(self, step, loss):
        original(self, step, loss)
        if step == 0 and os.fork() == 0:
            pipe.poll(None)
            os._exit(0)

    Training.after_step = after_step
    train_and_report(pipe)


@pytest.mark.parametrize(
    ("layout", "body"), [("aa", fork_a_worker_and_train), ("ab", train_and_report)]
)
def test_a_job_outlives_all_its_first_ranks_and_leaves_no_listener(layout, body):
    with Job(layout, body) as job:
        name = admission.JobAddress(f"{job.variables['ALLFOLD_ID']} ".encode(), None)._unix_name()
        expect_job_of(2, job.ranks)
        for victim in range(2):
            job.ranks[victim].process.kill()
            expect_job_of(1, job.ranks[-1:])
            job.replace(layout[victim])
            expect_job_of(2, job.ranks[-2:])
        assert (name[1:] in Path("/proc/net/unix").read_text()) == (layout == "aa")
    assert name[1:] not in Path("/proc/net/unix").read_text()


def test_a_stopped_rank_is_dropped_and_cannot_carry_on_alone():
    with Job("aaa", train_and_report, {"timeout": 3}) as job:
        stopped, *others = job.ranks
        expect_job_of(3, job.ranks)
        os.kill(stopped.process.pid, signal.SIGSTOP)
        expect_job_of(2, others)
        os.kill(stopped.process.pid, signal.SIGCONT)
        assert isinstance(stopped.error(), allfold.PeerLostError)


def hang_if_first_to_listen(pipe, stops):
    """Rank 0 hangs in its loop, or is stopped along with its threads."""
    original = Training.after_step

    def after_step(self, step, loss):
        original(self, step, loss)
        if step == 1 and os.environ.get("ALLFOLD_RANK") == "0":
            os.kill(os.getpid(), signal.SIGSTOP) if stops else pipe.poll(None)

    Training.after_step = after_step
    if os.environ.get("ALLFOLD_RANK", "0") != "0":
        pipe.recv()
    original_listen = Membership.listen
    Membership.listen = lambda self: (original_listen(self), pipe.send(("listens", None)))
    train_and_report(pipe, {"timeout": 2})


@pytest.mark.parametrize(("layout", "stops"), [("aaa", False), ("aab", True)])
def test_a_rank_that_hangs_keeps_no_replacement_out(layout, stops):
    with Job(layout, hang_if_first_to_listen, stops) as job:
        hung, *others = job.ranks
        hung.await_message("listens")
        for rank in others:
            rank.pipe.send("start")
        expect_job_of(2, others)
        expect_job_of(3, [*others, job.replace()])


def die_before_sharing(pipe):
    if os.environ["ALLFOLD_RANK"] == "0":
        allfold.Communicator.broadcast = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    train_and_report(pipe)


def test_the_others_do_not_train_their_own_weights_if_rank_0_never_gave_its():
    with Job("aaa", die_before_sharing) as job:
        for rank in job.ranks[1:]:
            assert "before it had given another rank its state" in str(rank.error())


def lose_a_rank_in_backward(pipe):
    """Returns how many backward passes began and how many ended, and the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(512), nn.Linear(512, 512))
    began, ended = [], []
    trainer = ElasticTrainer(model, torch.optim.SGD(model.parameters(), 0.1), micro_batches=2)

    def begin(_):
        began.append(None)
        if trainer.step == 1 and trainer.nranks == 2:
            if trainer.rank == 1:
                pipe.poll(None)  # Until the test kills it.
            pipe.send(("in backward", None))
            while not trainer._members.comm.lost_ranks():
                time.sleep(0.001)

    def loss_of(step, micro_batch):
        inputs = torch.randn(4, 512, requires_grad=True)
        inputs.register_hook(ended.append)
        loss = model(inputs).square().mean()
        loss.register_hook(begin)
        return loss

    with trainer:
        list(trainer.run(loss_of, 2))
    weights = [each.numpy().tobytes() for each in model.state_dict().values()]
    return len(began), len(ended), weights


def test_a_backward_pass_is_given_up_once_a_rank_is_lost():
    ((*_, weights),) = results("a", lose_a_rank_in_backward)
    with Job("aa", lose_a_rank_in_backward) as job:
        job.ranks[0].await_message("in backward")
        job.ranks[1].kill()
        assert job.ranks[0].result() == (4, 3, weights)


def lose_one_call(pipe, method):
    """Rank 2 dies after its next such call, which rank 1 takes to have failed."""
    rank, original = os.environ.get("ALLFOLD_RANK"), getattr(allfold.Communicator, method)

    def call(comm, *arguments, **keywords):
        setattr(allfold.Communicator, method, original)
        original(comm, *arguments, **keywords)
        if rank == "2":
            os.kill(os.getpid(), signal.SIGKILL)
        while not comm.lost_ranks():
            time.sleep(0.001)
        raise allfold.PeerLostError("rank 2 died", [2])

    if rank in ("1", "2"):
        setattr(allfold.Communicator, method, call)
    train_and_report(pipe)


def test_a_rank_finishes_a_step_that_another_has_finished():
    with Job("aaa", lose_one_call, "barrier") as job:
        ahead, behind, _ = job.ranks
        assert ahead.await_message("3 ranks") == behind.await_message("2 ranks")
        expect_job_of(2, [ahead])


def test_one_group_carries_on_if_grow_fails_on_some_ranks_only():
    with Job("aaa", lose_one_call, "grow") as job:
        expect_job_of(3, job.ranks)
        survivors, replacement = job.ranks[:2], job.replace()
        expect_job_of(2, survivors)
        expect_job_of(3, [*survivors, replacement])
