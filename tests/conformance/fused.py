"""All-reduces with RMSNorm, laid out in blocks like the reductions of batch.py."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conformance import oracle, samples
from conformance.batch import Block, Span

TYPES = ("bfloat16", "float16", "float32")
FLOAT32 = oracle.DTYPES["float32"]


@dataclass(frozen=True)
class Variant:
    has_residual: bool
    eps: float
    weight_offset: float
    #: Of a float8 output: "number", "memory" or "rows".
    scaling: str | None = None
    scale: float = 1.0


VARIANTS = (
    Variant(True, 1e-6, 0.0),
    Variant(False, 1e-5, 1.0),
    Variant(True, 1e-6, 0.0, "number", 0.013),
    Variant(True, 0.0, 1.0, "rows"),
    Variant(False, 1e-6, -0.3, "memory", 3.7),
    Variant(False, 0.0, 0.0, "rows"),
    Variant(True, 0.0, 0.0),
)


@dataclass(frozen=True)
class NormProblem:
    """Each rank's input and, by the names of the arguments, what the others hold on every rank."""

    type_name: str
    variant: Variant
    inputs: Sequence[np.ndarray]
    before: dict[str, np.ndarray]
    after: dict[str, np.ndarray]
    #: If given, the inputs are parts, of which each rank has this many.
    parts: list[int] | None = None

    @property
    def ranks(self) -> int:
        return len(self.parts or self.inputs)

    def input_of(self, rank: int) -> np.ndarray:
        if self.parts is None:
            return self.inputs[rank]
        return np.array(self.inputs)[sum(self.parts[:rank]) :][: self.parts[rank]]

    @classmethod
    def of(cls, type_name, variant, inputs, weight, residual, fold=oracle.tree_of_rows):
        before = {"weight": weight} | ({"residual": residual} if variant.has_residual else {})
        output, updated = oracle.rms_norm(
            inputs, weight, variant.eps, before.get("residual"), variant.weight_offset, fold
        )
        after = {"residual": updated} if variant.has_residual else {}
        scales = np.array([variant.scale], FLOAT32)
        if variant.scaling == "rows":
            scales = after["row_scales"] = oracle.row_scales(output)
        elif variant.scaling == "memory":
            before["scale"] = scales
        after["recvbuf"] = oracle.quantize(output, scales) if variant.scaling else output
        return cls(type_name, variant, inputs, before, after)

    def taking(self, rows: Sequence[int]) -> "NormProblem":
        """A batch of these rows, each of which must give the result that it gives here."""

        def take(arrays):
            return {
                name: array if name in ("weight", "scale") else array[rows]
                for name, array in arrays.items()
            }

        inputs = [values[rows] for values in self.inputs]
        return dataclasses.replace(
            self, inputs=inputs, before=take(self.before), after=take(self.after)
        )

    def resized(self, rows: int) -> "NormProblem":
        return self.taking(np.arange(rows) % len(self.inputs[0]))


@functools.lru_cache(8)
def _arrays(type_name, ranks, rows, length):
    *inputs, residual = samples.rows(type_name, ranks, rows, length)
    return inputs, samples.weight(type_name, length), residual


def problem(type_name: str, variant: Variant, ranks: int, rows: int, length: int) -> NormProblem:
    """Beyond one row of each kind in samples.py, the rows repeat."""
    distinct = min(max(rows, 1), samples.ROW_KINDS)
    arrays = _arrays(type_name, ranks, distinct, length)
    return NormProblem.of(type_name, variant, *arrays).resized(rows)


@dataclass(frozen=True)
class NormStep:
    """One rank's part in one call."""

    type_name: str
    variant: Variant
    #: By the names of the arguments.
    buffers: dict[str, tuple[np.dtype, Span]]
    parts: list[int] | None
    collective = "all_reduce_rms_norm"

    @property
    def send(self) -> Span:
        return self.buffers["sendbuf"][1]

    @property
    def recv(self) -> Span:
        return self.buffers["recvbuf"][1]

    def __str__(self):
        length = self.buffers["weight"][1].count
        shape = f"{self.send.count // length} x {length} x {self.type_name}"
        return f"{self.collective}({shape}, {self.variant})"

    def hashed(self) -> list[tuple[np.dtype, Span]]:
        """The results that the stored hashes cover."""
        names = ("recvbuf", "residual", "row_scales")
        return [self.buffers[name] for name in names if name in self.buffers]

    def call(self, comm, place, stream) -> None:
        arguments = {
            name: place.view(dtype, span.count, span.offset)
            for name, (dtype, span) in self.buffers.items()
        }
        if self.variant.scaling == "number":
            arguments["scale"] = self.variant.scale
        comm.allreduce_rms_norm(
            **arguments,
            eps=self.variant.eps,
            weight_offset=self.variant.weight_offset,
            parts=self.parts,
            stream=stream,
        )


class NormBlock(Block):
    def _plan(self, number, problem, shift):
        before = {"sendbuf": problem.input_of(self.rank), **problem.before}
        arrays = before | problem.after
        dice = samples.random_words(len(arrays) + 1, number, problem.ranks, self.rank) >> 8
        send, recv = arrays["sendbuf"], arrays["recvbuf"]
        is_in_place = dice[-1] % 3 == 0 and send.dtype == recv.dtype and send.size >= recv.size
        buffers = {}
        for (name, array), die in zip(arrays.items(), dice, strict=False):
            if name == "recvbuf" and is_in_place:
                buffers[name] = array.dtype, Span(buffers["sendbuf"][1].offset, array.size)
            else:
                elements = int(die) % 9 if shift is None else shift
                buffers[name] = array.dtype, self._reserve(array.size, array.itemsize, elements)
        inputs, results = (
            [(buffers[name][1], array.ravel()) for name, array in each.items()]
            for each in (before, problem.after)
        )
        return NormStep(problem.type_name, problem.variant, buffers, problem.parts), inputs, results


def lay_out(problems: Sequence[NormProblem], shifts: Sequence[int | None] = ()) -> list[NormBlock]:
    """A block for each rank.

    Each call is made once for each of `shifts`, with its buffers that many elements past a cache
    line, or anywhere for None. By default half of the calls have 0, and the others None.
    """
    dice = samples.random_words(len(problems), problems[0].ranks)
    calls = [
        (each, shift)
        for each, die in zip(problems, dice, strict=True)
        for shift in shifts or [0 if die % 2 == 0 else None]
    ]
    return [NormBlock(rank, calls) for rank in range(problems[0].ranks)]


def every_shape(ranks: int, lengths: Sequence[int]) -> list[NormProblem]:
    """No rows, one, fewer than the ranks and a number that they do not divide, of each length.

    The types and the variants take turns.
    """
    shapes = [(rows, length) for length in lengths for rows in (0, 1, ranks - 1, ranks + 1)]
    return [
        problem(TYPES[(turn + ranks) % 3], VARIANTS[(turn + ranks) % 7], ranks, *shape)
        for turn, shape in enumerate(shapes)
    ]


def long_batches(ranks: int) -> list[NormProblem]:
    """Each takes several steps on one host, and the first two several blocks across hosts."""
    return [
        problem("bfloat16", VARIANTS[0], ranks, 613, 4096),
        problem("bfloat16", VARIANTS[3], ranks, 301, 7168),
        problem("float16", VARIANTS[5], ranks, 70_001, 7),
        problem("float32", VARIANTS[6], ranks, ranks + 1, 65536),
    ]
