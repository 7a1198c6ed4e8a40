"""Usage: python -m net.programs SIZE RANK diagnostics.programs.PROGRAM [ARGUMENT...].

Each prints "done" when it is ready to be looked at, and ends with its input.
"""

import importlib.util
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import allfold

_EXAMPLE = importlib.util.spec_from_file_location(
    "straggler", Path(__file__).parents[2] / "examples/straggler.py"
)


def pause():
    print("done")
    sys.stdin.read()


def two_levels(join, device, *words):
    example = importlib.util.module_from_spec(_EXAMPLE)
    _EXAMPLE.loader.exec_module(example)
    world = join(device=device)
    groups = example.train(world, example.parse(list(words)))
    pause()
    del groups


def killed_in_a_group(join, name):
    world = join()
    group = world.split(world.rank % 2, world.rank, name=name)
    unused = world.split(0, world.rank, name="unused")
    values = np.ones(100, np.float32)
    for step in range(40):
        if (world.rank, step) == (3, 30):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            group.allreduce(values, values, allfold.MAX)
        except allfold.PeerLostError as error:
            print(ascii(str(error)))
            break
    pause()
    del unused


def stuck(join):
    world = join()
    world.barrier()
    print("done")
    if world.rank == 1:
        time.sleep(600)
    world.barrier()


def stuck_in_groups(join, is_deadlock):
    world = join()
    groups = [world.split(world.rank // 2, 0, name="tp"), world.split(world.rank % 2, 0, name="dp")]
    print("done")
    if world.rank == 3 and is_deadlock == "no":
        time.sleep(600)
    for group in groups[::-1] if world.rank in (0, 3) else groups:
        group.barrier()


def prefetch(join):
    """The receive is pending while the ranks work, of which rank 2 is slow."""
    world = join()
    data, batch = world.split(0, 0, name="data"), np.zeros(1)
    for _ in range(25):
        with allfold.group(blocking=False) as request:
            if world.rank > 0:
                data.recv(batch, 0)
        time.sleep(0.04 if world.rank == 2 else 0.01)
        world.barrier()
        for peer in range(1, world.nranks) if world.rank == 0 else ():
            data.send(batch, peer)
        request.wait()
    pause()


def planted_nan(join):
    world = join()
    values = np.ones(100_000, np.float32)
    world.allreduce(values, values, allfold.SUM)
    values[world.rank * 1000] = {1: np.nan, 3: np.inf}.get(world.rank, 0)
    time.sleep(0.2 * (world.rank == 3))
    try:
        world.allreduce(values, values, allfold.SUM)
    except allfold.NonFiniteError as error:
        print(error.ranks, error)
    pause()


def stages(join, slow):
    """Each step goes forward through the ranks and back."""
    world, values = join(), np.zeros(1)
    for _ in range(25):
        for direction in (1, -1):
            if 0 <= world.rank - direction < world.nranks:
                world.recv(values, world.rank - direction)
            time.sleep(0.015 if world.rank == int(slow) else 0.005)
            if 0 <= world.rank + direction < world.nranks:
                world.send(values, world.rank + direction)
    pause()


def workers(join, slow):
    """Rank 0 only collects from the others, in their order, and answers them."""
    world, values = join(), np.zeros(1)
    for _ in range(40):
        if world.rank == 0:
            for call in (world.recv, world.send):
                for peer in range(1, world.nranks):
                    call(values, peer)
        else:
            time.sleep(0.04 if world.rank == int(slow) else 0.025)
            world.send(values, 0)
            world.recv(values, 0)
    pause()


def buckets(join):
    """Rank 1 is a little late for a burst of ten calls, and rank 2 much later for a single one."""
    world, values = join(), np.zeros((10, 1))
    for _ in range(15):
        time.sleep(0.005 * (world.rank == 1))
        requests = []
        for bucket in values:
            time.sleep(0.006)
            with allfold.group(blocking=False) as request:
                world.allreduce(bucket, bucket, allfold.SUM)
            requests.append(request)
        for request in requests:
            request.wait()
        time.sleep(0.025 * (world.rank == 2))
        world.barrier()
    pause()


def stuck_in_shrink(join):
    world = join()
    print("done")
    if world.rank == 1:
        time.sleep(600)
    world.shrink([])
