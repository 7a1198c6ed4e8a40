"""Makes a micro-batch's arithmetic and random numbers the same on whichever rank runs it."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def seed_generators(seed: int, position: int, device: torch.device) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch for one place in the run."""
    # The CPU's generators keep 32 bits of a seed. An odd factor maps those one to one, so that no
    # two places share a stream.
    start = int.from_bytes(hashlib.sha256(b"%d" % seed).digest()[:4], "little")
    first, second, third = ((start + 3 * position + n) * 0x9E3779B1 % 2**32 for n in range(3))
    random.seed(first)
    np.random.seed(second)
    torch.default_generator.manual_seed(third)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(third)


@contextlib.contextmanager
def fixed_threads(threads: int) -> Iterator[None]:
    """A launcher sets the thread count by the rank count, and the order of sums follows it."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def deterministic_algorithms() -> Iterator[None]:
    cudnn, memory = torch.backends.cudnn, torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    before = cudnn.benchmark, memory.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    # Each rank would time the convolutions, and might choose another algorithm.
    cudnn.benchmark = False
    # The mode would also fill every new tensor, which is slow and changes no correct program.
    memory.fill_uninitialized_memory = was_on and memory.fill_uninitialized_memory
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.benchmark, memory.fill_uninitialized_memory = before
