"""Reductions over parts, laid out in blocks like those of batch.py."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conformance import fused, oracle, samples
from conformance.batch import COLLECTIVES, Block, Span, piece_counts
from conformance.operators import operator_of

#: The types that share float32 as their accumulator.
CONVERTIBLE = tuple(name for name in oracle.FLOATS if name != "float64")


def deal(total: int, ranks: int, *keys: int) -> list[int]:
    """Each rank's number of parts. Some dealings are even, and some leave most ranks with none."""
    style, *words = (int(word >> 8) for word in samples.random_words(ranks + 1, total, *keys))
    if style % 4 == 0:
        return [(total + ranks - 1 - rank) // ranks for rank in range(ranks)]
    cuts = [word % (total + 1) for word in words[: ranks - 1]]
    if style % 4 == 1:
        cuts = [words[word % 2] % (total + 1) if word % 3 else 0 for word in words[: ranks - 1]]
    return [end - start for start, end in itertools.pairwise([0, *sorted(cuts), total])]


@functools.lru_cache(32)
def _inputs(type_name, total, count):
    return samples.inputs(type_name, total, count)


@dataclass(frozen=True)
class PartsProblem:
    """The parts, who has them, and the result that the contract demands."""

    type_name: str
    op: str
    inputs: Sequence[np.ndarray]
    parts: list[int]
    #: By rank.
    scalars: Sequence[float]
    expected: np.ndarray

    @classmethod
    def of(cls, type_name, op, parts, count, output_name=None, same_scalar=False, **oracle_options):
        inputs = _inputs(type_name, sum(parts), count)
        scalars = samples.scalars(type_name, len(parts))
        scalars = scalars[:1] * len(parts) if same_scalar else scalars
        of_parts = [scalar for scalar, own in zip(scalars, parts, strict=True) for _ in range(own)]
        output = oracle.DTYPES[output_name or type_name]
        expected = oracle.reduce(inputs, op, of_parts, output=output, **oracle_options)
        return cls(type_name, op, inputs, parts, scalars, expected)

    def resized(self, count: int) -> "PartsProblem":
        *inputs, expected = (np.resize(array, count) for array in (*self.inputs, self.expected))
        return dataclasses.replace(self, inputs=inputs, expected=expected)


@dataclass(frozen=True)
class PartsStep:
    """One rank's share of one call."""

    kind: str
    type_name: str
    output_dtype: np.dtype
    op: str
    scalar: float
    root: int
    counts: list[int]
    parts: list[int]
    length: int
    accumulates: bool
    send: Span
    recv: Span
    collective = "parts"

    def __str__(self):
        how = "accumulated " if self.accumulates else ""
        shape = f"{self.parts} x {self.length} x {self.type_name} to {self.output_dtype}"
        return f"{how}{self.kind}({shape}, {self.op})"

    def hashed(self) -> list[tuple[np.dtype, Span]]:
        return [(self.output_dtype, self.recv)] if self.kind == "all_reduce" else []

    def call(self, comm, place, stream) -> None:
        dtype = oracle.DTYPES[self.type_name]
        recv = place.view(self.output_dtype, self.recv.count, self.recv.offset)
        op = operator_of(comm, self.op, self.scalar)
        if self.accumulates:
            # A graph needs it for as long as it may be replayed.
            caller = place.accumulators.get(self.send)
            if caller is None:
                caller = comm.accumulator(self.length, dtype, op, parts=self.parts)
                place.accumulators[self.send] = caller
            for index in range(self.parts[comm.rank]):
                offset = self.send.offset + index * self.length * dtype.itemsize
                caller.add(place.view(dtype, self.length, offset), stream=stream)
            arguments, options = [recv], {"stream": stream}
        else:
            caller = comm
            arguments = [place.view(dtype, self.send.count, self.send.offset), recv, op]
            options = {"parts": self.parts, "stream": stream}
        if self.kind == "all_reduce":
            caller.allreduce(*arguments, **options)
        elif self.kind == "reduce":
            caller.reduce(*arguments, self.root, **options)
        else:
            counts = self.counts if self.kind.startswith("uneven") else None
            caller.reduce_scatter(*arguments, counts=counts, **options)


class PartsBlock(Block):
    def _plan(self, number, problem, collective, shift):
        ranks = len(problem.parts)
        size, output_size = problem.inputs[0].itemsize, problem.expected.itemsize
        length = len(problem.expected)
        counts = piece_counts(collective, length, ranks)
        start, result = 0, problem.expected
        if collective.endswith("scatter"):
            length, start = sum(counts), sum(counts[: self.rank])
            result = result[start : start + counts[self.rank]]
        first = sum(problem.parts[: self.rank])
        own = [part[:length] for part in problem.inputs[first:][: problem.parts[self.rank]]]

        dice = int(samples.random_words(1, number, ranks, self.rank)[0])
        send = self._reserve(len(own) * length, size, dice % 9 if shift is None else shift)
        if (dice >> 8) % 3 == 0 and own and result.dtype == own[0].dtype:
            recv = Span(send.offset + start * size, len(result))
        else:
            elements = (dice >> 16) % 9 if shift is None else shift
            recv = self._reserve(len(result), output_size, elements)
        root = number // len(COLLECTIVES) % ranks
        step = PartsStep(
            collective, problem.type_name, result.dtype, problem.op, problem.scalars[self.rank],
            root, counts, problem.parts, length, (dice >> 24) % 3 == 0, send, recv,
        )  # fmt: skip
        results = [] if collective == "reduce" and self.rank != root else [(recv, result)]
        return step, [(send, np.concatenate(own))] if own else [], results


def lay_out(
    problems: Sequence[PartsProblem], collectives: Sequence[str] = COLLECTIVES
) -> list[PartsBlock]:
    """A block for each rank.

    A third of the ranks, chosen anew in each call, use an accumulator. Half of the problems have
    their buffers on cache lines.
    """
    dice = samples.random_words(len(problems), len(problems[0].parts)) >> 8
    calls = [
        (each, collective, 0 if die % 2 == 0 else None)
        for each, die in zip(problems, dice, strict=True)
        for collective in collectives
    ]
    return [PartsBlock(rank, calls) for rank in range(len(problems[0].parts))]


def every_pair(ranks: int, total: int | None, count: int, seed: int = 0) -> list[PartsProblem]:
    """Every type with every operator, and then each float with each other type of output.

    Each has a dealing of its own, of `total` parts or else of 1 to 40. With a `total`, the results
    do not depend on `ranks`.
    """
    triples = [(name, op, name) for name, op in oracle.PAIRS]
    conversions = list(itertools.permutations(CONVERTIBLE, 2))
    for turn, (name, output) in enumerate(conversions):
        others = oracle.ops_for(name)[1:]
        triples += [(name, "sum", output), (name, others[turn % len(others)], output)]
    totals = samples.random_words(len(triples), ranks, seed) >> 8
    return [
        PartsProblem.of(
            name, op, deal(total or 1 + int(die % 40) // (1 + turn % 4), ranks, turn, seed),
            count, output, same_scalar=total is not None,
        )
        for turn, ((name, op, output), die) in enumerate(zip(triples, totals, strict=True))
    ]  # fmt: skip


def edges(ranks: int) -> list[PartsProblem]:
    """One part in all, one on each rank, the most parts, and no elements."""
    problems = []
    for name, op, output in [
        ("bfloat16", "sum", "bfloat16"),
        ("bfloat16", "avg", "float32"),
        ("float32", "max", "float16"),
        ("float8_e5m2", "premul_sum", "float8_e5m2"),
        ("bool", "bit_xor", "bool"),
        ("int64", "avg", "int64"),
    ]:
        dealings = [[0] * (ranks - 1) + [1], [1] + [0] * (ranks - 1), [1] * ranks, [2] * ranks]
        problems += [PartsProblem.of(name, op, parts, 203, output) for parts in dealings]
        problems.append(PartsProblem.of(name, op, deal(7, ranks, len(problems)), 0, output))
    problems.append(PartsProblem.of("bfloat16", "avg", deal(4096, ranks, 1), 24, "float32"))
    problems.append(PartsProblem.of("int8", "avg", deal(4095, ranks, 2), 11))
    return problems


def short_sums(ranks: int) -> list[PartsProblem]:
    """Each rank has one subtree, and the lengths are whole vectors, as in decode."""
    types = ("bfloat16", "float16", "float32")
    cases = itertools.product(types, (1, 2, 8, 16), ("sum", "avg"))
    return [
        PartsProblem.of(name, op, [own] * (ranks - 1) + [own - turn % 3 * own // 4], 328, output)
        .resized((8, 328, 4096, 20_000)[turn // 2 % 3 + turn % 2])
        for turn, (name, own, op) in enumerate(cases)
        for output in (name, CONVERTIBLE[turn % 5])
    ]  # fmt: skip


def long_calls(ranks: int, count: int = 300_008) -> list[PartsProblem]:
    """Each takes several rounds."""
    uneven = [5, 0, 3, 1] * ranks
    return [
        PartsProblem.of("bfloat16", "sum", [2] * ranks, 1003).resized(count),
        PartsProblem.of("float32", "avg", uneven[:ranks], 1003, "bfloat16").resized(count + 3),
        PartsProblem.of("float16", "sum", deal(11, ranks, 3), 1003, "float32").resized(count),
    ]


def norms(ranks: int, total: int, shapes: Sequence[tuple[int, int]]) -> list[fused.NormBlock]:
    """Fused calls of each (rows, length), in which the types and the variants take turns."""
    types = [(name, name) for name in fused.TYPES]
    types += [("float32", "bfloat16"), ("bfloat16", "float32"), ("float16", "bfloat16")]
    problems = []
    for turn, ((rows, length), (name, sum_name)) in enumerate(itertools.product(shapes, types)):
        distinct = min(max(rows, 1), samples.ROW_KINDS)
        *inputs, _ = samples.rows(name, total, distinct, length)
        residual = samples.rows(sum_name, 1, distinct, length)[-1]
        weight = samples.weight(sum_name, length)
        problem = fused.NormProblem.of(sum_name, fused.VARIANTS[turn % 7], inputs, weight, residual)
        problems.append(dataclasses.replace(problem, parts=deal(total, ranks, turn)).resized(rows))
    return fused.lay_out(problems)
