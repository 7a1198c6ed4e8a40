"""Trains with DDP in bfloat16, and prints the weights' hash and whether UCX was used."""

import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

import allfold.torch  # noqa: F401

dist.init_process_group("allfold")
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 8))
model = torch.nn.parallel.DistributedDataParallel(layers.bfloat16())
torch.manual_seed(1 + dist.get_rank())
for _ in range(10):
    model(torch.randn(16, 64).bfloat16()).square().sum().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    model.zero_grad()
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().view(torch.int16)
used_ucx = "libucp.so" in Path("/proc/self/maps").read_text()
os.write(1, f"{hashlib.sha256(weights.numpy()).hexdigest()} {used_ucx}\n".encode())
dist.destroy_process_group()
