"""One of two nodes, which mix the keys of two communicators in any order. Then node 1 dies."""

import os
import random
import signal
import sys

import numpy as np

import allfold

device, hosts = sys.argv[1:]
node = int(os.environ["ALLFOLD_RANK"])
os.environ["ALLFOLD_HOST_ID"] = hosts[node]
if node == 0:
    communicator_keys = [allfold.Manager.generate_communicator_key() for _ in range(2)]
    print(*(key.hex() for key in communicator_keys))
else:
    communicator_keys = [allfold.UniqueId.from_hex(text) for text in input().split()]
manager = allfold.Manager(timeout=50)


def submit(key, rank, count):
    buffer = allfold.mem_alloc(4 * count, device).view(allfold.FLOAT32)
    buffer.copy_from(np.full(count, rank + count, np.float32))
    place = {"nranks": 4, "local_nranks": 2, "communicator_key": communicator_keys[count % 2]}
    return manager.allreduce(key, buffer, buffer, allfold.SUM, rank=rank, **place), buffer


tasks = [(count, rank) for count in (*range(1, 40), 200_000, 200_001) for rank in (node, node + 2)]
random.Random(node).shuffle(tasks)
for count, (future, buffer) in [(count, submit(str(count), rank, count)) for count, rank in tasks]:
    future.result()
    result = np.empty(count, np.float32)
    buffer.copy_to(result)
    assert (result == 4 * count + 6).all()
print("agreed")

if node == 1:
    sys.stdin.readline()
    os.kill(os.getpid(), signal.SIGKILL)
for error in [future.exception() for future, _ in (submit("orphan", rank, 1) for rank in (0, 2))]:
    print(type(error).__name__, error.ranks, error)

# Neither a pending key nor a forked child keeps a program from ending.
pending = manager.allreduce("pending", np.ones(1), np.ones(1), allfold.SUM, nranks=2)
if device == "cpu" and os.fork() == 0:
    try:
        manager.signal_ready("pending")
    except allfold.UsageError as error:
        print(error)
elif device == "cpu":
    assert os.wait()[1] == 0
