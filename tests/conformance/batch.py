"""Many reductions laid out in one block of memory for each rank, with what it must hold afterwards.

Comparing whole blocks also shows a write past a buffer, into an input, or on a rank that gets no
result.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from conformance import oracle, samples

COLLECTIVES = ("all_reduce", "reduce", "reduce_scatter", "uneven_reduce_scatter")
POISON = 0xA5
GUARD_BYTES = 32


@dataclass(frozen=True)
class Problem:
    """Each rank's input, and the result that the contract demands."""

    type_name: str
    op: str
    inputs: Sequence[np.ndarray]
    scalars: Sequence[float]
    expected: np.ndarray

    @classmethod
    def of(cls, type_name: str, op: str, inputs: Sequence[np.ndarray]) -> "Problem":
        scalars = samples.scalars(type_name, len(inputs))
        return cls(type_name, op, inputs, scalars, oracle.reduce(inputs, op, scalars))

    def resized(self, count: int) -> "Problem":
        """The same elements, repeated or cut short."""
        *inputs, expected = (np.resize(array, count) for array in (*self.inputs, self.expected))
        return Problem(self.type_name, self.op, inputs, self.scalars, expected)


@dataclass(frozen=True)
class Span:
    offset: int
    count: int


@dataclass(frozen=True)
class Step:
    """One rank's part in one call."""

    collective: str
    type_name: str
    op: str
    scalar: float
    root: int
    counts: list[int]
    send: Span
    recv: Span

    def __str__(self):
        return f"{self.collective}({self.send.count} x {self.type_name}, {self.op})"

    def hashed(self) -> list[tuple[np.dtype, Span]]:
        """The results that the stored hashes cover."""
        is_whole = self.collective == "all_reduce"
        return [(oracle.DTYPES[self.type_name], self.recv)] if is_whole else []


def piece_counts(collective: str, count: int, ranks: int) -> list[int]:
    """How a reduce-scatter divides `count` elements. Uneven pieces grow with the rank."""
    if collective == "reduce_scatter":
        return [count // ranks] * ranks
    ends = [count * rank**3 // ranks**3 for rank in range(ranks + 1)]
    return [end - start for start, end in itertools.pairwise(ends)]


class Block:
    """One rank's steps, and its memory `before` and `after` them."""

    def __init__(self, rank: int, calls: Iterable[tuple]):
        """Each of `calls` has the arguments of `_plan`."""
        self.rank = rank
        self.steps = []
        self._size = GUARD_BYTES
        inputs, results = [], []
        for number, call in enumerate(calls):
            step, step_inputs, step_results = self._plan(number, *call)
            self.steps.append(step)
            inputs += step_inputs
            results += step_results
        self.before = _paint(np.full(self._size, POISON, np.uint8), inputs)
        self.after = _paint(self.before.copy(), results)

    def verify(self, memory: np.ndarray, context: object) -> None:
        if np.array_equal(memory, self.after):
            return
        wrong = np.flatnonzero(memory != self.after)
        first = wrong[0]
        step = next(
            (step for step in reversed(self.steps) if step.send.offset - GUARD_BYTES <= first),
        )
        raise AssertionError(
            f"{context}: rank {self.rank} has {wrong.size} wrong bytes. The first is "
            f"{first - step.recv.offset} bytes into the output of {step}: "
            f"{memory[first]:#04x}, not {self.after[first]:#04x}"
        )

    def _plan(self, number, problem, collective, shift):
        """A step, and what its spans hold before and after it."""
        ranks = len(problem.inputs)
        size = problem.expected.itemsize
        count = len(problem.expected)
        counts = piece_counts(collective, count, ranks)
        start = 0
        result = problem.expected
        if collective.endswith("scatter"):
            count = sum(counts)
            start = sum(counts[: self.rank])
            result = result[start : start + counts[self.rank]]

        # Every mix of alignments and of in and out of place comes up, differently on each rank.
        dice = int(samples.random_words(1, number, ranks, self.rank)[0])
        send = self._reserve(count, size, dice % 9 if shift is None else shift)
        if (dice >> 8) % 3 == 0:
            recv = Span(send.offset + start * size, len(result))
        else:
            recv = self._reserve(len(result), size, (dice >> 16) % 9 if shift is None else shift)
        root = number // len(COLLECTIVES) % ranks
        scalar = problem.scalars[self.rank]
        step = Step(collective, problem.type_name, problem.op, scalar, root, counts, send, recv)
        results = [] if collective == "reduce" and self.rank != root else [(recv, result)]
        return step, [(send, problem.inputs[self.rank][:count])], results

    def _reserve(self, count, size, shift):
        offset = -(-self._size // 64) * 64 + shift * size
        self._size = offset + count * size + GUARD_BYTES
        return Span(offset, count)


def _paint(memory, pieces):
    for span, values in pieces:
        memory[span.offset : span.offset + values.nbytes] = values.view(np.uint8)
    return memory


def lay_out(
    problems: Sequence[Problem], collectives: Sequence[str] = COLLECTIVES, shift: int | None = None
) -> list[Block]:
    """A block for each rank. `shift` puts every buffer so many elements past a cache line."""
    calls = list(itertools.product(problems, collectives, [shift]))
    return [Block(rank, calls) for rank in range(len(problems[0].inputs))]
