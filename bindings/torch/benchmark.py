"""Times the back end beside PyTorch's own, in interleaved rounds. See docs/benchmarks.md.

torchrun --nproc-per-node 4 bindings/torch/benchmark.py all_reduce ddp fsdp --against gloo
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import allfold
from allfold.bench.machine import Machine

Step = Callable[[], object]
Groups = dict[str, dist.ProcessGroup]

SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 16 << 20, 64 << 20]
SECONDS_A_TURN = 0.03


def seconds_for(step: Step, repeats: int, device: str) -> float:
    """Of one step, on the slowest rank."""
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    finish()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    finish()
    seconds = torch.tensor((time.perf_counter() - start) / repeats)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def compare(title: str, steps: dict[str, Step], device: str, rounds: int) -> None:
    """Prints each one's median, and the median of its ratios to the first's."""
    repeats = {}
    for name, step in steps.items():
        seconds_for(step, 2, device)
        repeats[name] = max(1, int(SECONDS_A_TURN / seconds_for(step, 3, device)))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(seconds_for(step, repeats[name], device))
    cells = []
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, times["allfold"], strict=True))
        cells.append(f"{name} {1e6 * statistics.median(own):.1f} µs ({ratio:.2f}×)")
    if dist.get_rank() == 0:
        print(f"{title:24}", *cells, sep="  ", flush=True)


def time_all_reduce(groups: Groups, device: str, rounds: int) -> None:
    with allfold.init(device=device) as comm:
        for size in SIZES:
            x = torch.zeros(size // 4, device=device)
            steps: dict[str, Step] = {
                name: partial(dist.all_reduce, x, group=group) for name, group in groups.items()
            }
            array = x.numpy() if device == "cpu" else x
            steps["Allfold alone"] = partial(comm.allreduce, array, array, allfold.SUM)
            compare(f"all_reduce {size} B", steps, device, rounds)


def pass_around(outgoing: torch.Tensor, incoming: torch.Tensor, group: dist.ProcessGroup) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    batch = [
        dist.P2POp(dist.irecv, incoming, (rank - 1) % size, group),
        dist.P2POp(dist.isend, outgoing, (rank + 1) % size, group),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def pass_around_directly(outgoing: Any, incoming: Any, comm: allfold.Communicator) -> None:
    with allfold.group():
        comm.recv(incoming, (comm.rank - 1) % comm.nranks)
        comm.send(outgoing, (comm.rank + 1) % comm.nranks)


def time_ring(groups: Groups, device: str, rounds: int) -> None:
    with allfold.init(device=device) as comm:
        for size in (8, *SIZES[1::2]):
            buffers = torch.zeros(2, size // 4, device=device)
            steps: dict[str, Step] = {
                name: partial(pass_around, *buffers, group) for name, group in groups.items()
            }
            arrays = buffers.numpy() if device == "cpu" else buffers
            steps["Allfold alone"] = partial(pass_around_directly, *arrays, comm)
            compare(f"ring {size} B", steps, device, rounds)


def training_step(kind: str, group: dist.ProcessGroup, device: str) -> Step:
    """A step of a transformer in float32: 3 M weights on the CPU, 50 M on a GPU."""
    width, batch, tokens = (256, 2, 32) if device == "cpu" else (1024, 4, 128)
    torch.manual_seed(0)
    with torch.device(device):
        layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0) for _ in range(4)]
        x = torch.randn(tokens, batch, width)
    model = nn.Sequential(*layers)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        mesh = DeviceMesh.from_group(group, device)
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
            module.set_allocate_memory_from_process_group_for_comm(kind == "fsdp with allocator")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def make_group(name: str, device: str) -> dist.ProcessGroup:
    """`name` is a back end's, or "traced" for Allfold with ALLFOLD_TRACE set."""
    if name != "traced":
        return dist.new_group(backend=name)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ALLFOLD_TRACE"] = folder
        group = dist.new_group(backend="allfold")
        dist.all_reduce(torch.zeros(1, device=device), group=group)
        del os.environ["ALLFOLD_TRACE"]
    return group


def make_idle_group() -> dist.ProcessGroup:
    """Its back end does nothing, so its times are PyTorch's own, which no back end can avoid."""
    dist.Backend.register_backend(
        "idle",
        lambda common, _: FakeProcessGroup._create_internal(common.group_rank, common.group_size),
        extended_api=True,
        devices=["cpu", "cuda"],
    )
    return dist.new_group(backend="idle")


def describe_run(device: str) -> str:
    machine = Machine()
    hardware = f"{machine.cores} cores of {machine.cpu}"
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    return f"{dist.get_world_size()} ranks on {hardware}, with PyTorch {torch.__version__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="+", choices=["all_reduce", "ring", "ddp", "fsdp"])
    parser.add_argument("--against", default="gloo", help="back ends or 'traced', with commas")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    device = arguments.device

    # Gloo's threads are several times faster when they do not preempt each other.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("allfold")
    names = ["allfold", *arguments.against.split(",")]
    groups = {name: make_group(name, device) for name in names}
    with_floor = groups | {"PyTorch alone": make_idle_group()}
    if dist.get_rank() == 0:
        print(describe_run(device), flush=True)
    for subject in arguments.subjects:
        if subject == "all_reduce":
            time_all_reduce(with_floor, device, arguments.rounds)
        elif subject == "ring":
            time_ring(with_floor, device, arguments.rounds)
        else:
            steps = {name: training_step(subject, group, device) for name, group in groups.items()}
            if subject == "fsdp":
                steps["with allocator"] = training_step(
                    "fsdp with allocator", groups["allfold"], device
                )
            compare(f"{subject} step", steps, device, arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
