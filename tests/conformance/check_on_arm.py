"""For `scripts/test arm`: the stored hashes on few paths, since emulated Python is slow."""

import platform

import pytest

import allfold
from conformance import golden, runner, test_fused, test_parts

NEON = [{"instruction_set": "neon"}]
BOTH_SETS = [*NEON, {"instruction_set": "portable"}]


def test_neon_is_the_default():
    assert platform.machine() == "aarch64"
    assert allfold.instruction_sets() == ["neon", "portable"]


@pytest.mark.parametrize("ranks", golden.RANK_COUNTS)
def test_every_pair(ranks):
    def match_hashes(block, memory):
        assert golden.hashes(block, memory) == golden.stored_hashes(ranks)

    paths = BOTH_SETS if ranks == 3 else NEON
    runner.check(golden.blocks(ranks), "cpu", "one_process", paths, match_hashes)


@pytest.mark.parametrize("ranks", golden.RANK_COUNTS)
def test_the_fused_call(ranks):
    test_fused.check_golden(ranks, "cpu", "one_process", BOTH_SETS if ranks == 3 else NEON)


def test_parts_on_three_ranks():
    test_parts.check_golden(3, "cpu", "one_process", BOTH_SETS)
