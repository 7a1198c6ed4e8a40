"""The ranks of one library in step_benchmark.py, which starts this program.

It imports PyTorch once and forks the ranks. It passes each line of its input to all of them, and
prints their answers as one line.
"""

import ctypes
import gc
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Optimizers import it, which would cost each rank seconds.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

Json = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    width: int
    batch: int
    tokens: int
    decode_layers: int
    decode_width: int
    decode_hidden: int


SIZES = {"cuda": Sizes(1024, 32, 512, 16, 4096, 14336), "cpu": Sizes(32, 2, 4, 2, 32, 96)}
TRAINING_LAYERS = 4
DECODE_TOKENS = 8


@dataclass(frozen=True)
class Workload:
    step: Callable[[], object]
    #: Values that depend on every step's communication, and are the same on all ranks.
    outcome: Callable[[], torch.Tensor]
    #: A graph does not keep the tensors that it reads alive.
    tensors: object = None


def training(kind: str, rank: int, device: str) -> Workload:
    """A step of a transformer in bfloat16. Without a process group, each rank trains alone."""
    sizes = SIZES[device]
    placed = {"device": device, "dtype": torch.bfloat16}
    torch.manual_seed(0)
    layers = [
        nn.TransformerEncoderLayer(
            sizes.width, 8, 4 * sizes.width, dropout=0, batch_first=True, **placed
        )
        for _ in range(TRAINING_LAYERS)
    ]
    model = nn.Sequential(*layers)
    torch.manual_seed(1 + rank)
    inputs, targets = torch.randn(2, sizes.batch, sizes.tokens, sizes.width, **placed)
    sharded = dist.is_initialized() and kind == "fsdp"
    if sharded:
        mesh = DeviceMesh.from_group(dist.group.WORLD, device)
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    elif dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    def outcome() -> torch.Tensor:
        gradient = layers[0].linear1.weight.grad
        return gradient.full_tensor() if sharded else gradient

    return Workload(step, outcome)


def decode(rank: int, ranks: int, device: str) -> Workload:
    """Tensor-parallel MLP layers with an all-reduce after each, as one graph on a GPU."""
    sizes = SIZES[device]
    placed = {"device": device, "dtype": torch.bfloat16}
    width, hidden = sizes.decode_width, sizes.decode_hidden // ranks
    torch.manual_seed(0)
    inputs = torch.randn(DECODE_TOKENS, width, **placed)
    output = torch.empty_like(inputs)
    torch.manual_seed(1 + rank)
    weights = [
        (
            torch.randn(hidden, width, **placed) / math.sqrt(width),
            torch.randn(width, hidden, **placed) / math.sqrt(8 * sizes.decode_hidden),
        )
        for _ in range(sizes.decode_layers)
    ]

    def step() -> None:
        values = inputs
        for up, down in weights:
            partial = nn.functional.linear(nn.functional.linear(values, up).relu_(), down)
            if dist.is_initialized():
                dist.all_reduce(partial)
            values = values + partial
        output.copy_(values)

    if device == "cpu":
        return Workload(step, lambda: output)
    # Libraries connect, and cuBLAS makes its workspace, in an eager step on the same stream.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # The watchdog of PyTorch's `nccl` back end queries events from a thread of its own.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    output.fill_(math.nan)
    return Workload(graph.replay, lambda: output, tensors=(inputs, weights))


def simulate_host(hosts: list[int], rank: int) -> None:
    """Does what `allfold bench --simulate-hosts` does for a GPU rank."""
    os.environ.update(
        dict.fromkeys(("ALLFOLD_HOST_ID", "NCCL_HOSTID"), f"simulated-host-{hosts[rank]}")
        | dict.fromkeys(("ALLFOLD_INTERFACE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), "lo")
        | {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
    )
    os.environ.pop("UCX_NET_DEVICES", None)
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")
    cores = sorted(os.sched_getaffinity(0))
    if share := len(cores) // len(hosts):
        first = hosts.index(hosts[rank])
        last = first + hosts.count(hosts[rank])
        os.sched_setaffinity(0, cores[first * share : last * share])


def take_gpu(rank: int, ranks: int) -> torch.device:
    gpus = max(torch.cuda.device_count(), 1)
    sharing = math.ceil(ranks / gpus)
    if sharing > 1:
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    if sharing > 2:
        os.environ.setdefault("NCCL_MAX_CTAS", str(max(128 // sharing, 1)))
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


def nccl_version() -> str:
    """Of the library that is loaded, which PyTorch's own function need not give."""
    code = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


class Rank:
    def __init__(self, job: Json, rank: int) -> None:
        self.rank, self.ranks, self.device = rank, len(job["hosts"]), job["device"]
        self.workload: Workload | None = None
        simulate_host(job["hosts"], rank)
        gpu = take_gpu(rank, self.ranks) if self.device == "cuda" else None
        # This loads most kernels while the other libraries' ranks start too.
        training("ddp", rank, self.device).step()
        self.release()
        if job["backend"]:
            store = dist.FileStore(job["store"], self.ranks)
            dist.init_process_group(
                job["backend"], store=store, rank=rank, world_size=self.ranks, device_id=gpu
            )

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def release(self) -> None:
        self.synchronize()
        self.workload = None
        gc.collect()
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.workload.step()
        self.synchronize()

    def answer(self, stage: str, workload: str, steps: int) -> Json:
        if stage == "prepare":
            self.release()
            if workload == "decode":
                self.workload = decode(self.rank, self.ranks, self.device)
            else:
                self.workload = training(workload, self.rank, self.device)
            # DDP makes its final buckets in its second step.
            self.run(2)
            return {}
        if stage == "finish":
            values = self.workload.outcome().cpu().double()
            return {"finite": bool(values.isfinite().all()), "checksum": float(values.sum())}
        # The untimed step wakes the library and lines the ranks up.
        self.run(1)
        start, cpu_start = time.perf_counter(), time.process_time()
        self.run(steps)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        return {"ms": 1e3 * seconds / steps, "cpu_ms": 1e3 * cpu_seconds / steps}


def serve(job: Json, number: int, pipe: Connection) -> None:
    rank = Rank(job, number)
    facts = {"pytorch": torch.__version__}
    if rank.device == "cuda":
        facts["gpu"] = torch.cuda.get_device_name()
    if job["library"] == "nccl":
        facts["nccl"] = nccl_version()
    pipe.send(facts)
    while request := pipe.recv():
        pipe.send(rank.answer(**request))
    # NCCL does not end a communicator that a graph still uses.
    rank.release()
    if dist.is_initialized():
        dist.destroy_process_group()


def has_started_cuda() -> bool:
    """An import may have, and a forked child could then use no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def main(job: Json) -> int:
    is_replaced = "allfold/libnccl.so" in Path("/proc/self/maps").read_text()
    if is_replaced != (job["library"] == "allfold-nccl"):
        sys.exit(f"the ranks of {job['library']} have loaded the wrong libnccl.so.2")
    # Libraries print to the standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    starting = multiprocessing.get_context("spawn" if has_started_cuda() else "fork")
    pipes, processes = [], []
    for rank in range(len(job["hosts"])):
        ours, theirs = starting.Pipe()
        pipes.append(ours)
        processes.append(starting.Process(target=serve, args=(job, rank, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    if job["backend"] == "allfold":
        from allfold.torch import _build

        # Else one of the ranks would, but only after its warm-up.
        _build.build()
    while True:
        received = {}
        while len(received) < len(pipes):
            try:
                received |= {pipe: pipe.recv() for pipe in wait(pipes)}
            except EOFError:
                return 1
        print(json.dumps([received[pipe] for pipe in pipes]), file=answers, flush=True)
        request = json.loads(sys.stdin.readline() or "null")
        for pipe in pipes:
            pipe.send(request)
        if request is None:
            for process in processes:
                process.join()
            return 0


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
