"""The trainer's result follows neither the number of ranks nor their placement."""

import copy

import pytest
import torch
from torch import nn

from allfold.torch import ElasticTrainer

from .jobs import results
from .training import MICRO_BATCHES, Training, train

STEPS = 8


@pytest.mark.parametrize("layout", ["aaaa", "a" * (MICRO_BATCHES + 1), "abaab"])
def test_every_loss_and_hash_is_as_on_one_rank(layout, device):
    (expected,) = results("a", train, STEPS, device)
    assert len(set(expected)) == STEPS
    assert results(layout, train, STEPS, device) == [expected] * len(layout)


def train_with_threads(_pipe, threads):
    """Its sums are long enough to be split among threads, and its matrices have own buckets."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    model[1].weight = nn.Parameter(model[1].weight.detach().t())
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with ElasticTrainer(model, optimizer, micro_batches=3, max_grad_norm=0.1) as trainer:
        steps = list(trainer.run(lambda *_: model(torch.randn(300, 512)).square().mean(), 2))
    assert torch.get_num_threads() == threads
    assert not torch.are_deterministic_algorithms_enabled()
    return steps, [each.detach().numpy().tobytes() for each in model.parameters()]


def test_the_launchers_thread_count_changes_nothing():
    assert results("aa", train_with_threads, 1) == results("a", train_with_threads, 4) * 2


def compare_with_plain_pytorch(_pipe, device):
    torch.manual_seed(0)
    layers = {name: nn.Linear(512, 512) for name in ("always", "once", "never")}
    model = nn.ModuleDict(layers | {"norm": nn.BatchNorm1d(512)}).to(device, torch.float64)
    data = torch.randn(3, 4, 8, 512, dtype=torch.float64).to(device)
    plain = copy.deepcopy(model)

    def loss_of(model, step, micro_batch):
        values = model["norm"](model["always"](data[step, micro_batch]))
        return (model["once"](values) if (step, micro_batch) == (1, 3) else values).sin().mean()

    def optimize(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.1)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    optimizer, scheduler = optimize(model)
    options = {"micro_batches": 4, "scheduler": scheduler, "max_grad_norm": 0.01}
    with ElasticTrainer(model, optimizer, **options) as trainer:
        reported = list(trainer.run(lambda *place: loss_of(model, *place), 3))

    optimizer, scheduler = optimize(plain)
    for step in range(3):
        optimizer.zero_grad()
        losses = [loss_of(plain, step, 0)]
        plain["norm"].track_running_stats = False  # Only micro-batch 0 moves the statistics.
        losses += [loss_of(plain, step, micro_batch) for micro_batch in (1, 2, 3)]
        plain["norm"].track_running_stats = True
        (loss := torch.stack(losses).mean()).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.01) > 0.01
        optimizer.step()
        scheduler.step()
        assert reported[step] == (step, pytest.approx(loss.item(), abs=1e-12))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)
    return int(model["norm"].num_batches_tracked)


def test_it_trains_as_one_process_of_plain_pytorch_does(device):
    assert results("aaa", compare_with_plain_pytorch, device) == [3] * 3


def draw_numbers(_pipe, device, seed):
    training = Training(device, seed=seed)
    drawn = []

    def loss_of(*place):
        drawn.extend(torch.randint(2**62, (1,), device=each).item() for each in {"cpu", device})
        return training.loss_of(*place)

    with training.trainer() as trainer:
        list(trainer.run(loss_of, 3))
    return drawn


def test_each_seed_step_and_micro_batch_has_random_numbers_of_its_own(device):
    drawn = [number for seed in (0, 1) for number in results("a", draw_numbers, device, seed)[0]]
    assert len(set(drawn)) == len(drawn) >= 2 * 3 * MICRO_BATCHES


def train_in_two_trainers(_pipe):
    training = Training()
    for first, ends in (0, (1, 3)), (3, (STEPS,)):
        training.options["step"] = first
        with training.trainer() as trainer:
            for end in ends:
                for step, loss in trainer.run(training.loss_of, end):
                    training.after_step(step, loss)
    return loss, training.hash()


def test_training_can_be_resumed():
    assert results("aa", train_in_two_trainers) == [results("a", train, STEPS)[0][-1]] * 2
