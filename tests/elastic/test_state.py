"""A replacement trains on with all of the job's state, or else leaves the job unharmed."""

import collections
import os
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import allfold
from allfold.torch import ElasticTrainer
from allfold.torch._elastic.transfer import Transfer

from .jobs import Job, results

EPOCHS, STEPS_IN_EPOCH = 6, 4
#: From this step on, the job waits for its replacement.
JOINS_AT = 9


class Scaled(nn.Linear):
    scale = np.float32(1)

    def forward(self, values):
        return super().forward(values) * float(self.scale)

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


class History:
    def __init__(self):
        self.losses = np.zeros(0)

    def state_dict(self):
        return {"losses": self.losses, "sparse": torch.eye(2).to_sparse()}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Epochs:
    """Each step and each epoch's end changes state that lies outside the weights."""

    def __init__(self):
        torch.manual_seed(0)
        self.is_new = "ALLFOLD_JOIN" in os.environ
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Scaled(4, 4))
        self.optimizer = torch.optim.SGD(self.model[2].parameters(), np.float32(0.1), momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.history = History()

    def after_step(self, step, loss):
        self.model[2].scale *= np.float32(0.99)
        self.history.losses = np.append(self.history.losses, loss)
        if step == 1:
            self.optimizer.add_param_group({"params": self.model[0].parameters()})

    def after_epoch(self, epoch):
        self.scheduler.step()
        self.model[0].bias.data *= 0.5
        if epoch == 0:
            self.optimizer.add_param_group({"params": self.model[1].parameters(), "lr": 0.01})

    def loss_of(self, step, micro_batch):
        return self.model(torch.randn(3, 4)).square().mean()


class Unsendable(Epochs):
    def after_step(self, step, loss):
        super().after_step(step, loss)
        self.history.state_dict = lambda: {"queue": collections.deque()}


class ShortOfMemory(Epochs):
    """It befalls a rank that only takes part in the broadcasts."""

    def after_step(self, step, loss):
        def fail(*_):
            raise MemoryError("no room")

        super().after_step(step, loss)
        if os.environ["ALLFOLD_RANK"] == "1":
            Transfer.tensor = fail


class Unloadable(Epochs):
    def __init__(self):
        super().__init__()
        if self.is_new:
            self.history.load_state_dict = lambda state: state["missing"]


class OtherWeights(Epochs):
    def __init__(self):
        super().__init__()
        if self.is_new:
            self.history.load_state_dict = lambda _: self.model[0].bias.data.add_(1)


class OtherRate(Epochs):
    def after_step(self, step, loss):
        super().after_step(step, loss)
        if self.is_new:
            self.optimizer.param_groups[0]["lr"] *= np.float32(2)


class OtherFrozen(Epochs):
    def after_step(self, step, loss):
        super().after_step(step, loss)
        if self.is_new:
            self.model[0].requires_grad_(False)


def train(pipe, kind, awaits_replacement):
    warnings.simplefilter("ignore")
    program = kind()
    stateful = [program.scheduler, program.history]
    with ElasticTrainer(
        program.model, program.optimizer, micro_batches=3, stateful=stateful, timeout=60
    ) as trainer:
        for epoch in range(EPOCHS):
            for step, loss in trainer.run(program.loss_of, (epoch + 1) * STEPS_IN_EPOCH):
                program.after_step(step, loss)
                if step == JOINS_AT and awaits_replacement:
                    pipe.send(("waiting", None))
                    await_replacement(trainer._members)
            program.after_epoch(epoch)
    return program.history.losses.tolist(), [each.tolist() for each in program.model.parameters()]


def await_replacement(members):
    while [1] not in members.gather_rows([members.has_replacement()]):
        time.sleep(0.01)


@pytest.fixture(scope="module")
def expected():
    return results("a", train, Epochs, False)[0]


def test_a_replacement_that_repeats_the_ends_of_past_epochs_gets_all_state(expected):
    with Job("aa", train, Epochs, True) as job:
        job.ranks[0].await_message("waiting")
        job.replace()
        assert [rank.result() for rank in job.ranks] == [expected] * 3


@pytest.mark.parametrize(
    ("layout", "kind", "error_type", "message"),
    [
        ("a", Unsendable, allfold.UsageError, "it needs collections.deque"),
        ("aa", ShortOfMemory, allfold.UsageError, "MemoryError: no room"),
        ("a", Unloadable, KeyError, "missing"),
        ("a", OtherWeights, allfold.MismatchError, "step 11: rank 0 and rank 1 differ"),
        ("aa", OtherRate, allfold.MismatchError, "step 12: rank 0 and rank 2 differ"),
        ("aa", OtherFrozen, allfold.MismatchError, "step 12: rank 0 and rank 2 differ"),
    ],
)
def test_a_replacement_that_cannot_follow_fails_alone(expected, layout, kind, error_type, message):
    with Job(layout, train, kind, True) as job:
        old = list(job.ranks)
        old[0].await_message("waiting")
        error = job.replace().error()
        assert isinstance(error, error_type)
        assert message in str(error)
        assert [rank.result() for rank in old] == [expected] * len(old)
