"""Times a decode step in 8 fixed parts beside ordinary tensor parallelism, on a GPU.

    python bindings/torch/tensor_parallel_benchmark.py --mps --json tensor-parallel/all.json

It starts its own ranks. With --mps they share GPU 0 under a private MPS daemon, and otherwise they
are dealt out to the GPUs. A step is one token for each sequence through Hugging Face's decoder
layers of Llama 3 8B, in bfloat16, replayed as a CUDA graph. The static cache is full, so attention
needs no mask. The embedding and the head, which cost all contenders the same, are left out.

There are two ordinary contenders, and the faster one counts. Both have a plain all-reduce after
each block. One is Hugging Face's modules with a rank's slice of each weight. The other has one part
for each rank, and so also has one product for q, k and v, and one for gate and up. Both may use
cuDNN's attention, which is not repeatable. The contenders alternate in short rounds, of which the
slowest rank counts. Every result is checked.
"""

import argparse
import contextlib
import copy
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from transformers import LlamaConfig, StaticCache
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from allfold.bench.mps import private_daemon
from allfold.torch.tensor_parallel import _attention, parallelize

Step = Callable[[], torch.Tensor]

PARTS = 8
STEPS_A_TURN = 10
ARCHITECTURE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "attn_implementation": "sdpa",
}


def slice_weights(layer: nn.Module, group: dist.ProcessGroup) -> nn.Module:
    def all_reduce(module: nn.Module, inputs: Any, partial: torch.Tensor) -> torch.Tensor:
        total = torch.empty_like(partial)
        torch.ops.allfold.all_reduce(partial, total, group.group_name)
        return total

    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear):
            is_row = name.endswith(("o_proj", "down_proj"))
            own = module.weight.chunk(group.size(), int(is_row))[group.rank()]
            module.weight = nn.Parameter(own.clone(memory_format=torch.contiguous_format))
            if is_row and group.size() > 1:
                module.register_forward_hook(all_reduce)
    return layer


def contenders_on(group: dist.ProcessGroup, layers: int) -> dict[str, nn.ModuleList]:
    """Only one layer is whole at a time, so that all ranks fit on one GPU."""
    config = LlamaConfig(num_hidden_layers=layers, **ARCHITECTURE)
    contenders = {name: nn.ModuleList() for name in ("parts", "merged", "sliced")}
    torch.manual_seed(0)
    for index in range(layers):
        with torch.device("cuda"):
            whole = LlamaDecoderLayer(config, index).bfloat16().eval()
        contenders["parts"].append(parallelize(copy.deepcopy(whole), PARTS, group))
        contenders["merged"].append(parallelize(copy.deepcopy(whole), group.size(), group))
        contenders["sliced"].append(slice_weights(whole, group))
    return contenders


def decode_step(layers: nn.ModuleList, group: dist.ProcessGroup, rows: int, context: int) -> Step:
    """The step decodes the last position of a cache of random values, each time it is called."""
    config = layers[0].self_attn.config
    torch.manual_seed(1)
    token = torch.randn(rows, 1, config.hidden_size, device="cuda", dtype=torch.bfloat16)
    rotation = LlamaRotaryEmbedding(config).cuda()(token, torch.tensor([[context - 1]]).cuda())
    cache = StaticCache(config, max_cache_len=context)

    def step() -> torch.Tensor:
        hidden = token
        for layer in layers:
            hidden = layer(hidden, position_embeddings=rotation, past_key_values=cache)
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)
        return hidden

    # This allocates the cache.
    step()
    for layer in cache.layers:
        layer.cumulative_length.fill_(context - 1)
        for own in (layer.keys, layer.values):
            whole = own.new_empty(rows, config.num_key_value_heads, *own.shape[2:]).normal_()
            own.copy_(whole.chunk(group.size(), 1)[group.rank()])
    return step


class Captured:
    """A step as a CUDA graph."""

    def __init__(self, step: Step, is_repeatable: bool) -> None:
        # It holds the tensors that the graph reads.
        self.step = step
        eager = step()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(capture_error_mode="thread_local")
        self.output = step()
        self.graph.capture_end()
        self.graph.replay()
        if is_repeatable:
            check(torch.equal(self.output, eager), "a graph's result differs from the eager one")

    def microseconds(self, group: dist.ProcessGroup) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The ranks leave this replay together.
        self.graph.replay()
        start.record()
        for _ in range(STEPS_A_TURN):
            self.graph.replay()
        end.record()
        end.synchronize()
        slowest = torch.tensor(start.elapsed_time(end) * 1e3 / STEPS_A_TURN)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        return float(slowest)


def check(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"rank {dist.get_rank()}: {problem}")


def contest(
    contenders: dict[str, nn.ModuleList],
    group: dist.ProcessGroup,
    rows: int,
    arguments: argparse.Namespace,
    first_outputs: dict[int, torch.Tensor],
) -> dict[str, Any]:
    def capture(name: str) -> Captured:
        step = decode_step(contenders[name], group, rows, arguments.context)
        return Captured(step, is_repeatable=name == "parts")

    steps = {"parts": capture("parts")}
    with mock.patch.object(_attention, "_without_cudnn", contextlib.nullcontext):
        steps |= {name: capture(name) for name in ("merged", "sliced")}
    rounds = [
        {name: step.microseconds(group) / arguments.layers for name, step in steps.items()}
        for _ in range(arguments.rounds)
    ]
    outputs = {name: step.output.float() for name, step in steps.items()}
    first = first_outputs.setdefault(rows, outputs["parts"])
    check(torch.equal(first, outputs["parts"]), "the result in parts changes with the ranks")
    for name, output in outputs.items():
        error = (output - outputs["sliced"]).norm() / output.norm()
        check(error < 0.05, f"the result of {name!r} is off by {error:.0%}")
    times = {name: statistics.median(each[name] for each in rounds) for name in steps}
    peer = min("merged", "sliced", key=times.__getitem__)
    ratio = statistics.median(each[peer] / each["parts"] for each in rounds)
    if group.rank() == 0:
        cells = "  ".join(f"{name} {time:.1f} µs" for name, time in times.items())
        print(
            f"{group.size()} ranks, {rows:3} rows, a layer: {cells}"
            f"  ({1 / ratio:.2f}× the ordinary time)",
            flush=True,
        )
    return {
        "ranks": group.size(),
        "rows": rows,
        "row_length": ARCHITECTURE["hidden_size"],
        "time_us": times["parts"],
        "ratio": ratio,
        "contenders_us": times,
    }


def work(rank: int, arguments: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.cuda.set_device(0 if arguments.mps else rank % torch.cuda.device_count())
    torch.cuda.set_stream(torch.cuda.Stream())
    dist.init_process_group(
        "allfold", f"file://{store}", rank=rank, world_size=max(arguments.ranks)
    )
    results = []
    first_outputs: dict[int, torch.Tensor] = {}
    for ranks in arguments.ranks:
        group = dist.new_group(list(range(ranks)))
        if rank < ranks:
            contenders = contenders_on(group, arguments.layers)
            for rows in arguments.rows:
                results.append(contest(contenders, group, rows, arguments, first_outputs))
            del contenders
            torch.cuda.empty_cache()
        dist.all_reduce(torch.zeros(1))
    if rank == 0 and arguments.json:
        version = torch.__version__.partition("+")[0]
        report = {
            "hardware": torch.cuda.get_device_name() + (" under MPS" if arguments.mps else ""),
            "peer": f"ordinary tensor parallelism in PyTorch {version}",
            "results": results,
        }
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--mps", action="store_true", help="share GPU 0 under a private daemon")
    add("--ranks", nargs="+", type=int, choices=[1, 2, 4, 8], default=[1, 2, 4, 8])
    add("--rows", nargs="+", type=int, default=[1, 8, 32, 64], help="sequences in a step")
    add("--context", type=int, default=1024, help="positions in the cache")
    add("--layers", type=int, default=4)
    add("--rounds", type=int, default=5)
    add("--json", type=Path, help="a file for the results")
    arguments = parser.parse_args()
    if min(*arguments.rows, arguments.context, arguments.layers, arguments.rounds) < 1:
        parser.error("--rows, --context, --layers and --rounds must be at least 1")
    if not torch.cuda.device_count():
        parser.error("PyTorch finds no GPU")
    with contextlib.ExitStack() as stack:
        if arguments.mps:
            os.environ |= stack.enter_context(private_daemon())
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        torch.multiprocessing.spawn(work, (arguments, str(store)), max(arguments.ranks))


if __name__ == "__main__":
    main()
