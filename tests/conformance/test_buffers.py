"""Empty, overlapping and oddly typed buffers."""

import numpy as np
import pytest

import allfold
from conformance import memory, runner, samples
from conformance.batch import Problem, lay_out

WORD = np.dtype(np.uint32)
RANKS = 3


@pytest.fixture
def ranks(device):
    with runner.local_ranks(RANKS, device) as ranks:
        yield ranks


class Words:
    """`count` different words on each rank."""

    def __init__(self, count, device):
        self.initial = [samples.random_words(count, rank).astype(WORD) for rank in range(RANKS)]
        self._places = [memory.allocate(4 * count, device) for _ in range(RANKS)]
        for place, values in zip(self._places, self.initial, strict=True):
            place.write(values)

    def part(self, comm, start, count):
        return self._places[comm.rank].view(WORD, count, 4 * start)

    def now(self):
        return [place.read(self.initial[0].nbytes).view(WORD) for place in self._places]


def assert_in_step(ranks):
    blocks = lay_out([Problem.of("float32", "sum", samples.inputs("float32", RANKS, 331))])
    for block, result in zip(blocks, runner.execute(ranks, blocks, {}), strict=True):
        block.verify(result, "afterwards")


@pytest.mark.parametrize(
    ("collective", "arguments"),
    [
        ("allreduce", [allfold.SUM]),
        ("reduce", [allfold.AVG, 1]),
        ("reduce_scatter", [allfold.SUM]),
        ("allgather", []),
        ("gather", [2]),
        ("scatter", [0]),
        ("broadcast", [1]),
        ("alltoall", []),
    ],
)
def test_no_elements_at_a_null_address(collective, arguments, ranks, device):
    null = memory.allocate(0, device, shared=True).view(WORD, 0, 0)
    ranks.call(lambda c, s: getattr(c, collective)(null, null, *arguments, stream=s))
    assert_in_step(ranks)


@pytest.mark.parametrize("idle", range(RANKS))
def test_uneven_all_to_all_in_which_one_rank_moves_nothing(idle, ranks, device):
    words = Words(200, device)
    busy = [rank for rank in range(RANKS) if rank != idle]

    def exchange(comm, stream):
        counts = [0 if idle in (comm.rank, peer) else 50 for peer in range(RANKS)]
        send, recv = (words.part(comm, start, sum(counts)) for start in (0, 100))
        comm.alltoall(send, recv, send_counts=counts, recv_counts=counts, stream=stream)

    ranks.call(exchange)
    assert_in_step(ranks)
    expected = [values.copy() for values in words.initial]
    for piece, rank in enumerate(busy):
        expected[rank][100:] = np.concatenate([words.initial[r][50 * piece :][:50] for r in busy])
    np.testing.assert_array_equal(words.now(), expected)


@pytest.mark.parametrize("count", [1, 331, 300_007])
def test_all_gather_in_place(count, ranks, device):
    words = Words(RANKS * count, device)
    ranks.call(
        lambda c, s: c.allgather(
            words.part(c, c.rank * count, count), words.part(c, 0, RANKS * count), stream=s
        )
    )
    ranks.synchronize()
    pieces = [values[rank * count :][:count] for rank, values in enumerate(words.initial)]
    np.testing.assert_array_equal(words.now(), [np.concatenate(pieces)] * RANKS)


def test_all_gather_shifted_by_one_element_is_refused(ranks, device):
    words = Words(RANKS * 10 + 1, device)
    for comm in ranks.comms:
        send, recv = words.part(comm, comm.rank * 10 + 1, 10), words.part(comm, 0, RANKS * 10)
        with pytest.raises(allfold.InvalidArgumentError, match="overlap"):
            comm.allgather(send, recv)
    np.testing.assert_array_equal(words.now(), words.initial)
    assert_in_step(ranks)


@pytest.mark.parametrize("count", [1, 331, 300_007])
def test_all_to_all_on_one_buffer(count, ranks, device):
    words = Words(RANKS * count, device)
    ranks.call(lambda c, s: c.alltoall(*[words.part(c, 0, RANKS * count)] * 2, stream=s))
    ranks.synchronize()
    transposed = np.reshape(words.initial, (RANKS, RANKS, count)).swapaxes(0, 1)
    np.testing.assert_array_equal(words.now(), transposed.reshape(RANKS, -1))


@pytest.mark.parametrize("op", [allfold.PROD, allfold.MAX])
def test_complex_numbers_are_not_taken_for_pairs_of_floats(op):
    values = np.array([1 + 2j], np.complex64)
    with allfold.init(device="cpu") as comm, pytest.raises(allfold.Error, match="complex"):
        comm.allreduce(values, values, op)
