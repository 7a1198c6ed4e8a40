"""Ranks that meet or cause trouble: `faults.py FUNCTION [ARGUMENT...]`."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np

import allfold


def lose_rank_2():
    comm = allfold.init(device="cpu")
    comm.barrier()
    if comm.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    values = np.ones(1 << 16)
    try:
        comm.allreduce(values, values, allfold.SUM)
    except allfold.PeerLostError as error:
        survivors = comm.shrink()
        left = np.zeros(survivors.nranks, np.int64)
        survivors.allgather(np.array([comm.rank]), left)
        print(f"lost {error.ranks}, left {left.tolist()}")


def wait_for_rank_1(place):
    """Rank 1 comes when its input ends."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
    signal.signal(signal.SIGTERM, lambda *_: (comm.destroy(), sys.exit(9)))
    comm = allfold.init(device="cpu")
    values = np.ones(1000, np.float32)
    comm.barrier()
    print("ready")
    if comm.rank == 1:
        sys.stdin.read()
    if place == "call":
        comm.allreduce(values, values, allfold.SUM)
    else:
        with allfold.group(blocking=place == "group") as request:
            comm.allreduce(values, values, allfold.SUM)
        if request:
            request.wait()
    print(values[0])


def join_and_sleep():
    with allfold.init(device="cpu"):
        print(os.getpid())
        time.sleep(600)


def interrupt_set_up():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    allfold.Communicator.init(2, 0, allfold.get_unique_id(), device="cpu")


def fail_slowly():
    """Rank 1 leaves first, but its process is the last to end."""
    comm = allfold.init(device="cpu")
    comm.barrier()
    if comm.rank == 1:
        comm.destroy()
        time.sleep(0.7)
        sys.exit(7)
    comm.barrier()


def exit_with_daemon_threads(framework="numpy"):
    """One is blocked, and the others keep entering and leaving calls while Python exits."""

    def loop(comm, values):
        while True:
            comm.allreduce(values, values, allfold.MAX)

    blocked, late = allfold.Communicator.init_all(2, device="cpu")
    work = [(blocked, np.ones(4))]
    for values in (importlib.import_module(framework).ones(4), bytearray(4)):
        work.append((allfold.init(device="cpu"), values))
    for arguments in work:
        threading.Thread(target=loop, args=arguments, daemon=True).start()
    time.sleep(0.1)
    return late


def exit_with_a_request():
    first, late = allfold.Communicator.init_all(2, device="cpu")
    with allfold.group(blocking=False):
        first.recv(np.zeros(1 << 20), peer=1)
    return late


def exit_in_a_group():
    comm = allfold.init(device="cpu")
    allfold.group_start()
    comm.recv(np.zeros(4), peer=0)


def exit_with_no_destroy():
    """Rank 0 is gone while the others still talk."""
    comm = allfold.init(device="cpu")
    pids = np.zeros(comm.nranks, np.int64)
    comm.allgather(np.array([os.getpid()]), pids)
    if comm.rank == 1:
        while os.path.exists(f"/proc/{pids[0]}"):
            time.sleep(0.01)
        comm.send(pids, peer=2)
    elif comm.rank == 2:
        comm.recv(pids, peer=1)
    return comm


def end_a_child_of_multiprocessing(sender):
    """Rank 0 ends while rank 1 waits for rank 2."""
    unique_id = allfold.get_unique_id()
    kept = []

    def send_later(comm):
        time.sleep(0.1 if comm.rank == 0 else 1)
        comm.send(np.ones(1), peer=1)

    def run(rank):
        comm = allfold.Communicator.init(3, rank, unique_id, device="cpu")
        kept.append(comm)
        if rank == 1:
            comm.recv(np.zeros(1), peer=2)
            comm.recv(np.zeros(1), peer=0)
        elif sender == "main":
            send_later(comm)
        else:
            threading.Thread(target=send_later, args=(comm,)).start()

    context = multiprocessing.get_context("fork")
    children = [context.Process(target=run, args=(rank,)) for rank in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    print([child.exitcode for child in children])


def fork_between_calls():
    comm = allfold.init(device="cpu")
    comm.barrier()
    if os.fork() == 0:
        try:
            comm.barrier()
        except allfold.UsageError:
            print("the child was refused")
        sys.exit()
    assert os.wait()[1] == 0
    comm.barrier()
    print("the parent carried on")


def die_with_data_loader_workers():
    import torch

    def hold(_batch):
        """Keeps the worker, and its copies of the parent's descriptors, alive."""
        time.sleep(600)

    comm = allfold.init(device="cpu")
    for batch in torch.utils.data.DataLoader(range(4), num_workers=2):
        comm.allreduce(batch, batch, allfold.SUM)
        print(batch.item())
    if comm.rank == 1:
        _batches = iter(torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=hold))
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        comm.barrier()
    except allfold.PeerLostError as error:
        print("lost", error.ranks)


if __name__ == "__main__":
    kept_until_exit = globals()[sys.argv[1]](*sys.argv[2:])
