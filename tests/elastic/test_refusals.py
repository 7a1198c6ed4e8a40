"""What cannot give one result is refused, with its cause."""

import pytest
import torch
from torch import nn

import allfold
from allfold.torch import ElasticTrainer

from .jobs import errors
from .training import Training


def make(model=None, **options):
    model = nn.Linear(2, 2) if model is None else model
    optimizer = options.pop("optimizer", None) or torch.optim.SGD(model.parameters(), 0.1)
    return ElasticTrainer(model, optimizer, **{"micro_batches": 2} | options)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


OTHER_OPTIMIZER = torch.optim.SGD(nn.Linear(3, 1).parameters(), 0.1)
PLATEAU = torch.optim.lr_scheduler.ReduceLROnPlateau(OTHER_OPTIMIZER)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"micro_batches": 0}, "micro_batches is 0, not a whole number from 1 to 4096"),
        ({"micro_batches": 2.0}, "micro_batches is 2.0"),
        ({"threads": 0}, "threads is 0"),
        ({"seed": None}, "seed is None"),
        ({"step": -1}, "step is -1"),
        ({"timeout": "soon"}, "timeout is 'soon'"),
        ({"max_grad_norm": float("nan")}, "max_grad_norm is nan"),
        ({"stateful": [1]}, "has no state_dict"),
        ({"stateful": [Holder(Holder(1))]}, r"\['value'\] cannot be sent .*it needs .*Holder"),
        ({"stateful": [Holder(lambda: 1)]}, r"\['value'\] cannot be sent"),
        ({"scheduler": PLATEAU}, "pass it in stateful"),
        ({"optimizer": "adam"}, "optimizer is of type str"),
        ({"optimizer": OTHER_OPTIMIZER}, "that is not model's"),
        ({"model": nn.SyncBatchNorm(2)}, "SyncBatchNorm, whose result follows"),
        ({"model": nn.LazyLinear(2)}, "weight has no shape yet"),
        ({"model": nn.Linear(2, 2, dtype=torch.complex64)}, "weight is torch.complex64"),
        ({"model": nn.Linear(2, 2, device="meta")}, "on one device, but are on meta"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(allfold.InvalidArgumentError, match=message):
        make(**arguments)
    assert not torch.are_deterministic_algorithms_enabled()


class GrowingCache(nn.Embedding):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("cache", None)

    def forward(self, tokens):
        self.cache = torch.ones(len(tokens))
        return super().forward(tokens)


class Changing(nn.Embedding):
    def __init__(self, change):
        super().__init__(4, 2)
        self.calls = 0
        self.register_forward_pre_hook(lambda *_: (change(self), None)[1])

    def get_extra_state(self):
        return self.calls


@pytest.mark.parametrize(
    ("model", "summarize", "message"),
    [
        (nn.Embedding(4, 2, max_norm=0.1), torch.sum, "changed the parameter weight"),
        (Changing(lambda own: own.weight.data.mul_(0.9)), torch.sum, "the parameter weight"),
        (Changing(lambda own: setattr(own, "calls", 1)), torch.sum, "extra state"),
        (Changing(lambda own: own.register_buffer("new", torch.ones(1))), torch.sum, "has gained"),
        (nn.Embedding(4, 2, sparse=True), torch.sum, "sparse=False"),
        (GrowingCache(), torch.sum, r"cache changed from None to \(3,\)"),
        (nn.Embedding(4, 2), torch.sin, r"a scalar tensor, not \(3, 2\)"),
    ],
)
def test_a_step_that_cannot_be_repeated_closes_the_trainer(model, summarize, message):
    def loss_of(step, micro_batch):
        return summarize(model(torch.arange(3)))

    trainer = make(model)
    with pytest.raises(allfold.UsageError, match=message):
        next(trainer.run(loss_of, 1))
    with pytest.raises(allfold.UsageError, match="closed"):
        next(trainer.run(loss_of, 1))


def test_a_later_group_of_parameters_must_be_the_models():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with make(model, optimizer=optimizer) as trainer:
        optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})
        with pytest.raises(allfold.InvalidArgumentError, match="that is not model's"):
            next(trainer.run(lambda *_: model.bias.sum(), 1))


def differ_in_micro_batches(_pipe):
    Training(micro_batches=2 + allfold.init(device="cpu").rank).trainer()


def test_ranks_with_different_settings_do_not_start():
    for error in errors("aa", differ_in_micro_batches):
        assert isinstance(error, allfold.MismatchError)
        assert "micro_batches: rank 0 has 2, and rank 1 has 3" in str(error)


def change_rank_1(_pipe, change):
    training = Training()
    with training.trainer() as trainer:
        for _ in trainer.run(training.loss_of, 4):
            if trainer.rank == 1 and change == "mode":
                training.model.eval()
            elif trainer.rank == 1:
                training.model.never.bias.data += 1


@pytest.mark.parametrize(("change", "step"), [("mode", 1), ("weights", 3)])
def test_a_loop_that_treats_one_rank_differently_is_noticed(change, step):
    for error in errors("aa", change_rank_1, change):
        assert isinstance(error, allfold.MismatchError)
        assert str(error).startswith(f"step {step}: rank 0 and rank 1 differ")
