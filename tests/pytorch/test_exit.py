"""A process that ends neither waits for its peers nor crashes, whatever is pending."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

from pytorch.ranks import assert_equal, on_ranks

# Rank 1 is a child that makes the first calls, and then only waits for rank 0 to end.
PROGRAM = """
import atexit, os, sys, threading, time
import torch, torch.distributed as dist

reader, writer = os.pipe()
rank = int(os.fork() == 0)
{before}
dist.init_process_group("allfold", "file://" + sys.argv[1], rank=rank, world_size=2)
x = torch.ones(1 << 20, device=sys.argv[2])
dist.all_reduce(x)
dist.barrier()
if rank == 1:
    os.close(writer)
    time.sleep(0.2)
    dist.all_reduce(torch.ones(1))
    os.read(reader, 1)
    os._exit(0)

def spin(_):
    while True:
        torch.ones(4).sum()

def fail():
    raise SystemExit(3)

served = dist.all_reduce(torch.ones(1), async_op=True).get_future()
{body}
served.wait()
fail()
"""

PENDING = {
    "nothing": "",
    "collective": "work = dist.all_reduce(x, async_op=True)",
    "future": "dist.all_reduce(x, async_op=True).get_future().then(print)",
    "send": "work = dist.isend(x, 1)",
    "receive": "work = dist.irecv(x, 1); other = dist.irecv(x.clone())",
    "busy callback": "served.then(spin)",
    "sleeping callback": "served.then(lambda _: [time.sleep(0.01) for _ in range(10**6)])",
    "blocked thread": """
        threading.Thread(target=dist.recv, args=[x, 1], daemon=True).start()
        threading.Thread(target=dist.barrier, daemon=True).start()
    """,
    "busy threads": """
        def loop(step):
            while True:
                step()
        alone = dist.new_group([0], use_local_synchronization=True)
        start = lambda: dist.all_reduce(x[:9], group=alone, async_op=True)
        steps = [dist.irecv(x, 1).is_completed, lambda: start().get_future().wait()]
        for step in (*steps, lambda: start().wait()):
            threading.Thread(target=loop, args=[step], daemon=True).start()
    """,
    "destroy with a send": "dist.isend(x, 1), served.wait(), dist.destroy_process_group()",
    "destroy in finally": """
        try:
            dist.isend(x, 1), dist.all_reduce(x, async_op=True)
            fail()
        finally:
            dist.destroy_process_group()
    """,
    "destroy in a finalizer": """
        class Engine:
            def __del__(self, shutdown=dist.group.WORLD.shutdown):
                shutdown()
        engine = Engine()
        served.then(spin)
        dist.isend(x, 1), dist.all_reduce(x, async_op=True)
    """,
    "destroy in an exit handler": """
        atexit.register(dist.destroy_process_group)
        dist.isend(x, 1), dist.all_reduce(x, async_op=True)
    """,
}


def run(folder, body, device="cpu", before=""):
    program = PROGRAM.format(body=textwrap.dedent(body), before=before)
    command = [sys.executable, "-c", program, str(folder / "store"), device]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    assert result.returncode == 3, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


@pytest.mark.parametrize("pending", PENDING)
def test_exit_with_work_pending(tmp_path, pending):
    run(tmp_path, PENDING[pending])


@pytest.mark.gpu
def test_exit_with_gpu_work_pending(tmp_path):
    run(tmp_path, PENDING["collective"], "cuda")


def test_exit_handlers_can_still_use_a_group(tmp_path):
    before = textwrap.dedent("""
        def last():
            future = dist.all_reduce(torch.ones(1), group=alone, async_op=True).get_future()
            print(future.then(lambda done: done.value()[0].item()).wait())
        atexit.register(last)
    """)
    body = "alone = dist.new_group([0], use_local_synchronization=True)"
    assert run(tmp_path, body, before=before) == "1.0\n"


@on_ranks(2)
def test_both_destroy_with_a_send_that_nobody_takes(rank):
    work = dist.isend(torch.ones(1 << 20), 1 - rank)
    dist.barrier()
    dist.destroy_process_group()
    assert work.is_completed()


@on_ranks(2)
def test_a_forked_child_fails_cleanly(rank):
    receive = dist.irecv(x := torch.zeros(1), 1 - rank)
    if (child := os.fork()) == 0:
        refused = 0
        for call in (dist.barrier, receive.wait, lambda: dist.isend(x, 0)):
            try:
                call()
            except dist.DistBackendError as error:
                refused += "forked child" in str(error)
        dist.destroy_process_group()
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    dist.barrier()
    dist.send(torch.ones(1), 1 - rank)
    receive.wait()
    assert_equal(x, [1])
