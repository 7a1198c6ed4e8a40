"""A private MPS daemon, under which processes run on one GPU at the same time."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from allfold.bench.errors import BenchError, RefusedError

_CONTROL = "nvidia-cuda-mps-control"


@contextmanager
def private_daemon() -> Iterator[dict[str, str]]:
    """Yields the variables that make a process its client. It changes no setting of the GPU."""
    if not shutil.which(_CONTROL):
        raise RefusedError(f"--mps needs {_CONTROL}, which comes with NVIDIA's driver")
    with tempfile.TemporaryDirectory(prefix="allfold-mps-", ignore_cleanup_errors=True) as folder:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}

        def control(*options: str, request: str = "") -> int:
            # The daemon would hold a pipe open for as long as it runs.
            return subprocess.run(
                [_CONTROL, *options],
                input=request.encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | variables,
                timeout=30,
                check=False,
            ).returncode

        if status := control("-d"):
            raise BenchError(f"--mps: `{_CONTROL} -d` failed, with status {status}")
        try:
            # The daemon has already narrowed the GPUs down, and its clients number them anew.
            if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
                indices = map(str, range(len(visible.split(","))))
                yield variables | {"CUDA_VISIBLE_DEVICES": ",".join(indices)}
            else:
                yield variables
        finally:
            control(request="quit -t 5\n")
