"""Usage: python -m net.compare RANKS_PER_HOST PEER [BENCH_OPTION...]

Runs `allfold bench --against PEER` over TCP between two network namespaces, under Open MPI 4.
"""

import os
import sys
import tempfile

from net.network import Namespaces


def main(ranks_per_host, peer, *options):
    oversubscribed = 2 * int(ranks_per_host) > len(os.sched_getaffinity(0))
    with Namespaces(2) as network, tempfile.TemporaryDirectory() as folder:
        command = [
            *network.mpirun(folder, ranks_per_host),
            "--mca",
            "mpi_yield_when_idle",
            int(oversubscribed),
            "-x",
            "GLOO_SOCKET_IFNAME=eth0",
        ]
        command += [sys.executable, "-m", "allfold", "bench", "--against", peer, *options]
        job = network.start(0, command)
        print(job.communicate()[0], end="")
        return job.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
