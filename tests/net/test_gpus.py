"""GPUs across hosts, which are host ids over loopback. One case of each test runs on the CPU."""

import pickle

import pytest

from allfold._paths import NCCL_LIBRARY
from allfold.bench import mps
from conformance import fused, golden, parts, samples
from conformance.batch import Problem, lay_out
from net.network import Loopback, finish

SHARING = [pytest.param(each, marks=pytest.mark.gpu) for each in ("mps", "time_sliced")]
LAYOUTS = ["aabb", "aaaabbbb", "aaab", "abab"]


@pytest.fixture(scope="module")
def daemon():
    with mps.private_daemon() as variables:
        yield variables


@pytest.fixture
def run(request):
    """Runs a program on the CPU or GPU that `where` names. Its last argument is the device."""

    def run_ranks(where, layout, program, *arguments, **variables):
        device = "cpu" if where == "cpu" else "cuda"
        variables |= request.getfixturevalue("daemon") if where == "mps" else {}
        with Loopback() as hosts:
            return finish(
                hosts.start_ranks(
                    layout, program, *arguments, device, ALLFOLD_DEVICE=device, **variables
                )
            )

    return run_ranks


def check_hashes(run, where, layout, folder):
    ranks = len(layout)
    inputs = samples.inputs("bfloat16", ranks, golden.COUNT)
    long = lay_out([Problem.of("bfloat16", "avg", inputs).resized(3_000_017)])
    norms = golden.fused_blocks(ranks)
    long_norms = fused.lay_out(fused.every_shape(ranks, [8200]) + fused.long_batches(ranks)[:2])
    for rank, block in enumerate(golden.blocks(ranks)):
        jobs = [(long[rank], {}, None), (long_norms[rank], {}, None)]
        for name in ("one_shot", "two_shot"):
            jobs.append((block, {"algorithm": name}, golden.stored_hashes(ranks)))
        jobs.append((norms[rank], {}, golden.stored_hashes(ranks, of_fused=True)))
        (folder / str(rank)).write_bytes(pickle.dumps(jobs))
    hosts = " ".join(str(ord(letter) - ord("a")) for letter in layout)
    assert run(where, layout, "gpu_programs.hashes", folder) == [[hosts]] * ranks


@pytest.mark.parametrize("where", SHARING)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_stored_hashes_eager_and_replayed(run, where, layout, tmp_path):
    check_hashes(run, where, layout, tmp_path)


@pytest.mark.parametrize("where", SHARING)
@pytest.mark.parametrize("layout", ["aabb", "abcab"])
def test_parts_eager_and_replayed(run, where, layout, tmp_path):
    ranks = len(layout)
    dealt = parts.lay_out(parts.every_pair(ranks, None, golden.COUNT)[::3] + parts.edges(ranks))
    long = parts.lay_out(parts.long_calls(ranks, 1_000_008))
    for rank in range(ranks):
        jobs = [(long[rank], {}, None), (dealt[rank], {"algorithm": "two_shot"}, None)]
        for name, blocks in golden.parts_blocks(ranks).items():
            jobs.append((blocks[rank], {}, golden.stored_parts_hashes(name)))
        (tmp_path / str(rank)).write_bytes(pickle.dumps(jobs))
    hosts = " ".join(str(ord(letter) - ord("a")) for letter in layout)
    assert run(where, layout, "gpu_programs.hashes", tmp_path) == [[hosts]] * ranks


def test_the_stored_hashes_on_the_cpu(run, tmp_path):
    check_hashes(run, "cpu", "aaab", tmp_path)


@pytest.mark.parametrize("where", ["cpu", *SHARING])
def test_libnccl_with_graphs_and_suspend(run, where):
    assert run(where, "aabb", "gpu_programs.through_libnccl") == [["passed"]] * 4


@pytest.mark.parametrize(
    ("where", "backend"),
    [
        ("cpu", "allfold"),
        *(
            pytest.param(where, backend, marks=pytest.mark.gpu)
            for where in ("mps", "time_sliced")
            for backend in ("allfold", "nccl")
        ),
    ],
)
def test_pytorch(run, where, backend, tmp_path):
    pytest.importorskip("torch")
    variables = {}
    if backend == "nccl":
        variables["LD_PRELOAD"] = str(NCCL_LIBRARY.resolve())
    else:
        from allfold.torch import _build

        _build.build()
    outputs = run(where, "aabb", "torch_programs.job", tmp_path, backend, **variables)
    assert outputs == [["check_gradients", "check_decode", "check_sends"]] * 4
