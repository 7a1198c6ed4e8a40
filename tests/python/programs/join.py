"""Joins its launcher's job, twice, and prints who is in it."""

import os

import numpy as np

import allfold

for comm in (allfold.init(device="cpu", timeout=60), allfold.init(device="cpu", timeout=60)):
    ranks = np.zeros(comm.nranks, np.int64)
    comm.allgather(np.array([comm.rank]), ranks)
os.write(1, f"rank {comm.rank} of {ranks.tolist()}\n".encode())
