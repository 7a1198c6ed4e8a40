"""Times the fused all-reduce and RMSNorm beside Allfold's all-reduce and a compiled RMSNorm.

    python bindings/torch/rms_norm_benchmark.py --json cpu.json
    python bindings/torch/rms_norm_benchmark.py --device cuda --mps --json gpu.json

It starts its own ranks. With --mps they share GPU 0 under a private MPS daemon, and otherwise they
are dealt out to the GPUs. Run `python -m allfold.torch` first to leave out the back end's build.

Both contenders use the same bfloat16 buffers of the back end's allocator, and update the residual
in place. The baseline's add and RMSNorm are one Inductor kernel for each shape, which is called
without Dynamo's guards. The contenders alternate in short rounds, of which the slowest rank counts.
A time is the median of the rounds, and a speed-up the median of their ratios. On the CPU a rank has
one thread, and rewrites its input before each call. On a GPU a graph of 20 calls is replayed. Every
result is checked.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from timing import CALLS_IN_A_GRAPH, Timer, capture
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch.fx.experimental.proxy_tensor import make_fx

import allfold.torch  # noqa: F401
from allfold.bench.machine import Machine
from allfold.bench.mps import private_daemon

Shape = tuple[int, int]

EPS = 1e-6
MOST_COMPILING_PROCESSES = 12
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    # The processes are the parallel workers, so Inductor needs none of its own.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # If Inductor's trial build of SIMD code fails, it silently writes scalar code.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    # The baseline allocates its result, and should not pay for fresh pages each time.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def add_and_normalize(summed: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
    """Inductor fails to compile this for the CPU if the result is written in place too."""
    rows = summed.float() + residual.float()
    residual.copy_(rows)
    scale = torch.rsqrt(rows.square().mean(-1, keepdim=True) + EPS)
    return (rows * scale * weight.float()).to(summed.dtype)


def compile_baseline(shape: Shape, device: str, first_run: Any) -> Callable[..., torch.Tensor]:
    """Its first run tunes the kernel, so `first_run` keeps other processes off the GPU."""
    tensors = [
        torch.zeros(each, dtype=torch.bfloat16, device=device) for each in (shape, shape, shape[1:])
    ]
    graph = make_fx(add_and_normalize, tracing_mode="fake")(*tensors)
    compiled = torch._inductor.compile(graph, tensors, {"size_asserts": False})
    with first_run:
        compiled(*tensors)
    return compiled


class Contest:
    """One rank's part in timing the contenders on one group."""

    def __init__(self, group: dist.ProcessGroup, device: str, elements: int) -> None:
        self.group, self.device = group, device
        backend = group._get_backend(torch.device(device))
        self.input, self.output, self.residual = (
            backend.allocate_tensor(elements, dtype=torch.bfloat16, device=torch.device(device))
            for _ in range(3)
        )
        # Sums of these are exact, so the expected ones need no collective.
        torch.manual_seed(0)
        self.values = torch.randint(-3, 4, (elements,), device=device).bfloat16() / 4
        self.source = self.values * (group.rank() % 2 + 1)
        self.factor = sum(rank % 2 + 1 for rank in range(group.size()))
        self.token = torch.zeros(1)

    def slowest(self, seconds: float) -> float:
        value = torch.tensor(seconds)
        dist.all_reduce(value, dist.ReduceOp.MAX, self.group)
        return float(value)

    def meet(self) -> None:
        torch.ops.allfold.all_reduce.default(self.token, self.token, self.group.group_name)

    def run(
        self, shape: Shape, baseline: Callable[..., torch.Tensor], rounds: int
    ) -> dict[str, Any]:
        values, source, input, output, residual = (
            flat[: shape[0] * shape[1]].view(shape)
            for flat in (self.values, self.source, self.input, self.output, self.residual)
        )
        weight = torch.linspace(0.5, 1.5, shape[1], device=self.device).bfloat16()
        name = self.group.group_name
        all_reduce = torch.ops.allfold.all_reduce.default
        all_reduce_rms_norm = torch.ops.allfold.all_reduce_rms_norm.default

        # A graph's calls must leave their input alone. On the CPU, working in place is faster.
        summed = output if self.device == "cuda" else input

        def fused() -> torch.Tensor:
            all_reduce_rms_norm(input, output, weight, name, EPS, residual)
            return output

        def separate() -> torch.Tensor:
            all_reduce(input, summed, name)
            return baseline(summed, residual, weight)

        calls = {"fused": fused, "separate": separate}
        expected = values.clone()
        for _ in range(CALLS_IN_A_GRAPH if self.device == "cuda" else 1):
            expected += values * self.factor
        normalized = torch.rms_norm(expected.float(), shape[1:], weight.float(), EPS)
        for contender, call in calls.items():
            if self.device == "cuda":
                calls[contender] = call = capture(call)
            residual.copy_(values)
            input.copy_(source)
            output.zero_()
            is_close = ((call() - normalized).abs() <= normalized.abs() / 64).all()
            if not (torch.equal(residual, expected) and is_close):
                raise RuntimeError(f"the {contender} call is wrong on {shape[0]} × {shape[1]}")

        timer = Timer(self.device, self.slowest, self.meet)
        times = timer.compare(
            calls["fused"], calls["separate"], lambda: input.copy_(source), rounds
        )
        return {"ranks": self.group.size(), "rows": shape[0], "row_length": shape[1], **times}


def report(results: list[dict[str, Any]], arguments: argparse.Namespace) -> None:
    machine = Machine()
    hardware = f"{machine.cores} cores of {machine.cpu}"
    if arguments.device == "cuda":
        hardware = torch.cuda.get_device_name() + (" under MPS" if arguments.mps else "")
    else:
        hardware += f" (Inductor's SIMD: {pick_vec_isa()})"
    print(f"{hardware}, with PyTorch {torch.__version__}")
    means = []
    for ranks in arguments.ranks:
        for length in arguments.row_lengths:
            table = [r for r in results if (r["ranks"], r["row_length"]) == (ranks, length)]
            mean = statistics.geometric_mean(row["ratio"] for row in table)
            means.append({"ranks": ranks, "row_length": length, "ratio": mean})
            print(f"\n{ranks} ranks, bfloat16 rows of {length}: {mean:.2f}× in geometric mean")
            print(f"{'rows':>6}{'fused µs':>12}{'separate µs':>14}{'speed-up':>10}")
            for row in table:
                print(
                    f"{row['rows']:6}{row['time_us']:12.2f}{row['peer_us']:14.2f}"
                    f"{row['ratio']:9.2f}×"
                )
    if arguments.json:
        document = {
            "device": arguments.device,
            "hardware": hardware,
            "machine": dataclasses.asdict(machine),
            "peer": f"Allfold's all-reduce and PyTorch {torch.__version__.partition('+')[0]}",
            "results": results,
            "geometric_means": means,
        }
        arguments.json.write_text(json.dumps(document, indent=1) + "\n")


def work(index: int, arguments: argparse.Namespace, store: str, compiled: Any, lock: Any) -> None:
    """Compiles its share of the shapes. A rank then finds the others in Inductor's cache."""
    device, size = arguments.device, max(arguments.ranks)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if device == "cuda":
        torch.cuda.set_device(0 if arguments.mps else index % torch.cuda.device_count())
        torch.cuda.set_stream(torch.cuda.Stream())
    shapes = shapes_of(arguments)
    baselines = {
        shape: compile_baseline(shape, device, lock) for shape in shapes[index :: compiled.parties]
    }
    compiled.wait()
    if index >= size:
        return
    for shape in shapes:
        if shape not in baselines:
            baselines[shape] = compile_baseline(shape, device, contextlib.nullcontext())
    dist.init_process_group("allfold", f"file://{store}", rank=index, world_size=size)
    results = []
    for ranks in arguments.ranks:
        group = dist.new_group(list(range(ranks)))
        if index < ranks:
            contest = Contest(group, device, max(rows * length for rows, length in shapes))
            results += [contest.run(each, baselines[each], arguments.rounds) for each in shapes]
        dist.barrier()
    if index == 0:
        report(results, arguments)
    dist.destroy_process_group()


def shapes_of(arguments: argparse.Namespace) -> list[Shape]:
    return [(rows, length) for length in arguments.row_lengths for rows in arguments.rows]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mps", action="store_true", help="share GPU 0 under a private daemon")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--rows", nargs="+", type=int, default=[1 << n for n in range(12)])
    parser.add_argument("--row-lengths", nargs="+", type=int, default=[4096, 7168])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="a file for the results")
    arguments = parser.parse_args()
    if arguments.mps and arguments.device != "cuda":
        parser.error("--mps needs --device cuda")

    compiling = min(Machine().cores, len(shapes_of(arguments)), MOST_COMPILING_PROCESSES)
    processes = max(compiling, *arguments.ranks)
    os.environ |= VARIABLES
    context = torch.multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        if arguments.mps:
            os.environ |= stack.enter_context(private_daemon())
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        shared = (arguments, str(store), context.Barrier(processes), context.Lock())
        torch.multiprocessing.spawn(work, shared, processes)


if __name__ == "__main__":
    main()
