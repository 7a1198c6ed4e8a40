"""The worker with Gloo as its peer: `python gloo_worker.py WORKER_LIBRARY ARGUMENT...`.

Gloo has no C interface, so the worker's timing loop calls back into PyTorch.
"""

import ctypes
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

Call = Callable[[], object]
Request = dict[str, Any]

_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)
_TYPES = {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
_OPS = {
    None: "SUM",
    "sum": "SUM",
    "prod": "PRODUCT",
    "min": "MIN",
    "max": "MAX",
    "bit_and": "BAND",
    "bit_or": "BOR",
    "bit_xor": "BXOR",
}
_IN_PLACE = {"all_reduce", "reduce", "broadcast"}
_ON_GPUS = {"all_reduce", "broadcast"}


class Gloo:
    """Calls the back end's own methods, which skips the checks of `torch.distributed`."""

    def __init__(
        self, job: int, rank: int, ranks: int, gpu: int | None = None, stream: int = 0
    ) -> None:
        # Else Gloo's polling thread and the caller keep preempting each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self.rank, self.ranks = rank, ranks
        self.on_gpu = gpu is not None
        if self.on_gpu:
            torch.cuda.set_device(gpu)
            torch.cuda.set_stream(torch.cuda.ExternalStream(stream))
        path = Path(tempfile.gettempdir(), f"allfold-bench-{job:x}")
        store = dist.FileStore(str(path), ranks)
        self.group = dist.ProcessGroupGloo(store, rank, ranks)
        self.settle()
        path.unlink(missing_ok=True)
        self.work: Request = {}
        self.calls: dict[tuple[int, int], Call] = {}

    def settle(self) -> None:
        self.group.barrier().wait()

    def select(self, work: Request) -> bool:
        self.work, self.calls = work, {}
        return (
            work["dtype"] in {*_TYPES, None}
            and work["op"] in _OPS
            and (work["collective"] in _IN_PLACE or not work["in_place"])
            and (work["collective"] in _ON_GPUS or not self.on_gpu)
            and all(sender != receiver for sender, receiver in work["pairs"] or ())
        )

    def call(self, send: int, recv: int) -> None:
        if (send, recv) not in self.calls:
            self.calls[send, recv] = self._prepare(send, recv)
        self.calls[send, recv]()

    def _pieces(self, address: int, pieces: int) -> Any:
        """A tensor over the worker's memory, with a row for each piece."""
        dtype = getattr(torch, self.work["dtype"])
        size = pieces * self.work["count"] * dtype.itemsize
        if self.on_gpu:
            facts = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            array = SimpleNamespace(__cuda_array_interface__=facts)
            return torch.as_tensor(array, device="cuda").view(dtype).view(pieces, -1)
        memory = (ctypes.c_byte * size).from_address
        return torch.frombuffer(memory(address), dtype=dtype).view(pieces, -1)

    def _prepare(self, send: int, recv: int) -> Call:
        """Makes the tensors once, so that only the call is timed."""
        collective = self.work["collective"]
        if collective == "barrier":
            return self.settle
        if collective == "sendrecv":
            return self._prepare_exchange(send, recv)
        source, target = self._pieces(send, 1)[0], self._pieces(recv, 1)[0]
        start = self._starter(source, target, send, recv)
        has_input = collective != "broadcast" or self.rank == self.work["root"]
        if collective in _IN_PLACE and send != recv and has_input:
            return lambda: (target.copy_(source), start().wait())
        return lambda: start().wait()

    def _starter(self, source: Any, target: Any, send: int, recv: int) -> Callable[[], Any]:
        group, root = self.group, self.work["root"]
        op = getattr(dist.ReduceOp, _OPS[self.work["op"]])
        sources, targets = partial(self._pieces, send), partial(self._pieces, recv)
        match self.work["collective"]:
            case "all_reduce":
                return partial(group.allreduce, target, op)
            case "reduce":
                return partial(group.reduce, target, root, op)
            case "broadcast":
                return partial(group.broadcast, target, root)
            case "reduce_scatter":
                return partial(group.reduce_scatter, target, list(sources(self.ranks)), op)
            case "all_gather":
                return partial(group.allgather, list(targets(self.ranks)), source)
            case "gather":
                outputs = list(targets(self.ranks)) if self.rank == root else []
                return partial(group.gather, outputs, source, root)
            case "scatter":
                inputs = list(sources(self.ranks)) if self.rank == root else []
                return partial(group.scatter, target, inputs, root)
            case _:
                return partial(
                    group.alltoall_base, targets(self.ranks), sources(self.ranks), [], []
                )

    def _prepare_exchange(self, send: int, recv: int) -> Call:
        pairs = list(enumerate(self.work["pairs"]))
        receives = [(tag, sender) for tag, (sender, receiver) in pairs if receiver == self.rank]
        sends = [(tag, receiver) for tag, (sender, receiver) in pairs if sender == self.rank]
        starts = [
            partial(method, [self._pieces(address, len(messages))[piece]], peer, tag)
            for method, address, messages in (
                (self.group.recv, recv, receives),
                (self.group.send, send, sends),
            )
            for piece, (tag, peer) in enumerate(messages)
        ]
        return lambda: [work.wait() for work in [start() for start in starts]]


def main(library: str, *arguments: str) -> int:
    joined: list[Gloo] = []

    def answer(text: bytes | None, send: int, recv: int) -> int:
        """The `GlooCallback` of tools/bench/entry.hpp."""
        try:
            if text is None:
                joined[0].call(send, recv)
                return 1
            request = json.loads(text)
            match request.pop("request"):
                case "join":
                    joined.append(Gloo(**request))
                case "select":
                    return joined[0].select(request)
                case _:
                    joined[0].settle()
        except Exception:
            traceback.print_exc()
            return -1
        return 1

    words = [os.fsencode(word) for word in (library, *arguments)]
    argv = (ctypes.c_char_p * len(words))(*words)
    return int(ctypes.CDLL(library).allfold_bench_main(len(words), argv, _CALLBACK(answer)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
