"""Runs a test on several ranks. They are forked from a server that has imported PyTorch once."""

import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import allfold

FORK_SERVER = multiprocessing.get_context("forkserver")
# Optimizers import this, which costs each rank seconds. It may start CUDA, which no fork survives.
_FOR_OPTIMIZERS = [] if allfold.gpu_count() else ["torch._dynamo"]
FORK_SERVER.set_forkserver_preload(["pytest", "allfold.torch._backend", *_FOR_OPTIMIZERS])


def on_ranks(size, *, backend="allfold", timeout=60, bound=False, exits=None):
    """The test's body runs on each rank, with `rank` and its other arguments.

    With `bound`, the group is bound to the GPU. `exits` maps ranks to exit codes other than 0.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            with tempfile.TemporaryDirectory() as folder:
                group = {
                    "backend": backend,
                    "init_method": f"file://{folder}/store",
                    "world_size": size,
                    "timeout": timedelta(seconds=timeout),
                }
                if bound and arguments["device"] == "cuda":
                    group["device_id"] = torch.device("cuda", 0)
                codes = _run(size, body.__module__, body.__name__, group, arguments)
            assert codes == [(exits or {}).get(rank, 0) for rank in range(size)]

        parameters = list(inspect.signature(body).parameters.values())
        test.__signature__ = inspect.Signature(parameters[1:])
        return test

    return decorate


def _run(size, *details):
    ranks = [FORK_SERVER.Process(target=_rank, args=(rank, *details)) for rank in range(size)]
    deadline = time.monotonic() + 100
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()


def _rank(rank, module, name, group, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(rank=rank, **group)
    getattr(importlib.import_module(module), name).__wrapped__(rank, **arguments)
    if dist.is_initialized():
        dist.destroy_process_group()


def assert_equal(actual, expected):
    expected = torch.as_tensor(expected, dtype=actual.dtype).cpu()
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def meet(name):
    """A barrier that does not use the back end."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(dist.get_world_size())])
