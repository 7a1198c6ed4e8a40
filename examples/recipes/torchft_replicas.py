"""Fits a line with torchft on three replicas, of which one dies on the way.

    allfold run --gloo torchft_replicas.py
    python torchft_replicas.py --allfold

The first runs on torchft's own ProcessGroupGloo, and the second asks for Allfold by name.
"""

import multiprocessing
import os
import sys
from datetime import timedelta
from multiprocessing.synchronize import Barrier

import torch
import torchft
from torch.distributed import ProcessGroup, Store, TCPStore
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer
from torchft.process_group import ProcessGroupWrapper

REPLICAS = 3
TIMEOUT = timedelta(minutes=2)


class ProcessGroupAllfold(ProcessGroupWrapper):  # type: ignore[misc]
    """torchft asks it for a new group whenever a replica leaves or joins."""

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        import allfold.torch

        return allfold.torch.process_group(store, rank, world_size, self._timeout)

    def getBackendName(self) -> str:
        return "torchft-allfold"


def train(replica: int, lighthouse: str, started: Barrier) -> None:
    torch.manual_seed(replica)
    model = torch.nn.Linear(8, 1)
    group = (ProcessGroupAllfold if "--allfold" in sys.argv else torchft.ProcessGroupGloo)(TIMEOUT)
    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        replica_id=f"replica{replica}",
        rank=0,
        world_size=1,
        hostname="localhost",
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.1))

    started.wait()
    while manager.current_step() < 6:
        optimizer.zero_grad()
        if replica == 2 and manager.current_step() == 3:
            os._exit(0)
        x = torch.randn(8, 8)
        torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        for work in [manager.allreduce(p.grad) for p in model.parameters()]:
            work.wait()
        # After a failure this changes nothing, and the step is taken again.
        optimizer.step()

    print(f"weights {sum(p.abs().sum().item() for p in model.parameters())}\n", end="")
    manager.shutdown()


def main() -> int:
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=2, join_timeout_ms=60_000)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    context = multiprocessing.get_context("spawn")
    started = context.Barrier(REPLICAS)
    replicas = [context.Process(target=train, args=(i, address, started)) for i in range(REPLICAS)]
    for replica in replicas:
        replica.start()
    for replica in replicas:
        replica.join()
    lighthouse.shutdown()
    return any(replica.exitcode for replica in replicas)


if __name__ == "__main__":
    sys.exit(main())
