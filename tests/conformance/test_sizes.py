"""A result depends on neither the size of the message nor an element's place in it."""

import pytest

import allfold
from conformance import memory, runner, samples
from conformance.batch import Problem, lay_out


def row(type_name, op, ranks):
    """Its length is prime, so that repeating it puts each element at every alignment."""
    return Problem.of(type_name, op, samples.inputs(type_name, ranks, 331))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_short_length(ranks, device):
    rows = [row("float8_e5m2", "avg", ranks), row("float32", "sum", ranks)]
    problems = [each.resized(count) for each in rows for count in range(1, 140)]
    runner.check(lay_out(problems), device)


@pytest.mark.parametrize("placement", runner.PLACEMENTS)
def test_one_row_around_every_power_of_two(placement, device):
    base = row("bfloat16", "sum", 4)
    problems = [base.resized(2**power + extra) for power in range(1, 19) for extra in (-1, 0, 1)]
    runner.check(lay_out(problems), device, placement, runner.every_path(device, every_set=False))


def test_one_row_in_the_longest_message(device):
    blocks = lay_out([row("bfloat16", "sum", 3).resized(2**24)], ["all_reduce"])
    runner.check(blocks, device, paths=runner.every_path(device, every_set=False))


@pytest.mark.parametrize("ranks", [3, 5, 7, 8])
def test_a_count_that_no_rank_count_divides(ranks, device):
    blocks = lay_out([row("float32", "sum", ranks).resized(10_556_587)], ["all_reduce"])
    runner.check(blocks, device, paths=[{}, {"protocol": "simple"}])


@pytest.mark.parametrize("count", [2**15 + 1, 2**15 + 17, 3 * 2**15 - 1, 2**20 + 40_001])
def test_two_ranks_that_stage_steps_of_unequal_length(count, device):
    blocks = lay_out([row("float32", "sum", 2).resized(count)])
    runner.check(blocks, device, paths=[{"protocol": "simple"}])


@pytest.mark.parametrize("ranks", [5, 7, 16])
def test_fewer_elements_than_ranks(ranks, device):
    base = row("float32", "avg", ranks)
    problems = [base.resized(count) for count in range(1, ranks)]
    runner.check(lay_out(problems), device, paths=runner.every_path(device, every_set=False))


@pytest.mark.parametrize("count", [1, 331, 100_003])
def test_reduce_scatter_then_all_gather_is_all_reduce(count, device):
    problem = row("bfloat16", "sum", 5).resized(5 * count)
    dtype = problem.expected.dtype
    places = [memory.allocate(problem.expected.nbytes, device) for _ in range(5)]
    for place, values in zip(places, problem.inputs, strict=True):
        place.write(values)
    whole = [place.view(dtype, 5 * count, 0) for place in places]
    own = [place.view(dtype, count, 2 * count * rank) for rank, place in enumerate(places)]
    with runner.local_ranks(5, device) as ranks:
        ranks.call(lambda c, s: c.reduce_scatter(whole[c.rank], own[c.rank], allfold.SUM, stream=s))
        ranks.call(lambda c, s: c.allgather(own[c.rank], whole[c.rank], stream=s))
        ranks.synchronize()
    for place in places:
        assert place.read(problem.expected.nbytes).tobytes() == problem.expected.tobytes()
