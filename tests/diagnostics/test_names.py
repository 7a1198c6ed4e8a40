"""A communicator's name, parent and global ranks."""

import os
import socket

import pytest

import allfold
from python.harness import cpu_ranks, failure_of, launch, on_threads

HERE = f"pid {os.getpid()} on {socket.gethostname()}"


def global_ranks(comm):
    return [comm.global_rank_of(rank) for rank in range(comm.nranks)]


def test_names_and_global_ranks_follow_split_shrink_and_grow():
    def body(world):
        half = world.split(world.rank % 2, -world.rank)
        named = half.split(0, half.rank, allfold.NCCLConfig(comm_name="é" * 200))
        assert (world.name, half.name, named.name) == (
            "world",
            f"world/{world.rank % 2}",
            "é" * 128,
        )
        assert global_ranks(named) == [world.rank % 2 + each for each in (4, 2, 0)]
        if world.rank == 2:
            return global_ranks(allfold.Communicator().grow(6, unique_id, 5, device="cpu"))
        rest = world.shrink([2])
        assert (rest.name, global_ranks(rest)) == ("world", [0, 1, 3, 4, 5])
        return global_ranks(rest.grow(6, unique_id))

    unique_id = allfold.get_unique_id()
    assert on_threads(6, body) == [[0, 1, 3, 4, 5, 2]] * 6


def test_a_subgroup_grows_by_a_global_rank_that_nobody_has():
    def body(world):
        if world is None:
            grown = allfold.Communicator().grow(3, unique_id, 2, device="cpu")
            assert grown.name == "world/0"
            return global_ranks(grown)
        pair = world.split(world.rank // 2, 0)
        return global_ranks(pair.grow(3, unique_id) if world.rank < 2 else pair)

    unique_id = allfold.get_unique_id()
    assert on_threads([*cpu_ranks(4), None], body) == [[0, 1, 4]] * 2 + [[2, 3]] * 2 + [[0, 1, 4]]


def test_an_error_says_where_the_ranks_at_fault_are():
    def body(world):
        group = world.split(world.rank // 2, world.rank, name='t"p\n\x1b[2J\x9b\u202e\u2067…')
        if world.rank == 3:
            return group.abort()
        return failure_of(group.barrier) if world.rank == 2 else None

    error = on_threads(4, body)[2]
    assert error.ranks == (1,)
    name = r'"t\"p\u000a\u001b[2J\u009b\u202e\u2067…"'
    assert str(error).endswith(f"[group {name}: rank 1 is global rank 3, {HERE}]")


@pytest.mark.parametrize(
    ("name", "words"), [(7, "not a string"), ("x" * 257, "257 bytes"), ("a\0b", "null character")]
)
def test_bad_names(name, words):
    assert words in str(failure_of(cpu_ranks, 1, name=name))


FROM_UNIQUE_IDS = """
import os, sys, allfold
rank = int(os.environ["ALLFOLD_RANK"])
world = allfold.init(device="cpu") if sys.argv[2] == "world" else None
if rank > 0:
    unique_id = allfold.UniqueId.from_hex(sys.argv[1])
    pair = allfold.Communicator.init(2, 2 - rank, unique_id, device="cpu")
    (own,) = [each for each in allfold._core.live_jobs() if each["name"] == pair.name]
    print(pair.global_rank_of(0), pair.global_rank_of(1), own["parent"] is not None)
    pair.barrier()
if world:
    world.barrier()
"""


@pytest.mark.parametrize("first", ["world", "nothing"])
def test_a_communicator_from_a_unique_id_finds_its_job(first, tmp_path):
    (tmp_path / "pair.py").write_text(FROM_UNIQUE_IDS)
    ended = launch(3, tmp_path / "pair.py", allfold.get_unique_id().hex(), first)
    expected = [f"[{rank}] 2 1 {first == 'world'}" for rank in (1, 2)]
    assert sorted(ended.stdout.splitlines()) == expected, ended.stderr
