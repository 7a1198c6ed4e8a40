"""The oracle follows the manual, and the samples can tell a wrong reduction from a right one."""

import functools

import numpy as np
import pytest

from conformance import fused, golden, oracle, samples

INFINITY = float("inf")
EXAMPLES = [
    ("bfloat16", "sum", [256, 1, 1], 0x4381),
    ("float16", "sum", [2048, 1, 1], 0x6801),
    ("float32", "sum", [1e8, 1, -1e8, 1], 0),
    ("float8_e4m3", "sum", [448, 448, -448], 0x7E),
    ("float8_e4m3", "prod", [448, -448], 0xFE),
    ("float8_e5m2", "sum", [57344, 57344], 0x7B),
    ("float8_e5m2", "sum", [INFINITY, 1], 0x7C),
    ("float8_e5m2", "sum", [INFINITY, -INFINITY], 0x7F),
    ("float16", "avg", [65504] * 3, 0x7BFF),
    ("float16", "avg", [2**-24] * 3, 0x0001),
    ("float16", "min", [0.0, -0.0], 0x8000),
    ("float16", "max", [-0.0, 0.0], 0),
    ("float64", "max", [INFINITY, -float("nan"), 1], 2**63 - 1),
    ("int32", "avg", [10, 20, 31], 20),
    ("int32", "avg", [-7, 0, 0], 2**32 - 2),
    ("int64", "avg", [2**53 + 1] * 3, 2**53 + 1),
    ("int8", "avg", [-128] + [0] * 127, 0xFF),
]


@pytest.mark.parametrize(("type_name", "op", "values", "expected"), EXAMPLES)
def test_worked_example(type_name, op, values, expected):
    inputs = [np.array([value], oracle.DTYPES[type_name]) for value in values]
    assert oracle.bits(oracle.reduce(inputs, op)).tolist() == [expected]


def left_to_right(values, combine):
    return functools.reduce(combine, values)


def right_to_left(values, combine):
    return functools.reduce(combine, reversed(values))


def equal_halves(values, combine):
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(equal_halves(values[:half], combine), equal_halves(values[half:], combine))


def rotated(values, combine):
    return oracle.tree([*values[1:], values[0]], combine)


# Fewer than 37 e4m3 values add up exactly in float32, so their order cannot matter.
@pytest.mark.parametrize("type_name", [name for name in oracle.FLOATS if name != "float8_e4m3"])
@pytest.mark.parametrize(
    ("wrong_order", "rank_counts"),
    [
        (left_to_right, [4, 5, 6, 7, 8, 9, 16]),
        (right_to_left, [3, 4, 5, 6, 7, 8, 9, 16]),
        (equal_halves, [3, 5, 6, 7, 9]),
        (rotated, [3, 4, 5, 6, 7, 8, 9, 16]),
    ],
)
def test_samples_expose_a_wrong_order(type_name, wrong_order, rank_counts):
    for ranks in rank_counts:
        inputs = samples.inputs(type_name, ranks, 331)
        right = oracle.bits(oracle.reduce(inputs, "sum"))
        wrong = oracle.bits(oracle.reduce(inputs, "sum", fold=wrong_order))
        assert np.count_nonzero(right != wrong) >= 3, f"{ranks} ranks"


@pytest.mark.parametrize("type_name", ["float8_e4m3", "float8_e5m2", "float16", "bfloat16"])
def test_samples_expose_rounding_at_each_hop(type_name):
    inputs = samples.inputs(type_name, 3, 331)
    hop_by_hop = oracle.tree(inputs, lambda a, b: oracle.reduce([a, b], "sum"))
    assert (
        np.count_nonzero(oracle.bits(hop_by_hop) != oracle.bits(oracle.reduce(inputs, "sum"))) >= 3
    )


@pytest.mark.parametrize("ranks", golden.RANK_COUNTS)
def test_the_oracle_gives_the_stored_hashes(ranks):
    block = golden.blocks(ranks)[0]
    assert golden.hashes(block, block.after) == golden.stored_hashes(ranks)
    block = golden.fused_blocks(ranks)[0]
    assert golden.hashes(block, block.after) == golden.stored_hashes(ranks, of_fused=True)


def test_the_fast_tree_is_the_tree():
    for count in range(1, 70):
        names = np.array([str(index) for index in range(count)], object)[:, None]
        fast, plain = (
            fold(names, lambda a, b: "(" + a + "+" + b + ")")
            for fold in (oracle.tree_of_rows, oracle.tree)
        )
        assert fast == plain


@pytest.mark.parametrize("type_name", fused.TYPES)
def test_a_row_worked_by_hand(type_name):
    def row(*values):
        return np.array([values], oracle.DTYPES[type_name])

    # The squares' mean is 15, so with this eps the factor is 1/4.
    inputs, weight = [row(1, 1, -4, 0), row(1, 2, -1, 0)], row(1, 0, 3, -2)[0]
    output, residual = oracle.rms_norm(inputs, weight, 1.0, row(-1, 0, 0, 5), weight_offset=1)
    assert residual.tolist() == [[1, 3, -5, 5]]
    assert output.tolist() == [[0.5, 0.75, -5, -1.25]]
    assert oracle.row_scales(output) == np.float32(5) / np.float32(448)
    assert oracle.quantize(output, oracle.row_scales(output)).tolist() == [[44, 64, -448, -112]]
    assert oracle.row_scales(row(0, -0.0)) == 2.0**-126
    assert oracle.bits(oracle.row_scales(row(INFINITY, -float("nan")))) == 0x7FFF_FFFF
