"""Runs blocks (batch.py) on ranks in this process, or in a process each."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import allfold
from allfold.bench import mps
from conformance import memory, oracle
from conformance.batch import Block, Step
from conformance.fused import NormStep
from conformance.operators import operator_of
from conformance.streams import stream_on

TIMEOUT = 60
#: Between processes on a GPU, `direct` cannot be forced: a tuning file asks for it instead.
ZERO_COPY = {"tuning": "lend_from = always"}
#: Between processes, this path forces nothing. It runs eagerly and replayed in each kind of memory.
EVERY_MEMORY = {"memory": "every kind"}
#: The same in ordinary memory alone.
EAGER_AND_REPLAYED = {"memory": "ordinary"}


def every_path(device: str, every_set: bool = True) -> list[dict[str, str]]:
    """No options, then those that force each algorithm, protocol and a CPU's instruction set."""
    paths = [
        {"algorithm": algorithm, "protocol": protocol}
        for algorithm in ("one_shot", "two_shot")
        for protocol in ("ll", "simple", "direct")
    ]
    if device == "cpu":
        paths.remove({"algorithm": "two_shot", "protocol": "ll"})
        sets = allfold.instruction_sets()[: None if every_set else 1]
        paths = [{**path, "instruction_set": name} for path in paths for name in sets]
    else:
        paths += [{"algorithm": each, "protocol": "ll128"} for each in ("one_shot", "two_shot")]
        paths.append({"algorithm": "general", "protocol": "simple"})
    return [{}, *paths]


class Ranks:
    """The communicators that this thread drives, each with a stream if they share a GPU."""

    def __init__(self, comms: Sequence[allfold.Communicator]):
        self.comms = comms
        self._streams = [None] * len(comms)
        if len(comms) > 1 and comms[0].device != "cpu":
            import torch

            self._streams = [torch.cuda.Stream() for _ in comms]

    def call(self, one_call: Callable[[allfold.Communicator, object], None]) -> None:
        with allfold.group() if len(self.comms) > 1 else contextlib.nullcontext():
            for comm, stream in zip(self.comms, self._streams, strict=True):
                one_call(comm, stream)

    def synchronize(self) -> None:
        for comm in self.comms:
            comm.synchronize()


@contextlib.contextmanager
def local_ranks(size: int, device: str, **options: str) -> Iterator[Ranks]:
    comms = allfold.Communicator.init_all(size, device=device, timeout=TIMEOUT, **options)
    with contextlib.ExitStack() as stack:
        yield Ranks([stack.enter_context(comm) for comm in comms])


def make_call(steps, places, comm, stream):
    step, place = steps[comm.rank], places[comm.rank]
    if not isinstance(step, Step):
        step.call(comm, place, stream)
        return
    dtype = oracle.DTYPES[step.type_name]
    send, recv = (place.view(dtype, span.count, span.offset) for span in (step.send, step.recv))
    op = operator_of(comm, step.op, step.scalar)
    if step.collective == "all_reduce":
        comm.allreduce(send, recv, op, stream=stream)
    elif step.collective == "reduce":
        comm.reduce(send, recv, op, root=step.root, stream=stream)
    elif step.collective == "reduce_scatter":
        comm.reduce_scatter(send, recv, op, stream=stream)
    else:
        comm.reduce_scatter(send, recv, op, counts=step.counts, stream=stream)


def _assert_ran_as_forced(comm, step: Step, options):
    is_fused = isinstance(step, NormStep) and step.parts is None
    is_fused_on_cpu = is_fused and comm.device == "cpu" and step.send.count > 0
    if (step.collective != "all_reduce" and not is_fused_on_cpu) or comm.nranks == 1:
        return
    if options == ZERO_COPY:
        assert comm.last_choice.protocol == "direct", step
    forced = options.keys() & {"algorithm", "protocol"}
    if step.send == step.recv and options.get("protocol") == "direct":
        forced.remove("protocol")  # Peers cannot always read what is being overwritten.
    for name in forced:
        assert getattr(comm.last_choice, name) == options[name], f"{step}, {options}"


def execute(ranks: Ranks, blocks: Sequence[Block], options: dict[str, str]) -> list[np.ndarray]:
    """Makes every call of `blocks`, one for each of `ranks`, and returns their memory."""
    first = ranks.comms[0]
    shared = len(blocks) < first.nranks and options.get("protocol") == "direct"
    places = {}
    for block in blocks:
        places[block.rank] = memory.allocate(block.before.size, first.device, shared)
        places[block.rank].write(block.before)
    for steps in zip(*(block.steps for block in blocks), strict=True):
        ranks.call(functools.partial(make_call, dict(zip(places, steps, strict=True)), places))
        if options == ZERO_COPY:
            ranks.synchronize()  # Only the kernels know whether every rank has offered its buffers.
        _assert_ran_as_forced(first, steps[0], options)
    ranks.synchronize()
    return [places[block.rank].read(block.before.size) for block in blocks]


def check_eager_and_replayed(comm, stream, block: Block, place) -> np.ndarray:
    """Makes the block's calls eagerly and from a graph, in turn, and returns the memory."""

    def calls():
        for step in block.steps:
            make_call({comm.rank: step}, {comm.rank: place}, comm, stream.handle)

    # The first eager calls come before the capture, since they may allocate.
    graph = functools.cache(lambda: stream.capture(calls))
    turns = [("eager", calls), ("replayed", lambda: graph()())]
    for how, run in turns[:1] if comm.device == "cpu" else turns * 2:
        place.write(block.before)
        run()
        comm.synchronize()
        result = place.read(block.before.size)
        block.verify(result, how)
    return result


def _execute_in_every_memory(comm, block):
    size, stream = block.before.size, stream_on(comm.device)
    ordinary, allocated = (
        memory.ordinary(size, comm.device),
        memory.AllocatedMemory(size, comm.device),
    )
    for place in (ordinary, allocated, allocated if comm.rank % 2 == 1 else ordinary):
        check_eager_and_replayed(comm, stream, block, place)
    with comm.register_buffer(ordinary.view(block.before.dtype, size, 0)):
        return check_eager_and_replayed(comm, stream, block, ordinary)


def _in_this_process(blocks, device, paths):
    for options in paths:
        with local_ranks(len(blocks), device, **options) as ranks:
            yield execute(ranks, blocks, options)


def _in_processes(blocks, device, paths, link=None, under_mps=False):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        variables = stack.enter_context(mps.private_daemon()) if under_mps else {}
        if link:
            variables["ALLFOLD_GPU_LINK"] = link
        if ZERO_COPY in paths:
            # Every other path forces its protocol, so the file changes only this one.
            Path(folder, "tuning").write_text(f"format = 1\n[cuda]\n{ZERO_COPY['tuning']}\n")
            variables["ALLFOLD_TUNING"] = str(Path(folder, "tuning"))
        for block in blocks:
            Path(folder, f"{block.rank}.job").write_bytes(pickle.dumps((block, paths)))
        launcher = [sys.executable, "-m", "allfold", "run", "-n", str(len(blocks))]
        search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        subprocess.run(
            [*launcher, sys.executable, "-m", __name__, folder, device],
            env={**os.environ, **variables, "PYTHONPATH": search_path},
            check=True,
        )
        for index in range(len(paths)):
            yield [np.load(Path(folder, f"{block.rank}.{index}.npy")) for block in blocks]


def _serve_as_rank(folder, device):
    with allfold.init(device=device, timeout=TIMEOUT) as world:
        block, paths = pickle.loads(Path(folder, f"{world.rank}.job").read_bytes())
        for index, options in enumerate(paths):
            is_forced = options not in (ZERO_COPY, EVERY_MEMORY, EAGER_AND_REPLAYED)
            with world.split(0, world.rank, **(options if is_forced else {})) as comm:
                if options == EVERY_MEMORY:
                    result = _execute_in_every_memory(comm, block)
                elif options == EAGER_AND_REPLAYED:
                    place = memory.allocate(block.before.size, comm.device)
                    result = check_eager_and_replayed(comm, stream_on(comm.device), block, place)
                else:
                    (result,) = execute(Ranks([comm]), [block], options)
            np.save(Path(folder, f"{world.rank}.{index}.npy"), result)


PLACEMENTS = {"one_process": _in_this_process, "processes": _in_processes}
GPU_PLACEMENTS = {
    "mps": functools.partial(_in_processes, under_mps=True),
    "peer_access": functools.partial(_in_processes, link="peer", under_mps=True),
    "host_memory": functools.partial(_in_processes, link="host", under_mps=True),
}


def check(
    blocks: Sequence[Block],
    device: str,
    placement: str = "one_process",
    paths: Sequence[dict[str, str]] | None = None,
    inspect: Callable[[Block, np.ndarray], None] | None = None,
) -> None:
    """Runs `blocks` on each of `paths`, by default all, and compares every byte with the oracle."""
    paths = paths or every_path(device, every_set=placement == "one_process")
    if device != "cpu" and placement != "one_process":
        refused = {"direct", "ll128"} if placement == "host_memory" else {"direct"}
        paths = [path for path in paths if path.get("protocol") not in refused]
        if placement in ("mps", "peer_access"):
            paths = [path or ZERO_COPY for path in paths]
    run = (PLACEMENTS | GPU_PLACEMENTS)[placement]
    for options, memories in zip(paths, run(blocks, device, paths), strict=True):
        for block, result in zip(blocks, memories, strict=True):
            block.verify(result, options)
            if inspect:
                inspect(block, result)


if __name__ == "__main__":
    _serve_as_rank(*sys.argv[1:])
