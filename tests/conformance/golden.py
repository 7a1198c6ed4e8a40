"""The problems whose results are stored in hashes.txt. Users keep hashes too: never change one."""

import functools
import hashlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from conformance import oracle, samples
from conformance.batch import Block, Problem, lay_out

RANK_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 16)
COUNT = 331


@functools.cache
def blocks(ranks: int) -> list[Block]:
    """Every type with every operator, in every collective that reduces."""
    inputs = {name: samples.inputs(name, ranks, COUNT) for name in oracle.DTYPES}
    return lay_out([Problem.of(name, op, inputs[name]) for name, op in oracle.PAIRS])


def hashes(block: Block, memory: np.ndarray) -> dict[str, str]:
    """For each type, the start of the SHA-256 of its all-reduce results in `memory`."""
    digests = defaultdict(hashlib.sha256)
    for step in block.steps:
        if step.collective == "all_reduce":
            size = step.recv.count * oracle.DTYPES[step.type_name].itemsize
            digests[step.type_name].update(memory[step.recv.offset :][:size])
    return {name: digest.hexdigest()[:12] for name, digest in digests.items()}


@functools.cache
def stored_hashes(ranks: int) -> dict[str, str]:
    lines = Path(__file__).with_name("hashes.txt").read_text().splitlines()
    header, *rows = (line.split() for line in lines)
    return {row[0]: row[header.index(str(ranks))] for row in rows}
