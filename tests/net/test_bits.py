"""Every placement gives the oracle's bits, and the hashes that were stored for one host."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from conformance import fused, golden, parts, samples
from conformance.batch import Problem, lay_out
from net.network import finish


def run_and_verify(jobs, layout, hosts, folder, device):
    """Yields each block that has passed, with its job's blocks and its memory."""
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    finish(hosts(len(set(layout))).start_ranks(layout, "conformance", folder, device))
    for index, (blocks, options) in enumerate(jobs):
        for block in blocks:
            memory = np.load(folder / f"{block.rank}.{index}.npy")
            block.verify(memory, options)
            yield blocks, block, memory


@pytest.mark.parametrize("layout", ["aaaabbbb", "aabbccdd", "aaabcc", "ababa", "aabb", "ab"])
def test_every_pair_of_type_and_operator(layout, hosts, device, tmp_path):
    ranks = len(layout)
    inputs = samples.inputs("bfloat16", ranks, golden.COUNT)
    long = lay_out([Problem.of("bfloat16", "avg", inputs).resized(600_011)])
    jobs = [(golden.blocks(ranks), {"algorithm": name}) for name in ("one_shot", "two_shot")]
    jobs.append((long, {}))
    for blocks, block, memory in run_and_verify(jobs, layout, hosts, tmp_path, device):
        if blocks is not long:
            assert golden.hashes(block, memory) == golden.stored_hashes(ranks)


def test_the_fused_call(hosts, tmp_path):
    layout = "aba"
    ranks = len(layout)
    norms = golden.fused_blocks(ranks)
    shapes = fused.lay_out(fused.every_shape(ranks, [8, 8200, 65535]) + fused.long_batches(ranks))
    jobs = [(norms, {"algorithm": name}) for name in ("one_shot", "two_shot")] + [(shapes, {})]
    for blocks, block, memory in run_and_verify(jobs, layout, hosts, tmp_path, "cpu"):
        if blocks is norms:
            assert golden.hashes(block, memory) == golden.stored_hashes(ranks, of_fused=True)


@pytest.mark.parametrize("layout", ["ab", "aabb", "abcab", "aaabcc"])
def test_parts(layout, hosts, tmp_path):
    ranks = len(layout)
    stored = golden.parts_blocks(ranks)
    dealt = parts.lay_out(parts.every_pair(ranks, None, golden.COUNT) + parts.edges(ranks))
    jobs = [(dealt, {"algorithm": name}) for name in ("one_shot", "two_shot")]
    jobs += [
        (parts.lay_out(parts.long_calls(ranks)), {}),
        *((each, {}) for each in stored.values()),
    ]
    for blocks, block, memory in run_and_verify(jobs, layout, hosts, tmp_path, "cpu"):
        for name in (name for name in stored if stored[name] is blocks):
            assert golden.hashes(block, memory) == golden.stored_parts_hashes(name)


@pytest.mark.gpu
def test_calls_on_gpus_follow_their_streams(hosts):
    for (mismatched,) in finish(hosts(2).start_ranks("aabb", "on_streams")):
        assert "rank 2 passed all_reduce(9 × int64" in mismatched


@pytest.mark.parametrize(("dtype", "count"), [("float32", 2**24), ("bfloat16", 2**25)])
def test_the_wire_carries_what_the_plan_says(dtype, count, namespaces):
    network = namespaces(2)
    ranks = network.start_ranks("aabb", "on_cue", dtype, count)
    counters = []
    for _ in range(2):
        assert [rank.stdout.readline() for rank in ranks] == ["done\n"] * 4
        counters.append(np.array([network.bytes_sent(host) for host in range(2)]))
        for rank in ranks:
            print(file=rank.stdin, flush=True)
    finish(ranks)
    command = [
        sys.executable,
        "-m",
        "allfold",
        "plan",
        "-n4",
        "--hosts=2",
        "--device=cpu",
        "--dtype",
        dtype,
        "--json",
    ]
    planned = [host["bytes_sent"] for host in json.loads(subprocess.check_output(command))["hosts"]]
    excess = (counters[1] - counters[0]) / planned
    print("sent over planned:", excess)
    assert ((excess >= 1) & (excess <= 1.05)).all()
