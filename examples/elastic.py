"""Trains to the same weights on any number of ranks, even if one is killed on the way.

    allfold run -n 1 examples/elastic.py
    allfold run -n 3 examples/elastic.py
    allfold run -n 4 --replace 1 examples/elastic.py --kill 0

The default model is a small classifier with dropout and BatchNorm. With transformers installed,
`--model distilbert/distilgpt2 --steps 12` downloads that model (350 MB) and fine-tunes it.
"""

import argparse
import hashlib
import os
import random
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from allfold.torch import ElasticTrainer

LossFunction = Callable[[int, int], torch.Tensor]


def classifier(device: torch.device) -> tuple[nn.Module, LossFunction]:
    """Tells the three arms of a spiral apart."""
    layers = [nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(64, 3)).to(device)

    def loss_of(step: int, micro_batch: int) -> torch.Tensor:
        # The trainer has seeded the generators for this step and micro-batch.
        arms, radii = torch.randint(3, (32,)), 0.1 + torch.rand(32)
        angles = 2.1 * arms + 4 * radii + 0.2 * torch.randn(32)
        points = torch.stack([radii * angles.cos(), radii * angles.sin()], dim=1)
        return nn.functional.cross_entropy(model(points.to(device)), arms.to(device))

    return model, loss_of


def language_model(name: str, device: torch.device) -> tuple[nn.Module, LossFunction]:
    """Learns this project's licence by heart."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name).to(device).train()
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = torch.tensor(tokens, device=device).unfold(0, 32, 32)

    def loss_of(step: int, micro_batch: int) -> torch.Tensor:
        row = rows[random.randrange(len(rows))][None]
        return model(row, labels=row).loss

    return model, loss_of


def hash_of(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a Hugging Face language model's name or folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--kill", type=int, metavar="RANK", help="at a random moment")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    if arguments.device == "cuda":
        local_rank = os.environ.get("ALLFOLD_LOCAL_RANK", os.environ.get("LOCAL_RANK", "0"))
        torch.cuda.set_device(int(local_rank) % torch.cuda.device_count())
    torch.manual_seed(0)
    name = arguments.model
    model, loss_of = language_model(name, device) if name else classifier(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4 if name else 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    fatal_step = random.randrange(max(arguments.steps // 4, 1))
    killer = threading.Timer(random.uniform(0, 0.02), os.kill, (os.getpid(), signal.SIGKILL))

    with ElasticTrainer(
        model, optimizer, micro_batches=8, scheduler=scheduler, max_grad_norm=1.0
    ) as trainer:
        is_victim = trainer.rank == arguments.kill and trainer.step == 0
        all_ranks = ranks = trainer.nranks
        for step, loss in trainer.run(loss_of, arguments.steps):
            if is_victim and step == fatal_step:
                killer.start()
            if trainer.rank == 0 and (trainer.nranks != ranks or trainer.step == arguments.steps):
                print(f"Step {step} on {trainer.nranks} of {all_ranks} ranks: loss {loss:.4f}")
            ranks = trainer.nranks
            if ranks < all_ranks:
                time.sleep(0.5)  # This short job would end while the replacement imports PyTorch.
        if trainer.rank == 0:
            print(f"Weights {hash_of(model)}")


if __name__ == "__main__":
    main()
