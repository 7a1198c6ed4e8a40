"""Every type and operator gives the oracle's bits, and the stored hashes, on every path."""

import numpy as np
import pytest

from conformance import golden, oracle, runner, samples
from conformance.batch import Problem, lay_out
from conformance.test_oracle import EXAMPLES, left_to_right

FLOAT8 = ("float8_e4m3", "float8_e5m2")


def check_golden(ranks, device, placement):
    def match_hashes(block, memory):
        assert golden.hashes(block, memory) == golden.stored_hashes(ranks)

    runner.check(golden.blocks(ranks), device, placement, inspect=match_hashes)


@pytest.mark.parametrize("ranks", golden.RANK_COUNTS)
def test_every_pair_in_one_process(ranks, device):
    check_golden(ranks, device, "one_process")


@pytest.mark.parametrize("ranks", [2, 3, 4, 9])
def test_every_pair_in_separate_processes(ranks, device):
    check_golden(ranks, device, "processes")


@pytest.mark.gpu
@pytest.mark.parametrize("placement", runner.GPU_PLACEMENTS)
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_pair_in_processes_that_run_at_once(ranks, placement):
    check_golden(ranks, "cuda:0", placement)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_worked_examples(ranks, device):
    problems = [
        Problem.of(name, op, [np.full(5, value, oracle.DTYPES[name]) for value in values])
        for name, op, values, _ in EXAMPLES
        if len(values) == ranks
    ]
    runner.check(lay_out(problems), device)


def all_pairs(type_name, ranks=2):
    """Further ranks repeat the second's value. A half fits in one round of packets on 8 ranks."""
    pairs = np.indices((256, 256), np.uint8).reshape(2, -1).view(oracle.DTYPES[type_name])
    return [
        Problem.of(type_name, op, [half[min(rank, 1)] for rank in range(ranks)])
        for op in oracle.ops_for(type_name)
        for half in np.split(pairs, 2, axis=1)
    ]


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("type_name", FLOAT8)
def test_all_pairs_of_float8(type_name, shift, device):
    runner.check(lay_out(all_pairs(type_name), shift=shift), device)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_all_pairs_of_float8_in_a_kernel_for_each_rank(ranks):
    """Each of these numbers of ranks has a packed loop of its own."""
    problems = [problem for name in FLOAT8 for problem in all_pairs(name, ranks)]
    runner.check(lay_out(problems, shift=0), "cuda:0", "mps")


@pytest.mark.parametrize("type_name", ["float8_e5m2", "float16", "bfloat16", "float32", "float64"])
def test_the_result_is_not_a_left_to_right_fold(type_name, device):
    inputs = samples.inputs(type_name, 4, golden.COUNT)
    wrong = oracle.reduce(inputs, "sum", fold=left_to_right)
    blocks = lay_out([Problem(type_name, "sum", inputs, [1] * 4, wrong)], ["all_reduce"])
    with pytest.raises(AssertionError, match="wrong bytes"):
        runner.check(blocks, device, paths=[{}])
