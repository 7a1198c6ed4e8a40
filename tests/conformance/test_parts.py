"""Parts give the oracle's bits however they are dealt out, and one stored hash on 1 to 9 ranks."""

import pytest

from conformance import golden, parts, runner
from conformance.parts import PartsProblem, lay_out
from conformance.test_oracle import left_to_right


def paths_of(device):
    """Parts are never zero-copy, and packets carry only a one-shot."""
    paths = [{}, *({"algorithm": each, "protocol": "simple"} for each in ("one_shot", "two_shot"))]
    return paths if device == "cpu" else [*paths, {"algorithm": "one_shot", "protocol": "ll"}]


def check_golden(ranks, device, placement, paths):
    for name, blocks in golden.parts_blocks(ranks).items():

        def match_hashes(block, memory, name=name):
            assert golden.hashes(block, memory) == golden.stored_parts_hashes(name)

        runner.check(blocks, device, placement, paths, match_hashes)


@pytest.mark.parametrize("ranks", range(1, 10))
def test_one_hash_on_any_number_of_ranks(ranks, device):
    check_golden(ranks, device, "one_process", paths_of(device))


@pytest.mark.parametrize(("ranks", "seed"), [(1, 0), (2, 1), (3, 2), (4, 3), (7, 4), (16, 5)])
def test_every_pair_under_random_dealings(ranks, seed, device):
    blocks = lay_out(parts.every_pair(ranks, None, golden.COUNT, seed))
    runner.check(blocks, device, paths=None if ranks == 3 else paths_of(device))


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_the_fewest_and_the_most_parts(ranks, device):
    runner.check(lay_out(parts.edges(ranks)), device, paths=paths_of(device))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_calls_of_several_rounds(ranks, device):
    runner.check(lay_out(parts.long_calls(ranks)), device, paths=paths_of(device))
    norms = parts.norms(ranks, 5, [(0, 8), (1, 65535), (301, 1024)])
    runner.check(norms, device, paths=paths_of(device)[:1])


@pytest.mark.parametrize(
    ("device", "placement", "ranks"),
    [
        ("cpu", "processes", 3),
        *(
            pytest.param("cuda:0", placement, ranks, marks=pytest.mark.gpu)
            for placement, ranks in [
                ("processes", 3),
                ("mps", 2),
                ("mps", 8),
                ("peer_access", 4),
                ("host_memory", 3),
            ]
        ),
    ],
)
def test_ranks_in_separate_processes(device, placement, ranks):
    problems = parts.every_pair(ranks, None, golden.COUNT) + parts.edges(ranks)
    blocks = lay_out(problems + parts.short_sums(ranks) + parts.long_calls(ranks))
    runner.check(blocks, device, placement, [runner.EAGER_AND_REPLAYED, *paths_of(device)[1:]])
    check_golden(ranks, device, placement, [runner.EAGER_AND_REPLAYED])


@pytest.mark.parametrize("type_name", ["float16", "bfloat16", "float32", "float64"])
def test_the_parts_are_not_folded_from_left_to_right(type_name, device):
    wrong = PartsProblem.of(type_name, "sum", [3, 3, 2], golden.COUNT, fold=left_to_right)
    with pytest.raises(AssertionError, match="wrong bytes"):
        runner.check(lay_out([wrong], ["all_reduce"]), device, paths=[{}])
