"""Times ElasticTrainer's step against DDP's, and its recovery from a kill.

    python bindings/torch/elastic_benchmark.py -n 4
    python bindings/torch/elastic_benchmark.py -n 4 --device cuda --mps

The same processes take turns with each way of training. See docs/benchmarks.md.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from step_ranks import TRAINING_LAYERS, has_started_cuda, take_gpu
from torch import nn

import allfold
from allfold.bench import mps
from allfold.bench.machine import Machine
from allfold.torch import ElasticTrainer, _build
from allfold.torch._elastic.determinism import deterministic_algorithms

Json = dict[str, Any]

#: The model's width, and a micro-batch's rows and their tokens.
SIZES = {"cpu": (256, 2, 128), "cuda": (1024, 16, 512)}
#: Whether each uses DDP, and whether it uses PyTorch's deterministic algorithms.
WAYS = {
    "ddp": (True, False),
    "elastic": (False, True),
    "ddp-deterministic": (True, True),
    "elastic-nondeterministic": (False, False),
}
MAX_GRAD_NORM = 1.0
SECONDS_TO_ANSWER = 120


class Training:
    """A transformer with dropout under AdamW, in bfloat16 on a GPU."""

    def __init__(self, given: argparse.Namespace) -> None:
        self._given = given
        on_gpu = given.device == "cuda"
        placed = {"device": given.device, "dtype": torch.bfloat16 if on_gpu else torch.float32}
        width, rows, tokens = given.sizes
        torch.manual_seed(0)
        layers = [
            nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, **placed)
            for _ in range(TRAINING_LAYERS)
        ]
        self._model = nn.Sequential(*layers)
        self._data = torch.randn(given.micro_batches, 2, rows, tokens, width, **placed)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-4, fused=True)

    def elastic(self, deterministic: bool = True) -> Iterator[int]:
        """Yields the number of ranks after each step."""
        with ElasticTrainer(
            self._model,
            self._optimizer,
            micro_batches=self._given.micro_batches,
            max_grad_norm=MAX_GRAD_NORM,
            deterministic=deterministic,
        ) as trainer:
            for _ in trainer.run(lambda _, index: self._loss(self._model, index), 10**9):
                yield trainer.nranks

    def ddp(self, deterministic: bool) -> Iterator[int]:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        share = self._given.micro_batches // ranks
        parallel = nn.parallel.DistributedDataParallel(self._model, gradient_as_bucket_view=True)
        with deterministic_algorithms() if deterministic else contextlib.nullcontext():
            while True:
                self._optimizer.zero_grad()
                for index in range(share):
                    with parallel.no_sync() if index < share - 1 else contextlib.nullcontext():
                        (self._loss(parallel, rank * share + index) / share).backward()
                nn.utils.clip_grad_norm_(self._model.parameters(), MAX_GRAD_NORM)
                self._optimizer.step()
                yield ranks

    def warm_up(self) -> None:
        with deterministic_algorithms():
            self._loss(self._model, 0).backward()

    def finish(self, steps: Iterator[int], count: int) -> int:
        *_, ranks = itertools.islice(steps, count)
        if self._given.device == "cuda":
            torch.cuda.synchronize()
        return ranks

    def checksum(self) -> float:
        return sum(float(each.detach().double().sum()) for each in self._model.parameters())

    def _loss(self, model: nn.Module, index: int) -> torch.Tensor:
        inputs, targets = self._data[index]
        return nn.functional.mse_loss(model(inputs), targets)


def time_steps(given: argparse.Namespace, rank: int, pipe: Connection) -> None:
    """A rank sends each way's milliseconds for each round."""
    store = dist.FileStore(given.store, given.ranks)
    bound = torch.device("cuda", torch.cuda.current_device()) if given.device == "cuda" else None
    dist.init_process_group(
        given.backend, store=store, rank=rank, world_size=given.ranks, device_id=bound
    )
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    checksums = []
    for number in range(given.rounds):
        # No way always follows the same one.
        for way in list(WAYS)[:: -1 if number % 2 else 1]:
            training = Training(given)
            uses_ddp, deterministic = WAYS[way]
            run = training.ddp if uses_ddp else training.elastic
            with contextlib.closing(run(deterministic)) as steps:
                training.finish(steps, 3)  # DDP makes its final buckets in its second step.
                start = time.perf_counter()
                training.finish(steps, given.steps)
                times[way].append(1e3 * (time.perf_counter() - start) / given.steps)
                dist.barrier()
            checksums.append(training.checksum())
    gpu = torch.cuda.get_device_name() if given.device == "cuda" else None
    pipe.send({"times": times, "checksums": checksums, "gpu": gpu})
    dist.destroy_process_group()


def report_steps(given: argparse.Namespace, rank: int, pipe: Connection) -> None:
    """A rank sends the number of ranks and the time after each step, until it is killed."""
    training = Training(given)
    if "ALLFOLD_JOIN" in os.environ:
        training.warm_up()
        pipe.send("ready")
        pipe.recv()
    steps = training.elastic()
    while True:
        pipe.send((training.finish(steps, 1), time.monotonic()))


RankBody = Callable[[argparse.Namespace, int, Connection], None]


def serve(
    body: RankBody, given: argparse.Namespace, rank: int, variables: Json, pipe: Connection
) -> None:
    os.environ.update(variables)
    torch.set_num_threads(1)
    if given.device == "cuda":
        take_gpu(rank, given.ranks)
    body(given, rank, pipe)


class Job(contextlib.AbstractContextManager["Job"]):
    def __init__(self, body: RankBody, given: argparse.Namespace, variables: Json) -> None:
        self._body, self._given, self._variables = body, given, variables
        self._id = allfold.get_unique_id(local=True)
        self.processes: dict[Connection, multiprocessing.Process] = {}
        self.ranks = [self.start(rank) for rank in range(given.ranks)]

    def start(self, rank: int, **variables: str) -> Connection:
        variables |= self._variables | {
            "ALLFOLD_ID": self._id.hex(),
            "ALLFOLD_SIZE": str(self._given.ranks),
            "ALLFOLD_RANK": str(rank),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        starting = multiprocessing.get_context("spawn" if has_started_cuda() else "fork")
        ours, theirs = starting.Pipe()
        arguments = self._body, self._given, rank, variables, theirs
        self.processes[ours] = starting.Process(target=serve, args=arguments, daemon=True)
        self.processes[ours].start()
        theirs.close()
        return ours

    def receive(self, pipe: Connection) -> Any:
        if wait([pipe], SECONDS_TO_ANSWER):
            with contextlib.suppress(EOFError):
                return pipe.recv()
        sys.exit("a rank has failed, or gives no answer")

    def next_step_on(self, ranks: int) -> float:
        """When the last rank finished the next step that has this many."""
        ends = []
        for pipe in self.ranks:
            while (message := self.receive(pipe))[0] != ranks:
                pass
            ends.append(message[1])
        return max(ends)

    def __exit__(self, *exception: object) -> None:
        for process in self.processes.values():
            process.kill()
            process.join()


def measure_steps(given: argparse.Namespace) -> Json:
    daemon = mps.private_daemon() if given.mps else contextlib.nullcontext({})
    with daemon as variables, Job(time_steps, given, variables) as job:
        answers = [job.receive(pipe) for pipe in job.ranks]
        for process in job.processes.values():
            process.join(SECONDS_TO_ANSWER)
    if any(answer["checksums"] != answers[0]["checksums"] for answer in answers):
        sys.exit("the ranks ended with different weights, or with NaN")
    rounds = {way: list(map(max, *(each["times"][way] for each in answers))) for way in WAYS}
    results = {}
    for way, times in rounds.items():
        ratio = statistics.median(a / b for a, b in zip(times, rounds["ddp"], strict=True))
        results[way] = {"time_ms": statistics.median(times), "ratio": ratio, "rounds_ms": times}
        print(f"{way:25} {statistics.median(times):8.2f} ms, {ratio:.3f} of DDP's", flush=True)
    return {"gpu": answers[0]["gpu"], "steps": results}


def measure_kills(given: argparse.Namespace) -> Json:
    """Kills each rank in turn, at a random moment of a step. MPS would spread the fault."""
    moments = random.Random(0)
    kills = []
    with Job(report_steps, given, {}) as job:
        # They start now, so that their start slows no step that is timed.
        spares = [
            job.start(n % given.ranks, ALLFOLD_JOIN="localhost") for n in range(given.kills - 1)
        ]
        for spare in spares:
            job.receive(spare)
        ready = time.monotonic()
        while job.next_step_on(given.ranks) < ready:
            pass
        for number in range(given.kills):
            *_, before, after = (job.next_step_on(given.ranks) for _ in range(3))
            time.sleep(moments.uniform(0, after - before))
            victim = job.processes[job.ranks.pop(number % given.ranks)]
            killed = time.monotonic()
            victim.kill()
            ends = [job.next_step_on(given.ranks - 1) for _ in range(4)]
            victim.join()
            step = statistics.median(b - a for a, b in itertools.pairwise(ends))
            kills.append({"step_ms": 1e3 * step, "extra_ms": 1e3 * (ends[0] - killed - step)})
            if spares:
                job.ranks.append(spares.pop(0))
                job.ranks[-1].send("join")
    step = statistics.median(kill["step_ms"] for kill in kills)
    extras = [kill["extra_ms"] for kill in kills]
    print(
        f"from a kill to the next finished step: that step ({step:.1f} ms) and "
        f"{statistics.median(extras):.0f} ms, at most {max(extras):.0f} ms"
    )
    return {"kills": kills}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-n", "--ranks", type=int, default=4)
    add("--device", choices=SIZES, default="cpu")
    add("--backend", choices=["allfold", "gloo", "nccl"], default="allfold", help="DDP's")
    add("--micro-batches", type=int, default=8)
    add("--sizes", type=int, nargs=3, metavar=("WIDTH", "ROWS", "TOKENS"), help="of a micro-batch")
    add("--mps", action="store_true", help="time the steps under a private CUDA MPS daemon")
    add("--rounds", type=int, default=5, help="turns of each way, or 0 (5)")
    add("--steps", type=int, default=5, help="timed in a turn (5)")
    add("--kills", type=int, default=12, help="or 0 (12)")
    add("--json", metavar="FILE", help="for every round's and every kill's time")
    given = parser.parse_args()
    given.sizes = given.sizes or SIZES[given.device]
    if given.ranks < 2 or given.micro_batches < 1 or given.micro_batches % given.ranks:
        parser.error("it takes 2 or more ranks, and --micro-batches must be a multiple of them")
    if min(given.rounds, given.kills) < 0 or min(given.steps, *given.sizes) < 1:
        parser.error("--steps and --sizes must be positive, and --rounds and --kills not negative")
    if given.sizes[0] % 8:
        parser.error("WIDTH must be a multiple of the 8 heads")
    return given


def main() -> None:
    given = parse_arguments()
    # Being told to end must unwind too, or the ranks would stay behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report = {"settings": vars(given).copy(), "pytorch": torch.__version__}
    if given.rounds and given.backend == "allfold":
        _build.build()
    if given.rounds:
        with tempfile.TemporaryDirectory() as folder:
            given.store = f"{folder}/store"
            report |= measure_steps(given)
    if given.kills:
        report |= measure_kills(given)
    if given.json:
        report["machine"] = asdict(Machine())
        Path(given.json).write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
