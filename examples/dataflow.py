"""Averages gradients with keyed collectives, which each rank submits in its own order.

    allfold run -n 2 examples/dataflow.py

Each process is a node with two ranks, whose layers finish on a pool of threads in no fixed order.
With no launcher, one node has all the ranks.
"""

import random
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

import allfold

RANKS_A_NODE = 2
LAYERS = 50


def share_communicator_key(nodes: allfold.Communicator) -> allfold.UniqueId:
    key = allfold.Manager.generate_communicator_key()
    nodes.broadcast(key.as_ndarray, key.as_ndarray, root=0)
    return key


def main() -> None:
    nodes = allfold.init(device="cpu")
    communicator_key = share_communicator_key(nodes)
    nranks = nodes.nranks * RANKS_A_NODE
    own_ranks = range(nodes.rank * RANKS_A_NODE, (nodes.rank + 1) * RANKS_A_NODE)
    gradients = {
        (rank, layer): np.full(100 + layer, rank + layer, np.float32)
        for rank in own_ranks
        for layer in range(LAYERS)
    }

    with allfold.Manager() as manager, ThreadPoolExecutor(4) as pool:

        def finish_layer(task: tuple[int, int]) -> Future[int]:
            rank, layer = task
            return manager.allreduce(
                f"layer {layer}",
                gradients[task],
                gradients[task],
                allfold.AVG,
                rank=rank,
                nranks=nranks,
                local_nranks=RANKS_A_NODE,
                communicator_key=communicator_key,
            )

        for future in pool.map(finish_layer, random.sample(list(gradients), len(gradients))):
            future.result()

    averages = [float(gradients[own_ranks[0], layer][0]) for layer in range(3)]
    print(f"Node {nodes.rank} of {nodes.nranks}: the first layers' averages are {averages}")


if __name__ == "__main__":
    main()
