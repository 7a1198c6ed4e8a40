"""Times an all-reduce over parts beside PyTorch's sum of them and an all-reduce in float32.

    python bindings/torch/parts_benchmark.py --json cpu.json
    python bindings/torch/parts_benchmark.py --device cuda --mps --json gpu.json

It starts its own ranks. With --mps they share GPU 0 under a private MPS daemon, and otherwise they
are dealt out to the GPUs. With one part on each rank, the baseline is the plain all-reduce.

The output has the parts' type, though the baseline leaves its own in float32. All buffers are from
Allfold's allocator, so the baseline's all-reduce is zero-copy. On the CPU a rank has one thread,
and rewrites its input before each call. On a GPU a graph of 20 calls is replayed. Every result is
checked.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
from pathlib import Path
from typing import Any

import torch
from timing import Timer, capture

import allfold
from allfold.bench.machine import Machine
from allfold.bench.mps import private_daemon


def allocate(count: int, dtype: torch.dtype, comm: allfold.Communicator) -> torch.Tensor:
    memory = allfold.mem_alloc(count * dtype.itemsize, comm.device)
    return torch.from_dlpack(memory).view(dtype)


def measure(
    comm: allfold.Communicator, timer: Timer, own: int, dtype: torch.dtype, count: int, rounds: int
) -> dict[str, float]:
    """Each rank has `own` parts of `count` elements."""
    input = allocate(own * count, dtype, comm).view(own, count)
    output, summed = (allocate(count, each, comm) for each in (dtype, torch.float32))
    parts = [own] * comm.nranks
    # Sums of these are exact, so the expected ones need no collective.
    values = (torch.arange(count, device=input.device) % 7 - 3).to(dtype)
    source = values.repeat(own, 1) * (comm.rank % 2 + 1)
    expected = values * own * sum(rank % 2 + 1 for rank in range(comm.nranks))

    def over_parts() -> torch.Tensor:
        comm.allreduce(input, output, allfold.SUM, parts=parts)
        return output

    def plain() -> torch.Tensor:
        comm.allreduce(input, output, allfold.SUM)
        return output

    def in_two_steps() -> torch.Tensor:
        torch.sum(input, 0, dtype=torch.float32, out=summed)
        comm.allreduce(summed, summed, allfold.SUM)
        return summed

    calls = [over_parts, plain if own == 1 else in_two_steps]
    input.copy_(source)
    ours, peer = [capture(call) for call in calls] if input.is_cuda else calls
    for call in (ours, peer):
        output.zero_()
        if not torch.equal(call().to(dtype), expected):
            raise RuntimeError(f"a sum of {parts} parts of {count} × {dtype} is wrong")
    times = timer.compare(ours, peer, lambda: input.copy_(source), rounds)
    comm.synchronize()
    return times


def series_of(
    comm: allfold.Communicator, cpu: allfold.Communicator, arguments: argparse.Namespace
) -> list[dict[str, Any]]:
    number = torch.zeros(1)

    def slowest(seconds: float) -> float:
        cpu.allreduce(number.fill_(seconds), number, allfold.MAX)
        return float(number)

    timer = Timer(arguments.device, slowest, cpu.barrier)
    series = []
    cases = [(comm.nranks, arguments.dtypes[0])]
    cases += [(arguments.parts, name) for name in arguments.dtypes if arguments.parts > comm.nranks]
    for total, name in cases:
        own, dtype = total // comm.nranks, getattr(torch, name)
        results = [
            {"count": count, **measure(comm, timer, own, dtype, count, arguments.rounds)}
            for count in arguments.counts
        ]
        series.append({"ranks": comm.nranks, "parts": total, "dtype": name, "results": results})
    return series


def report(series: list[dict[str, Any]], arguments: argparse.Namespace) -> None:
    machine = Machine()
    hardware = f"{machine.cores} cores of {machine.cpu}"
    if arguments.device == "cuda":
        hardware = torch.cuda.get_device_name() + (" under MPS" if arguments.mps else "")
    print(f"{hardware}, with PyTorch {torch.__version__}")
    for each in series:
        mean = statistics.geometric_mean(row["ratio"] for row in each["results"])
        print(f"\n{each['parts']} parts of {each['dtype']} on {each['ranks']} ranks: {mean:.2f}×")
        print(f"{'elements':>10}{'parts µs':>12}{'baseline µs':>14}{'speed-up':>10}")
        for row in each["results"]:
            print(
                f"{row['count']:10}{row['time_us']:12.2f}{row['peer_us']:14.2f}{row['ratio']:9.2f}×"
            )
    if arguments.json:
        document = {"hardware": hardware, "machine": dataclasses.asdict(machine), "series": series}
        arguments.json.write_text(json.dumps(document, indent=1) + "\n")


def work(index: int, arguments: argparse.Namespace, unique_id: allfold.UniqueId) -> None:
    torch.set_num_threads(1)
    if arguments.device == "cuda":
        torch.cuda.set_device(0 if arguments.mps else index % torch.cuda.device_count())
        torch.cuda.set_stream(torch.cuda.Stream())
    series = []
    with allfold.Communicator.init(max(arguments.ranks), index, unique_id, device="cpu") as world:
        for ranks in arguments.ranks:
            color = 0 if index < ranks else None
            with world.split(color) as cpu, world.split(color, device=arguments.device) as comm:
                series += series_of(comm, cpu, arguments) if index < ranks else []
            world.barrier()
    if index == 0:
        report(series, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mps", action="store_true", help="share GPU 0 under a private daemon")
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--parts", type=int, default=8, help="in all")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--counts", nargs="+", type=int, default=[4**n for n in range(4, 13)])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="a file for the results")
    arguments = parser.parse_args()
    if arguments.mps and arguments.device != "cuda":
        parser.error("--mps needs --device cuda")
    if any(arguments.parts % ranks for ranks in arguments.ranks):
        parser.error("each of --ranks must divide --parts")
    with private_daemon() if arguments.mps else contextlib.nullcontext({}) as variables:
        os.environ |= variables
        shared = (arguments, allfold.get_unique_id())
        torch.multiprocessing.spawn(work, shared, max(arguments.ranks))


if __name__ == "__main__":
    main()
