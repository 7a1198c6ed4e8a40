"""Two ranks on a GPU drop a registered tensor, which must come back with no further call."""

import time
import weakref

import torch

import allfold

comm = allfold.init(device="cuda:0", timeout=30)
tensor = torch.ones(1 << 22, device="cuda")
with comm.register_buffer(tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.allreduce(tensor, tensor, allfold.SUM)
graph.replay()
comm.synchronize()
assert tensor[-1].item() == 2
alive = weakref.ref(tensor)
del tensor, graph
while alive() is not None:
    time.sleep(0.01)
print(comm.last_choice.protocol)
