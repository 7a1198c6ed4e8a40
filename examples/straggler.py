"""A job with two levels of groups, in which one rank is slower than the others.

    allfold run -n 8 examples/straggler.py --slow 5

Each step does some work, sums activations among pairs of ranks ("tp"), and sums gradients across
the pairs ("dp"). The slow rank's partner is held up, and so comes late to the second sum too.
Run `allfold status` meanwhile. On a GPU, which needs PyTorch, each step is one replay of a graph.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

import allfold

Step = Callable[[], object]


def step_on_cpu(groups: list[allfold.Communicator], seconds: float, count: int) -> Step:
    values = np.zeros(count, np.float32)

    def step() -> None:
        time.sleep(seconds)  # Stands in for the work, so that 8 ranks do not need 8 cores.
        for group in groups:
            group.allreduce(values, values, allfold.SUM)

    return step


def step_on_gpu(groups: list[allfold.Communicator], seconds: float, count: int) -> Step:
    import torch

    values = torch.zeros(count, device=str(groups[0].device))
    cycles = int(seconds * 1.5e9)
    torch.cuda._sleep(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(cycles)
        for group in groups:
            group.allreduce(values, values, allfold.SUM)
    return graph.replay  # type: ignore[no-any-return]


def train(world: allfold.Communicator, arguments: argparse.Namespace) -> list[allfold.Communicator]:
    groups = [
        world.split(world.rank // 2, world.rank, name="tp"),
        world.split(world.rank % 2, world.rank, name="dp"),
    ]
    seconds = arguments.seconds * (1 + arguments.by * (world.rank == arguments.slow))
    make_step = step_on_cpu if world.device == "cpu" else step_on_gpu
    step = make_step(groups, seconds, arguments.count)
    world.barrier()
    for _ in range(arguments.steps):
        step()
    for group in groups:
        group.synchronize()
    return groups


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--slow", type=int, default=-1, metavar="RANK", help="default: none")
    parser.add_argument("--by", type=float, default=0.05, help="its extra share of work")
    parser.add_argument("--seconds", type=float, default=0.02, help="the work in a step")
    parser.add_argument("--count", type=int, default=1024, help="the floats in a sum")
    parser.add_argument("--steps", type=int, default=200)
    return parser.parse_args(words)


def main() -> None:
    arguments = parse()
    with allfold.init() as world:
        groups = train(world, arguments)
        time.sleep(0.2)  # The figures of the last steps are still on their way.
        for group in groups:
            statistics = group.statistics()
            for rank in statistics.stragglers if group.rank == 0 else []:
                late = statistics.ranks[rank]
                print(f"{group.name}: global rank {late.global_rank} costs {late.slowdown:.1%}")
        world.barrier()


if __name__ == "__main__":
    main()
