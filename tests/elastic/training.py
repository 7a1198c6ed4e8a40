"""A small model with everything in it that could follow the ranks, and its training."""

import hashlib
import os
import random

import numpy as np
import torch
from torch import nn

from allfold.torch import ElasticTrainer

MICRO_BATCHES = 6


class Model(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embedding = nn.Embedding(16, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.convolution = nn.Conv2d(2, 2, (2, 1)).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(width)
        self.narrow = nn.Linear(width, width, dtype=torch.bfloat16)
        self.wide = nn.Linear(width, width, dtype=torch.float64)
        self.seldom = nn.Linear(width, width)
        self.never = nn.Linear(width, width)
        self.tied = nn.Linear(width, 16, bias=False)
        self.tied.weight = self.embedding.weight
        self.register_buffer("drift", torch.zeros(width), persistent=False)
        self.register_buffer("constant", torch.ones(1).expand(width))

    def forward(self, tokens):
        values = self.frozen(self.embedding(tokens)) * self.constant
        values = values + self.convolution(values.view(len(tokens), 2, -1, 1)).mean()
        values = nn.functional.dropout(self.norm(values), 0.2) + self.drift
        self.drift = 0.9 * self.drift + 0.1 * values.detach().mean(0)
        values = (
            values + self.narrow(values.bfloat16()).float() + self.wide(values.double()).float()
        )
        if random.random() < 0.15:
            values = self.seldom(values)
        return self.tied(values)


class RunningLoss:
    """State that the loop's body keeps."""

    def __init__(self):
        self.value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Training:
    """Only rank 0 starts with the right weights and seed."""

    def __init__(self, device="cpu", width=8, **options):
        is_first = os.environ.get("ALLFOLD_RANK", "0") == "0" and "ALLFOLD_JOIN" not in os.environ
        seed = 5 if is_first else os.getpid()
        torch.manual_seed(seed)
        self.device = device
        self.model = Model(width).to(device)
        # NAdam has a float32 number for each parameter, which `load_state_dict` would round.
        self.optimizer = torch.optim.NAdam(self.model.parameters(), 0.01, weight_decay=0.01)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 50)
        self.running_loss = RunningLoss()
        self.options = {
            "micro_batches": MICRO_BATCHES,
            "scheduler": self.scheduler,
            "max_grad_norm": 0.5,
            "stateful": [self.running_loss],
            "seed": seed,
            "timeout": 60,
        } | options

    def trainer(self):
        return ElasticTrainer(self.model, self.optimizer, **self.options)

    def loss_of(self, step, micro_batch):
        tokens = torch.from_numpy(np.random.randint(16, size=4)).to(self.device)
        targets = (tokens + torch.randint(2, (4,)).to(self.device)) % 16
        return nn.functional.cross_entropy(self.model(tokens), targets)

    def after_step(self, step, loss):
        self.running_loss.value = 0.9 * self.running_loss.value + loss
        if step == 3:
            self.model.frozen.bias.requires_grad_(True)
            self.model.wide.bias.requires_grad_(False)

    def hash(self):
        digest = hashlib.sha256(repr(self.running_loss.value).encode())
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            digest.update(repr(tensor.tolist()).encode())
        return digest.hexdigest()[:16]


def train(_pipe, steps, device="cpu", width=8):
    """Each step's loss, and the hash after it."""
    training = Training(device, width)
    history = []
    with training.trainer() as trainer:
        for step, loss in trainer.run(training.loss_of, steps):
            training.after_step(step, loss)
            history.append((loss, training.hash()))
    return history
