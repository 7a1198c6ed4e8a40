"""The problems whose results are stored in hashes.txt, fused_hashes.txt and parts_hashes.txt.

Users keep hashes too: never change one.
"""

import functools
import hashlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from conformance import fused, oracle, parts, samples
from conformance.batch import Block, Problem, lay_out

RANK_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 16)
COUNT = 331


@functools.cache
def blocks(ranks: int) -> list[Block]:
    """Every type with every operator, in every collective that reduces."""
    inputs = {name: samples.inputs(name, ranks, COUNT) for name in oracle.DTYPES}
    return lay_out([Problem.of(name, op, inputs[name]) for name, op in oracle.PAIRS])


@functools.lru_cache(1)
def fused_blocks(ranks: int) -> list[Block]:
    """Every type and variant with rows of every kind, and a few rows as long as a model's."""
    problems = []
    for name in fused.TYPES:
        for length in (1, 7, 8, 328):
            problems += [fused.problem(name, each, ranks, 12, length) for each in fused.VARIANTS]
        problems.append(fused.problem(name, fused.VARIANTS[0], ranks, 4, 4096))
        problems.append(fused.problem(name, fused.VARIANTS[3], ranks, 3, 7168))
    return fused.lay_out(problems, [0, None])


@functools.lru_cache(1)
def parts_blocks(ranks: int) -> dict[str, list[Block]]:
    """The same 13 parts, dealt out differently for each problem and each number of ranks."""
    return {
        "reductions": parts.lay_out(parts.every_pair(ranks, 13, COUNT)),
        "fused": parts.norms(ranks, 13, [(12, 7), (12, 328), (2, 4096)]),
    }


def hashes(block: Block, memory: np.ndarray) -> dict[str, str]:
    """For each type, the start of the SHA-256 of its all-reduce results in `memory`."""
    digests = defaultdict(hashlib.sha256)
    for step in block.steps:
        for dtype, span in step.hashed():
            digests[step.type_name].update(memory[span.offset :][: span.count * dtype.itemsize])
    return {name: digest.hexdigest()[:12] for name, digest in digests.items()}


@functools.cache
def _column(file: str, heading: str) -> dict[str, str]:
    lines = Path(__file__).with_name(file).read_text().splitlines()
    header, *rows = (line.split() for line in lines)
    return {row[0]: row[header.index(heading)] for row in rows if len(row) > header.index(heading)}


def stored_hashes(ranks: int, of_fused: bool = False) -> dict[str, str]:
    return _column("fused_hashes.txt" if of_fused else "hashes.txt", str(ranks))


def stored_parts_hashes(name: str) -> dict[str, str]:
    """`name` is a key of `parts_blocks`."""
    return _column("parts_hashes.txt", name)
