"""Trains a classifier, loses a rank to SIGKILL on the way, and finishes on the others.

allfold run -n 4 --keep-going examples/survive.py
"""

import contextlib
import os
import signal

import numpy as np
from digits import Classifier

import allfold

STEPS = 300
VICTIM, FATAL_STEP = 2, 100


def catch_up(comm: allfold.Communicator, model: Classifier, step: int) -> int:
    """Gives every rank the newest state, since a call that failed on one may finish on another."""
    steps = model.to_device(np.full(comm.nranks, step))
    comm.allgather(steps[comm.rank : comm.rank + 1], steps)
    comm.synchronize()
    # Not in place: if this fails too, the model is still whole.
    newest = model.to_device(np.empty(model.state.shape))
    comm.broadcast(model.state, newest, root=int(steps.argmax()))
    comm.synchronize()
    model.state = newest
    return int(steps.max())


def carry_on(
    comm: allfold.Communicator, model: Classifier, step: int
) -> tuple[allfold.Communicator, int]:
    """Drops the lost ranks, and any that are lost meanwhile."""
    while True:
        with comm as failed:
            comm = failed.shrink(check_retry=False)
        with contextlib.suppress(allfold.PeerLostError):
            return comm, catch_up(comm, model, step)


def main() -> None:
    comm = allfold.init()
    is_victim = comm.rank == VICTIM
    model = Classifier(comm.device)
    step = 0
    while True:
        if is_victim and step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        gradients = model.gradients(step, comm.rank)
        try:
            if step < STEPS:
                comm.allreduce(gradients, gradients, allfold.AVG)
            else:
                comm.barrier()  # A rank whose last step failed still needs the others' state.
            comm.synchronize()  # On a GPU, this is where a failure shows.
        except allfold.PeerLostError as error:
            comm, step = carry_on(comm, model, step)
            print(error)
            print(f"Carrying on from step {step} as rank {comm.rank} of {comm.nranks}")
            continue
        if step == STEPS:
            break
        model.update(gradients)
        step += 1
    print(f"Finished on {comm.nranks} ranks: {model.summary()}")
    comm.destroy()


if __name__ == "__main__":
    main()
