"""Trains a classifier data-parallel, twice, averaging bfloat16 gradients in buckets of two sizes.

    allfold run -n 4 examples/train.py

Reductions are bitwise identical for any message size, so both runs end with the same weights.
It uses the GPU if there is one; ALLFOLD_DEVICE=cpu gives the same weights again.
"""

import sys

from digits import Classifier

import allfold

STEPS = 300


def train(comm: allfold.Communicator, bucket_size: int) -> str:
    model = Classifier(comm.device)
    for step in range(STEPS):
        gradients = model.gradients(step, comm.rank)
        for start in range(0, len(gradients), bucket_size):
            bucket = gradients[start : start + bucket_size]
            comm.allreduce(bucket, bucket, allfold.AVG)
        model.update(gradients)
    comm.synchronize()
    return model.summary()


def main() -> None:
    with allfold.init() as comm:
        say = print if comm.rank == 0 else lambda _: None
        say(f"Training on {comm.nranks} ranks on {comm.device}, {STEPS} steps a run")
        summaries = set()
        for bucket_size in (1001, 8192):
            summary = train(comm, bucket_size)
            say(f"Buckets of {bucket_size} gradients: {summary}")
            summaries.add(summary)
        if len(summaries) > 1:
            sys.exit("The weights differ.")
        say("The weights are equal, bit for bit.")


if __name__ == "__main__":
    main()
