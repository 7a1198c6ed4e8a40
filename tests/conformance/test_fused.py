"""The all-reduce with RMSNorm gives the oracle's bits, and the stored hashes, on every path."""

import numpy as np
import pytest

from conformance import fused, golden, oracle, runner, samples
from conformance.fused import VARIANTS, NormProblem, lay_out, problem
from conformance.test_oracle import equal_halves, left_to_right

LENGTHS = (1, 7, 8, 576, 4096, 7168, 8200, 16384, 65535, 65536)


def check_golden(ranks, device, placement, paths=None):
    def match_hashes(block, memory):
        assert golden.hashes(block, memory) == golden.stored_hashes(ranks, of_fused=True)

    runner.check(golden.fused_blocks(ranks), device, placement, paths, match_hashes)


def main_paths(device):
    return runner.every_path(device, every_set=False)


@pytest.mark.parametrize("ranks", golden.RANK_COUNTS)
def test_every_variant_in_one_process(ranks, device):
    check_golden(ranks, device, "one_process", runner.every_path(device, every_set=ranks <= 3))


def test_every_variant_in_separate_processes(device):
    check_golden(3, device, "processes")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "placement"), [(2, "mps"), (8, "mps"), (3, "peer_access"), (3, "host_memory")]
)
def test_every_variant_in_processes_that_run_at_once(ranks, placement):
    check_golden(ranks, "cuda:0", placement)


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_every_shape_in_one_process(ranks, device):
    runner.check(lay_out(fused.every_shape(ranks, LENGTHS)), device, paths=main_paths(device))


def test_rows_that_take_several_rounds_to_reach_their_owner():
    """On 13 ranks, a CPU rank stages less than 80 KiB for each other in a round."""
    problems = [
        problem("float32", VARIANTS[0], 13, 14, 65536),
        problem("float16", VARIANTS[3], 13, 13, 65535),
    ]
    runner.check(lay_out(problems), "cpu", paths=[{"protocol": "simple"}])


@pytest.mark.parametrize("ranks", [1, 3])
def test_long_batches_in_one_process(ranks, device):
    runner.check(lay_out(fused.long_batches(ranks)), device, paths=main_paths(device))


@pytest.mark.parametrize(
    ("device", "placement", "ranks"),
    [
        ("cpu", "processes", 2),
        ("cpu", "processes", 5),
        pytest.param("cuda:0", "mps", 4, marks=pytest.mark.gpu),
    ],
)
def test_every_shape_in_every_kind_of_memory(device, placement, ranks):
    problems = fused.every_shape(ranks, LENGTHS) + fused.long_batches(ranks)
    # Which buffers are aligned matters more on a GPU.
    blocks = lay_out(problems, [] if device == "cpu" else [0, None])
    runner.check(blocks, device, placement, [runner.EVERY_MEMORY])


@pytest.mark.parametrize("type_name", fused.TYPES)
def test_every_short_length(type_name, device):
    problems = [problem(type_name, VARIANTS[length % 7], 2, 3, length) for length in range(1, 270)]
    paths = [path for path in runner.every_path(device) if path.get("protocol") == "direct"]
    runner.check(lay_out(problems), device, paths=[{}, *paths])


@pytest.mark.parametrize("variant", [VARIANTS[0], VARIANTS[3]], ids=["bfloat16", "float8"])
def test_a_row_is_the_same_alone_and_anywhere_in_a_batch(variant, device):
    """Row 0 takes every place in a batch of 8,192, in turn with rows of every other kind."""
    rows = problem("bfloat16", variant, 3, samples.ROW_KINDS, 264)
    batches = [[row] for row in range(samples.ROW_KINDS)]
    for size in (2, 3, 4, 9, 64, 257, 8192):
        places = np.arange(size)
        others = 1 + places // 2 % (samples.ROW_KINDS - 1)
        batches += [np.where(places % 2 == parity, 0, others) for parity in (0, 1)]
    blocks = lay_out([rows.taking(batch) for batch in batches])
    runner.check(blocks, device, paths=main_paths(device))


def test_weights_that_are_special_values(device):
    problems = []
    for type_name in fused.TYPES:
        *inputs, residual = samples.rows(type_name, 2, samples.ROW_KINDS, 100)
        (weight,) = samples.inputs(type_name, 1, 100)
        with np.errstate(invalid="ignore"):
            no_nan = np.where(np.isnan(weight), np.ones_like(weight), weight)
            finite = np.where(np.isfinite(weight), weight, np.zeros_like(weight))
        for each in (weight, no_nan, finite, np.zeros_like(weight)):
            problems += [NormProblem.of(type_name, v, inputs, each, residual) for v in VARIANTS]
    runner.check(lay_out(problems), device)


def in_lanes(values, combine):
    """What a plain vector loop does: each of 16 lanes takes every 16th value."""
    return oracle.tree(
        [oracle.tree_of_rows(values[lane::16], combine) for lane in range(16)], combine
    )


@pytest.mark.parametrize("type_name", fused.TYPES)
def test_the_squares_are_summed_in_no_other_order(type_name, device):
    """In a narrow type, a factor that is off in its last bit changes few elements."""
    ordinary = [row for row in range(20 * samples.ROW_KINDS) if row % samples.ROW_KINDS < 4]
    *inputs, residual = (each[ordinary] for each in samples.rows(type_name, 2, 220, 3000))
    arguments = type_name, VARIANTS[0], inputs, samples.weight(type_name, 3000), residual
    runner.check(lay_out([NormProblem.of(*arguments)]), device)
    for wrong_order in (left_to_right, equal_halves, in_lanes):
        with pytest.raises(AssertionError, match="wrong bytes"):
            runner.check(lay_out([NormProblem.of(*arguments, wrong_order)]), device, paths=[{}])
