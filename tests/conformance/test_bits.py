"""Every type and operator gives the oracle's bits, and the stored hashes, on every path."""

import numpy as np
import pytest

from conformance import golden, oracle, runner, samples
from conformance.batch import Problem, lay_out
from conformance.test_oracle import EXAMPLES, left_to_right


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


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_worked_examples(ranks, device):
    problems = [
        Problem.of(name, op, [np.full(5, value, oracle.DTYPES[name]) for value in values])
        for name, op, values, _ in EXAMPLES
        if len(values) == ranks
    ]
    runner.check(lay_out(problems), device)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("type_name", ["float8_e4m3", "float8_e5m2"])
def test_all_pairs_of_float8(type_name, shift, device):
    inputs = np.indices((256, 256), np.uint8).reshape(2, -1).view(oracle.DTYPES[type_name])
    problems = [Problem.of(type_name, op, list(inputs)) for op in oracle.ops_for(type_name)]
    runner.check(lay_out(problems, shift=shift), device)


@pytest.mark.parametrize("type_name", ["float8_e5m2", "float16", "bfloat16", "float32", "float64"])
def test_the_result_is_not_a_left_to_right_fold(type_name, device):
    inputs = samples.inputs(type_name, 4, golden.COUNT)
    wrong = oracle.reduce(inputs, "sum", fold=left_to_right)
    blocks = lay_out([Problem(type_name, "sum", inputs, [1] * 4, wrong)], ["all_reduce"])
    with pytest.raises(AssertionError, match="wrong bytes"):
        runner.check(blocks, device, paths=[{}])
